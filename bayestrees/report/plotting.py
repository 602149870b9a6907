"""Colours, fonts, layout and rendering of all figures. Matplotlib's global settings are unused."""

import colorsys
import io
import math
import textwrap
import warnings
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

CHARCOAL, GREY, LIGHT_GREY = "#1f2933", "#66717e", "#e4e7eb"
# The Okabe-Ito colours, which stay distinct under colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PALETTE = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, "#7a6a53", "#5b4b9a")
MAX_WIDTH = 9.0  # inches; the text of a wider figure is too small when printed on A4

_MOBILE_WIDTH = 3.7  # inches, which a 390 px screen shows at about 1:1
_MOBILE_SUBPLOT_HEIGHT = 2.7
_MOBILE_LINE_HEIGHT = 0.19
_MOBILE_LINE_LENGTH = 40
_MOBILE_LABEL_LENGTH = 18
_LABELLED_ROWS_GID = "labelled-rows"


class FontFallbackFigure(Figure):
    """A figure that uses installed fonts for glyphs that the default font lacks, such as CJK."""

    def draw(self, renderer: Any) -> None:
        for text in self.findobj(Text):
            families = text.get_fontfamily()
            required = dict.fromkeys(filter(None, map(_find_font_family, text.get_text())))
            if fallbacks := [family for family in required if family not in families]:
                text.set_fontfamily([*families, *fallbacks])
        super().draw(renderer)


@cache
def _find_font_family(character: str) -> str | None:
    """An installed family with a glyph for `character`: "" for the default one, None if none."""
    if character.isascii() or _has_glyph(font_manager.findfont("DejaVu Sans"), character):
        return ""
    font = next((font for font in _scan_fonts() if _has_glyph(font.fname, character)), None)
    if font and font not in font_manager.fontManager.ttflist:
        font_manager.fontManager.ttflist.append(font)
    return font.name if font else None


def _has_glyph(font_path: str, character: str) -> bool:
    return bool(font_manager.get_font(font_path).get_char_index(ord(character)))


@cache
def _scan_fonts() -> list[font_manager.FontEntry]:
    """Rescan, since Matplotlib's cache misses new fonts. Last Resort has only placeholders."""
    fonts = (font for font in font_manager.FontManager().ttflist if "Last Resort" not in font.name)
    return sorted(fonts, key=lambda font: ("Sans" not in font.name, font.weight != 400, font.fname))


@cache
def _warn_missing_glyph_once() -> None:
    warnings.warn(
        "No installed font has glyphs for some characters of the table's names, so plots show "
        "their escape codes. Install a font that has them, such as Noto Sans CJK.",
        stacklevel=1,
    )


def _escape_character(character: str) -> str:
    """A character without a glyph becomes its escape code, which keeps labels distinct."""
    if not character.isprintable():
        return " "
    if _find_font_family(character) is not None:
        return character
    _warn_missing_glyph_once()
    return character.encode("ascii", "backslashreplace").decode()


def format_label(value: object, max_length: int = 40) -> str:
    """Format a user's name or value as a one-line label that Matplotlib renders literally."""
    label = "".join(map(_escape_character, str(value)))
    if len(label) > max_length:
        # Truncate in the middle: long names often differ only in their suffix.
        suffix_length = (max_length - 1) // 2
        label = f"{label[: max_length - 1 - suffix_length]}…{label[len(label) - suffix_length :]}"
    # A dollar sign starts mathtext, and legends skip labels that start with an underscore.
    label = label.replace("$", r"\$")
    return f"\u200b{label}" if label.startswith("_") else label


def get_colour(index: int) -> str:
    """The colour of the class or series at `index`."""
    if index < len(PALETTE):
        return PALETTE[index]
    # Golden-ratio steps keep any number of hues distinct.
    return to_hex(colorsys.hsv_to_rgb(index * 0.618 % 1, 0.85, 0.45 + 0.5 * (index % 2)))


def create_figure(
    n_rows: int = 1, n_columns: int = 1, size: tuple[float, float] | None = None, **options: Any
) -> tuple[Figure, Any]:
    """A figure of `size` inches and its axes, as from `plt.subplots` but without pyplot."""
    size = size or (min(MAX_WIDTH, 2.6 + 3.4 * n_columns), 0.6 + 3.1 * n_rows)
    figure = FontFallbackFigure(figsize=size, layout="constrained", facecolor="white")
    axes = figure.subplots(n_rows, n_columns, **options)
    for ax in figure.axes:
        apply_style(ax)
    return figure, axes


