"""Validates, predicts and stores posted rows, in batches of concurrent requests."""

import json
import queue
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, Self

import numpy as np

from bayestrees.data.cells import days_to_datetimes
from bayestrees.data.labels import MISSING_TOKENS, locate_columns, quote_value, to_label
from bayestrees.data.schema import Column, Schema
from bayestrees.errors import InputError
from bayestrees.gate.gate import ReviewGate
from bayestrees.review import cases
from bayestrees.review.cases import Cells, compute_case_keys
from bayestrees.review.cells import GateMetadata, escape_column_name, format_cell, format_timestamp
from bayestrees.review.database import CaseDatabase

MAX_ROWS = 5000  # per request; a batch also closes at this size
MAX_PENDING_REQUESTS = 1000

type Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class PostedRows:
    """The rows of one request, validated and formatted like the rows of a file."""

    values: Rows  # the model's inputs, under their training names
    inputs: Cells
    ids: Cells  # one column, or none
    extra_fields: list[list[tuple[str, list[str]]]]  # per row, as one-cell columns

    @classmethod
    def from_json(cls, rows: Rows, schema: Schema, id_column: str | None) -> Self:
        """Raises an `InputError` that names any missing or invalid column."""
        names = schema.names
        required_names = names if id_column is None else [*names, id_column]
        indices_by_fields: dict[tuple[str, ...], list[int]] = {}
        values, ids, extra_fields = [], [], []
        for i, row in enumerate(rows):
            fields, cells = tuple(row), list(row.values())
            if fields not in indices_by_fields:
                location = f"Row {i}" if len(rows) > 1 else "The row"
                indices_by_fields[fields] = locate_columns(required_names, fields, location)
            indices = indices_by_fields[fields]
            values.append({name: cells[j] for name, j in zip(names, indices, strict=False)})
            if id_column is None:
                unused = sorted(set(range(len(fields))).difference(indices))
                extra_fields.append(
                    [(escape_column_name(fields[j]), [_format_field(cells[j])]) for j in unused]
                )
            elif row_id := _format_field(cells[indices[-1]]):
                ids.append(row_id)
            else:
                raise InputError(f"Column {quote_value(id_column)}, row {i}: the id is empty.")
        inputs = {
            escape_column_name(column.name): _format_column(column, codes, values)
            for column, codes in zip(schema.columns, schema.encode(values).T, strict=True)
        }
        id_cells = {escape_column_name(id_column): ids} if ids else {}
        return cls(values, inputs, id_cells, extra_fields)

    def compute_keys(self, source: str) -> list[str]:
        """Each row's case key. A row that repeats within the request gets a suffix."""
        if self.ids:
            keys = compute_case_keys([*self.ids.items(), *self.inputs.items()])
        else:
            keys = []
            for i, extra_columns in enumerate(self.extra_fields):
                columns = [(name, [cells[i]]) for name, cells in self.inputs.items()]
                keys += compute_case_keys(columns + extra_columns, source)
        return cases.make_keys_unique(keys)


