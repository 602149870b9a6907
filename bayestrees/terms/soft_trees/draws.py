"""Stored trees as flat arrays, and their evaluation.

A tree is a list of splits, parents first. Its j-th split (from 1) divides node `node` into the
nodes 2j - 1 (left) and 2j (right); the root is node 0. Each row reaches each node with a weight
between 0 and 1, and the tree adds `value` times the weight that a split sends right.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bayestrees.data.design import Design
from bayestrees.kernels.compiler import entry_point, inline, to_runtime_int
from bayestrees.kernels.memory import allocate_matrix
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    Float32x16,
    broadcast_scalar,
    extract_bits,
    load_vector,
    select_greater,
    store_vector,
)
from bayestrees.terms.base import ArrayReader, TermDraws

# Files hold these records as raw bytes, so their layout is frozen.
SPLIT = np.dtype(
    [
        ("node", np.int32),
        ("feature", np.int32),  # index in the design matrix
        ("cut", np.float32),  # on the feature's [0, 1] scale
        # 1 / bandwidth. Missing values always go left, so a negative slope, which sends low
        # values right, groups them with the high values.
        ("slope", np.float32),
        ("mask", np.uint32),  # bit c sends level c right; 0 for a numeric split
        ("value", np.float32),
    ],
    align=True,
)
MAX_STORED_SPLITS = 255  # in one tree
HARD_SLOPE = 2.0**100
SOFT, HARD, SUBSET = map(to_runtime_int, range(3))
# The smoothstep is 1/2 + u(3/4 - u²/4) for u in [-1, 1]. Scaling u by this saves a multiplication.
_EDGE = 0.25 ** (1 / 3)


@inline
def get_split_kind(slope: float, mask: int) -> int:
    return SUBSET if mask else HARD if abs(slope) >= HARD_SLOPE else SOFT


@inline
def compute_right_weight(
    kind: int, x: Float32x16, cut: float, slope: float, mask: int
) -> Float32x16:
    if kind == SUBSET:
        return extract_bits(mask, x)
    # A missing value is NaN, which fails each comparison and so goes left.
    if kind == HARD:
        return select_greater((x - cut) * slope, 0.0, 1.0, 0.0)
    u = (x - cut) * (slope * _EDGE)
    u = select_greater(u, -_EDGE, u, -_EDGE)
    u = select_greater(_EDGE, u, u, _EDGE)
    return 0.5 + u * (0.75 / _EDGE - u * u)


@entry_point
def _add_trees(
    splits: np.ndarray,
    sizes: np.ndarray,
    offsets: np.ndarray,
    features: np.ndarray,
    node_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out` (draw, row). `node_weights` (node, row) is scratch."""
    n_rows = features.shape[1]
    stop = position = 0
    for draw in range(len(sizes)):
        for i in range(0, n_rows, FLOAT_LANES):
            store_vector(out, draw, i, load_vector(out, draw, i) + offsets[draw])
        start, stop = stop, stop + sizes[draw]
        for index in range(start, stop):
            split = splits[index]
            node, feature, value = split.node, split.feature, split.value
            cut, slope, mask = split.cut, split.slope, split.mask
            kind = get_split_kind(slope, mask)
            position = position + 1 if node else 1
            is_last = index + 1 == stop or splits[index + 1].node == 0
            for i in range(0, n_rows, FLOAT_LANES):
                incoming = load_vector(node_weights, node, i) if node else broadcast_scalar(1.0)
                x = load_vector(features, feature, i)
                right = incoming * compute_right_weight(kind, x, cut, slope, mask)
                store_vector(out, draw, i, load_vector(out, draw, i) + value * right)
                if not is_last:
                    store_vector(node_weights, 2 * position - 1, i, incoming - right)
                    store_vector(node_weights, 2 * position, i, right)


@dataclass(frozen=True, eq=False)
class TreeDraws(TermDraws):
    """A split of node 0 starts a new tree."""

    tag = "trees"
    array_fields: ClassVar = {"splits": "splits", "sizes": "sizes", "offsets": "offsets"}

    splits: np.ndarray  # (split,) SPLIT, over all draws
    sizes: np.ndarray  # (draw,) int64: the number of splits
    offsets: np.ndarray  # (draw,) float32: the constant part

    def add_values(self, out: np.ndarray, features: np.ndarray, n_rows: int) -> None:
        n_nodes = 2 * min(self.sizes.max(initial=0), MAX_STORED_SPLITS) + 1
        node_weights = allocate_matrix(n_nodes, features.shape[1])
        _add_trees(self.splits, self.sizes, self.offsets, features, node_weights, out)

    def select_draws(self, mask: np.ndarray) -> Self:
        splits = self.splits.compress(np.repeat(mask, self.sizes))
        return type(self)(splits, self.sizes[mask], self.offsets[mask])

    def count_splits(self, design: Design) -> np.ndarray:
        n_draws, n_columns = len(self.sizes), design.n_columns
        cells = self.find_draws() * n_columns + design.feature_columns[self.splits["feature"]]
        return np.bincount(cells, minlength=n_draws * n_columns).reshape(n_draws, -1).astype(float)

    def count_pairs(self, design: Design) -> np.ndarray:
        counts = np.zeros((design.n_columns,) * 2)
        columns, parents = design.feature_columns[self.splits["feature"]], self.find_parents()
        np.add.at(counts, (columns[parents >= 0], columns[parents[parents >= 0]]), 1)
        return counts

    def find_draws(self) -> np.ndarray:
        """For each split, the index of its draw."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def find_roots(self) -> np.ndarray:
        """For each split, the index of the first split of its tree."""
        indices = np.arange(len(self.splits))
        return np.maximum.accumulate(np.where(self.splits["node"] == 0, indices, 0))

    def find_parents(self) -> np.ndarray:
        """For each split, the index of its parent split, or -1 at a root."""
        nodes = self.splits["node"]
        return np.where(nodes > 0, self.find_roots() + (nodes - 1) // 2, -1)

    def compute_max_magnitude(self) -> float:
        has_finite_rules = all(np.isfinite(self.splits[name]).all() for name in ("cut", "slope"))
        values = np.append(self.splits["value"], self.offsets)
        return np.abs(values).max() if has_finite_rules else np.nan

    @classmethod
    def from_arrays(cls, read_array: ArrayReader, n_draws: int, design: Design) -> Self:
        splits, sizes = read_array("splits", SPLIT, -1), read_array("sizes", np.int64, n_draws)
        if not (((sizes >= 0) & (sizes <= len(splits))).all() and sizes.sum() == len(splits)):
            raise ValueError(f"expected draws with {len(splits)} splits in all; got {sizes.sum()}")
        draws = cls(splits, sizes, read_array("offsets", np.float32, n_draws))
        draws.validate_indices(len(design.features))
        return draws

    def validate_indices(self, n_features: int) -> None:
        nodes, features = (self.splits[name].astype(np.uint32) for name in ("node", "feature"))
        n_earlier = np.arange(len(nodes)) - self.find_roots()
        first_nodes = nodes[(self.sizes.cumsum() - self.sizes)[self.sizes > 0]]
        if first_nodes.any() or ((n_earlier >= MAX_STORED_SPLITS) | (nodes > 2 * n_earlier)).any():
            raise ValueError("a split divides a node that its tree does not have")
        if (features >= n_features).any():
            raise ValueError(f"expected feature indices below {n_features}; got {features.max()}")
