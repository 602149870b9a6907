import csv
import io
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from bayestrees import InputError, ReviewGate
from bayestrees.gate.reasons import Reason, parse_reasons
from bayestrees.review import queue as queue_module
from bayestrees.review.cases import join_cases, routed_cases
from bayestrees.review.cells import parse_verdict
from bayestrees.review.queue import ReviewQueue
from bayestrees.review.verdicts import audits, build_training_rows


@pytest.fixture(scope="module")
def score_cases(models):
    """A factory that converts every row of a table to a case."""

    def build_cases(X, ids=None, outcome="late"):
        gate = ReviewGate(models[outcome], audit_rate=1)
        return routed_cases(gate, X, gate.predict(X), ids)

    return build_cases


@pytest.fixture
def queue(tmp_path):
    return ReviewQueue(tmp_path / "queue.csv")


@pytest.fixture(scope="module")
def queue_bytes(tmp_path_factory, score_cases, make_orders):
    """The bytes of a small queue with verdicts."""
    queue = ReviewQueue(tmp_path_factory.mktemp("saved") / "queue.csv")
    queue.add(score_cases(make_orders(5, 1)[0]).assign(verdict=["yes", "", "no", "", "no"]))
    return queue.path.read_bytes()


def list_verdicts(queue, by="batch"):
    return sorted(queue.read().query("verdict != ''")[[by, "verdict"]].to_numpy().tolist())


def resave_as_spreadsheet(path, delimiter=";"):
    """Simulate a decimal-comma spreadsheet that sorts rows, reformats cells and adds a column."""
    header, *rows = csv.reader(io.StringIO(path.read_text()))

    def localize_cell(cell):
        if re.fullmatch(r"-?[\d.]+(e-?\d+)?", cell):
            return f"{float(cell):.15G}".replace(".", ",")
        return cell.removeprefix("'")

    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow([*(name.title() for name in header), "Remark"][::-1])
        writer.writerows([*map(localize_cell, row), "seen"][::-1] for row in sorted(rows))
        writer.writerow([""] * (len(header) + 1))


def test_cases_are_ordered_by_novelty_then_doubt_then_audit(score_cases, models, make_orders):
    X = make_orders(200, 1)[0]
    X.loc[7, "size"] = 10
    cases = score_cases(X)
    assert cases["row"][0] == "7" and "outside the training range" in cases["explanation"][0]
    assert (cases["reason"] == "audit").is_monotonic_increasing
    rows = cases.loc[parse_reasons(cases["reason"]) & (Reason.NOVELTY | Reason.AUDIT) == 0, "row"]
    doubt = pd.Series(ReviewGate(models["late"]).doubt(X.loc[rows.astype(int)]))
    assert len(doubt) > 5 and doubt.is_monotonic_decreasing
    assert (cases["verdict"] == "").all()
    assert cases["size"].astype(float).tolist() == X["size"][cases["row"].astype(int)].tolist()


def test_cases_are_independent_of_block_boundaries(score_cases, make_orders):
    X = make_orders(20, 1)[0].iloc[[*range(20), 3, 3]].reset_index(drop=True)
    assert_frame_equal(
        join_cases([score_cases(X[:9]), score_cases(X[9:21]), score_cases(X[21:])]), score_cases(X)
    )
    assert score_cases(X)["case"].is_unique


def test_rescoring_keeps_each_verdict_on_its_row(queue, score_cases, make_orders):
    X, other = make_orders(10, 1)[0], make_orders(10, 2)[0]
    ids = pd.Series(["a", "b"] * 5, name="ticket")
    first = queue.add(score_cases(X, ids))
    queue.record(first.iloc[2], "yes")
    expected = [[first["batch"][2], "yes"]]
    assert len(queue.add(score_cases(X[::-1], ids[::-1]))) == 10
    assert len(queue.add(score_cases(other, ids))) == 20
    assert len(queue.add(score_cases(X, ids)[:0])) == 20
    assert list_verdicts(queue) == expected


def test_add_updates_waiting_cases_but_not_answered_ones(queue, score_cases, make_orders):
    cases = score_cases(make_orders(2, 1)[0])
    queue.record(queue.add(cases).iloc[0], "no")
    merged = queue.add(cases.assign(prediction="changed"))
    assert merged["prediction"].tolist() == [cases["prediction"][0], "changed"]


def test_record_keeps_first_verdict_and_restores_missing_case(queue, score_cases, make_orders):
    cases = score_cases(make_orders(3, 1)[0])
    queue.add(cases[:1])
    assert queue.record(cases.iloc[2], "yes") == "yes"
    assert queue.record(cases.iloc[2], "no") == "yes"
    assert list_verdicts(queue) == [[cases["batch"][2], "yes"]]


