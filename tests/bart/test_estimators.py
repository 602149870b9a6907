"""The public interface of BARTRegressor and BARTClassifier."""

import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from bayestrees import BARTClassifier, BARTRegressor, InputError

SHORT_FIT = {"n_trees": 20, "warmup": 100, "draws": 100, "random_state": 0}


def simulate_mixed_table(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.random(n_rows),
            "incomplete": np.where(rng.random(n_rows) < 0.3, np.nan, rng.random(n_rows)),
            "region": rng.choice(list("abcdef"), n_rows),
            "noise": rng.random(n_rows),
        }
    )
    true_mean = np.sin(4 * X["size"]) + X["incomplete"].isna() + X["region"].isin(list("bdf"))
    return X, (true_mean + rng.normal(0, 0.2, n_rows)).to_numpy(), true_mean.to_numpy()


@pytest.fixture(scope="module")
def regression_fit():
    X, y, _ = simulate_mixed_table(400)
    return BARTRegressor(**SHORT_FIT).fit(X, y), X, y


@parametrize_with_checks(
    [BARTRegressor(**SHORT_FIT, chains=1), BARTClassifier(**SHORT_FIT, chains=1)]
)
@pytest.mark.slow
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


def test_categories_and_missing_values_are_learned(regression_fit):
    X, _, true_mean = simulate_mixed_table(300, seed=1)
    assert np.sqrt(np.mean((regression_fit[0].predict(X) - true_mean) ** 2)) < 0.1


def test_means_and_intervals_match_the_draws(regression_fit):
    model, X, _ = regression_fit
    draws = model.predict_draws(X)
    assert draws.shape == (4, 100, len(X))
    np.testing.assert_allclose(model.predict(X), draws.mean(axis=(0, 1)), atol=1e-9)
    expected = np.quantile(draws, [0.1, 0.9], axis=(0, 1)).T
    np.testing.assert_allclose(model.predict_interval(X, level=0.8), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["credible", "predictive"])
@pytest.mark.parametrize("n_rows", [1, 20, 100])
def test_row_summary_is_independent_of_its_batch(regression_fit, kind, n_rows):
    X = simulate_mixed_table(700, seed=2)[0]
    full_batch = regression_fit[0].predict_summary(X, kind=kind)
    sub_batch = regression_fit[0].predict_summary(X.iloc[-n_rows:], kind=kind)
    np.testing.assert_array_equal(np.array(full_batch)[:, -n_rows:], sub_batch)


@pytest.mark.slow
@pytest.mark.parametrize("sweep_counts", [{"warmup": 50, "draws": 50}, {}])
def test_draws_are_independent_of_thread_count(sweep_counts):
    X, y, _ = simulate_mixed_table(60)
    serial, parallel = (
        BARTRegressor(n_trees=10, n_jobs=n, random_state=3, **sweep_counts)
        .fit(X, y)
        .predict_draws(X)
        for n in (1, 2)
    )
    np.testing.assert_array_equal(serial, parallel)
    assert not np.array_equal(serial[0], serial[1])


@pytest.mark.parametrize("labels", [("no", "yes"), ("yes", "no"), (False, True), (1, 0), (1, 2)])
def test_probability_columns_follow_class_order(labels):
    x = np.linspace(0, 1, 80)[:, None]
    model = BARTClassifier(**SHORT_FIT).fit(x, np.where(x[:, 0] > 0.5, labels[1], labels[0]))
    assert model.predict([[0.1], [0.9]]).tolist() == list(labels)
    probability = model.predict_proba([[0.9]])[0]
    assert probability[list(model.classes_).index(labels[1])] > 0.9
    assert model.predict_draws([[0.9]]).mean() == pytest.approx(probability[1])


