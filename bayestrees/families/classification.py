"""Classes: probit stages (Albert and Chib, 1993), or a softmax with a predictor for each class."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from bayestrees.data.checks import declare_keys
from bayestrees.data.dataset import Dataset
from bayestrees.families.base import (
    BlockDraws,
    Family,
    Likelihood,
    compute_scale_prior_ratio,
    get_fit,
    set_binomial_response,
    set_working_response,
)
from bayestrees.families.normal_math import compute_normal_cdf
from bayestrees.kernels.compiler import Record, inline, row_kernel
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.simd import FLOAT_LANES, load_vector, store_vector
from bayestrees.kernels.variates import accept_metropolis, sample_normal_above, sample_step
from bayestrees.terms.rows import LINK_OFFSET, RESIDUAL, RESPONSE, TARGET, WEIGHT

MAX_PROBIT_LATENTS = 16  # for one row
_SOFTMAX_SCALE_INTERVAL = 2  # sweeps


@inline
def _compute_truncated_mean(bound: float) -> float:
    """The mean of a standard normal truncated to exceed `bound`."""
    if bound > 30:  # where the numerator and the denominator underflow
        return bound + 1 / bound
    return math.exp(-bound * bound / 2) / (math.sqrt(math.pi / 2) * math.erfc(bound / math.sqrt(2)))


@inline
def _rescale_latents(
    rng: Generator, context: Record, rows: np.ndarray, n_latents: int, total: float, squares: float
) -> None:
    """Parameter expansion: rescale the latents, the terms and their priors jointly.

    Alternating updates mix very slowly in this direction. `total` and `squares` sum the latents'
    residuals, and the intercept is not rescaled.
    """
    intercept = context.intercept
    squares += intercept * (2 * total + n_latents * intercept)
    total += n_latents * intercept
    log_scale = 1.7 * rng.standard_normal() / math.sqrt(n_latents)
    scale = math.exp(log_scale)
    log_ratio = (scale - 1) * (intercept * total - (scale + 1) * squares / 2)
    log_ratio += compute_scale_prior_ratio(scale, context)
    if accept_metropolis(rng, log_ratio + n_latents * log_scale):
        context.scale = scale
        for i in range(0, rows.shape[1], FLOAT_LANES):
            residual = scale * (load_vector(rows, RESIDUAL, i) + intercept) - intercept
            store_vector(rows, RESIDUAL, i, residual)
            store_vector(rows, RESPONSE, i, scale * load_vector(rows, RESPONSE, i))


@StepKernel
def _update_probit(rng: Generator, parameters: np.ndarray, context: Record, rows: Record) -> None:
    """A row of integer weight gets the mean of that many latents."""
    total_latents, total, squares, is_exact = 0, 0.0, 0.0, True
    for i in range(context.n_rows):
        sign, weight, fit = 2 * rows[TARGET, i] - 1, rows[WEIGHT, i], get_fit(rows, i)
        n_latents, z = int(min(np.ceil(weight), MAX_PROBIT_LATENTS)), 0.0
        for _ in range(n_latents):
            latent = sample_normal_above(rng, -sign * fit)
            z += latent
            total += sign * latent
            squares += latent * latent
        total_latents += n_latents
        if weight != 1:
            z /= n_latents
            if weight != n_latents:
                # Fractional and large weights match that mean's first two moments.
                mean, is_exact = _compute_truncated_mean(-sign * fit), False
                z = mean + (z - mean) * math.sqrt(n_latents / weight)
        set_working_response(rows, i, fit, sign * z, weight)
    if is_exact and context.scale_dof:
        _rescale_latents(rng, context, rows, total_latents, total, squares)


@inline
def _compute_logistic_loss(log_odds: float) -> float:
    return max(-log_odds, 0.0) + math.log(np.float32(1) + math.exp(np.float32(-abs(log_odds))))


@row_kernel
def _compute_scale_likelihood_ratio(scale: float, context: Record, rows: np.ndarray) -> float:
    """The log ratio, with the latents integrated out."""
    log_ratio = 0.0
    for i in range(context.n_rows):
        sign, terms = 2 * rows[TARGET, i] - 1, get_fit(rows, i) - context.intercept
        offset = context.intercept + rows[LINK_OFFSET, i]
        loss = _compute_logistic_loss(sign * (terms + offset))
        scaled_loss = _compute_logistic_loss(sign * (scale * terms + offset))
        log_ratio += rows[WEIGHT, i] * (loss - scaled_loss)
    return log_ratio


@StepKernel
def _update_softmax(rng: Generator, parameters: np.ndarray, context: Record, rows: Record) -> None:
    """Given the other classes' predictors, one class is a logistic regression with an offset.

    Where classes are nearly separable, the latents would pin the terms' scale for thousands of
    sweeps, so it has a marginal move of its own.
    """
    scale = 1.0
    if context.scale_dof and context.sweep % _SOFTMAX_SCALE_INTERVAL == 0:
        proposal = math.exp(0.1 * sample_step(rng))
        log_ratio = _compute_scale_likelihood_ratio(proposal, context, rows)
        if accept_metropolis(rng, log_ratio + compute_scale_prior_ratio(proposal, context)):
            scale = context.scale = proposal
    for i in range(context.n_rows):
        fit = context.intercept + scale * (get_fit(rows, i) - context.intercept)
        log_odds, weight = fit + rows[LINK_OFFSET, i], rows[WEIGHT, i]
        set_binomial_response(rng, rows, i, fit, log_odds, weight * rows[TARGET, i], weight)


class ProbitLikelihood(Likelihood):
    name, update = "probit", _update_probit

    @classmethod
    def from_target(cls, dataset: Dataset, is_positive: np.ndarray) -> Self:
        rate = (dataset.weights @ is_positive + 0.5) / (dataset.weights.sum() + 1)
        return cls(replace(dataset, target=is_positive.astype(float)), intercept=float(ndtri(rate)))


class SoftmaxLikelihood(Likelihood):
    name, update, is_coupled = "softmax", _update_softmax, True

    def compute_link_offset(self, fits: np.ndarray, index: int) -> np.ndarray:
        others = np.delete(fits, index, axis=0)
        largest = others.max(axis=0)
        return -largest - np.log(np.exp(others - largest).sum(axis=0))


class ClassFamily(Family):
    """Its mean is the probability of the second of two classes, or of each of more."""

    def compute_log_density(self, draws: BlockDraws, y: np.ndarray) -> np.ndarray:
        probability = self._compute_probabilities(draws)[:, np.arange(len(y)), y.astype(np.intp)]
        return np.log(np.maximum(probability, np.finfo(float).eps))

    def sample_outcomes(self, draws: BlockDraws, rng: Generator) -> np.ndarray:
        cumulative = self._compute_probabilities(draws).cumsum(axis=-1)[..., :-1]
        return (rng.random((*cumulative.shape[:2], 1)) > cumulative).sum(axis=-1)

    def _compute_probabilities(self, draws: BlockDraws) -> np.ndarray:
        mean = self.compute_mean(draws)
        return mean if mean.ndim == 3 else np.stack([1 - mean, mean], axis=-1)


def _count_classes(dataset: Dataset, n_classes: int) -> np.ndarray:
    return np.bincount(dataset.target.astype(np.intp), dataset.weights, n_classes)


@declare_keys("order")
@dataclass(frozen=True)
class Probit(ClassFamily):
    """Sequential probit: a binary stage for each class in `order` but the last."""

    name, tag = "probit", "Probit"

    order: tuple[int, ...] = (1, 0)

    def __post_init__(self) -> None:
        if sorted(self.order) != list(range(max(len(self.order), 2))) or self.order == (0, 1):
            raise ValueError(f"expected `order` to be (1, 0) or a permutation; got {self.order}")

    @classmethod
    def from_classes(cls, dataset: Dataset, n_classes: int) -> Self:
        """Rarest first, so the most frequent class, often a catch-all, is the remainder."""
        order = np.argsort(_count_classes(dataset, n_classes), kind="stable")
        return cls() if n_classes == 2 else cls(tuple(order.tolist()))

    @property
    def n_classes(self) -> int:
        return len(self.order)

    @property
    def predictor_names(self) -> tuple[str, ...]:
        return tuple(f"stage{stage}" for stage in range(self.n_classes - 1))

    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]:
        stages: list[Likelihood] = []
        for index in self.order[:-1]:
            dataset = dataset.select_rows(stages[-1].dataset.target == 0) if stages else dataset
            stages.append(ProbitLikelihood.from_target(dataset, dataset.target == index))
        return stages

    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        if self.n_classes == 2:
            return compute_normal_cdf(draws["stage0"])
        probability = np.empty((self.n_classes, *draws["stage0"].shape))
        remainder = probability[self.order[-1]]
        remainder[:] = 1
        for index, name in zip(self.order, self.predictor_names, strict=False):
            np.multiply(remainder, compute_normal_cdf(draws[name]), out=probability[index])
            remainder -= probability[index]
        return np.moveaxis(probability, 0, -1)


@declare_keys("size")
@dataclass(frozen=True)
class Softmax(ClassFamily):
    name, tag, is_coupled = "softmax", "Softmax", True

    size: int

    def __post_init__(self) -> None:
        if self.size <= 2:
            raise ValueError(f"expected `size` > 2; got {self.size}")

    @property
    def n_classes(self) -> int:
        return self.size

    @property
    def predictor_names(self) -> tuple[str, ...]:
        return tuple(f"class{index}" for index in range(self.size))

    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]:
        log_counts = np.log(_count_classes(dataset, self.size) + 0.5)
        return [
            SoftmaxLikelihood(replace(dataset, target=1.0 * (dataset.target == i)), intercept=value)
            for i, value in enumerate((log_counts - log_counts.mean()).tolist())
        ]

    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        logits = np.array([draws[name] for name in self.predictor_names])
        logits -= logits.max(axis=0)
        odds = np.exp(logits.clip(-80, out=logits), out=logits).astype(np.float64)
        odds /= odds.sum(axis=0)
        return np.moveaxis(odds, 0, -1)
