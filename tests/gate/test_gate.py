import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal
from scipy.stats import binom

from bayestrees import BARTClassifier, BARTRegressor, InputError, ReviewGate, gated_predict
from bayestrees.gate.settings import GateSettings

SMALL_MODEL = {"n_trees": 20, "warmup": 100, "draws": 100, "random_state": 0}


def has_reason(decisions, code):
    return decisions["reason"].str.contains(code)


def create_error_gate(models, outcome, **options):
    tolerance = 2.0 if outcome == "amount" else None
    return ReviewGate(models[outcome], max_error=0.1, tolerance=tolerance, **options)


def test_predict_returns_model_outputs_for_every_row(models, make_orders, outcome):
    model, X = models[outcome], make_orders(50, 1)[0].set_axis(range(100, 0, -2))
    result = gated_predict(model, X)
    probability = [] if outcome == "amount" else ["probability"]
    interval = ["lower", "upper", "width"]
    assert list(result) == ["prediction", *probability, *interval, "review", "reason"]
    assert result.index.equals(X.index)
    assert result["review"].equals(result["reason"] != "")
    if outcome == "amount":
        np.testing.assert_allclose(result["prediction"], model.predict(X), atol=1e-4)
        expected = model.predict_interval(X, kind="predictive")
        np.testing.assert_allclose(result[["lower", "upper"]], expected, atol=1e-6)
    else:
        assert result["prediction"].tolist() == model.predict(X).tolist()
        probabilities = model.predict_proba(X)
        expected = probabilities[:, 1] if outcome == "late" else probabilities.max(axis=1)
        np.testing.assert_allclose(result["probability"], expected, atol=1e-5)


def test_wide_intervals_and_ambiguous_classes_are_routed(models, make_orders):
    result = gated_predict(models["late"], make_orders(500, 1)[0], max_width=0.2, threshold=0.3)
    assert has_reason(result, "wide_interval").equals(result["width"] > 0.2)
    assert has_reason(result, "close_call").equals(
        (result["lower"] <= 0.3) & (result["upper"] >= 0.3)
    )
    assert (result["prediction"] == "yes").equals(result["probability"] > 0.3)
    assert has_reason(result, "close_call").any() and not result["review"].all()


def test_costs_determine_threshold(models, make_orders):
    X = make_orders(200, 1)[0]
    by_cost = gated_predict(models["late"], X, false_alarm_cost=1, miss_cost=4)
    assert_frame_equal(by_cost, gated_predict(models["late"], X, threshold=0.2))


def test_decision_within_monte_carlo_error_is_unstable(models, make_orders):
    model, X = models["late"], make_orders(200, 1)[0]
    baseline = gated_predict(model, X)
    row = baseline["probability"].sub(0.5).abs().idxmin()
    assert has_reason(gated_predict(model, X, threshold=baseline["probability"][row]), "unstable")[
        row
    ]
    width = gated_predict(models["amount"], X)["width"][0]
    assert gated_predict(models["amount"], X, max_width=width)["reason"][0] == "unstable"


def test_out_of_range_row_is_routed_despite_narrow_interval():
    x = np.linspace(0, 1, 200)
    y = x + np.random.default_rng(0).normal(0, 0.05, 200)
    model = BARTRegressor(**SMALL_MODEL).fit(x[:, None], y)
    result = gated_predict(model, [[0.5], [1.02], [10]], max_width=1)
    assert result["reason"].tolist() == ["", "", "out_of_range"]


def test_novelty_detection_ignores_irrelevant_counter_column(models, make_orders, outcome):
    X = make_orders(4, 50)[0].astype({"batch": float})
    X.loc[1, "depot"], X.loc[2, "size"], X.loc[3] = "west", np.nan, np.nan
    result = gated_predict(models[outcome], X)
    assert not has_reason(result, "out_of_range").any()
    assert has_reason(result, "unseen_category").tolist() == [False, True, False, False]
    assert has_reason(result, "unexpected_missing").tolist() == [False, False, True, True]
    assert result.notna().all(axis=None)


@pytest.mark.slow
def test_novelty_rate_is_low_on_wide_heavy_tailed_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.lognormal(0, 2, (600, 200))).add_prefix("x")
    y = np.log(X["x0"]) + np.log(X["x1"]) + rng.standard_normal(600)
    X["ticket"] = [f"T{row}" for row in range(600)]
    model = BARTRegressor(**SMALL_MODEL).fit(X[:100], y[:100])
    exceeds_training_range = (X[100:].iloc[:, :200] > X[:100].iloc[:, :200].max()).any(axis=1)
    assert exceeds_training_range.mean() > 0.5
    assert has_reason(gated_predict(model, X[100:]), "out_of_range|unseen").mean() < 0.1


