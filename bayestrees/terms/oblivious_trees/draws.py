"""Stored oblivious trees as flat arrays, and their evaluation.

A tree is a list of rules and a table of leaves: bit j of a row's cell is whether the row satisfies
rule j. Rules read bins, which are the design matrix quantized to int16.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from bayestrees.data.design import Design
from bayestrees.kernels.compiler import ZERO, Record, entry_point, inline, kernel, row_kernel
from bayestrees.kernels.memory import allocate_matrix
from bayestrees.kernels.simd import (
    INT16_LANES,
    Int16x32,
    add_ints,
    is_greater,
    is_member,
    load_vector,
    mask_ints,
    multiply_high,
    store_vector,
)
from bayestrees.terms.base import ArrayReader, TermDraws

# A row satisfies a rule if the sum of (bin & missing_mask) * weight // 2**16 over both features
# exceeds the cut, or if the subset has a bit at the first feature's bin. No row satisfies the empty
# rule, which is all zeros. Files hold these records as raw bytes, so their layout is frozen.
RULE = np.dtype(
    [
        ("features", np.int32, (2,)),  # indices in the design matrix
        ("weights", np.int16, (2,)),
        ("cut", np.int16),
        ("missing_mask", np.int16),
        ("subset", np.uint32),
    ],
    align=True,
)
MISSING_LOW, MISSING_HIGH = -1, 32767  # masks that put a missing value below or above all others
AXIS_WEIGHT = 2**14  # of the only feature of an axis-aligned rule
MIN_DEPTH, MAX_DEPTH = 4, 10  # a tree's leaves fill whole SIMD vectors
MAX_LEAF, MAX_TREES = 32767, 2**16  # so that a sum of leaves fits an int32
# These trees have about this many times the splits of the soft trees, and an irrelevant column gets
# a few by chance. At this rate both terms contribute, and those few do not add up to one split.
RULES_PER_SPLIT = 25
_MAX_SCALAR_ROWS = 2  # so few rows are faster one at a time than as vectors
_BINS_PER_CUT = 2**16 // AXIS_WEIGHT


@inline
def project_row(rule: Record, bins: np.ndarray, row: int) -> int:
    """The value that the rule compares with its cut."""
    first = (bins[np.uint32(rule.features[0]), row] & rule.missing_mask) * rule.weights[0]
    second = (bins[np.uint32(rule.features[1]), row] & rule.missing_mask) * rule.weights[1]
    return (first >> 16) + (second >> 16)


@inline
def _set_cell_bit(cells: np.ndarray, vector: int, i: int, satisfied: Int16x32, bit: int) -> None:
    updated = add_ints(load_vector(cells, vector, i), mask_ints(satisfied, bit))
    store_vector(cells, vector, i, updated)


@row_kernel
def find_cells(
    rules: np.ndarray, bins: np.ndarray, start: int, stop: int, cells: np.ndarray, vector: int
) -> None:
    """Fill cells[vector, start:stop]."""
    for i in range(start, stop, INT16_LANES):
        store_vector(cells, vector, i, mask_ints(load_vector(cells, vector, i), 0))
    for level in range(len(rules)):
        rule, bit = rules[level], 1 << level
        feature, cut, mask, subset = rule.features[0], rule.cut, rule.missing_mask, rule.subset
        other, weight, other_weight = rule.features[1], rule.weights[0], rule.weights[1]
        if subset:
            for i in range(start, stop, INT16_LANES):
                codes = load_vector(bins, feature, i)
                _set_cell_bit(cells, vector, i, is_member(codes, subset), bit)
        elif other_weight:
            for i in range(start, stop, INT16_LANES):
                first = multiply_high(mask_ints(load_vector(bins, feature, i), mask), weight)
                second = multiply_high(mask_ints(load_vector(bins, other, i), mask), other_weight)
                _set_cell_bit(cells, vector, i, is_greater(add_ints(first, second), cut), bit)
        elif weight:
            last_bin = _BINS_PER_CUT * (cut + 1) - 1
            for i in range(start, stop, INT16_LANES):
                values = mask_ints(load_vector(bins, feature, i), mask)
                _set_cell_bit(cells, vector, i, is_greater(values, last_bin), bit)


@kernel
def _sum_leaves_by_row(
    rules: np.ndarray, leaves: np.ndarray, bins: np.ndarray, cells: np.ndarray, sums: np.ndarray
) -> None:
    """All cells are found before any leaf is loaded, so that the cache misses overlap."""
    for row in range(len(sums)):
        for tree in range(len(rules)):
            cell, tree_rules = 0, rules[tree]
            for level in range(len(tree_rules)):
                rule = tree_rules[level]
                in_subset = rule.subset >> (bins[np.uint32(rule.features[0]), row] & 31) & 1
                cell |= ((project_row(rule, bins, row) > rule.cut) | in_subset) << level
            cells[0, tree] = cell
        total = 0
        for tree in range(len(rules)):
            total += leaves[tree, np.uint16(cells[0, tree])]
        sums[row] = total


@row_kernel
def _sum_leaves_vectorized(
    rules: np.ndarray, leaves: np.ndarray, bins: np.ndarray, cells: np.ndarray, sums: np.ndarray
) -> None:
    """Four trees at a time, as loading and storing the sums costs more than a leaf does."""
    n_rows, n_unrolled = len(sums), len(rules) // 4 * 4
    sums[:] = 0
    for tree in range(0, n_unrolled, 4):
        for vector in range(4):
            find_cells(rules[tree + vector], bins, ZERO, n_rows, cells, vector)
        a, b, c, d = leaves[tree], leaves[tree + 1], leaves[tree + 2], leaves[tree + 3]
        for i in range(n_rows):
            pair = a[np.uint16(cells[0, i])] + b[np.uint16(cells[1, i])]
            sums[i] += pair + c[np.uint16(cells[2, i])] + d[np.uint16(cells[3, i])]
    for tree in range(n_unrolled, len(rules)):
        find_cells(rules[tree], bins, ZERO, n_rows, cells, ZERO)
        for i in range(n_rows):
            sums[i] += leaves[tree, np.uint16(cells[0, i])]


@entry_point
def _add_trees(
    draws: tuple[np.ndarray, ...],
    bins: np.ndarray,
    cells: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out` (draw, row). `cells` (4, max(row, tree)) and `sums` (row,) are scratch."""
    rules, leaves, units = draws
    for draw in range(len(units)):
        if len(sums) <= _MAX_SCALAR_ROWS:
            _sum_leaves_by_row(rules[draw], leaves[draw], bins, cells, sums)
        else:
            _sum_leaves_vectorized(rules[draw], leaves[draw], bins, cells, sums)
        for i in range(len(sums)):
            out[draw, i] += units[draw] * np.float32(sums[i])


