"""The soft trees as a term. Every model has them, and they hold its intercept."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.random import Generator

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import Design
from bayestrees.kernels.compiler import Record, inline, kernel
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.memory import allocate_matrix, create_record
from bayestrees.terms.base import Term, TermOptions
from bayestrees.terms.rows import BLOCK_ROWS, add_scale_prior
from bayestrees.terms.soft_trees import state as layout
from bayestrees.terms.soft_trees.backfitting import (
    MAX_LEAF_SD_RATIO,
    apply_trees,
    backfit_trees,
    compute_max_scale,
    update_prior,
)
from bayestrees.terms.soft_trees.draws import SPLIT, TreeDraws
from bayestrees.terms.soft_trees.state import TreeState, TreeWorkspace

BANDWIDTH, LEAF_DOF = 0.4, 3.0
OVERHEAD_ROWS = 600  # the fixed cost of a tree's update, in rows
# Beyond this many rows, node weights are cheaper to recompute than to fetch from memory.
MAX_CACHED_ROWS = 150_000
_CONCENTRATION_INTERVAL = 4  # sweeps


@StepKernel
@inline
def _report_prior(rng: Generator, work: TreeWorkspace, context: Record, rows: np.ndarray) -> None:
    prior = work.state.prior[0]
    rate = prior.leaf_dof * prior.leaf_prior_variance * prior.leaf_precision / 2
    add_scale_prior(context, prior.leaf_dof, rate, compute_max_scale(prior.leaf_precision, prior))


@StepKernel
@kernel
def _rescale(rng: Generator, work: TreeWorkspace, context: Record, rows: np.ndarray) -> None:
    work.state.prior[0].leaf_precision /= context.scale * context.scale
    for index in range(len(work.state.trees)):
        tree = work.state.trees[index]
        for slot in range(tree.size):
            tree.splits[slot].value *= context.scale


@StepKernel
@kernel
def _record(rng: Generator, work: TreeWorkspace, context: Record, rows: np.ndarray) -> None:
    position = work.split_starts[context.draw_index]
    offset = 0.0 if work.state.prior[0].is_variance else context.intercept
    for index in range(len(work.state.trees)):
        tree = work.state.trees[index]
        offset += tree.splits[0].value
        for slot in range(1, tree.size):
            work.splits[position] = tree.splits[slot]
            position += 1
    work.split_starts[context.draw_index + 1], work.offsets[context.draw_index] = position, offset


@dataclass(frozen=True)
class SoftTrees(Term[TreeState, TreeWorkspace]):
    draws_type, is_reversible = TreeDraws, True
    apply_state, update_state, update_hyperparameters = apply_trees, backfit_trees, update_prior
    report_scale_prior: ClassVar[StepKernel | None] = _report_prior
    rescale_state: ClassVar[StepKernel | None] = _rescale
    record_draw = _record

    n_trees: int
    bandwidth: float  # prior mean width of a split; 0 for hard splits
    sparse: bool
    leaf_sd: float
    leaf_dof: float = 0.0  # of the scaled inverse chi-square prior on leaf_sd²; 0 holds it fixed
    concentration_interval: int = 1

    @classmethod
    def configure(cls, options: TermOptions) -> Self | None:
        return cls(
            options.n_trees,
            bandwidth=BANDWIDTH if options.soft else 0.0,
            sparse=options.sparse,
            leaf_sd=options.prior_sd / np.sqrt(options.n_trees),
            leaf_dof=0.0 if options.is_classic else LEAF_DOF,
            # A reversible run needs the same updates between all its passes.
            concentration_interval=1 if options.is_reversible else _CONCENTRATION_INTERVAL,
        )

    def initialize_state(self, dataset: Dataset) -> TreeState:
        design, trees = dataset.design, np.zeros(self.n_trees, layout.TREE)
        trees["size"] = 1
        columns = np.zeros(len(design.feature_ranges), layout.COLUMN)
        columns["first_feature"], columns["n_features"] = design.feature_ranges.T
        feature_info = np.zeros(len(design.features), layout.FEATURE)
        feature_info["column"] = np.repeat(np.arange(len(columns)), columns["n_features"])
        feature_info["n_levels"] = design.level_counts
        feature_info["has_missing"] = np.isnan(dataset.features).any(axis=1)
        prior = create_record(
            layout.PRIOR,
            concentration=layout.UNIFORM_CONCENTRATION,
            concentration_interval=self.concentration_interval * self.sparse,
            is_variance=self.is_variance,
            bandwidth=self.bandwidth,
            leaf_precision=self.leaf_sd**-2,
            leaf_dof=self.leaf_dof,
            leaf_prior_variance=self.leaf_sd**2,
        )
        return TreeState(trees, feature_info, columns, prior)

    def create_workspace(self, state: TreeState, dataset: Dataset, max_draws: int) -> TreeWorkspace:
        """Small trees never touch most of this memory."""
        n_rows = dataset.features.shape[1]
        is_streaming = n_rows > MAX_CACHED_ROWS
        flags = {"is_streaming": is_streaming, "is_variance": self.is_variance}
        return TreeWorkspace(
            state,
            dataset.features,
            allocate_matrix(layout.N_NODE_VECTORS, BLOCK_ROWS if is_streaming else n_rows),
            proposals=np.zeros(layout.N_BANKS - 1, layout.TREE),
            statistics=create_record(layout.STATISTICS, **flags),
            splits=np.empty(max_draws * self.n_trees * (layout.N_SLOTS - 1), SPLIT),
            split_starts=np.zeros(max_draws + 1, np.int64),
            offsets=np.empty(max_draws, np.float32),
        )

    def read_draws(self, workspace: TreeWorkspace, n_draws: int, design: Design) -> TreeDraws:
        starts = workspace.split_starts[: n_draws + 1]
        splits, offsets = workspace.splits[: starts[-1]], workspace.offsets[:n_draws]
        return TreeDraws(splits, starts[1:] - starts[:-1], offsets)

    def estimate_cost(self, n_rows: int) -> float:
        return self.n_trees * (n_rows + OVERHEAD_ROWS)

    def count_moves(self, state: TreeState) -> dict[str, np.ndarray]:
        return dict(zip(layout.MOVES, state.prior["move_counts"][0], strict=True))

    def fix_hyperparameters(self, rng: Generator, state: TreeState) -> None:
        prior, variance, precision = state.prior[0], self.leaf_sd**2, 0.0
        while precision * variance * MAX_LEAF_SD_RATIO**2 <= 1:
            precision = rng.chisquare(self.leaf_dof) / (self.leaf_dof * variance)
        prior["leaf_precision"], prior["leaf_dof"], prior["concentration_interval"] = (
            precision,
            0,
            0,
        )
        if self.sparse:
            fraction = rng.beta(0.5, 1)
            prior["concentration"] = len(state.columns) * fraction / (1 - fraction)


def get_intercept(state: TreeState) -> float:
    """The sum of the trees' leaf means, as of the last `update_hyperparameters`."""
    return float(state.trees["leaf_mean"].cumsum()[-1])


def compute_intercept_variance(state: TreeState) -> float:
    """A priori the intercept is normal with mean 0, independently of the leaves' contrasts."""
    return float((1 / state.trees["size"]).sum() / state.prior["leaf_precision"][0])


def shift_intercept(state: TreeState, shift: float) -> None:
    """Divide `shift` among the trees in proportion to the prior variance of their leaf means."""
    variances = 1 / state.trees["size"]
    state.trees["splits"]["value"][:, 0] += shift * variances / variances.sum()