@pytest.mark.slow
def test_multiclass_probabilities_and_intervals_are_calibrated():
    rng = np.random.default_rng(0)
    x = rng.random((1500, 1))
    true_mean = np.column_stack([0.1 + 0 * x, 0.9 * x, 0.9 * (1 - x)])
    y = np.array(list("abc"))[(rng.random((1500, 1)) > true_mean.cumsum(axis=1)).sum(axis=1)]
    model = BARTClassifier(**SHORT_FIT).fit(x, y)
    draws, interval = model.predict_draws(x), model.predict_interval(x)
    assert draws.shape == (4, 100, 1500, 3) and interval.shape == (1500, 3, 2)
    np.testing.assert_allclose(draws.sum(axis=-1), 1)
    assert np.mean(abs(model.predict_proba(x) - true_mean) < 3 * draws.std(axis=(0, 1))) > 0.95


def test_predictive_intervals_cover_under_heteroscedastic_noise():
    rng = np.random.default_rng(0)
    x = rng.random((4000, 2))
    is_noisy = x[:, 0] > 0.5
    y = x[:, 1] + rng.normal(0, np.where(is_noisy, 1, 0.2))
    model = BARTRegressor(**SHORT_FIT | {"warmup": 400}).fit(x[:2000], y[:2000])
    lower, upper = model.predict_interval(x[2000:], kind="predictive").T
    is_covered = (lower <= y[2000:]) & (y[2000:] <= upper)
    for mask in (is_noisy[2000:], ~is_noisy[2000:]):
        assert is_covered[mask].mean() == pytest.approx(0.9, abs=4 * np.sqrt(2 * 0.09 / mask.sum()))


@pytest.mark.parametrize(
    "estimator", [BARTRegressor, pytest.param(BARTClassifier, marks=pytest.mark.slow)]
)
def test_integer_weights_equal_repeated_rows(estimator):
    X, y, _ = simulate_mixed_table(60)
    y, weight = np.round(y), np.arange(60) % 4
    repeated_indices = np.random.default_rng(0).permutation(np.repeat(np.arange(60), weight))
    weighted = estimator(**SHORT_FIT).fit(X, y, sample_weight=weight)
    repeated = estimator(**SHORT_FIT).fit(X.iloc[repeated_indices], y[repeated_indices])
    np.testing.assert_array_equal(weighted.predict_interval(X), repeated.predict_interval(X))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [BARTRegressor, BARTClassifier])
def test_recent_rows_dominate_under_exponentially_decaying_weights(estimator):
    x = np.tile(np.linspace(0, 1, 100), 20)[:, None] + np.linspace(0, 1e-3, 2000)[:, None]
    age = np.arange(2000)[::-1]
    y = (x[:, 0] > 0.5) == (age < 400)
    model = estimator(**SHORT_FIT).fit(x, y * 1, sample_weight=5 * np.exp(-age / 25))
    low, high = model.predict_summary([[0.45], [0.9]]).mean
    assert low < 0.5 < high


@pytest.mark.slow
def test_inclusion_ranks_signal_above_high_cardinality_and_constant_columns():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"code": rng.integers(50, size=500), "constant": 1.0, "signal": rng.random(500) < 0.5}
    )
    X["code"] = "c" + X["code"].astype(str)
    model = BARTRegressor(random_state=0, draws=500).fit(X, 2 * X["signal"] + rng.normal(size=500))
    table = model.inclusion_
    assert list(table.index) == list(X) and table["share"].idxmax() == "signal"
    assert table.loc["signal", "rate"] == 1 and table.loc["constant", "rate"] == 0
    assert table["share"].sum() == pytest.approx(1)
    assert ((table["lower"] <= table["share"]) & (table["share"] <= table["upper"])).all()


@pytest.mark.slow
def test_level_effects_are_recovered_beyond_one_bit_mask():
    rng = np.random.default_rng(0)
    level, effect = np.arange(1600) % 80, rng.normal(size=80)
    X = pd.DataFrame({"shop": [f"s{k}" for k in level]})
    model = BARTRegressor(random_state=0, draws=200).fit(
        X, effect[level] + rng.normal(0, 0.3, 1600)
    )
    assert np.std(model.predict(X[:80]) - effect) < 2 * 0.3 / np.sqrt(20)


def test_sigma_is_bounded_with_more_columns_than_rows():
    X = np.random.default_rng(0).normal(size=(30, 51))
    sigma = (
        BARTRegressor(**SHORT_FIT).fit(X[:, :50], X[:, 0] + X[:, 50]).posterior_.parameters["sigma"]
    )
    assert 0.1 < np.median(sigma) < 3