def test_decisions_are_independent_of_batch(models, make_orders, outcome):
    X, y = make_orders(700, 1)
    gate = create_error_gate(models, outcome, audit_rate=0.3).calibrate(X, y[outcome])
    full_batch = gate.predict(X)
    assert has_reason(full_batch, "audit").any()
    for batch in (X.sample(frac=1, random_state=0), X[:1], X[333:350], X[X["depot"] == "north"]):
        assert_frame_equal(gate.predict(batch), full_batch.loc[batch.index], check_exact=True)
    assert_frame_equal(gate.predict(pl.from_pandas(X)), full_batch, check_exact=True)
    assert_frame_equal(pickle.loads(pickle.dumps(gate)).predict(X), full_batch, check_exact=True)


def test_audit_samples_only_automated_decisions_at_audit_rate(models, make_orders):
    X = make_orders(3000, 1)[0]
    baseline = gated_predict(models["late"], X)
    gate = ReviewGate(models["late"], audit_rate=0.1)
    audited = gate.predict(X)["reason"] == "audit"
    assert_frame_equal(gate.predict(X)[~audited], baseline[~audited])
    low, high = binom.interval(0.999, (~baseline["review"]).sum(), 0.1)
    assert low <= audited.sum() <= high
    repeated = X.loc[[baseline["review"].idxmin()] * 1000]
    low, high = binom.interval(0.999, 1000, 0.1)
    assert low <= gate.predict(repeated, ids=np.arange(1000))["review"].sum() <= high


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.2, 1])
def test_review_rate_includes_every_reason(models, make_orders, outcome, rate):
    X = make_orders(1000, 1)[0]
    X.loc[:9, "size"] = 10
    gate = ReviewGate(models[outcome], review_rate=rate).calibrate(X)
    assert gate.predict(X)["review"].sum() == rate * 1000
    # Both the calibration rows and the new ones add binomial noise.
    standard_error = np.sqrt(2 * rate * (1 - rate) / 1000)
    assert (
        abs(gate.predict(make_orders(1000, 2)[0])["review"].mean() - rate)
        <= 0.01 + 3.3 * standard_error
    )


def test_calibrate_warns_if_novel_rows_exceed_review_rate(models, make_orders):
    X = make_orders(100, 1)[0]
    X.loc[:19, "size"] = 10
    with pytest.warns(UserWarning, match="20.0% of the calibration rows"):
        gate = ReviewGate(models["amount"], review_rate=0.1).calibrate(X)
    assert gate.predict(X)["review"].sum() == 20


@pytest.mark.slow
def test_spurious_influence_does_not_trigger_out_of_range(make_orders):
    for seed in range(5):
        X, y = make_orders(300, seed)
        model = BARTClassifier(**SMALL_MODEL).fit(X, y["late"])
        assert not has_reason(gated_predict(model, make_orders(20, 50)[0]), "out_of_range").any()


def test_review_rate_routes_both_sides_of_asymmetric_threshold(models, make_orders):
    X = make_orders(1000, 1)[0]
    result = ReviewGate(models["late"], review_rate=0.15, threshold=0.2).calibrate(X).predict(X)
    assert set(result.loc[has_reason(result, "close_call"), "prediction"]) == {"no", "yes"}


def test_certificate_counts_match_automated_rows(models, make_orders, outcome):
    def find_automated_errors(result, observed):
        if outcome == "amount":
            return ((result["prediction"] - observed).abs() > 2)[~result["review"]]
        return (result["prediction"] != observed)[~result["review"]]

    X, y = make_orders(1000, 1)
    X.loc[:49, "size"] = 10
    gate = create_error_gate(models, outcome).calibrate(X, y[outcome])
    is_error = find_automated_errors(gate.predict(X), y[outcome])
    assert (gate.certificate_.accepted, gate.certificate_.errors) == (len(is_error), is_error.sum())
    assert len(is_error) > 300
    X, y = make_orders(3000, 2)
    is_error = find_automated_errors(gate.predict(X), y[outcome])
    assert is_error.sum() <= binom.ppf(0.999, len(is_error), 0.1)


