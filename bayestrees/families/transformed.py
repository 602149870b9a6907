"""Transformation models for skewed, bounded and censored targets, and the hurdle model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr

from bayestrees.data.checks import declare_keys
from bayestrees.data.dataset import Dataset
from bayestrees.errors import InputError
from bayestrees.families.base import BlockDraws, Family, Likelihood, validate_support
from bayestrees.families.classification import ProbitLikelihood
from bayestrees.families.mixture_errors import SD_MULTIPLES, MixtureLikelihood
from bayestrees.families.normal import NormalLikelihood, compute_sd_factor
from bayestrees.families.normal_math import Mixture, compute_normal_cdf, compute_scaled_quantile
from bayestrees.families.transform import MonotoneTransform

_STORED_KEYS = "warp mixed ranged whole noise_guess scale"


@declare_keys(_STORED_KEYS)
@dataclass(frozen=True)
class Transformed(Family):
    """y = transform(predictor + error)."""

    name, tag, has_noise = "normal", "Warped", True

    transform: MonotoneTransform
    is_mixture: bool = False  # the errors are a mixture of four normals, and otherwise normal
    is_censored: bool = False  # a y that an interval of z maps to is fitted as that interval
    is_integer: bool = False  # quantiles and sampled outcomes are rounded
    prior_sd: float = 1.0  # of the errors, on the latent scale
    scale: float = 1.0  # from the latent scale to that of `sigma`

    @property
    def units(self) -> tuple[float, float]:
        return self.transform.y[0], 1.0

    @property
    def is_discrete(self) -> bool:
        return self.is_integer

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        names = ("sds", "shares", "means") if self.is_mixture or self.is_censored else ("sds",)
        return {"sigma": (), **dict.fromkeys(names, (len(SD_MULTIPLES) if self.is_mixture else 1,))}

    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]:
        z = self.transform.to_latent(dataset.target)
        normal = NormalLikelihood.from_target(dataset, z, self.scale)
        if not (self.is_mixture or self.is_censored):
            return [normal]
        bounds = self.transform.to_latent_bounds(dataset.target) if self.is_censored else (z, z)
        return [MixtureLikelihood.from_bounds(normal, bounds, self.prior_sd, self.is_mixture)]

    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        return self._compute_moments(draws)[0]

    def compute_variance(self, draws: BlockDraws) -> np.ndarray:
        return self._compute_moments(draws)[1]

    def compute_quantile(self, draws: BlockDraws, probability: np.ndarray | float) -> np.ndarray:
        return self._to_outcome(compute_scaled_quantile(*_get_latent_model(draws), probability))

    def compute_log_density(self, draws: BlockDraws, y: np.ndarray) -> np.ndarray:
        location, factor, errors = _get_latent_model(draws)
        bounds = self.transform.to_latent_bounds(y)
        factor, is_exact = factor.astype(np.float64), bounds[0] == bounds[1]
        density = np.zeros(location.shape)
        for weight, mean, sd in zip(*(values.T[..., None] for values in errors), strict=True):
            a, b = (((bound - location) / factor - mean) / sd for bound in bounds)
            pdf = np.exp(-a * a / 2) / (math.sqrt(2 * math.pi) * sd * factor)
            sign = np.where(a > 0, -1, 1)  # a small tail is accurate, and its complement is not
            density += weight * np.where(is_exact, pdf, abs(ndtr(sign * b) - ndtr(sign * a)))
        log_jacobian = np.where(is_exact, self.transform.compute_log_jacobian(y), 0)
        return np.log(np.maximum(density, 1e-300)) + log_jacobian

    def sample_outcomes(self, draws: BlockDraws, rng: Generator) -> np.ndarray:
        location, factor, (weights, means, sds) = _get_latent_model(draws)
        uniform = rng.random((*location.shape, 1))
        components = (uniform > weights.cumsum(axis=1)[:, None, :-1]).sum(axis=2)
        mean, sd = (np.take_along_axis(values, components, axis=1) for values in (means, sds))
        errors = mean + sd * rng.standard_normal(location.shape)
        return self._to_outcome(location + factor * errors)

    def _compute_moments(self, draws: BlockDraws) -> tuple[np.ndarray, np.ndarray]:
        return draws.compute_once(
            "moments", lambda: self.transform.compute_moments(*_get_latent_model(draws))
        )

    def _to_outcome(self, z: np.ndarray) -> np.ndarray:
        y = self.transform.to_outcome(z)
        return np.rint(y) + 0.0 if self.is_integer else y


def _get_latent_model(draws: BlockDraws) -> tuple[np.ndarray, np.ndarray, Mixture]:
    """z's location, the factor on its error, and the error's distribution."""
    parameters, sds = draws.parameters, draws.parameters["sds"]
    errors = Mixture(parameters.get("shares", 1 + 0 * sds), parameters.get("means", 0 * sds), sds)
    return draws["mean"], compute_sd_factor(draws), errors


@declare_keys(_STORED_KEYS)
@dataclass(frozen=True)
class Positive(Transformed):
    """Positive amounts, on a power or log scale."""

    name, tag = "positive", "Positive"

    @classmethod
    def validate_target(cls, y: np.ndarray) -> None:
        remedy = "`family='hurdle'` accepts zeros, and `family='auto'` any number."
        validate_support(y > 0, y, cls.name, "values above 0", remedy)

    def _to_outcome(self, z: np.ndarray) -> np.ndarray:
        minimum = 1.0 if self.is_integer else np.finfo(np.float32).tiny
        return np.maximum(super()._to_outcome(z), minimum)


@declare_keys("amount")
@dataclass(frozen=True)
class Hurdle(Family):
    """A probit for whether y is nonzero, and an independent model of the nonzero amounts."""

    name, tag, has_noise = "hurdle", "Hurdle", True

    amount: Positive

    @classmethod
    def validate_target(cls, y: np.ndarray) -> None:
        remedy = "`family='auto'` accepts any number."
        validate_support(y >= 0, y, cls.name, "nonnegative values", remedy)
        if not y.any():
            raise InputError("Expected a value above 0 for the hurdle family; got only zeros.")

    @property
    def predictor_names(self) -> tuple[str, ...]:
        return "mean", "nonzero"

    @property
    def is_discrete(self) -> bool:
        return self.amount.is_discrete

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self.amount.parameter_shapes

    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]:
        is_nonzero = dataset.target > 0
        amounts = self.amount.build_likelihoods(dataset.select_rows(is_nonzero))
        return [*amounts, ProbitLikelihood.from_target(dataset, is_nonzero)]

    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        return _compute_nonzero_probability(draws) * self._compute_amount(draws)

    def compute_variance(self, draws: BlockDraws) -> np.ndarray:
        p = _compute_nonzero_probability(draws)
        return p * (
            self.amount.compute_variance(draws) + (1 - p) * self._compute_amount(draws) ** 2
        )

    def compute_quantile(self, draws: BlockDraws, probability: np.ndarray | float) -> np.ndarray:
        # The two parts' posteriors are independent, so each can be averaged separately.
        p = np.maximum(_compute_nonzero_probability(draws).mean(axis=0), 1e-300)
        conditional = 1 - (1 - probability) / p
        amount = self.amount.compute_quantile(draws, conditional.clip(1e-6))
        return np.where(conditional <= 0, 0.0, amount)

    def compute_log_density(self, draws: BlockDraws, y: np.ndarray) -> np.ndarray:
        p = _compute_nonzero_probability(draws)
        amount = np.where(y > 0, self.amount.compute_log_density(draws, y), 0)
        return np.log(np.maximum(np.where(y > 0, p, 1 - p), 1e-300)) + amount

    def sample_outcomes(self, draws: BlockDraws, rng: Generator) -> np.ndarray:
        amount = self.amount.sample_outcomes(draws, rng)
        return amount * (rng.random(amount.shape) < _compute_nonzero_probability(draws))

    def _compute_amount(self, draws: BlockDraws) -> np.ndarray:
        return self.amount.units[0] + self.amount.compute_mean(draws)


def _compute_nonzero_probability(draws: BlockDraws) -> np.ndarray:
    return draws.compute_once("probability", lambda: compute_normal_cdf(draws["nonzero"]))
