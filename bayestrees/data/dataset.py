"""The `Dataset` that likelihoods and terms are fitted to."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bayestrees.data.design import Design
from bayestrees.kernels.memory import allocate_matrix


@dataclass(frozen=True, eq=False)
class Dataset:
    """Distinct training rows. Arrays other than `features` have shape (row,)."""

    design: Design
    features: np.ndarray  # (feature, padded row) float32 design matrix
    target: np.ndarray  # the lower bound of a censored row
    weights: np.ndarray  # frequency weights
    exposure: np.ndarray | None = None
    upper_bounds: np.ndarray | None = None  # equal to `target` where a row is not censored

    @property
    def n_rows(self) -> int:
        return len(self.target)

    @property
    def link_offset(self) -> np.ndarray | float:
        return 0.0 if self.exposure is None else np.log(self.exposure)

    @cached_property
    def bins(self) -> np.ndarray:
        return self.design.quantize_matrix(self.features)

    def select_rows(self, rows: np.ndarray) -> Self:
        columns = self.features[:, : self.n_rows][:, rows]
        features = allocate_matrix(*columns.shape)
        features[:, : columns.shape[1]] = columns
        names = "target", "weights", "exposure", "upper_bounds"
        vectors = {name: getattr(self, name) for name in names}
        selected = {name: values[rows] for name, values in vectors.items() if values is not None}
        return replace(self, features=features, **selected)

    def compute_mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def compute_mean_and_sd(self, values: np.ndarray) -> tuple[float, float]:
        """The standard deviation is never 0."""
        if np.ptp(values) == 0:
            return float(values[0]), 1e-6 * max(abs(float(values[0])), 1.0)
        mean = self.compute_mean(values)
        unit = np.abs(values - mean).max()  # keeps the squares from overflowing
        return mean, float(unit * np.sqrt(self.compute_mean(((values - mean) / unit) ** 2)))

    def standardize_values(self, values: np.ndarray) -> np.ndarray:
        mean, sd = self.compute_mean_and_sd(values)
        return (values - mean) / sd
