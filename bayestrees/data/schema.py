"""The schema of a training table, and the encoding of any table by it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypedDict

import numpy as np
import pandas as pd
from annotated_types import Len

from bayestrees.data.cells import ColumnKind, ColumnParser, InvalidCellError, reject_infinite
from bayestrees.data.checks import FiniteFloat, declare_keys, deserialize_value, to_json_value
from bayestrees.data.frames import extract_records, to_frame, to_table
from bayestrees.data.labels import (
    MISSING_TOKENS,
    LabelIndex,
    locate_columns,
    normalize_label,
    quote_value,
    quote_values,
    to_label,
)
from bayestrees.data.limits import MAX_COLUMNS, MAX_LEVELS, validate_table_size
from bayestrees.errors import InputError

UNSEEN = -1.0  # the code of a label that is not in `Column.levels`
_MAX_ONE_HOT_LEVELS = 64
_MAX_SCALAR_ROWS = 64  # up to this count, a Python loop costs less than pandas' per-column overhead
_MIN_FREE_TEXT_COUNT = 5  # occurrences that make a label of a free-text column a level
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@declare_keys("name kind levels low high has_gaps free_text")
@dataclass(frozen=True)
class Column:
    """One training column. `low` and `high` are NaN if it is categorical or entirely missing.

    With `is_free_text` (names, identifiers, comments), new labels are expected, so a label outside
    `levels` is encoded as missing, never as UNSEEN. A categorical column may have no levels.
    """

    name: str
    kind: ColumnKind
    levels: tuple[str, ...] = ()
    low: float = math.nan
    high: float = math.nan
    has_missing: bool = False
    is_free_text: bool = False

    @classmethod
    def from_series(cls, name: str, values: pd.Series) -> Self:
        parser = ColumnParser(values.rename(name))
        if parser.kind == "category":
            return cls._from_labels(name, parser)
        try:
            numbers = parser.parse_floats(parser.kind, "point" if parser.kind == "number" else None)
        except InvalidCellError as error:
            raise InputError(f"{error} If it is categorical, use the category dtype.") from None
        reject_infinite(numbers, name, values.index)
        low, high = float(np.fmin.reduce(numbers)), float(np.fmax.reduce(numbers))
        return cls(name, parser.kind, (), low, high, bool(np.isnan(numbers).any()))

    @classmethod
    def _from_labels(cls, name: str, parser: ColumnParser) -> Self:
        _, counts = count_labels(parser, MISSING_TOKENS if parser.is_text else {""})
        levels, is_free_text = list(counts), has_many_singletons(counts, min_fraction=0.25)
        if has_many_singletons(counts) or (is_free_text and len(levels) > MAX_LEVELS):
            levels = [label for label in levels if counts[label] >= _MIN_FREE_TEXT_COUNT]
        if len(levels) > MAX_LEVELS:
            raise InputError(
                f"Column {quote_value(name)} has {len(levels):,} levels; the limit is "
                f"{MAX_LEVELS:,}. Group them, or pass `drop=[{quote_value(name)}]`."
            )
        levels.sort(key=lambda label: (normalize_label(label), label))
        has_missing = is_free_text or counts.total() < len(parser.values)
        return cls(name, "category", tuple(levels), math.nan, math.nan, has_missing, is_free_text)

    @cached_property
    def _level_index(self) -> LabelIndex:
        return LabelIndex(self.levels)

    def encode_label(self, value: object) -> float:
        """Return the index of `value` in `levels`, NaN for a missing-value token, or UNSEEN."""
        if (index := self._level_index.find_index(value)) is not None:
            return index
        is_missing = self.is_free_text or normalize_label(to_label(value)) in MISSING_TOKENS
        return math.nan if is_missing else UNSEEN

    def validate_time_range(self, parser: ColumnParser) -> None:
        """Reject times of day, which are parsed as hours, if the training range exceeds [0, 24]."""
        if self.kind == "number" and (self.low < 0 or self.high > 24) and parser.is_time_of_day:
            raise InputError(
                f"Expected numbers from {self.low:g} to {self.high:g} in column "
                f"{quote_value(self.name)}; got times of day. Write them in the training units."
            )

    def encode_series(self, values: pd.Series) -> np.ndarray:
        if self.is_free_text and not self.levels:
            return np.full(len(values), np.nan)
        self.validate_time_range(parser := ColumnParser(values))
        if self.kind != "category":
            return parser.parse_floats(self.kind, "point" if self.kind == "number" else None)
        codes, uniques = parser.factorized if values.dtype == object else values.factorize()
        # A missing value has the code -1, which selects the appended NaN.
        return np.array([*map(self.encode_label, uniques.tolist()), np.nan])[codes]

    def encode_scalar(self, value: Any) -> float:
        """The fast path of `encode_series`. It raises ValueError for an uncommon type or format."""
        is_text, is_number = isinstance(value, str), isinstance(value, int | float | np.integer)
        if value is None or (is_number and math.isnan(value)):
            return math.nan
        if self.kind == "category" and (is_number or (is_text and value.isprintable())):
            return self.encode_label(value)
        if self.kind == "number" and (is_number or (is_text and _DECIMAL.fullmatch(value))):
            return float(value)
        if self.kind == "date" and is_text and _ISO_DATE.fullmatch(value):
            value = datetime.fromisoformat(value)
        if self.kind == "date" and isinstance(value, datetime) and value is not pd.NaT:
            return (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) / timedelta(days=1)
        raise ValueError

    def encode_one_hot(self, values: np.ndarray) -> np.ndarray:
        """Expand encoded `values` (row, 1) to indicators: NaN if missing, and zeros if UNSEEN.

        Above _MAX_ONE_HOT_LEVELS, a level is two-hot: its row and its column in a square grid.
        """
        if (n_levels := len(self.levels)) == 0:
            return values if self.kind != "category" else np.zeros_like(values)
        if n_levels <= _MAX_ONE_HOT_LEVELS:
            indicators = values == np.arange(n_levels)
        else:
            axis = np.arange(math.isqrt(n_levels - 1) + 1)
            indicators = np.hstack([digit == axis for digit in np.divmod(values, len(axis))])
            indicators &= values != UNSEEN
        return np.where(np.isnan(values), np.nan, indicators)


@dataclass(frozen=True, eq=False)
class Schema:
    """The training `columns`, in order. `named` is False if the table had no column names."""

    columns: tuple[Column, ...]
    named: bool = True

    @classmethod
    def learn(cls, X: Any) -> Self:
        """Infer the schema of a training table.

        Parameters
        ----------
        X : an array, a nested list, or a pandas, polars or Arrow table.
        """
        frame = to_frame(X)
        validate_table_size(*frame.shape)
        named = _has_column_names(frame)
        names = _get_column_names(frame) if named else [f"x{j}" for j in range(frame.shape[1])]
        _reject_duplicates(names, names)
        series = (values for _, values in frame.items())
        return cls(tuple(map(Column.from_series, names, series, strict=True)), named)

    @cached_property
    def names(self) -> list[str]:
        """The column names."""
        return [column.name for column in self.columns]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.to_dict() == other.to_dict()

    def select(self, X: Any, owner: str = "the model") -> pd.DataFrame:
        """Return the training columns of `X`, unencoded, with their training names and order.

        Parameters
        ----------
        X, owner : as in `encode`.
        """
        frame = to_frame(X)
        if (records := extract_records(X)) is not None:
            return pd.DataFrame(self._select_values(records), frame.index, self.names, object)
        if (actual_names := _get_column_names(frame)) == self.names:
            return frame
        if _has_column_names(frame) and (self.named or set(self.names) <= set(actual_names)):
            indices = locate_columns(self.names, actual_names, "The table")
            _reject_duplicates([actual_names[index] for index in indices], actual_names)
            frame = frame.iloc[:, indices]
        elif frame.shape[1] != len(self.columns):
            raise InputError(
                f"X has {frame.shape[1]} features, but {owner} is expecting "
                f"{len(self.columns)} features as input."
            )
        return frame.set_axis(self.names, axis=1)

    def encode(self, X: Any, owner: str = "the model") -> np.ndarray:
        """Encode `X` as a new float64 array (row, training column), each row independently.

        Dates become days since 1970, labels their index in `levels` (UNSEEN if new), and missing
        values NaN.

        Parameters
        ----------
        X : a frame or records, matched by column name, or an array, matched by position.
        owner : the name of the estimator in the error for a wrong column count.
        """
        if (records := extract_records(X)) is not None:
            rows: Any = range(len(records))
            values = list(zip(*self._select_values(records), strict=True))
            encoded = self._encode_scalars(
                values, lambda j: pd.Series(values[j], rows, object, self.names[j])
            )
        else:
            table = to_table(X)
            rows = table.index if isinstance(table, pd.DataFrame) else range(len(table))
            if isinstance(table, np.ndarray) and self._is_numeric(table.shape[1], {table.dtype}):
                encoded = np.array(table, np.float64, order="C")
            else:
                encoded = self._encode_frame(self.select(table, owner))
        if np.isinf(encoded).any():
            for name, values in zip(self.names, encoded.T, strict=True):
                reject_infinite(values, name, rows)
        return encoded

    def _select_values(self, records: list[Mapping[Any, Any]]) -> list[list[Any]]:
        """Order each record's values as in training. An absent key may be a typo, so it raises."""
        rows = []
        for index, record in enumerate(records):
            try:
                rows.append([record[name] for name in self.names])
            except KeyError:
                location = f"Row {index}" if len(records) > 1 else "The row"
                keys, values = list(map(str, record)), list(record.values())
                rows.append([values[j] for j in locate_columns(self.names, keys, location)])
        return rows

    def _is_numeric(self, n_columns: int, dtypes: set[Any]) -> bool:
        return (
            n_columns == len(self.columns)
            and all(isinstance(dtype, np.dtype) and dtype.kind in "iufb" for dtype in dtypes)
            and all(column.kind == "number" for column in self.columns)
        )

    def _encode_scalars(self, values: Any, get_series: Callable[[int], pd.Series]) -> np.ndarray:
        """Encode `values[j]` in Python, falling back on `get_series(j)` for uncommon values."""
        encoded = np.empty((len(values[0]), len(values)))
        for j, column in enumerate(self.columns):
            with suppress(ValueError, OverflowError):
                encoded[:, j] = list(map(column.encode_scalar, values[j]))
                continue
            encoded[:, j] = column.encode_series(get_series(j))
        return encoded

    def _encode_frame(self, frame: pd.DataFrame) -> np.ndarray:
        if self._is_numeric(frame.shape[1], set(frame.dtypes)):
            return np.array(frame.to_numpy(np.float64), order="C")
        if len(frame) <= _MAX_SCALAR_ROWS:
            values = frame.to_numpy(object).T.tolist()
            return self._encode_scalars(values, lambda j: frame.iloc[:, j])
        encoded = np.empty(frame.shape)
        for j, (_, series) in enumerate(frame.items()):
            encoded[:, j] = self.columns[j].encode_series(series)
        return encoded

    def encode_one_hot(self, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a matrix for scikit-learn, and the index of each feature's source column."""
        blocks = list(map(Column.encode_one_hot, self.columns, encoded.T[:, :, None], strict=True))
        source_columns = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        return np.hstack(blocks), source_columns

    def to_dict(self) -> dict[str, Any]:
        """Serialize the schema as strict JSON values."""
        return {"named": self.named, "columns": list(map(_serialize_column, self.columns))}

    @classmethod
    def from_dict(cls, saved: Any) -> Self:
        """Deserialize a schema, and raise `InputError` if it is invalid.

        Parameters
        ----------
        saved : the result of `to_dict`.
        """
        state = deserialize_value(_SerializedSchema, saved, "schema")
        schema = cls(tuple(map(_deserialize_column, state["columns"])), state["named"])
        if len(set(schema.names)) < len(schema.names):
            raise InputError("The saved schema is damaged (duplicate column names).")
        return schema


class _SerializedColumn(TypedDict):  # these keys and values are part of the model file format
    name: str
    kind: Literal["number", "date", "category"]
    levels: Annotated[tuple[str, ...], Len(0, MAX_LEVELS)]
    low: FiniteFloat | None
    high: FiniteFloat | None
    has_gaps: bool
    free_text: bool


class _SerializedSchema(TypedDict):
    named: bool
    columns: Annotated[list[_SerializedColumn], Len(1, MAX_COLUMNS)]


def _serialize_column(column: Column) -> dict[str, Any]:
    return to_json_value(column) | ({"low": None, "high": None} if math.isnan(column.low) else {})


def _deserialize_column(state: _SerializedColumn) -> Column:
    name, kind, levels = state["name"], state["kind"], state["levels"]
    low, high = (math.nan if bound is None else bound for bound in (state["low"], state["high"]))
    is_unbounded = math.isnan(low) and math.isnan(high)
    if kind == "category":
        is_valid = is_unbounded and len(set(levels)) == len(levels)
    else:
        is_valid = not levels and (is_unbounded or low <= high)
    if not is_valid:
        raise InputError(f"The saved schema is damaged (levels or range of {quote_value(name)}).")
    return Column(name, kind, levels, low, high, state["has_gaps"], state["free_text"])


def count_labels(parser: ColumnParser, tokens: Collection[str]) -> tuple[list[str], Counter[str]]:
    """Return each unique value's label, and the row count of each label outside `tokens`."""
    labels, counts = list(map(to_label, parser.factorized[1].tolist())), Counter[str]()
    for label, count in zip(labels, parser.unique_counts.tolist(), strict=True):
        if label.casefold() not in tokens:
            counts[label] = counts.get(label, 0) + count
    return labels, counts


def has_many_singletons(counts: Counter[str], min_fraction: float = 0.5) -> bool:
    """The fraction of singletons is the Good-Turing estimate of the rate of new labels."""
    n_singletons = list(counts.values()).count(1)
    return n_singletons >= 30 and n_singletons > min_fraction * counts.total()


def _get_column_names(frame: pd.DataFrame) -> list[str]:
    return list(map(str, frame.columns.tolist()))


def _has_column_names(frame: pd.DataFrame) -> bool:
    return any(isinstance(name, str) for name in frame.columns)


def _reject_duplicates(used_names: list[str], all_names: list[str]) -> None:
    counts = Counter(all_names)
    if names := dict.fromkeys(name for name in used_names if counts[name] > 1):
        raise InputError(f"Duplicate column names: {quote_values(names)}. Rename or drop them.")
