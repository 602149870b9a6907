"""A single decision tree: the selection of its size, and its nodes, rules and paths as text."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted

from bayestrees.classic.base import (
    ERROR_METRICS,
    MAX_LEAVES,
    TreeModel,
    compute_error,
    format_number,
    format_value,
)
from bayestrees.classic.residuals import generate_inner_splits
from bayestrees.data.schema import Column
from bayestrees.errors import InputError

# Cost-complexity penalties, as fractions of the root's impurity. The first prunes to the root.
_PENALTIES = np.append(np.geomspace(1.0, 1e-6, 49), 0.0)
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 20)
_LEAF_SIZES = (50, 20, 10, 5, 2, 1)
_MAX_LISTED_LEVELS = 8


@dataclass(frozen=True)
class PruningCurve:
    """Error by tree size. `table` has a row for each `penalty` (per leaf, as a fraction of the
    root's impurity), smallest tree first, with `leaves`, `training`, `cross_validated`,
    `std_error` and `chosen`. `metric` is "rmse" or "error"."""

    table: pd.DataFrame
    metric: str


class Tree(TreeModel):
    """scikit-learn's decision tree on a raw table.

    `fit` sets scikit-learn's tree `estimator_`, and `pruning_curve_` if `size` is "pruned".

    Parameters
    ----------
    task : "regression" or "classification"; None infers it from the target.
    size : "pruned" (cost-complexity pruning), "grid" (a search over depth and leaf size) or "full".
        The first two use five-fold cross-validation, and prefer the smaller tree in a tie.
    max_depth, random_state : depth limit for any `size`, and seed.
    criterion : in classification, "gini" (the default) or "entropy".
    """

    def __init__(
        self,
        task: str | None = None,
        size: str = "pruned",
        max_depth: int | None = None,
        criterion: str | None = None,
        random_state: int | None = None,
    ) -> None:
        self.task = task
        self.size = size
        self.max_depth = max_depth
        self.criterion = criterion
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Select the tree's size, and fit it.

        Parameters
        ----------
        X, y : training table and its target.
        """
        matrix, target = self._fit_encoding(X, y)
        if self.size not in (sizes := ("pruned", "grid", "full")):
            raise InputError(f"Expected `size` in {sizes}; got {self.size!r}.")
        if self.size != "full" and len(matrix) < 2:
            raise InputError(f"Expected at least 2 rows for size {self.size!r}; got {len(matrix)}.")
        tree = DecisionTreeRegressor() if self.task_ == "regression" else DecisionTreeClassifier()
        tree.set_params(max_depth=self.max_depth, random_state=self.random_state)
        if self.criterion is not None:
            tree.set_params(criterion=self.criterion)
        if self.size == "pruned":
            tree.set_params(min_samples_leaf=math.ceil(len(matrix) / MAX_LEAVES))
            tree.set_params(ccp_alpha=self._select_penalty(tree, matrix, target))
        elif self.size == "grid":
            tree.set_params(**self._search_grid(tree, matrix, target))
        self.estimator_ = tree.fit(matrix, self._standardize_target(target))
        return self

    def predict_outputs(self, matrix: np.ndarray) -> np.ndarray:
        return self.compute_node_outputs(self.estimator_)[self.estimator_.tree_.apply(matrix)]

    def _compute_losses(self, tree: Any, nodes: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return the loss of predicting each row by its node in `nodes` (subtree, row)."""
        if self.task_ == "regression":
            return (self.compute_node_outputs(tree)[nodes, 0] - target) ** 2
        # A fold can lack a rare class, so use the tree's own `classes_`.
        return (tree.classes_[tree.tree_.value[:, 0].argmax(axis=1)][nodes] != target) * 1.0

    def _select_penalty(self, tree: Any, matrix: np.ndarray, target: np.ndarray) -> float:
        """Fit one tree per fold, and evaluate its pruned subtrees without refitting."""
        response, task = self._standardize_target(target), self.task_
        full_tree = clone(tree).fit(matrix, response)
        alphas = _PENALTIES * full_tree.tree_.impurity[0]
        held_out_losses = np.empty((len(alphas), len(matrix)))
        for train, test in generate_inner_splits(len(matrix), None, self.random_state, math.inf):
            fold_tree = clone(tree).fit(matrix[train], response[train])
            leaves = _prune_tree(fold_tree.tree_, alphas)[:, fold_tree.apply(matrix[test])]
            held_out_losses[:, test] = self._compute_losses(fold_tree, leaves, target[test])
        leaves = _prune_tree(full_tree.tree_, alphas)[:, full_tree.apply(matrix)]
        training_losses = self._compute_losses(full_tree, leaves, target)
        errors, std_errors = np.transpose([compute_error(row, task) for row in held_out_losses])
        table = {
            "penalty": _PENALTIES,
            "leaves": [len(np.unique(row)) for row in leaves],
            "training": [compute_error(row, task)[0] for row in training_losses],
            "cross_validated": errors,
            "std_error": std_errors,
            "chosen": np.arange(len(alphas)) == errors.argmin(),
        }
        self.pruning_curve_ = PruningCurve(pd.DataFrame(table), ERROR_METRICS[task])
        return max(float(alphas[errors.argmin()]), 0.0)

    def _search_grid(self, tree: Any, matrix: np.ndarray, target: np.ndarray) -> dict[str, int]:
        """Fit one tree per fold and leaf size, and truncate it to evaluate each depth."""
        depths = np.minimum(_DEPTHS, self.max_depth or _DEPTHS[-1])
        loss = np.zeros((len(depths), len(_LEAF_SIZES)))
        for train, test in generate_inner_splits(len(matrix), None, self.random_state, math.inf):
            for index, leaf_size in enumerate(_LEAF_SIZES):
                fold_tree = clone(tree).set_params(max_depth=depths[-1], min_samples_leaf=leaf_size)
                nodes = fold_tree.fit(matrix[train], self._standardize_target(target[train])).tree_
                is_terminal = nodes.compute_node_depths() > depths[:, None]
                leaves = _truncate_tree(nodes, is_terminal)[:, fold_tree.apply(matrix[test])]
                losses = self._compute_losses(fold_tree, leaves, target[test])
                loss[:, index] += [row.sum() for row in losses]
        depth_index, size_index = np.unravel_index(loss.argmin(), loss.shape)
        return {"max_depth": int(depths[depth_index]), "min_samples_leaf": _LEAF_SIZES[size_index]}


def _group_splits_by_depth(nodes: Any) -> list[np.ndarray]:
    depths = np.where(nodes.children_left >= 0, nodes.compute_node_depths(), 0)
    return [np.flatnonzero(depths == depth) for depth in range(1, depths.max() + 1)]


def _prune_tree(nodes: Any, alphas: np.ndarray) -> np.ndarray:
    """Map each node to its leaf in the minimal cost-complexity subtree, as (alpha, node)."""
    risk = nodes.impurity * nodes.weighted_n_node_samples / nodes.weighted_n_node_samples[0]
    cost = risk + alphas[:, None]
    is_terminal = np.ones(cost.shape, dtype=bool)
    for splits in reversed(_group_splits_by_depth(nodes)):
        split_cost = cost[:, nodes.children_left[splits]] + cost[:, nodes.children_right[splits]]
        is_terminal[:, splits] = (cost[:, splits] <= split_cost) & (alphas[:, None] > 0)
        cost[:, splits] = np.minimum(cost[:, splits], split_cost)
    return _truncate_tree(nodes, is_terminal)


def _truncate_tree(nodes: Any, is_terminal: np.ndarray) -> np.ndarray:
    """Map each node to its highest terminal ancestor, or else to itself, as (subtree, node)."""
    leaves = np.tile(np.arange(nodes.node_count), (len(is_terminal), 1))
    for splits in _group_splits_by_depth(nodes):
        is_pruned = np.take_along_axis(is_terminal, leaves[:, splits], axis=1)
        for children in (nodes.children_left[splits], nodes.children_right[splits]):
            leaves[:, children] = np.where(is_pruned, leaves[:, splits], children)
    return leaves


@dataclass(frozen=True)
class _Region:
    """The values of one column that reach a node: `low < value <= high`, or a set of levels."""

    column: Column
    levels: frozenset[int]
    low: float = -math.inf
    high: float = math.inf
    includes_missing: bool = True

    def __and__(self, other: _Region) -> _Region:
        low, high = max(self.low, other.low), min(self.high, other.high)
        includes_missing = self.includes_missing and other.includes_missing
        return _Region(self.column, self.levels & other.levels, low, high, includes_missing)

    def __str__(self) -> str:
        name, is_category = self.column.name, self.column.kind == "category"
        if not self.levels if is_category else self.low >= self.high:
            return f"{name} is missing" if self.includes_missing else f"{name} is a new level"
        text = self._format_levels() if is_category else self._format_range()
        return f"({text} or missing)" if self.includes_missing and self.column.has_missing else text

    def format_observation(self, value: float) -> str:
        """Format a row's `value`, and the bounds that it satisfies."""
        text = f"{self.column.name} is {format_value(self.column, value)}"
        if self.column.kind == "category" or math.isnan(value):
            return text
        low, high = self._format_bounds()
        bounds = filter(None, [low and f"above {low}", high and f"at most {high}"])
        return f"{text} ({', '.join(bounds) or 'not missing'})"

    def _format_bounds(self) -> list[str]:
        bounds = self.low, self.high
        return [format_value(self.column, x) if math.isfinite(x) else "" for x in bounds]

    def _format_range(self) -> str:
        name, (low, high) = self.column.name, self._format_bounds()
        if not high:
            return f"{name} > {low}" if low else f"{name} is not missing"
        return f"{low} < {name} ≤ {high}" if low else f"{name} ≤ {high}"

    def _format_levels(self) -> str:
        others = set(range(len(self.column.levels))) - self.levels
        if not others:
            return f"{self.column.name} is not missing"
        verb, codes = ("is not", others) if len(others) < len(self.levels) else ("is", self.levels)
        labels = [self.column.levels[code] for code in sorted(codes)[:_MAX_LISTED_LEVELS]]
        if len(codes) > _MAX_LISTED_LEVELS:
            labels.append(f"{len(codes) - _MAX_LISTED_LEVELS} other levels")
        return f"{self.column.name} {verb} {' or '.join(labels)}"


def tree_nodes(tree: Tree, max_depth: int | None = None) -> pd.DataFrame:
    """Tabulate a tree's nodes in depth-first order, indexed by node.

    The columns are `parent` (-1 for the root), `depth`, the `condition` on the edge from the
    parent, the full `rule` from the root, the number of training `rows`, `prediction`, its
    `probability` in classification, and whether the node is a `leaf`.

    Parameters
    ----------
    tree, max_depth : a fitted `Tree`, and the deepest level to include.
    """
    check_is_fitted(tree)
    nodes, records = tree.estimator_.tree_, []
    stack: list[tuple[int, int, int, str, dict[str, _Region]]] = [(0, -1, 0, "", {})]
    while stack:
        node, parent, depth, condition, regions = stack.pop()
        records.append((node, parent, depth, condition, " and ".join(map(str, regions.values()))))
        if nodes.children_left[node] >= 0 and depth != max_depth:
            for child, region in reversed(_build_child_regions(tree, node).items()):
                stack.append((child, node, depth + 1, str(region), _add_region(regions, region)))
    table = pd.DataFrame(records, columns=["node", "parent", "depth", "condition", "rule"])
    table = table.set_index("node")
    outputs = tree.compute_node_outputs(tree.estimator_)[table.index]
    table["rows"] = nodes.n_node_samples[table.index]
    table["prediction"] = tree.decode_outputs(outputs)
    if tree.task_ == "classification":
        table["probability"] = outputs.max(axis=1)
    return table.assign(leaf=nodes.children_left[table.index] < 0)


def tree_rules(tree: Tree, max_depth: int | None = None) -> pd.DataFrame:
    """Tabulate each leaf's `rule`, `rows`, `prediction` and class `probability`, largest first.

    Parameters
    ----------
    tree, max_depth : a fitted `Tree`, and the depth at which a subtree is summarized as one rule.
    """
    nodes = tree_nodes(tree, max_depth).replace({"rule": {"": "always"}})
    leaves = nodes[~nodes.index.isin(nodes["parent"])]
    rules = leaves.drop(columns=["parent", "depth", "condition", "leaf"])
    return rules.sort_values("rows", ascending=False, kind="stable")


def describe_path(tree: Tree, X: Any, row: int = 0) -> str:
    """Describe one row's decision path and prediction in a sentence.

    Parameters
    ----------
    tree, X, row : a fitted `Tree`, a table, and the positional index of the row to describe.
    """
    check_is_fitted(tree)
    encoded = tree.schema_.encode(X)
    if not 0 <= row < len(encoded):
        raise InputError(f"Expected `row` in [0, {len(encoded)}); got {row}.")
    matrix = tree.expand_encoded(encoded[[row]])
    path = tree.estimator_.decision_path(matrix).indices
    regions: dict[str, _Region] = {}
    for node, child in pairwise(path):
        regions = _add_region(regions, _build_child_regions(tree, node)[child])
    values = dict(zip(tree.schema_.names, encoded[row], strict=True))
    clauses = [region.format_observation(values[name]) for name, region in regions.items()]
    output, n_rows = tree.predict_outputs(matrix)[0], tree.estimator_.tree_.n_node_samples[path[-1]]
    support = f"{n_rows:,} training {'row' if n_rows == 1 else 'rows'}"
    if tree.task_ == "regression":
        outcome = f"{format_number(output[0])}, the mean of {support}"
    else:
        outcome = f"{tree.classes_[output.argmax()]}, the class of {output.max():.0%} of {support}"
    return f"Because {' and '.join(clauses) or 'it has no split'}, the tree predicts {outcome}."


def decode_threshold(model: TreeModel, nodes: Any, node: int) -> float:
    """Return a split's threshold in its column's units, rounded to the precision of float32."""
    scale = model.feature_scale_[nodes.feature[node]]
    threshold = nodes.threshold[node] * scale + model.feature_offset_[nodes.feature[node]]
    return round(float(threshold), 6 - math.floor(math.log10(scale * 2)))


def _add_region(regions: dict[str, _Region], region: _Region) -> dict[str, _Region]:
    return regions | {region.column.name: regions.get(region.column.name, region) & region}


def _build_child_regions(tree: Tree, node: int) -> dict[int, _Region]:
    """Return the region that each child of a split receives, left child first."""
    nodes, column_indices = tree.estimator_.tree_, tree.column_indices_
    feature, missing_left = nodes.feature[node], bool(nodes.missing_go_to_left[node])
    column = tree.schema_.columns[column_indices[feature]]
    threshold = decode_threshold(tree, nodes, node)
    domain = _Region(column, frozenset(range(len(column.levels))))
    if column.kind == "category":
        codes = np.arange(len(column.levels), dtype=float)[:, None]
        first_feature = np.searchsorted(column_indices, column_indices[feature])
        indicator = column.encode_one_hot(codes)[:, feature - first_feature]
        left = replace(domain, levels=frozenset(np.flatnonzero(indicator <= threshold).tolist()))
        right = replace(domain, levels=domain.levels - left.levels)
    else:
        left, right = replace(domain, high=threshold), replace(domain, low=threshold)
    return {
        int(nodes.children_left[node]): replace(left, includes_missing=missing_left),
        int(nodes.children_right[node]): replace(right, includes_missing=not missing_left),
    }
