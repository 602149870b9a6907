"""The SQL case store: a SQLite file, or PostgreSQL for several servers."""

import pickle
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from bayestrees.data.labels import locate_columns, quote_value
from bayestrees.errors import InputError
from bayestrees.review import cells, leases, records, tables
from bayestrees.review.audit import SAMPLE_COLUMNS, Audit, evaluate_sample
from bayestrees.review.cases import append_repeat_suffix, compute_digest, drop_duplicate_cases
from bayestrees.review.cells import Case, GateMetadata, format_cell, format_timestamp, order_columns
from bayestrees.review.drift import Drift, compute_drift
from bayestrees.review.queue import select_case_rows
from bayestrees.review.store import CaseStore, Progress, add_decision_time, resolve_reviewer
from bayestrees.review.tables import BATCH_SIZE, Connections, decisions, gates, verdicts

_SELECT_GATE = gates.select().where(gates.c.gate_id == sa.bindparam("gate"))
_SELECT_ALARM = _SELECT_GATE.with_only_columns(gates.c.alarm, gates.c.revision, gates.c.judged)
_SELECT_CASES = sa.select(decisions, *gates.c["terms", "cleared_at", "cleared_by"]).join(
    gates, gates.c.gate_id == decisions.c.gate_id
)
# The queued decision comes first, or else the latest.
_SELECT_BY_KEY = _SELECT_CASES.where(decisions.c.case == sa.bindparam("key")).order_by(
    decisions.c.queued.desc(), decisions.c.number.desc()
)
_SELECT_HISTORY = verdicts.select().order_by(verdicts.c.number)


class UnknownCaseError(InputError):
    """No case has the requested key."""


