"""Conversion of our features to pymc-bart's columns, and of its trees to our draws.

Every pymc-bart split sends `value <= threshold` left and the rest, including NaN, right. Its
"OneHotSplit" does that too, and ignores the seed, so each level gets an indicator column.
"""

from collections.abc import Sequence
from math import isnan
from typing import NamedTuple

import numpy as np

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import GRID_SPACING
from bayestrees.errors import InputError
from bayestrees.terms.soft_trees.draws import HARD_SLOPE, MAX_STORED_SPLITS, SPLIT, TreeDraws

MAX_CELLS = 50_000_000
# pymc-bart jitters a column of integers, and its stored trees then disagree with its draws. Half a
# grid step leaves no integer values, and puts each threshold between two grid points.
_SHIFT = GRID_SPACING / 2


class HeapTree(NamedTuple):
    """By node. Node i has the children 2i + 1 and 2i + 2; a leaf's threshold is NaN."""

    column: Sequence[int]
    threshold: Sequence[float]
    value: Sequence[float]


class SplitColumn(NamedTuple):
    feature: int
    mask: int  # the bit of one level; 0 if numeric
    # Whether its left is our right: for a numeric feature, since our NaN goes left, and for a level
    # that most rows have. Thresholds are drawn from the rows, so the majority must be the low side.
    is_mirrored: bool
    max_threshold: float  # a split above this separates no rows, so it is omitted


class ColumnEncoder:
    """`matrix` is (row, column); `split_prior` gives each of the table's columns equal weight."""

    def __init__(self, dataset: Dataset) -> None:
        design, features = dataset.design, dataset.features[:, : dataset.n_rows]
        widths = np.maximum(design.level_counts, 1)
        if (n_cells := widths.sum() * dataset.n_rows) > MAX_CELLS:
            raise InputError(
                f"With engine='pymc', expected at most {MAX_CELLS:,} cells, with a column for each "
                f"level; got {n_cells:,}. Use engine='gibbs', or fewer rows or levels."
            )
        self.matrix = np.empty((dataset.n_rows, widths.sum()), order="F")
        self.columns: list[SplitColumn] = []
        for index, (feature, values) in enumerate(zip(design.features, features, strict=True)):
            if not feature.n_levels:
                maximum = np.inf if np.isnan(values).any() else float(feature.scaled_knots[-1])
                self._add_column(SplitColumn(index, 0, True, maximum), values)
            for code in range(feature.n_levels):
                has_level = values == code
                is_mirrored = bool(has_level.mean() > 0.5)
                column = SplitColumn(index, 1 << code, is_mirrored, 1.0)
                self._add_column(column, has_level != is_mirrored)
        self.matrix += _SHIFT
        sources = np.repeat(design.feature_columns, widths)
        self.split_prior = 1 / np.bincount(sources)[sources]

    def convert_draws(self, trees: Sequence[HeapTree], members: np.ndarray) -> TreeDraws:
        """`members` is (draw, tree): the indices in `trees` of those that each draw sums."""
        converted = [self._convert_tree(tree) for tree in trees]
        offsets = np.array([offset for offset, _ in converted])
        lengths = np.array([len(splits) for _, splits in converted])
        pool = np.array([split for _, splits in converted for split in splits], SPLIT)
        sizes = lengths[members].ravel()
        shifts = np.cumsum(lengths)[members].ravel() - np.cumsum(sizes)
        return TreeDraws(
            pool.take(np.repeat(shifts, sizes) + np.arange(sizes.sum())),
            lengths[members].sum(axis=1),
            offsets[members].sum(axis=1).astype(np.float32),
        )

    def _add_column(self, column: SplitColumn, values: np.ndarray) -> None:
        self.matrix[:, len(self.columns)] = values
        self.columns.append(column)

    def _convert_tree(self, tree: HeapTree) -> tuple[float, list[tuple]]:
        splits: list[tuple] = []

        def visit_node(index: int, node: int) -> float:
            """Add the splits from heap node `index` down. Returns its leftmost leaf's value."""
            threshold, left, right = tree.threshold[index], 2 * index + 1, 2 * index + 2
            if isnan(threshold):
                return tree.value[index]
            feature, mask, is_mirrored, max_threshold = self.columns[tree.column[index]]
            if threshold > max_threshold:
                return visit_node(left, node)
            if is_mirrored:
                left, right = right, left
            splits.append(())
            position = len(splits)
            left_value = visit_node(left, 2 * position - 1)
            difference = visit_node(right, 2 * position) - left_value
            splits[position - 1] = node, feature, threshold, -HARD_SLOPE, mask, difference
            return left_value

        offset = visit_node(0, 0)
        if len(splits) > MAX_STORED_SPLITS:
            raise RuntimeError(
                f"Expected a tree of at most {MAX_STORED_SPLITS} splits; got {len(splits)}."
            )
        return offset, splits