def test_certification_requires_minimum_sample_size(models, make_orders):
    X = make_orders(400, 1)[0]
    confident = gated_predict(models["late"], X).query("not review")["prediction"][:59]
    gate = ReviewGate(models["late"], max_error=0.05).calibrate(
        X.loc[confident.index[:6]], confident[:6]
    )
    assert "Cannot certify" in str(gate) and "at least 59" in str(gate)
    assert has_reason(gate.predict(X), "uncertified").all()
    gate.calibrate(X.loc[confident.index], confident)
    assert gate.certificate_.accepted == 59
    assert not gate.predict(X.loc[confident.index])["review"].any()


def test_conformal_intervals_correct_undercoverage(models, make_orders):
    X, y = make_orders(3000, 1)
    noisy_target = y["amount"] + np.random.default_rng(0).normal(0, 2, 3000)
    gate = ReviewGate(models["amount"], conformal=True).calibrate(X[:1000], noisy_target[:1000])
    baseline, result = gated_predict(models["amount"], X[1000:]), gate.predict(X[1000:])
    assert noisy_target[1000:].between(baseline["lower"], baseline["upper"]).mean() < 0.7
    covered = noisy_target[1000:].between(result["lower"], result["upper"]).mean()
    assert abs(covered - 0.9) < 3.3 * np.sqrt(0.09 / 1000 + 0.09 / 2000)
    assert result["review"].equals(baseline["review"])
    with pytest.raises(InputError, match="at least 9 calibration rows"):
        gate.calibrate(X[:8], noisy_target[:8])


def test_unknown_class_counts_as_error(models, make_orders):
    X, y = make_orders(600, 1)
    labels = y["late"].mask(np.arange(600) % 3 == 0, "lost")
    assert not create_error_gate(models, "late").calibrate(X, labels).certificate_.certified


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("late", {"max_width": 1, "max_error": 0.1}, "only one of `max_width` and `max_error`"),
        ("late", {"max_error": 5}, "`max_error` must be less than 1"),
        ("late", {"max_width": float("nan")}, "`max_width` must be"),
        ("late", {"level": None}, "`level` must be"),
        ("late", {"miss_cost": 2}, "together"),
        ("late", {"threshold": 0.3, "miss_cost": 2, "false_alarm_cost": 1}, "not both"),
        ("late", {"conformal": True}, "only to regression"),
        ("grade", {"threshold": 0.3}, "two classes"),
        ("amount", {"max_error": 0.1}, "needs a `tolerance`"),
        ("late", {"review_rate": 0.2}, "Call calibrate"),
    ],
)
def test_invalid_options_are_rejected(models, make_orders, name, options, message):
    with pytest.raises(InputError, match=message):
        ReviewGate(models[name], **options).predict(make_orders(3, 1)[0])


def test_signature_matches_settings_fields_and_defaults():
    _, *options = inspect.signature(ReviewGate).parameters.values()
    assert [(option.name, option.default) for option in options] == [*vars(GateSettings()).items()]


def test_calibrate_rejects_invalid_labels(models, make_orders):
    X, y = make_orders(100, 1)
    gate = create_error_gate(models, "late")
    for labels, message in [
        (None, "y is None"),
        (y["late"][:5], "100 rows"),
        (y["late"].mask(y.index == 3), "missing"),
        (y["late"] == "yes", "No calibration label"),
    ]:
        with pytest.raises(InputError, match=message):
            gate.calibrate(X, labels)
    with pytest.raises(InputError, match="fitted"):
        ReviewGate(BARTRegressor())


def test_refit_invalidates_calibration(models, make_orders):
    X, y = make_orders(100, 1)
    model = copy.deepcopy(models["amount"])
    gate = ReviewGate(model, review_rate=0.2).calibrate(X)
    model.fit(X, y["amount"])
    with pytest.raises(InputError, match="Calibrate again"):
        gate.predict(X)


def test_multiclass_prediction_is_ambiguous_if_top_two_intervals_overlap(models, make_orders):
    model, X = models["grade"], make_orders(300, 1)[0]
    rows = ReviewGate(model).predict_with_assessment(X)[1]
    summary = model.predict_summary(X)
    for row, is_ambiguous in enumerate(rows.is_ambiguous):
        *_, second, best = np.argsort(summary.mean[row])
        assert is_ambiguous == (summary.lower[row, best] <= summary.upper[row, second])
    assert rows.is_ambiguous.any()
