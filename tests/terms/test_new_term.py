"""One entry in `TERM_TYPES` makes a term work in the estimators, in model files and in PyMC."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from bayestrees import BARTClassifier, BARTRegressor, InputError, load
from bayestrees.families.classification import ProbitLikelihood
from bayestrees.terms import registry
from tests.problems import (
    assert_mean_close,
    build_dataset,
    build_hard_tree,
    build_normal_likelihood,
    create_chain,
    sample_trace,
)
from tests.terms.linear_term import LinearDraws, LinearTerm

pytestmark = pytest.mark.slow

FEATURE, WEIGHTS = np.array([0.0, 0.25, 0.5, 0.875, 1.0]), np.array([2, 1, 3, 1, 2])
COVARIATE, PRIOR_SD = 2 * FEATURE - 1, 0.7


@pytest.fixture(autouse=True)
def register_term(monkeypatch):
    monkeypatch.setattr(registry, "TERM_TYPES", [*registry.TERM_TYPES, LinearTerm])


def sample_coefficients(likelihood):
    """The tree's leaves are negligible, and alone they would allow the probit's rescaling."""
    terms = [build_hard_tree(1e-5, leaf_dof=4.0), LinearTerm(PRIOR_SD)]
    return sample_trace(create_chain(likelihood, terms), 100_000).mean.terms[1].coefficients


def simulate_data(n_rows=200):
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, 3))
    return X, 4 * (X[:, 0] - 0.5) + (X[:, 1] > 0.5) - 0.5 + 0.5 * rng.standard_normal(n_rows)


def fit_estimator(n_classes):
    """A regressor if `n_classes` is 0."""
    X, y = simulate_data()
    if n_classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
    estimator_type = BARTClassifier if n_classes else BARTRegressor
    return estimator_type(n_trees=5, chains=2, warmup=100, draws=100, random_state=0).fit(X, y), X


def get_linear_draws(predictor):
    (draws,) = (term for term in predictor.terms if isinstance(term, LinearDraws))
    return draws


def test_coefficient_matches_the_conjugate_posterior():
    y, noise_variance = np.array([-1.2, 0.1, 0.3, 0.4, 0.9]), 1.5
    dataset = build_dataset(FEATURE[:, None], y, WEIGHTS)
    sampled = sample_coefficients(build_normal_likelihood(dataset, noise_variance))
    precision = PRIOR_SD**-2 + WEIGHTS @ COVARIATE**2 / noise_variance
    mean = WEIGHTS @ (COVARIATE * y) / noise_variance / precision
    assert_mean_close(sampled, mean)
    assert_mean_close((sampled - mean) ** 2, 1 / precision)


def test_coefficient_matches_quadrature_under_a_likelihood_that_rescales_terms():
    y = np.array([0, 1, 0, 1, 1])
    likelihood = ProbitLikelihood(build_dataset(FEATURE[:, None], y, WEIGHTS))
    sampled, grid = sample_coefficients(likelihood), np.linspace(-6, 6, 2001)
    fit = likelihood.intercept + np.outer(grid, COVARIATE)
    log_likelihood = special.log_ndtr((2 * y - 1) * fit) @ WEIGHTS
    posterior = special.softmax(log_likelihood - (grid / PRIOR_SD) ** 2 / 2)
    assert_mean_close(sampled, posterior @ grid)
    assert_mean_close(sampled**2, posterior @ grid**2)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_estimator_predictions_include_the_draws(n_classes):
    model, X = fit_estimator(n_classes)
    posterior, encoded = model.posterior_, model.schema_.encode(X)
    name = posterior.family.predictor_names[-1]
    predictor, features = posterior.predictors[name], posterior.design.build_matrix(encoded)
    linear = get_linear_draws(predictor)
    assert linear.coefficients.shape == (200,)
    assert linear.coefficients.mean() > 0 and linear.coefficients.std() > 0

    reduced = replace(predictor, terms=tuple(t for t in predictor.terms if t is not linear))
    difference = predictor.evaluate(features) - reduced.evaluate(features)
    expected = np.outer(linear.coefficients, 2 * features[0] - 1)
    np.testing.assert_allclose(difference[:, : len(X)], expected[:, : len(X)], atol=1e-5)

    predictions = model.predict_draws(X)
    model.posterior_ = replace(posterior, predictors={**posterior.predictors, name: reduced})
    assert np.abs(model.predict_draws(X) - predictions).mean() > 0.01


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_model_file_round_trip_preserves_predictions(n_classes, tmp_path):
    model, X = fit_estimator(n_classes)
    model.save(tmp_path / "model.bart")
    loaded = load(tmp_path / "model.bart")
    assert all(map(get_linear_draws, loaded.posterior_.mean_predictors))
    np.testing.assert_array_equal(loaded.predict_draws(X), model.predict_draws(X))


def test_loading_an_unregistered_term_raises_an_error_that_names_it(tmp_path):
    fit_estimator(0)[0].save(tmp_path / "model.bart")
    registry.TERM_TYPES.remove(LinearTerm)
    with pytest.raises(InputError, match="got 'linear'"):
        load(tmp_path / "model.bart")


def test_packed_pymc_draws_hold_the_term_and_reproduce_the_variable():
    import pymc as pm

    from bayestrees.pymc import BART, fitted_term

    X, y = simulate_data()
    options = {"cores": 1, "random_seed": 0, "quiet": True, "compute_convergence_checks": False}
    with pm.Model():
        pm.Normal("y", BART("f", X, n_trees=5), 0.5, observed=y)
        data = pm.sample(100, tune=100, chains=2, **options)
    term, f = fitted_term(data, "f"), data["posterior"]["f"].to_numpy()
    coefficients = get_linear_draws(term.posterior_.predictors["mean"]).coefficients
    assert coefficients.mean() > 0 and coefficients.std() > 0
    np.testing.assert_allclose(term.predict_draws(X), f, atol=1e-5)
    assert np.std(y - f.mean(axis=(0, 1))) == pytest.approx(0.5, abs=0.1)
