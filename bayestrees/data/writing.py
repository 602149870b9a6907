"""Atomic file output, and CSV output that is escaped against formula injection."""

import csv
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayestrees.errors import InputError

# A leading apostrophe makes a spreadsheet treat a cell as text. A formula that already has leading
# apostrophes gains one more, so that `unescape_formulas` is an exact inverse.
_FORMULA = r"'*(?:\s*[=+\-@]|[\t\r])"
# A spreadsheet that splits at semicolons ignores quotes after a comma, so a cell can start here.
_SEPARATOR, _INNER_FORMULA = r"([;\r\n])", r"""('*[ \t"]*[=+\-@])"""
_ESCAPES = {f"^({_FORMULA})": r"'\1", _SEPARATOR + _INNER_FORMULA: r"\1'\2"}
_UNESCAPES = {f"{_SEPARATOR}'{_INNER_FORMULA}": r"\1\2", f"^'({_FORMULA})": r"\1"}
_SIGNED_NUMBER = r"[+-][\d.,]*\d(?:[eE][+-]?\d+)?"


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` on success.

    Parent directories are created, and the permissions of a replaced file are preserved.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write to {path}: it is a directory or a device, not a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.stem[:40]}.{secrets.token_hex(4)}.tmp{target.suffix}")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def open_atomic_text(path: str | os.PathLike[str]) -> Iterator[IO[str]]:
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        yield file


def write_csv(
    frame: pd.DataFrame, path_or_file: str | os.PathLike[str] | IO[str], header: bool = True
) -> None:
    """Write `frame`, without its index, atomically to a path or to a file with `newline=""`."""
    if isinstance(path_or_file, str | os.PathLike):
        with open_atomic_text(path_or_file) as file:
            return write_csv(frame, file, header)
    escaped = _replace_in_strings(frame, _ESCAPES)
    # Quote all strings if a lone carriage return or an escaped semicolon could split a cell.
    texts = [escaped.columns, *(values for _, values in escaped.items() if values.dtype == "str")]
    needs_quotes = any(text.str.contains("\r|;'").any() for text in texts)
    quoting = csv.QUOTE_NONNUMERIC if needs_quotes else csv.QUOTE_MINIMAL
    for index, (_, values) in enumerate(escaped.items()):
        if values.dtype == float:
            escaped.isetitem(index, _format_floats(values))
    escaped.to_csv(path_or_file, index=False, header=header, lineterminator="\n", quoting=quoting)


def unescape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Invert the escaping of `write_csv` in the cells and column names of `frame`."""
    return _replace_in_strings(frame, _UNESCAPES)


def _format_floats(values: pd.Series) -> pd.api.extensions.ExtensionArray:
    """Produce the same shortest round-trip digits as Python, much faster."""
    text = pd.array(pa.array(values, from_pandas=True).cast(pa.large_string()), dtype="str")
    is_integer = (values == np.floor(values)).to_numpy()  # Arrow would drop their ".0"
    text[is_integer] = values[is_integer].astype("str").array
    return text


def _replace_in_strings(frame: pd.DataFrame, replacements: dict[str, str]) -> pd.DataFrame:
    def replace_cells(values: pd.Series) -> pd.Series:
        text = values.astype("str")
        for pattern, replacement in replacements.items():
            mask = np.asarray(pc.match_substring_regex(pa.array(text), pattern).fill_null(False))
            if mask.any():  # most columns have no match
                matches = text[mask]
                replaced = matches.str.replace(pattern, replacement, regex=True)
                text[mask] = replaced.mask(matches.str.fullmatch(_SIGNED_NUMBER), matches).array
        return text

    result = frame.set_axis(replace_cells(frame.columns.to_series()).to_numpy(), axis=1)
    for index, (_, values) in enumerate(frame.items()):
        if values.dtype.kind not in "iufbmM":
            result.isetitem(index, replace_cells(values))
    return result
