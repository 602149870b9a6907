"""The example of `docs/terms.md`: one coefficient on the first feature, with a normal prior."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.random import Generator

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import Design
from bayestrees.kernels.compiler import Record
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.terms.base import ArrayReader, Term, TermDraws, TermOptions
from bayestrees.terms.rows import PRECISION, RESIDUAL


def compute_covariate(features: np.ndarray) -> np.ndarray:
    """(padded row,): the first feature mapped from [0, 1] to [-1, 1], or 0 where it is missing."""
    return np.nan_to_num(2 * features[0] - 1)


@dataclass(frozen=True, eq=False)
class LinearDraws(TermDraws):
    tag = "linear"
    array_fields: ClassVar = {"coefficients": "coefficients"}

    coefficients: np.ndarray  # (draw,) float32

    def add_values(self, out: np.ndarray, features: np.ndarray, n_rows: int) -> None:
        out += np.outer(self.coefficients, compute_covariate(features))

    def count_splits(self, design: Design) -> np.ndarray:
        counts = np.zeros((len(self.coefficients), design.n_columns))
        counts[:, design.feature_columns[0]] = 1
        return counts

    @classmethod
    def from_arrays(cls, read_array: ArrayReader, n_draws: int, design: Design) -> Self:
        return cls(read_array("coefficients", np.float32, n_draws))


class LinearState(NamedTuple):
    coefficient: np.ndarray  # (1,)


class LinearWorkspace(NamedTuple):
    state: LinearState
    prior_precision: np.ndarray  # (1,): a workspace holds no scalars
    covariate: np.ndarray  # (padded row,)
    buffer: np.ndarray  # (draw,)


@StepKernel
def _apply_state(_: Generator, work: LinearWorkspace, context: Record, rows: np.ndarray) -> None:
    for i in range(context.n_rows):
        rows[RESIDUAL, i] -= work.state.coefficient[0] * work.covariate[i]


@StepKernel
def _update_state(rng: Generator, work: LinearWorkspace, context: Record, rows: np.ndarray) -> None:
    """A single Gibbs update satisfies detailed balance, so it ignores `context.is_reversed`."""
    previous, precision, weighted_sum = work.state.coefficient[0], work.prior_precision[0], 0.0
    for i in range(context.n_rows):
        x = work.covariate[i]
        precision += rows[PRECISION, i] * x * x
        weighted_sum += rows[PRECISION, i] * x * (rows[RESIDUAL, i] + previous * x)
    coefficient = weighted_sum / precision + rng.standard_normal() / math.sqrt(precision)
    work.state.coefficient[0] = coefficient
    for i in range(context.n_rows):
        rows[RESIDUAL, i] -= (coefficient - previous) * work.covariate[i]


@StepKernel
def _record_draw(_: Generator, work: LinearWorkspace, context: Record, rows: np.ndarray) -> None:
    work.buffer[context.draw_index] = work.state.coefficient[0]


@dataclass(frozen=True)
class LinearTerm(Term[LinearState, LinearWorkspace]):
    draws_type, is_reversible = LinearDraws, True
    apply_state, update_state, record_draw = _apply_state, _update_state, _record_draw

    prior_sd: float

    @classmethod
    def configure(cls, options: TermOptions) -> Self | None:
        is_numeric = not options.design.features[0].n_levels
        return cls(options.prior_sd) if is_numeric and not options.is_classic else None

    def initialize_state(self, dataset: Dataset) -> LinearState:
        return LinearState(np.zeros(1))

    def create_workspace(
        self, state: LinearState, dataset: Dataset, max_draws: int
    ) -> LinearWorkspace:
        prior_precision, buffer = np.array([self.prior_sd**-2]), np.empty(max_draws, np.float32)
        return LinearWorkspace(state, prior_precision, compute_covariate(dataset.features), buffer)

    def read_draws(self, workspace: LinearWorkspace, n_draws: int, design: Design) -> LinearDraws:
        return LinearDraws(workspace.buffer[:n_draws])