def create_grid(count: int, max_columns: int = 3, **options: Any) -> tuple[Figure, list[Any]]:
    """A figure with `count` subplots, in rows of `max_columns`."""
    n_columns = min(count, max_columns)
    figure, axes = create_figure(math.ceil(count / n_columns), n_columns, squeeze=False, **options)
    for unused in axes.flat[count:]:
        unused.remove()
    return figure, list(axes.flat[:count])


def apply_style(ax: Any) -> None:
    ax.set_prop_cycle(color=PALETTE)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(color=GREY, labelcolor=CHARCOAL, labelsize=9)
    ax.grid(color=LIGHT_GREY, linewidth=0.7)
    ax.set_axisbelow(True)


def set_percent_ticks(*axes: Any) -> None:
    """Format the ticks of each `XAxis` or `YAxis` as percentages. Adding 0 avoids "-0%"."""
    for axis in axes:
        axis.set_major_formatter(lambda fraction, _: f"{round(100 * fraction, 6) + 0:g}%")


def set_row_labels(ax: Any, names: Any, min_rows: int = 1, max_length: int = 28) -> None:
    """Label y = 0, 1, ... from the top down with `names`."""
    ax.set_yticks(range(len(names)), [format_label(name, max_length) for name in names])
    ax.set_ylim(max(len(names), min_rows) - 0.5, -0.5)
    ax.grid(axis="y", visible=False)
    ax.set_gid(_LABELLED_ROWS_GID)


def add_legend(figure: Figure, *entries: Any, loc: str = "upper center", **options: Any) -> None:
    """Add a frameless legend outside the subplots. `entries` are its handles and labels."""
    figure.legend(*entries, **{"loc": f"outside {loc}", "frameon": False, **options})


def add_shared_legend(figure: Figure) -> None:
    """Add one legend above all subplots, with the entries of the first."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    max_columns = 4 if max(map(len, labels)) < 22 else 3
    add_legend(figure, handles, labels, ncols=min(len(labels), max_columns))


def render_png(figure: Figure, dpi: int = 130) -> bytes:
    """Render a 256-colour PNG, which is a third of the size of a true-colour one."""
    figure.set_dpi(dpi)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.frombytes("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba()))
    buffer = io.BytesIO()
    image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(buffer, "PNG")
    return buffer.getvalue()


def apply_mobile_layout(figure: Figure) -> None:
    """Stack the subplots and wrap labels and legends, since scaling makes the text too small."""
    axes = [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]
    heights = [_wrap_axis_labels(ax) for ax in axes]
    grid = figure.add_gridspec(len(axes), 1, height_ratios=heights, hspace=0.08)
    for row, ax in enumerate(axes):
        ax.set_subplotspec(grid[row])
    n_lines = 2 * len(figure.texts)
    for legend in list(figure.legends):
        labels = [text.get_text() for text in legend.get_texts()]
        n_columns = 2 if max(map(len, labels), default=0) <= _MOBILE_LABEL_LENGTH else 1
        handles = list(filter(None, legend.legend_handles))
        add_legend(figure, handles, list(map(_wrap_text, labels)), ncols=n_columns, fontsize=9)
        legend.remove()
        n_lines += math.ceil(len(labels) / n_columns)
    for text in figure.texts:
        text.set_text(_wrap_text(text.get_text()))
    figure.set_size_inches(_MOBILE_WIDTH, sum(heights) + _MOBILE_LINE_HEIGHT * n_lines)


def _wrap_axis_labels(ax: Any) -> float:
    """Give `ax` wrapped copies of its shared labels, and return its required height in inches."""
    ax.tick_params(labelleft=True, labelbottom=True)
    x_labels = (sibling.get_xlabel() for sibling in ax.get_shared_x_axes().get_siblings(ax))
    y_label = ax.get_ylabel() or ax.get_shared_y_axes().get_siblings(ax)[0].get_ylabel()
    ax.set_xlabel(_wrap_text(max(x_labels, key=len), 32))
    ax.set_ylabel(_wrap_text(y_label, 28))
    if ax.get_gid() != _LABELLED_ROWS_GID:
        return _MOBILE_SUBPLOT_HEIGHT
    labels = [_wrap_text(tick.get_text(), _MOBILE_LABEL_LENGTH) for tick in ax.get_yticklabels()]
    ax.set_yticks(ax.get_yticks(), labels)
    ax.locator_params(axis="x", nbins=4)
    max_lines = max((label.count("\n") for label in labels), default=0) + 1
    return 1.1 + len(labels) * (0.08 + _MOBILE_LINE_HEIGHT * 0.8 * max_lines)


def _wrap_text(text: str, line_length: int = _MOBILE_LINE_LENGTH) -> str:
    if "\n" in text:
        return text
    # A line break between a backslash and its dollar sign would start mathtext.
    return textwrap.fill(text.replace(r"\$", "$"), line_length).replace("$", r"\$")
