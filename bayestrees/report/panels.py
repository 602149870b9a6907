"""The components of the report page: panels and their tables."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayestrees.comparison.formatting import format_number
from bayestrees.report.plotting import apply_mobile_layout, render_png
from bayestrees.report.snippets import GateSnippet

# Tables and cells are truncated, so that the page size is independent of the data size.
_MAX_ROWS = 40
_MAX_CELL_LENGTH = 300
_MOBILE_DPI = 160


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]  # by column
    n_omitted_rows: int
    bold_cells: frozenset[tuple[int, int]] = frozenset()  # (row, column)
    notes: tuple[str, ...] = ()  # by row, shown under its first cell


@dataclass(frozen=True)
class Panel:
    """A titled figure, table or paragraph. A table that accompanies a figure starts collapsed."""

    name: str  # the element ID and the stem of the PNG file
    title: str
    caption: str
    png: bytes = b""
    mobile_png: bytes = b""  # without it, `png` scrolls horizontally on a narrow screen
    table: Table | None = None
    snippet: GateSnippet | None = None


def render_panel(
    name: str, title: str, caption: str, figure: Figure, table: Table | None = None
) -> Panel:
    """Render `figure` immediately, so that only one figure is in memory at a time."""
    png, mobile_png = render_png(figure), b""
    if figure.axes[0].axison:  # a diagram has no axes, and its layout is fixed
        apply_mobile_layout(figure)
        mobile_png = render_png(figure, _MOBILE_DPI)
    return Panel(name, title, caption, png, mobile_png, table)


def build_table(frame: pd.DataFrame, numeric_columns: Any = ()) -> Table:
    """Format the first rows of `frame`. `numeric_columns` are text columns to align as numbers."""
    head = frame.head(_MAX_ROWS)
    header = [_format_cell(name) for name in head.columns]
    rows = [[_format_cell(value) for value in row] for row in head.astype(object).to_numpy()]
    is_numeric = [
        dtype.kind in "iuf" or name in numeric_columns for name, dtype in head.dtypes.items()
    ]
    return Table(header, rows, is_numeric, len(frame) - len(head))


def build_model_table(
    cells: pd.DataFrame, is_best: pd.DataFrame, index_name: str, notes: tuple[str, ...] = ()
) -> Table:
    """Tabulate text `cells`, which have one column per model, in bold where `is_best`."""
    table = build_table(cells.reset_index(names=index_name, allow_duplicates=True), cells)
    bold_cells = frozenset((row, 1 + column) for row, column in np.argwhere(is_best).tolist())
    return replace(table, bold_cells=bold_cells, notes=notes)


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if pd.isna(value):
        return ""
    text = format_number(value) if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[:_MAX_CELL_LENGTH]}…"
