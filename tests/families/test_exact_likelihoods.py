"""Each likelihood's chain against importance sampling from an independent simulation of its prior.

There are two groups of rows and one hard tree, which separates them unless its root is a leaf.
"""

from dataclasses import replace

import numpy as np
import pytest
from numba import njit
from scipy import special, stats

from bayestrees.families.count import CountLikelihood
from bayestrees.families.mixture_errors import MixtureLikelihood, augment_tilt
from bayestrees.families.normal import StudentLikelihood
from tests.problems import (
    assert_mean_close,
    build_dataset,
    build_hard_tree,
    build_normal_likelihood,
    build_variance_tree,
    compute_batch_means,
    create_chain,
    sample_trace,
)

pytestmark = pytest.mark.slow

GROUPS = np.array([0, 0, 0, 1, 1])
X = GROUPS[:, None]
LEAF_SD, GAMMA_SHAPE, N_PRIOR_DRAWS = 0.8, 3.0, 300_000


def simulate_trees(rng):
    """(draw, row): the fit, and the precision factor."""

    def assign_leaves(leaves):
        is_split = rng.random((N_PRIOR_DRAWS, 1)) < 0.95
        return np.where(is_split, leaves, leaves[:, :1])[:, GROUPS]

    gamma_leaves = rng.gamma(GAMMA_SHAPE, 1 / GAMMA_SHAPE, (N_PRIOR_DRAWS, 2))
    return assign_leaves(rng.normal(0, LEAF_SD, (N_PRIOR_DRAWS, 2))), assign_leaves(gamma_leaves)


def assert_same_posterior(likelihood, log_density, prior_trees, prior_parameters, summarize_draws):
    """`log_density` is (prior draw, row). `summarize_draws` maps parameters to named statistics."""

    def compute_statistics(fit, log_factor, parameters):
        statistics = summarize_draws(parameters)
        for row in (0, 3):
            statistics |= {f"fit {row}": fit[:, row], f"fit² {row}": fit[:, row] ** 2}
            if likelihood.has_noise:
                statistics[f"log precision factor {row}"] = log_factor[:, row]
        return statistics

    variance_terms = [build_variance_tree(GAMMA_SHAPE)] if likelihood.has_noise else []
    trace = sample_trace(create_chain(likelihood, [build_hard_tree(LEAF_SD), *variance_terms]))
    predictors = (
        draws.evaluate(likelihood.dataset.features) for draws in (trace.mean, trace.noise)
    )
    sampled = compute_statistics(*predictors, trace.parameters)
    prior = compute_statistics(prior_trees[0], np.log(prior_trees[1]), prior_parameters)
    importance_weights, z_scores = special.softmax(log_density @ likelihood.dataset.weights), {}
    for name, values in prior.items():
        expected, batch_means = importance_weights @ values, compute_batch_means(sampled[name])
        importance_error = np.linalg.norm(importance_weights * (values - expected))
        error = np.hypot(stats.sem(batch_means), importance_error)
        z_scores[name] = (batch_means.mean() - expected) / error
    assert {name: round(z, 1) for name, z in z_scores.items() if not abs(z) < 4.5} == {}


def test_counts_with_exposure_and_weights_match_importance_sampling():
    rng, y = np.random.default_rng(1), np.array([0, 1, 9, 0, 2])
    exposure, trees = np.array([0.5, 1, 2, 3, 0.7]), simulate_trees(rng)
    size = np.exp(rng.normal(0.3, 1.5, (N_PRIOR_DRAWS, 1)))
    log_density = stats.nbinom.logpmf(y, size, size / (size + exposure * np.exp(trees[0])))
    dataset = replace(build_dataset(X, y, [2, 0.4, 1, 1, 1.5]), exposure=exposure)
    likelihood = CountLikelihood(dataset, np.array([0.0, 0.3]))

    def summarize_draws(parameters):
        log_dispersion = np.log(parameters["dispersion"])
        return {"log dispersion": log_dispersion, "squared log dispersion": log_dispersion**2}

    parameters = {"dispersion": 1 / size[:, 0]}
    assert_same_posterior(likelihood, log_density, trees, parameters, summarize_draws)


