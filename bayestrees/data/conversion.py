"""Conversion of a file's raw columns to numbers, dates and categories, with notes on anomalies."""

import re
from collections.abc import Callable, Collection, Iterable

import numpy as np
import pandas as pd

from bayestrees.data import cells
from bayestrees.data.cells import ColumnKind, ColumnParser
from bayestrees.data.labels import MISSING_TOKENS, normalize_label, quote_value, to_label
from bayestrees.data.options import Notify, ReadOptions
from bayestrees.data.schema import Column, count_labels, has_many_singletons
from bayestrees.errors import InputError

FileScan = Callable[[], Iterable[tuple[ColumnParser, ColumnKind]]]

_NOTATION_OPTIONS = {"number": "decimal", "date": "date_order"}
_IDENTIFIER_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|key|index|rownames))$|[a-z]I[dD]$")


class NumericConverter:
    """Converts a file's number and date columns, with results that are independent of chunking.

    A column's notation comes from `options`, or else from its unambiguous cells, or else from the
    other columns if they all agree. `scan_file` iterates over the entire file again, and is called
    only for an ambiguous cell that the preceding rows do not resolve.
    """

    def __init__(self, options: ReadOptions, delimiter: str | None, scan_file: FileScan) -> None:
        self._options, self._delimiter, self._scan_file = options, delimiter, scan_file
        # By kind, column name and notation: the first cell that requires that notation.
        self._evidence: dict[ColumnKind, dict[str, dict[str, str]]] = {"number": {}, "date": {}}

    def convert_column(self, parser: ColumnParser, kind: ColumnKind, hint: str = "") -> np.ndarray:
        """Return floats or datetimes. `hint` is appended to the error for an invalid cell."""
        try:
            numbers = parser.parse_floats(kind, self._resolve_notation(parser, kind))
        except cells.InvalidCellError as error:
            remedy = f"pass `missing=[{quote_value(error.cell)}]` if it marks a missing value"
            raise InputError(f"{error} Correct the cell, or {remedy}.{hint}") from None
        cells.reject_infinite(numbers, parser.name, parser.values.index)
        if kind == "date":
            return cells.days_to_datetimes(numbers)
        if tokens := list(parser.missing_tokens):  # -999 also matches -999.0 and typed cells
            return np.where(np.isin(numbers, pd.to_numeric(tokens, "coerce")), np.nan, numbers)
        return numbers

    def _resolve_notation(self, parser: ColumnParser, kind: ColumnKind) -> str | None:
        """Return the notation, or None if the cells need none or nothing determines it."""
        if not parser.is_text:
            return "point" if kind == "number" else None
        if notation := getattr(self._options, _NOTATION_OPTIONS[kind]):
            return notation
        is_ambiguous = self._record_evidence(parser, kind)
        if not (evidence := self._evidence[kind][parser.name]):
            if not is_ambiguous:
                return None
            for other, other_kind in self._scan_file():
                option = _NOTATION_OPTIONS.get(other_kind)
                if option and not getattr(self._options, option):
                    self._record_evidence(other, other_kind)
            self._scan_file = list  # one scan is sufficient
        if len(notations := set(evidence) or set().union(*self._evidence[kind].values())) == 1:
            return notations.pop()
        # Programs write 1.234 as a decimal, but a semicolon delimiter suggests decimal commas.
        is_point = kind == "number" and self._delimiter != ";" and not parser.has_comma()
        return "point" if is_point else None

    def _record_evidence(self, parser: ColumnParser, kind: ColumnKind) -> bool:
        """Record the notations that the cells require, and return whether any cell is ambiguous."""
        new_evidence = parser.find_notation_evidence(kind)
        is_ambiguous = new_evidence.pop(cells.AMBIGUOUS, None) is not None
        evidence = self._evidence[kind].setdefault(parser.name, {})
        evidence |= {key: cell for key, cell in new_evidence.items() if key not in evidence}
        if len(evidence) > 1:
            raise InputError(
                f"Column {quote_value(parser.name)} mixes two {kind} formats: "
                f"{' and '.join(evidence.values())}. "
                f"Correct the cells, or pass `{_NOTATION_OPTIONS[kind]}`."
            )
        return is_ambiguous


