"""The oblivious trees as a term.

The soft trees warm up first, as they fit smooth effects far better. These trees then start with a
small variance on the residual, and adapt it quickly to what the rows support.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import Design
from bayestrees.kernels.compiler import ZERO, Record, inline, kernel
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.memory import allocate_matrix, create_record
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    store_vector,
)
from bayestrees.kernels.variates import accept_metropolis, sample_precision
from bayestrees.terms.base import LATE_START_FRACTION, LateTerm, TermOptions, TermSchedule
from bayestrees.terms.oblivious_trees.draws import MAX_LEAF, RULE, ObliviousDraws, find_cells
from bayestrees.terms.oblivious_trees.state import (
    CHANGES,
    N_TABLES,
    PRIOR,
    ObliviousState,
    ObliviousWorkspace,
    RuleSpace,
    initialize_rules,
)
from bayestrees.terms.oblivious_trees.tree_update import update_tree
from bayestrees.terms.rows import (
    PRECISION,
    RESIDUAL,
    WEIGHT,
    add_scale_prior,
    compute_log_scale_ratio,
)
from bayestrees.terms.soft_trees.state import UNIFORM_CONCENTRATION
from bayestrees.terms.soft_trees.term import OVERHEAD_ROWS

# (n_trees, depth, n_candidates) by minimum row count: more rows pay for a larger histogram.
SIZES = {0: (100, 6, 3), 2_500: (150, 8, 4), 50_000: (150, 9, 5)}
# A softmax has a sum for each class, so each is smaller. Its latent variables would make the trees
# fail a trial, yet they help on every table tried. So they start early, under an informative prior.
SOFTMAX_PRIOR: Any = {"n_trees": 60, "prior_sd": 5.0, "prior_dof": 3.0, "start_fraction": 0.15}
INITIAL_SD_RATIO = 0.5  # the term's prior sd over the noise sd
ADAPTATION_RATE, MAX_LOG_DECREASE, MAX_LOG_INCREASE = 4.0, 0.15, 0.4  # of the variance, per update
N_SCALE_PROPOSALS, LOG_STEP_RANGE = 8, 5.0  # step sizes run from 1 to exp(-LOG_STEP_RANGE)


@kernel
def _add_scaled(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    for vector in range(len(target)):
        for i in range(0, target.shape[1], FLOAT_LANES):
            values = load_vector(target, vector, i) + factor * load_vector(source, vector, i)
            store_vector(target, vector, i, values)


@inline
def _compute_prior_rate(prior: Record) -> float:
    """The rate of the gamma prior on the leaves' precision, times that precision."""
    return prior.prior_dof * prior.prior_sd**2 / prior.variance / 2


@inline
def _compute_max_scale(prior: Record) -> float:
    return prior.max_sd / math.sqrt(prior.variance)


@kernel
def _multiply_leaves(state: ObliviousState, factor: float) -> None:
    state.prior[0].variance *= factor * factor
    _add_scaled(state.fit, factor - 1, state.fit)
    _add_scaled(state.leaves, factor - 1, state.leaves)


@kernel
def update_variance(rng: Generator, prior: Record) -> None:
    """A Gibbs draw with the empty leaves integrated out; `update_trees` then resamples them.

    That moves by about 1% per update, so the warm-up steps towards MacKay's fixed point instead.
    """
    if not (prior.n_occupied and prior.prior_dof):
        return
    if prior.adaptation_rate:
        step = prior.adaptation_rate * math.log(prior.signal / prior.expected_signal)
        variance = prior.variance * math.exp(min(max(step, -MAX_LOG_DECREASE), MAX_LOG_INCREASE))
        variance = max(variance, prior.prior_sd**2)
    else:
        squares = prior.leaf_squares * prior.variance + prior.prior_dof * prior.prior_sd**2
        variance = 1 / sample_precision(rng, prior.n_occupied + prior.prior_dof, squares)
    if variance < prior.max_sd**2:
        prior.variance = variance


@kernel
def update_trees(rng: Generator, work: ObliviousWorkspace, rows: np.ndarray) -> None:
    prior, changes, residual = (
        work.state.prior[0],
        work.tables[CHANGES],
        rows[RESIDUAL : RESIDUAL + 1],
    )
    prior.n_occupied = prior.leaf_squares = prior.signal = prior.expected_signal = 0.0
    _add_scaled(work.state.fit, 1.0, residual)
    pending, changes[0] = ZERO, 0.0
    for tree in range(prior.n_trees):
        pending = update_tree(rng, work, tree, pending, rows)
    for i in range(prior.n_rows):
        residual[0, i] -= changes[work.cells[~prior.n_trees & 1, i] & pending]
    _add_scaled(work.state.fit, -1.0, residual)


