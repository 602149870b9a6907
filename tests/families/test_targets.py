"""Skewed, count, bounded and zero-inflated targets, through the estimators."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from bayestrees import BARTClassifier, BARTRegressor, InputError, explain, gated_predict, load
from bayestrees.selection.corrections import Corrections
from benchmarks.skewed_datasets import simulate_dataset
from tests.skewed_fits import SHORT_FIT, TINY_FIT, fit_dataset

# By dataset: the expected family, and the lower and upper bounds of y.
DATASETS = {
    "zeros": ("hurdle", 0, np.inf),
    "claims": ("hurdle", 0, np.inf),
    "lognormal": ("positive", 1e-300, np.inf),
    "overdispersed": ("count", 0, np.inf),
    "ratings": ("normal", 1, 5),
    "shares": ("normal", 0, 1),
    "delays": ("normal", -np.inf, np.inf),
}
# At 300 rows, "zeros" has about 30 nonzero targets, so only its larger sample has much power.
TRAINING_SIZES = [("zeros", 300), *((name, 1500) for name in DATASETS)]
MAX_Z_SCORE = 4


def assert_held_out_mean_close(model, name, n_train):
    """The mean prediction for held-out rows is close to the simulation's true mean.

    The standard error depends on the simulation alone: it is that of the mean of `n_train` noise
    terms, plus that of averaging over the held-out rows.
    """
    test, population = simulate_dataset(name, 2000, 1), simulate_dataset(name, 200_000, 2)
    noise_variance = np.var(population.y - population.mean)
    standard_error = np.sqrt(noise_variance / n_train + population.mean.var() / len(test.y))
    assert model.predict(test.X).mean() == pytest.approx(
        test.mean.mean(), abs=MAX_Z_SCORE * standard_error
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_default_family_respects_the_support_of_the_target(name):
    model, test = fit_dataset(name)[0], simulate_dataset(name, 2000, 1)
    family, minimum, maximum = DATASETS[name]
    assert model.family_ == family and f"is {family}, because" in model.family_reason_
    lower, upper = model.predict_interval(test.X, kind="predictive").T
    assert minimum <= lower.min() and upper.max() <= maximum
    if (test.y == np.rint(test.y)).all():
        assert (lower == np.rint(lower)).all() and (upper == np.rint(upper)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n_train"), TRAINING_SIZES)
def test_default_family_recovers_the_true_mean_on_held_out_rows(name, n_train):
    model, test = fit_dataset(name, n_train)[0], simulate_dataset(name, 2000, 1)
    assert_held_out_mean_close(model, name, n_train)
    draws = model.predict_draws(test.X)
    assert np.mean(abs(draws.mean(axis=(0, 1)) - test.mean) < 4 * draws.std(axis=(0, 1))) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n_train"), TRAINING_SIZES)
def test_default_family_has_calibrated_tails_on_held_out_rows(name, n_train):
    """A 5% quantile q has P(y < q) <= 0.05 <= P(y <= q), with or without ties."""
    model, test = fit_dataset(name, n_train)[0], simulate_dataset(name, 2000, 1)
    lower, upper = model.predict_interval(test.X, kind="predictive").T
    # The held-out count beyond a sample quantile of the training rows is beta-binomial. A normal
    # approximation would make `min_count` negative for 300 training rows.
    tail_count = stats.betabinom(len(test.y), 0.05 * n_train, 0.95 * n_train)
    min_count, max_count = tail_count.ppf(stats.norm.cdf([-MAX_Z_SCORE, MAX_Z_SCORE]))
    assert min_count > 0
    for excess in (lower - test.y, test.y - upper):
        assert np.sum(excess > 0) <= max_count
        assert np.sum(excess >= 0) >= min_count


@pytest.mark.slow
@pytest.mark.parametrize("varying_noise", [None, True])
def test_normal_family_recovers_the_true_mean_of_a_skewed_target(varying_noise):
    X, y, _ = simulate_dataset("claims", 1000, 0)
    model = BARTRegressor(**SHORT_FIT, family="normal", varying_noise=varying_noise).fit(X, y)
    assert_held_out_mean_close(model, "claims", len(y))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DATASETS, "student"])
def test_means_quantiles_draws_and_densities_describe_one_distribution(name):
    model, train = fit_dataset(name)
    row = train.X[:1]
    repeated_rows = row.loc[row.index.repeat(200)]
    outcomes = model.predict_draws(repeated_rows, kind="predictive").ravel()
    assert abs(outcomes.mean() - model.predict(row)[0]) < 4.5 * stats.sem(outcomes)
    levels = np.array([0.05, 0.5, 0.95, 0.99])
    quantiles = model.predict_quantiles(row, levels)[0]
    # Quantiles may be computed from a subset of the draws, which adds Monte Carlo error.
    tolerance = 8 * np.sqrt(levels * (1 - levels) / len(outcomes))
    assert ((outcomes[:, None] < quantiles).mean(axis=0) < levels + tolerance).all()
    assert ((outcomes[:, None] <= quantiles).mean(axis=0) > levels - tolerance).all()

    # The log likelihood excludes corrections, so it is compared with uncorrected outcomes.
    uncorrected = copy.copy(model)
    uncorrected.posterior_ = replace(model.posterior_, corrections=Corrections())
    outcomes = uncorrected.predict_draws(repeated_rows, kind="predictive").ravel()
    low, high = np.quantile(outcomes[outcomes != 0], [0.1, 0.9], method="nearest")
    if is_discrete := model.posterior_.family.is_discrete:
        grid = np.arange(low, high + 1)
    else:
        grid = np.geomspace(1, high - low + 1, 400) + low - 1
    data = uncorrected.to_arviz(row.loc[row.index.repeat(len(grid))], grid)
    density = np.exp(data["log_likelihood"]["y"].to_numpy()).mean(axis=(0, 1))
    mass = density.sum() if is_discrete else np.trapezoid(density, grid)
    assert mass == pytest.approx(np.mean((low <= outcomes) & (outcomes <= high)), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["claims", "lognormal", "overdispersed", "delays", "student"])
def test_every_family_is_saved_gated_and_explained(name, tmp_path):
    model, train = fit_dataset(name)
    X = train.X[:40]
    model.save(tmp_path / "m.bart")
    loaded = load(tmp_path / "m.bart")
    assert (loaded.family_, loaded.family_reason_) == (model.family_, model.family_reason_)
    pd.testing.assert_frame_equal(gated_predict(loaded, X), gated_predict(model, X))
    pd.testing.assert_frame_equal(gated_predict(model, X[-1:]), gated_predict(model, X)[-1:])
    for kind in ("credible", "predictive"):
        np.testing.assert_array_equal(loaded.predict_draws(X, kind), model.predict_draws(X, kind))
    assert model.diagnostics_.parameters and np.isfinite(model.diagnostics_.table).all(axis=None)
    if name != "claims":  # its signal-to-noise ratio is too low
        assert set(model.inclusion_["share"].nlargest(2).index) == {"a", "b"}
        assert set(explain.driver_effects(model, X).std().nlargest(2).index) == {"a", "b"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Pareto")
@pytest.mark.parametrize("name", ["claims", "overdispersed"])
def test_arviz_predictive_checks_run_after_a_netcdf_round_trip(name, tmp_path):
    import arviz as az
    import matplotlib.pyplot as plt

    model, train = fit_dataset(name)
    model.to_arviz(train.X[:80], train.y[:80]).to_netcdf(tmp_path / "fit.nc")
    data = az.from_netcdf(tmp_path / "fit.nc")
    pit = az.loo_pit(data)["y"].to_numpy()
    assert abs(pit.mean() - 0.5) < 4.5 * np.sqrt(1 / 12 / len(pit))
    with warnings.catch_warnings(action="ignore"):
        az.plot_ppc_dist(data, kind="ecdf", backend="matplotlib")
        az.plot_loo_pit(data, backend="matplotlib")
    plt.close("all")


def test_quantiles_of_proportions_with_an_atom_stay_in_the_unit_interval():
    rng = np.random.default_rng(0)
    X = rng.random((300, 2))
    y = np.append(np.where(rng.random(299) < 0.4, 0.5, rng.random(299)), 0)
    bounds = BARTRegressor(**TINY_FIT).fit(X, y).predict_quantiles(X, [1e-4, 1 - 1e-4])
    assert bounds.min() >= 0 and bounds.max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("by_name", [False, True])
def test_counts_scale_with_exposure(by_name, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"load": rng.random(1000), "Hours": rng.lognormal(0, 1, 1000).round(1)})
    rate, hours = np.exp(2 * X["load"].to_numpy() - 1), X["Hours"].to_numpy()
    assert (hours == 0).any()
    y, exposure = rng.poisson(rate * hours), "hours" if by_name else hours
    BARTRegressor(**SHORT_FIT).fit(X, y, exposure=exposure).save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert model.family_ == "count" and model.exposure_column_ == ("Hours" if by_name else None)
    draws = model.predict_draws(X, exposure=1)
    assert np.mean(abs(draws.mean(axis=(0, 1)) - rate) < 3 * draws.std(axis=(0, 1))) > 0.95
    expected = model.predict(X, exposure=1) * hours
    np.testing.assert_allclose(model.predict(X, None if by_name else hours), expected)
    assert (model.predict_quantiles(X, [0.99], exposure)[hours == 0] == 0).all()
    if by_name:
        assert model.inclusion_.loc["Hours", "rate"] == 0
        assert list(explain.driver_effects(model, X[:3])) == ["load"]
        with pytest.raises(InputError, match=r"'Hours'.* -1 at position 0"):
            model.predict(X.assign(Hours=-1))


@pytest.mark.parametrize(
    ("options", "value", "exposure", "message"),
    [
        ({"family": "positive"}, 0, None, "above 0 .* target of 0 at position 3"),
        ({"family": "hurdle"}, -2, None, "target of -2 at position 3"),
        ({"family": "count"}, 1.5, None, "nonnegative integers.* 1.5 at position 3"),
        ({}, 1.5, 2, "nonnegative integers.* 1.5 at position 3"),
        ({}, 1, [1, 1, 1, 0, 1], "positive `exposure`.* got 0 at position 3"),
        ({}, 1, [1, 1, 1, np.nan, 1], "missing value at position 3"),
        ({}, 1, [1, 1], "each of the 5 rows"),
        ({}, 1, "hours", "`exposure` to name one of the columns.* got 'hours'"),
        ({"family": "normal"}, 1, 2, "is for counts"),
        ({"family": "gamma"}, 1, None, "`family` to be one of.* got 'gamma'"),
        ({"family": "count", "engine": "pymc"}, 1, None, "cannot fit the count family"),
        ({"family": "student", "engine": "pymc"}, 1, None, "cannot fit the student family"),
    ],
)
def test_error_names_the_invalid_target_exposure_or_family(options, value, exposure, message):
    with pytest.raises(InputError, match=message):
        BARTRegressor(**options).fit(np.eye(5), [1, 2, 3, value, 4], [0, 1, 1, 1, 1], exposure)


def test_inapplicable_options_and_invalid_quantiles_are_rejected():
    with pytest.raises(InputError, match="for regression"):
        BARTClassifier(family="count").fit(np.eye(4), [0, 1, 0, 1])
    model, X = fit_dataset("claims")[0], simulate_dataset("claims", 3, 0).X
    with pytest.raises(InputError, match="Expected the count family for an `exposure`"):
        model.predict(X, exposure=2)
    with pytest.raises(InputError, match=r"`quantiles` between 0 and 1.* got 5"):
        model.predict_quantiles(X, [5, 95])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["claims", "overdispersed", "ratings", "delays"])
def test_integer_weights_equal_repeated_rows_in_every_family(name):
    (X, y, _), weights = simulate_dataset(name, 200, 0), np.arange(200) % 4
    repeated_indices = np.repeat(np.arange(200), weights)
    weighted = BARTRegressor(**TINY_FIT).fit(X, y, sample_weight=weights)
    repeated = BARTRegressor(**TINY_FIT).fit(X.iloc[repeated_indices], y[repeated_indices])
    np.testing.assert_array_equal(weighted.predict_draws(X), repeated.predict_draws(X))


@pytest.mark.slow
def test_uniform_weights_that_sum_to_one_give_the_unweighted_fit():
    X, y, _ = simulate_dataset("shares", 256, 0)
    weighted = BARTRegressor(**TINY_FIT).fit(X, y, sample_weight=np.full(256, 1 / 256))
    unweighted = BARTRegressor(**TINY_FIT).fit(X, y)
    np.testing.assert_array_equal(weighted.predict(X), unweighted.predict(X))


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["no", "yes"], ["a", "b", "c"]])
def test_sampled_labels_match_predicted_probabilities(labels):
    x = np.linspace(0, 1, 90)[:, None]
    model = BARTClassifier(**TINY_FIT).fit(x, np.resize([*labels, labels[-1]], 90))
    is_last_class = model.predict_draws(x[-1:].repeat(200, 0), kind="predictive") == labels[-1]
    expected = model.predict_proba(x[-1:])[0, -1]
    assert abs(is_last_class.mean() - expected) < 4.5 * stats.sem(is_last_class, None)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.integers(2, 120),
    st.sampled_from(["auto", "auto", "student", "positive", "count", "hurdle"]),
    st.sampled_from([1e-9, 1, 30, 1e9]),
    st.sampled_from([0, 0.3, 3]),
    st.sampled_from(["identity", "integer", "zero-inflated", "censored", "negated", "offset"]),
)
def test_extreme_targets_give_finite_monotone_quantiles(
    seed, n_rows, family, scale, log_sd, transform
):
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 2))
    y = scale * np.exp(log_sd * (X[:, 0] + rng.normal(size=n_rows)))
    y = {
        "identity": y,
        "integer": np.rint(y),
        "zero-inflated": y * (rng.random(n_rows) < 0.1),
        "censored": np.minimum(y, np.median(y)),
        "negated": -y,
        "offset": y + 1e9,
    }[transform]
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            model = BARTRegressor(**TINY_FIT, family=family).fit(X, y)
            quantiles = model.predict_quantiles(X, [0.05, 0.5, 0.95])
            summary = model.predict_summary(X, kind="predictive")
    except InputError as error:
        assert f"for the {family} family; got" in str(error)
        return
    assert np.isfinite(summary).all() and (np.diff(quantiles) >= 0).all()
    assert family == "student" or y.min() < 0 or quantiles.min() >= 0
