"""Documented input size limits, which are enforced before any expensive work."""

from bayestrees.errors import InputError

MAX_ROWS = 10_000_000  # per in-memory table; a file that is scored in chunks has no limit
MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000  # rows times columns, per in-memory table
MAX_LEVELS = 10_000  # per categorical column
MAX_CLASSES = 50
MAX_ROW_CHARACTERS = 5_000_000  # per row of a text file
MAX_MODEL_BYTES = 2 * 1024**3
MAX_WORKBOOK_BYTES = 100 * 1024**2  # a workbook cannot be read in chunks


def validate_table_size(n_rows: int, n_columns: int, max_columns: int = MAX_COLUMNS) -> None:
    if n_columns > max_columns:
        raise InputError(f"The table has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}.")
    if n_rows > MAX_ROWS:
        raise InputError(f"The table exceeds the limit of {MAX_ROWS:,} rows. Use a sample of it.")
    if n_rows * n_columns > MAX_CELLS:
        raise InputError(
            f"The table exceeds the limit of {MAX_CELLS:,} cells. Use fewer rows or columns."
        )
