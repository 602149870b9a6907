"""Conversion of a gate's decisions to cases: their keys, cells and review order."""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayestrees.data.frames import to_frame
from bayestrees.data.labels import normalize_label, to_label
from bayestrees.gate.reasons import Reason
from bayestrees.review.cells import (
    GateMetadata,
    escape_column_name,
    format_cell,
    order_columns,
    parse_number,
)

if TYPE_CHECKING:
    from bayestrees.gate.gate import ReviewGate

type Cells = dict[str, list[str]]  # by column, then by row

AUDIT_CODE, ALARM_CODE = Reason.AUDIT.to_text(), Reason.PROMISE_BROKEN.to_text()
AUTOMATIC_CODES = ("", AUDIT_CODE)  # the `reason` cells of decisions that the gate automated
_LONG_NUMBER = re.compile(r"[1-9][0-9]{2,}")
_MIN_IDENTIFYING_DIGITS = 6


def routed_cases(
    gate: ReviewGate,
    X: Any,
    decisions: pd.DataFrame,
    ids: Any = None,
    drivers: Any = None,
    source: str = "",
) -> pd.DataFrame:
    """Build a case for each row that `decisions` routes to review, in review order.

    Parameters
    ----------
    gate, X, decisions : the gate, the input rows and the result of `gate.predict(X)`.
    ids : one id per row. A case's key hashes its id and inputs or, without `ids`, all of its
        columns in `X`.
    drivers : one explanation (feature attributions) per routed row, in the order of `X`.
    source : the name of the table.
    """
    is_routed = decisions["review"].to_numpy()
    if ids is not None:
        ids = pd.Series(np.asarray(ids)[is_routed], name=getattr(ids, "name", None))
    rows = to_frame(X)[is_routed]
    return join_cases([decided_cases(gate, rows, decisions[is_routed], ids, drivers, source)])


def decided_cases(
    gate: ReviewGate,
    X: pd.DataFrame,
    decisions: pd.DataFrame,
    ids: Any = None,
    drivers: Any = None,
    source: str = "",
) -> pd.DataFrame:
    """Build a case for every row, including automatic decisions, in the order of `X`.

    Duplicate rows share a key until `join_cases` makes the keys unique.

    Parameters
    ----------
    gate, X, decisions, ids, drivers, source : as in `routed_cases`.
    """
    inputs = X  # only BART declares its input columns
    if schema := getattr(gate.model, "schema_", None):
        inputs = schema.select(X) if len(X) else pd.DataFrame(columns=schema.names)
    if "doubt" not in decisions:
        decisions = decisions.assign(doubt=gate.doubt(X) if len(X) else 0.0)
    input_cells = _format_table(inputs)
    if ids is None:
        id_cells, keys = {}, compute_case_keys(_format_table(X).items(), source)
    else:
        id_column = getattr(ids, "name", None) or "id"
        id_cells = _format_table(pd.DataFrame({id_column: np.asarray(ids)}))
        keys = compute_case_keys([*id_cells.items(), *input_cells.items()])
    metadata = GateMetadata.from_gate(gate)
    columns = {name: values.tolist() for name, values in decisions.items()}
    cells = build_case_cells(metadata, keys, id_cells, input_cells, columns)
    cells["row"] = list(map(to_label, decisions.index))
    if source:
        cells["source"] = [source] * len(keys)
    if drivers is not None:
        texts = iter(drivers)
        cells["drivers"] = [next(texts) if is_routed else "" for is_routed in decisions["review"]]
    return pd.DataFrame({name: cells[name] for name in order_columns(cells, id_cells)}, dtype="str")


def build_case_cells(
    metadata: GateMetadata, keys: list[str], ids: Cells, inputs: Cells, decisions: dict
) -> Cells:
    """The columns that all cases have. `decisions` has a list per gate column and `doubt`."""
    format_number = ("{:.4g}" if metadata.choices else "{:.12g}").format
    format_prediction = to_label if metadata.choices else format_number
    explanations = {text: Reason.from_text(text).description for text in set(decisions["reason"])}
    return {
        "case": keys,
        **ids,
        "prediction": list(map(format_prediction, decisions["prediction"])),
        **{
            name: ["" if math.isnan(value) else format_number(value) for value in decisions[name]]
            for name in ("probability", "lower", "upper")
            if name in decisions
        },
        "reason": decisions["reason"],
        "explanation": [explanations[text] for text in decisions["reason"]],
        "doubt": [f"{doubt:.6g}" for doubt in decisions["doubt"]],
        **{name: cells for name, cells in inputs.items() if name not in ids},
        "verdict": [""] * len(keys),
        **{name: [cell] * len(keys) for name, cell in metadata.to_cells().items()},
    }


