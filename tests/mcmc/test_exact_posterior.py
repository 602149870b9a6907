"""A chain against posteriors that are small enough for enumeration or quadrature."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import special

from bayestrees.families.classification import ProbitLikelihood
from tests.problems import (
    assert_mean_close,
    build_dataset,
    build_hard_tree,
    build_normal_likelihood,
    build_variance_tree,
    create_chain,
    sample_trace,
)

LEAF_SD, NOISE_VARIANCE = 0.8, 0.3
HARD_TREE = build_hard_tree(LEAF_SD)
MAX_SPLITS = 9  # the prior mass of larger trees is about 1e-5


def enumerate_partitions(X):
    """The prior of each (partition of the rows, number of splits), for binary columns."""

    @cache
    def enumerate_subtrees(rows, depth, max_splits):
        split_probability = 0.95 / (1 + depth) ** 2
        prior = Counter({(frozenset([rows]) - {()}, 0): 1 - split_probability})
        for column in range(X.shape[1] if max_splits else 0):
            children = (tuple(row for row in rows if X[row, column] == side) for side in (0, 1))
            subtrees = (enumerate_subtrees(child, depth + 1, max_splits - 1) for child in children)
            for left, right in itertools.product(*(subtree.items() for subtree in subtrees)):
                ((left_cells, n_left), p_left), ((right_cells, n_right), p_right) = left, right
                if (n_splits := n_left + n_right + 1) <= max_splits:
                    mass = split_probability * p_left * p_right / X.shape[1]
                    prior[left_cells | right_cells, n_splits] += mass
        return prior

    return enumerate_subtrees(tuple(range(len(X))), 0, MAX_SPLITS)


def enumerate_posterior(X, compute_leaf_log_likelihood):
    """Keyed as `enumerate_partitions` is."""
    masses = {
        (cells, n_splits): p * np.exp(sum(compute_leaf_log_likelihood([*rows]) for rows in cells))
        for (cells, n_splits), p in enumerate_partitions(X).items()
    }
    total_mass = sum(masses.values())
    return {key: mass / total_mass for key, mass in masses.items()}


def list_cells(posterior, row):
    """For each partition, the indices of the rows that are in the same leaf as `row`."""
    return [next([*rows] for rows in cells if row in rows) for cells, _ in posterior]


def assert_split_counts_match(split_counts, posterior):
    for n_splits in range(5):
        expected = sum(p for (_, n), p in posterior.items() if n == n_splits)
        assert_mean_close(split_counts == n_splits, expected)


@pytest.mark.parametrize(
    ("columns", "weights"),
    [
        ([[0, 0, 0, 1, 1, 1]], [1, 1, 1, 1, 1, 1]),
        ([[0, 0, 0, 1, 1, 1], [0, 1, 1, 0, 0, 1]], [1, 1, 1, 1, 1, 1]),
        ([[0, 0, 0, 1, 1, 1], [0, 1, 1, 0, 0, 1]], [3, 0.5, 1, 2, 0.25, 1]),
    ],
)
def test_split_counts_and_fits_match_enumeration(columns, weights):
    X, weights = np.array(columns, float).T, np.array(weights, float)
    y = np.array([-0.9, -0.1, 0.2, 0.3, 0.1, 1.4])

    def compute_leaf_posterior(rows):
        precision = weights[rows].sum() / NOISE_VARIANCE + LEAF_SD**-2
        return weights[rows] @ y[rows] / NOISE_VARIANCE / precision, precision

    def compute_leaf_log_likelihood(rows):
        mean, precision = compute_leaf_posterior(rows)
        return mean**2 * precision / 2 - np.log(precision * LEAF_SD**2) / 2

    posterior = enumerate_posterior(X, compute_leaf_log_likelihood)
    dataset = build_dataset(X, y, weights)
    likelihood = build_normal_likelihood(dataset, NOISE_VARIANCE)
    draws = sample_trace(create_chain(likelihood, [HARD_TREE])).mean
    assert_split_counts_match(draws.trees.sizes, posterior)
    fits, probabilities = draws.evaluate(dataset.features), np.array([*posterior.values()])
    for row in range(len(y)):
        mean, precision = np.transpose([*map(compute_leaf_posterior, list_cells(posterior, row))])
        assert_mean_close(fits[:, row], probabilities @ mean)
        assert_mean_close(fits[:, row] ** 2, probabilities @ (mean**2 + 1 / precision))


@pytest.mark.slow
def test_split_columns_follow_the_dirichlet_prior_under_a_flat_likelihood():
    """With many splits and a low concentration, proposals differ most from that prior."""
    n_columns, concentration, trees = 6, 1.0, replace(HARD_TREE, n_trees=12)
    dataset = build_dataset(np.zeros((2, n_columns)), np.zeros(2))
    chain = create_chain(build_normal_likelihood(dataset, 1e9), [trees])
    chain.states[trees].prior["concentration"] = concentration
    draws = sample_trace(chain).mean.trees
    cells = draws.find_draws() * n_columns + draws.splits["feature"]
    counts = np.bincount(cells, minlength=len(draws.sizes) * n_columns).reshape(-1, n_columns)
    same_column_rate = (counts * (counts - 1)).sum(axis=1) / (draws.sizes * (draws.sizes - 1))
    assert_mean_close(same_column_rate, (1 + concentration / n_columns) / (1 + concentration))


def test_variance_tree_matches_enumeration():
    X = np.array([[0, 0, 0, 1, 1, 1], [0, 1, 1, 0, 0, 1]], float).T
    y, weights = np.array([0.1, -0.1, 0.2, 1.5, -2.0, 0.3]), np.array([3, 1, 2, 1, 0.5, 1])
    prior_shape = 3.0

    def compute_leaf_posterior(rows):
        squares = weights[rows] @ y[rows] ** 2 / NOISE_VARIANCE
        return prior_shape + weights[rows].sum() / 2, prior_shape + squares / 2

    def compute_leaf_log_likelihood(rows):
        shape, rate = compute_leaf_posterior(rows)
        constant = prior_shape * np.log(prior_shape) - special.gammaln(prior_shape)
        return constant + special.gammaln(shape) - shape * np.log(rate)

    posterior = enumerate_posterior(X, compute_leaf_log_likelihood)
    dataset = build_dataset(X, y, weights)
    terms = [build_hard_tree(1e-5), build_variance_tree(prior_shape)]
    draws = sample_trace(
        create_chain(build_normal_likelihood(dataset, NOISE_VARIANCE), terms)
    ).noise
    assert_split_counts_match(draws.trees.sizes, posterior)
    precision_factors = np.exp(draws.evaluate(dataset.features))
    for row in range(len(y)):
        shape, rate = np.transpose([*map(compute_leaf_posterior, list_cells(posterior, row))])
        assert_mean_close(precision_factors[:, row], (shape / rate) @ [*posterior.values()])


@pytest.mark.parametrize(
    ("positive_weight", "negative_weight", "tolerance"),
    [(1, 1, 1e-4), (5, 2, 1e-4), (2.5, 0.4, 0.01), (300, 40, 1e-3)],
)
def test_weighted_probit_matches_quadrature(positive_weight, negative_weight, tolerance):
    """Integer weights up to 16 are exact. Others match two moments, so `tolerance` is larger."""
    grid, weights = np.linspace(-5, 5, 20_001), [positive_weight, negative_weight]
    log_likelihood = weights @ special.log_ndtr([grid, -grid])
    mass = special.softmax(log_likelihood - grid**2 / 2 / LEAF_SD**2)
    dataset = build_dataset(np.zeros((2, 1)), [1, 0], weights)
    draws = sample_trace(create_chain(ProbitLikelihood(dataset), [HARD_TREE])).mean
    fit, mean = draws.evaluate(dataset.features)[:, 0], mass @ grid
    assert_mean_close(fit, mean, tolerance)
    assert_mean_close((fit - mean) ** 2, mass @ (grid - mean) ** 2, tolerance / 5)
