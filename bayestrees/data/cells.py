"""Type inference and parsing for one column of a file or a frame.

Text is parsed in both notations: each decimal separator, or each order of day and month. A cell
that is invalid in a notation gives NaN, so comparing the two results shows which cells determine
the notation and which are ambiguous. Messages identify a row by its label in the series' index.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayestrees.data.frames import normalize_dtype
from bayestrees.data.labels import FLOAT_SENTINEL, NUMERIC_MISSING_TOKENS, quote_value
from bayestrees.errors import InputError

ColumnKind = Literal["number", "date", "category"]
ValuesByNotation = dict[str, np.ndarray]

AMBIGUOUS = "ambiguous"
DIGIT_CODE = r"0\d+|\d{16,}"  # a float would lose the leading zero or the last digits
NUMBER_WITH_UNIT = r"[<>~+-]? ?[\d.,]*\d ?[^\d\s]{0,8}"
_ALPHANUMERIC_CODE = r"[A-Z].*\d.*"
_RANGE_LABEL = r"[<>≤≥]=? ?\d+|\d+ ?(?:\+|or more|or less|[-\x{2013}] ?\d+)"
_UNAMBIGUOUS_DECIMAL = re.compile(r"-?(?:\d+[.,](?:\d\d?|\d{4,})|0[.,]\d+)")
_COMMON_NULLS = [None, "", "NA", "N/A", "n/a", "NaN", "NULL", "null", "None", "#N/A", "\\N", "?"]
_KIND_BY_DTYPE: dict[str, ColumnKind] = {**dict.fromkeys("iufm", "number"), "M": "date"}

_GROUPING = " '\u2019\u00a0\u202f\u2009"
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_TIME = r"(?:[T ,]+\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AaPp][Mm])? ?(?:Z|UTC|[+-]\d\d:?\d*)?)?"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_TEXTUAL = rf"(?:[A-Za-z]+,? )?(?:{_DAY}[- /]{_MONTH}|{_MONTH}[- /]{_DAY}),?[- /](?:\d{{4}}|\d\d)"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"
# With dots and a two-digit year, only dd.mm.yy is a date: 1.2.10 is a version number.
_YEAR_LAST = r"(?:\d{1,2}[-/.]\d{1,2}[-/.]\d{4}|\d{1,2}[-/]\d{1,2}[-/]\d\d|\d\d\.\d\d\.\d\d)"
_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_TEXTUAL}){_TIME}|(?:19|20)\d\d-(?:0[1-9]|1[0-2])"
_DOTTED_TIME = r"[0-2]\d\.[0-5]\d\.[0-5]\d"
_TIME_OF_DAY = r"(\d{1,2}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(?:([AaPp])\.?[Mm]\.?)?"


class InvalidCellError(InputError):
    """A `cell` of a number or date column cannot be parsed."""

    cell = ""


class ColumnParser:
    """Parses one column. `missing_tokens` adds lower-case tokens for a missing number or date."""

    def __init__(self, values: pd.Series, missing_tokens: Collection[str] = ()) -> None:
        self.values, self.name = normalize_dtype(values), values.name
        self.is_text = isinstance(self.values.dtype, pd.StringDtype)
        self.missing_tokens = missing_tokens
        self._cache: dict[ColumnKind, ValuesByNotation] = {}

    @cached_property
    def kind(self) -> ColumnKind:
        """From the dtype, or else from the text. A few invalid cells do not make a category."""
        if not self.is_text:
            return _KIND_BY_DTYPE.get(self.values.dtype.kind, "category")
        if self._fast_parse is None:
            return self._infer_text_kind()
        values, notation = self._fast_parse
        if notation == "iso":
            return "date"
        return "category" if np.isnan(values).all() or _has_codes(self.values, values) else "number"

    def parse_floats(self, kind: ColumnKind, notation: str | None = None) -> np.ndarray:
        """Return numbers or days. `notation` is the decimal separator or date order, if known."""
        dtype_kind = self.values.dtype.kind
        if kind == "date" and dtype_kind == "M":
            return _datetimes_to_days(pd.to_datetime(self.values, utc=True))
        if kind == "number" and dtype_kind in "iufbm":
            numbers = self.values.dt.total_seconds() if dtype_kind == "m" else self.values
            return numbers.to_numpy(float, na_value=np.nan)
        compatible_notations = ["iso"] if kind == "date" else ["integer", notation]
        if self._fast_parse and self._fast_parse[1] in compatible_notations:
            return self._fast_parse[0]
        parsed = self._parse_unique(kind)
        is_ambiguous, either = _is_ambiguous(*parsed.values()), np.fmax(*parsed.values())
        values = np.where(is_ambiguous, np.nan, either) if notation is None else parsed[notation]
        if notation is not None and kind == "number":  # fall back on the other notation
            values = np.where(np.isnan(values), either, values)
        if (is_invalid := np.isnan(values) & (self._unique_text != "").to_numpy()).any():
            index = int(is_invalid.argmax())
            raise self._build_error(index, kind, notation, is_ambiguous[index])
        return np.append(values, np.nan)[self.factorized[0]]

    def find_notation_evidence(self, kind: ColumnKind) -> dict[str, str]:
        """Describe the first cell that only each notation parses, and the first AMBIGUOUS one."""
        if not self.is_text or (self._fast_parse and self._fast_parse[1] in ("integer", "iso")):
            return {}
        if self._fast_parse and kind == "number":
            for i, cell in enumerate(pa.array(self.values.array)[:20].to_pylist()):
                if _UNAMBIGUOUS_DECIMAL.fullmatch(cell or ""):
                    return {self._fast_parse[1]: _describe_cell(cell, self.values.index[i])}
        parsed = self._parse_unique(kind)
        is_invalid_in_one = np.not_equal(*map(np.isnan, parsed.values()))
        masks = {key: is_invalid_in_one & ~np.isnan(values) for key, values in parsed.items()}
        masks[AMBIGUOUS] = _is_ambiguous(*parsed.values())
        indices = {key: int(mask.argmax()) for key, mask in masks.items() if mask.any()}
        return {key: _describe_cell(*self._get_cell(index)) for key, index in indices.items()}

    @cached_property
    def is_time_of_day(self) -> bool:
        """Whether at least half of the unique values are times. Among numbers, one is invalid."""
        if self.values.dtype.kind != "O" or self._fast_parse:
            return False
        is_time = _match_cells(self._unique_text, f"{_TIME_OF_DAY}|{_DOTTED_TIME}")
        return bool(is_time.any() and 2 * is_time.sum() >= (self._unique_text != "").sum())

    def has_comma(self) -> bool:
        return bool(self._unique_text.str.contains(",", regex=False).any())

    @cached_property
    def factorized(self) -> tuple[np.ndarray, pd.Index]:
        """Each row's index among the unique values (-1 if missing), and those values."""
        return self.values.factorize()

    @cached_property
    def unique_counts(self) -> np.ndarray:
        return np.bincount(self.factorized[0] + 1, minlength=1)[1:]

    @cached_property
    def _unique_text(self) -> pd.Series:
        """The unique values as stripped strings, with "" for a missing-value token."""
        tokens = NUMERIC_MISSING_TOKENS.union(self.missing_tokens)
        raw_cells = self.factorized[1].astype("str").tolist()
        cells = (cell.strip().replace(FLOAT_SENTINEL, "0") for cell in raw_cells)
        return pd.Series(["" if cell.lower() in tokens else cell for cell in cells], dtype="str")

    @cached_property
    def _fast_parse(self) -> tuple[np.ndarray, str] | None:
        """The floats and their notation, if an Arrow cast accepts every cell."""
        text = pa.array((self.values if self.is_text else self.values.astype("str")).array)
        for dtype in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid):
                if not 0 < len(text) < 2000 or str(text[0])[:1].isalpha():  # a cast is slow to fail
                    _cast_text(text[:50], dtype, self.missing_tokens)
                return _cast_text(text, dtype, self.missing_tokens)
        return None

    def _parse_unique(self, kind: ColumnKind) -> ValuesByNotation:
        if kind == "number" and self.is_time_of_day:
            return dict.fromkeys(["point", "comma"], _parse_times(self._unique_text))
        if kind not in self._cache:
            parse_text = _parse_dates if kind == "date" else _parse_numbers
            self._cache[kind] = parse_text(self._unique_text)
        return self._cache[kind]

    def _infer_text_kind(self) -> ColumnKind:
        is_present = (self._unique_text != "").to_numpy()
        text, counts = self._unique_text[is_present], self.unique_counts[is_present]

        def is_dominant(mask: np.ndarray) -> bool:
            is_unique_majority = mask.sum() >= 10 and mask.mean() > 0.5
            return bool(is_unique_majority or counts[mask].sum() >= 0.75 * counts.sum())

        if text.empty or not is_dominant(_match_cells(text, r"(?s).*\d.*")):
            return "category"
        if _match_cells(text, _DOTTED_TIME).all() and not np.isnan(_parse_times(text)).any():
            is_invalid_date = np.isnan(np.fmax(*_parse_dates(text).values()))  # such as 13.00.00
            return "number" if is_invalid_date.any() else "date"
        if is_dominant(_match_cells(text, _DATE)):
            return "date"
        if is_dominant(is_time := _match_cells(text, _TIME_OF_DAY)):  # 45:10 is a duration
            return "category" if np.isnan(_parse_times(text[is_time])).any() else "number"
        point, comma = (values[is_present] for values in self._parse_unique("number").values())
        numbers = np.where(np.isnan(point), comma, point)
        is_invalid = np.isnan(numbers)
        if _has_codes(text, numbers):
            return "category"
        if not is_dominant(~is_invalid):
            has_units = len(text) >= 30 and _match_cells(text, NUMBER_WITH_UNIT).all()
            is_measured = has_units and text.str.replace(r"^.*\d", "", regex=True).nunique() <= 2
            return "number" if is_measured else "category"
        if has_fraction(numbers):
            return "number"
        # Typos are rare and irregular, whereas ticket codes and ranges such as 3+ are systematic.
        is_code = _match_cells(text, _ALPHANUMERIC_CODE)
        if is_code.sum() >= (3 if counts[is_code].sum() >= 0.05 * counts.sum() else 20):
            return "category"
        has_ranges = len(text) <= 30 and _match_cells(text[is_invalid], _RANGE_LABEL).all()
        return "category" if has_ranges and counts[is_invalid].sum() > 1 else "number"

    def _get_cell(self, index: int) -> tuple[str, Any]:
        """Return the unique value at `index`, and the label of its first row."""
        return self._unique_text[index], self.values.index[(self.factorized[0] == index).argmax()]

    def _build_error(
        self, index: int, kind: ColumnKind, notation: str | None, is_ambiguous: bool
    ) -> InputError:
        cell, row = self._get_cell(index)
        prefix = f"Column {quote_value(self.name)}, row {row}: {quote_value(cell)}"
        if is_ambiguous and kind == "number":
            return InputError(
                f"{prefix} could have a decimal separator or a thousands separator. "
                "Pass `decimal='point'` or `decimal='comma'`."
            )
        if is_ambiguous:
            return InputError(
                f"{prefix} could be day first or month first. Write the year first, or read the "
                "file with `date_order='dmy'` or `date_order='mdy'`."
            )
        order = f" in {notation} order" if kind == "date" and notation else ""
        error = InvalidCellError(f"{prefix} is not a {kind}{order}, in a column of {kind}s.")
        error.cell = cell
        return error