def fail_safe(decisions: pd.DataFrame) -> pd.DataFrame:
    """Route every row to review with the reason `promise_broken`, as an alarm requires.

    Parameters
    ----------
    decisions : the result of `ReviewGate.predict`.
    """
    prefixes = (decisions["reason"] + ",").mask(decisions["reason"].isin(AUTOMATIC_CODES), "")
    return decisions.assign(review=True, reason=prefixes + ALARM_CODE)


def compute_case_keys(
    columns: Iterable[tuple[str, list[str]]], source: str | None = None
) -> list[str]:
    """Hash each row's cells, independently of column order.

    Rows without an id need `source`: an equal row from another source is the same case only if it
    has enough digits (in measurements, times or codes) to rule out a coincidence.
    """
    columns = list(columns)
    if source is not None:
        rows = zip(*(cells for _, cells in columns), strict=True)
        columns.append(("source", [source if _is_low_entropy(row) else "" for row in rows]))
    columns.sort(key=lambda column: normalize_label(column[0]))
    rows = zip(*(cells for _, cells in columns), strict=True)
    # The leading letter prevents a spreadsheet from parsing the key as a number.
    return ["c" + compute_digest("\n".join(row)) for row in rows]


def compute_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def hash_to_unit_interval(text: str) -> float:
    return int(compute_digest(text), 16) / 2**64


def append_repeat_suffix(key: str, repeat_count: int) -> str:
    """The key of a row with `repeat_count` earlier duplicates in its table: -2, -3 and so on."""
    return f"{key}-{repeat_count + 1}" if repeat_count else key


def make_keys_unique(keys: Iterable[str]) -> list[str]:
    counters: dict[str, Iterator[int]] = defaultdict(count)
    return [append_repeat_suffix(key, next(counters[key])) for key in keys]


def join_cases(blocks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate consecutive blocks of one table, with unique keys and in review order."""
    cases = pd.concat(blocks, ignore_index=True)
    keys = make_keys_unique(cases["case"].str.replace(r"-\d+$", "", regex=True).tolist())
    return sort_by_priority(cases.assign(case=pd.array(keys, dtype="str")))


def compute_priority(key: str, reason: str, doubt: str) -> tuple[int, float]:
    """A sort key: novel rows, then other routed rows, both by descending `doubt`, then audits."""
    flags = Reason.from_text(reason)
    if flags == Reason.AUDIT:  # in pseudorandom order, so that any prefix is an unbiased sample
        return 2, hash_to_unit_interval(key)
    certainty = -parse_number(doubt)
    return 0 if flags & Reason.NOVELTY else 1, math.inf if math.isnan(certainty) else certainty


def sort_by_priority(cases: pd.DataFrame) -> pd.DataFrame:
    rows = cases[["case", "reason", "doubt"]].to_numpy(object).tolist()
    order = sorted(range(len(rows)), key=lambda index: compute_priority(*rows[index]))
    return cases.iloc[order].reset_index(drop=True)


def drop_duplicate_cases(cases: pd.DataFrame) -> pd.DataFrame:
    """Keep one row per non-empty key, preferring one with a verdict. Answered rows come first."""
    cases = cases.sort_values("verdict", key=lambda verdicts: verdicts == "", kind="stable")
    return cases[~cases["case"].duplicated() | (cases["case"] == "")]


def _format_table(table: pd.DataFrame) -> Cells:
    return {
        # Converting float32 to Python's float would add spurious digits.
        escape_column_name(name): list(
            map(format_cell, values.array if values.dtype == np.float32 else values.tolist())
        )
        for name, values in table.items()
    }


def _is_low_entropy(row: Iterable[str]) -> bool:
    numbers = _LONG_NUMBER.findall(" ".join(row).replace(".", ""))
    return sum(map(len, numbers)) < _MIN_IDENTIFYING_DIGITS
