import warnings
from pathlib import Path

import matplotlib
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from bayestrees.report import plotting
from bayestrees.report.plotting import create_figure, format_label, render_png, set_row_labels

CJK_NAME = "重量"


@pytest.fixture
def system_fonts(monkeypatch):
    """The mocked list of system font files, initially empty."""
    paths = []
    bundled = font_manager.findSystemFonts(Path(matplotlib.get_data_path(), "fonts").as_posix())
    monkeypatch.setattr(
        font_manager,
        "findSystemFonts",
        lambda *_, fontext: bundled + paths if fontext == "ttf" else [],
    )
    plotting._scan_fonts.cache_clear()
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    plotting._warn_missing_glyph_once.cache_clear()
    plotting._find_font_family.cache_clear()
    yield paths
    plotting._scan_fonts.cache_clear()
    plotting._find_font_family.cache_clear()


def write_font(path):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 900))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "peak"], pen.glyph())
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap(dict.fromkeys(map(ord, CJK_NAME), "peak"))
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=900, descent=-100)
    font.setupNameTable({"familyName": "Peaks", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


def test_missing_glyphs_fall_back_to_installed_font(system_fonts, tmp_path):
    (tmp_path / "damaged.ttf").write_text("no font")
    system_fonts += [str(tmp_path / "damaged.ttf"), write_font(tmp_path / "peaks.ttf")]
    figure, ax = create_figure()
    with warnings.catch_warnings(action="error"):  # Matplotlib warns of each missing glyph
        set_row_labels(ax, ["size", CJK_NAME])
        ax.plot([0, 1], label=format_label(CJK_NAME))
        figure.legend()
        render_png(figure)
    label = ax.get_yticklabels()[1]
    assert label.get_text() == CJK_NAME and "Peaks" in label.get_fontfamily()


def test_missing_glyphs_without_fallback_are_escaped_with_warning(system_fonts):
    with pytest.warns(UserWarning, match="Install a font"):
        assert format_label(f"{CJK_NAME} é") == r"\u91cd\u91cf é"