@kernel
def sample_leaf_scale(rng: Generator, state: ObliviousState, rows: np.ndarray) -> None:
    """Rescale the leaves and their prior sd jointly, which lets unneeded trees shrink to 0."""
    prior = state.prior[0]
    if not prior.prior_dof:
        return
    products = squares = broadcast_scalar(0.0)
    for i in range(0, rows.shape[1], FLOAT_LANES):
        weighted = load_vector(rows, PRECISION, i) * load_vector(state.fit, 0, i)
        products += weighted * load_vector(rows, RESIDUAL, i)
        squares += weighted * load_vector(state.fit, 0, i)
    product, square, factor, density = reduce_sum(products), reduce_sum(squares), 1.0, 0.0
    for _ in range(N_SCALE_PROPOSALS):
        step = rng.standard_normal() * math.exp(-LOG_STEP_RANGE * rng.random())
        proposal = factor * math.exp(step)
        proposed = (proposal - 1) * (product - (proposal - 1) * square / 2)
        proposed += compute_log_scale_ratio(proposal, prior.prior_dof, _compute_prior_rate(prior))
        if proposal < _compute_max_scale(prior) and accept_metropolis(rng, proposed - density):
            factor, density = proposal, proposed
    _add_scaled(rows[RESIDUAL : RESIDUAL + 1], 1 - factor, state.fit)
    _multiply_leaves(state, factor)


@StepKernel
def _update(rng: Generator, work: ObliviousWorkspace, context: Record, rows: np.ndarray) -> None:
    prior = work.state.prior[0]
    if prior.update_interval and (context.sweep - 1) % prior.update_interval == 0:
        update_variance(rng, prior)
        update_trees(rng, work, rows)
        sample_leaf_scale(rng, work.state, rows)


@StepKernel
def _apply(rng: Generator, work: ObliviousWorkspace, context: Record, rows: np.ndarray) -> None:
    state, fit = work.state, work.state.fit[0]
    if not state.prior[0].update_interval:
        return
    fit[:] = 0
    for tree in range(len(state.rules)):
        find_cells(state.rules[tree], work.space.bins, ZERO, context.n_rows, work.cells, ZERO)
        for i in range(context.n_rows):
            fit[i] += state.leaves[tree, np.uint16(work.cells[0, i])]
    _add_scaled(rows[RESIDUAL : RESIDUAL + 1], -1.0, state.fit)


@StepKernel
def _report_prior(_: Generator, work: ObliviousWorkspace, context: Record, rows: Record) -> None:
    prior = work.state.prior[0]
    if prior.update_interval:
        rate = _compute_prior_rate(prior)
        add_scale_prior(context, prior.prior_dof, rate, _compute_max_scale(prior))


@StepKernel
def _rescale(rng: Generator, work: ObliviousWorkspace, context: Record, rows: np.ndarray) -> None:
    if work.state.prior[0].update_interval:
        _multiply_leaves(work.state, context.scale)


@StepKernel
def _record(rng: Generator, work: ObliviousWorkspace, context: Record, rows: np.ndarray) -> None:
    """Leaves are quantized to int16."""
    state, (rules, leaves, units), draw = work.state, work.buffer, context.draw_index
    largest = np.float32(1e-30)
    for tree in range(len(state.rules)):
        for level in range(rules.shape[2]):
            rules[draw, tree, level] = state.rules[tree, level]
        for cell in range(leaves.shape[2]):
            largest = max(largest, abs(state.leaves[tree, cell]))
    inverse_unit = np.float32(MAX_LEAF / largest)
    for tree in range(len(state.rules)):
        for cell in range(leaves.shape[2]):
            leaves[draw, tree, cell] = np.rint(state.leaves[tree, cell] * inverse_unit)
    units[draw] = 1 / float(inverse_unit)


