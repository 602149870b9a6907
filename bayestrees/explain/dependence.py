"""Predictions as a function of one or two columns: dependence, interactions and boundaries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bayestrees.bart.estimators import create_bart
from bayestrees.classic.base import decode_values, get_column_index, validate_minimum
from bayestrees.classic.models import make_model
from bayestrees.data.frames import to_frame
from bayestrees.data.schema import Column, Schema
from bayestrees.data.target import infer_task, to_regression_target, validate_target
from bayestrees.errors import InputError
from bayestrees.explain.predictor import Predictor, sample_rows, validate_bart
from bayestrees.validation.intervals import compute_credible_bounds, validate_level

_BLOCK_ROWS = 2000
_MIN_CANDIDATE_PAIRS = 30
_INTERACTION_ROWS = 300
_INTERACTION_DRAWS = 100
_MAX_BOUNDARY_ROWS = 5000
_MAX_AXIS_LEVELS = 20


@dataclass(frozen=True)
class Dependence:
    """Partial dependence (`average`) and individual conditional expectation (`individual`).

    Both are indexed by the values of `columns`, and have `output` ("prediction" or "P(class)"),
    `mean`, `lower` and `upper`; `individual` also has the `row` label. The bounds are credible
    intervals at `level`, or NaN for a model without a posterior.
    """

    columns: tuple[Column, ...]
    average: pd.DataFrame
    individual: pd.DataFrame
    level: float


def partial_dependence(
    model: Any,
    X: Any,
    columns: str | int | Sequence[str | int],
    *,
    level: float = 0.9,
    n_points: int = 25,
    n_rows: int = 200,
    n_curves: int = 30,
    n_draws: int = 400,
    random_state: int | None = 0,
) -> Dependence:
    """Compute partial dependence, at the cost of one prediction per row and grid point.

    Parameters
    ----------
    model, X : a fitted BART or classic model, and the table to average over.
    columns : name or index of one column, or a pair, which takes `n_points` times as long.
    level, n_draws : probability of the credible intervals, and number of posterior draws.
    n_points : maximum grid size per column, from its quantiles in `X` or most frequent levels.
    n_rows, n_curves, random_state : rows to sample, how many get their own curve, and seed.
    """
    predictor = Predictor(model, n_draws)
    columns = [columns] if isinstance(columns, str | int | np.integer) else columns
    indices = [get_column_index(model.schema_, column) for column in columns]
    if len(indices) not in (1, 2) or len(set(indices)) < len(indices):
        raise InputError(f"Expected one column or two different columns; got {list(columns)}.")
    validate_level(level)
    validate_minimum(1, n_points=n_points, n_rows=n_rows, n_curves=n_curves, n_draws=n_draws)
    varied = tuple(model.schema_.columns[j] for j in indices)
    encoded = model.schema_.encode(X)
    axes = [_select_grid_values(model.schema_.columns[j], encoded[:, j], n_points) for j in indices]
    rows = sample_rows(len(encoded), n_rows, random_state)
    grid, summaries = np.array(list(product(*axes))), []
    n_blocks = min(len(grid), math.ceil(len(grid) * len(rows) / _BLOCK_ROWS))
    for points in np.array_split(grid, n_blocks):
        block = np.tile(encoded[rows], (len(points), 1))
        block[:, indices] = np.repeat(points, len(rows), axis=0)
        draws = predictor.predict_draws(block)
        draws = draws.reshape(len(draws), len(points), len(rows), -1)
        # Average within each draw, so that the interval is that of the average itself.
        average = draws.mean(axis=2, keepdims=True, dtype=float)
        curves = np.concatenate([average, draws[:, :, :n_curves]], axis=2)
        summaries.append(
            np.stack([curves.mean(axis=0), *compute_credible_bounds(curves, level)], axis=-1)
        )
    summary = np.concatenate(summaries)
    if not predictor.is_bayesian:
        summary[..., 1:] = np.nan
    values = list(map(decode_values, varied, axes, strict=True))
    index = pd.MultiIndex.from_product(values, names=[column.name for column in varied])
    index, labels = index if len(varied) == 2 else index.get_level_values(0), predictor.labels
    individual = _tabulate_curves(summary[:, 1:], index, labels)
    row_labels = to_frame(X).index[rows[:n_curves]].repeat(len(labels))
    individual.insert(0, "row", np.tile(row_labels, len(grid)))
    return Dependence(varied, _tabulate_curves(summary[:, :1], index, labels), individual, level)


def _select_grid_values(column: Column, encoded: np.ndarray, n_points: int) -> np.ndarray:
    """Return up to `n_points` representative encoded values, sorted."""
    values = encoded[encoded >= 0 if column.kind == "category" else ~np.isnan(encoded)]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 0:
        raise InputError(f"Expected a non-missing value in column {column.name!r}; got none.")
    if column.kind == "category" or len(distinct) <= n_points:
        return np.sort(distinct[np.argsort(-counts, kind="stable")[:n_points]])
    return np.unique(np.quantile(values, np.linspace(0.01, 0.99, n_points), method="nearest"))


def _tabulate_curves(summary: np.ndarray, points: pd.Index, labels: list[str]) -> pd.DataFrame:
    """Flatten `summary` (point, curve, output, statistic) to a column per statistic."""
    flat = summary.reshape(-1, 3)
    table = pd.DataFrame(flat, points.repeat(len(flat) // len(points)), ["mean", "lower", "upper"])
    table.insert(0, "output", np.tile(labels, len(flat) // len(labels)))
    return table


def interacting_pairs(
    model: Any, X: Any, top: int = 10, random_state: int | None = 0
) -> pd.DataFrame:
    """Find the pairs of columns, `first` and `second`, with the strongest interactions.

    `splits` is the mean number per draw of parent-child splits on the pair. Frequently used columns
    also co-occur by chance, so the most frequent pairs are ranked by `strength`: the standard
    deviation of the non-additive part of the prediction, in target units or in probability.

    Parameters
    ----------
    model, X : a fitted BART model, and the table on which to measure `strength`.
    top, random_state : number of pairs to return, and seed for sampling rows.
    """
    validate_bart(model)
    validate_minimum(1, top=top)
    predictor = Predictor(model, _INTERACTION_DRAWS)
    counts = np.triu(model.posterior_.count_pairs(), 1)
    order = np.argsort(-counts[counts != 0], kind="stable")
    pairs = np.argwhere(counts)[order[: max(top, _MIN_CANDIDATE_PAIRS)]]
    encoded = model.schema_.encode(X)
    rows = encoded[sample_rows(len(encoded), _INTERACTION_ROWS, random_state)]
    table = pd.DataFrame(np.array(model.schema_.names, object)[pairs], columns=["first", "second"])
    table["splits"] = counts[tuple(pairs.T)]
    table["strength"] = np.array([_measure_interaction(predictor, rows, *pair) for pair in pairs])
    return table.sort_values("strength", ascending=False, kind="stable", ignore_index=True)[:top]


def _measure_interaction(predictor: Predictor, rows: np.ndarray, first: int, second: int) -> float:
    """Permute neither column, each one, and both: additive effects cancel in the contrast."""
    variants = np.tile(rows, (4, 1, 1))
    variants[[1, 3], :, first] = np.roll(rows[:, first], 1)
    variants[2:, :, second] = np.roll(rows[:, second], 1)
    means = predictor.predict_posterior_mean(variants.reshape(-1, rows.shape[1]))
    neither, first_only, second_only, both = np.split(means, 4)
    return float(np.sqrt(np.mean((both - first_only - second_only + neither) ** 2)) / 2)


@dataclass(frozen=True)
class Boundaries:
    """Predictions on a grid over two `columns`, the first on the x axis and the second on y.

    `axes` has the grid values. `predictions` (by model name) and `review` (true where BART's gate
    routes to review) have shape (y, x). `points` (row, 2) are shuffled training rows, and
    `observed` their targets. `axes` and `points` are encoded: a level as its index in `levels`, and
    a date as days since 1970. `classes` is None in regression.
    """

    columns: tuple[Column, ...]
    axes: tuple[np.ndarray, ...]
    predictions: dict[str, np.ndarray]
    review: np.ndarray
    points: np.ndarray
    observed: np.ndarray
    classes: np.ndarray | None


def decision_boundaries(
    X: Any,
    y: Any,
    columns: Sequence[str | int],
    gate: Callable[[Any, pd.DataFrame], pd.DataFrame],
    *,
    task: str | None = None,
    resolution: int = 80,
    random_state: int | None = 0,
    **bart_settings: Any,
) -> Boundaries:
    """Fit a tree, a forest, a linear model and BART on two columns, and predict on a grid.

    Parameters
    ----------
    X, y, task : training table (at most 5,000 rows are used), target, and task (None infers it).
    columns, resolution : names or indices of the two columns, and grid points per numeric axis.
    gate : `gate(model, X)` marks the review region; pass `gated_predict`, or a partial of it.
    random_state : seed.
    **bart_settings : keyword arguments for BART.
    """
    schema = Schema.learn(X)
    indices = [get_column_index(schema, column) for column in columns]
    if len(indices) != 2 or indices[0] == indices[1]:
        raise InputError(f"Expected two different columns; got {list(columns)}.")
    validate_minimum(2, resolution=resolution)
    task = task or infer_task(y)
    table = schema.select(X).iloc[:, indices].set_axis([schema.names[j] for j in indices], axis=1)
    rows = sample_rows(len(table), _MAX_BOUNDARY_ROWS, random_state)
    target = (to_regression_target if task == "regression" else validate_target)(y, len(table))
    table, observed = table.iloc[rows], target[rows]
    pair = Schema.learn(table)
    points = pair.encode(table)
    axes = tuple(_build_axis(pair.columns[j], points[:, j], resolution) for j in (0, 1))
    meshes = zip(pair.columns, np.meshgrid(*axes), strict=True)
    grid = pd.DataFrame({column.name: decode_values(column, x.ravel()) for column, x in meshes})
    shape = len(axes[1]), len(axes[0])
    predictions = {
        name: make_model(name, task, random_state).fit(table, observed).predict(grid).reshape(shape)
        for name in ("tree", "forest", "linear")
    }
    settings = {"progress": False, "random_state": random_state} | bart_settings
    bart = create_bart(task, **settings).fit(table, observed)
    decisions = gate(bart, grid)
    predictions["bart"] = decisions["prediction"].to_numpy().reshape(shape)
    review, classes = decisions["review"].to_numpy().reshape(shape), getattr(bart, "classes_", None)
    return Boundaries(pair.columns, axes, predictions, review, points, observed, classes)


def _build_axis(column: Column, encoded: np.ndarray, resolution: int) -> np.ndarray:
    values = _select_grid_values(column, encoded, _MAX_AXIS_LEVELS)
    if len(values) < 2:
        raise InputError(f"Expected column {column.name!r} to vary; it is almost constant.")
    return values if column.kind == "category" else np.linspace(column.low, column.high, resolution)
