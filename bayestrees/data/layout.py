"""Detection of the header row and the data rows in a text file or worksheet.

A block is an Arrow table of consecutive rows. Its columns are named by index, and two more follow:
"row", the row number that a spreadsheet shows, and "length", the row's cell count in the file.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import median_high
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayestrees.data.labels import (
    NUMERIC_MISSING_TOKENS,
    normalize_column_name,
    normalize_label,
    normalize_text,
    quote_value,
    quote_values,
)
from bayestrees.data.limits import validate_table_size
from bayestrees.data.options import Notify, ReadOptions
from bayestrees.errors import InputError

Row = list[str]

HEADER_SEARCH_ROWS = 100
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][+-]?\d+)?")
_NUMBER_OR_DATETIME = re.compile(r"\W{0,3}\d[\d\W]*(?:e[+-]?\d+)?")
_DASHES = re.compile("[-\u2013\u2014]+")
_BRACKETED = re.compile(r"\(.*\)|\[.*\]")
_TOTALS = re.compile(r"(?:grand )?totals?:?|sum:?")
_ROW_NOTES = (
    "end before the last column; the absent cells are read as missing values",
    "are empty and skipped",
    "have only empty cells, and are kept as cases with every value missing",
)


def build_block(columns: Sequence[Any], first_row: int, lengths: Any = None) -> pa.Table:
    rows = np.arange(first_row, first_row + len(columns[0]))
    lengths = np.full(len(rows), len(columns)) if lengths is None else lengths
    return pa.table([*columns, rows, lengths], [*map(str, range(len(columns))), "row", "length"])


def extract_table(
    blocks: Iterator[pa.Table],
    options: ReadOptions,
    expected: Sequence[str],
    is_scoring: bool,
    notify: Notify,
) -> tuple[Row, Iterator[pa.Table]]:
    """Return the column names, and the data blocks without empty rows or a final totals row.

    If `is_scoring` and the file has only the `expected` columns, a row of empty cells is kept:
    with no id or other column to decide, it may be a case with every value missing.
    """
    head_blocks, head = [], list[Row]()
    for block in blocks:
        head_blocks.append(block)
        max_rows = options.header_row or min(HEADER_SEARCH_ROWS, 20 + 10_000 // block.num_columns)
        columns = block.slice(0, max_rows - len(head)).columns[:-2]
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        head += [[(cell or "").strip() for cell in row] for row in rows]
        if len(head) >= (options.header_row or 20):
            break
    width = max(map(len, head), default=0)
    head = [row + [""] * (width - len(row)) for row in head]
    names, n_skipped = _find_header(head, options, expected, notify)
    validate_table_size(0, len(names))
    head_blocks = [block.filter(block["row"].to_numpy() > n_skipped) for block in head_blocks]
    keep_empty = is_scoring and len(names) == len(expected)
    return names, _filter_rows(chain(head_blocks, blocks), len(names), keep_empty, notify)


def has_names(row: Row, names: Sequence[str]) -> bool:
    keys = set(map(normalize_column_name, names))
    return not keys or keys <= set(map(normalize_column_name, row))


def _find_header(
    head: list[Row], options: ReadOptions, expected: Sequence[str], notify: Notify
) -> tuple[Row, int]:
    """Return the column names, and the number of rows that precede the data."""
    rows = {number: row for number, row in enumerate(head, 1) if any(row)}
    if not rows:
        raise InputError("The table is empty: the file has no header and no rows.")
    if options.header_row == 0:
        return [f"column_{n + 1}" for n in range(max(map(_get_width, rows.values())))], 0
    if (number := options.header_row or _infer_header_row(rows, expected)) not in rows:
        raise InputError(f"Row {number}, specified as `header_row`, is empty.")
    names, body = list(map(normalize_text, rows[number][: _get_width(rows[number])])), head[number:]
    if options.header_row:
        return names, number
    if not (expected and has_names(names, expected)) and _is_data_row(names, body):
        raise InputError(
            f"Row {number} looks like data, not column names: {quote_values(names, 4)}. If the "
            "file has no header, pass `header_row=0`, which names the columns column_1, column_2 "
            f"and so on. If these are the names, pass `header_row={number}`."
        )
    if number > min(rows):
        notify(f"Row {number} is the header; the text above it is skipped (see `header_row`).")
    if not _has_units_row(names, body, options):
        return names, number
    notify(
        f"Row {number + 1} is skipped as a row of units: {quote_values(filter(None, body[0]), 4)}. "
        f"To read it as data, pass `header_row={number}`."
    )
    return names, number + 1


def _infer_header_row(rows: dict[int, Row], expected: Sequence[str]) -> int:
    """Return the number of the first row that has the table's width or the `expected` names."""
    counts = [len(row) - row.count("") for row in rows.values()]
    typical_count = median_high(counts[len(counts) // 2 :])
    candidates = [n for n, count in zip(rows, counts, strict=True) if count > typical_count / 2]
    first = next((n for n in candidates if has_names(rows[n], expected)), candidates[0])
    width = median_high(map(_get_width, rows.values()))
    first_wide = next((n for n in candidates if n >= first and _get_width(rows[n]) >= width), first)
    # A full-width row with numbers, or without the names, is data under a short header.
    has_numbers = any(re.fullmatch(r"[-+\d.,]+", cell) for cell in rows[first_wide])
    return first_wide if has_names(rows[first_wide], expected) and not has_numbers else first


def _get_width(row: Row) -> int:
    return next(width for width in range(len(row), 0, -1) if row[width - 1])


def _is_mostly_numeric(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if cell.casefold() not in NUMERIC_MISSING_TOKENS]
    return sum(bool(_NUMBER_OR_DATETIME.fullmatch(value)) for value in values) > 0.75 * len(values)


def _is_data_row(names: Row, body: list[Row]) -> bool:
    """Whether `names` resemble the cells of `body`, and are no series such as years or spectra."""
    numbers, recurs = [], []
    for name, column in zip(names, zip(*body, strict=True), strict=False):
        if NUMBER.fullmatch(name):
            numbers.append(float(name.replace(",", ".")))
        elif name.casefold() not in NUMERIC_MISSING_TOKENS:
            digits = r"\\d+" if _NUMBER_OR_DATETIME.fullmatch(name) else r"\g<0>"  # match any date
            pattern = re.sub(r"\d+", digits, re.escape(name))
            recurs.append(any(re.fullmatch(pattern, cell) for cell in column))
            if not recurs[-1] and _is_mostly_numeric(column):
                return False
    if 2 * sum(recurs) > len(recurs) > (not numbers) and names not in body:
        return True
    steps = np.diff(numbers)
    is_evenly_spaced = len(steps) > 1 and np.allclose(steps, steps[0])
    is_series = (all(steps > 0) or all(steps < 0)) and (is_evenly_spaced or len(steps) > 6)
    are_years = all(number in range(1800, 2101) for number in numbers)
    return not (is_series or are_years or numbers in ([0], [0, 1], [1, 2]))


def _has_units_row(names: Row, body: list[Row], options: ReadOptions) -> bool:
    """Whether `body[0]` has no data value, and has words or dashes above numeric columns."""
    if len(body) < 2 or len(names) < 2:
        return False
    if any(_NUMBER_OR_DATETIME.fullmatch(normalize_label(cell)) for cell in body[0]):
        return False
    missing_tokens = set(map(normalize_label, options.missing))
    categories = set(map(normalize_column_name, options.categories))
    units, n_dashes, n_labels = [], 0, 0
    for name, column in zip(names, zip(*body, strict=True), strict=False):
        cell, *values = (
            "" if key in missing_tokens else key for key in map(normalize_label, column)
        )
        is_numeric = _is_mostly_numeric(values) and normalize_column_name(name) not in categories
        if _DASHES.fullmatch(cell):
            n_dashes += is_numeric
        elif cell not in NUMERIC_MISSING_TOKENS:
            if cell in values:
                return False
            units += [cell] * is_numeric
            n_labels += not is_numeric
    if not units:
        return n_dashes > 0 and not n_labels
    # A single word next to a label is more likely an invalid cell in a data row.
    return len(units) > 1 or not n_labels or bool(_BRACKETED.fullmatch(units[0]))


def _filter_rows(
    blocks: Iterator[pa.Table], width: int, keep_empty: bool, notify: Notify
) -> Iterator[pa.Table]:
    counts, first_rows = Counter[str](), dict[str, int]()
    pending = None  # one block of lookahead identifies the last, which may end in totals
    for block in filter(len, blocks):
        rows, lengths = block["row"].to_numpy(), block["length"].to_numpy()
        columns = block.columns[:-2]
        if (overflows := _has_content(columns[width:], len(rows))).any():
            index = int(overflows.argmax())
            cell = "".join(column[index].as_py() or "" for column in columns[width:]).strip()
            raise InputError(
                f"Row {rows[index]} has {quote_value(cell)} beyond the header's {width} column(s). "
                "Name that column, quote any cell that contains the delimiter, or pass "
                "`delimiter` or `header_row`."
            )
        has_content = _has_content(columns, len(rows))
        is_kept = has_content | (keep_empty & (lengths >= width))
        masks = has_content & (lengths < width), ~is_kept, is_kept & ~has_content
        for note, mask in zip(_ROW_NOTES, masks, strict=True):
            if mask.any():
                counts[note] += mask.sum()
                first_rows.setdefault(note, rows[mask.argmax()])
        if is_kept.any():
            if pending is not None:
                yield pending
            if len(columns) != width:
                padding = [pa.nulls(len(rows), pa.large_string())] * (width - len(columns))
                block = build_block([*columns[:width], *padding], rows[0])
            pending = block if is_kept.all() else block.filter(is_kept)
    if pending is not None:
        yield _drop_totals_row(pending, notify)
    for note, count in counts.items():
        notify(f"{count:,} row(s), first row {first_rows[note]}, {note}.")


def _has_content(columns: list[pa.ChunkedArray], n_rows: int) -> np.ndarray:
    mask = np.zeros(n_rows, bool)
    for column in columns:
        mask |= ~pc.utf8_is_space(column).fill_null(True).to_numpy()
        if mask.all():
            break
    return mask


def _drop_totals_row(block: pa.Table, notify: Notify) -> pa.Table:
    for column in block.columns[:-2]:
        if (label := column[-1].as_py() or "").strip():
            is_totals = _TOTALS.fullmatch(label.strip().casefold())
            if is_totals and pc.index(column, label).as_py() == len(block) - 1:
                notify(f"Row {block['row'][-1]} is skipped: {quote_value(label)} marks totals.")
                return block.slice(0, len(block) - 1)
            break
    return block
