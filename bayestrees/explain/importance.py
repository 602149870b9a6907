"""Feature importance measures, and variable selection by permutation test."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from bayestrees.bart.estimators import create_bart
from bayestrees.classic.base import validate_minimum
from bayestrees.classic.diagnostics import tabulate_root_splits
from bayestrees.classic.ensembles import Forest
from bayestrees.classic.splits import compute_class_impurity
from bayestrees.data.schema import Schema
from bayestrees.data.target import infer_task, validate_target
from bayestrees.errors import InputError
from bayestrees.explain.permutation import permutation_importance
from bayestrees.explain.predictor import sample_rows, validate_bart
from bayestrees.validation.bounds import compute_conformal_rank
from bayestrees.validation.intervals import validate_level

_MAX_CORRELATION_ROWS = 2000
# With few columns BART also splits on noise in most draws, so only near certainty counts.
_MIN_INCLUSION_RATE = 0.99
# Few trees make columns compete for splits. On a permuted target the sparse prior would concentrate
# splits on a random column and raise every threshold; without it, oblivious trees split uniformly.
_SELECTION_MODEL = {"n_trees": 20, "sparse": False, "deep": False}
_SELECTION_SAMPLER = {"chains": 2, "warmup": 200, "draws": 200, "n_jobs": 1, "progress": False}
_N_OBSERVED_FITS = 5
# Proportions sum to 1, so among few columns most relevant ones stay below the uniform proportion.
_MIN_PADDED_COLUMNS = 40


def importance_table(
    forest: Forest,
    bart: Any = None,
    X_test: Any = None,
    y_test: Any = None,
    *,
    min_correlation: float = 0.9,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Tabulate each column's importance, sorted by `out_of_bag`, in about ten forest predictions.

    - `gini` and `entropy`, or `rss` in regression: normalized mean decrease in impurity.
    - `out_of_bag`, and with test rows `held_out`: `permutation_importance`, with a `_std_error`.
    - `root_splits`: the number of trees whose root splits on the column.
    - `inclusion_rate`, `inclusion_share`, `inclusion_lower`, `inclusion_upper`: from `bart`.
    - `group`: the label from `correlated_groups`, or empty. Correlated columns substitute for each
      other, so `group_out_of_bag` and `group_held_out` permute them jointly.
    - `impurity_only`: its impurity share is substantial, yet no permutation importance exceeds two
      standard errors, half that share is ruled out, and BART can omit it. Typical of ID columns.

    Parameters
    ----------
    forest, bart : a fitted `Forest`, and optionally a BART model fitted on the same columns.
    X_test, y_test : optional test table and its target.
    min_correlation, random_state : threshold for `correlated_groups`, and seed.
    """
    table = _compute_impurity_importance(forest)
    first_features = forest.column_indices_.searchsorted(np.arange(len(table)))
    groups = _cluster_columns(forest.schema_, forest.matrix_[:, first_features], min_correlation)
    datasets = {"out_of_bag": (None, None)}
    if X_test is not None:
        datasets["held_out"] = (X_test, y_test)
    is_important = pd.Series(False, table.index)
    for name, dataset in datasets.items():
        permute = partial(permutation_importance, forest, *dataset, random_state=random_state)
        single = grouped = permute()
        if groups.duplicated().any():
            grouped = permute(groups=groups).loc[groups].set_axis(table.index)
        for label, result in ((name, single), (f"group_{name}", grouped)):
            table[[label, f"{label}_std_error"]] = result
            is_important |= result["importance"] > 2 * result["std_error"]
    root_counts = tabulate_root_splits(forest)["root"].value_counts()
    table["root_splits"] = root_counts.reindex(table.index, fill_value=0)
    if bart is not None:
        validate_bart(bart, "bart")
        if unmatched := sorted(set(bart.schema_.names) ^ set(table.index)):
            raise InputError(f"`forest` and `bart` were fitted on different columns: {unmatched}.")
        table = table.join(bart.inclusion_.add_prefix("inclusion_"))
        is_important |= table["inclusion_rate"] >= _MIN_INCLUSION_RATE
    table["group"] = groups.where(groups.duplicated(keep=False), "")
    table["impurity_only"] = ~is_important & _detect_impurity_bias(table, groups)
    return table.sort_values("out_of_bag", ascending=False, kind="stable")


def _detect_impurity_bias(table: pd.DataFrame, groups: pd.Series) -> pd.Series:
    fraction = table.iloc[:, 0].groupby(groups).transform("sum")
    importance, margin = table["group_out_of_bag"], 2 * table["group_out_of_bag_std_error"]
    # A fraction is substantial if it exceeds the uniform one, or that of a significant group.
    threshold = min([1 / groups.nunique(), *fraction[importance > margin]])
    total_importance = importance[~groups.duplicated()].clip(lower=0).sum()
    return (fraction > threshold) & (importance + margin < total_importance * fraction / 2)


def _compute_impurity_importance(forest: Forest) -> pd.DataFrame:
    """Return the normalized mean decrease in impurity; `gini` and `entropy` use the same splits."""
    names = pd.Index(forest.schema_.names, name="column")
    criteria = ["rss"] if forest.task_ == "regression" else ["gini", "entropy"]
    totals = np.zeros((len(names), len(criteria)))
    for nodes in (tree.tree_ for tree in forest.estimator_.estimators_):
        splits = np.flatnonzero(nodes.children_left >= 0)
        left, right = nodes.children_left[splits], nodes.children_right[splits]
        columns = forest.column_indices_[nodes.feature[splits]]
        for total, criterion in zip(totals.T, criteria, strict=True):
            impurity = nodes.impurity
            if criterion != "rss":
                impurity = compute_class_impurity(nodes.value[:, 0], criterion)
            weighted = impurity * nodes.weighted_n_node_samples
            decrease = weighted[splits] - (weighted[left] + weighted[right])
            np.add.at(total, columns, decrease / (decrease.sum() or 1))
    return pd.DataFrame(totals / np.maximum(totals.sum(axis=0), 1), names, criteria)