def test_large_offsets_do_not_reduce_accuracy():
    rng = np.random.default_rng(0)
    x = rng.random((300, 1))
    true_mean = np.sin(5 * x[:, 0])
    model = BARTRegressor(**SHORT_FIT).fit(x + 1e9, 1e10 + true_mean + rng.normal(0, 0.05, 300))
    assert np.sqrt(np.mean((model.predict(x + 1e9) - 1e10 - true_mean) ** 2)) < 0.03


@settings(max_examples=25)
@given(
    st.integers(0, 1000),
    st.integers(2, 300),
    st.sampled_from(["line", "step", "constant", "mostly zero"]),
    st.booleans(),
)
@pytest.mark.slow
def test_noise_free_targets_give_finite_bounded_predictions(seed, n_rows, shape, soft):
    x = np.arange(n_rows) / n_rows
    targets = {"line": x, "step": x > 0.5, "constant": 0 * x + 7, "mostly zero": x * (x > 0.9)}
    y = targets[shape].astype(float)
    model = BARTRegressor(n_trees=20, chains=1, warmup=400, draws=50, soft=soft, random_state=seed)
    summary = model.fit(x[:, None], y).predict_summary(x[:, None], kind="predictive")
    assert np.isfinite(summary).all()
    assert abs(summary.mean - y).max() <= np.ptp(y) + 1e-4


@pytest.mark.parametrize(
    ("n_rows", "target", "log_weight_sd"),
    [
        (700, lambda X: X[:, 0] > 0.5, 0),
        (3000, lambda X: 7 * X[:, 0] % 1, 0),
        (3000, lambda X: np.exp(20 * X[:, 0]), 0),
        (300, lambda X: X[:, 0] > X[:, 1], 3),
        (1500, lambda X: np.sin(60 * X[:, 0]), 3),
    ],
)
@pytest.mark.slow
def test_long_chains_do_not_diverge_on_steep_noise_free_targets(n_rows, target, log_weight_sd):
    rng = np.random.default_rng(0)
    X, weight = rng.random((n_rows, 3)), rng.lognormal(0, log_weight_sd, n_rows)
    y = 1.0 * target(X)
    model = BARTRegressor(chains=2, warmup=3000, draws=50, random_state=0).fit(X, y, weight)
    errors = np.average((model.predict_draws(X) - y) ** 2, axis=2, weights=weight)
    assert (errors < y.var()).all()


@pytest.mark.parametrize("weight", [10**400, "text"])
def test_weights_not_convertible_to_float_are_rejected(weight):
    with pytest.raises(InputError, match="`sample_weight` to be a number from 0"):
        BARTRegressor().fit([[0], [1]], [0, 1], [1, weight])


@pytest.mark.slow
def test_short_chains_on_low_noise_data_are_not_converged():
    rng = np.random.default_rng(0)
    X = rng.random((1000, 4))
    y = np.sin(6 * X[:, 0] * X[:, 1]) + X[:, 2] + rng.normal(0, 0.02, 1000)
    diagnostics = BARTRegressor(deep=False, **SHORT_FIT).fit(X, y).diagnostics_
    assert not diagnostics.converged
    assert "Not converged" in repr(diagnostics) and "resume()" in diagnostics.verdict


@pytest.mark.slow
def test_default_fit_converges_with_a_bounded_draw_count():
    X, y, _ = simulate_mixed_table(150)
    with warnings.catch_warnings(action="error", category=ConvergenceWarning):
        model = BARTRegressor(random_state=0).fit(X, y)
    assert model.diagnostics_.converged
    assert 320 <= model.predict_draws(X[:1]).shape[1] <= 641


