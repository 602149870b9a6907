"""Counts: a negative binomial whose mean is the exposure times exp(predictor)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import betaln

from bayestrees.data.checks import declare_keys
from bayestrees.data.dataset import Dataset
from bayestrees.families.base import (
    BlockDraws,
    Family,
    Likelihood,
    Parameters,
    get_fit,
    set_binomial_response,
    validate_support,
)
from bayestrees.kernels.compiler import Record, row_kernel
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.variates import accept_metropolis, sample_step
from bayestrees.terms.rows import LINK_OFFSET, TARGET, WEIGHT

# The parameters: log(size), where variance = mean + mean² / size, and its normal prior's mean.
LOG_SIZE, PRIOR_MEAN = range(2)
PRIOR_SD = 1.5
# The prior mean gives an average row this much overdispersion. The prior keeps the size from
# drifting far above the mean count, where it changes nothing but slows the chain.
_PRIOR_OVERDISPERSION = 0.5
_MAX_INITIAL_SIZE = 10  # or the first trees would fit the noise of large counts
_SIZE_INTERVAL = 3  # sweeps
_MAX_COUNT = 1e15


@row_kernel
def _compute_size_ratio(proposal: float, current: float, rows: np.ndarray, n_rows: int) -> float:
    """The log likelihood ratio of two values of log(size), with the latents integrated out."""
    new, old = math.exp(proposal), math.exp(current)
    constant, log_ratio = math.lgamma(old) - math.lgamma(new), 0.0
    for i in range(n_rows):
        y, mean = np.float64(rows[TARGET, i]), math.exp(get_fit(rows, i) + rows[LINK_OFFSET, i])
        ratio = (y + old) * math.log1p(mean / old) - (y + new) * math.log1p(mean / new)
        if y:
            ratio += (
                math.lgamma(y + new) - math.lgamma(y + old) + constant + y * (current - proposal)
            )
        log_ratio += rows[WEIGHT, i] * ratio
    return log_ratio


@StepKernel
def _update(rng: Generator, parameters: np.ndarray, context: Record, rows: np.ndarray) -> None:
    if context.sweep % _SIZE_INTERVAL == 0:
        current, mean = parameters[LOG_SIZE], parameters[PRIOR_MEAN]
        proposal = current + 0.5 * sample_step(rng)
        log_ratio = (current - proposal) * (current + proposal - 2 * mean) / (2 * PRIOR_SD**2)
        log_ratio += _compute_size_ratio(proposal, current, rows, context.n_rows)
        if accept_metropolis(rng, log_ratio):
            parameters[LOG_SIZE] = proposal
    size = math.exp(parameters[LOG_SIZE])
    for i in range(context.n_rows):
        y, weight, fit = rows[TARGET, i], rows[WEIGHT, i], get_fit(rows, i)
        log_odds = fit + rows[LINK_OFFSET, i] - parameters[LOG_SIZE]
        set_binomial_response(rng, rows, i, fit, log_odds, weight * y, weight * (y + size))


class CountLikelihood(Likelihood):
    name, update = "count", _update

    def name_parameters(self, draws: np.ndarray, variance_factor: np.ndarray) -> Parameters:
        return {"dispersion": np.exp(-draws[:, LOG_SIZE])}


@declare_keys("")
@dataclass(frozen=True)
class Count(Family):
    """The variance is mean + dispersion * mean²."""

    name, tag, takes_exposure = "count", "Count", True

    @classmethod
    def validate_target(cls, y: np.ndarray) -> None:
        is_valid = (y >= 0) & (y == np.rint(y)) & (y <= _MAX_COUNT)
        remedy = "For amounts, use `family='auto'` with no `exposure`."
        validate_support(is_valid, y, cls.name, "nonnegative integers", remedy)

    @property
    def is_discrete(self) -> bool:
        return True

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {"dispersion": ()}

    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]:
        exposure = np.ones(dataset.n_rows) if dataset.exposure is None else dataset.exposure
        n_events = dataset.weights @ dataset.target + 0.5
        prior_mean = math.log(n_events / dataset.weights.sum() / _PRIOR_OVERDISPERSION)
        parameters = np.array([min(prior_mean, math.log(_MAX_INITIAL_SIZE)), prior_mean])
        intercept = math.log(n_events / (dataset.weights @ exposure))
        return [CountLikelihood(dataset, parameters, intercept)]

    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        return draws.compute_once(
            "count", lambda: draws.exposure * np.exp(draws["mean"], dtype=np.float64)
        )

    def compute_variance(self, draws: BlockDraws) -> np.ndarray:
        mean = self.compute_mean(draws)
        return mean * (1 + _get_dispersion(draws) * mean)

    def compute_quantile(self, draws: BlockDraws, probability: np.ndarray | float) -> np.ndarray:
        """Of the negative binomial that matches the posterior predictive mean and variance."""
        from scipy.stats import nbinom

        means = self.compute_mean(draws)
        mean = np.maximum(means.mean(axis=0), 1e-100)
        excess_variance = means.var(axis=0) + (_get_dispersion(draws) * means**2).mean(axis=0)
        size = np.minimum(mean**2 / np.maximum(excess_variance, 1e-300), 1e9 * mean)
        return nbinom.ppf(probability, size, size / (size + mean))

    def compute_log_density(self, draws: BlockDraws, y: np.ndarray) -> np.ndarray:
        mean, size = np.maximum(self.compute_mean(draws), 1e-300), 1 / _get_dispersion(draws)
        log_coefficient = -betaln(y + 1, size) - np.log(y + size)
        return log_coefficient - size * np.log1p(mean / size) - y * np.log1p(size / mean)

    def sample_outcomes(self, draws: BlockDraws, rng: Generator) -> np.ndarray:
        dispersion = _get_dispersion(draws)
        rate = rng.gamma(1 / dispersion, self.compute_mean(draws) * dispersion)
        return rng.poisson(np.minimum(rate, 1e18)).astype(np.float64)


def _get_dispersion(draws: BlockDraws) -> np.ndarray:
    return draws.parameters["dispersion"][:, None]
