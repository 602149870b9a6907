"""Novelty detection: whether the training data support a new row. No training row is retained.

Tree intervals stay narrow outside the support, so interval width cannot detect such rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayestrees.data.schema import UNSEEN, Schema
from bayestrees.gate.reasons import Mask, Reason, ReasonMasks
from bayestrees.validation.duplicates import find_rare_rows, hash_rounded_rows

HOLE_DTYPE = np.dtype([("column", "i4"), ("start", "f8"), ("end", "f8")])
_MIN_WEIGHT = 0.05  # a row is flagged if its anomalous columns have this combined weight
_FALSE_POSITIVE_RATE = 0.005  # the target of each check, over all relevant columns
_MIN_MATCH_RATIO, _MIN_RARE_FRACTION = 0.85, 0.3  # for recognizing a sample of the training rows

_MIN_Z_SCORE = 1.3  # an effect over its posterior standard deviation; noise stays near 0.5
# Noise can reach an influence of 0.3 in a small classifier. The discount is not zero, because
# collinear columns all have low z-scores.
_INSIGNIFICANT_DISCOUNT = 1 / 7
_MAX_CLOSED_SET_LEVELS = 10  # so few levels are a closed set, in which a new level always matters

# A value is supported if two training values lie within a radius of it. As a fraction of the
# column's spread, the radius is at least max(_MIN_RADIUS, _SMALL_SAMPLE_RADIUS / sqrt(n_rows)).
_MIN_RADIUS, _SMALL_SAMPLE_RADIUS = 0.1, 2.0
_RADIUS_MULTIPLIERS = 1.5 ** np.arange(4)
_DATE_MARGIN = 0.01  # trees cannot extrapolate a trend, so support ends soon after the last date

N_BINS = 64
_MIN_JOINT_ROWS, _MAX_JOINT_COLUMNS = 50, 10
_BLOCK_ROWS = 4096
_N_PROBES = 500  # synthetic rows, drawn from the product of the marginal distributions

NODE_DTYPE = np.dtype([("column", "i2"), ("cut", "i2"), ("child", "i4", 2), ("support", "f4")])
N_TREES, _TREES_PER_BATCH = 24, 8
_MAX_FOREST_ROWS, _MAX_DEPTH, _MIN_LEAF_ROWS = 3000, 14, 5
_IN_BAG_FRACTION = 0.7  # the out-of-bag rows estimate the support of a new in-distribution row
_MAX_RATIO_TO_MEDIAN = 0.6  # caps `min_support`, so that sampling noise flags almost no row

_N_GRIDS, _MAX_GRID_ROWS = 24, 10_000
_CELL_WIDTHS = (2, 3, 5, 8, 12, 18, 26)  # in bins
_MIN_GRID_RECALL = 0.3  # the fraction of probes that the grids must detect and the forest miss


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """The support of the training data, in the columns that a model depends on."""

    schema: Schema
    weights: NDArray  # (column,)
    bounds: NDArray  # (column, 2): the minimum and maximum supported value; NaN for a category
    holes: NDArray  # of HOLE_DTYPE: unsupported intervals within the bounds
    joint_support: JointSupport | None
    row_hashes: NDArray[np.uint32]  # of the rare training rows, and of the entire table
    rare_fraction: float  # of the training rows

    @classmethod
    def fit(cls, schema: Schema, encoded: NDArray, weights: NDArray) -> Self:
        """Estimate the support of the encoded training rows."""
        is_relevant = weights >= _MIN_WEIGHT
        rate_per_column = _FALSE_POSITIVE_RATE / max(int(is_relevant.sum()), 1)
        bounds, holes = np.full((len(weights), 2), np.nan), []
        for i, column in enumerate(schema.columns):
            if column.kind == "category":
                continue
            intervals = estimate_support(encoded[:, i], column.kind == "date", rate_per_column)
            if len(intervals):
                bounds[i] = intervals[0, 0], intervals[-1, 1]
            if is_relevant[i]:
                holes += [(i, *hole) for hole in intervals.ravel()[1:-1].reshape(-1, 2)]
        hashes, is_rare = hash_rounded_rows(encoded), find_rare_rows(encoded)
        columns = np.argsort(-weights, kind="stable")[: min(is_relevant.sum(), _MAX_JOINT_COLUMNS)]
        joint = JointSupport.fit(encoded[np.unique(hashes, return_index=True)[1]], columns)
        row_hashes = np.unique(np.append(hashes[is_rare], hashes.sum()).astype(np.uint32))
        hole_array = np.array(holes, HOLE_DTYPE)
        return cls(schema, weights, bounds, hole_array, joint, row_hashes, float(is_rare.mean()))

    @classmethod
    def from_schema_ranges(cls, schema: Schema, weights: NDArray) -> Self:
        """A detector that checks only each column's range, extended by 20% at either end."""
        low, high = np.array([(column.low, column.high) for column in schema.columns]).T
        margin = 0.2 * high - 0.2 * low
        bounds = np.column_stack([low - margin, high + margin])
        return cls(schema, weights, bounds, np.empty(0, HOLE_DTYPE), None, np.empty(0, "u4"), 0.0)

    def detect_novelty(self, encoded: NDArray, check_joint: bool = True) -> ReasonMasks:
        """Run every check, or all but the joint support check."""
        is_category, had_missing = self._column_masks
        is_missing, hole_values = np.isnan(encoded), encoded[:, self.holes["column"]]

        def exceeds_min_weight(is_anomalous: Mask) -> Mask:
            # Weights add in quadrature, so many irrelevant columns do not flag a row.
            return np.einsum("rc,c->r", is_anomalous, np.square(self.weights)) >= _MIN_WEIGHT**2

        is_outside = (encoded < self.bounds[:, 0]) | (encoded > self.bounds[:, 1])
        is_empty = is_missing.all(axis=1)
        masks = {
            Reason.OUT_OF_RANGE: exceeds_min_weight(is_outside),
            Reason.UNSEEN_CATEGORY: exceeds_min_weight((encoded == UNSEEN) & is_category),
            Reason.UNEXPECTED_MISSING: exceeds_min_weight(is_missing & ~had_missing) | is_empty,
        }
        in_hole = (self.holes["start"] < hole_values) & (hole_values < self.holes["end"])
        is_unfamiliar = in_hole.any(axis=1)
        if check_joint and self.joint_support:
            is_flagged = np.any(list(masks.values()), axis=0)
            is_unfamiliar |= self.joint_support.find_unsupported(encoded) & ~is_flagged
        return masks | {Reason.UNFAMILIAR: is_unfamiliar}

    def find_training_rows(self, encoded: NDArray) -> Mask:
        """Mask the rows that match a rare training row.

        All rows are masked if they are the training table, or match as often as a sample of it.
        """
        hashes = hash_rounded_rows(encoded)
        matches = np.isin(np.append(hashes, hashes.sum()).astype(np.uint32), self.row_hashes)
        min_match_rate = _MIN_MATCH_RATIO * max(self.rare_fraction, _MIN_RARE_FRACTION)
        return matches[:-1] | matches[-1] | (matches[:-1].mean() >= min_match_rate)

    def get_last_dates(self) -> dict[str, np.datetime64]:
        """The last supported day of each relevant date column."""
        return {
            column.name: np.datetime64(int(self.bounds[i, 1]), "D")
            for i, column in enumerate(self.schema.columns)
            if column.kind == "date" and self.weights[i] >= _MIN_WEIGHT
        }

    @cached_property
    def _column_masks(self) -> Mask:
        columns = self.schema.columns
        return np.array([(column.kind == "category", column.has_missing) for column in columns]).T