@dataclass(frozen=True, eq=False)
class ObliviousDraws(TermDraws):
    tag = "oblivious_trees"
    array_fields: ClassVar = {"rules": "rules", "leaves": "leaves", "units": "units"}

    design: Design
    rules: np.ndarray  # (draw, tree, level) RULE
    leaves: np.ndarray  # (draw, tree, cell) int16
    units: np.ndarray  # (draw,) float32: the value of a leaf of 1

    def add_values(self, out: np.ndarray, features: np.ndarray, n_rows: int) -> None:
        cells = allocate_matrix(4, max(n_rows, self.rules.shape[1]), np.int16)
        bins, sums = self.design.quantize_matrix(features), np.empty(n_rows, np.int32)
        _add_trees((self.rules, self.leaves, self.units), bins, cells, sums, out)

    @cached_property
    def used_features(self) -> np.ndarray:
        """(draw, tree, level, 2): the features that each rule depends on, and otherwise -1."""
        is_used = self.rules["weights"] != 0
        is_used[..., 0] |= self.rules["subset"] != 0
        return np.where(is_used, self.rules["features"], -1)

    def count_splits(self, design: Design) -> np.ndarray:
        (n_draws, n_trees, _), (trees, columns) = self.rules.shape, self._list_column_uses()
        cells = trees // n_trees * design.n_columns + columns
        counts = np.bincount(cells, minlength=n_draws * design.n_columns)
        return counts.reshape(n_draws, -1) / RULES_PER_SPLIT

    def count_pairs(self, design: Design) -> np.ndarray:
        (n_draws, n_trees, depth), uses = self.rules.shape, self._list_column_uses()
        by_tree = sparse.csr_array(
            (np.ones(len(uses[0])), uses), (n_draws * n_trees, design.n_columns)
        )
        cooccurrences = (by_tree.T @ by_tree).toarray() - np.diag(by_tree.sum(axis=0))
        # Levels are unordered. In a random order, one is directly beneath another with p = 1/depth.
        return cooccurrences / depth / RULES_PER_SPLIT

    def restrict_to_features(self, is_included: np.ndarray) -> Self:
        is_needed = np.append(is_included, False)[self.used_features].any(axis=(2, 3))
        n_needed = is_needed.sum(axis=1).max()
        if 3 * n_needed > is_needed.shape[1]:  # too small a saving to pay for a second evaluation
            return self
        trees = np.arange(len(is_needed))[:, None], np.argsort(~is_needed, axis=1)[:, :n_needed]
        return replace(self, rules=self.rules[trees], leaves=self.leaves[trees])

    def compute_max_magnitude(self) -> float:
        return float(np.abs(self.units).max()) * MAX_LEAF

    def to_arrays(self) -> dict[str, np.ndarray]:
        return super().to_arrays() | {"shape": np.array(self.rules.shape[1:], np.int64)}

    @classmethod
    def from_arrays(cls, read_array: ArrayReader, n_draws: int, design: Design) -> Self:
        n_trees, depth = read_array("shape", np.int64, 2).tolist()
        if not (0 < n_trees < MAX_TREES and MIN_DEPTH <= depth <= MAX_DEPTH):
            raise ValueError(
                f"expected 0 < `n_trees` < {MAX_TREES} and {MIN_DEPTH} <= `depth` <= {MAX_DEPTH}; "
                f"got {n_trees} and {depth}"
            )
        rules = read_array("rules", RULE, n_draws, n_trees, depth)
        if (index := rules["features"].view(np.uint32).max()) >= len(design.features):
            raise ValueError(f"expected feature indices below {len(design.features)}; got {index}")
        leaves = read_array("leaves", np.int16, n_draws, n_trees, 1 << depth)
        return cls(design, rules, leaves, read_array("units", np.float32, n_draws))

    def _list_column_uses(self) -> tuple[np.ndarray, np.ndarray]:
        """For each use of a feature by a rule: the tree, over all draws, and the column."""
        # On a copy, so that the cached array does not stay with all of the posterior's draws.
        features = replace(self).used_features.reshape(-1, 2 * self.rules.shape[2])
        return np.nonzero(features >= 0)[0], self.design.feature_columns[features[features >= 0]]