@pytest.mark.slow
def test_exhausted_budget_warns_and_resume_extends_the_chains():
    rng = np.random.default_rng(0)
    X = rng.random((500, 3))
    y = np.sin(9 * X[:, 0] * X[:, 1]) + rng.normal(0, 0.01, 500)
    with pytest.warns(ConvergenceWarning, match="Monte Carlo error moves"):
        model = BARTRegressor(n_trees=10, deep=False, budget=1e-3, random_state=0).fit(X, y)
    sweeps, initial_sigma = model.diagnostics_.sweeps, model.posterior_.parameters["sigma"]
    with pytest.warns(ConvergenceWarning):
        model = pickle.loads(pickle.dumps(model)).resume()
    assert model.diagnostics_.sweeps > sweeps
    retained = np.intersect1d(initial_sigma, model.posterior_.parameters["sigma"])
    assert len(retained) > len(initial_sigma) / 4


@pytest.mark.filterwarnings("ignore:.*Pareto")
@pytest.mark.slow
def test_arviz_summary_and_loo_match_the_fit(regression_fit):
    import arviz as az

    model, X, y = regression_fit
    data = model.to_arviz()
    reported_r_hat = model.diagnostics_.table.loc["sigma", "r_hat"]
    summary = az.summary(data, var_names="sigma", round_to="none")
    assert summary["r_hat"].item() == pytest.approx(reported_r_hat)
    rows = data.posterior["row"].to_numpy()
    np.testing.assert_array_equal(data.posterior["prediction"], model.predict_draws(X.iloc[rows]))
    # The expected log density under the true model, which bounds that of a fit.
    true_elpd = -0.5 - np.log(0.2 * np.sqrt(2 * np.pi))
    assert az.loo(data).elpd / len(y) == pytest.approx(true_elpd, abs=0.2)


@pytest.mark.slow
def test_prediction_peak_memory_is_below_the_full_draw_matrix(regression_fit):
    X = simulate_mixed_table(60_000)[0]
    tracemalloc.start()
    regression_fit[0].predict_interval(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * len(X) * 4 / 2


@pytest.mark.slow
def test_refitting_does_not_leak_memory():
    X, y, _ = simulate_mixed_table(100)
    model = BARTRegressor(**SHORT_FIT).fit(X, y)
    tracemalloc.start()
    sizes = [model.fit(X, y) and tracemalloc.get_traced_memory()[0] for _ in range(30)]
    tracemalloc.stop()
    assert sizes[-1] < 1.5 * sizes[2]


@pytest.mark.slow
def test_scikit_learn_tools_and_polars_input_are_supported(regression_fit):
    model, X, y = regression_fit
    np.testing.assert_array_equal(model.predict(pl.from_pandas(X)), model.predict(X))
    assert np.corrcoef(cross_val_predict(clone(model), X, y, cv=2), y)[0, 1] > 0.9
    pipeline = make_pipeline(StandardScaler(), clone(model))
    search = GridSearchCV(pipeline, {"bartregressor__n_trees": [1, 20]}, cv=2)
    assert search.fit(X[["size", "incomplete"]], y).best_score_ > 0.3
    importance = permutation_importance(model, X, y, n_repeats=2, random_state=0).importances_mean
    assert importance.argmin() == 3
    curve = partial_dependence(model, X, ["size"], grid_resolution=9)
    assert np.corrcoef(curve["average"][0], np.sin(4 * curve["grid_values"][0]))[0, 1] > 0.98


@pytest.mark.parametrize(
    "options", [{"engine": "stan"}, {"n_trees": 0}, {"draws": 1.5}, {"soft": "yes"}, {"budget": -1}]
)
def test_error_names_the_invalid_parameter(options):
    with pytest.raises(InputError, match=next(iter(options))):
        BARTRegressor(**options).fit([[0], [1]], [0, 1])


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.slow
def test_sigint_interrupts_a_fit_with_a_progress_bar():
    script = """
import numpy as np, signal
from bayestrees import BARTRegressor
signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.random.default_rng(0).random((5000, 3))
BARTRegressor(warmup=10**7, draws=1, n_jobs=2, progress=True).fit(X, X[:, 0])
"""
    environment = {**os.environ, "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        try:
            stderr = b""
            while stderr.count(b"Sampling to") < 5 and process.poll() is None:
                stderr += process.stderr.read1()
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
