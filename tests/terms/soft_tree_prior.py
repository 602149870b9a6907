"""The soft trees' prior, simulated with none of the sampler's code, and statistics of draws."""

from functools import cache

import numpy as np

from bayestrees.terms.registry import PredictorDraws
from bayestrees.terms.soft_trees.draws import HARD_SLOPE, SPLIT, TreeDraws
from bayestrees.terms.soft_trees.term import SoftTrees
from tests.problems import MIXED_DESIGN, build_dataset

N_ROWS, N_PRIOR_DRAWS = 8, 12_000
FEATURES_BY_COLUMN = [[0], [1, 2], [3]]
SOFT_TREES = SoftTrees(
    3, bandwidth=0.3, sparse=True, leaf_sd=0.5, leaf_dof=10.0, concentration_interval=4
)


def build_mixed_dataset():
    rng, indices = np.random.default_rng(0), np.arange(N_ROWS)
    partly_missing = np.where(indices % 3 == 0, np.nan, rng.random(N_ROWS))
    X = np.column_stack([rng.random(N_ROWS), partly_missing, indices % 4])
    return build_dataset(X, indices % 2, design=MIXED_DESIGN)


DATASET = build_mixed_dataset()


def simulate_rule(rng, column, bandwidth):
    """The `feature`, `cut`, `slope` and `mask` of a split."""
    feature = FEATURES_BY_COLUMN[column][rng.integers(len(FEATURES_BY_COLUMN[column]))]
    if feature == 2:
        return feature, 0, 0, 1
    if feature == 3:
        levels = rng.permutation(4)[: rng.integers(1, 4)]
        return feature, 0, 0, sum(1 << int(level) for level in levels) | int(rng.integers(2)) << 31
    slope = 1 / rng.gamma(2, bandwidth / 2) if bandwidth else HARD_SLOPE
    return feature, rng.random(), slope if rng.random() < 0.5 else -slope, 0


def simulate_ensemble(rng, term):
    """The splits and the constant of one draw."""
    dof, gamma_shape = term.leaf_dof, term.leaf_sd**-2
    leaf_sd = term.leaf_sd * (rng.chisquare(dof) / dof) ** -0.5 if dof else term.leaf_sd
    fraction = rng.beta(0.5, 1)
    alpha, log_odds = fraction / (1 - fraction), np.zeros(3)
    if term.sparse:
        # Logarithms of gamma variates, which stay distinct however small `alpha` is.
        log_odds = np.log(rng.gamma(alpha + 1, size=3)) + np.log(rng.random(3)) / alpha

    def simulate_leaf():
        if term.is_variance:
            return np.log(rng.gamma(gamma_shape) / gamma_shape)
        return rng.normal(0, leaf_sd)

    def grow_subtree(tree, node, depth):
        """Returns the value of the leftmost leaf, which is the node's own."""
        if rng.random() >= 0.95 / (1 + depth) ** 2:
            return simulate_leaf()
        column = np.argmax(log_odds + rng.gumbel(size=3))
        tree.append(split := [node, *simulate_rule(rng, column, term.bandwidth)])
        slot = len(tree)
        left_value = grow_subtree(tree, 2 * slot - 1, depth + 1)
        split.append(grow_subtree(tree, 2 * slot, depth + 1) - left_value)
        return left_value

    trees = [[] for _ in range(term.n_trees)]
    constant = sum(grow_subtree(tree, 0, 0) for tree in trees)
    return [tuple(split) for tree in trees for split in tree], constant


@cache
def simulate_prior(terms, intercept=0.0):
    """`TreeDraws` for each of `terms`, which are soft trees or variance trees."""
    rng = np.random.default_rng(1)

    def simulate_draws(term):
        ensembles = (simulate_ensemble(rng, term) for _ in range(N_PRIOR_DRAWS))
        splits_by_draw, constants = zip(*ensembles, strict=True)
        return TreeDraws(
            np.array([split for splits in splits_by_draw for split in splits], SPLIT),
            np.array([len(splits) for splits in splits_by_draw]),
            np.float32(np.add(constants, 0 if term.is_variance else intercept)),
        )

    return [simulate_draws(term) for term in terms]


def sum_by_draw(draws, values):
    return np.bincount(draws.find_draws(), values, len(draws.sizes))


def compute_structure_statistics(draws):
    """By name, a value for each draw that depends on the rules but not on the leaves."""
    splits, parents = draws.splits, draws.find_parents()
    is_numeric, node, feature = splits["mask"] == 0, splits["node"], splits["feature"]
    column = MIXED_DESIGN.feature_columns[feature]
    log_slope = np.log(np.where(is_numeric, np.abs(splits["slope"]), 1))
    subset_size = np.bitwise_count(splits["mask"] & 15) * (feature == 3)
    column_counts = np.array([sum_by_draw(draws, column == j) for j in range(3)])
    by_split = {
        "root splits": node == 0,
        "left children": node % 2,
        "deep splits": node > 2,
        "same column as parent": (parents >= 0) & (column == column[parents]),
        "cut": splits["cut"],
        "extreme cuts": is_numeric & (abs(splits["cut"] - 0.5) > 0.4),
        "log slope": log_slope,
        "narrow bandwidths": log_slope > 2.3,
        "missing values high": (splits["slope"] < 0) & (feature == 1),
        "other levels right": splits["mask"] >> 31,
        **{f"subsets of size {size}": subset_size == size for size in (1, 2, 3)},
        **{f"feature {j}": feature == j for j in range(4)},
    }
    return {
        "splits": draws.sizes,
        "columns used": (column_counts > 0).sum(axis=0),
        "max splits on one column": column_counts.max(axis=0),
        **{name: sum_by_draw(draws, values) for name, values in by_split.items()},
    }


def compute_leaf_statistics(draws):
    """By name, a value for each draw that depends on the leaves."""
    fit = PredictorDraws(len(draws.sizes), (draws,)).evaluate(DATASET.features)
    return {
        "absolute values": sum_by_draw(draws, abs(draws.splits["value"])),
        **{f"fit {row}": fit[:, row] for row in (0, 1)},
        **{f"absolute fit {row}": abs(fit[:, row]) for row in (0, 1)},
        **{f"contrast {row}": abs(fit[:, row] - fit[:, row + 1]) for row in (0, 1, 2)},
    }
