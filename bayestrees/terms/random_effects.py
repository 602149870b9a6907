"""Random effects: a normal effect for each level of a category with more than 31 levels.

Trees separate such levels a few at a time. Here all effects are sampled at once with partial
pooling, and each column's variance is sampled with its effects integrated out.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.random import Generator

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import OTHER_CODE, Design
from bayestrees.kernels.compiler import Record, inline, row_kernel
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.variates import accept_metropolis
from bayestrees.terms.base import ArrayReader, Term, TermDraws, TermOptions
from bayestrees.terms.rows import PRECISION, RESIDUAL, add_scale_prior

# A column's variance is scaled inverse chi-square: nearly flat in its logarithm above PRIOR_SD².
PRIOR_SD, PRIOR_DOF, MAX_SD = 0.02, 1.0, 30.0
_INITIAL_SD, _N_VARIANCE_PROPOSALS = 0.2, 3
_SD_PER_SPLIT = 0.1  # a typical split accounts for about as much as effects with this sd


@dataclass(frozen=True, eq=False)
class LevelIndexer:
    """Maps levels to effects: a column's levels in order, then one effect for all unseen levels."""

    design: Design

    @cached_property
    def columns(self) -> np.ndarray:
        return np.flatnonzero(self._level_counts > OTHER_CODE)

    @cached_property
    def starts(self) -> np.ndarray:
        """(column + 1,): the index of each column's first effect, then the number of effects."""
        return np.cumsum([0, *(self._level_counts[self.columns] + 1)])

    @cached_property
    def _level_counts(self) -> np.ndarray:
        return np.bincount(self.design.feature_columns, self.design.level_counts).astype(np.int64)

    def find_indices(self, features: np.ndarray) -> np.ndarray:
        """(column, padded row) int32, from a design matrix."""
        indices = np.empty((len(self.columns), features.shape[1]), np.int32)
        for i, column in enumerate(self.columns):
            is_of_column = self.design.feature_columns == column
            codes, sizes = features[is_of_column], self.design.level_counts[is_of_column]
            code, first_level = codes.min(axis=0), (sizes.cumsum() - sizes)[codes.argmin(axis=0)]
            level = np.where(code == OTHER_CODE, sizes.sum(), first_level + code)
            indices[i] = self.starts[i] + level
        return indices


@dataclass(frozen=True, eq=False)
class RandomEffectDraws(TermDraws):
    tag = "random_effects"
    array_fields: ClassVar = {"effects": "effects"}

    indexer: LevelIndexer
    effects: np.ndarray  # (draw, effect) float16

    def add_values(self, out: np.ndarray, features: np.ndarray, n_rows: int) -> None:
        for indices in self.indexer.find_indices(features):
            out += self.effects.take(indices, axis=1)

    def count_splits(self, design: Design) -> np.ndarray:
        counts = np.zeros((len(self.effects), design.n_columns))
        by_column = np.split(self.effects, self.indexer.starts[1:-1], axis=1)
        for column, effects in zip(self.indexer.columns, by_column, strict=True):
            counts[:, column] = effects.var(axis=1, dtype=np.float32) / _SD_PER_SPLIT**2
        return counts

    @classmethod
    def from_arrays(cls, read_array: ArrayReader, n_draws: int, design: Design) -> Self:
        indexer = LevelIndexer(design)
        if not len(indexer.columns):
            raise ValueError(f"expected a category of over {OTHER_CODE} levels for random effects")
        return cls(indexer, read_array("effects", np.float16, n_draws, indexer.starts[-1]))


class RandomEffectState(NamedTuple):
    effects: np.ndarray  # (effect,)
    variances: np.ndarray  # (column,)


class RandomEffectWorkspace(NamedTuple):
    state: RandomEffectState
    indices: np.ndarray  # (column, row) int32, into `effects`
    starts: np.ndarray  # as in `LevelIndexer`
    sums: np.ndarray  # (effect, 2) scratch: precision * residual, and precision
    buffer: np.ndarray  # (draw, effect)


@inline
def _compute_prior_rate(variance: float) -> float:
    """The rate of the gamma prior on a column's precision, times that precision."""
    return PRIOR_DOF * PRIOR_SD * PRIOR_SD / variance / 2


@row_kernel
def _compute_log_density(variance: float, sums: np.ndarray) -> float:
    """The marginal posterior of log(`variance`)."""
    density = -PRIOR_DOF * math.log(variance) - 2 * _compute_prior_rate(variance)
    for k in range(len(sums)):
        inflation = 1 + variance * sums[k, 1]
        density += variance * sums[k, 0] * sums[k, 0] / inflation - math.log(inflation)
    return density / 2


