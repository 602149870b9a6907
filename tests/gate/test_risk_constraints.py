import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.stats import binom

from bayestrees import BARTClassifier, BARTRegressor, InputError, ReviewGate, fit_gate, load
from bayestrees.gate.assessment import Scores
from bayestrees.gate.calibration import ConformalScale
from bayestrees.gate.risks import RiskConstraint
from bayestrees.gate.settings import RiskKind

SMALL_MODEL = {"n_trees": 20, "warmup": 100, "draws": 50, "random_state": 0}


def simulate_loans(n_rows, seed):
    """About 5% are bad, and "bad" sorts first."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 3))
    return X, np.where(rng.random(n_rows) < 0.25 * X[:, 0] ** 4, "bad", "good")


@pytest.fixture(scope="module")
def loan_model():
    return BARTClassifier(**SMALL_MODEL).fit(*simulate_loans(1500, 0))


def test_each_risk_kind_has_its_own_denominator():
    predicted, observed = np.array(list("aabbcab")), np.array(list("abbacba"))
    automated = np.array([1, 1, 1, 1, 1, 0, 0], dtype=bool)
    for kind, counted, losses in [
        (RiskKind.ERROR, [0, 1, 2, 3, 4], [1, 3]),
        (RiskKind.MISS, [0, 3, 6], [3]),
        (RiskKind.FALSE_ALARM, [1, 2, 4, 5], [1]),
    ]:
        masks = RiskConstraint(kind, 0.1, "a").compute_losses(predicted, observed, automated)
        assert [np.flatnonzero(rows).tolist() for rows in masks] == [counted, losses]
    relative = RiskConstraint(RiskKind.ERROR, 0.1, tolerance=0.25, relative=True)
    _, losses = relative.compute_losses([130, 1200, np.nan], [100, 1000, 1])
    assert losses.tolist() == [True, False, True]


def test_certificate_suggests_max_miss_for_imbalanced_classes(loan_model):
    X, y = simulate_loans(2000, 1)
    gate = ReviewGate(loan_model, max_error=0.05).calibrate(X, y)
    missed = ((y == "bad") & ~gate.predict(X)["review"]).sum()
    assert missed > (y == "bad").sum() / 3
    assert f"misses {missed} of {(y == 'bad').sum()} 'bad' rows" in str(gate)
    assert "meets this promise" in str(gate) and "`max_miss` and `positive='bad'`" in str(gate)


@pytest.mark.slow
def test_max_miss_controls_rare_class_and_survives_saving(loan_model, tmp_path):
    gate = ReviewGate(loan_model, max_miss=0.2, positive="bad").calibrate(*simulate_loans(2000, 1))
    X, y = simulate_loans(10_000, 2)
    result = gate.predict(X, doubt=True)
    np.testing.assert_allclose(result["probability"], loan_model.predict_proba(X)[:, 0], atol=1e-5)
    missed = ~result["review"] & (result["prediction"] == "good") & (y == "bad")
    assert missed.sum() <= binom.ppf(0.999, (y == "bad").sum(), 0.2)
    assert result["review"].mean() < 0.6
    gate.save(tmp_path / "gate.bart")
    loaded = load(tmp_path / "gate.bart")
    assert_frame_equal(loaded.predict(X[:500], doubt=True), result[:500], check_exact=True)
    assert (loaded.fingerprint, str(loaded)) == (gate.fingerprint, str(gate))
    assert gate.calibrate(*simulate_loans(2000, 3)).fingerprint != loaded.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "sides"),
    [
        ({"max_miss": 0.02}, {"no"}),
        ({"max_false_alarm": 0.02}, {"yes"}),
        ({"max_miss": 0.02, "positive": "no"}, {"yes"}),
        ({"max_miss": 0.02, "max_false_alarm": 0.02}, {"no", "yes"}),
        ({"max_miss": 0.02, "max_error": 0.04}, {"no", "yes"}),
    ],
)
def test_only_constrained_sides_are_routed(models, make_orders, options, sides):
    X, y = make_orders(2000, 1)
    gate = ReviewGate(models["late"], **options).calibrate(X, y["late"])
    X, y = make_orders(3000, 2)
    result = gate.predict(X)
    assert set(result.loc[result["reason"] == "close_call", "prediction"]) == sides
    assert result["review"].mean() < 0.5
    for constraint in gate.promises:
        counted, losses = constraint.compute_losses(
            result["prediction"], y["late"], ~result["review"]
        )
        assert losses.sum() <= binom.ppf(0.999, counted.sum(), constraint.limit)


@pytest.mark.slow
def test_multiclass_max_miss_routes_only_possible_misses(models, make_orders):
    X, y = make_orders(2000, 1)
    gate = ReviewGate(models["grade"], max_miss=0.05, positive="C").calibrate(X, y["grade"])
    result = gate.predict(X)
    assert set(result.loc[result["reason"] == "close_call", "prediction"]) == {"b"}
    missed = ~result["review"] & (result["prediction"] != "c") & (y["grade"] == "c")
    counts = {count.label: count for count in gate.certificate_.classes}
    assert counts["c"].errors == missed.sum() < 0.05 * counts["c"].rows


def test_too_few_positives_leave_only_negative_side_uncertified(models, make_orders):
    X, y = make_orders(40, 1)
    gate = ReviewGate(models["late"], max_miss=0.05).calibrate(X, y["late"])
    result = gate.predict(X)
    assert result["reason"].str.contains("uncertified").equals(result["prediction"] == "no")
    assert "every row not called 'yes'" in str(gate) and "at least 59" in str(gate)


def test_asymmetric_options_require_positive(loan_model):
    for options in ({"miss_cost": 10, "false_alarm_cost": 1}, {"max_miss": 0.1}):
        with pytest.raises(InputError, match=r"needs `positive`.*'bad', 'good'"):
            ReviewGate(loan_model, **options)
    with pytest.raises(InputError, match="`positive` must be one of"):
        ReviewGate(loan_model, positive="awful")
    X = simulate_loans(500, 1)[0]
    result = ReviewGate(loan_model, miss_cost=10, false_alarm_cost=1, positive="bad").predict(X)
    exceeds_threshold = loan_model.predict_proba(X)[:, 0] > 1 / 11
    assert exceeds_threshold.any()
    np.testing.assert_array_equal(result["prediction"] == "bad", exceeds_threshold)


def test_doubt_is_cost_weighted_under_every_policy(models, make_orders):
    X, y = make_orders(1500, 1)
    costs = {"miss_cost": 20, "false_alarm_cost": 1}
    results = [
        ReviewGate(models["late"], **costs, **rule).calibrate(X, y["late"]).predict(X, doubt=True)
        for rule in ({"max_error": 0.1}, {"review_rate": 0.3}, {})
    ]
    result = results[0]
    assert all(result["doubt"].equals(other["doubt"]) for other in results)
    assert result["probability"][result["doubt"].nlargest(20).index].max() < 0.15
    is_close_call = result["reason"] == "close_call"
    assert result["doubt"][is_close_call].min() > result["doubt"][~result["review"]].max()


def test_calibrate_rejects_training_rows(models, make_orders, tmp_path):
    models["late"].save(tmp_path / "m.bart")
    (X, y), (new_X, new_y) = make_orders(600, 0), make_orders(400, 1)
    for model in (models["late"], load(tmp_path / "m.bart")):
        gate = ReviewGate(model, max_error=0.1)
        for rows in (X, X[::3], X.astype({"size": "float32"})):
            with pytest.raises(InputError, match="are training rows"):
                gate.calibrate(rows, y["late"][rows.index])
        with pytest.warns(UserWarning, match="600 of 1,000 calibration rows duplicate"):
            gate.calibrate(pd.concat([X, new_X]), pd.concat([y, new_y])["late"])
        assert gate.certificate_.rows == 400


@pytest.mark.slow
def test_widths_are_relative_by_default_for_lognormal_target():
    rng = np.random.default_rng(0)
    X = rng.random((2600, 2))
    y = 1e5 * np.exp(3 * X[:, 0] + np.where(X[:, 1] > 0.8, 0.3, 0.08) * rng.standard_normal(2600))
    model, X, y = BARTRegressor(**SMALL_MODEL).fit(X[:600], y[:600]), X[600:], y[600:]
    default, absolute = ReviewGate(model), ReviewGate(model, relative=False)
    assert default.relative and "% of their prediction" in str(default)
    assert (
        X[absolute.predict(X)["review"], 0].min() > 0.33 > X[default.predict(X)["review"], 0].min()
    )
    result = ReviewGate(model, max_width=0.5, relative=True).predict(X)
    is_wide = result["reason"].str.contains("wide")
    assert is_wide.equals(result["width"] / result["prediction"] > 0.5)
    gate = ReviewGate(model, max_error=0.05, tolerance=0.25, relative=True).calibrate(X, y)
    result = gate.predict(X)
    is_error = (result["prediction"] / y - 1).abs() > 0.25
    assert (is_error & ~result["review"]).sum() == gate.certificate_.errors
    assert gate.certificate_.accepted > 1400 and result["review"][is_error].mean() > 0.25


def test_conformal_scale_handles_zero_width_count_intervals():
    rng = np.random.default_rng(0)
    rate = np.where(rng.random(4000) < 0.7, 0.04, 6.0)
    y, upper = rng.poisson(np.where(rate < 1, 0.2, 6.0)), np.where(rate < 1, 0.0, 10.0)
    scores = Scores.from_predictions(rate, upper / 5, upper)
    scale = ConformalScale.fit(scores.select_rows(slice(2000)), y[:2000], 0.9)
    scaled = scale.scale_intervals(scores)
    assert ((scaled.lower <= y) & (y <= scaled.upper))[2000:].mean() > 0.88
    assert scaled.lower.min() == 0 and (scaled.upper % 1 == 0).all()
    assert scaled.upper.max() < 40


@pytest.mark.slow
def test_exposure_is_accepted_as_array_or_column_name():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"risk": rng.random(400), "years": rng.uniform(1, 9, 400)})
    y = rng.poisson(3 * X["risk"] * X["years"])
    model = BARTRegressor(**SMALL_MODEL)
    options = {"max_error": 0.3, "tolerance": 5, "conformal": True}
    by_name = fit_gate(model, X, y, exposure="years", **options)
    by_array = fit_gate(model, X[["risk"]], y, exposure=X["years"], **options)
    for result in (by_name.predict(X), by_array.predict(X[["risk"]], exposure=X["years"])):
        assert np.corrcoef(result["prediction"], X["risk"] * X["years"])[0, 1] > 0.97
        assert result["upper"].ge(y).mean() > 0.85 and not result["review"].all()