def correlated_groups(X: Any, min_correlation: float = 0.9) -> pd.Series:
    """Label each column with its cluster of correlated columns, or else with its own name.

    Parameters
    ----------
    X : table. Only its number and date columns are clustered.
    min_correlation : minimum absolute rank correlation of every pair in a cluster, in (0, 1].
    """
    schema = Schema.learn(X)
    return _cluster_columns(schema, schema.encode(X), min_correlation)


def _cluster_columns(schema: Schema, values: np.ndarray, min_correlation: float) -> pd.Series:
    if not 0 < min_correlation <= 1:
        raise InputError(f"Expected `min_correlation` in (0, 1]; got {min_correlation}.")
    labels = pd.Series(schema.names, pd.Index(schema.names, name="column"), name="group")
    ranks = pd.DataFrame(values[sample_rows(len(values), _MAX_CORRELATION_ROWS, 0)]).rank()
    is_ordered = np.array([column.kind != "category" for column in schema.columns])
    indices = np.flatnonzero(is_ordered & (ranks.std() > 0))
    if len(indices) < 2:
        return labels
    correlation = np.corrcoef(ranks.fillna(ranks.mean())[indices], rowvar=False)
    distances = squareform(1 - np.abs(correlation), checks=False)
    clusters = fcluster(linkage(distances, "complete"), 1 - min_correlation + 1e-12, "distance")
    for cluster in np.flatnonzero(np.bincount(clusters) > 1):
        members = indices[clusters == cluster]
        first, last = schema.names[members[0]], schema.names[members[-1]]
        range_label = f"{first} … {last} ({len(members)} columns)"
        labels.iloc[members] = range_label if len(members) > 2 else f"{first} & {last}"
    return labels


def select_columns(
    X: Any,
    y: Any,
    *,
    task: str | None = None,
    permutations: int = 50,
    level: float = 0.95,
    n_jobs: int | None = None,
    random_state: int | None = 0,
    **bart_settings: Any,
) -> pd.DataFrame:
    """Select columns by a permutation test of BART's split proportions (Bleich et al., 2014).

    The result has each column's proportion, `share`, in descending order, and three thresholds.
    `local` tests one column, so some noise passes it. `global_se` and `global_max` control the
    familywise error; `global_se` uses each column's null mean and variance, and sets `selected`.

    Parameters
    ----------
    X, y, task : table, target and task (None infers it). A table of fewer than 40 columns is padded
        with permuted copies, which take the remaining splits.
    permutations, level : number of permuted targets, each a short BART fit, and confidence level.
    n_jobs, random_state : number of concurrent fits, and seed.
    **bart_settings : keyword arguments for BART.
    """
    validate_level(level)
    validate_minimum(max(int(np.ceil(level / (1 - level) - 1e-9)), 3), permutations=permutations)
    task, target = task or infer_task(y), validate_target(y)
    rng, schema = np.random.default_rng(random_state), Schema.learn(X)
    padded = _add_permuted_copies(schema.select(X), rng)
    targets = [target] * _N_OBSERVED_FITS + [rng.permutation(target) for _ in range(permutations)]
    seeds = rng.integers(2**31, size=len(targets)).tolist()
    settings = _SELECTION_MODEL | _SELECTION_SAMPLER | bart_settings

    def fit_proportions(seed: int, target: np.ndarray) -> np.ndarray:
        model = create_bart(task, random_state=seed, **settings).fit(padded, target)
        return model.inclusion_["share"].reindex(model.schema_.names).to_numpy()

    jobs = map(delayed(fit_proportions), seeds, targets, strict=True)
    fits = Parallel(n_jobs, prefer="threads")(jobs)
    names = pd.Index(schema.names, name="column")
    proportions = pd.DataFrame(np.array(fits)[:, : len(names)], columns=names)
    table = compute_null_thresholds(proportions[_N_OBSERVED_FITS:], level)
    table.insert(0, "share", proportions[:_N_OBSERVED_FITS].mean())
    table["selected"] = table["share"] > table["global_se"]
    return table.sort_values("share", ascending=False, kind="stable")


def compute_null_thresholds(null: pd.DataFrame, level: float) -> pd.DataFrame:
    """Return each column's three thresholds, from `null` proportions (permutation, column)."""
    # A new permutation exceeds this order statistic with probability at most 1 - level.
    index = compute_conformal_rank(len(null), level) - 1
    n, mean, std = len(null), null.mean(), null.std()
    # Leave-one-out z-scores, since the observed target is also scored against the others.
    deviation = null - mean
    variance = ((n - 1) * std**2 - deviation**2 * n / (n - 1)) / (n - 2)
    z_scores = deviation * n / (n - 1) / variance.where(variance > 1e-12) ** 0.5
    thresholds = {
        "local": np.sort(null, axis=0)[index],
        "global_se": mean + np.sort(z_scores.fillna(0).max(axis=1))[index] * std,
        "global_max": np.sort(null.max(axis=1))[index],
    }
    return pd.DataFrame(thresholds, index=null.columns)


def _add_permuted_copies(table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    n_copies = (_MIN_PADDED_COLUMNS - 1) // table.shape[1]
    copies = [table.sample(frac=1, random_state=rng, ignore_index=True) for _ in range(n_copies)]
    return pd.concat([table.reset_index(drop=True), *copies], axis=1, ignore_index=True)