def convert_labels(parser: ColumnParser, is_verbatim: bool, notify: Notify) -> pd.Categorical:
    """Convert a training column. Unless `is_verbatim`, a label takes its most frequent spelling."""
    name, tokens = quote_value(parser.name), {""} if is_verbatim else MISSING_TOKENS
    labels, counts = count_labels(parser, {*tokens, *parser.missing_tokens})
    canonical = {label: label for label in counts}
    if not counts:
        notify(f"Column {name} is empty.")
    elif has_many_singletons(counts):
        notify(
            f"Column {name} looks like an identifier or free text: most of its values occur "
            "once. Models use only those that recur, if any."
        )
    elif not is_verbatim:
        most_frequent: dict[str, str] = {}
        for label in sorted(counts, key=lambda label: (-counts[label], label)):
            canonical[label] = most_frequent.setdefault(normalize_label(label), label)
        if variant := next((label for label in counts if canonical[label] != label), None):
            notify(
                f"In column {name}, spellings such as {quote_value(canonical[variant])}, "
                f"{quote_value(variant)} are read as one label. "
                f"To keep them distinct, pass `categories=[{name}]`."
            )
        numeric_labels = (label for label in counts if re.fullmatch(cells.NUMBER_WITH_UNIT, label))
        if sum(counts[label] for label in numeric_labels) > counts.total() / 4:
            is_code = re.compile(cells.DIGIT_CODE).fullmatch
            example = max(counts, key=lambda label: (bool(is_code(label)), not label.isdigit()))
            notify(
                f"Column {name} is read as labels, since it has values such as "
                f"{quote_value(example)}. If it is numeric, pass `numbers=[{name}]`."
            )
    levels = {level: code for code, level in enumerate(sorted(set(canonical.values())))}
    codes = np.array([*(levels.get(canonical.get(label, ""), -1) for label in labels), -1], "int32")
    return pd.Categorical.from_codes(codes[parser.factorized[0]], pd.Index(levels, dtype="str"))


def match_labels(values: pd.Series, column: Column, missing_tokens: Collection[str]) -> pd.Series:
    """Convert `values` to strings, with the levels of `column` in their training spelling."""

    def match_label(value: object) -> str | None:
        if (code := column.encode_label(value)) >= 0:
            return column.levels[int(code)]
        key = (label := to_label(value)).casefold()
        return None if key in MISSING_TOKENS or key in missing_tokens else label

    codes, uniques = values.factorize()
    labels = pd.array([*map(match_label, uniques.tolist()), None], dtype="str")
    return pd.Series(labels[codes], values.index)


def is_integral(numbers: np.ndarray) -> bool:
    """Whether all `numbers` are integers that float64 represents exactly; false if any is NaN."""
    return bool(not cells.has_fraction(numbers) and np.abs(numbers).max() < 2**53)


def is_row_counter(name: str, numbers: np.ndarray) -> bool:
    return bool(_IDENTIFIER_NAME.search(name)) and _is_consecutive(numbers)


def _is_consecutive(numbers: np.ndarray) -> bool:
    has_matching_span = len(numbers) >= 30 and numbers[-1] - numbers[0] == len(numbers) - 1
    return has_matching_span and bool((np.diff(numbers) == 1).all())


def report_identifier(name: str, numbers: np.ndarray, notify: Notify) -> None:
    """Report an integer column that is consecutive or is named like an identifier."""
    if _is_consecutive(numbers) or _IDENTIFIER_NAME.search(name):
        name = quote_value(name)
        remedy = f"`drop=[{name}]` excludes it"
        if pd.Series(numbers[:10_000]).duplicated().any():
            remedy = f"`categories=[{name}]` makes it categorical"
        notify(f"Column {name} looks like an identifier. It is used as a number; {remedy}.")


def report_sentinels(name: str, numbers: np.ndarray, notify: Notify) -> None:
    """Report a recurring integer outlier, such as -200 or 9999, that may encode a missing value."""
    for value in (np.fmin.reduce(numbers), np.fmax.reduce(numbers)):
        if -9 < value < 99 or value % 1 or (count := np.count_nonzero(numbers == value)) < 3:
            continue
        others = numbers[(numbers != value) & ~np.isnan(numbers)]
        if len(pd.unique(others[:1000])) >= 5:
            low, high = others.min(), others.max()
            if value < 0 <= low or max(low - value, value - high) > high - low:
                notify(
                    f"Column {quote_value(name)} is {value:.0f} in {count:,} rows, and otherwise "
                    f"from {low:g} to {high:g}. If that marks a missing value, "
                    f"pass `missing=['{value:.0f}']`."
                )
