import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

from bayestrees import ReviewGate
from bayestrees.review.audit import compute_warning_statistics, find_alarm_index
from bayestrees.review.cases import decided_cases
from bayestrees.review.drift import find_shifts
from bayestrees.review.stores import open_store
from bayestrees.review.verdicts import audits

MISS_CONSTRAINT = {"certified_error": "", "certified_miss": "0.1", "positive_class": "yes"}


def add_answered_cases(store, cases, error_count):
    """Add and answer one batch of audit cases. The first `error_count` are errors."""
    store.add(cases)
    y_true = ["yes"] * error_count + ["no"] * (len(cases) - error_count)
    return store.attach(dict(zip(cases["case"], y_true, strict=True)))


def test_false_alarm_rate_is_bounded_under_continuous_monitoring():
    rng, run_count, alpha = np.random.default_rng(0), 200, 0.2
    histories = rng.random((run_count, 4000)) < 0.05
    max_alarms = binom.ppf(0.999, run_count, alpha)
    alarm_count = sum(find_alarm_index(errors, 0.05, alpha) is not None for errors in histories)
    assert alarm_count <= max_alarms
    # The same bound is exceeded by a fixed-sample test repeated after every case.
    n = np.arange(1, 4001)
    naive_alarms = (histories.cumsum(axis=1) > binom.isf(alpha, n, 0.05)).any(axis=1)
    assert naive_alarms.sum() > max_alarms


def test_doubled_error_rate_is_detected_after_long_history():
    rng = np.random.default_rng(0)
    histories = rng.random((40, 4000)) < np.repeat([0.03, 0.1], 2000)
    alarms = np.array([find_alarm_index(errors, 0.05) for errors in histories]) - 2000
    warnings = [
        (compute_warning_statistics(errors, 0.05)[2000:] >= 1).argmax() for errors in histories
    ]
    assert alarms.min() > 0 and np.median(warnings) < 150
    assert np.median(alarms) < 500  # the average of all cases would pass 5% only after 800


@pytest.mark.slow
def test_error_burst_raises_alarm_until_cleared(store, make_cases):
    add_answered_cases(store, make_cases(1634), error_count=30)
    assert "within the certified 5%" in str(store.audits()[0]) and not store.has_alarm("g1")
    add_answered_cases(store, make_cases(24), error_count=23)
    (audit,) = store.audits()
    assert store.has_alarm("g1") and "within" not in str(audit)
    assert "broken its promise of at most 5% error: in one stretch, 23 of 2" in audit.headline
    add_answered_cases(store, make_cases(400), error_count=0)
    assert store.has_alarm("g1") and " 23 of 2" in store.audits()[0].headline

    store.clear_alarm("g1")
    assert not store.has_alarm("g1") and store.audits() == []
    add_answered_cases(store, make_cases(24), error_count=23)
    assert store.has_alarm("g1")


def test_gates_with_equal_constraints_are_audited_separately(store, make_cases):
    add_answered_cases(store, make_cases(300, gate_id="good"), error_count=3)
    add_answered_cases(store, make_cases(20, gate_id="bad"), error_count=12)
    results = {
        audit.gate_id: (audit.error_count, audit.reviewed_count, audit.alarm)
        for audit in store.audits()
    }
    assert results == {"good": (3, 300, False), "bad": (12, 20, True)}
    assert [store.has_alarm(gate) for gate in ("good", "bad", "new")] == [False, True, False]


@pytest.mark.slow
def test_sorted_outcomes_and_corrections_raise_no_alarm(store, make_cases):
    cases = make_cases(1000)
    add_answered_cases(store, cases, error_count=20)  # sorted by outcome
    store.attach(dict.fromkeys(cases["case"][20:35], "yes"))
    (audit,) = store.audits()
    assert (audit.error_count, audit.alarm) == (35, False)


def test_single_verdicts_raise_alarm_and_withdrawal_resets_it(
    database, database_location, make_cases
):
    cases = make_cases(8)
    database.add(cases)
    other_server = open_store(database_location)
    for key in cases["case"]:
        database.correct_verdict(key, "yes", "Ann")
        if other_server.has_alarm("g1", reevaluate=False):
            break
    assert key == f"c{find_alarm_index(np.ones(8, dtype=bool), 0.05)}"
    database.withdraw_verdict(key, "Ann")
    assert not other_server.has_alarm("g1", reevaluate=False)


def test_late_outcomes_are_audited_only_if_unbiased(database, make_cases):
    cases = make_cases(1000, reason="")
    database.add(cases)
    failures = dict.fromkeys(cases["ticket"][:35], "yes")
    assert database.attach(failures, "ticket").uncounted == 35
    assert database.audits() == [] and not database.has_alarm("g1")
    assert database.attach(dict.fromkeys(cases["ticket"], "no") | failures, "ticket").uncounted == 0
    (audit,) = database.audits()
    assert (audit.error_count, audit.reviewed_count, audit.alarm) == (35, 1000, False)
    later_cases = make_cases(1000, reason="")
    database.add(later_cases)
    database.attach(dict.fromkeys(later_cases["case"][::50], "yes"), random_sample=True)
    assert database.has_alarm("g1")


def test_audit_excludes_verdicts_known_before_the_decision(database, make_cases):
    cases = make_cases(50, reason="")
    add_answered_cases(database, cases, error_count=0)
    rescored = cases.assign(gate_id="refit", decided_at=make_cases(1)["decided_at"][0])
    add_answered_cases(database, rescored, error_count=0)
    assert [audit.gate_id for audit in database.audits()] == ["g1"]


