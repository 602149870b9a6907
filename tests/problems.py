"""Small problems and Monte Carlo assertions, for the tests that drive a chain directly."""

import numpy as np
from scipy import stats

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import Design, Feature
from bayestrees.families.normal import NormalLikelihood
from bayestrees.mcmc.chain import Chain, Trace
from bayestrees.terms.rows import RESIDUAL, RESPONSE, TARGET
from bayestrees.terms.soft_trees.term import SoftTrees
from bayestrees.terms.variance_trees import VarianceTrees

UNIT_KNOTS = np.array([0.0, 1.0])
# Column 0 is numeric, column 1 is numeric with a missingness indicator, and column 2 has 4 levels.
MIXED_DESIGN = Design(
    3,
    (
        Feature(0, UNIT_KNOTS, UNIT_KNOTS),
        Feature(1, UNIT_KNOTS, UNIT_KNOTS),
        Feature(1, np.array([np.nan]), np.empty(0)),
        Feature(2, np.arange(4.0), np.empty(0)),
    ),
)
N_BATCHES = 50


def build_unit_design(n_columns):
    return Design(n_columns, tuple(Feature(j, UNIT_KNOTS, UNIT_KNOTS) for j in range(n_columns)))


def build_dataset(X, y, weights=None, design=None):
    """`X` is (row, column), encoded. By default every column is numeric on [0, 1]."""
    X = np.asarray(X, float)
    design = design or build_unit_design(X.shape[1])
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    return Dataset(design, design.build_matrix(X), np.asarray(y, float), weights)


def build_normal_likelihood(dataset, variance, dof=0.0):
    """`dof` = 0 holds the noise variance fixed."""
    return NormalLikelihood(dataset, np.array([1 / variance, dof, variance]))


def build_hard_tree(leaf_sd, leaf_dof=0.0):
    return SoftTrees(1, bandwidth=0.0, sparse=False, leaf_sd=leaf_sd, leaf_dof=leaf_dof)


def build_variance_tree(gamma_shape):
    return VarianceTrees(1, bandwidth=0.0, sparse=False, leaf_sd=gamma_shape**-0.5)


def create_chain(likelihood, terms, seed=0):
    """A chain with no warm-up schedule."""
    return Chain(likelihood, terms, 0, np.random.default_rng(seed))


def sample_trace(chain, n_draws=200_000, burn_in=1000):
    is_kept = np.arange(burn_in + n_draws) >= burn_in
    return Trace.concatenate([part for _, parts in chain.run(is_kept, 10_000) for part in parts])


def compute_batch_means(values):
    return np.reshape(values, (N_BATCHES, -1)).mean(axis=1, dtype=float)


def assert_mean_close(values, expected, tolerance=1e-4):
    """Within 4.5 batch-means standard errors, plus the absolute `tolerance`."""
    batch_means = compute_batch_means(values)
    actual, margin = batch_means.mean(), 4.5 * stats.sem(batch_means) + tolerance
    assert abs(actual - expected) < margin, f"Expected mean {expected} ± {margin}; got {actual}."


def assert_same_means(sampled, reference):
    """Both map names to draws: those of a chain in `sampled`, and independent ones in `reference`.

    Over 200 comparisons, 4.5 standard errors keep the false positive rate under 1%.
    """
    z_scores = {}
    for name, values in sampled.items():
        batch_means, expected = compute_batch_means(values), np.asarray(reference[name], float)
        error = np.hypot(stats.sem(batch_means), stats.sem(expected))
        difference = batch_means.mean() - expected.mean()
        if not abs(difference) <= 4.5 * error + 1e-9:
            z_scores[name] = float(round(difference / error, 1))
    assert not z_scores, f"Expected |z| <= 4.5; got {z_scores}."


def resample_response(rng, rows, precision):
    """Geweke's data step: normal responses about the current fit, and their signs as targets."""
    errors = rng.standard_normal(rows.shape[1]) / np.sqrt(precision)
    rows[RESPONSE] += errors - rows[RESIDUAL]
    rows[RESIDUAL], rows[TARGET] = errors, rows[RESPONSE] > 0
