"""Variance trees: a product of hard trees that scales each row's noise precision.

This is heteroscedastic BART (Pratola et al., 2020). It runs the soft trees' sampler with gamma
leaves, whose logarithms are stored, so its draws are a sum of trees like any other.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from bayestrees.kernels.compiler import Record
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.simd import FLOAT_LANES, load_vector, select_greater, store_vector
from bayestrees.terms.base import TermOptions
from bayestrees.terms.rows import PRECISION_FACTOR, SCRATCH, SQUARED_RESIDUAL
from bayestrees.terms.soft_trees.term import SoftTrees

N_TREES, LOG_PRECISION_SD = 10, 0.5


@StepKernel
def _save_squared_residuals(rng: Generator, work: Any, context: Record, rows: np.ndarray) -> None:
    for i in range(0, rows.shape[1], FLOAT_LANES):
        store_vector(rows, SCRATCH, i, load_vector(rows, SQUARED_RESIDUAL, i))


@StepKernel
def _update_precision_factor(rng: Generator, work: Any, context: Record, rows: np.ndarray) -> None:
    """The trees have multiplied SQUARED_RESIDUAL by their change, which is recovered from it."""
    for i in range(0, rows.shape[1], FLOAT_LANES):
        previous = load_vector(rows, SCRATCH, i)
        ratio = select_greater(
            previous, 0.0, load_vector(rows, SQUARED_RESIDUAL, i) / previous, 1.0
        )
        store_vector(rows, PRECISION_FACTOR, i, load_vector(rows, PRECISION_FACTOR, i) * ratio)


@dataclass(frozen=True)
class VarianceTrees(SoftTrees):
    """`leaf_sd` ** -2 is the shape of the leaves' gamma prior, whose mean is 1."""

    is_variance, is_reversible = True, False
    report_scale_prior = rescale_state = None

    @classmethod
    def configure(cls, options: TermOptions) -> Self | None:
        leaf_sd = LOG_PRECISION_SD / np.sqrt(N_TREES)
        return cls(N_TREES, 0.0, options.sparse, leaf_sd) if options.varying_noise else None

    def list_update_kernels(self) -> list[StepKernel | None]:
        return [_save_squared_residuals, *super().list_update_kernels(), _update_precision_factor]

    def estimate_cost(self, n_rows: int) -> float:
        return 0.0  # they are few, and not updated in every sweep

    def count_moves(self, state: Any) -> dict[str, np.ndarray]:
        return {}
