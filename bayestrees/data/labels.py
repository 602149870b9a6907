"""Normalization, lookup and quoting of column names and category labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from numbers import Real

from bayestrees.errors import InputError

MISSING_TOKENS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "#n/a", "#na", "\\n", "?", "."}
)
# These can be valid labels ("garage: none"), so they are missing only among numbers and dates.
NUMERIC_MISSING_TOKENS = MISSING_TOKENS.union(
    ["none", "nil", "missing", "unknown", "-", "--", "\u2013", "\u2014"],
    ["#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"],
)

# A sentinel suffix that keeps a workbook's float 1.234 from being parsed as 1234. Labels drop it.
FLOAT_SENTINEL = "\uffff"
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\ufeff\u200b" + FLOAT_SENTINEL))
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0+")


def normalize_text(text: str) -> str:
    """Collapse whitespace, remove invisible characters and apply Unicode NFC."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTERS))
    return " ".join(text.split())


def normalize_label(text: str) -> str:
    """Return the case-folded key that all spellings of a label have in common."""
    text = unicodedata.normalize("NFKC", normalize_text(text)).casefold()
    match = _INTEGRAL_FLOAT.fullmatch(text)  # pandas writes 3 as 3.0 in a column with NaN
    return match[1] if match else text


def normalize_column_name(name: str) -> str:
    return normalize_label(name.replace("_", " "))


def to_label(value: object) -> str:
    """Convert a cell of any type to its label: 3, 3.0 and " 3" all become "3"."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return normalize_text(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def quote_value(value: object) -> str:
    """Quote `value` for a message, truncated and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def quote_values(values: Iterable[object], max_items: int = 12) -> str:
    texts = list(map(quote_value, values))
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


class LabelIndex:
    """Looks up a label by exact match first, then by its normalized `key`, then by value."""

    def __init__(self, labels: Sequence[str], key: Callable[[str], str] = normalize_label) -> None:
        self._key = key
        self._by_text = {label: index for index, label in enumerate(labels)}
        self._by_key = _index_unique_keys(list(map(key, labels)))
        self._by_value = _index_unique_keys(list(map(_parse_label_value, labels)))

    def find_index(self, value: object) -> int | None:
        """Return the index of `value`, or None if there is no unique match."""
        if isinstance(value, str) and value in self._by_text:
            return self._by_text[value]
        label = to_label(value)
        index = self._by_text.get(label, self._by_key.get(self._key(label)))
        if index is None and isinstance(value, Real):
            # Only numeric types lose leading zeros: the string "7" does not match the code "007".
            return self._by_value.get(float(value))
        if index is None and self._by_key.keys() <= {"false", "true"}:
            return self._by_value.get(_parse_label_value(label))
        return index


def locate_columns(expected: Sequence[str], actual: Sequence[str], table_name: str) -> list[int]:
    """Return the index in `actual` of each `expected` column name, or raise InputError."""
    lookup = LabelIndex(actual if expected else (), normalize_column_name)
    # A column that matches one name exactly cannot also be a normalized match of another.
    exact_matches, indices, missing = set(expected) & set(actual), [], []
    for name in expected:
        index = lookup.find_index(name)
        if index is None or (actual[index] != name and actual[index] in exact_matches):
            missing.append(name)
        else:
            indices.append(index)
    if missing:
        raise InputError(
            f"{table_name} has no {'column' if len(missing) == 1 else 'columns'} "
            f"{quote_values(missing)}. Its columns are {quote_values(actual, 30)}."
        )
    return indices


def _parse_label_value(label: str) -> float | None:
    try:
        return float({"false": "0", "true": "1"}.get(label.casefold(), label))
    except ValueError:
        return None


def _index_unique_keys(keys: list[Hashable]) -> dict[Hashable, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1 and key is not None}
