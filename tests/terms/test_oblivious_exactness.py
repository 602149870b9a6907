"""The oblivious trees sample their posterior: by enumeration, and by Geweke's test of each move.

The prior is simulated from its description in the docs, with none of the sampler's code.
"""

from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

from bayestrees.data.design import MAX_BIN, Design, Feature
from bayestrees.families.classification import ProbitLikelihood
from bayestrees.kernels.compiler import entry_point
from bayestrees.kernels.dispatch import StepTable, run_steps
from bayestrees.kernels.memory import allocate_matrix
from bayestrees.terms.oblivious_trees.draws import AXIS_WEIGHT, RULE, ObliviousDraws
from bayestrees.terms.oblivious_trees.state import initialize_rules
from bayestrees.terms.oblivious_trees.term import (
    ObliviousTrees,
    sample_leaf_scale,
    update_trees,
    update_variance,
)
from bayestrees.terms.registry import PredictorDraws
from bayestrees.terms.rows import N_ROW_VECTORS, PRECISION, RESIDUAL, create_context
from bayestrees.terms.soft_trees.term import SoftTrees
from tests.problems import (
    MIXED_DESIGN,
    UNIT_KNOTS,
    assert_mean_close,
    assert_same_means,
    build_dataset,
    create_chain,
    resample_response,
)

pytestmark = pytest.mark.slow

N_ROWS, N_PRIOR_DRAWS, BURN_IN, N_STEPS = 8, 6000, 500, 60_000
COLUMNS = [
    [0, 0, 0, 0, 0, 0, 0.3, 1],
    [np.nan, 0.2, 0.9, np.nan, 0.4, 0.5, 0.1, 0.7],
    np.arange(N_ROWS) % 4,
]
PRECISIONS = np.array([1, 2, 0.5, 4, 1, 3, 0.2, 6])
DATASET = build_dataset(np.transpose(COLUMNS), np.zeros(N_ROWS), PRECISIONS, MIXED_DESIGN)
FIXED_VARIANCE = ObliviousTrees(
    2, 4, 3, concentration=3.0, empty_rate=0.3, log_scale_sd=0.0, prior_sd=0.8, prior_dof=0.0
)
RANDOM_VARIANCE = replace(FIXED_VARIANCE, prior_dof=6.0, max_sd=1.5)


class OptionalUpdates(NamedTuple):
    """What each step samples, besides the trees."""

    data: bool = False
    variance: bool = False
    leaf_scale: bool = False


class JointDraws(NamedTuple):
    trees: ObliviousDraws
    variance: np.ndarray
    tree_scale: np.ndarray  # of tree 0
    residuals: np.ndarray  # (draw, row)


CASES = {
    "rules and leaves": (FIXED_VARIANCE, OptionalUpdates(data=True)),
    "tree scales": (replace(FIXED_VARIANCE, log_scale_sd=1.5), OptionalUpdates(data=True)),
    "variance": (RANDOM_VARIANCE, OptionalUpdates(data=True, variance=True)),
    "leaf scale": (RANDOM_VARIANCE, OptionalUpdates(data=True, leaf_scale=True)),
}


@entry_point
def run_updates(rng, workspace, updates, record_steps, contexts, rows, out):
    """Each row of `out` gets a draw's variance, the scale of tree 0, and the residuals."""
    state, prior, context = workspace.state, workspace.state.prior[0], contexts[0]
    for draw in range(len(out)):
        if updates.data:
            for i in range(prior.n_rows):
                rows[RESIDUAL, i] = rng.standard_normal() / np.sqrt(rows[PRECISION, i])
        if updates.variance:
            update_variance(rng, prior)
        update_trees(rng, workspace, rows)
        if updates.leaf_scale:
            sample_leaf_scale(rng, state, rows)
        context.draw_index = draw
        run_steps(rng, record_steps, context, rows)
        out[draw, 0], out[draw, 1] = prior.variance, state.scales[0]
        for i in range(prior.n_rows):
            out[draw, 2 + i] = rows[RESIDUAL, i]


def sample_term(term, dataset, updates):
    """The weights of `dataset` are the rows' precisions."""
    rng, n_rows = np.random.default_rng(2), dataset.n_rows
    workspace = term.create_workspace(term.initialize_state(dataset), dataset, N_STEPS)
    initialize_rules(rng, workspace.state, workspace.space)
    context, rows = create_context(n_rows), allocate_matrix(N_ROW_VECTORS, n_rows)
    rows[RESIDUAL, :n_rows], rows[PRECISION, :n_rows] = dataset.target, dataset.weights
    record_steps = StepTable([(term.record_draw, workspace)], context)
    for n_draws in (BURN_IN, N_STEPS):
        out = np.empty((n_draws, 2 + n_rows))
        run_updates(rng, workspace, updates, record_steps.addresses, context, rows, out)
    trees = term.read_draws(workspace, N_STEPS, dataset.design)
    return JointDraws(trees, out[:, 0], out[:, 1], out[:, 2:])


