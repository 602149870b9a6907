"""The state of the oblivious trees, and the prior on their rules.

A rule is a direction (empty, one feature, or an oblique sum of two numeric features) and a cut or
subset. Directions come from a Polya urn: each copies an earlier one, or is occasionally new. So the
trees learn together which columns, and which sums of them, to split on.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bayestrees.data.design import MAX_BIN
from bayestrees.kernels.compiler import Record, entry_point, inline, kernel, to_runtime_int
from bayestrees.kernels.variates import sample_index
from bayestrees.terms.oblivious_trees.draws import (
    AXIS_WEIGHT,
    MISSING_HIGH,
    MISSING_LOW,
    project_row,
)
from bayestrees.terms.soft_trees.proposals import sample_subset

MIN_OBLIQUE_WEIGHT = 0.3  # as a fraction of AXIS_WEIGHT
MAX_CUT_ATTEMPTS = 8  # to find a row that differs from another

PRIOR = np.dtype(
    [
        # These are the fields of `ObliviousTrees`, and the number of rows.
        *((name, np.int64) for name in ("n_trees", "depth", "n_candidates", "n_rows")),
        *((name, np.float64) for name in ("concentration", "empty_rate", "oblique_rate")),
        *((name, np.float64) for name in ("log_scale_sd", "prior_sd", "prior_dof", "max_sd")),
        ("variance", np.float64),  # of the sum of all trees
        ("update_interval", np.int64),  # in sweeps; 0 until the trees start
        ("adaptation_rate", np.float64),  # positive in the warm-up only
        # Sums over the occupied leaves, from the last update, in units of their prior variance.
        ("n_occupied", np.float64),
        ("leaf_squares", np.float64),
        ("signal", np.float64),  # the squares of their conditional means
        ("expected_signal", np.float64),  # expected value of `signal` under the current `variance`
    ],
    align=True,
)

# The vectors of `ObliviousWorkspace.tables`.
N_TABLES = 4
HISTOGRAM, SUMS, TEMPORARY, CHANGES = map(to_runtime_int, range(N_TABLES))


class ObliviousState(NamedTuple):
    rules: np.ndarray  # (tree, level) RULE
    leaves: np.ndarray  # (tree, cell) float32
    scales: np.ndarray  # (tree,) each tree's factor on the leaf variance
    prior: np.ndarray  # (1,) PRIOR
    fit: np.ndarray  # (1, padded row) float32: the sum of the trees


class RuleSpace(NamedTuple):
    """What the prior on rules needs of the training rows."""

    bins: np.ndarray  # (feature, row) int16
    level_counts: np.ndarray  # as in `Design`, as is the next
    feature_ranges: np.ndarray
    numeric_features: np.ndarray


class ObliviousWorkspace(NamedTuple):
    state: ObliviousState
    space: RuleSpace
    pool: np.ndarray  # (level + candidate,) RULE: one tree's rules, then its candidate rules
    cells: np.ndarray  # (2, row) int16, under the pools of this tree and of the previous one
    tables: np.ndarray  # (N_TABLES, entry) float32
    buffer: tuple[np.ndarray, np.ndarray, np.ndarray]  # the arrays of `ObliviousDraws`


@kernel
def _sample_direction(rng: Generator, rule: Record, space: RuleSpace, prior: Record) -> None:
    rule.features[0] = rule.features[1] = rule.weights[0] = rule.weights[1] = 0
    rule.cut = rule.missing_mask = rule.subset = 0
    if rng.random() < prior.empty_rate:
        return
    feature_range = space.feature_ranges[sample_index(rng, len(space.feature_ranges))]
    feature = rule.features[0] = feature_range[0] + sample_index(rng, feature_range[1])
    if space.level_counts[feature]:
        rule.subset = 1
        return
    rule.weights[0] = AXIS_WEIGHT
    other = space.numeric_features[sample_index(rng, len(space.numeric_features))]
    if rng.random() < prior.oblique_rate and other != feature:
        rule.features[1] = other
        for i in range(2):
            fraction = MIN_OBLIQUE_WEIGHT + (1 - MIN_OBLIQUE_WEIGHT) * rng.random()
            rule.weights[i] = AXIS_WEIGHT * fraction
        if rng.random() < 0.5:
            rule.weights[1] = -rule.weights[1]


@inline
def _sample_cut(rng: Generator, rule: Record, space: RuleSpace, n_rows: int) -> None:
    """Uniform between two training rows that differ, so that cuts follow the rows' density."""
    if rule.subset:
        rule.subset = sample_subset(rng, space.level_counts[rule.features[0]])
    if not rule.weights[0]:
        return
    rule.missing_mask = MISSING_LOW if rng.random() < 0.5 else MISSING_HIGH
    first = project_row(rule, space.bins, sample_index(rng, n_rows))
    for _ in range(MAX_CUT_ATTEMPTS):
        second = project_row(rule, space.bins, sample_index(rng, n_rows))
        if second != first:
            rule.cut = min(first, second) + sample_index(rng, abs(first - second))
            return
    # Nearly all rows are equal, so the cut is uniform over the range.
    lowest = min(rule.weights[1], 0) * MAX_BIN >> 16
    rule.cut = lowest + sample_index(rng, (rule.weights[0] + abs(rule.weights[1])) * MAX_BIN >> 16)


@inline
def sample_candidate_rules(rng: Generator, work: ObliviousWorkspace) -> None:
    """Fill the pool past the tree's own rules with the urn's next draws."""
    pool, rules, prior = work.pool, work.state.rules, work.state.prior[0]
    for candidate in range(prior.n_candidates):
        slot = prior.depth + candidate
        position = rng.random() * (rules.size + candidate + prior.concentration)
        if position < rules.size:
            pool[slot] = rules[int(position) // prior.depth, int(position) % prior.depth]
        elif position < rules.size + candidate:
            pool[slot] = pool[prior.depth + int(position) - rules.size]
        else:
            _sample_direction(rng, pool[slot], work.space, prior)
        _sample_cut(rng, pool[slot], work.space, prior.n_rows)


@entry_point
def initialize_rules(rng: Generator, state: ObliviousState, space: RuleSpace) -> None:
    """An independent direction for every level, so that the urn starts without duplicates."""
    prior = state.prior[0]
    for tree in range(prior.n_trees):
        for level in range(prior.depth):
            _sample_direction(rng, state.rules[tree, level], space, prior)
            _sample_cut(rng, state.rules[tree, level], space, prior.n_rows)
