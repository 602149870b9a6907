"""Figures of single trees and forests, from the results of `bayestrees.classic`."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from bayestrees.classic import ForestCurve, Instability, PruningCurve, ThresholdScan
from bayestrees.classic.base import format_number
from bayestrees.comparison.formatting import METRIC_LABELS
from bayestrees.report.plotting import (
    BLUE,
    CHARCOAL,
    GREY,
    ORANGE,
    RED,
    add_legend,
    create_figure,
    format_label,
    get_colour,
    set_row_labels,
)

_CRITERIA = {"rss": "RSS", "mse": "MSE", "gini": "Gini", "entropy": "Entropy", "error": "Error"}
_MAX_ROWS = 15


def tree_figure(nodes: pd.DataFrame, max_depth: int = 4) -> Figure:
    """Draw a decision tree, with the root on the left.

    Parameters
    ----------
    nodes : the result of `tree_nodes`.
    max_depth : the depth of the deepest nodes to draw.
    """
    nodes = nodes[nodes["depth"] <= max_depth]
    terminals = nodes.index[~nodes.index.isin(nodes["parent"])]
    y = {node: float(index) for index, node in enumerate(terminals)}
    for node in nodes.index.difference(terminals, sort=False)[::-1]:
        y[node] = np.mean([y[child] for child in nodes.index[nodes["parent"] == node]])
    depth = nodes["depth"].max()
    figure, ax = create_figure(size=(2.15 * (depth + 1) + 0.3, 0.68 * len(terminals) + 0.3))
    for (node, row), colour in zip(nodes.iterrows(), _compute_node_colours(nodes), strict=True):
        if row["parent"] >= 0:
            edge_x = row["depth"] - np.array([1, 0.5, 0.5, 0])
            ax.plot(edge_x, np.repeat([y[row["parent"]], y[node]], 2), color=GREY, linewidth=0.9)
        box = {"boxstyle": "round,pad=0.35", "facecolor": colour, "edgecolor": GREY, "lw": 0.6}
        text = _format_node(row, is_truncated=node in terminals and not row["leaf"])
        ax.text(row["depth"], y[node], text, ha="center", va="center", size=8, c=CHARCOAL, bbox=box)
    ax.set(xlim=(-0.5, depth + 0.5), ylim=(len(terminals) - 0.5, -0.5))
    ax.set_axis_off()
    return figure


def _format_node(row: pd.Series, is_truncated: bool) -> str:
    lines = map(format_label, textwrap.wrap(row["condition"] or "all rows", 28, max_lines=2))
    if "probability" in row:
        prediction = f"{format_label(row['prediction'], 14)} ({row['probability']:.0%})"
    else:
        prediction = format_number(row["prediction"])
    return "\n".join([*lines, f"{prediction}, n = {row['rows']:,}{' …' * is_truncated}"])


def _compute_node_colours(nodes: pd.DataFrame) -> np.ndarray:
    """The hue is the class. Intensity rises with purity or, in regression, with the prediction."""
    if "probability" in nodes:
        hues = [get_colour(code) for code in pd.factorize(nodes["prediction"], sort=True)[0]]
        intensity = nodes["probability"].to_numpy() ** 2
    else:
        hues, intensity = [BLUE], nodes["prediction"].rank(pct=True).to_numpy()
    return 1 - (1 - to_rgba_array(hues)) * 0.45 * intensity[:, None]


def threshold_figure(scan: ThresholdScan) -> Figure:
    """Plot the impurity after each candidate split of one column.

    Parameters
    ----------
    scan : the result of `scan_thresholds`.
    """
    figure, ax = create_figure()
    table, label = scan.table, f"{_CRITERIA[scan.criterion]} after the split"
    if scan.kind == "category":
        table = table.nsmallest(_MAX_ROWS, "impurity")
        ax.plot(table["impurity"], range(len(table)), "o")
        ax.plot(scan.best["impurity"], 0, "o", color=RED, label="best")
        ax.axvline(scan.before, color=GREY, linestyle="--", label="no split")
        set_row_labels(ax, table["threshold"])
        ax.set(xlabel=label, ylabel=f"{format_label(scan.column, 24)}: one level or the rest")
    else:
        ax.plot(table["threshold"], table["impurity"], ".-" if len(table) < 40 else "-")
        ax.plot(scan.best["threshold"], scan.best["impurity"], "o", color=RED, label="best")
        ax.axhline(scan.before, color=GREY, linestyle="--", label="no split")
        ax.set(xlabel=f"Threshold on {format_label(scan.column)}", ylabel=label)
        if scan.kind == "date":
            ax.tick_params(axis="x", rotation=30)
    add_legend(figure, loc="upper right", ncols=2)
    return figure


def pruning_figure(curve: PruningCurve) -> Figure:
    """Plot training and cross-validated error against leaves, for cost-complexity pruning.

    Parameters
    ----------
    curve : the `pruning_curve_` of a fitted `Tree`.
    """
    # Several penalties can give the same tree; keep the one with the lowest error.
    table = curve.table.sort_values(["leaves", "cross_validated"]).drop_duplicates("leaves")
    chosen, leaves = curve.table[curve.table["chosen"]].iloc[0], table["leaves"]
    figure, ax = create_figure()
    _draw_error_curve(ax, leaves, table["cross_validated"], table["std_error"], "cross-validated")
    ax.plot(leaves, table["training"], color=ORANGE, label="training")
    label = f"chosen: {chosen['leaves']} {'leaf' if chosen['leaves'] == 1 else 'leaves'}"
    ax.plot(chosen["leaves"], chosen["cross_validated"], "o", color=RED, label=label)
    _configure_curve_axes(ax, "Leaves", curve.metric)
    return figure


def forest_curve_figure(curve: ForestCurve) -> Figure:
    """Plot out-of-bag and test error against the number of trees.

    Parameters
    ----------
    curve : the result of `forest_curve`.
    """
    figure, ax = create_figure()
    table = curve.table
    for name in table.columns.intersection(["out_of_bag", "test"]):
        label = name.replace("_", " ")
        _draw_error_curve(ax, table.index, table[name], table[f"{name}_std_error"], label)
    _configure_curve_axes(ax, "Trees", curve.metric)
    return figure


def instability_figure(instability: Instability) -> Figure:
    """Plot bootstrap trees' root columns, the most frequent root's thresholds, and tree sizes.

    Parameters
    ----------
    instability : the result of `tree_instability`.
    """
    trees, roots = instability.trees, instability.roots.head(_MAX_ROWS)
    thresholds = trees.loc[trees["root"].isin(roots.index[:1]), "threshold"].dropna()
    figure, axes = create_figure(1, 2 if thresholds.empty else 3)
    axes[0].barh(range(len(roots)), roots, height=0.6)
    set_row_labels(axes[0], roots.index, min_rows=4)
    axes[0].set(xlabel="Share of root splits")
    if not thresholds.empty:
        axes[1].hist(thresholds, bins=15)
        axes[1].set(xlabel=f"Root threshold on {format_label(roots.index[0], 22)}", ylabel="Trees")
        axes[1].locator_params(axis="x", nbins=4)
    axes[-1].hist(trees["leaves"], bins=15)
    axes[-1].set(xlabel="Leaves", ylabel="Trees")
    return figure


def _draw_error_curve(ax: Any, x: Any, y: pd.Series, std_error: pd.Series, label: str) -> None:
    (line,) = ax.plot(x, y, label=f"{label} ± 1 s.e.")
    ax.fill_between(x, y - std_error, y + std_error, color=line.get_color(), alpha=0.15, lw=0)


def _configure_curve_axes(ax: Any, x_label: str, metric: str) -> None:
    ax.set(xscale="log", xlabel=x_label, ylabel=METRIC_LABELS[metric])
    ax.xaxis.set_major_formatter("{x:g}")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    ax.legend(frameon=False)