def evaluate_trees(trees, dataset):
    predictor = PredictorDraws(len(trees.units), (trees,))
    return predictor.evaluate(dataset.features)[:, : dataset.n_rows]


def test_one_tree_with_weights_matches_enumeration():
    design = Design(
        2, (Feature(0, UNIT_KNOTS, UNIT_KNOTS), Feature(1, np.arange(3.0), np.empty(0)))
    )
    x, codes = np.array([0, 0, 0.25, 0.25, 1, 1]), np.array([0, 1, 2, 0, 1, 2])
    y, precisions = np.array([-1.2, 0.4, 1.5, -0.9, 0.8, 2.2]), np.array([3, 1, 2, 5, 0.5, 4])
    term = ObliviousTrees(
        1, 4, 4, concentration=2.0, empty_rate=0.4, oblique_rate=0.0, prior_sd=1.0, prior_dof=0.0
    )
    # A cut is uniform within one of three pairs of values, of which two extend below 0.25.
    p_low_cut = (1 + 0.25) / 3
    # A rule is its direction, its probability given that direction, and the rows that satisfy it.
    rules = [(0, 1.0, x > 2), (1, p_low_cut, x > 0), (1, 1 - p_low_cut, x > 0.5)]
    rules += [(2, 1 / 3, codes == level) for level in range(3)]
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(12)
    scales = np.exp(term.log_scale_sd * nodes)
    pseudocounts = term.concentration * np.array([0.4, 0.3, 0.3])
    masses, values = [], []
    for tree in product(rules, repeat=4):
        counts, prior, cells = np.zeros(3), 1.0, np.zeros(6, int)
        for direction, probability, is_satisfied in tree:
            urn = counts + pseudocounts
            prior *= probability * urn[direction] / urn.sum()
            counts[direction] += 1
            cells = 2 * cells + is_satisfied
        covariance = scales[:, None, None] * (cells[:, None] == cells) + np.diag(1 / precisions)
        solved = np.linalg.solve(covariance, y)
        marginal_likelihood = np.exp(-solved @ y / 2) / np.sqrt(np.linalg.det(covariance))
        masses.append(prior * node_weights * marginal_likelihood)
        count_statistics = np.tile([*counts[1:], counts @ counts], (len(scales), 1))
        values.append(np.column_stack([y - solved / precisions, count_statistics, np.log(scales)]))
    expected_means = np.average(np.concatenate(values), axis=0, weights=np.concatenate(masses))

    dataset = build_dataset(np.column_stack([x, codes]), y, precisions, design)
    draws = sample_term(term, dataset, OptionalUpdates())
    counts = [(draws.trees.used_features == feature).sum(axis=(1, 2, 3)) for feature in (0, 1)]
    squared_counts = counts[0] ** 2 + counts[1] ** 2 + (4 - sum(counts)) ** 2
    fits = evaluate_trees(draws.trees, dataset)
    statistics = [*fits.T, *counts, squared_counts, np.log(draws.tree_scale)]
    for sampled, expected in zip(statistics, expected_means, strict=True):
        assert_mean_close(sampled, expected)


def simulate_direction(rng):
    """The `features` and `weights` of a rule, or None for the empty rule."""
    if rng.random() < FIXED_VARIANCE.empty_rate:
        return None
    feature, other_feature = [0, 0, 1, 2, 3, 3][rng.integers(6)], rng.integers(2)
    if feature > 1:
        return (feature, 0), (0, 0)
    if other_feature == feature or rng.random() > FIXED_VARIANCE.oblique_rate:
        return (feature, 0), (AXIS_WEIGHT, 0)
    first, second = (AXIS_WEIGHT * rng.uniform(0.3, 1, 2)).astype(int).tolist()
    return (feature, other_feature), (first, second if rng.random() < 0.5 else -second)


