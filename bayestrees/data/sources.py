"""Opens a text, Excel or Parquet file as column names and a stream of blocks (see `layout`)."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import python_calamine as calamine

from bayestrees.data.delimited import parse_delimited
from bayestrees.data.labels import FLOAT_SENTINEL, LabelIndex, quote_value, quote_values, to_label
from bayestrees.data.layout import HEADER_SEARCH_ROWS, build_block, extract_table, has_names
from bayestrees.data.limits import MAX_WORKBOOK_BYTES, validate_table_size
from bayestrees.data.options import Notify, ReadOptions
from bayestrees.errors import InputError

_FORMATS = dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook")
_FORMATS |= dict.fromkeys([".parquet", ".pq"], "Parquet")
# In nanoseconds, the INT96 timestamps of Hive and old Spark would overflow after the year 2262.
_PARQUET_OPTIONS = {"coerce_int96_timestamp_unit": "us", "pre_buffer": False}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DECOMPRESSION_ERRORS = (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)
_FORMAT_ERRORS = (pa.ArrowException, calamine.CalamineError, UnicodeError, OSError)


class TableSource(NamedTuple):
    names: list[str]  # "" for an unnamed column
    blocks: Iterator[pa.Table]
    delimiter: str | None = None
    n_rows: int = 0  # 0 if the format does not store it


@contextmanager
def open_source(
    path: Path, options: ReadOptions, expected: Sequence[str], notify: Notify, scoring: bool = False
) -> Iterator[TableSource]:
    """Open `path` by its suffix. The `expected` column names identify the sheet and the header."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    text_format = f"{options.encoding} text"
    file_format = "Parquet" if path.is_dir() else _FORMATS.get(path.suffix.lower(), text_format)
    try:
        if file_format == "Parquet":
            yield _open_parquet(path)
        elif file_format == "workbook":
            blocks = _read_sheet(path, options.sheet, expected, notify)
            yield TableSource(*extract_table(blocks, options, expected, scoring, notify))
        else:
            with _open_decompressed(path) as stream:
                # Undecodable bytes are preserved, so that the error can name their row.
                text = io.TextIOWrapper(stream, options.encoding, "surrogateescape")
                blocks, delimiter = parse_delimited(text, options, expected, notify)
                names, blocks = extract_table(blocks, options, expected, scoring, notify)
                yield TableSource(names, blocks, delimiter)
    except _DECOMPRESSION_ERRORS + _FORMAT_ERRORS as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # a system error
            raise
        raise InputError(f"{path.name} cannot be read as {file_format} data: {error}") from error


def _open_decompressed(path: Path) -> Any:
    if path.suffix.lower() != ".zip":
        return lzma.open(path) if path.suffix.lower() == ".xz" else pa.input_stream(path)
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name[-1] != "/" and "__MACOSX" not in name]
        if len(names) == 1 and Path(names[0]).suffix.lower() not in _FORMATS:
            return archive.open(names[0])
    raise InputError(f"{path.name} contains {quote_values(names)}, not one text file. Extract it.")


def _read_sheet(
    path: Path, name: str | None, expected: Sequence[str], notify: Notify
) -> Iterator[pa.Table]:
    """Read the sheet `name`, or the first visible one with `expected` names, or with any cell."""
    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{path.name} exceeds the limit of {MAX_WORKBOOK_BYTES >> 20} MB for a workbook. "
            "Save it as CSV or Parquet."
        )
    with calamine.CalamineWorkbook.from_path(path) as workbook:
        names, visible = workbook.sheet_names, calamine.SheetVisibleEnum.Visible
        candidates = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
        if name is not None:
            if (index := LabelIndex(names).find_index(name)) is None:
                raise InputError(f"`sheet` must be one of {quote_values(names)}; got {name!r}.")
            candidates = [names[index]]
        selected, has_merges = None, path.suffix.lower() != ".ods"  # Calamine omits them for ODS
        for candidate in candidates:
            sheet = workbook.get_sheet_by_name(candidate, load_merged_cells=has_merges)
            head = sheet.to_python(nrows=HEADER_SEARCH_ROWS)
            if any(has_names(list(map(to_label, row)), expected) for row in head):
                selected = sheet
                break
            selected = selected or (sheet if head else None)
    if selected is None:
        return
    if name is None and len(names) > 1:
        notify(
            f"Reading sheet {quote_value(selected.name)} of {quote_values(names)} (see `sheet`)."
        )
    rows = selected.to_python(skip_empty_area=False)
    columns = [list(map(_format_cell, column)) for column in zip(*rows, strict=True)]
    for (top, left), (bottom, _) in selected.merged_cell_ranges if has_merges else ():
        for column in columns[left : left + 1]:  # a range may extend beyond the last value
            column[top : bottom + 1] = column[top : top + 1] * len(column[top : bottom + 1])
    yield build_block([pa.array(column, pa.large_string()) for column in columns], 1)


def _format_cell(cell: object) -> str | None:
    if isinstance(cell, str):
        return cell or None
    cell = cell / timedelta(hours=1) if isinstance(cell, timedelta) else cell
    text = to_label(cell)
    return text + FLOAT_SENTINEL if isinstance(cell, float) and text[-4:-3] == "." else text


def _open_parquet(path: Path) -> TableSource:
    """Open one file, or a directory whose Hive partitions (`year=2024`) become columns."""
    import pyarrow.dataset
    from pyarrow.parquet import ParquetFile

    pa.array(pd.array([], "period[D]"))  # registers pandas' extension types with Arrow
    dataset = pyarrow.dataset.dataset(path)
    if not (files := sorted(map(Path, dataset.files))):
        raise InputError(f"{path} is a directory with no Parquet file.")
    stored_names = dataset.schema.names
    # pandas stores a RangeIndex as metadata, not as a column.
    indexes = (dataset.schema.pandas_metadata or {}).get("index_columns", []) * (len(files) == 1)
    ranges = {index["name"]: index for index in indexes if isinstance(index, dict)}
    ranges = {name: index for name, index in ranges.items() if name not in [None, *stored_names]}

    def parse_partitions(file: Path) -> dict[str, str]:
        pairs = (part.split("=", 1) for part in file.relative_to(path).parts[:-1] if "=" in part)
        values = {key: value for key, value in pairs if key not in stored_names}
        return {key: unquote(value).replace(_NULL_PARTITION, "") for key, value in values.items()}

    def read_blocks() -> Iterator[pa.Table]:
        n_rows = 0
        for file, partitions in zip(files, map(parse_partitions, files), strict=True):
            with ParquetFile(file, buffer_size=1 << 16, **_PARQUET_OPTIONS) as reader:
                if reader.schema_arrow.names != stored_names or list(partitions) != partition_keys:
                    raise InputError(f"{file} does not have the columns of {files[0]}.")
                for batch in reader.iter_batches(batch_size=10_000):
                    rows = np.arange(n_rows, n_rows := n_rows + len(batch))
                    derived = [index["start"] + index["step"] * rows for index in ranges.values()]
                    derived += [pa.repeat(value, len(rows)) for value in partitions.values()]
                    yield build_block([*batch.columns, *derived], rows[0] + 1)

    partition_keys = list(parse_partitions(files[0]))
    labels = map(to_label, [*stored_names, *ranges, *partition_keys])
    names = ["" if label.startswith("__index_level_") else label for label in labels]
    validate_table_size(0, len(names))
    return TableSource(names, read_blocks(), n_rows=dataset.count_rows())
