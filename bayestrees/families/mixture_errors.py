"""Gaussian-mixture errors, scaled row by row by the variance terms, with interval censoring."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator

from bayestrees.families.base import (
    NOISE_FLOOR,
    Likelihood,
    Parameters,
    get_fit,
    set_working_response,
)
from bayestrees.families.normal import NormalLikelihood
from bayestrees.kernels.compiler import Record, inline, row_kernel
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.variates import (
    sample_inverse_gaussian,
    sample_normal_between,
    sample_poisson,
    sample_precision,
)
from bayestrees.terms.rows import (
    PRECISION_FACTOR,
    SQUARED_RESIDUAL,
    SQUARED_RESIDUAL_COUNT,
    TARGET,
    UPPER_BOUND,
    WEIGHT,
)

# The parameters: these fields for each component in turn. The last five are scratch.
N_FIELDS = 10
PROPORTION, MEAN, SD, PRIOR_COUNT, PRIOR_SD, _COUNT, _SUM, _SQUARES, _PEAK, _CUMULATIVE = range(10)
# A component's variance is scaled inverse chi-square about PRIOR_SD², and its mean is normal about
# 0 as if from MEAN_PRIOR_COUNT observations. The proportions are Dirichlet with PRIOR_COUNT.
PRIOR_DOF, MEAN_PRIOR_COUNT = 4.0, 0.5
SD_MULTIPLES, _PRIOR_COUNTS = np.array([0.35, 0.7, 1.4, 2.8]), np.array([2.0, 2.0, 1.0, 0.3])
_COMPONENT_INTERVAL = 4  # sweeps


@inline
def _compute_interval_mass(lower: float, upper: float) -> float:
    """Twice the standard normal probability."""
    if -lower > upper:
        lower, upper = -upper, -lower
    return math.erfc(lower / math.sqrt(2)) - math.erfc(upper / math.sqrt(2))


@inline
def _accumulate_responsibilities(parameters: np.ndarray, lower: float, upper: float) -> float:
    """Set each component's cumulative unnormalized probability, given an error in the interval."""
    total = 0.0
    for k in range(0, len(parameters), N_FIELDS):
        mean, sd = parameters[k + MEAN], parameters[k + SD]
        z = (lower - mean) / sd
        if lower == upper:
            mass = parameters[k + _PEAK] * math.exp(np.float32(-z * z / 2))
        else:
            mass = parameters[k + PROPORTION] * _compute_interval_mass(z, (upper - mean) / sd)
        # Where every density underflows, the widest component is by far the most probable.
        total += mass + 1e-200 * (sd * sd) * (sd * sd) * (sd * sd) * (sd * sd)
        parameters[k + _CUMULATIVE] = total
    return total


@inline
def augment_tilt(rng: Generator, tilt: float) -> tuple[float, float]:
    """The pseudo-observations and squares that represent a factor exp(tilt * sqrt(t)) at t = 1.

    The components' means put that factor on a row's precision t. As a power series, or as a Laplace
    transform, it is a mixture of gamma kernels, which keeps the variance trees conjugate.
    """
    if tilt > 0:
        return sample_poisson(rng, tilt), 0.0
    if tilt < -1e-9:
        return 0.0, 2 * sample_inverse_gaussian(rng, -tilt / 2, tilt * tilt / 2)
    return 0.0, 0.0


