"""The stored format of a case: its column names, and its cells, which users may have edited.

Every cell is a string, and "" if missing.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bayestrees.data.labels import LabelIndex, normalize_label, quote_value, quote_values, to_label
from bayestrees.errors import InputError
from bayestrees.gate.risks import RiskConstraint
from bayestrees.gate.settings import RiskKind

if TYPE_CHECKING:
    from bayestrees.gate.gate import ReviewGate

type Case = Mapping[str, str]

REQUIRED_COLUMNS = ("case", "verdict", "prediction", "reason")
# The serialized `GateMetadata`, identical in all cases of one gate.
METADATA_COLUMNS = (
    *("choices", "tolerance", "certified_error"),
    *("certified_miss", "certified_false_alarm", "positive_class", "audit_share"),
)
_LEADING_COLUMNS = (
    *("row", "verdict", "prediction", "probability", "lower", "upper"),
    *("reason", "explanation", "drivers"),
)
_TRAILING_COLUMNS = (
    *("source", *METADATA_COLUMNS, "doubt", "gate_id", "decided_at"),
    *("verdict_by", "verdict_at", "earlier_verdicts", "cleared_by", "cleared_at"),
)
RESERVED_COLUMNS = frozenset({"case", *_LEADING_COLUMNS, *_TRAILING_COLUMNS})
_NAME_COLLISION = re.compile(f"(input_)*({'|'.join(RESERVED_COLUMNS)}|width|review)")
_WHITESPACE = re.compile(r"[\s\x00]+")
# The column that corresponds to each key of an `earlier_verdicts` entry.
HISTORY_COLUMNS = {"verdict": "verdict", "by": "verdict_by", "at": "verdict_at"}
_LIMIT_COLUMNS = {
    RiskKind.ERROR: "certified_error",
    RiskKind.MISS: "certified_miss",
    RiskKind.FALSE_ALARM: "certified_false_alarm",
}


def escape_column_name(name: object) -> str:
    """Prefix an input's name if it is reserved: `reason` becomes `input_reason`."""
    return f"input_{name}" if _NAME_COLLISION.fullmatch(normalize_label(str(name))) else str(name)


def unescape_column_name(name: str) -> str:
    return name.removeprefix("input_") if _NAME_COLLISION.fullmatch(normalize_label(name)) else name


def order_columns(names: Iterable[str], id_columns: Iterable[str | None] = ()) -> list[str]:
    """Sort into queue order: key, ids, prediction, inputs, then metadata."""
    names = dict.fromkeys(names)
    inputs = (name for name in names if name not in RESERVED_COLUMNS)
    order = ("case", *filter(None, id_columns), *_LEADING_COLUMNS, *inputs, *_TRAILING_COLUMNS)
    return [name for name in dict.fromkeys(order) if name in names]


def find_id_column(names: Iterable[str]) -> str | None:
    """The column of user-supplied ids, which directly follows `case` if there is one."""
    names = list(names)
    following = names[names.index("case") + 1 :]
    return following[0] if following and following[0] not in RESERVED_COLUMNS else None


def get_input_cells(case: Case) -> list[tuple[str, str]]:
    """The id and the inputs, under their original column names."""
    names = (name for name in case if name not in RESERVED_COLUMNS)
    return [(unescape_column_name(name), case[name]) for name in names]


def normalize_whitespace(text: str) -> str:
    return _WHITESPACE.sub(" ", text).strip()


def format_timestamp(time: datetime | None = None) -> str:
    """ISO 8601 in UTC, which sorts as text and which spreadsheets preserve. Defaults to now."""
    return (time or datetime.now(UTC)).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def format_cell(value: Any) -> str:
    """Format `value` as one line of text, independently of the other rows in its batch."""
    if isinstance(value, str):
        return normalize_whitespace(value)
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if value is None or value is pd.NaT or value is pd.NA:
        return ""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S.%f}".removesuffix(".000000").removesuffix(" 00:00:00")
    return normalize_whitespace(str(value))


