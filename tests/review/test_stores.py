"""Behaviour shared by all store backends, and behaviour specific to databases."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from itertools import pairwise

import pandas as pd
import pytest
from click.testing import CliRunner
from pandas.testing import assert_frame_equal

from bayestrees import InputError, ReviewGate
from bayestrees.cli import app
from bayestrees.review import leases
from bayestrees.review.cases import decided_cases, routed_cases
from bayestrees.review.cells import format_timestamp, parse_earlier_verdicts
from bayestrees.review.stores import copy_store, open_store


def test_add_round_trips_and_is_idempotent(store, models, make_orders):
    X = make_orders(40, 1)[0].assign(age=lambda X: X["age"].mask(X.index == 3))
    ids = pd.Series([f"=Zürich\0{row}" for row in range(40)], name="verdict")
    gate = ReviewGate(models["late"], audit_rate=0.5)
    cases = routed_cases(gate, X, gate.predict(X, ids), ids)
    start = format_timestamp()
    store.add(cases)
    store.add(routed_cases(gate, X[::-1], gate.predict(X[::-1], ids[::-1]), ids[::-1]))
    assert_frame_equal(store.read()[cases.columns].reset_index(drop=True), cases)
    assert (cases["gate_id"] == gate.fingerprint).all()
    (decided_at,) = store.read()["decided_at"].unique()
    assert store.progress() == (len(cases), 0, decided_at) and decided_at > start


def test_record_keeps_first_verdict_with_reviewer_and_time(store, make_cases):
    cases = make_cases(2)
    store.add(cases)
    assert store.record(cases.iloc[0], "yes", by="Ann") == "yes"
    assert store.record(cases.iloc[0], "no", by="Bo") == "yes"
    (answered,) = store.answered().to_dict("records")
    assert (answered["case"], answered["verdict_by"]) == ("c0", "Ann")
    assert answered["verdict_at"] > answered["decided_at"]
    assert [case["case"] for case in store.waiting()] == ["c1"]


def test_new_gate_replaces_waiting_case_but_not_answered_one(store, make_cases):
    cases = make_cases(2)
    store.add(cases)
    store.record(cases.iloc[0], "no")
    store.add(cases.assign(gate_id="g2", prediction="yes"))
    stored = store.read().set_index("case").sort_index()[["gate_id", "prediction"]]
    assert stored.to_numpy().tolist() == [["g1", "no"], ["g2", "yes"]]
    assert [(audit.gate_id, audit.reviewed_count) for audit in store.audits()] == [("g1", 1)]


def test_attach_matches_ids_and_keeps_corrected_verdicts(store, make_cases):
    cases = make_cases(5, ticket=["a", "b", "c", "twice", "twice"])
    store.add(cases)
    store.record(cases.iloc[0], "no", by="Ann")
    with pytest.raises(InputError, match="outcome of 'b': 'maybe' is not one of"):
        store.attach({"c": "yes", "b": "maybe"}, "ticket")
    with pytest.raises(InputError, match="one outcome for id 'b'; got 'yes', 'no'"):
        store.attach(pd.Series(["yes", "no"], ["b", "b"]), "ticket")
    assert store.progress().answered == 1

    outcomes = {"a": " YES", "b": "no", "c": None, "twice": "no", "gone": "no"}
    assert store.attach(outcomes, "ticket", by="log") == (2, 1, ["gone"], ["twice"], 0)
    assert store.attach(outcomes, "ticket", by="log").saved == 0
    first = store.read().set_index("ticket").loc["a"]
    assert (first["verdict"], first["verdict_by"]) == ("yes", "log")
    (earlier,) = parse_earlier_verdicts(first["earlier_verdicts"])
    assert (earlier["verdict"], earlier["by"]) == ("no", "Ann")


@pytest.mark.slow
def test_copy_store_converts_between_all_backends(make_store_location, make_cases):
    kinds = ["csv", "sqlite", "postgresql", "sqlite", "csv"]
    stores = [open_store(make_store_location(kind)) for kind in kinds]
    stores[0].add(make_cases(40, gate_id="old", verdict="yes"))
    stores[0].clear_alarm("old", by="Ann")
    stores[0].add(make_cases(40, remark="=1+1"))
    stores[0].attach(dict.fromkeys(map("c{}".format, range(40, 75)), "no"), by="Bo")
    stores[0].attach(dict.fromkeys(map("c{}".format, range(40, 70)), "yes"), by="Cy")
    expected = stores[0].read().set_index("case").sort_index()
    for source, target in pairwise(stores):
        copy_store(source, target)
        copied = target.read().set_index("case").sort_index()
        assert_frame_equal(copied[expected.columns], expected)
        assert (target.has_alarm("old"), target.has_alarm("g1")) == (False, True)
        with pytest.raises(InputError, match="not empty"):
            copy_store(source, target)


def test_automatic_decisions_are_stored_but_not_queued(database, models, make_orders):
    X = make_orders(30, 1)[0].iloc[[*range(30), 0]].reset_index(drop=True)
    gate = ReviewGate(models["late"])
    decisions = gate.predict(X)
    cases = decided_cases(gate, X, decisions)
    database.add_table([cases[:10], cases[10:]])
    assert database.progress().waiting == decisions["review"].sum() < 30
    assert database.get_case(cases["case"][0] + "-2")["row"] == "30"
    automatic = cases[cases["reason"] == ""].iloc[1]
    assert database.get_case(automatic["case"])["prediction"] == automatic["prediction"]


def test_error_in_last_block_saves_nothing(database, make_cases):
    def generate_blocks():
        yield make_cases(3)
        raise InputError("a bad cell")

    database.add(make_cases(1))
    with pytest.raises(InputError, match="a bad cell"):
        database.add_table(generate_blocks())
    assert database.progress().waiting == 1


def test_only_author_withdraws_verdict_and_history_is_kept(database, make_cases):
    database.add(make_cases(1))
    database.correct_verdict("c0", "yes", "Ann")
    assert not database.withdraw_verdict("c0", "Bo")
    assert database.withdraw_verdict("c0", "Ann") and database.progress().waiting == 1
    history = parse_earlier_verdicts(database.get_case("c0")["earlier_verdicts"])
    assert [entry["verdict"] for entry in history] == ["yes", ""]


def test_concurrent_servers_lease_each_case_once(database, database_location, make_cases):
    cases = make_cases(24)

    def review_cases(name):
        server, keys = open_store(database_location), []
        server.add(cases)  # the first caller creates the tables
        for case in server.waiting():
            keys.append(case["case"])
            server.record(case, "no", name)
        return keys

    with ThreadPoolExecutor(4) as pool:
        leased_keys = [key for keys in pool.map(review_cases, "abcd") for key in keys]
    assert sorted(leased_keys) == sorted(cases["case"])
    assert database.progress()[:2] == (0, 24)


def test_skipped_or_expired_lease_frees_the_case(database, make_cases):
    database.add(make_cases(2, reason="close_call", doubt=["0.4", "0.3"]))
    connections = database.connections
    assert leases.lease_next_case(connections, "gone", timedelta(seconds=-1)) == "c0"
    keys = [leases.lease_next_case(connections, name) for name in "aabc"]
    assert keys == ["c0", "c0", "c1", None]
    leases.acquire_lease(connections, "c", "c0")
    assert leases.lease_next_case(connections, "c") is None
    leases.skip_case(connections, "a", "c0")
    assert [leases.lease_next_case(connections, name) for name in "ac"] == [None, "c0"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE bayestrees_version SET version = 2", "version 2 of the case store"),
        ("DROP TABLE bayestrees_version", "another program's database"),
        (None, "cannot be read as a case store"),
    ],
)
def test_incompatible_file_is_not_modified(tmp_path, make_cases, statement, message):
    path = tmp_path / "review.db"
    if statement:
        store = open_store(path)
        store.add(make_cases(1))
        store.connections.close()
        with closing(sqlite3.connect(path, autocommit=True)) as connection:
            connection.execute(statement)
    else:
        path.write_text("case,verdict\n" * 20)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        open_store(path).add(make_cases(1))
    assert path.read_bytes() == before


@pytest.mark.slow
def test_read_creates_no_file_and_errors_hide_password(tmp_path, postgres):
    with pytest.raises(InputError, match="does not exist"):
        open_store(tmp_path / "typo.db").read()
    assert list(tmp_path.iterdir()) == []
    invalid_url = "postgresql://tester:hunter2@" + postgres.partition("@")[2] + "/postgres"
    for url, code in ((invalid_url, 1), (invalid_url.replace("postgresql", "mysql"), 2)):
        result = CliRunner().invoke(app, ["review", url, "--summary"])
        assert result.exit_code == code and result.output.startswith("Error: ")
        assert "hunter2" not in result.output
