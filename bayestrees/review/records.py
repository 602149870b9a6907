"""Conversion between cases and database rows, and the statements that write those rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import pandas as pd
import sqlalchemy as sa

from bayestrees.gate.reasons import Reason
from bayestrees.review import cells
from bayestrees.review.audit import is_in_sample
from bayestrees.review.cases import ALARM_CODE, AUTOMATIC_CODES, compute_digest, compute_priority
from bayestrees.review.cells import HISTORY_COLUMNS, METADATA_COLUMNS, Case, GateMetadata
from bayestrees.review.tables import BATCH_SIZE, Condition, Connections, decisions, gates, verdicts

type Row = dict[str, Any]

# Users report wrong decisions more often than right ones, which would raise false alarms. So late
# outcomes enter the audit only if they cover this fraction of the decisions of their period.
_MIN_COVERAGE = 0.95
_MIN_OUTCOMES = 30  # a few failures would fully cover their own short period

_VERDICT_COLUMNS = tuple(HISTORY_COLUMNS.values())
_RESET_COLUMNS = ["cleared_at", "cleared_by"]
_DECISION_COLUMNS = ("case", "gate_id", "decided_at", "prediction", "lower", "upper", "reason")
_SQL_COLUMNS = (*_DECISION_COLUMNS, *_VERDICT_COLUMNS)
_NON_JSON_COLUMNS = {*_SQL_COLUMNS, *METADATA_COLUMNS, *_RESET_COLUMNS, "earlier_verdicts"}
_STATE_COLUMNS = (
    *("number", "case", "gate_id", "decided_at", "known_at"),
    *("reason", "queued", "sampled", *_VERDICT_COLUMNS),
)

_SELECT_STATES = sa.select(*decisions.c[_STATE_COLUMNS]).where(
    decisions.c.case.in_(sa.bindparam("keys", expanding=True))
)
_INSERT_DECISION = decisions.insert()
_UPDATE_DECISION = decisions.update().where(decisions.c.number == sa.bindparam("row_id"))


def to_rows(
    metadata: GateMetadata, names: Sequence[str], cases: Iterable[Sequence[str]]
) -> list[Row]:
    """Rows of `decisions` for one gate's `cases`, whose cells are in the order of `names`."""
    id_column = cells.find_id_column(names)
    # `to_case` distinguishes the id from an input by its position: first, before `row`.
    leading_cells = dict.fromkeys(filter(None, [id_column, "row"]), "")
    json_columns = [name for name in names if name not in _NON_JSON_COLUMNS]
    rows = []
    for values in cases:
        case = dict(zip(names, values, strict=True))
        row: Row = {name: case.get(name, "") for name in _SQL_COLUMNS}
        key, reason = row["case"], row["reason"]
        row["tier"], row["place"] = compute_priority(key, reason, case.get("doubt", ""))
        row.update(
            cells=leading_cells | {name: case[name] for name in json_columns},
            gate_id=metadata.gate_id,
            id_digest=compute_digest(case[id_column]) if id_column and case[id_column] else None,
            queued=bool(reason),
            sampled=is_in_sample(metadata, key, reason),
            known_at="",
        )
        rows.append(row)
    return rows


def to_case(row: Mapping[Any, Any], history: Sequence[Mapping[Any, Any]]) -> Case:
    """Convert a decision joined with its gate. `history` holds its rows of `verdicts`."""
    case = {**row["terms"], **row["cells"], **{name: row[name] for name in _SQL_COLUMNS}}
    if earlier := history[:-1] if row["verdict"] else history:
        case["earlier_verdicts"] = cells.format_json(list(map(cells.to_history_entry, earlier)))
    if row["cleared_at"]:
        case.update(cleared_by=row["cleared_by"], cleared_at=row["cleared_at"])
    id_column = cells.find_id_column(["case", *row["cells"]])
    return {name: case[name] for name in cells.order_columns(case, [id_column])}


def fetch_gate_cells(connections: Connections) -> dict[str, Case]:
    return {gate.gate_id: gate.terms for gate in connections.fetch_rows(gates.select())}


def save_gate(connection: sa.Connection, metadata: GateMetadata, **alarm_reset: str) -> None:
    """Insert a gate unless it exists."""
    if not connection.scalar(sa.select(sa.exists().where(gates.c.gate_id == metadata.gate_id))):
        row = {"gate_id": metadata.gate_id, "terms": metadata.to_cells(), **alarm_reset}
        connection.execute(gates.insert(), row)