@pytest.mark.slow
def test_concurrent_record_and_add_lose_no_update(queue, score_cases, make_orders):
    cases = score_cases(make_orders(16, 1)[0])
    queue.add(cases[:8])
    with ThreadPoolExecutor(4) as pool:
        futures = []
        for index in range(8):
            futures.append(pool.submit(ReviewQueue(queue.path).record, cases.iloc[index], "no"))
            futures.append(pool.submit(ReviewQueue(queue.path).add, cases.iloc[[index, index + 8]]))
        for future in futures:
            future.result()
    assert len(queue.read()) == 16 and len(list_verdicts(queue)) == 8


def test_unlocked_write_during_merge_is_preserved(queue, score_cases, make_orders, monkeypatch):
    cases = score_cases(make_orders(4, 1)[0])
    queue.add(cases[:2])
    write = queue_module.write_csv

    def write_after_concurrent_save(frame, file):
        monkeypatch.undo()
        write(cases[:2].assign(verdict="yes"), queue.path)
        write(frame, file)

    monkeypatch.setattr(queue_module, "write_csv", write_after_concurrent_save)
    assert len(queue.add(cases)) == 4 and len(list_verdicts(queue)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", [";", "\t", ","])
def test_spreadsheet_resave_supports_merging_and_training(
    queue, score_cases, make_orders, delimiter
):
    X, y = make_orders(30, 1)
    cases = score_cases(X, outcome="amount")
    y_true = y["amount"][cases["row"].astype(int)].to_numpy()
    queue.add(cases.assign(verdict=y_true.astype(str)))
    resave_as_spreadsheet(queue.path, delimiter)
    assert len(queue.add(score_cases(pd.concat([X, make_orders(5, 2)[0]]), outcome="amount"))) == 35
    assert (queue.read()["Remark"] == "seen").sum() == 30
    new_X, new_y = build_training_rows(queue.read(), X, y["amount"], classify=False)
    order = new_X["batch"].argsort()
    assert_frame_equal(new_X.iloc[order].reset_index(drop=True), X, check_dtype=False)
    np.testing.assert_allclose(new_y.iloc[order], y["amount"])


def test_non_ascii_class_survives_excel_round_trip(queue, make_cases):
    queue.add(make_cases(1))
    assert queue.path.read_bytes().startswith(b"case,")
    queue.add(make_cases(2, choices='["Bern", "Zürich"]', prediction="Zürich", gate_id="g2"))
    # Without a byte-order mark, Excel reads and saves a file in the local code page.
    encoding = "utf-8-sig" if queue.path.read_bytes().startswith(b"\xef\xbb\xbf") else "cp1252"
    sheet = pd.read_csv(queue.path, encoding=encoding, dtype=str)
    sheet.loc[sheet["gate_id"] == "g2", "verdict"] = "Zürich"
    sheet.to_csv(queue.path, encoding=encoding, index=False, lineterminator="\r\n")
    (audit,) = queue.audits()
    assert (audit.reviewed_count, audit.error_count) == (2, 0)


@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid(), reason="switching accounts requires root"
)
@pytest.mark.parametrize("restricted_lock", [False, True])
def test_second_account_records_verdict_in_shared_directory(make_cases, restricted_lock):
    cases = make_cases(2)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        queue, lock = ReviewQueue(Path(directory, "queue.csv")), Path(directory, ".queue.csv.lock")
        queue.add(cases)
        queue.record(cases.iloc[0], "no")
        assert lock.stat().st_mode & 0o002
        if restricted_lock:
            lock.chmod(0o644)
        os.seteuid(65534)
        try:
            queue.record(cases.iloc[1], "yes")
        finally:
            os.seteuid(0)
        assert queue.progress().answered == 2


def test_numeric_columns_determine_decimal_mark(queue):
    header = "case;verdict;prediction;reason;doubt;price\n"
    queue.path.write_text(header + "c1;1.234,5;7;Audit;0,5;5.007\n")
    assert queue.read().iloc[0].tolist() == ["c1", "1234.5", "7", "audit", "0.5", "5007"]
    queue.path.write_text(header + "c1;1.234;7;audit;0.5;5.007\n")
    assert queue.read().iloc[0].tolist() == ["c1", "1.234", "7", "audit", "0.5", "5.007"]


def test_formulas_and_reserved_names_are_escaped(queue, score_cases, make_orders):
    ids = pd.Series(["=1+1", "@SUM(A1)", "-2+3", "+cmd"], name="Verdict")
    queue.add(score_cases(make_orders(4, 1)[0], ids))
    for _ in range(2):
        raw_ids = pd.read_csv(queue.path)["input_Verdict"]
        assert sorted(raw_ids) == sorted("'" + ids)
        assert sorted(queue.read()["input_Verdict"]) == sorted(ids)
        queue.record(queue.read().iloc[0], "no")