def parse_floats(values: pd.Series, kind: ColumnKind, date_order: str | None = None) -> np.ndarray:
    """Convert a frame's column of any dtype to numbers, or to days since 1970."""
    return ColumnParser(values).parse_floats(kind, "point" if kind == "number" else date_order)


def reject_infinite(values: np.ndarray, name: object, rows: Sequence[Any]) -> None:
    if (is_infinite := np.isinf(values)).any():
        raise InputError(
            f"Column {quote_value(name)}, row {rows[int(is_infinite.argmax())]} is infinite (inf). "
            "Replace it with a finite number, or leave it empty."
        )


def days_to_datetimes(days: np.ndarray) -> np.ndarray:
    """Convert days since 1970 to datetimes, rounded to the millisecond."""
    return np.round(days * 86_400_000).astype("datetime64[ms]")


def has_fraction(numbers: np.ndarray) -> bool:
    """Whether any number has a fractional part. A short prefix decides most columns early."""
    return any((sample > np.floor(sample)).any() for sample in (numbers[:100], numbers))


def _datetimes_to_days(values: pd.Series | np.ndarray) -> np.ndarray:
    """Convert to fractional days since 1970 in UTC, with NaN for a missing value."""
    return (np.asarray(values, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _describe_cell(cell: str, row: object) -> str:
    return f"{quote_value(cell)} in row {row}"


def _is_ambiguous(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first < second) | (first > second)  # unlike !=, this is false for NaN


def _match_cells(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"(?:{pattern})").to_numpy(bool)


def _has_codes(text: pd.Series, numbers: np.ndarray) -> bool:
    if has_fraction(numbers):
        return False
    cells = pa.array(text.array)
    candidates = cells.filter(pc.and_(pc.or_(pc.less(cells, "1"), numbers >= 1e15), numbers >= 0))
    return any(re.fullmatch(DIGIT_CODE, cell.strip()) for cell in pc.unique(candidates).to_pylist())


def _cast_text(text: Any, dtype: pa.DataType, nulls: Collection[str]) -> tuple[np.ndarray, str]:
    # One search of the data buffer is many times faster than a search per cell. A slice's buffer
    # also contains the adjacent cells, which at worst sends the column to the slow path.
    content = b"".join(chunk.buffers()[2] or b"" for chunk in getattr(text, "chunks", [text]))
    text = pc.ascii_trim_whitespace(text) if b" " in content else text
    if nulls or any(byte in content for byte in b"Nn?"):
        text = pa.concat_arrays(getattr(text, "chunks", [text]))
        validity = pc.invert(pc.is_in(text, pa.array([*_COMMON_NULLS, *nulls], text.type)))
        buffers = [validity.buffers()[1], *text.buffers()[1:]]
        text = pa.Array.from_buffers(text.type, len(text), buffers)
    if dtype != pa.float64():
        return _datetimes_to_days(np.asarray(text.cast(dtype))), "iso"
    notation = "point" if b"." in content else "comma" if b"," in content else "integer"
    text = pc.replace_substring(text, ",", ".") if notation == "comma" else text
    return np.asarray(text.cast(dtype)), notation


def _parse_numbers(text: pd.Series) -> ValuesByNotation:
    """Parse numbers with optional thousands separators, currency symbol or percent sign."""
    parsed, divisor = {}, np.where(text.str.endswith("%"), 100, 1)
    if text.str.contains(f"{_CURRENCY}|[%(\u2212]").any():
        text = text.str.replace(f"[ \u00a0\u202f]?(?:{_CURRENCY}|%$)[ \u00a0]?", "", regex=True)
        # Accounting notation writes a negative number in parentheses.
        text = text.str.replace(r"^\((\d.*)\)$", r"-\1", regex=True).str.replace("\u2212", "-")
    for notation, decimal, group in [("point", ".", ","), ("comma", ",", ".")]:
        thousands = rf"[1-9]\d{{0,2}}(?:[{group}{_GROUPING}]\d{{3}})+"
        lakhs = rf"[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
        mantissa = rf"(?:(?:\d+|{thousands}|{lakhs})(?:[{decimal}]\d*)?|[{decimal}]\d+)"
        pattern = rf"[+-]?(?:{mantissa}(?:[eE][+-]?\d+)?|(?i:inf|infinity))"
        digits = text.where(_match_cells(text, pattern))
        digits = digits.str.replace(f"[{group}{_GROUPING}]", "", regex=True).str.replace(",", ".")
        parsed[notation] = np.asarray(pa.array(digits).cast(pa.float64())) / divisor
    return parsed


def _parse_times(text: pd.Series) -> np.ndarray:
    """Parse times of day as hours since midnight. Six decimals resolve less than a second."""
    text = text.mask(_match_cells(text, _DOTTED_TIME), text.str.replace(".", ":"))
    groups = text.str.extract(f"^{_TIME_OF_DAY}$")
    hour, meridiem = groups[0].astype(float), groups[3].str.lower()
    minute, second = groups[[1, 2]].astype(float).fillna(0).to_numpy().T
    hours = hour.mask(meridiem.notna(), hour.where(hour <= 12) % 12 + 12 * (meridiem == "p"))
    hours += minute / 60 + second / 3600
    return hours.where(hours <= 24).round(6).to_numpy()


def _parse_dates(text: pd.Series) -> ValuesByNotation:
    """Parse dates as days since 1970. The order affects only numeric dates with the year last."""
    is_year_last = _match_cells(text, _YEAR_LAST + _TIME)
    days = _parse_unambiguous_dates(text.where(_match_cells(text, _DATE) & ~is_year_last))
    parsed = {"dmy": days, "mdy": days.copy()}
    if is_year_last.any():  # two-digit years are 1969 to 2068
        text = text[is_year_last]
        text = text.str.replace(r"^(\d+\D\d+\D)((?:69|[7-9]\d)(?:\D|$))", r"\1!19\2", regex=True)
        text = text.str.replace(r"^(\d+\D\d+\D)(\d\d(?:\D|$))", r"\1!20\2", regex=True)
        for notation, template in {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2"}.items():
            iso_text = text.str.replace(r"^(\d+)\D(\d+)\D!?(\d+)", template, regex=True)
            parsed[notation][is_year_last] = _parse_unambiguous_dates(iso_text)
    return parsed


def _parse_unambiguous_dates(text: pd.Series) -> np.ndarray:
    # Mask months above 12, which format="mixed" would swap with the day.
    text = text.mask(_match_cells(text, r"\d{4}\D(?:1[3-9]|[2-9]\d)\D.*"))
    days = _datetimes_to_days(pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True))
    if (is_unparsed := np.isnan(days) & text.notna().to_numpy()).any():
        datetimes = pd.to_datetime(text[is_unparsed], format="mixed", errors="coerce", utc=True)
        days[is_unparsed] = _datetimes_to_days(datetimes)
    return days