@pytest.mark.slow
@pytest.mark.parametrize(("miss_rate", "alarm"), [(0.07, False), (0.3, True)])
def test_miss_rate_denominator_includes_routed_rows(store, make_cases, miss_rate, alarm):
    """Every automatic prediction is "no", so among the audits alone each positive row is a miss."""
    rng = np.random.default_rng(0)
    positive = rng.random(4000) < 0.3
    routed = np.where(positive, rng.random(4000) > miss_rate, rng.random(4000) < 0.1)
    is_stored = routed | (rng.random(4000) < 0.25)
    reasons = np.where(routed, "close_call", "audit")
    cases = make_cases(4000, reason=reasons, audit_share="0.25", **MISS_CONSTRAINT)[is_stored]
    y_true = pd.Series(np.where(positive, "yes", "no")[is_stored], cases["case"])
    store.add(cases)
    first, second = y_true[routed[is_stored]], y_true[~routed[is_stored]]
    if store.stores_automatic_decisions:
        first, second = second, first
    store.attach(first)
    assert alarm or not store.has_alarm("g1")
    store.attach(second)
    (audit,) = store.audits()
    assert store.has_alarm("g1") == audit.alarm == alarm
    standard_error = np.sqrt(miss_rate * (1 - miss_rate) / audit.reviewed_count)
    observed_rate = audit.error_count / audit.reviewed_count
    assert observed_rate == pytest.approx(miss_rate, abs=4 * standard_error)
    assert "'yes' rows were missed" in str(audit)


@pytest.mark.slow
def test_calibrated_gate_is_audited_on_its_positive_class(models, make_orders, make_store_location):
    X, y = make_orders(600, 5)
    gate = ReviewGate(models["late"], max_miss=0.1, positive="no", audit_rate=0.5)
    gate.calibrate(X, y["late"])
    store, (X, y) = open_store(make_store_location("sqlite")), make_orders(1000, 6)
    decisions = gate.predict(X)
    store.add(decided_cases(gate, X, decisions, X.index))
    store.attach(y["late"], "id")
    (audit,) = store.audits()
    is_positive = y["late"] == "no"
    is_automated = decisions["reason"].isin(["", "audit"])
    is_missed = is_positive & (decisions["prediction"] == "yes") & is_automated
    # Routed rows after the last automatic one have no audit to be tested with.
    assert is_positive.sum() - 10 < audit.reviewed_count <= is_positive.sum()
    assert audit.error_count == is_missed.sum() > 0 and "10% of 'no' rows" in str(audit.constraint)


def test_each_constraint_has_its_own_audit(make_cases):
    limits = MISS_CONSTRAINT | {"certified_false_alarm": "0.02", "certified_error": "0.5"}
    predictions = ["yes"] * 30 + ["no"] * 70
    y_true = ["no"] * 20 + ["yes"] * 11 + ["no"] * 69
    cases = make_cases(100, prediction=predictions, verdict=y_true, audit_share="1", **limits)
    results = {
        audit.constraint.kind: (audit.error_count, audit.reviewed_count, audit.alarm)
        for audit in audits(cases)
    }
    assert results == {
        "max_error": (21, 100, False),
        "max_miss": (1, 11, False),
        "max_false_alarm": (20, 89, True),
    }
    class_counts = audits(cases)[0].class_counts
    assert [(count.label, count.errors) for count in class_counts] == [("no", 20), ("yes", 1)]


@pytest.mark.parametrize(("tolerance", "errors"), [("12", 1), ("12%", 0), ("9,5%", 2)])
def test_tolerance_is_absolute_or_relative(make_cases, tolerance, errors):
    numbers = {"prediction": ["90", "900"], "verdict": ["100", "1000"]}
    (audit,) = audits(make_cases(2, choices="", tolerance=tolerance, **numbers))
    assert audit.error_count == errors


def simulate_inputs(rng, n_rows, shift=0.0, north_rate=0.3, missing_rate=0.0):
    columns = {
        "size": rng.lognormal(shift, 1, n_rows),
        "claims": rng.poisson(0.1, n_rows),
        "depot": np.where(rng.random(n_rows) < north_rate, "north", "south"),
        "age": np.where(rng.random(n_rows) < missing_rate, np.nan, rng.random(n_rows)),
        "note": rng.integers(10**9, size=n_rows).astype(str).astype(object) + "x",
    }
    return pd.DataFrame(columns).astype("str").fillna("")


@pytest.mark.slow
def test_find_shifts_reports_only_shifted_columns():
    rng = np.random.default_rng(0)
    false_positive_count = sum(
        bool(find_shifts(simulate_inputs(rng, 100), simulate_inputs(rng, 100))) for _ in range(10)
    )
    assert false_positive_count <= binom.ppf(0.999, 10, 0.01)
    shifts = find_shifts(
        simulate_inputs(rng, 500),
        simulate_inputs(rng, 500, shift=0.7, north_rate=0.9, missing_rate=0.4),
    )
    assert [shift.column for shift in shifts] == ["depot", "age", "size"]
    assert "'north' is" in shifts[0].description and "empty cells" in shifts[1].description


def test_drift_compares_entire_runs_without_verdicts(database, make_cases):
    database.add(make_cases(1500, reason=["audit", "", ""] * 500, size=np.arange(1500)))
    assert database.drifts() == {}  # one sorted table has not drifted from itself
    database.add(make_cases(100, reason=["out_of_range,close_call", ""] * 50, size="9000"))
    drift = database.drifts()["g1"]
    assert drift.first.row_count == 1500
    assert (drift.first.routed_count, drift.latest.routed_count) == (0, 50)
    assert drift.reason_rates == [("out_of_range", 0, 0.5), ("close_call", 0, 0.5)]
    assert [shift.column for shift in drift.shifts] == ["size"]