def save_decisions(connection: sa.Connection, rows: list[Row]) -> None:
    """Insert the new decisions, keeping at most one decision per case in the queue."""
    states_by_key = defaultdict(list)
    keys = [row["case"] for row in rows]
    for state in connection.execute(_SELECT_STATES, {"keys": keys}).mappings():
        states_by_key[state["case"]].append(state)
    inserted, superseded, rerouted = [], [], []
    for row in {row["case"]: row for row in reversed(rows)}.values():
        states = states_by_key.get(row["case"], [])
        existing = next((state for state in states if state["gate_id"] == row["gate_id"]), None)
        queued_ids = [state["number"] for state in states if state["queued"]]
        is_answered = bool(states and states[0]["verdict"])
        if existing is not None:
            if _is_fail_safe(row["reason"]) and not (is_answered or queued_ids):
                route = {name: row[name] for name in ("reason", "cells", "queued", "tier", "place")}
                rerouted.append({"row_id": existing["number"], **route})
            continue
        if is_answered:  # the gate may have been trained on this verdict, so it is not audited
            verdict = {name: states[0][name] for name in (*_VERDICT_COLUMNS, "known_at")}
            row = {**row, **verdict, "queued": False, "sampled": False}
        elif row["queued"]:
            superseded += [{"row_id": row_id, "queued": False} for row_id in queued_ids]
        inserted.append(row)
    _execute_batch(connection, _UPDATE_DECISION, superseded[::-1])
    _execute_batch(connection, _UPDATE_DECISION, rerouted[::-1])
    _execute_batch(connection, _INSERT_DECISION, inserted[::-1])


def save_verdicts(connection: sa.Connection, changes: Mapping[str, str], by: str, now: str) -> None:
    """Set the verdict of each case key in `changes`, and append it to the case's history."""
    entries = {
        key: {"verdict": verdict, "verdict_by": by, "verdict_at": now}
        for key, verdict in changes.items()
    }
    connection.execute(verdicts.insert(), [{"case": key, **row} for key, row in entries.items()])
    known_at = sa.func.coalesce(sa.func.nullif(decisions.c.known_at, ""), now)
    update = decisions.update().where(decisions.c.case == sa.bindparam("key"))
    updates = [{"key": key, **row} for key, row in entries.items()]
    connection.execute(update.values(known_at=known_at), updates)


def save_verdict(
    connection: sa.Connection, rows: Sequence[sa.RowMapping], verdict: str, by: str
) -> list[str]:
    """Save `verdict` on a case's decision `rows`. Returns the gates whose alarm is now stale."""
    save_verdicts(connection, {rows[0]["case"]: verdict}, by, cells.format_timestamp())
    if gate_ids := [row["gate_id"] for row in rows if _can_change_alarm(row, verdict)]:
        invalidate_alarms(connection, gate_ids)
    return gate_ids


def invalidate_alarms(connection: sa.Connection, gate_ids: Sequence[str]) -> None:
    update = gates.update().where(gates.c.gate_id.in_(gate_ids))
    connection.execute(update.values(revision=gates.c.revision + 1))


def add_to_sample(connections: Connections, keys: list[str], random_sample: bool) -> int:
    """Add answered cases to the audit sample if they are unbiased. Returns the number excluded."""
    gate_cells = fetch_gate_cells(connections)
    rows = [
        tuple(row)
        for batch in batched(keys, BATCH_SIZE, strict=False)
        for row in connections.fetch_rows(_SELECT_STATES, keys=batch)
        # A gate may have been trained on a verdict that was known before its decision.
        if row.known_at >= row.decided_at and not _is_fail_safe(row.reason)
    ]
    excluded_count = 0
    for gate_id, answered in pd.DataFrame(rows, columns=_STATE_COLUMNS).groupby("gate_id"):
        automatic = answered[answered["reason"] == ""]
        if automatic.empty:
            continue
        start, end = automatic["decided_at"].agg(["min", "max"])
        in_period = (decisions.c.gate_id == gate_id) & decisions.c.decided_at.between(start, end)
        limits = GateMetadata.from_cells(gate_cells[gate_id]).limits
        includes_routed = any(kind.is_class_conditional for kind in limits)
        if random_sample:
            conditions = _build_row_conditions(answered if includes_routed else automatic)
        elif _is_period_covered(connections, in_period, len(automatic)):
            conditions = _build_row_conditions(automatic)
            if includes_routed:
                reason = decisions.c.reason
                is_routed = reason.not_in(AUTOMATIC_CODES) & ~reason.contains(ALARM_CODE)
                conditions.insert(0, in_period & is_routed)
        else:
            excluded_count += int((~automatic["sampled"]).sum())
            continue
        # The cases enter the sample as one batch, regardless of the time of each verdict.
        known_at = sa.case((decisions.c.verdict == "", ""), else_=cells.format_timestamp())
        update = decisions.update().values(sampled=True, known_at=known_at)
        for condition in conditions:
            with connections.transaction(write=True) as connection:
                connection.execute(update.where(condition, ~decisions.c.sampled))
                invalidate_alarms(connection, [gate_id])
    return excluded_count