class PredictionBatcher:
    """Runs a gate and writes its decisions to a store, on one worker thread.

    The fixed costs of a prediction call and a commit dominate, so the requests that arrive during
    one batch form the next. No request completes before its decisions are committed.
    """

    def __init__(self, gate: ReviewGate, store: CaseDatabase, id_column: str | None) -> None:
        if not hasattr(gate.model, "schema_"):
            raise InputError(
                "Expected a gate around BART, which has a schema of its columns; got one around "
                f"{type(gate.model).__name__}."
            )
        self.gate, self.store, self.id_column = gate, store, id_column
        self._metadata = GateMetadata.from_gate(gate)
        self.gate_id, self.schema = self._metadata.gate_id, gate.model.schema_
        self._pending: queue.Queue[tuple[Rows, Future[Rows]]] = queue.Queue(MAX_PENDING_REQUESTS)
        self._worker = ThreadPoolExecutor(1, "batcher")
        # A warm-up prediction loads the kernels before the first request.
        columns = self.schema.columns
        row = {column.name: column.high if column.kind == "number" else None for column in columns}
        self.output_dtypes = gate.predict([row]).dtypes
        store.connections.create_tables()
        store.has_alarm(self.gate_id)

    def submit_rows(self, rows: Rows) -> Future[Rows]:
        """Resolves to each row's gate columns and case key. Raises `queue.Full` if overloaded."""
        future: Future[Rows] = Future()
        self._pending.put_nowait((rows, future))
        self._worker.submit(self._process_batch)
        return future

    def close(self) -> None:
        """Finish the pending requests, then close the store's connections."""
        self._worker.shutdown()
        self.store.connections.close()

    def _process_batch(self) -> None:
        batch = []
        for rows, future in self._dequeue_requests():
            try:
                batch.append((PostedRows.from_json(rows, self.schema, self.id_column), future))
            except Exception as error:
                future.set_exception(error)
        if batch:
            self._resolve_futures(batch)

    def _dequeue_requests(self) -> Iterator[tuple[Rows, Future[Rows]]]:
        n_rows = 0
        while n_rows < MAX_ROWS and not self._pending.empty():
            rows, future = self._pending.get_nowait()
            if future.set_running_or_notify_cancel():
                n_rows += len(rows)
                yield rows, future

    def _resolve_futures(self, batch: list[tuple[PostedRows, Future[Rows]]]) -> None:
        try:
            decisions = iter(self._predict_and_store([rows for rows, _ in batch]))
        except Exception as error:
            for rows, future in batch:
                if isinstance(error, InputError) and len(batch) > 1:
                    self._resolve_futures([(rows, future)])  # isolate the invalid request
                else:
                    future.set_exception(error)
            return
        for rows, future in batch:
            future.set_result(list(islice(decisions, len(rows.values))))

    def _predict_and_store(self, requests: list[PostedRows]) -> Rows:
        ids = _concatenate_cells(rows.ids for rows in requests)
        inputs = _concatenate_cells(rows.inputs for rows in requests)
        values = [row for rows in requests for row in rows.values]
        row_ids = next(iter(ids.values()), None)
        frame, assessment = self.gate.predict_with_assessment(values, row_ids)
        if self.store.has_alarm(self.gate_id, reevaluate=False):
            frame = cases.fail_safe(frame)
        # Lists from here on: the overhead of a pandas call exceeds the work for one row.
        outputs = dict(zip(frame.columns, frame.to_numpy(object).T.tolist(), strict=True))
        outputs["case"] = keys = self._compute_keys(requests)
        stored_outputs = {**outputs, "doubt": assessment.doubt_bound.tolist()}
        cells = cases.build_case_cells(self._metadata, keys, ids, inputs, stored_outputs)
        cells["decided_at"] = [format_timestamp()] * len(keys)
        self.store.add_cells(self._metadata, list(cells), zip(*cells.values(), strict=True))
        return [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]

    def _compute_keys(self, requests: list[PostedRows]) -> list[str]:
        """Without an id, a low-entropy row is a retry only within this or the previous hour."""

        def compute_hourly_keys(time: datetime) -> list[str]:
            return [key for rows in requests for key in rows.compute_keys(f"{time:%Y-%m-%dT%H}")]

        now = datetime.now(UTC)
        keys = compute_hourly_keys(now)
        if self.id_column is not None:
            return keys
        pairs = list(zip(keys, compute_hourly_keys(now - timedelta(hours=1)), strict=True))
        previous_keys = [previous for key, previous in pairs if previous != key]
        stored_keys = self.store.find_stored_keys(previous_keys) if previous_keys else set()
        return [previous if previous in stored_keys else key for key, previous in pairs]


def _concatenate_cells(parts: Iterable[Cells]) -> Cells:
    columns: Cells = defaultdict(list)
    for part in parts:
        for name, cells in part.items():
            columns[name] += cells
    return columns


def _format_field(value: Any) -> str:
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, sort_keys=True) if is_nested else format_cell(value)


def _format_column(column: Column, codes: np.ndarray, rows: Rows) -> list[str]:
    if column.kind != "category":
        decoded = days_to_datetimes(codes) if column.kind == "date" else codes
        return list(map(format_cell, decoded.tolist()))
    labels = (
        column.levels[int(code)] if code >= 0 else "" if value is None else to_label(value)
        for code, value in zip(codes.tolist(), (row[column.name] for row in rows), strict=True)
    )
    return [
        "" if np.isnan(code) and label.casefold() in MISSING_TOKENS else format_cell(label)
        for code, label in zip(codes, labels, strict=True)
    ]
