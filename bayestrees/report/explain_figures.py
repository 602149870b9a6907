"""Figures of variable importance and model behaviour, from the results of `bayestrees.explain`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bayestrees.classic.base import decode_values
from bayestrees.comparison.formatting import format_percent
from bayestrees.data.schema import Column
from bayestrees.explain import Boundaries, Dependence
from bayestrees.report.plotting import (
    BLUE,
    CHARCOAL,
    GREY,
    MAX_WIDTH,
    ORANGE,
    RED,
    add_legend,
    create_figure,
    create_grid,
    format_label,
    get_colour,
    set_row_labels,
)

_MAX_OUTPUTS = 6
_MAX_POINTS = 400
_MAX_BANDED_CURVES = 3


def importance_figure(table: pd.DataFrame, top: int = 15) -> Figure:
    """Plot impurity importance, permutation importance, root splits and any inclusion proportions.

    A group of correlated columns is one row, with summed shares and a joint permutation.
    Columns flagged `impurity_only` are red, and the first three are shown whatever their rank.

    Parameters
    ----------
    table : the result of `importance_table`.
    top : the number of rows to show, by out-of-bag permutation importance.
    """
    rows = _aggregate_groups(table)
    top_flagged = rows.loc[rows["impurity_only"]].nlargest(3, table.columns[0]).index
    rows = rows[(np.arange(len(rows)) < top) | rows.index.isin(top_flagged)]
    has_bart, y = "inclusion_share" in rows, np.arange(len(rows))
    size = MAX_WIDTH + 2 * has_bart, 1.7 + 0.32 * len(rows)
    figure, axes = create_figure(1, 3 + has_bart, size, sharey=True)
    criteria = rows.columns.intersection(["rss", "gini", "entropy"])
    _draw_grouped_bars(axes[0], {name: (rows[name], None) for name in criteria})
    permuted = {"out of bag": (rows["group_out_of_bag"], 2 * rows["group_out_of_bag_std_error"])}
    if "held_out" in rows:
        permuted["held out"] = (rows["group_held_out"], 2 * rows["group_held_out_std_error"])
    _draw_grouped_bars(axes[1], permuted)
    axes[2].barh(y, rows["root_splits"], height=0.6)
    if has_bart:
        axes[3].barh(y, rows["inclusion_share"], height=0.6)
        axes[3].hlines(y, rows["inclusion_lower"], rows["inclusion_upper"], CHARCOAL, linewidth=1)
    labels = (
        "Share of impurity removed",
        "Rise in squared error\nwhen shuffled, ± 2 s.e.",
        "Root splits in the forest",
        "Share of BART's splits",
    )
    for ax, label in zip(axes, labels, strict=False):
        set_row_labels(ax, rows.index, max_length=32)
        ax.set_xlabel(label)
        ax.locator_params(axis="x", nbins=4)
    for tick, is_flagged in zip(axes[0].get_yticklabels(), rows["impurity_only"], strict=True):
        tick.set_color(RED if is_flagged else CHARCOAL)
    if len(top_flagged):
        note = "In red: only impurity ranks it, as happens with IDs and noise."
        figure.supxlabel(note, color=RED, size=9, x=0.01, ha="left")
    return figure


def _aggregate_groups(table: pd.DataFrame) -> pd.DataFrame:
    groups = table.groupby(table["group"].where(table["group"] != "", table.index), sort=False)
    additive_columns = ["rss", "gini", "entropy", "root_splits", "inclusion_share"]
    rows = groups.first()
    rows.update(groups[list(table.columns.intersection(additive_columns))].sum())
    rows["impurity_only"] = groups["impurity_only"].all()
    # Credible bounds are not additive, so a group has none.
    bound_columns = rows.columns.intersection(["inclusion_lower", "inclusion_upper"])
    rows.loc[groups.size() > 1, bound_columns] = np.nan
    return rows.sort_values("group_out_of_bag", ascending=False, kind="stable")


def _draw_grouped_bars(ax: Any, series: dict[str, tuple[pd.Series, pd.Series | None]]) -> None:
    height = 0.72 / len(series)
    for index, (label, (values, errors)) in enumerate(series.items()):
        y = np.arange(len(values)) + (index + 0.5) * height - 0.36
        ax.barh(y, values, height, xerr=errors, label=label, error_kw={"lw": 1, "ecolor": CHARCOAL})
    ax.legend(frameon=False, fontsize=9, ncols=2, loc="lower left", bbox_to_anchor=(-0.05, 1))


def joint_importance_figure(sets: pd.DataFrame) -> Figure:
    """Plot the joint permutation importance of column sets, beside the sum for their members.

    Parameters
    ----------
    sets : the result of `joint_importance`.
    """
    figure, ax = _plot_column_sets(sets, sets["importance"], "shuffled together")
    ax.plot(sets["separately"], range(len(sets)), "D", color=ORANGE, label="sum of each alone")
    ax.set_xlabel("Rise in one tree's squared error")
    add_legend(figure, loc="upper right", ncols=2)
    return figure


def interaction_figure(pairs: pd.DataFrame) -> Figure:
    """Plot pairs of columns by interaction strength.

    Parameters
    ----------
    pairs : the result of `interacting_pairs`.
    """
    figure, ax = _plot_column_sets(pairs, pairs["strength"])
    ax.set_xlabel("Departure from separate effects (s.d.)")
    return figure


def _plot_column_sets(sets: pd.DataFrame, values: pd.Series, label: str = "") -> tuple[Figure, Any]:
    figure, ax = create_figure(size=(8, 1.3 + 0.3 * len(sets)))
    members = sets[sets.columns.intersection(["first", "second", "third"])].to_numpy()
    ax.barh(range(len(sets)), values, height=0.6, label=label)
    set_row_labels(ax, [" + ".join(names) for names in members], max_length=60)
    return figure, ax


def selection_figure(selection: pd.DataFrame, top: int = 20) -> Figure:
    """Plot inclusion proportions against their permutation-test thresholds.

    Parameters
    ----------
    selection : the result of `select_columns`.
    top : the number of columns to show.
    """
    rows = selection.head(top)
    y = np.arange(len(rows))
    figure, ax = create_figure(size=(7, 1.4 + 0.3 * len(rows)))
    ax.barh(y, rows["share"], 0.6, color=np.where(rows["selected"], BLUE, "#b8c0c9"))
    ax.plot(rows["local"], y, "|", color=CHARCOAL, ms=11, label="threshold for one column")
    ax.plot(rows["global_se"], y, "D", color=ORANGE, label="for all at once")
    set_row_labels(ax, rows.index)
    ax.set_xlabel("Share of the test's splits (blue: selected)")
    add_legend(figure, loc="upper right", ncols=2)
    return figure


def dependence_figure(dependence: Dependence) -> Figure:
    """Plot partial dependence for each output, or for the six classes with the largest range.

    One column gives the average and its credible band over the individual conditional expectation
    (ICE) curves, which get bands too if there are at most three. A pair gives a heat map.

    Parameters
    ----------
    dependence : the result of `partial_dependence`.
    """
    ranges = dependence.average.groupby("output", sort=False)["mean"].agg(np.ptp)
    outputs = ranges.index[ranges.rank(method="first", ascending=False) <= _MAX_OUTPUTS]
    figure, axes = create_grid(len(outputs), sharey=True)
    if len(outputs) < len(ranges):
        note = f"Of {len(ranges)} classes, these are the {len(outputs)} that move most."
        figure.supxlabel(note, size=10, x=0.01, ha="left")
    draw_output = _draw_curves if len(dependence.columns) == 1 else _draw_heat_map
    for ax, output in zip(axes, outputs, strict=True):
        draw_output(ax, dependence, output)
    if len(dependence.columns) == 1:
        entries = axes[0].get_legend_handles_labels()
        add_legend(figure, *entries, loc="upper right", fontsize=9, ncols=3)
    return figure


def _draw_curves(ax: Any, dependence: Dependence, output: str) -> None:
    (column,) = dependence.columns
    average = dependence.average[dependence.average["output"] == output]
    individual = dependence.individual[dependence.individual["output"] == output]
    x = _configure_axis(ax.xaxis, column, average.index)
    mean, lower, upper = (
        individual[name].to_numpy().reshape(len(x), -1) for name in ("mean", "lower", "upper")
    )
    ax.plot(x, mean, color=GREY, linewidth=0.6, alpha=0.5)[0].set_label("single rows")
    if mean.shape[1] <= _MAX_BANDED_CURVES:
        for bounds in zip(lower.T, upper.T, strict=True):
            ax.fill_between(x, *bounds, color=GREY, alpha=0.15, linewidth=0)
    is_discrete = column.kind == "category" or len(x) == 1
    ax.plot(x, average["mean"], "o" if is_discrete else "-", color=BLUE, lw=2.2, label="average")
    if average["lower"].notna().any():
        draw_band, width = (ax.vlines, 9) if is_discrete else (ax.fill_between, 0)
        label = f"{format_percent(dependence.level)} credible band"
        draw_band(x, average.lower, average.upper, color=BLUE, alpha=0.25, lw=width, label=label)
    ax.set_ylabel(format_label(output))


def _draw_heat_map(ax: Any, dependence: Dependence, output: str) -> None:
    mean = dependence.average.loc[dependence.average["output"] == output, "mean"]
    x = _configure_axis(ax.xaxis, dependence.columns[0], mean.index.unique(0))
    y = _configure_axis(ax.yaxis, dependence.columns[1], mean.index.unique(1))
    mesh = ax.pcolormesh(x, y, mean.to_numpy().reshape(len(x), -1).T)
    ax.figure.colorbar(mesh, ax=ax, label=format_label(output))


def _configure_axis(axis: Any, column: Column, values: Any) -> np.ndarray:
    """Label an `XAxis` or `YAxis` for `column`, and return the coordinates of `values` on it."""
    axis.set_label_text(format_label(column.name, 30))
    if column.kind != "number" and axis.axis_name == "x":
        axis.set_tick_params(rotation=30, labelrotation_mode="xtick")
    if column.kind == "date":
        axis.axis_date()
    if column.kind != "category":
        return np.asarray(values)
    axis.set_ticks(range(len(values)), [format_label(level, 16) for level in values])
    return np.arange(len(values))


def boundaries_figure(boundaries: Boundaries) -> Figure:
    """Plot each model's predictions over two columns, with a sample of the training rows.

    The region that BART sends to review is hatched.

    Parameters
    ----------
    boundaries : the result of `decision_boundaries`.
    """
    classes, observed = boundaries.classes, boundaries.observed[:_MAX_POINTS]
    handles = []
    if classes is None:
        encode: Any = np.asarray
        scale = {"cmap": "viridis", "norm": Normalize(observed.min(), observed.max())}
    else:
        encode = classes.searchsorted
        colours = [get_colour(index) for index in range(len(classes))]
        for colour, label in zip(colours, classes, strict=True):
            handles.append(Patch(color=colour, label=format_label(label, 20)))
        scale = {"cmap": ListedColormap(colours), "norm": Normalize(-0.5, len(classes) - 0.5)}
    titles = {"linear": f"{'linear' if classes is None else 'logistic'} regression", "bart": "BART"}
    figure, axes = create_figure(2, 2, (MAX_WIDTH, 7.4), sharex=True, sharey=True)
    for ax, (name, predicted) in zip(axes.flat, boundaries.predictions.items(), strict=True):
        grid, points = _configure_boundary_axes(ax, boundaries)
        mesh = ax.pcolormesh(*grid, encode(predicted), alpha=0.35 if handles else 0.8, **scale)
        ax.scatter(*points, 11, encode(observed), ec="white", lw=0.3, zorder=3, **scale)
        ax.set_title(titles.get(name, name), size=10)
        ax.grid(False)
        ax.label_outer()
    hatch: dict[str, Any] = {"hatch": "////", "hatchcolor": CHARCOAL}
    review_region = np.ma.masked_equal(boundaries.review, False)
    axes[1, 1].pcolor(*grid, review_region, cmap=ListedColormap(["none"]), linewidth=0, **hatch)
    if boundaries.review.any():
        handles.append(Patch(label="sent to review", facecolor="none", **hatch))
    if handles:
        add_legend(figure, handles=handles, loc="lower center", ncols=5)
    if classes is None:
        figure.colorbar(mesh, ax=axes, label="prediction", shrink=0.6)
    return figure


def _configure_boundary_axes(ax: Any, boundaries: Boundaries) -> tuple[list[Any], list[Any]]:
    """Label both axes, and return the x and y coordinates of the grid and of the training rows."""
    grid, points = [], []
    for index, axis in enumerate((ax.xaxis, ax.yaxis)):
        column, grid_values = boundaries.columns[index], boundaries.axes[index]
        values = boundaries.points[:_MAX_POINTS, index]
        grid.append(_configure_axis(axis, column, decode_values(column, grid_values)))
        if column.kind == "category":
            jitter = np.random.default_rng(index).uniform(-0.3, 0.3, len(values))
            coordinates = grid_values.searchsorted(values) + jitter
            points.append(np.where(np.isin(values, grid_values), coordinates, np.nan))
        else:
            points.append(decode_values(column, values))
    return grid, points