@dataclass(frozen=True, eq=False)
class DensityRatioForest:
    """Trees that separate training rows from column-permuted rows (Breiman's unsupervised forest).

    A row's support is the fraction of real rows in its leaves: about 0.5 where columns are
    independent, and near 0 where only permuted rows fall.
    """

    nodes: NDArray  # of NODE_DTYPE, with the roots first; a leaf is its own child
    min_support: float

    @classmethod
    def fit(cls, bins: NDArray, rng: np.random.Generator) -> Self:
        """Fit to distinct, binned training rows in random order."""
        from sklearn.tree import ExtraTreeRegressor

        rows = bins[:_MAX_FOREST_ROWS].astype(np.float32)
        trees, oob_sums, oob_counts = [], np.zeros(len(rows)), np.zeros(len(rows))
        for seed in range(N_TREES):
            in_bag = rng.random(len(rows)) < _IN_BAG_FRACTION
            X = np.vstack([rows[in_bag], rng.permuted(rows[in_bag], axis=0)])
            regressor = ExtraTreeRegressor(
                max_depth=_MAX_DEPTH, min_samples_leaf=_MIN_LEAF_ROWS, random_state=seed
            )
            trees.append(regressor.fit(X, np.repeat([1.0, 0.0], in_bag.sum())).tree_)
            oob_sums[~in_bag] += trees[-1].predict(rows[~in_bag]).ravel()
            oob_counts += ~in_bag
        support = oob_sums[oob_counts >= 3] / oob_counts[oob_counts >= 3]
        quantile, median = np.quantile(support, [_FALSE_POSITIVE_RATE, 0.5], method="lower")
        return cls(_flatten_trees(trees), float(min(quantile, _MAX_RATIO_TO_MEDIAN * median)))

    def find_unsupported(self, bins: NDArray) -> Mask:
        deficit = np.full(len(bins), self.min_support * N_TREES)
        column, child, cut = (self.nodes[name] for name in ("column", "child", "cut"))
        for node in np.arange(N_TREES).reshape(-1, _TREES_PER_BATCH, 1):
            rows = np.flatnonzero(deficit > 0)  # most rows reach `min_support` in the first batch
            if not len(rows):
                break
            for _ in range(_MAX_DEPTH):
                node = child[node, (bins[rows, column[node]] > cut[node]).view(np.int8)]
            deficit[rows] -= self.nodes["support"][node].sum(axis=0, dtype=np.float64)
        return deficit > 0


