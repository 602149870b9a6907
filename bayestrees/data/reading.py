"""The table readers for CSV, TSV, Excel and Parquet files."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayestrees.data import conversion
from bayestrees.data.cells import ColumnKind, ColumnParser
from bayestrees.data.delimited import N_THREADS
from bayestrees.data.frames import from_arrow, normalize_dtype
from bayestrees.data.labels import (
    FLOAT_SENTINEL,
    locate_columns,
    normalize_label,
    quote_value,
    to_label,
)
from bayestrees.data.limits import validate_table_size
from bayestrees.data.options import Notify, ReadOptions
from bayestrees.data.schema import Schema
from bayestrees.data.sources import open_source
from bayestrees.errors import InputError

_CHUNK_CELLS = 1_000_000
_MAX_SERIAL_ROWS = 20_000  # above this count, column kinds are inferred on threads


def _emit_warning(note: str) -> None:
    warnings.warn(note, skip_file_prefixes=(str(Path(__file__).parent),), stacklevel=2)


def read_table(
    path: str | os.PathLike[str],
    *,
    schema: Schema | None = None,
    target: str | None = None,
    drop: Sequence[str] = (),
    keep_counters: Sequence[str] | None = None,
    notify: Notify = _emit_warning,
    **options: Any,
) -> pd.DataFrame:
    """Read a file as a frame of numbers, dates and categories. Ambiguity raises `InputError`.

    Parameters
    ----------
    path : a CSV, TSV, Excel or Parquet file, or a directory of Parquet files.
    schema : a model's `schema_`, to read its columns as in training; see `read_chunks`.
    target, drop : without `schema`, a column that must exist, and columns that are not read.
    keep_counters : if not None, a row counter such as `id` is dropped unless it is listed here.
    notify : receives a note on each skipped, merged or suspect item. The default warns.
    **options : the fields of `ReadOptions`.
    """
    if schema is not None:
        return pd.concat(read_chunks(path, schema, notify=notify, **options))
    path, read_options = Path(path), ReadOptions(**options)
    expected = [] if target is None else [target]
    with open_source(path, read_options, expected, notify) as source:
        names = _assign_names(source.names, read_options, notify)

        def resolve_names(requested: Sequence[str]) -> set[str]:
            return {names[index] for index in _find_indices(requested, names, path)}

        required = resolve_names(expected)
        dropped = resolve_names([drop] if isinstance(drop, str) else drop)
        if required & dropped:
            raise InputError(f"{quote_value(target)} is the target, so it cannot be dropped.")
        required |= resolve_names(keep_counters or ())
        declared: dict[str, ColumnKind] = dict.fromkeys(
            resolve_names(read_options.numbers), "number"
        )
        declared |= dict.fromkeys(resolve_names(read_options.categories), "category")
        selected = {index: name for index, name in names.items() if name not in dropped}
        _reject_duplicate_headers(selected, set(selected.values()))
        validate_table_size(source.n_rows, len(selected))
        blocks, n_rows = [], 0
        for block in source.blocks:
            blocks.append(block)
            validate_table_size(n_rows := n_rows + len(block), len(selected))
    if not (selected and n_rows):
        cause = "a header but no rows" if selected else "no columns to read"
        raise InputError(f"The table is empty: {path.name} has {cause}.")

    tokens = set(map(normalize_label, read_options.missing))
    parsers = [ColumnParser(values, tokens) for _, values in _build_frame(blocks, selected).items()]
    with ThreadPoolExecutor(N_THREADS) as executor:
        map_columns = executor.map if n_rows > _MAX_SERIAL_ROWS else map
        kinds = map_columns(lambda parser: declared.get(parser.name) or parser.kind, parsers)
        typed_parsers = list(zip(parsers, kinds, strict=True))
    converter = conversion.NumericConverter(read_options, source.delimiter, lambda: typed_parsers)
    columns = {}
    for parser, kind in typed_parsers:
        name, quoted_name = parser.name, quote_value(parser.name)
        if kind == "category":
            is_verbatim = name in declared or not parser.is_text
            columns[name] = conversion.convert_labels(parser, is_verbatim, notify)
            continue
        hint = f" To read the column as labels, pass `categories=[{quoted_name}]`."
        columns[name] = numbers = converter.convert_column(parser, kind, hint)
        if kind == "date":
            continue
        if parser.is_time_of_day:
            notify(f"Column {quoted_name} has times of day, read as hours since midnight.{hint}")
        conversion.report_sentinels(name, numbers, notify)
        if conversion.is_integral(numbers):
            columns[name] = numbers.astype(np.int64)
            is_optional = keep_counters is not None and not (name in required or name in declared)
            if is_optional and conversion.is_row_counter(name, numbers):
                del columns[name]
                notify(
                    f"Column {quoted_name} counts the rows and is left out: in a sorted file it "
                    f"leaks the target. To use it, pass `numbers=[{quoted_name}]`."
                )
            elif name not in required:
                conversion.report_identifier(name, numbers, notify)
    return pd.DataFrame(columns, copy=False)


def read_chunks(
    path: str | os.PathLike[str],
    schema: Schema,
    *,
    id_column: str | None = None,
    chunk_rows: int = 50_000,
    notify: Notify = _emit_warning,
    **options: Any,
) -> Iterator[pd.DataFrame]:
    """Stream a file to score as frames, in bounded memory.

    Parameters
    ----------
    path, notify : as in `read_table`.
    schema : a model's `schema_`. Each frame has its columns, under their training names, followed
        by the file's other columns as strings.
    id_column : the column whose verbatim text is the index. None numbers the data rows from 0.
    chunk_rows : the maximum row count of a frame. No value depends on it.
    **options : the fields of `ReadOptions`.
    """
    path, read_options = Path(path), ReadOptions(**options)
    tokens = set(map(normalize_label, read_options.missing))
    inputs = {column.name: column for column in schema.columns}
    with open_source(path, read_options, schema.names, notify, scoring=True) as source:
        names = _assign_names(source.names, read_options, notify)
        selected = dict(zip(_find_indices(schema.names, names, path), schema.names, strict=True))
        id_indices = [] if id_column is None else _find_indices([id_column], names, path)
        _reject_duplicate_headers(names, {names[index] for index in [*selected, *id_indices]})
        selected |= {
            j: name for j, name in names.items() if j not in selected and name not in inputs
        }
        chunk_rows = max(1, min(chunk_rows, _CHUNK_CELLS // len(selected)))

        def scan_file() -> Iterator[tuple[ColumnParser, ColumnKind]]:
            with open_source(path, read_options, schema.names, lambda note: None) as reopened:
                for raw in _iterate_frames(reopened.blocks, selected, chunk_rows):
                    for name, column in inputs.items():
                        yield ColumnParser(raw[name], tokens), column.kind

        def convert_column(values: pd.Series) -> Any:
            if (column := inputs.get(values.name)) is None:
                return _to_verbatim_text(values)
            if column.kind == "category":
                return conversion.match_labels(normalize_dtype(values), column, tokens)
            column.validate_time_range(parser := ColumnParser(values, tokens))
            return converter.convert_column(parser, column.kind)

        converter = conversion.NumericConverter(read_options, source.delimiter, scan_file)
        n_rows = 0
        for raw in _iterate_frames(source.blocks, selected, chunk_rows):
            index = pd.RangeIndex(n_rows, n_rows := n_rows + len(raw))
            if id_indices:
                id_name = selected[id_indices[0]]
                index = pd.Index(_to_verbatim_text(raw[id_name]).fillna(""), name=id_name)
            columns = {name: convert_column(values) for name, values in raw.items()}
            yield pd.DataFrame(columns, raw.index, copy=False).set_axis(index)
    if n_rows == 0:
        raise InputError(f"The table is empty: {path.name} has a header but no rows.")


def read_raw_table(path: Path, options: ReadOptions, expected: Sequence[str]) -> pd.DataFrame:
    """Read every cell verbatim, indexed by the row numbers that a spreadsheet shows."""
    with open_source(path, options, expected, lambda note: None) as source:
        if not (blocks := list(source.blocks)):
            return pd.DataFrame(columns=source.names, dtype="str")
    return _build_frame(blocks, dict(enumerate(source.names))).apply(_to_verbatim_text).fillna("")


def _to_verbatim_text(values: pd.Series) -> pd.Series:
    if values.dtype != "str":
        return values.astype(object).map(to_label, na_action="ignore").astype("str")
    return values.str.strip().str.removesuffix(FLOAT_SENTINEL).fillna("")


def _assign_names(header: list[str], options: ReadOptions, notify: Notify) -> dict[int, str]:
    """Map column indices to names. An unnamed column is a saved row index or a margin."""
    names, header_names, counts = {}, set(header), Counter[str]()
    for index, name in enumerate(header):
        counts[name] += 1
        if not name:
            notify(f"Column {index + 1} has no name and is skipped.")
        elif options.rename_duplicates and counts[name] > 1:
            while f"{name}_{counts[name]}" in header_names:
                counts[name] += 1
            names[index] = f"{name}_{counts[name]}"
        else:
            names[index] = name
    return names


def _find_indices(requested: Sequence[str], names: dict[int, str], path: Path) -> list[int]:
    indices = list(names)
    return [indices[j] for j in locate_columns(requested, list(names.values()), path.name)]


def _reject_duplicate_headers(names: dict[int, str], used_names: set[str]) -> None:
    first_indices: dict[str, int] = {}
    for index, name in names.items():
        if name in used_names and (first := first_indices.setdefault(name, index)) != index:
            raise InputError(
                f"Duplicate name in the header row: columns {first + 1} and {index + 1} are both "
                f"{quote_value(name)}. Rename one, or pass `rename_duplicates=True` to read the "
                f"second as {quote_value(name + '_2')}."
            )


def _build_frame(blocks: Sequence[pa.Table], names: dict[int, str]) -> pd.DataFrame:
    """Concatenate the columns in `names`, indexed by the row numbers that messages report."""
    table = pa.concat_tables(blocks, promote_options="permissive")
    frame = from_arrow(table.select(list(names)).rename_columns(list(map(str, names))))
    return frame.set_axis(names.values(), axis=1).set_axis(table["row"].to_numpy())


def _iterate_frames(
    blocks: Iterator[pa.Table], names: dict[int, str], chunk_rows: int
) -> Iterator[pd.DataFrame]:
    pending: list[pa.Table] = []
    for block in blocks:
        pending.append(block)
        while sum(map(len, pending)) >= chunk_rows:
            table = pa.concat_tables(pending, promote_options="permissive")
            yield _build_frame([table.slice(0, chunk_rows)], names)
            pending = [table.slice(chunk_rows)]
    if any(map(len, pending)):
        yield _build_frame(pending, names)