def copy_tables(source: Connections, target: Connections) -> None:
    """Copy everything but the leases, in one transaction."""
    with source.transaction() as reader:
        # One snapshot keeps the tables consistent while a service writes to them.
        snapshot = "BEGIN" if source.path else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        reader.exec_driver_sql(snapshot)
        target.create_tables()
        with target.transaction(write=True) as writer:
            for table in (gates, decisions, verdicts):
                query = sa.select(*(column for column in table.c if column.name != "number"))
                query = query.order_by(*table.primary_key).execution_options(yield_per=BATCH_SIZE)
                for batch in reader.execute(query).mappings().partitions():
                    writer.execute(table.insert(), list(map(dict, batch)))


def import_queue(cases: pd.DataFrame, target: Connections) -> None:
    """Insert a CSV queue's `cases`, with unique keys and any added columns, in one transaction."""
    optional_columns = ["verdict_by", "verdict_at", "earlier_verdicts", *_RESET_COLUMNS]
    cases = cases.assign(**{name: cases.get(name, "") for name in optional_columns})
    gate_rows, decision_rows, history_rows = [], [], []
    for metadata, group in cells.group_by_gate(cases):
        metadata = replace(metadata, gate_id=metadata.gate_id or _derive_gate_id(metadata))
        alarm_reset = group.sort_values("cleared_at").iloc[-1][_RESET_COLUMNS]
        gate_rows.append((metadata, alarm_reset.to_dict()))
        labels = cells.parse_label_column(group["verdict"], metadata.choices)
        group = group.assign(verdict=labels.map(str, na_action="ignore").fillna(""))
        if not metadata.choices:
            group["verdict"] = group["verdict"].str.removesuffix(".0")
        rows = to_rows(metadata, list(group.columns), group.to_numpy(object).tolist())
        for row, earlier in zip(rows, group["earlier_verdicts"], strict=True):
            known_at = cells.get_first_verdict_time(earlier, row["verdict_at"])
            row.update(queued=True, known_at=known_at or (row["verdict"] and row["decided_at"]))
            current = [cells.to_history_entry(row)] if row["verdict"] else []
            history_rows += [
                {"case": row["case"]} | {name: entry[key] for key, name in HISTORY_COLUMNS.items()}
                for entry in cells.parse_earlier_verdicts(earlier) + current
            ]
        decision_rows += rows
    target.create_tables()
    with target.transaction(write=True) as connection:
        for metadata, alarm_reset in gate_rows:
            save_gate(connection, metadata, **alarm_reset)
        _execute_batch(connection, _INSERT_DECISION, decision_rows)
        _execute_batch(connection, verdicts.insert(), history_rows)


def _derive_gate_id(metadata: GateMetadata) -> str:
    """The id of a gate whose cases have no `gate_id`. Ids are stored, so `text` must not change."""
    limits = tuple((kind.value, limit) for kind, limit in metadata.limits.items())
    text = (
        f"Terms(gate_id='', choices={metadata.choices!r}, tolerance={metadata.tolerance!r}, "
        f"relative={metadata.relative!r}, limits={limits!r}, positive={metadata.positive!r}, "
        f"audit_share={metadata.audit_share!r})"
    )
    return f"unnamed-{compute_digest(text)[:6]}"


def _can_change_alarm(row: sa.RowMapping, verdict: str) -> bool:
    """A first verdict that confirms an automatic decision cannot change the alarm."""
    if not row["sampled"] or not (metadata := GateMetadata.from_cells(row["terms"])).limits:
        return False
    if row["known_at"] or row["reason"] not in AUTOMATIC_CODES:
        return True
    if metadata.choices:
        return verdict != row["prediction"]
    _, losses = metadata.constraints[0].compute_losses([float(row["prediction"])], [float(verdict)])
    return bool(losses.any())


def _is_fail_safe(reason: str) -> bool:
    return Reason.PROMISE_BROKEN in Reason.from_text(reason)


def _execute_batch(connection: sa.Connection, statement: sa.Executable, rows: list[Row]) -> None:
    if rows:
        connection.execute(statement, rows)


def _build_row_conditions(rows: pd.DataFrame) -> list[Condition]:
    return list(map(decisions.c.number.in_, batched(rows["number"], BATCH_SIZE, strict=False)))


def _is_period_covered(connections: Connections, in_period: Condition, outcome_count: int) -> bool:
    query = sa.select(sa.func.count()).where(in_period, decisions.c.reason == "")
    return outcome_count >= max(_MIN_OUTCOMES, _MIN_COVERAGE * connections.fetch_values(query)[0])