@inline
def _sample_variance(rng: Generator, variance: float, sums: np.ndarray) -> float:
    density = _compute_log_density(variance, sums)
    for _ in range(_N_VARIANCE_PROPOSALS):
        proposal = variance * math.exp(rng.standard_normal() * math.exp(0.5 - 4 * rng.random()))
        proposal_density = _compute_log_density(proposal, sums)
        if proposal < MAX_SD * MAX_SD and accept_metropolis(rng, proposal_density - density):
            variance, density = proposal, proposal_density
    return variance


@StepKernel
def _update(rng: Generator, work: RandomEffectWorkspace, context: Record, rows: np.ndarray) -> None:
    """An effect with no rows, such as that of unseen levels, is drawn from the prior."""
    (effects, variances), sums = work.state, work.sums
    for column in range(len(variances)):
        indices, start, stop = work.indices[column], work.starts[column], work.starts[column + 1]
        sums[start:stop] = 0
        for i in range(len(indices)):
            index = np.uint32(indices[i])
            sums[index, 0] += rows[PRECISION, i] * (rows[RESIDUAL, i] + effects[index])
            sums[index, 1] += rows[PRECISION, i]
        variance = variances[column] = _sample_variance(rng, variances[column], sums[start:stop])
        for k in range(start, stop):
            posterior_variance = variance / (1 + variance * sums[k, 1])
            effect = posterior_variance * sums[k, 0]
            effect += math.sqrt(posterior_variance) * rng.standard_normal()
            sums[k, 0], effects[k] = effect - effects[k], effect
        for i in range(len(indices)):
            rows[RESIDUAL, i] -= sums[np.uint32(indices[i]), 0]


@StepKernel
def _apply(rng: Generator, work: RandomEffectWorkspace, context: Record, rows: np.ndarray) -> None:
    for column in range(len(work.indices)):
        for i in range(context.n_rows):
            rows[RESIDUAL, i] -= work.state.effects[work.indices[column, i]]


@StepKernel
def _report_prior(_: Generator, work: RandomEffectWorkspace, context: Record, rows: Record) -> None:
    for variance in work.state.variances:
        rate = _compute_prior_rate(variance)
        add_scale_prior(context, PRIOR_DOF, rate, MAX_SD / math.sqrt(variance))


@StepKernel
def _rescale(_: Generator, work: RandomEffectWorkspace, context: Record, rows: np.ndarray) -> None:
    effects, variances = work.state
    for k in range(len(effects)):
        effects[k] *= context.scale
    for column in range(len(variances)):
        variances[column] *= context.scale * context.scale


@StepKernel
def _record(_: Generator, work: RandomEffectWorkspace, context: Record, rows: np.ndarray) -> None:
    for k in range(len(work.state.effects)):
        work.buffer[context.draw_index, k] = work.state.effects[k]


@dataclass(frozen=True)
class RandomEffects(Term[RandomEffectState, RandomEffectWorkspace]):
    draws_type = RandomEffectDraws
    updates_first = True  # or the trees would start by fitting single levels
    apply_state, update_state, record_draw = _apply, _update, _record
    report_scale_prior, rescale_state = _report_prior, _rescale

    indexer: LevelIndexer

    @classmethod
    def configure(cls, options: TermOptions) -> Self | None:
        indexer = LevelIndexer(options.design)
        return cls(indexer) if len(indexer.columns) and not options.is_classic else None

    def initialize_state(self, dataset: Dataset) -> RandomEffectState:
        variances = np.full(len(self.indexer.columns), _INITIAL_SD**2)
        return RandomEffectState(np.zeros(self.indexer.starts[-1]), variances)

    def create_workspace(
        self, state: RandomEffectState, dataset: Dataset, max_draws: int
    ) -> RandomEffectWorkspace:
        indices = self.indexer.find_indices(dataset.features)[:, : dataset.n_rows].copy()
        sums = np.zeros((len(state.effects), 2))
        buffer = np.empty((max_draws, len(state.effects)), np.float32)
        return RandomEffectWorkspace(state, indices, self.indexer.starts, sums, buffer)

    def read_draws(
        self, workspace: RandomEffectWorkspace, n_draws: int, design: Design
    ) -> RandomEffectDraws:
        return RandomEffectDraws(self.indexer, workspace.buffer[:n_draws].astype(np.float16))

    def estimate_draw_bytes(self, state: RandomEffectState) -> int:
        return 2 * len(state.effects)
