"""Stores written by earlier releases stay usable. Never regenerate the files in `formats/`.

`1-store.db` (database version 1) and `2-queue.csv` hold the decisions of `2-gate.bart` on
`tickets.csv`, with 16 verdicts, one of them corrected, and an active alarm.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from pandas.testing import assert_frame_equal

from bayestrees import load
from bayestrees.cli import app
from bayestrees.review.cells import parse_earlier_verdicts
from bayestrees.review.stores import copy_store, open_store
from bayestrees.review.verdicts import audits

FORMATS = Path(__file__).with_name("formats")
GATE_ID = "gdb50ae111e2f"
TIME_COLUMNS = ["decided_at", "verdict_at", "earlier_verdicts"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(FORMATS, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["1-store.db", "2-queue.csv"])
def location(request):
    return request.param


def read_strings(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def score_tickets(location):
    command = f"predict 2-gate.bart tickets.csv --id ticket --out out.csv --queue {location}"
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return read_strings("out.csv")


@pytest.mark.slow
def test_first_queue_format_loads_and_reproduces_case_keys():
    model = FORMATS.parents[1] / "storage/formats/1-regression.bart"
    saved = read_strings("1-queue.csv").set_index("case")
    before = open_store("1-queue.csv").read()
    copy_store(open_store("1-queue.csv"), open_store("review.db"))
    for name in ("1-queue.csv", "review.db"):
        store = open_store(name)
        loaded = store.read().set_index("case").loc[saved.index, saved.columns]
        assert_frame_equal(loaded, saved.replace("'=1+1", "=1+1"))
        assert list(map(str, store.audits())) == list(map(str, audits(before))) != []
        for ids in ([], ["--id", "plot"]):
            command = ["predict", str(model), "plots.csv", "--out=out.csv", f"--queue={name}", *ids]
            assert CliRunner().invoke(app, command).exit_code == 0
        after = store.read().set_index("case")["verdict"]
        assert after.to_dict() == saved["verdict"].to_dict()


def test_released_store_loads_cases_verdicts_and_audit(location):
    store = open_store(location)
    cases = store.read().reset_index(drop=True)
    expected = read_strings("2-queue.csv")
    assert_frame_equal(cases.drop(columns=TIME_COLUMNS), expected.drop(columns=TIME_COLUMNS))
    assert store.progress()[:2] == (6, 16)

    (corrected,) = cases[cases["earlier_verdicts"] != ""].to_dict("records")
    (original,) = parse_earlier_verdicts(corrected["earlier_verdicts"])
    assert (original["by"], corrected["verdict_by"]) == ("Ann", "Bo")
    assert original["verdict"] != corrected["verdict"]
    assert corrected["decided_at"] < original["at"] < corrected["verdict_at"]

    (audit,) = store.audits()
    assert audit.gate_id == GATE_ID
    assert (audit.error_count, audit.reviewed_count, audit.alarm) == (13, 15, True)


def test_released_alarm_routes_every_row(location):
    assert load("2-gate.bart").fingerprint == GATE_ID
    assert open_store(location).has_alarm(GATE_ID)
    predictions = score_tickets(location)
    assert len(predictions) == 40 and (predictions["review"] == "True").all()
    assert predictions["reason"].str.endswith("promise_broken").all()


def test_rescoring_reproduces_released_case_keys(location):
    released = open_store(location).read().set_index("ticket")
    score_tickets("new.csv")
    assert read_strings("new.csv")["case"].tolist() == released["case"].tolist()

    score_tickets(location)
    merged = open_store(location).read().set_index("ticket")
    assert len(merged) == 40 and merged.index.is_unique
    columns = ["case", "verdict"]
    assert_frame_equal(merged.loc[released.index, columns], released[columns])


@pytest.mark.parametrize(
    ("name", "expected"), [("1-queue.csv", "unnamed-5cf75a"), ("2-queue.csv", "unnamed-6a5a24")]
)
def test_gate_id_derived_from_metadata_is_stable(name, expected):
    read_strings(name).drop(columns="gate_id", errors="ignore").to_csv("queue.csv", index=False)
    database = open_store("review.db")
    copy_store(open_store("queue.csv"), database)
    assert database.list_gate_ids() == [expected]