@dataclass(frozen=True, eq=False)
class OccupancyGrids:
    """Shifted grids that detect a new entity, where a model may have memorized the old ones.

    They apply if nearly every training row has close neighbors. A row's support is the number of
    grids in which its cell holds a training row.
    """

    hashes: NDArray[np.uint32]  # of the occupied cells, sorted
    cell_width: int
    min_support: int

    @classmethod
    def fit(cls, bins: NDArray, probes: NDArray) -> Self | None:
        """The grids that best separate distinct, binned training rows from `probes`, if any do."""
        best_grids, best_count = None, _MIN_GRID_RECALL * _N_PROBES
        for cell_width in _CELL_WIDTHS if len(probes) >= best_count else ():
            cells = _hash_cells(bins[:_MAX_GRID_ROWS], cell_width)
            hashes, inverse, counts = np.unique(cells, return_inverse=True, return_counts=True)
            support = (counts[inverse] > 1).sum(axis=1)  # a row does not support itself
            min_support = int(np.quantile(support, _FALSE_POSITIVE_RATE, method="lower"))
            grids = cls(hashes, cell_width, min_support)
            if (n_detected := int(grids.find_unsupported(probes).sum())) > best_count:
                best_grids, best_count = grids, n_detected
        return best_grids

    def find_unsupported(self, bins: NDArray) -> Mask:
        cells = _hash_cells(bins, self.cell_width)
        nearest = self.hashes.take(np.searchsorted(self.hashes, cells), mode="clip")
        return (nearest == cells).sum(axis=1) < self.min_support