def simulate_rule(rng, direction):
    if direction is None:
        return (0, 0), (0, 0), 0, 0, 0
    features, weights = direction
    if features[0] == 2:
        return *direction, 0, 0, 1
    if features[0] == 3:
        levels = rng.permutation(4)[: rng.integers(1, 4)].tolist()
        return *direction, 0, 0, sum(1 << level for level in levels) | int(rng.integers(2)) << 31
    missing_bin = 32767 if rng.random() < 0.5 else -1
    bins = DATASET.bins[list(features), :N_ROWS].astype(int)
    projections = (np.where(bins < 0, missing_bin, bins).T * weights // 2**16).sum(axis=1)
    first, *others = projections[rng.integers(N_ROWS, size=9)]
    full_range = np.array([min(weights[1], 0), weights[0] + max(weights[1], 0)]) * MAX_BIN / 2**16
    bounds = next((sorted([first, other]) for other in others if other != first), full_range)
    return *direction, np.floor(rng.uniform(*bounds)), missing_bin, 0


@cache
def simulate_rules():
    rng, rules, term = np.random.default_rng(1), [], FIXED_VARIANCE
    for _ in range(N_PRIOR_DRAWS):
        urn = []
        for urn_size in range(term.n_trees * term.depth):
            index = int(rng.random() * (urn_size + term.concentration))
            urn.append(urn[index] if index < urn_size else simulate_direction(rng))
        rules += [simulate_rule(rng, direction) for direction in urn]
    return np.array(rules, RULE).reshape(N_PRIOR_DRAWS, term.n_trees, term.depth)


def simulate_prior(term):
    rng, variance = np.random.default_rng(3), np.full(N_PRIOR_DRAWS, term.prior_sd**2)
    if dof := term.prior_dof:
        untruncated = term.prior_sd**2 * dof / rng.chisquare(dof, 2 * N_PRIOR_DRAWS)
        variance = untruncated[untruncated < term.max_sd**2][:N_PRIOR_DRAWS]
    scales = np.exp(rng.normal(0, term.log_scale_sd, (N_PRIOR_DRAWS, term.n_trees)))
    leaf_sd = np.sqrt(variance[:, None] * scales / term.n_trees)[..., None]
    leaves = np.rint(500 * leaf_sd * rng.standard_normal((*scales.shape, 1 << term.depth)))
    units = np.full(N_PRIOR_DRAWS, 0.002, np.float32)
    trees = ObliviousDraws(MIXED_DESIGN, simulate_rules(), leaves.astype(np.int16), units)
    residuals = rng.standard_normal((N_PRIOR_DRAWS, N_ROWS)) / np.sqrt(PRECISIONS)
    return JointDraws(trees, variance, scales[:, 0], residuals)


def compute_statistics(draws):
    """By name, a value for each draw."""
    trees, variance, scale, residuals = draws
    rules = trees.rules.reshape(len(variance), -1)
    features, weights = trees.used_features.reshape(*rules.shape, 2), rules["weights"]
    subset_size = np.bitwise_count(rules["subset"] & 15) * (features[..., 0] == 3)
    directions = np.concatenate([features, weights], axis=2)
    fit, log_scale = evaluate_trees(trees, DATASET), np.log(scale)
    leaves = trees.leaves[:, 0] * trees.units[:, None]
    matrices = {
        **{f"feature {j}": features[..., 0] == j for j in range(-1, 4)},
        **{f"subsets of size {size}": subset_size == size for size in (1, 2, 3)},
        "oblique": weights[..., 1] != 0,
        "negative weight": weights[..., 1] < 0,
        "cut": rules["cut"],
        "low cut": (rules["cut"] < 2400) & (weights[..., 0] != 0),
        "missing values high": rules["missing_mask"] > 0,
        "other levels in subset": rules["subset"] >> 31,
        "same direction in both trees": (directions[:, :4] == directions[:, 4:]).all(axis=2),
        "squared standardized leaves": leaves**2 / (variance * scale)[:, None],
        "log scale times log fit": log_scale[:, None] * np.log(0.1 + abs(fit)),
        "absolute fit": abs(fit),
        "contrasts": abs(np.diff(fit)),
        "squared residuals": residuals**2 * PRECISIONS,
        "residual times fit": residuals * fit * PRECISIONS,
    }
    return {
        "log variance": np.log(variance),
        "log scale": log_scale,
        "squared log scale": log_scale**2,
        **{name: values.mean(axis=1, dtype=float) for name, values in matrices.items()},
    }


@pytest.mark.parametrize("case", CASES)
def test_move_preserves_the_joint_distribution(case):
    term, updates = CASES[case]
    sampled = sample_term(term, DATASET, updates)
    assert_same_means(compute_statistics(sampled), compute_statistics(simulate_prior(term)))


def test_probit_rescaling_preserves_the_priors_of_soft_and_oblivious_trees():
    soft = SoftTrees(2, bandwidth=0.3, sparse=False, leaf_sd=0.4, leaf_dof=10.0)
    oblivious = replace(RANDOM_VARIANCE, sweeps_per_update=3)
    dataset = build_dataset(np.transpose(COLUMNS), np.arange(N_ROWS) % 2, design=MIXED_DESIGN)
    chain = create_chain(ProbitLikelihood(dataset, intercept=0.3), [soft, oblivious], seed=4)
    list(chain.run(np.zeros(1, bool), 1))  # applies the schedule, which starts the oblivious trees
    workspace, variances, leaf_precisions = chain.create_workspace(0), [], []
    for _ in range(10_000):
        chain.run_block(np.zeros(6, bool), workspace)
        variances.append(chain.states[oblivious].prior["variance"][0])
        leaf_precisions.append(chain.states[soft].prior["leaf_precision"][0])
        resample_response(chain.rng, chain.rows[:, :N_ROWS], 1)
    assert_mean_close(np.array(leaf_precisions) * soft.leaf_sd**2, 1.0)
    expected = simulate_prior(oblivious).variance
    assert_same_means({"log variance": np.log(variances)}, {"log variance": np.log(expected)})