@dataclass(frozen=True)
class ObliviousTrees(LateTerm[ObliviousState, ObliviousWorkspace]):
    """Standard deviations are of the sum of all trees, at tree scales of 1."""

    draws_type, is_multimodal = ObliviousDraws, True
    apply_state, update_state, record_draw = _apply, _update, _record
    report_scale_prior, rescale_state = _report_prior, _rescale

    n_trees: int
    depth: int
    n_candidates: int  # rules proposed to a tree in each update; each doubles the histogram
    concentration: float = 15.0  # of the urn of directions; the higher, the less sparse
    empty_rate: float = 0.1  # among new directions
    oblique_rate: float = 0.5  # among new directions on a numeric feature
    log_scale_sd: float = 0.7  # of the log of a tree's own factor on the leaf variance
    # The variance is truncated scaled inverse chi-square; 0 degrees of freedom hold it fixed.
    prior_sd: float = 0.01
    prior_dof: float = 1.0
    max_sd: float = 30.0
    sweeps_per_update: int = 1  # from the selection sweep onwards
    start_fraction: float = LATE_START_FRACTION
    adapts_variance: bool = True
    is_optional: bool = False

    @classmethod
    def configure(cls, options: TermOptions) -> Self | None:
        if options.deep is False:
            return None
        sizes = SIZES[max(min_rows for min_rows in SIZES if min_rows <= options.n_rows)]
        term = cls(*sizes, sweeps_per_update=options.update_interval)
        if not options.sparse:
            term = replace(term, concentration=UNIFORM_CONCENTRATION)
        if options.is_coupled:
            return replace(term, **SOFTMAX_PRIOR, depth=term.depth - 1, adapts_variance=False)
        return replace(term, is_optional=options.deep is None)

    def initialize_state(self, dataset: Dataset) -> ObliviousState:
        fields = {name: value for name, value in vars(self).items() if name in (PRIOR.names or ())}
        return ObliviousState(
            rules=np.zeros((self.n_trees, self.depth), RULE),
            leaves=allocate_matrix(self.n_trees, 1 << self.depth),
            scales=np.ones(self.n_trees),
            prior=create_record(PRIOR, **fields, n_rows=dataset.n_rows, variance=self.prior_sd**2),
            fit=allocate_matrix(1, dataset.n_rows),
        )

    def create_workspace(
        self, state: ObliviousState, dataset: Dataset, max_draws: int
    ) -> ObliviousWorkspace:
        level_counts, n_bits = dataset.design.level_counts, self.depth + self.n_candidates
        numeric_features = np.flatnonzero(level_counts == 0)
        return ObliviousWorkspace(
            state,
            RuleSpace(dataset.bins, level_counts, dataset.design.feature_ranges, numeric_features),
            pool=np.zeros(n_bits, RULE),
            cells=allocate_matrix(2, dataset.n_rows, np.int16),
            tables=allocate_matrix(N_TABLES, 2 << n_bits),
            buffer=(
                np.empty((max_draws, self.n_trees, self.depth), RULE),
                np.empty((max_draws, self.n_trees, 1 << self.depth), np.int16),
                np.empty(max_draws, np.float32),
            ),
        )

    def read_draws(
        self, workspace: ObliviousWorkspace, n_draws: int, design: Design
    ) -> ObliviousDraws:
        return ObliviousDraws(design, *(array[:n_draws] for array in workspace.buffer))

    def adapt_state(
        self,
        rng: Generator,
        workspace: ObliviousWorkspace,
        rows: np.ndarray,
        sweep: int,
        schedule: TermSchedule,
        split_counts: np.ndarray,
    ) -> None:
        prior = workspace.state.prior
        if sweep == schedule.start_sweep:
            initialize_rules(rng, workspace.state, _weight_columns(workspace.space, split_counts))
            if self.adapts_variance:
                prior["variance"] = min(INITIAL_SD_RATIO**2 * _compute_noise_variance(rows), 1.0)
        prior["update_interval"] = 1 if sweep < schedule.selection_sweep else self.sweeps_per_update
        is_adapting = self.adapts_variance and sweep < schedule.end_sweep
        prior["adaptation_rate"] = ADAPTATION_RATE * is_adapting

    def compute_variance_ratio(self, state: ObliviousState, rows: np.ndarray) -> float:
        return state.prior["variance"][0] / _compute_noise_variance(rows)

    def get_fit(self, state: ObliviousState) -> np.ndarray:
        return state.fit[0]

    def estimate_cost(self, n_rows: int) -> float:
        n_cells = 1 << (self.depth + self.n_candidates)
        return self.n_trees * (n_rows + OVERHEAD_ROWS + n_cells) / self.sweeps_per_update

    def estimate_draw_bytes(self, state: ObliviousState) -> int:
        return state.rules.nbytes + state.leaves.nbytes // 2


def _compute_noise_variance(rows: np.ndarray) -> float:
    precision = rows[PRECISION].sum(dtype=float)
    return rows[WEIGHT].sum(dtype=float) / precision if precision else 1.0


def _weight_columns(space: RuleSpace, split_counts: np.ndarray) -> RuleSpace:
    """Repeat the columns that the soft trees use, as a warm start for wide tables."""
    repeats = 1 + np.ceil(split_counts * len(split_counts) / max(split_counts.sum(), 1)).astype(int)
    feature_repeats = np.repeat(repeats, space.feature_ranges[:, 1])[space.numeric_features]
    return space._replace(
        feature_ranges=np.repeat(space.feature_ranges, repeats, axis=0),
        numeric_features=np.repeat(space.numeric_features, feature_repeats),
    )
