"""The design matrix: encoded columns as the float32 features that terms read."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from bayestrees.kernels.memory import allocate_matrix

if TYPE_CHECKING:  # kernels are cached under a hash of their imports, and use nothing of it
    from bayestrees.data.schema import Schema

# Numeric features are multiples of this, so a hard cut can always fall strictly between two.
GRID_SPACING = 2.0**-22
# A subset of levels is a 32-bit mask. This code stands for every level outside the feature.
OTHER_CODE = 31
MAX_BIN, MISSING_BIN = 32766, -1  # a numeric feature's bins start at 0; a level's bin is its code
_KNOT_QUANTILES = np.linspace(0, 1, 17)
_KOLMOGOROV_CRITICAL_VALUE = 1.36  # at 5%: within it, ranks differ from values by chance alone


@dataclass(frozen=True)
class Feature:
    """A column's value scaled to [0, 1], or the index of its level among up to 31 levels."""

    column: int
    knots: np.ndarray  # increasing numeric values; or level codes, with NaN for a missing value
    scaled_knots: np.ndarray  # empty for levels

    @property
    def n_levels(self) -> int:
        """0 if numeric. A missingness indicator is a feature of its own, with one level."""
        return 0 if len(self.scaled_knots) else len(self.knots)

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        if not self.n_levels:
            scaled = np.interp(values, self.knots, self.scaled_knots)
            return np.rint(scaled / GRID_SPACING) * GRID_SPACING
        index = np.minimum(np.searchsorted(self.knots, values), self.n_levels - 1)
        level = self.knots[index]
        return np.where((level == values) | (np.isnan(level) & np.isnan(values)), index, OTHER_CODE)


@dataclass(frozen=True)
class Design:
    """The features of every column that is not constant, in column order."""

    n_columns: int
    features: tuple[Feature, ...]

    @classmethod
    def learn(
        cls, schema: Schema, encoded: np.ndarray, weights: np.ndarray, excluded: int | None = None
    ) -> Self:
        features = []
        for index, column in enumerate(schema.columns):
            if index == excluded:
                continue
            if column.kind == "category":
                features += build_level_features(index, encoded[:, index])
            else:
                features += _build_numeric_features(index, encoded[:, index], weights)
        # Trees need at least one feature, so a table of constants gets a constant one.
        return cls(len(schema.columns), tuple(features or [Feature(0, np.zeros(1), np.zeros(1))]))

    @cached_property
    def feature_columns(self) -> np.ndarray:
        return np.array([feature.column for feature in self.features])

    @cached_property
    def level_counts(self) -> np.ndarray:
        """By feature; 0 for a numeric one."""
        return np.array([feature.n_levels for feature in self.features])

    @cached_property
    def feature_ranges(self) -> np.ndarray:
        """(column with features, 2): the index of its first feature, and the feature count."""
        _, *ranges = np.unique(self.feature_columns, return_index=True, return_counts=True)
        return np.column_stack(ranges)

    def build_matrix(self, encoded: np.ndarray) -> np.ndarray:
        """(feature, padded row) float32. Padding rows are 0."""
        matrix = allocate_matrix(len(self.features), len(encoded))
        for vector, feature in zip(matrix, self.features, strict=True):
            vector[: len(encoded)] = feature.transform_values(encoded[:, feature.column])
        return matrix

    def quantize_matrix(self, features: np.ndarray) -> np.ndarray:
        """(feature, padded row) int16 bins of a design matrix."""
        bins = allocate_matrix(len(features), features.shape[1], np.int16)
        scaled = features * np.where(self.level_counts, np.float32(1), np.float32(MAX_BIN))[:, None]
        bins[:, : features.shape[1]] = np.fmax(scaled, MISSING_BIN, out=scaled)
        return bins


def build_level_features(column: int, codes: np.ndarray) -> list[Feature]:
    levels = np.unique(codes)
    if len(levels) < 2:
        return []
    chunks = np.array_split(levels, -(-len(levels) // OTHER_CODE))
    return [Feature(column, chunk, np.empty(0)) for chunk in chunks]


def _build_numeric_features(column: int, values: np.ndarray, weights: np.ndarray) -> list[Feature]:
    is_present = ~np.isnan(values)
    distinct, inverse = np.unique(values[is_present], return_inverse=True)
    features = []
    if len(distinct) > 1:
        mass = np.bincount(inverse, weights[is_present])
        rank, linear = _scale_to_unit(np.cumsum(mass) - mass / 2), _scale_to_unit(distinct)
        # Few knots keep the map smooth, where exact ranks would add sampling noise.
        knots = np.unique(np.searchsorted(rank, _KNOT_QUANTILES))
        is_uniform = np.abs(rank - linear).max() < _KOLMOGOROV_CRITICAL_VALUE / np.sqrt(mass.sum())
        scaled = linear if is_uniform else (rank + linear) / 2
        features.append(Feature(column, distinct[knots], scaled[knots]))
    if is_present.any() and not is_present.all():
        features.append(Feature(column, np.array([np.nan]), np.empty(0)))
    return features


def _scale_to_unit(increasing: np.ndarray) -> np.ndarray:
    return (increasing - increasing[0]) / (increasing[-1] - increasing[0])
