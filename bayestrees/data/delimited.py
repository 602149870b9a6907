"""Parsing of delimited text into blocks (see `layout`). Ragged rows are padded for Arrow."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from bayestrees.data.labels import quote_value
from bayestrees.data.layout import HEADER_SEARCH_ROWS, NUMBER, build_block, has_names
from bayestrees.data.limits import MAX_ROW_CHARACTERS, validate_table_size
from bayestrees.data.options import Notify, ReadOptions
from bayestrees.errors import InputError

N_THREADS = min(pa.cpu_count(), 8)  # Arrow releases the GIL
_DELIMITERS = "\t;,|"  # in order of priority on a tie, since commas also occur inside cells
_SAMPLE_CHARACTERS = 1 << 14  # used to infer the delimiter; raised to 20 lines if those are long
_CHUNK_CHARACTERS = 1 << 21
_MAX_SHEET_COLUMNS = 16_384  # Excel may save this many columns, nearly all of them empty


def parse_delimited(
    file: TextIO, options: ReadOptions, expected: Sequence[str], notify: Notify
) -> tuple[Iterator[pa.Table], str]:
    """Return the blocks of a text file, and its delimiter."""
    n_skipped = (options.header_row or 1) - 1
    chunks = _read_text_chunks(file, n_skipped)
    head = next(chunks, "")
    chunks = chain([head], chunks)
    sample = head.encode(errors="replace").decode().split("\n")[n_skipped:]
    lines = list(filter(str.strip, sample))[:HEADER_SEARCH_ROWS] or ["?"]
    delimiter = options.delimiter or _infer_delimiter(lines)
    delimiter = {"tab": "\t", "space": " "}.get(delimiter, delimiter)
    if not delimiter and not (expected and has_names([lines[0].strip('"')], expected)):
        column = _parse_csv("\n".join([*lines, ""]).encode(), ",", 1, lambda row: "skip")[0]
        unquoted = [cell or "" for cell in column.to_pylist()]
        if len(unquoted) == len(lines) and (delimiter := _infer_delimiter(unquoted, len(lines))):
            notify(f"Each row is one quoted cell, and is split again at {quote_value(delimiter)}.")
            blocks = (block[0].to_pylist() for block in _parse_blocks(chunks, ",", 1, notify))
            chunks = ("".join(f"{row or ''}\n" for row in rows) for rows in blocks)
            lines = unquoted
        elif _is_space_delimited(lines):
            notify("Cells are split at spaces. To read one column, pass `delimiter=','`.")
            delimiter = " "
    delimiter = delimiter or ","
    header_length, *lengths = _count_cells(lines, delimiter).tolist()
    is_header_short = header_length > 1 and set(lengths) == {header_length + 1}
    if is_header_short and not n_skipped and _has_row_names(lines[1:], delimiter):
        chunks = chain([f'""{delimiter}' + next(chunks).lstrip(" ")], chunks)
    width = Counter([*lengths, header_length]).most_common(1)[0][0]
    return _parse_blocks(chunks, delimiter, width, notify), delimiter


def _read_text_chunks(file: TextIO, n_skipped: int) -> Iterator[str]:
    """Yield chunks of complete lines. The first is a short sample for layout inference."""
    text = file.readline(MAX_ROW_CHARACTERS).removeprefix("\ufeff")
    size = _CHUNK_CHARACTERS * min(1 + len(text) // 4000, 8)  # amortizes the per-column overhead
    text += "".join(islice(file, n_skipped)) + file.read(max(_SAMPLE_CHARACTERS, 20 * len(text)))
    while text:
        if len(tail := file.readline(MAX_ROW_CHARACTERS)) == MAX_ROW_CHARACTERS:
            raise InputError(f"A row exceeds the limit of {MAX_ROW_CHARACTERS:,} characters.")
        yield text + tail + "\n" * (not (tail or text).endswith("\n"))
        text = file.read(size)


def _infer_delimiter(lines: list[str], min_lines: int = 1) -> str:
    """Return the delimiter that gives most lines, at least `min_lines`, one cell count, or ""."""
    votes = {"": min_lines - 1}
    for delimiter in filter("".join(lines).__contains__, _DELIMITERS):
        lengths = _count_cells(lines, delimiter)
        votes[delimiter] = int(np.bincount(lengths[lengths > 1], minlength=1).max())
    return max(votes, key=votes.__getitem__)


def _is_space_delimited(lines: list[str]) -> bool:
    """A number in every data line distinguishes a table from a list of multi-word names."""
    width, *lengths = _count_cells(lines, " ").tolist()
    has_numbers = all(any(map(NUMBER.fullmatch, line.split())) for line in lines[1:])
    return width > 1 and set(lengths) in ({width}, {width + 1}) and has_numbers


def _has_row_names(lines: list[str], delimiter: str) -> bool:
    """R writes row names with no header. After a comma, an extra cell may be a fractional part."""
    is_r_format = delimiter in "\t " or all(line.startswith('"') for line in lines)
    # Without a number, the first line is more likely a header under a title.
    has_number = any(NUMBER.fullmatch(cell.strip('" ')) for cell in lines[0].split(delimiter))
    has_trailing_delimiter = all(line.strip(" ").endswith(delimiter) for line in lines)
    return is_r_format and has_number and not has_trailing_delimiter


def _parse_blocks(
    chunks: Iterable[str], delimiter: str, width: int, notify: Notify
) -> Iterator[pa.Table]:
    n_rows, remainder, joined_rows = 0, "", []
    with ThreadPoolExecutor(N_THREADS) as executor:
        parse_chunk = partial(_parse_rectangular, delimiter=delimiter, width=width)
        for text, columns in executor.map(parse_chunk, chunks, buffersize=N_THREADS):
            lengths = None
            if remainder or columns is None:
                _validate_encoding(text, n_rows + 1)
                *rows, unclosed = _escape_quoted_newlines(remainder + text, delimiter).split("\n")
                remainder = unclosed.replace("\r", "\n")
                for number, row in enumerate(rows, n_rows + 1):
                    joined_rows += [number] * row.count("\r")
                columns, lengths = _parse_ragged(rows, delimiter, width)
            yield build_block(columns, n_rows + 1, lengths)
            n_rows += len(columns[0])
            if len(remainder) > MAX_ROW_CHARACTERS:
                break
    if remainder:
        raise InputError(
            f"Row {n_rows + 1} cannot be parsed. Check for an unescaped or unclosed quote; in a "
            f'quoted cell, write " as "". The row limit is {MAX_ROW_CHARACTERS:,} characters.'
        )
    if joined_rows:
        count, first = len(joined_rows), joined_rows[0]
        notify(f"Quoted cells join {count:,} line(s) to the row above, first in row {first}.")


def _validate_encoding(text: str, first_row: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # surrogateescape preserved an undecodable byte
        start = text.rfind("\n", 0, error.start) + 1
        line = text[start : error.end + 20].encode(errors="replace").decode().split("\n")[0]
        raise InputError(
            f"Row {first_row + text.count('\n', 0, start)} ({quote_value(line[-60:])}) is not text "
            "in the expected encoding (UTF-8 by default). Save the file as UTF-8, or pass its "
            "`encoding`, such as cp1252 or utf-16. A compressed file must keep its suffix."
        ) from None


def _parse_rectangular(text: str, delimiter: str, width: int) -> tuple[str, list[Any] | None]:
    """The fast path: return `text`, and its columns if every line is a row of `width` cells."""
    text = _collapse_spaces(text, delimiter)
    with suppress(pa.ArrowInvalid, UnicodeEncodeError):
        # An unclosed quote absorbs the sentinel row, which changes the row count.
        content = f"{text}{delimiter * (width - 1)}0\n".encode()
        n_lines = np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n"))
        table = _parse_csv(content, delimiter, width)
        if len(table) == n_lines and not ('"' in text and " " in text and ' "' in text):
            return text, table.slice(0, n_lines - 1).columns
    return text, None


def _escape_quoted_newlines(text: str, delimiter: str) -> str:
    """Replace LF with CR inside quotes, and remove spaces before an opening quote.

    A quote that is not closed at the end of a cell extends to the end of `text`.
    """
    separator = re.escape(delimiter)
    cell = rf'"(?:[^"\n]++|"")*+"|"(?:[^"]++|"")*+"(?= *[{separator}\n])|".*'
    pattern = re.compile(rf"(?<![^{separator}\n]) *({cell})", re.DOTALL)
    return pattern.sub(lambda match: match[1].replace("\n", "\r"), text) if '"' in text else text


def _parse_ragged(rows: list[str], delimiter: str, width: int) -> tuple[list[Any], np.ndarray]:
    """Return the columns of `rows`, padded to the longest row, and each row's cell count."""
    lengths = _count_cells(rows, delimiter, width)
    width = lengths.max(initial=1)
    validate_table_size(len(rows), width, _MAX_SHEET_COLUMNS)
    for index in np.flatnonzero(lengths < width):
        rows[index] = (rows[index] or '""') + delimiter * (width - max(lengths[index], 1))
    text = "\n".join([*rows, delimiter * (width - 1) + "0"]).replace("\r", "\n")
    return _parse_csv(text.encode(), delimiter, width).slice(0, len(rows)).columns, lengths


def _count_cells(rows: list[str], delimiter: str, width: int = 1) -> np.ndarray:
    """Count the cells in each row. This is fastest if most rows have `width` cells."""
    non_empty = np.flatnonzero(list(map(len, rows)))
    lengths = np.zeros(len(rows), int)
    lengths[non_empty] = width

    def record_length(row: Any) -> str:
        lengths[non_empty[row.number - 1]] = row.actual_columns
        return "skip"

    content = _collapse_spaces("\n".join(rows) + "\n", delimiter).encode()
    _parse_csv(content, delimiter, width, record_length)
    return lengths


def _collapse_spaces(text: str, delimiter: str) -> str:
    return re.sub(r"(?m)^ +| +$| +(?= )", "", text) if delimiter == " " else text


def _parse_csv(content: bytes, delimiter: str, width: int, on_ragged_row: Any = None) -> pa.Table:
    names = list(map(str, range(width)))
    types = dict.fromkeys(names, pa.large_string())
    return pyarrow.csv.read_csv(
        pa.py_buffer(content),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_ragged_row),
        pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=types, null_values=[""], strings_can_be_null=True
        ),
    )
