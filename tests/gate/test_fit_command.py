"""The `fit` command, on tables where a random split would invalidate the certificate."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.special import ndtr

from bayestrees import BARTClassifier, InputError, ReviewGate, fit_gate, load
from bayestrees.cli import app
from bayestrees.gate.fitting import select_holdout

pytestmark = pytest.mark.slow

SMALL_MODEL = {"n_trees": 20, "warmup": 100, "draws": 50, "chains": 2, "random_state": 0}
FEATURES = list("abcde")


def simulate_rows(n_rows, seed, steepness=8.0, shift=0.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((n_rows, 5)), columns=FEATURES)
    signal = steepness * (table["a"] - 0.5 + 0.5 * (table["b"] - 0.5)) + shift
    return table.assign(y=(rng.random(n_rows) < ndtr(signal)).astype(int))


def simulate_entities():
    table = pd.concat([simulate_rows(200, 0, 3)] * 8)
    table[FEATURES] += 0.01 * np.random.default_rng(1).standard_normal((1600, 5))
    return table.rename_axis("entity").reset_index()


def simulate_dated_rows(first_day, last_day, n_rows, trend):
    days = np.random.default_rng(last_day).integers(first_day, last_day, n_rows)
    table = simulate_rows(n_rows, first_day, shift=trend * (days / 730 - 0.5))
    return table.assign(date=pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D"))


@pytest.fixture
def fit_command(tmp_path):
    def run_fit_command(table, options, exit_code=0):
        table.to_csv(tmp_path / "past.csv", index=False)
        files = ["fit", str(tmp_path / "past.csv"), "--out", str(tmp_path / "gate.bart")]
        options = f"--target y --trees 20 --warmup 100 --draws 50 {options}".split()
        result = CliRunner().invoke(app, files + options, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output, None if exit_code else load(tmp_path / "gate.bart")

    return run_fit_command


def test_duplicates_stay_on_one_side_and_count_once(fit_command):
    output, gate = fit_command(pd.concat([simulate_rows(150, 0, 2.5)] * 4), "--max-error 0.05")
    assert "Duplicates stay on one side" in output and "Cannot certify" in output
    assert (gate.certificate_.rows, gate.certificate_.groups) == (180, 45)


@pytest.mark.parametrize("option", ["--groups entity", "--drop entity"])
def test_entities_count_once_with_or_without_groups(fit_command, option):
    _, gate = fit_command(simulate_entities(), f"--max-error 0.05 {option}")
    assert gate.model.schema_.names == FEATURES
    assert 55 <= gate.certificate_.groups <= 70 and not gate.certificate_.certified
    # These calibration rows were new entities, so a new entity is not a novelty.
    assert gate.predict(simulate_rows(500, 9))["reason"].str.contains("unfamiliar").mean() < 0.02


def test_new_entities_are_routed_if_calibration_rows_have_near_duplicates_in_training():
    table = simulate_entities().sample(frac=1, random_state=0)
    X, y = table[FEATURES], table["y"]
    model = BARTClassifier(**SMALL_MODEL | {"warmup": 300}).fit(X[:1120], y[:1120])
    gate = ReviewGate(model, max_error=0.1).calibrate(X[1120:], y[1120:])
    assert gate.predict(X[1120:])["reason"].str.contains("unfamiliar").mean() < 0.03
    assert gate.predict(simulate_rows(1000, 9))["reason"].str.contains("unfamiliar").mean() > 0.95


def test_split_is_independent_of_labels():
    X, training_rows = simulate_rows(300, 0)[FEATURES], []
    for y in (np.arange(300) % 2, np.where(np.arange(300) < 12, np.arange(300) + 2, X["a"] > 0.5)):
        model = BARTClassifier(n_trees=2, warmup=5, draws=5, chains=1)
        gate = fit_gate(model, X, y, max_error=0.05)
        training_rows.append(gate.model.training_statistics_.table.encoded)
    np.testing.assert_array_equal(*training_rows)
    assert len(gate.model.classes_) < 14 and gate.certificate_.rows == 90


def test_latest_rows_calibrate_and_later_dates_are_routed(fit_command):
    output, gate = fit_command(simulate_dated_rows(0, 730, 1200, 6), "--max-error 0.05")
    assert "the latest" in output and "relies on 'date'" in output and "--shuffle" in output
    future = simulate_dated_rows(745, 820, 300, 6)
    assert gate.predict(future)["reason"].str.contains("out_of_range").all()
    output, gate = fit_command(simulate_dated_rows(0, 730, 1200, 6), "--max-error 0.05 --shuffle")
    assert "the latest" not in output and gate.certificate_.certified
    assert gate.predict(future)["review"].all()


def test_stationary_and_discrete_tables_are_automated(fit_command):
    _, gate = fit_command(simulate_dated_rows(0, 730, 2000, 0), "--max-error 0.05")
    assert gate.predict(simulate_dated_rows(730, 820, 500, 0))["review"].mean() < 0.4
    table = simulate_rows(2000, 0)
    table = (
        (table[["a", "b", "c"]] * 5)
        .astype(int)
        .assign(y=table["y"], name=lambda frame: frame["c"] * 7)
    )
    output, gate = fit_command(table, "--max-error 0.1")
    assert gate.certificate_.groups is None and gate.certificate_.accepted > 360, output


def test_dropped_time_column_still_orders_rows(fit_command):
    table = simulate_rows(300, 0).assign(week=np.arange(300) // 10)
    output, gate = fit_command(table, "--review-rate 0.2 --time Week --drop week,e")
    assert "the latest 90 rows by 'week'" in output and gate.model.schema_.names == list("abcd")


def test_most_recent_usable_date_column_orders_rows():
    days = pd.to_timedelta(np.arange(100), "D")
    X = pd.DataFrame({"born": pd.Timestamp("1980") - days, "exported": pd.Timestamp("2030")})
    X["ordered"] = (pd.Timestamp("2020") + days).where(np.arange(100) != 99)
    assert np.flatnonzero(select_holdout(X, 0.3).mask).tolist() == list(range(69, 99))


def test_exposure_option_selects_count_family(fit_command):
    table = simulate_rows(300, 0).assign(years=lambda frame: 1 + 4 * frame["e"])
    output, gate = fit_command(table, "--exposure years")
    assert (gate.model.family_, gate.model.exposure_column_) == ("count", "years")
    assert gate.model.family_reason_ in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--miss-cost 10 --false-alarm-cost 1", "--miss-cost needs --positive"),
        ("--max-miss 0.1 --positive awful", "--positive must be one of 'bad', 'good'"),
        ("--max-error 0.1 --groups e --time d", "by --time or by --groups"),
        ("--max-error 0.1 --groups site", "too few independent rows"),
        ("--max-error 0.1 --groups nope", "no column 'nope'"),
        ("--max-error 0.1 --calibration-share 1", "--calibration-share must be"),
        ("--max-error 0.1 --time a", "Every 'good' row was held out"),
    ],
)
def test_invalid_options_are_rejected_before_fitting(fit_command, options, message, monkeypatch):
    monkeypatch.delattr(BARTClassifier, "fit")
    table = simulate_rows(100, 0).assign(
        y=lambda frame: np.where(frame["a"] > 0.9, "good", "bad"), site="one"
    )
    assert message in fit_command(table, options, exit_code=2)[0]


def test_calibrate_rejects_groups_of_wrong_shape(models, make_orders):
    X, y = make_orders(50, 1)
    for groups in ("depot", [1, 2]):
        with pytest.raises(InputError, match="`groups` needs one value for each"):
            ReviewGate(models["late"], max_error=0.1).calibrate(X, y["late"], groups)