def test_student_errors_with_weights_and_variance_trees_match_importance_sampling():
    rng, y = np.random.default_rng(1), np.array([0.1, -0.2, 5.0, 0.9, 0.5])
    fit, precision_factor = trees = simulate_trees(rng)
    sd = np.sqrt(6 * 0.4 / rng.chisquare(6, (N_PRIOR_DRAWS, 1)))
    nu = 2 + rng.gamma(2, 5, (N_PRIOR_DRAWS, 1))
    log_density = stats.t.logpdf(y, nu, fit, sd / np.sqrt(precision_factor))
    dataset = build_dataset(X, y, [2, 1.6, 0.7, 1, 1])
    likelihood = StudentLikelihood(dataset, np.array([1, 6, 0.4, 5]))

    def summarize_draws(parameters):
        return {"log sd": np.log(parameters["sds"][:, 0]), "log nu": np.log(parameters["nu"] - 2)}

    parameters = {"sds": sd, "nu": nu[:, 0]}
    assert_same_posterior(likelihood, log_density, trees, parameters, summarize_draws)


@pytest.mark.parametrize("is_mixture", [True, False])
def test_censored_errors_with_weights_and_variance_trees_match_importance_sampling(is_mixture):
    rng = np.random.default_rng(1)
    lower, upper = np.array([-0.4, -np.inf, 1.8, 0.2, 1.0]), np.array([-0.4, 0.0, 1.8, 0.7, np.inf])
    fit, precision_factor = trees = simulate_trees(rng)
    prior_sds = 0.8 * np.array([0.35, 0.7, 1.4, 2.8] if is_mixture else [1])
    proportions = rng.dirichlet([2, 2, 1, 0.3] if is_mixture else [1], N_PRIOR_DRAWS)
    sds = prior_sds * np.sqrt(4 / rng.chisquare(4, proportions.shape))
    means = is_mixture * rng.normal(0, sds / np.sqrt(0.5))
    inverse_scale, density = np.sqrt(precision_factor), 1e-300
    for k in range(len(prior_sds)):
        proportion, mean, sd = proportions[:, [k]], means[:, [k]], sds[:, [k]]
        z_lower, z_upper = (((bound - fit) * inverse_scale - mean) / sd for bound in (lower, upper))
        point_density = np.exp(-(z_lower**2) / 2) * inverse_scale / sd
        interval_mass = special.ndtr(z_upper) - special.ndtr(z_lower)
        density += proportion * np.where(lower == upper, point_density, interval_mass)
    normal = build_normal_likelihood(build_dataset(X, np.zeros(5), [2, 1, 1, 2, 1]), 1)
    likelihood = MixtureLikelihood.from_bounds(normal, (lower, upper), 0.8, is_mixture)

    def summarize_draws(parameters):
        statistics = {f"log sd {k}": np.log(sd) for k, sd in enumerate(parameters["sds"].T)}
        for name in ("shares", "means") if is_mixture else ():
            for k, values in enumerate(parameters[name].T):
                statistics |= {f"{name} {k}": values, f"absolute {name} {k}": abs(values)}
        return statistics

    parameters = {"sds": sds, "shares": proportions, "means": means}
    assert_same_posterior(likelihood, np.log(density), trees, parameters, summarize_draws)


@njit
def sample_tilted_precisions(rng, tilt):
    """A Gibbs chain for a gamma(3, 2) precision t, tilted by exp(tilt * sqrt(t))."""
    draws, t = np.empty(50_000), 1.0
    for i in range(len(draws)):
        count, squares = augment_tilt(rng, tilt * np.sqrt(t))
        t = draws[i] = rng.standard_gamma(3 + count / 2) / (2 + squares / t / 2)
    return draws


@pytest.mark.parametrize("tilt", [-4.0, -0.3, 2.0])
def test_tilt_augmentation_matches_quadrature(tilt):
    t = np.linspace(1e-4, 40, 100_000)
    mass = special.softmax(stats.gamma.logpdf(t, 3, scale=0.5) + tilt * np.sqrt(t))
    assert_mean_close(sample_tilted_precisions(np.random.default_rng(0), tilt), mass @ t)
