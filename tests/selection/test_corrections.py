"""The intercept shift, the rate cap and the temperature change predictions, not the likelihood."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from bayestrees import BARTClassifier, BARTRegressor
from bayestrees.selection.corrections import Corrections
from benchmarks.skewed_datasets import simulate_dataset
from tests.skewed_fits import SHORT_FIT, TINY_FIT, fit_dataset


@pytest.fixture(scope="module")
def count_model():
    """A model of multiplicative effects, no two of which occur together in training, and its y."""
    rng = np.random.default_rng(0)
    X = np.eye(5)[rng.integers(5, size=400)][:, 1:]
    y = rng.poisson(np.exp(3 * X.sum(axis=1)))
    return BARTRegressor(**SHORT_FIT).fit(X, y, exposure=1), y


@pytest.fixture(scope="module")
def separable_classifier():
    """A model of four well-separated classes, and held-out X and y."""
    rng = np.random.default_rng(0)
    y = np.arange(1400) % 4
    X = rng.normal(size=(4, 16))[y] + rng.normal(size=(1400, 16))
    model = BARTClassifier(n_trees=10, chains=2, warmup=100, draws=50, random_state=0)
    return model.fit(X[:400], y[:400]), X[400:], y[400:]


def evaluate_predictor(model, name, X):
    """(draw, row) values of the sampled terms, with no correction."""
    features = model.posterior_.design.build_matrix(model.schema_.encode(X))
    return model.posterior_.predictors[name].evaluate(features)[:, : len(X)].astype(np.float64)


def assert_draws_close(actual, expected):
    """`actual` has separate chain and draw axes. The tolerance is for float32 predictors."""
    np.testing.assert_allclose(np.concatenate(np.asarray(actual)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zeros", "claims", "lognormal", "overdispersed", "delays"])
def test_intercept_shift_matches_the_training_mean(name):
    model, train = fit_dataset(name)
    assert model.predict(train.X).mean() == pytest.approx(train.y.mean(), rel=1e-3)


def test_intercept_shift_moves_a_central_quantile_of_mixture_errors_less_than_the_mean():
    model, train = fit_dataset("delays")
    posterior, encoded = model.posterior_, model.schema_.encode(train.X[:50])
    corrections = Corrections(intercept_shift=posterior.corrections.intercept_shift + 0.05)
    shifted = replace(posterior, corrections=corrections)
    mean_change = shifted.predict_mean(encoded) - posterior.predict_mean(encoded)
    before, after = (p.predict_quantiles(encoded, [0.25])[:, 0] for p in (posterior, shifted))
    assert (mean_change > 0).all() and (after - before < mean_change / 2).all()


def test_intercept_shift_applies_to_predictions_but_not_the_log_likelihood():
    X, y, _ = simulate_dataset("claims", 300, 0)
    model = BARTRegressor(**TINY_FIT, family="normal", varying_noise=True).fit(X, y)
    posterior = model.posterior_
    shift, (center, scale) = posterior.corrections.intercept_shift, posterior.family.units
    assert abs(shift) > 0.01
    mean = center + scale * evaluate_predictor(model, "mean", X)
    sd = scale * posterior.parameters["sds"] * np.exp(-evaluate_predictor(model, "noise", X) / 2)
    assert_draws_close(model.to_arviz()["log_likelihood"]["y"], stats.norm.logpdf(y, mean, sd))
    assert_draws_close(model.predict_draws(X), mean + scale * shift)


def test_intercept_shift_of_mixture_errors_does_not_apply_to_the_log_likelihood():
    model, train = fit_dataset("delays")
    posterior, X, y = model.posterior_, train.X[:50], train.y[:50]
    assert posterior.family.is_mixture and abs(posterior.corrections.intercept_shift) > 0.001
    weights, means, sds = (
        posterior.parameters[name].T[..., None] for name in ("shares", "means", "sds")
    )
    sd_factor = np.exp(-evaluate_predictor(model, "noise", X) / 2)
    locations = evaluate_predictor(model, "mean", X) + sd_factor * means
    transform = posterior.family.transform
    log_densities = stats.norm.logpdf(transform.to_latent(y), locations, sd_factor * sds)
    expected = special.logsumexp(log_densities, 0, weights) + transform.compute_log_jacobian(y)
    assert_draws_close(model.to_arviz(X, y)["log_likelihood"]["y"], expected)


def test_rate_cap_bounds_extrapolated_multiplicative_effects(count_model):
    model, y = count_model
    assert model.predict_draws(np.ones((1, 4))).max() < 2 * y.max()


def test_rate_cap_applies_to_predictions_but_not_the_log_likelihood(count_model):
    model, X, y = count_model[0], np.tri(4), np.array([20, 30, 100, 500])
    corrections = model.posterior_.corrections
    rate = np.exp(evaluate_predictor(model, "mean", X))
    assert rate.min() < corrections.max_rate < rate.max() / 2
    size = 1 / model.posterior_.parameters["dispersion"][:, None]
    expected = stats.nbinom.logpmf(y, size, size / (size + rate))
    assert_draws_close(model.to_arviz(X, y)["log_likelihood"]["y"], expected)
    shifted_rate = rate * np.exp(corrections.intercept_shift)
    assert_draws_close(model.predict_draws(X), np.minimum(shifted_rate, corrections.max_rate))


@pytest.mark.slow
def test_temperature_scaling_calibrates_separable_classes_on_held_out_rows(separable_classifier):
    model, X, y = separable_classifier
    assert model.posterior_.corrections.inverse_temperature > 1.1
    uncorrected = replace(model.posterior_, corrections=Corrections())
    unscaled_overconfidence, overconfidence = (
        probabilities.max(axis=1) - (probabilities.argmax(axis=1) == y)
        for probabilities in (uncorrected.predict_mean(X), model.predict_proba(X))
    )
    assert unscaled_overconfidence.mean() < overconfidence.mean()
    # `inverse_temperature` was itself estimated from 240 rows.
    assert abs(overconfidence.mean()) < 4 * overconfidence.std() * np.sqrt(1 / 1000 + 1 / 240)


@pytest.mark.slow
def test_temperature_applies_to_predictions_but_not_the_log_likelihood(separable_classifier):
    model, X, y = separable_classifier
    inverse_temperature = model.posterior_.corrections.inverse_temperature
    assert inverse_temperature > 1.1
    logits = np.stack([evaluate_predictor(model, f"class{i}", X) for i in range(4)], axis=-1)
    expected = special.log_softmax(logits, axis=-1)[:, np.arange(len(y)), y]
    assert_draws_close(model.to_arviz(X, y)["log_likelihood"]["y"], expected)
    scaled_logits = logits + (inverse_temperature - 1) * logits.mean(axis=0)
    assert_draws_close(model.predict_draws(X), special.softmax(scaled_logits, axis=-1))
