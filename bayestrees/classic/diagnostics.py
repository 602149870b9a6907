"""Diagnostics from bootstrap samples: out-of-bag error, its change, and tree instability."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bayestrees.classic.base import ERROR_METRICS, compute_error, compute_row_losses
from bayestrees.classic.ensembles import Forest
from bayestrees.classic.tree import decode_threshold
from bayestrees.errors import InputError
from bayestrees.validation.intervals import validate_level

_MAX_CURVE_POINTS = 50


@dataclass(frozen=True)
class ForestCurve:
    """Error by number of trees. `table` has `out_of_bag`, `test` if there were test rows, and a
    `_std_error` column for each. `metric` is "rmse" or "error"."""

    table: pd.DataFrame
    metric: str


def forest_curve(forest: Forest, X_test: Any = None, y_test: Any = None) -> ForestCurve:
    """Compute the error of a forest's first 1, 2, ... trees, at the cost of one prediction.

    Parameters
    ----------
    forest : a fitted `Forest`. Each out-of-bag error covers the rows that those trees left out.
    X_test, y_test : optional test table and its target.
    """
    n_trees, task = len(forest.out_of_bag_), forest.task_
    sizes = np.unique(np.geomspace(1, n_trees, _MAX_CURVE_POINTS).round().astype(int))
    table = pd.DataFrame(index=pd.Index(sizes, name="trees"))
    datasets: dict = {"out_of_bag": (forest.matrix_, forest.target_, forest.out_of_bag_)}
    if X_test is not None:
        matrix = forest.build_matrix(X_test)
        datasets["test"] = matrix, forest.encode_target(y_test, len(matrix)), None
    for name, (matrix, target, mask) in datasets.items():
        total, count, errors = np.zeros((len(matrix), forest.n_outputs)), np.zeros(len(matrix)), []
        for size, (rows, outputs) in enumerate(forest.iter_tree_outputs(matrix, mask), start=1):
            total[rows] += outputs
            count[rows] += 1
            if size in sizes:
                used = count > 0
                losses = compute_row_losses(total[used] / count[used, None], target[used], task)
                errors.append(compute_error(losses, task) if used.any() else (np.nan, np.nan))
        table[[name, f"{name}_std_error"]] = np.array(errors)
    return ForestCurve(table, ERROR_METRICS[task])


@dataclass(frozen=True)
class OutOfBagError:
    """A run's out-of-bag error, as JSON values, to store as the baseline for a later run."""

    metric: str
    value: float
    std_error: float
    n_rows: int


@dataclass(frozen=True)
class ErrorJump:
    """The result of `error_jump`. `change` is the new error minus the baseline, `p_value` is
    one-sided, `jumped` is whether it is significant, and `verdict` is a one-sentence summary."""

    change: float
    p_value: float
    jumped: bool
    verdict: str


def out_of_bag_error(forest: Forest) -> OutOfBagError:
    """Return the out-of-bag RMSE or error rate, with the statistics that `error_jump` needs.

    Parameters
    ----------
    forest : a fitted `Forest`.
    """
    metric, n_rows = ERROR_METRICS[forest.task_], int(forest.out_of_bag_.any(axis=0).sum())
    return OutOfBagError(metric, forest.oob_error_, forest.oob_std_error_, n_rows)


def error_jump(before: OutOfBagError, now: OutOfBagError, confidence: float = 0.99) -> ErrorJump:
    """Test for a rise in error rate (Fisher's exact test) or in RMSE (z-test), one-sided.

    Parameters
    ----------
    before, now : baseline and new error, assumed independent; shared rows make it conservative.
    confidence : 1 minus the significance level; 0.99 flags about 1% of unchanged runs.
    """
    if before.metric != now.metric:
        raise InputError(f"Expected the baseline's metric, {before.metric}; got {now.metric}.")
    validate_level(confidence, "confidence")
    change = now.value - before.value
    if now.metric == "error":
        n_errors = np.round([now.value * now.n_rows, before.value * before.n_rows]).astype(int)
        counts = [n_errors, np.subtract([now.n_rows, before.n_rows], n_errors)]
        p_value = float(stats.fisher_exact(counts, alternative="greater").pvalue)
    else:
        std_error = np.hypot(before.std_error, now.std_error)
        p_value = float(stats.norm.sf(change / std_error) if std_error > 0 else change <= 0)
    jumped = p_value < 1 - confidence
    name = "RMSE" if now.metric == "rmse" else "error"
    outcome = "a jump beyond noise" if jumped else "no rise beyond noise"
    summary = f"The forest's out-of-bag {name} went from {before.value:.4g} to {now.value:.4g}"
    return ErrorJump(change, p_value, jumped, f"{summary}: {outcome} (p = {p_value:.2g}).")


@dataclass(frozen=True)
class Instability:
    """The variation among unpruned trees fitted on bootstrap samples of one table.

    `trees` has each tree's `root` column, its `threshold` (NaN for a category; days since 1970 for
    a date) and its number of `leaves`. `roots` is each column's fraction of root splits, in
    descending order. `disagreement` compares two trees on a row that is out of bag for both: the
    RMS difference in regression, else the probability that they predict different classes.
    """

    task: str
    trees: pd.DataFrame
    roots: pd.Series
    disagreement: float


def tree_instability(
    X: Any, y: Any, task: str | None = None, n_samples: int = 100, random_state: int | None = 0
) -> Instability:
    """Fit a tree on each bootstrap sample, as bagging does, and measure how the trees differ.

    Parameters
    ----------
    X, y, task : training table, its target, and the task, as for `Forest`.
    n_samples, random_state : number of bootstrap samples, and seed.
    """
    forest = Forest(task, n_samples, max_features=1.0, random_state=random_state).fit(X, y)
    trees, counts = tabulate_root_splits(forest), forest.out_of_bag_.sum(axis=0)
    disagreement = np.nan
    if (rows := counts > 1).any():
        std = forest.compute_mean_and_std(forest.matrix_[rows], forest.out_of_bag_[:, rows])[1]
        # Two draws differ by twice the variance, and one-hot outputs count a mismatch twice.
        variance = ((std**2).sum(axis=1) * counts[rows] / (counts[rows] - 1)).mean()
        disagreement = np.sqrt(2 * variance) if forest.task_ == "regression" else variance
    roots = (trees["root"].value_counts() / n_samples).rename("share")
    return Instability(forest.task_, trees, roots, float(disagreement))


def tabulate_root_splits(forest: Forest) -> pd.DataFrame:
    """Return each tree's `root` column and `threshold`, missing if unsplit, and its `leaves`."""
    records = []
    for tree in forest.estimator_.estimators_:
        name, threshold = None, np.nan
        if tree.get_n_leaves() > 1:
            column = forest.schema_.columns[forest.column_indices_[tree.tree_.feature[0]]]
            name = column.name
            if column.kind != "category" and np.isfinite(tree.tree_.threshold[0]):
                threshold = decode_threshold(forest, tree.tree_, 0)
        records.append((name, threshold, tree.get_n_leaves()))
    return pd.DataFrame(records, columns=["root", "threshold", "leaves"])
