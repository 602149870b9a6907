"""The draws of a fitted model, from either engine, and their predictions."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from bayestrees.data.design import Design
from bayestrees.families.base import BlockDraws, Family, Parameters
from bayestrees.kernels.threads import map_threads
from bayestrees.mcmc.diagnostics import estimate_mean_error
from bayestrees.selection.corrections import Corrections
from bayestrees.terms.registry import PredictorDraws
from bayestrees.validation.intervals import compute_credible_bounds, validate_interval

_MAX_BLOCK_ROWS = 496  # 31 SIMD vectors: one draw's sums stay in the L1 cache
_MAX_BLOCK_CELLS = 4_000_000

type Exposure = np.ndarray | None  # by row; None takes the model's exposure column, or else 1
type _BlockFunction = Callable[[BlockDraws, slice], np.ndarray]


class Summary(NamedTuple):
    """The posterior mean and an interval, with the Monte Carlo errors of the mean and the width.

    Each field is (row,), or (row, class) beyond two classes.
    """

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    mean_error: np.ndarray
    width_error: np.ndarray


def to_class_probabilities(mean: np.ndarray) -> np.ndarray:
    """(row, class), from a `mean` that for two classes is only that of the second."""
    return mean if mean.ndim == 2 else np.column_stack([1 - mean, mean])


@dataclass(frozen=True, eq=False)
class Posterior:
    """Predictors and parameters hold the draws of each chain in turn."""

    design: Design
    family: Family
    n_chains: int
    n_trees: int
    predictors: Mapping[str, PredictorDraws]  # the family's, and "noise" if it has that
    parameters: Parameters
    corrections: Corrections = field(default_factory=Corrections)
    exposure_column: int | None = None
    # False in format 1 files, whose gates were calibrated on the error between half-chains.
    uses_whole_chains: bool = True
    n_jobs: int | None = None

    @property
    def mean_predictors(self) -> list[PredictorDraws]:
        """All but "noise"."""
        return [self.predictors[name] for name in self.family.predictor_names]

    @property
    def n_draws(self) -> int:
        """Over all chains."""
        return self.mean_predictors[0].n_draws

    @property
    def scalar_parameters(self) -> Parameters:
        """(chain, draw)."""
        parameters = self.parameters.items()
        return {name: self.split_chains(values) for name, values in parameters if values.ndim == 1}

    @property
    def gated_kind(self) -> str:
        """A gate judges the outcome's interval in regression, and the probability's for classes."""
        return "credible" if self.family.n_classes else "predictive"

    def split_chains(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.n_chains, -1, *values.shape[1:])

    def thin_draws(self, n_draws: int) -> Self:
        """About `n_draws` draws, evenly spaced in each chain."""
        mask = np.arange(self.n_draws // self.n_chains) % max(self.n_draws // n_draws, 1) == 0
        return self._select_draws(np.tile(mask, self.n_chains), self.n_chains)

    def select_chain(self, index: int) -> Self:
        chains = np.arange(self.n_draws) * self.n_chains // self.n_draws
        return self._select_draws(chains == index, 1)

    def predict_draws(self, encoded: np.ndarray, exposure: Exposure = None) -> np.ndarray:
        """(chain, draw, row[, class]): the mean of y, or the probability of a class."""
        means = self._map_draws(encoded, exposure, lambda draws, _: self.family.compute_mean(draws))
        return self._to_units(means)

    def predict_mean(self, encoded: np.ndarray, exposure: Exposure = None) -> np.ndarray:
        def compute_block(draws: BlockDraws, _: slice) -> np.ndarray:
            return self.family.compute_mean(draws).mean(axis=0, dtype=np.float64)

        return self._to_units(self._map_blocks(encoded, exposure, compute_block))

    def predict_quantiles(
        self, encoded: np.ndarray, probabilities: Sequence[float], exposure: Exposure = None
    ) -> np.ndarray:
        """(row, probability), of the posterior predictive distribution."""

        def compute_block(draws: BlockDraws, _: slice) -> np.ndarray:
            return np.column_stack([self.family.compute_quantile(draws, p) for p in probabilities])

        return self._map_blocks(encoded, exposure, compute_block)

    def sample_outcomes(self, encoded: np.ndarray, exposure: Exposure = None) -> np.ndarray:
        """(chain, draw, row): outcomes, or class indices."""
        # From the draws, so that a seeded or a loaded model samples the same outcomes.
        seed = zlib.crc32(self.mean_predictors[0].trees.offsets.tobytes())

        def compute_block(draws: BlockDraws, rows: slice) -> np.ndarray:
            # Seeded by the rows too, or separate batches would have the same noise.
            entropy = [seed, rows.start, zlib.crc32(encoded[rows].tobytes())]
            return self.family.sample_outcomes(draws, np.random.default_rng(entropy))

        return self._map_draws(encoded, exposure, compute_block)

    def compute_log_likelihood(
        self, encoded: np.ndarray, y: np.ndarray, exposure: Exposure = None
    ) -> np.ndarray:
        """(chain, draw, row), of the model that was sampled, as LOO requires: uncorrected."""

        def compute_block(draws: BlockDraws, rows: slice) -> np.ndarray:
            padded_y = np.resize(y[rows], np.shape(draws.exposure))
            return self.family.compute_log_density(draws, padded_y)

        return replace(self, corrections=Corrections())._map_draws(encoded, exposure, compute_block)

    def summarize_rows(
        self, encoded: np.ndarray, level: float, kind: str, exposure: Exposure = None
    ) -> Summary:
        validate_interval(level, kind, bool(self.family.n_classes))

        def compute_block(draws: BlockDraws, _: slice) -> np.ndarray:
            return np.stack(self.summarize_block(draws, level, kind), axis=1)

        return Summary(*np.swapaxes(self._map_blocks(encoded, exposure, compute_block), 0, 1))

    def summarize_block(self, draws: BlockDraws, level: float, kind: str) -> Summary:
        family, means = self.family, self.family.compute_mean(draws)
        mean = means.mean(axis=0, dtype=np.float64)
        variances = np.square(means - mean.astype(means.dtype))
        if kind == "predictive":
            lower, upper = (family.compute_quantile(draws, (1 + s * level) / 2) for s in (-1, 1))
            variances += family.compute_variance(draws)
        else:
            lower, upper = map(self._to_units, compute_credible_bounds(means, level))
        mean_error, variance_error = (
            estimate_mean_error(values, self.n_chains, self.uses_whole_chains)
            for values in (means, variances)
        )
        # A width is about proportional to the square root of the variance.
        variance = np.maximum(variances.mean(axis=0), 1e-30)
        width_error = (upper - lower) * variance_error / variance / 2
        mean_error = family.units[1] * mean_error
        return Summary(self._to_units(mean), lower, upper, mean_error, width_error)

    def count_splits(self) -> np.ndarray:
        """(chain, draw, column), in units of one split of a soft tree."""
        counts = [predictor.count_splits(self.design) for predictor in self.mean_predictors]
        return self.split_chains(np.sum(counts, axis=0))

    def count_pairs(self) -> np.ndarray:
        """(column, column), symmetric: splits per draw on one directly beneath the other."""
        terms = (term for predictor in self.mean_predictors for term in predictor.terms)
        counts = np.asarray(sum(term.count_pairs(self.design) for term in terms))
        return (counts + counts.T - np.diag(counts.diagonal())) / self.n_draws

    def evaluate_block(
        self, features: np.ndarray, exposure: Exposure = None, n_rows: int | None = None
    ) -> BlockDraws:
        """The uncorrected draws at a design matrix, of which only `n_rows` are needed."""
        padded_exposure = np.ones(features.shape[1])
        if exposure is not None:
            padded_exposure[: len(exposure)] = exposure

        def evaluate_predictor(name: str) -> np.ndarray:
            return self.predictors[name].evaluate(features, n_rows)

        return BlockDraws(evaluate_predictor, self.parameters, padded_exposure)

    def _select_draws(self, mask: np.ndarray, n_chains: int) -> Self:
        return replace(
            self,
            n_chains=n_chains,
            predictors={name: draws.select_draws(mask) for name, draws in self.predictors.items()},
            parameters={name: values[mask] for name, values in self.parameters.items()},
        )

    def _to_units(self, values: np.ndarray) -> np.ndarray:
        """In place."""
        center, scale = self.family.units
        values *= scale
        values += center
        return values

    def _map_draws(
        self, encoded: np.ndarray, exposure: Exposure, compute_block: _BlockFunction
    ) -> np.ndarray:
        """`_map_blocks` for a function whose result is (draw, row)."""
        by_row = self._map_blocks(
            encoded, exposure, lambda draws, rows: np.swapaxes(compute_block(draws, rows), 0, 1)
        )
        return self.split_chains(np.swapaxes(by_row, 0, 1))

    def _map_blocks(
        self, encoded: np.ndarray, exposure: Exposure, compute_block: _BlockFunction
    ) -> np.ndarray:
        """Apply a function of the corrected draws to blocks of rows, in constant memory."""
        if exposure is None and self.exposure_column is not None:
            # Explanations synthesize rows, and one with a missing exposure gets its rate.
            exposure = np.nan_to_num(encoded[:, self.exposure_column], nan=1.0).clip(0)
        cells_per_row = self.n_draws * len(self.family.predictor_names)
        block_rows = min(max(_MAX_BLOCK_CELLS // cells_per_row, 16), _MAX_BLOCK_ROWS)

        def process_block(start: int) -> np.ndarray:
            rows = slice(start, start + block_rows)
            block, block_exposure = encoded[rows], None if exposure is None else exposure[rows]
            draws = self.evaluate_block(self.design.build_matrix(block), block_exposure, len(block))
            return compute_block(self.corrections.apply(draws), rows)[: len(block)]

        starts = range(0, max(len(encoded), 1), block_rows)
        return np.concatenate(map_threads(process_block, starts, self.n_jobs), dtype=np.float64)