def parse_number(text: str) -> float:
    """The numeric value of `text`, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


@lru_cache(maxsize=64)
def parse_choices(cell: str) -> tuple[str, ...]:
    """The class labels in a `choices` cell; empty in regression."""
    choices = _parse_json_list(cell, "choices")
    if not all(isinstance(choice, str) for choice in choices):
        raise _build_cell_error("choices", "a list of strings", cell)
    return tuple(choices)


def parse_earlier_verdicts(cell: str) -> list[dict[str, str]]:
    """The entries of an `earlier_verdicts` cell, oldest first."""
    entries = _parse_json_list(cell, "earlier_verdicts")
    for entry in entries:
        match entry:
            case {"verdict": str(), "by": str(), "at": str()}:
                continue
        raise _build_cell_error("earlier_verdicts", "strings for 'verdict', 'by' and 'at'", cell)
    return entries


def to_history_entry(case: Case) -> dict[str, str]:
    return {key: case.get(column, "") for key, column in HISTORY_COLUMNS.items()}


def get_first_verdict_time(earlier_verdicts: str, verdict_at: str) -> str:
    """A correction keeps the time of the original verdict, and so its position in the audit."""
    return next((entry["at"] for entry in parse_earlier_verdicts(earlier_verdicts)), verdict_at)


def parse_verdict(text: str, choices: tuple[str, ...]) -> str:
    """Normalize `text` to one of `choices` or, if there are none, to a finite number."""
    number = parse_number(text)
    if not choices:
        if not math.isfinite(number):
            raise InputError(f"{quote_value(text)} is not a number such as 1234.5.")
        return to_label(number)
    if text in choices:
        return text
    for value in (text, number):  # a spreadsheet converts 007 to 7
        if (index := LabelIndex(choices).find_index(value)) is not None:
            return choices[index]
    raise InputError(f"{quote_value(text)} is not one of {quote_values(choices)}.")


def parse_label_column(
    column: pd.Series, choices: tuple[str, ...], skip_unreadable: bool = False
) -> pd.Series:
    """Parse verdicts or predictions to class labels or floats. Empty cells become NaN."""
    labels = {}
    for row, text in column[column != ""].drop_duplicates().items():
        try:
            labels[text] = parse_verdict(text, choices)
        except InputError as error:
            if not skip_unreadable:
                raise InputError(f"The queue's {column.name} in row {row}: {error}") from error
    return column.map(labels).astype(object if choices else float)


@dataclass(frozen=True)
class GateMetadata:
    """What a store records about a gate, so that its cases can be audited without the model."""

    gate_id: str
    choices: tuple[str, ...]  # empty in regression
    tolerance: float | None
    relative: bool  # whether `tolerance` is a fraction of the true value
    limits: dict[RiskKind, float]
    positive: str | None  # None if it is the second of two classes and no constraint uses it
    audit_share: float  # the sampling rate of routed rows, which class-conditional risks count

    @classmethod
    def from_gate(cls, gate: ReviewGate) -> Self:
        limits = {constraint.kind: constraint.limit for constraint in gate.promises}
        is_conditional = any(kind.is_class_conditional for kind in limits)
        choices = tuple(map(to_label, getattr(gate.model, "classes_", ())))
        is_first_positive = len(choices) == 2 and to_label(gate.positive) == choices[0]
        return cls(
            gate_id=gate.fingerprint,
            choices=choices,
            tolerance=gate.settings.tolerance,
            relative=gate.relative,
            limits=limits,
            positive=to_label(gate.positive) if is_conditional or is_first_positive else None,
            audit_share=gate.settings.audit_rate if is_conditional else 0.0,
        )

    @classmethod
    def from_cells(cls, case: Case) -> Self:
        choices = parse_choices(case.get("choices", ""))
        tolerance, positive = case.get("tolerance", ""), case.get("positive_class", "")
        limits = {
            kind: _parse_setting(case, column, is_limit=True)
            for kind, column in _LIMIT_COLUMNS.items()
            if case.get(column)
        }
        is_conditional = any(kind.is_class_conditional for kind in limits)
        return cls(
            gate_id=case.get("gate_id", ""),
            choices=choices,
            tolerance=_parse_setting(case, "tolerance") if tolerance else None,
            relative=tolerance.endswith("%"),
            limits=limits,
            positive=parse_verdict(positive, choices) if is_conditional or positive else None,
            audit_share=_parse_setting(case, "audit_share") if case.get("audit_share") else 0.0,
        )

    def to_cells(self) -> dict[str, str]:
        cells = {
            "choices": format_json(self.choices) if self.choices else "",
            "tolerance": self.tolerance_text,
            "certified_error": "",
            **{_LIMIT_COLUMNS[kind]: to_label(limit) for kind, limit in self.limits.items()},
        }
        if self.positive is not None:
            cells["positive_class"] = self.positive
        if self.audit_share:
            cells["audit_share"] = to_label(self.audit_share)
        return {**cells, "gate_id": self.gate_id}

    @property
    def tolerance_text(self) -> str:
        """Such as "2.5" or "25%", or "" without a tolerance."""
        if self.tolerance is None:
            return ""
        return f"{self.tolerance * 100:.12g}%" if self.relative else to_label(self.tolerance)

    @property
    def constraints(self) -> list[RiskConstraint]:
        return [
            RiskConstraint(kind, limit, self.positive, self.tolerance, self.relative)
            for kind, limit in self.limits.items()
        ]


def group_by_gate(cases: pd.DataFrame) -> Iterator[tuple[GateMetadata, pd.DataFrame]]:
    """Group by `gate_id`, or by the metadata cells where `gate_id` is empty."""
    cells = cases.reindex(columns=["gate_id", *METADATA_COLUMNS], fill_value="")
    keys = cells.to_numpy(object, copy=True)
    keys[keys[:, 0] != "", 1:] = ""
    for _, group in cases.groupby(list(keys.T), sort=False):
        yield GateMetadata.from_cells(group.iloc[0]), group


def hash_case_keys(cases: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_array(cases["case"].to_numpy(object), categorize=False)


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parse_json_list(cell: str, column: str) -> list:
    try:
        entries = json.loads(cell or "[]")
    except ValueError, RecursionError:
        entries = None
    if not isinstance(entries, list):
        raise _build_cell_error(column, "a JSON list", cell)
    return entries


def _parse_setting(case: Case, column: str, is_limit: bool = False) -> float:
    text = case[column].replace(",", ".")
    number = parse_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not (0 < number < 1 if is_limit else 0 <= number < math.inf):
        expected = "a rate in (0, 1)" if is_limit else "a finite number >= 0"
        raise _build_cell_error(column, expected, case[column])
    return number


def _build_cell_error(column: str, expected: str, cell: str) -> InputError:
    return InputError(f"Expected {expected} in the queue's {column} cell; got {quote_value(cell)}.")