@row_kernel
def _sample_latents(rng: Generator, parameters: np.ndarray, context: Record, rows: Record) -> None:
    """A component and an error for each observation, then the working response that they imply."""
    for k in range(0, len(parameters), N_FIELDS):
        parameters[k + _PEAK] = parameters[k + PROPORTION] / parameters[k + SD]
        parameters[k + _COUNT] = parameters[k + _SUM] = parameters[k + _SQUARES] = 0.0
    for i in range(context.n_rows):
        fit, weight = get_fit(rows, i), rows[WEIGHT, i]
        factor = np.float64(rows[PRECISION_FACTOR, i])
        root = math.sqrt(factor)
        lower, upper = root * (rows[TARGET, i] - fit), root * (rows[UPPER_BOUND, i] - fit)
        total = 0.0
        if len(parameters) > N_FIELDS:
            total = _accumulate_responsibilities(parameters, lower, upper)
        n_latents = int(min(np.ceil(weight), context.max_latents))
        latent_weight = weight / n_latents
        precision = score = squares = tilt = 0.0
        for _ in range(n_latents):
            k, position = 0, total * rng.random()
            while k + N_FIELDS < len(parameters) and parameters[k + _CUMULATIVE] < position:
                k += N_FIELDS
            mean, sd, error = parameters[k + MEAN], parameters[k + SD], lower
            if lower < upper:
                z = sample_normal_between(rng, (lower - mean) / sd, (upper - mean) / sd)
                error = mean + sd * z
            square, scaled = error * error + factor * NOISE_FLOOR, latent_weight / (sd * sd)
            parameters[k + _COUNT] += latent_weight
            parameters[k + _SUM] += latent_weight * error
            parameters[k + _SQUARES] += latent_weight * square
            precision, score = precision + scaled, score + scaled * (error - mean)
            squares, tilt = squares + scaled * square, tilt + scaled * error * mean
        set_working_response(rows, i, fit, score / precision / root, precision * factor)
        if context.updates_variance:
            extra_count, extra_squares = augment_tilt(rng, tilt)
            rows[SQUARED_RESIDUAL_COUNT, i] = weight + extra_count
            rows[SQUARED_RESIDUAL, i] = (squares + extra_squares) / (weight + extra_count)


@inline
def _sample_components(rng: Generator, parameters: np.ndarray) -> None:
    """A single component keeps its mean of 0."""
    total, is_single = 0.0, len(parameters) == N_FIELDS
    for k in range(0, len(parameters), N_FIELDS):
        count, error_sum = parameters[k + _COUNT], parameters[k + _SUM]
        mean = 0.0 if is_single else error_sum / (count + MEAN_PRIOR_COUNT)
        squares = max(parameters[k + _SQUARES] - mean * error_sum, 0.0)
        squares += PRIOR_DOF * parameters[k + PRIOR_SD] * parameters[k + PRIOR_SD]
        sd = parameters[k + SD] = 1 / math.sqrt(sample_precision(rng, PRIOR_DOF + count, squares))
        if not is_single:
            mean += sd * rng.standard_normal() / math.sqrt(count + MEAN_PRIOR_COUNT)
        parameters[k + MEAN] = mean
        parameters[k + PROPORTION] = rng.standard_gamma(parameters[k + PRIOR_COUNT] + count)
        total += parameters[k + PROPORTION]
    for k in range(0, len(parameters), N_FIELDS):
        parameters[k + PROPORTION] /= total


@StepKernel
def _update(rng: Generator, parameters: np.ndarray, context: Record, rows: np.ndarray) -> None:
    """The latents are not stored, so they are resampled after the components have changed."""
    if context.sweep % _COMPONENT_INTERVAL == 1 and not context.updates_variance:
        _sample_latents(rng, parameters, context, rows)
        _sample_components(rng, parameters)
    _sample_latents(rng, parameters, context, rows)


@dataclass(eq=False)
class MixtureLikelihood(Likelihood):
    name, update, has_noise = "mixture", _update, True

    scale: float = 1.0  # from standard units to those of `sigma`

    @classmethod
    def from_bounds(
        cls, normal: NormalLikelihood, bounds: tuple[np.ndarray, ...], sd: float, is_mixture: bool
    ) -> Self:
        """`sd` is an estimate of the errors'. Unless `is_mixture`, there is one component."""
        multiples, counts = (SD_MULTIPLES, _PRIOR_COUNTS) if is_mixture else np.ones((2, 1))
        fields = np.zeros((len(counts), N_FIELDS))
        fields[:, PROPORTION], fields[:, PRIOR_COUNT] = counts / counts.sum(), counts
        fields[:, SD] = fields[:, PRIOR_SD] = sd * multiples
        dataset = replace(normal.dataset, target=bounds[0], upper_bounds=bounds[1])
        return cls(dataset, fields.ravel(), warmup_likelihood=normal, scale=normal.scale)

    def name_parameters(self, draws: np.ndarray, variance_factor: np.ndarray) -> Parameters:
        weights, means, sds = (draws[:, i::N_FIELDS].copy() for i in (PROPORTION, MEAN, SD))
        variance = (weights * (sds**2 + means**2)).sum(axis=1) - (weights * means).sum(axis=1) ** 2
        sigma = self.scale * np.sqrt(variance * variance_factor)
        return {"sigma": sigma, "sds": sds, "shares": weights, "means": means}