@pytest.mark.parametrize("text", ["a,b\n1,2\n", "case,verdict,verdict,prediction,reason\n", "\n\n"])
def test_non_queue_file_is_not_modified(queue, score_cases, make_orders, text):
    queue.path.write_text(text)
    with pytest.raises(InputError, match="cannot be read as a review queue"):
        queue.add(score_cases(make_orders(2, 1)[0]))
    assert queue.path.read_text() == text


@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        (" YES", ("no", "yes"), "yes"),
        ("TRUE", ("False", "True"), "True"),
        ("1.0", ("0", "1"), "1"),
        ("7", ("007", "008"), "007"),
        ("1.50", (), "1.5"),
    ],
)
def test_parse_verdict_normalizes_spelling(text, choices, expected):
    assert parse_verdict(text, choices) == expected


def test_unparsable_verdict_error_names_its_row(queue, score_cases, make_orders):
    X, y = make_orders(20, 1)
    queue.add(score_cases(X[:3]).assign(verdict=["yes", "", "maybe"]))
    with pytest.raises(InputError, match="row 4: 'maybe' is not one of"):
        build_training_rows(queue.read(), X, y["late"], classify=True)


def test_error_rate_counts_only_audit_cases():
    queue = pd.DataFrame(
        {
            "case": [f"c{index}" for index in range(70)],
            "reason": ["audit"] * 65 + ["close_call"] * 5,
            "verdict": ["YES"] * 14 + ["no"] * 46 + [""] * 5 + ["yes"] * 5,
            "prediction": "no",
            "choices": '["no", "yes"]',
            "certified_error": "0.05",
        }
    )
    (audit,) = audits(queue)
    assert (audit.error_count, audit.reviewed_count) == (14, 60)
    assert audit.interval == pytest.approx((0.1338, 0.3604), abs=1e-4)
    assert "above the certified 5%" in str(audit)
    (audit,) = audits(queue.assign(choices="", tolerance="2", prediction="1", verdict="2.5"))
    assert audit.error_count == 0 and "neither confirms" in str(audit)


@settings(max_examples=6, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=12), min_size=4, max_size=4))
@pytest.mark.slow
def test_arbitrary_ids_round_trip(tmp_path_factory, score_cases, make_orders, ids):
    queue = ReviewQueue(tmp_path_factory.mktemp("ids") / "queue.csv")
    cases = score_cases(make_orders(4, 1)[0], ids)
    queue.record(queue.add(cases).iloc[1], "yes")
    queue.add(cases)
    assert_frame_equal(
        queue.read()[cases.columns].reset_index(drop=True),
        cases.assign(verdict=["", "yes", "", ""]),
    )


@settings(max_examples=6, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(0, 5), min_size=1), st.integers(0)), max_size=4))
@pytest.mark.slow
def test_arbitrary_add_and_record_sequences_keep_all_verdicts(
    tmp_path_factory, score_cases, make_orders, steps
):
    queue = ReviewQueue(tmp_path_factory.mktemp("runs") / "queue.csv")
    X, expected, max_counts = make_orders(6, 1)[0], [], np.zeros(6, dtype=int)
    for number, (rows, choice) in enumerate(steps):
        waiting = queue.add(score_cases(X.iloc[rows], np.mod(rows, 2))).query("verdict == ''")
        if len(waiting):
            case = waiting.iloc[choice % len(waiting)]
            expected.append([case["batch"], queue.record(case, f"v{number}")])
        max_counts = np.maximum(max_counts, np.bincount(rows, minlength=6))
        assert list_verdicts(queue) == sorted(expected)
        assert len(queue.read()) == max_counts.sum()


EDITS = st.tuples(
    st.floats(0, 1),
    st.integers(0, 40),
    st.binary(max_size=3) | st.sampled_from([b",", b'"', b"\n", b"\r", b";", b"inf", b"[", b"'="]),
)


@settings(max_examples=25, deadline=None)
@given(st.lists(EDITS, min_size=1, max_size=3))
@pytest.mark.slow
def test_corrupted_queue_is_rejected_or_keeps_its_verdicts(tmp_path_factory, queue_bytes, edits):
    queue = ReviewQueue(tmp_path_factory.mktemp("corrupted") / "queue.csv")
    queue.path.write_bytes(queue_bytes)
    cases, data = queue.read().assign(verdict=""), queue_bytes
    for position, length, insert in edits:
        index = int(position * len(data))
        data = data[:index] + insert + data[index + length :]
    queue.path.write_bytes(data)
    try:
        before = queue.read()
    except InputError:
        with pytest.raises(InputError):
            queue.add(cases)
        assert queue.path.read_bytes() == data
        return
    queue.add(cases)
    assert list_verdicts(queue, "case") == sorted(
        before.query("verdict != ''")[["case", "verdict"]].to_numpy().tolist()
    )
    try:
        assert all(map(str, audits(queue.read())))
    except InputError as error:
        assert "queue's" in str(error)