class CaseDatabase(CaseStore):
    """Cases, verdicts and automatic decisions. A write is durable when its method returns."""

    stores_automatic_decisions = True

    def __init__(self, location: str) -> None:
        self.connections = Connections(location)
        self.name, self.path = self.connections.name, self.connections.path
        self._saved_gate_ids: set[str] = set()

    def check_writable(self) -> None:
        self.connections.has_tables()

    def is_empty(self) -> bool:
        return not (self.connections.has_tables() and self.list_gate_ids())

    def read(self) -> pd.DataFrame:
        return self._read_cases(tables.QUEUED)

    def answered(self) -> pd.DataFrame:
        return self._read_cases(tables.ANSWERED)

    def get_case(self, key: str) -> Case:
        """The routed case or automatic decision with this `key`."""
        with self.connections.transaction() as connection:
            row = _fetch_decisions(connection, key)[0]
            history = connection.execute(_SELECT_HISTORY.where(verdicts.c.case == key))
            return records.to_case(row, history.mappings().all())

    def find_stored_keys(self, keys: Sequence[str]) -> set[str]:
        query = sa.select(decisions.c.case).where(decisions.c.case.in_(keys))
        return set(self.connections.fetch_values(query))

    def add(self, cases: pd.DataFrame) -> None:
        self.connections.create_tables()
        for metadata, group in cells.group_by_gate(add_decision_time(cases)):
            for start in range(0, len(group), BATCH_SIZE):
                batch = group.iloc[start : start + BATCH_SIZE]
                self.add_cells(metadata, list(batch.columns), batch.to_numpy(object).tolist())

    def add_cells(
        self, metadata: GateMetadata, names: list[str], cases: Iterable[Sequence[str]]
    ) -> None:
        """Add one gate's `cases` in one transaction, without the overhead of pandas."""
        rows = records.to_rows(metadata, names, cases)
        with self.connections.transaction(write=True) as connection:
            if metadata.gate_id not in self._saved_gate_ids:
                records.save_gate(connection, metadata)
            records.save_decisions(connection, rows)
        self._saved_gate_ids.add(metadata.gate_id)

    def add_table(self, blocks: Iterable[pd.DataFrame]) -> None:
        # Blocks are spooled to disk, so that an error in the last leaves the store unchanged.
        with tempfile.TemporaryFile() as spool:
            block_hashes = []
            for block in blocks:
                pickle.dump(block, spool)
                block_hashes.append(cells.hash_case_keys(block))
            hashes = pd.Series(np.concatenate(block_hashes))
            repeats, now = iter(hashes.groupby(hashes).cumcount()), format_timestamp()
            spool.seek(0)
            for _ in block_hashes:
                block = pickle.load(spool)
                keys = map(append_repeat_suffix, block["case"].tolist(), repeats, strict=False)
                self.add(block.assign(case=list(keys), decided_at=now))

    def copy_from(self, source: CaseStore, id_column: str) -> None:
        if isinstance(source, CaseDatabase):
            records.copy_tables(source.connections, self.connections)
            return
        cases = select_case_rows(source.read())
        if id_column != "case":
            names = list(cases.columns)
            (index,) = locate_columns([cells.escape_column_name(id_column)], names, "The queue")
            cases = cases[order_columns(names, [names[index]])]
        fallback = "c" + compute_digest("typed in")  # for manually entered rows, which have no key
        keys = [key or append_repeat_suffix(fallback, i) for i, key in enumerate(cases["case"], 1)]
        cases = drop_duplicate_cases(cases.assign(case=keys)).sort_index()
        records.import_queue(cases, self.connections)
        self._refresh_alarms(self.list_gate_ids())

    def record(self, case: Case, verdict: Any, by: str | None = None) -> str:
        return self._set_verdict(case["case"], verdict, resolve_reviewer(by), overwrite=False)

    def correct_verdict(self, key: str, verdict: Any, by: str | None = None) -> str:
        """Overwrite a case's verdict. The previous one stays in its history."""
        return self._set_verdict(key, verdict, resolve_reviewer(by), overwrite=True)

    def withdraw_verdict(self, key: str, by: str) -> bool:
        """Return a case to the queue, if `by` recorded its verdict."""
        with self.connections.transaction(write=True) as connection:
            rows = _fetch_decisions(connection, key)
            if not rows[0]["verdict"] or rows[0]["verdict_by"] != by:
                return False
            stale_gate_ids = records.save_verdict(connection, rows, "", by)
        self._refresh_alarms(stale_gate_ids)
        return True

    def progress(self) -> Progress:
        count = sa.select(sa.func.count()).select_from(decisions)
        query = count.add_columns(sa.func.min(decisions.c.decided_at)).where(tables.WAITING)
        ((waiting_count, oldest),) = self.connections.fetch_rows(query)
        (answered_count,) = self.connections.fetch_values(count.where(tables.ANSWERED))
        return Progress(waiting_count, answered_count, oldest or "")

    def count_waiting(self, limit: int | None = None) -> int:
        """Count the waiting cases up to `limit`, which bounds the cost on a large backlog."""
        subquery = sa.select(decisions.c.number).where(tables.WAITING).limit(limit).subquery()
        return self.connections.fetch_values(sa.select(sa.func.count()).select_from(subquery))[0]

    def waiting(self) -> Generator[Case]:
        holder = secrets.token_hex(8)
        try:
            while key := leases.lease_next_case(self.connections, holder):
                yield self.get_case(key)
                leases.skip_case(self.connections, holder, key)
        finally:
            leases.release_leases(self.connections, holder)

    def list_gate_ids(self) -> list[str]:
        """The stored gates, by descending time of their latest decision."""
        latest = sa.select(sa.func.max(decisions.c.decided_at))
        latest_time = latest.where(decisions.c.gate_id == gates.c.gate_id).scalar_subquery()
        query = sa.select(gates.c.gate_id).order_by(latest_time.desc())
        return self.connections.fetch_values(query)

    def audits(self, gate_id: str | None = None) -> list[Audit]:
        if gate_id is None:
            return [audit for stored_id in self.list_gate_ids() for audit in self.audits(stored_id)]
        if (gate := self._fetch_gate(gate_id)) is None:
            return []
        query = sa.select(*decisions.c[SAMPLE_COLUMNS])
        query = query.where(tables.SAMPLED, decisions.c.gate_id == gate_id)
        if gate.cleared_at:  # `+ ""` keeps the query planner on the sample's smaller index
            query = query.where(decisions.c.decided_at + "" > gate.cleared_at)
        rows = list(map(tuple, self.connections.fetch_rows(query)))
        sample = pd.DataFrame(rows, columns=SAMPLE_COLUMNS, dtype="str")
        return evaluate_sample(GateMetadata.from_cells(gate.terms), sample)

    def drifts(self) -> dict[str, Drift]:
        return {
            gate_id: drift
            for gate_id in self.list_gate_ids()
            if (drift := compute_drift(self.connections, gate_id))
        }

    def has_classes(self) -> bool:
        return any(gate["choices"] for gate in records.fetch_gate_cells(self.connections).values())

    def has_alarm(self, gate_id: str, reevaluate: bool = True) -> bool:
        """With `reevaluate=False`, return the cached state even if newer verdicts exist."""
        gate = self._fetch_gate(gate_id, _SELECT_ALARM) if self.connections.has_tables() else None
        if gate is None or gate.judged == gate.revision or not reevaluate:
            return bool(gate and gate.alarm)
        alarm = any(audit.alarm for audit in self.audits(gate_id))
        update = gates.update().where(gates.c.gate_id == gate_id, gates.c.judged < gate.revision)
        self.connections.execute_write(update.values(alarm=alarm, judged=gate.revision))
        return alarm

    def clear_alarm(self, gate_id: str, by: str | None = None) -> None:
        revision = gates.c.revision + 1
        update = gates.update().where(gates.c.gate_id == gate_id)
        update = update.values(cleared_at=format_timestamp(), cleared_by=resolve_reviewer(by))
        update = update.values(alarm=False, revision=revision, judged=revision)
        self.connections.execute_write(update)

    def get_last_alarm_reset(self, gate_id: str) -> tuple[str, str] | None:
        """The reviewer and the timestamp of the gate's latest `clear_alarm`."""
        gate = self._fetch_gate(gate_id)
        return (gate.cleared_by, gate.cleared_at) if gate and gate.cleared_at else None

    def _refresh_alarms(self, gate_ids: list[str]) -> None:
        for gate_id in gate_ids:
            self.has_alarm(gate_id)

    def _fetch_gate(self, gate_id: str, query: sa.Executable = _SELECT_GATE) -> sa.Row | None:
        return next(iter(self.connections.fetch_rows(query, gate=gate_id)), None)

    def _set_verdict(self, key: str, verdict: Any, by: str, overwrite: bool) -> str:
        with self.connections.transaction(write=True) as connection:
            rows = _fetch_decisions(connection, key)
            current, choices = rows[0]["verdict"], cells.parse_choices(rows[0]["terms"]["choices"])
            label = cells.parse_verdict(format_cell(verdict), choices)
            if label == current or (current and not overwrite):
                return current
            stale_gate_ids = records.save_verdict(connection, rows, label, by)
        self._refresh_alarms(stale_gate_ids)
        return label

    def _read_cases(self, condition: tables.Condition) -> pd.DataFrame:
        keys = sa.select(decisions.c.case).where(condition)
        query = _SELECT_CASES.where(condition).order_by(*tables.REVIEW_ORDER)
        history = defaultdict(list)
        with self.connections.transaction() as connection:
            entries = connection.execute(_SELECT_HISTORY.where(verdicts.c.case.in_(keys)))
            for entry in entries.mappings():
                history[entry["case"]].append(entry)
            rows = connection.execute(query).mappings()
            cases = [records.to_case(row, history.get(row["case"], ())) for row in rows]
        headers = dict.fromkeys(map(tuple, cases)) or [cells.REQUIRED_COLUMNS]
        id_columns = map(cells.find_id_column, headers)
        names = order_columns((name for header in headers for name in header), id_columns)
        return pd.DataFrame(cases, columns=names, dtype="str").fillna("")

    def _find_cases(self, ids: list[str], id_column: str) -> pd.DataFrame:
        column = decisions.c.case if id_column == "case" else decisions.c.id_digest
        id_by_value = {id_ if id_column == "case" else compute_digest(id_): id_ for id_ in ids}
        query = sa.select(column, decisions.c.case, decisions.c.gate_id, decisions.c.verdict)
        query = query.where(column.in_(sa.bindparam("ids", expanding=True)))
        gate_cells = records.fetch_gate_cells(self.connections)
        matches = {
            key: (id_by_value[value], key, gate_cells[gate_id]["choices"], verdict)
            for batch in batched(id_by_value, BATCH_SIZE, strict=False)
            for value, key, gate_id, verdict in self.connections.fetch_rows(query, ids=batch)
        }
        return pd.DataFrame(matches.values(), columns=["id", "case", "choices", "verdict"])

    def _save_outcomes(
        self, changes: dict[str, str], matched_keys: list[str], by: str, random_sample: bool
    ) -> int:
        now, gate_ids = format_timestamp(), self.list_gate_ids()
        for batch in batched(changes.items(), BATCH_SIZE, strict=False):
            with self.connections.transaction(write=True) as connection:
                records.save_verdicts(connection, dict(batch), by, now)
                records.invalidate_alarms(connection, gate_ids)
        excluded_count = records.add_to_sample(self.connections, matched_keys, random_sample)
        self._refresh_alarms(gate_ids)
        return excluded_count


def _fetch_decisions(connection: sa.Connection, key: str) -> Sequence[sa.RowMapping]:
    rows = connection.execute(_SELECT_BY_KEY, {"key": format_cell(key)}).mappings().all()
    if not rows or rows[0]["case"] != key:
        raise UnknownCaseError(f"There is no case {quote_value(key)}.")
    return rows