@dataclass(frozen=True, eq=False)
class JointSupport:
    """Detects new combinations of values: coarsely by the forest, finely by the optional grids."""

    columns: NDArray[np.int64]
    bin_edges: NDArray  # (column, N_BINS), sorted
    forest: DensityRatioForest
    grids: OccupancyGrids | None

    @classmethod
    def fit(cls, distinct: NDArray, columns: NDArray[np.int64]) -> Self | None:
        """Fit to `columns` of the distinct training rows; None if either are too few."""
        if len(columns) < 2 or len(distinct) < _MIN_JOINT_ROWS:
            return None
        rng = np.random.default_rng(0)
        rows = rng.permutation(distinct[:, columns])
        bin_edges = np.array([_compute_bin_edges(values) for values in rows.T])
        bins = _bin_rows(rows, bin_edges)
        forest = DensityRatioForest.fit(bins, rng)
        probes = np.column_stack([rng.choice(values, _N_PROBES) for values in bins.T])
        grids = OccupancyGrids.fit(bins, probes[~forest.find_unsupported(probes)])
        return cls(columns, bin_edges, forest, grids)

    def find_unsupported(self, encoded: NDArray) -> Mask:
        is_unsupported = np.zeros(len(encoded), dtype=bool)
        for start in range(0, len(encoded), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            bins = _bin_rows(encoded[block, self.columns], self.bin_edges)
            is_unsupported[block] = self.forest.find_unsupported(bins)
            if self.grids:
                is_unsupported[block] |= self.grids.find_unsupported(bins)
        return is_unsupported


def compute_column_weights(schema: Schema, influence: NDArray, z_scores: NDArray) -> NDArray:
    """Each column's influence, discounted if its effect is not distinguishable from zero."""
    is_closed_set = [0 < len(column.levels) <= _MAX_CLOSED_SET_LEVELS for column in schema.columns]
    is_significant = (z_scores >= _MIN_Z_SCORE) | is_closed_set
    return np.where(is_significant, influence, _INSIGNIFICANT_DISCOUNT * influence)


def estimate_support(values: NDArray, is_date: bool, false_positive_rate: float) -> NDArray:
    """(interval, 2): one column's supported intervals, sorted. A single outlier supports none."""
    values = np.sort(values[~np.isnan(values)])
    levels, n_rows = np.unique(values), len(values)
    if len(levels) < 2:
        return np.repeat(levels, 2).reshape(-1, 2)
    # arcsinh is linear in the bulk and logarithmic in the tails, where values are sparse.
    low, center, high = np.quantile(levels / 2, [0.25, 0.5, 0.75])
    scale = max(high - low, np.finfo(np.float64).tiny)
    with np.errstate(over="ignore"):
        scaled = np.arcsinh(np.nan_to_num((values / 2 - center) / scale))
    n_trimmed = min(max(n_rows // 100, 1), (n_rows - 2) // 2)
    spread = scaled[-1 - n_trimmed] - scaled[n_trimmed] or scaled[-1] - scaled[0]
    padded = np.pad(scaled, 2, constant_values=(-np.inf, np.inf))
    distances = np.abs([padded[offset : offset + n_rows] - scaled for offset in (0, 1, 3, 4)])
    second_nearest = np.sort(distances, axis=0)[1]
    radii = _RADIUS_MULTIPLIERS * spread * max(_MIN_RADIUS, _SMALL_SAMPLE_RADIUS / np.sqrt(n_rows))
    # Values that even the largest radius excludes are outliers, and do not increase the radius.
    excluded = (second_nearest > radii[:, None]).mean(axis=1)
    radius = radii[np.argmax(excluded - excluded[-1] <= false_positive_rate)]

    pairs = np.flatnonzero(np.diff(scaled) <= 2 * radius)
    starts, ends = scaled[pairs + 1] - radius, scaled[pairs] + radius
    disjoint = starts[1:] > ends[:-1]
    merged = np.column_stack([starts[np.append(True, disjoint)], ends[np.append(disjoint, True)]])
    with np.errstate(over="ignore"):
        intervals = np.nan_to_num(2 * (center + scale * np.sinh(merged)))
    if is_date:
        latest = values[pairs[-1] + 1]
        intervals[-1, 1] = latest + _DATE_MARGIN * (latest - values[pairs[0]])
    return intervals


def _flatten_trees(trees: list) -> NDArray:
    nodes = np.zeros(sum(tree.node_count for tree in trees), NODE_DTYPE)
    next_index = len(trees)
    for root, tree in enumerate(trees):
        indices = np.append(root, next_index + np.arange(tree.node_count - 1))
        next_index += tree.node_count - 1
        children = np.column_stack([tree.children_left, tree.children_right])
        nodes["child"][indices] = np.where(children < 0, indices[:, None], indices[children])
        nodes["column"][indices] = np.maximum(tree.feature, 0)
        nodes["cut"][indices] = tree.threshold
        nodes["support"][indices] = tree.value.ravel()
    return nodes


def _hash_cells(bins: NDArray, cell_width: int) -> NDArray[np.uint32]:
    """(row, grid): a hash of the cell that holds the row."""
    salts = pd.util.hash_array(np.arange(1, 1 + _N_GRIDS * bins.shape[1])).reshape(_N_GRIDS, -1)
    shifts = ((salts >> np.uint64(32)) % np.uint64(cell_width)).astype(np.uint8)
    coordinates = (bins[:, None] + shifts) // np.uint8(cell_width) + np.uint8(1)
    return np.einsum("rgc,gc->rg", coordinates, salts.astype(np.uint32))


def _bin_rows(rows: NDArray, edges: NDArray) -> NDArray[np.uint8]:
    return np.column_stack(list(map(np.searchsorted, edges, rows.T, strict=True))).astype(np.uint8)


def _compute_bin_edges(values: NDArray) -> NDArray:
    """Midpoints between quantiles, repeated to fill the bins. NaN sorts after the last edge."""
    values = values[~np.isnan(values)]
    levels = np.unique(values)
    if len(levels) > N_BINS:
        levels = np.unique(np.quantile(values, np.linspace(0, 1, N_BINS)))
    midpoints = np.append(levels[:-1] / 2 + levels[1:] / 2, np.inf)
    return midpoints[np.arange(N_BINS) * len(midpoints) // N_BINS]
