"""Normal and Student-t errors about the predictor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy.special import betaln, chdtri, gammaincinv, softmax

from bayestrees.data.checks import declare_keys
from bayestrees.data.dataset import Dataset
from bayestrees.families.base import (
    NOISE_FLOOR,
    BlockDraws,
    Family,
    Likelihood,
    Parameters,
    get_fit,
    set_working_response,
)
from bayestrees.families.normal_math import (
    Mixture,
    compute_mixture_quantile,
    compute_scaled_quantile,
)
from bayestrees.kernels.compiler import Record, inline, kernel
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    store_vector,
)
from bayestrees.kernels.variates import accept_metropolis, sample_precision, sample_step
from bayestrees.terms.rows import (
    BLOCK_ROWS,
    PRECISION,
    PRECISION_FACTOR,
    RESIDUAL,
    SQUARED_RESIDUAL,
    SQUARED_RESIDUAL_COUNT,
    TARGET,
    WEIGHT,
)

# The parameters: the noise precision, its prior's degrees of freedom (0 holds it fixed) and scale,
# and Student's degrees of freedom.
NOISE_PRECISION, PRIOR_DOF, PRIOR_VARIANCE, NU = range(4)
NOISE_DOF = 3.0
_LINEAR_FIT_ROWS, _LINEAR_FIT_COLUMNS = 2000, 200
# Student's nu is MIN_NU plus a gamma variate with shape 2, so that y has a variance.
MIN_NU, NU_RATE, _INITIAL_NU = 2.0, 0.2, 5.0
_NU_INTERVAL = 2  # sweeps
_MAX_STANDARDIZED = 1e4  # beyond this, float32 could not resolve the fit beside the target
_QUADRATURE_NODES = np.linspace(0, 1, 16)


@StepKernel
def _update_normal(rng: Generator, parameters: np.ndarray, context: Record, rows: Record) -> None:
    dof, squares = parameters[PRIOR_DOF], parameters[PRIOR_DOF] * parameters[PRIOR_VARIANCE]
    for start in range(0, rows.shape[1], BLOCK_ROWS):
        block_weights = block_squares = broadcast_scalar(0.0)
        for i in range(start, min(start + BLOCK_ROWS, rows.shape[1]), FLOAT_LANES):
            residual, weight = load_vector(rows, RESIDUAL, i), load_vector(rows, WEIGHT, i)
            factor = load_vector(rows, PRECISION_FACTOR, i)
            block_weights += weight
            block_squares += weight * factor * (residual * residual + NOISE_FLOOR)
        dof, squares = dof + reduce_sum(block_weights), squares + reduce_sum(block_squares)
    if parameters[PRIOR_DOF]:
        parameters[NOISE_PRECISION] = sample_precision(rng, dof, squares)
    noise_precision = np.float32(parameters[NOISE_PRECISION])
    for i in range(0, rows.shape[1], FLOAT_LANES):
        weight = load_vector(rows, WEIGHT, i)
        precision = noise_precision * load_vector(rows, PRECISION_FACTOR, i)
        store_vector(rows, PRECISION, i, weight * precision)
        if context.updates_variance:
            residual = load_vector(rows, RESIDUAL, i)
            store_vector(rows, SQUARED_RESIDUAL, i, precision * (residual * residual + NOISE_FLOOR))
            store_vector(rows, SQUARED_RESIDUAL_COUNT, i, weight)


@inline
def _get_squared_residual(rows: np.ndarray, i: int) -> float:
    return rows[RESIDUAL, i] * rows[RESIDUAL, i] + NOISE_FLOOR


@kernel
def _compute_nu_density(nu: float, precision: float, rows: np.ndarray, n_rows: int) -> float:
    """The log posterior of log(nu - MIN_NU), with the latent precisions integrated out."""
    total_weight = log_kernels = 0.0
    for i in range(n_rows):
        square = precision * rows[PRECISION_FACTOR, i] * _get_squared_residual(rows, i)
        total_weight += rows[WEIGHT, i]
        log_kernels += rows[WEIGHT, i] * math.log(1 + square / nu)
    constant = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu) / 2
    log_prior = 2 * math.log(nu - MIN_NU) - NU_RATE * nu
    return total_weight * constant - (nu + 1) / 2 * log_kernels + log_prior


@StepKernel
def _update_student(rng: Generator, parameters: np.ndarray, context: Record, rows: Record) -> None:
    """Any power of the Student density is a gamma mixture of normals, so any weight is exact."""
    n_rows, precision, nu = context.n_rows, parameters[NOISE_PRECISION], parameters[NU]
    for i in range(n_rows):
        fit = get_fit(rows, i)
        set_working_response(rows, i, fit, rows[TARGET, i] - fit, 0.0)
    if context.sweep % _NU_INTERVAL == 0:
        proposal = MIN_NU + (nu - MIN_NU) * math.exp(sample_step(rng))
        proposed = _compute_nu_density(proposal, precision, rows, n_rows)
        if accept_metropolis(rng, proposed - _compute_nu_density(nu, precision, rows, n_rows)):
            nu = parameters[NU] = proposal
    dof, squares = parameters[PRIOR_DOF], parameters[PRIOR_DOF] * parameters[PRIOR_VARIANCE]
    for i in range(n_rows):
        weight, factor = rows[WEIGHT, i], rows[PRECISION_FACTOR, i]
        square = factor * _get_squared_residual(rows, i)
        latent = sample_precision(rng, weight * (nu + 1), nu + precision * square)
        rows[PRECISION, i], rows[SQUARED_RESIDUAL, i] = latent * factor, latent * square / weight
        rows[SQUARED_RESIDUAL_COUNT, i] = weight
        dof, squares = dof + weight, squares + latent * square
    precision = parameters[NOISE_PRECISION] = sample_precision(rng, dof, squares)
    for i in range(n_rows):
        rows[PRECISION, i] *= precision
        rows[SQUARED_RESIDUAL, i] *= precision


@dataclass(eq=False)
class NormalLikelihood(Likelihood):
    name, update, has_noise = "normal", _update_normal, True

    scale: float = 1.0  # from standard units to those of `sigma`

    @classmethod
    def from_target(cls, dataset: Dataset, standardized: np.ndarray, scale: float = 1.0) -> Self:
        dataset = replace(dataset, target=standardized)
        return cls(dataset, np.array([1.0, NOISE_DOF, _calibrate_prior(dataset)]), scale=scale)

    def name_parameters(self, draws: np.ndarray, variance_factor: np.ndarray) -> Parameters:
        sd = draws[:, NOISE_PRECISION] ** -0.5
        return {"sigma": self.scale * sd * np.sqrt(variance_factor), "sds": sd[:, None]}


class StudentLikelihood(NormalLikelihood):
    name, update = "student", _update_student

    def name_parameters(self, draws: np.ndarray, variance_factor: np.ndarray) -> Parameters:
        return super().name_parameters(draws, variance_factor) | {"nu": draws[:, NU]}


def _calibrate_prior(dataset: Dataset) -> float:
    """The scale that puts 90% of the prior below a linear fit's residual variance, or y's."""
    rows = slice(None, dataset.n_rows, -(-dataset.n_rows // _LINEAR_FIT_ROWS))
    y, is_numeric, variance = dataset.target[rows], dataset.design.level_counts == 0, 1.0
    if is_numeric.sum() <= min(len(y) - 10, _LINEAR_FIT_COLUMNS):
        numeric = np.nan_to_num(dataset.features[is_numeric, rows].T, nan=0.5)
        X = np.column_stack([np.ones(len(y)), numeric])
        residual = y - X @ np.linalg.lstsq(X, y)[0]
        # Rounded, because the last digits can depend on LAPACK's thread count.
        variance = float(f"{residual @ residual / (len(y) - X.shape[1]):.2g}")
    return float(np.clip(variance, 1e-6, 1) * chdtri(NOISE_DOF, 0.9) / NOISE_DOF)


def compute_sd_factor(draws: BlockDraws) -> np.ndarray:
    """(draw, row): the factor by which the variance terms multiply the noise sd."""
    return draws.compute_once("sd factor", lambda: np.exp(-0.5 * draws["noise"]))


@declare_keys("centre scale low high")
@dataclass(frozen=True)
class Normal(Family):
    """Quantiles and sampled outcomes are clipped to `lower` and `upper`, where those are known."""

    name, tag, has_noise = "normal", "Normal", True

    center: float
    scale: float
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        if not (math.isfinite(self.center) and 0 < self.scale < math.inf):
            raise ValueError(f"expected finite `center` and `scale` > 0; got {self.units}")

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        return cls(*dataset.compute_mean_and_sd(dataset.target))

    @property
    def units(self) -> tuple[float, float]:
        return self.center, self.scale

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {"sigma": (), "sds": (1,)}

    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]:
        standardized = (dataset.target - self.center) / self.scale
        return [NormalLikelihood.from_target(dataset, standardized, self.scale)]

    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        return draws["mean"]

    def compute_variance(self, draws: BlockDraws) -> np.ndarray:
        return np.square(_compute_sd(draws))

    def compute_quantile(self, draws: BlockDraws, probability: np.ndarray | float) -> np.ndarray:
        quantile = compute_mixture_quantile(draws["mean"], _compute_sd(draws), probability)
        return self._to_outcome(quantile)

    def compute_log_density(self, draws: BlockDraws, y: np.ndarray) -> np.ndarray:
        z, sd = self._standardize_residual(draws, y)
        return -0.5 * z**2 - np.log(math.sqrt(2 * math.pi) * sd)

    def sample_outcomes(self, draws: BlockDraws, rng: Generator) -> np.ndarray:
        errors = rng.standard_normal(draws["mean"].shape)
        return self._to_outcome(draws["mean"] + _compute_sd(draws) * errors)

    def _standardize_residual(self, draws: BlockDraws, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """The residual over the noise scale, and that scale in y's units."""
        sd = _compute_sd(draws).astype(np.float64)
        return ((y - self.center) / self.scale - draws["mean"]) / sd, self.scale * sd

    def _to_outcome(self, standardized: np.ndarray) -> np.ndarray:
        return np.clip(self.center + self.scale * standardized, self.lower, self.upper)


def _compute_sd(draws: BlockDraws) -> np.ndarray:
    return draws.compute_once(
        "sd", lambda: draws.parameters["sds"].astype(np.float32) * compute_sd_factor(draws)
    )


@declare_keys("centre scale low high reach")
@dataclass(frozen=True)
class Student(Normal):
    """Robust to outliers on either side. `sigma` is the errors' scale, and `nu` their dof."""

    name, tag = "student", "Student"

    inlier_bound: float = _MAX_STANDARDIZED  # in standard units; the warm-up clips y to it

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {**super().parameter_shapes, "nu": ()}

    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]:
        y = (dataset.target - self.center) / self.scale
        normal = NormalLikelihood.from_target(
            dataset, y.clip(-self.inlier_bound, self.inlier_bound)
        )
        dataset = replace(dataset, target=y.clip(-_MAX_STANDARDIZED, _MAX_STANDARDIZED))
        parameters = np.append(normal.parameters, _INITIAL_NU)
        return [StudentLikelihood(dataset, parameters, warmup_likelihood=normal, scale=self.scale)]

    def compute_quantile(self, draws: BlockDraws, probability: np.ndarray | float) -> np.ndarray:
        errors = draws.compute_once("mixture", lambda: _approximate_student(draws.parameters))
        factor = compute_sd_factor(draws)
        return self._to_outcome(compute_scaled_quantile(draws["mean"], factor, errors, probability))

    def compute_log_density(self, draws: BlockDraws, y: np.ndarray) -> np.ndarray:
        (z, sd), nu = self._standardize_residual(draws, y), draws.parameters["nu"][:, None]
        return -(nu + 1) / 2 * np.log1p(z**2 / nu) - np.log(np.sqrt(nu) * sd) - betaln(nu / 2, 0.5)

    def sample_outcomes(self, draws: BlockDraws, rng: Generator) -> np.ndarray:
        errors = rng.standard_t(draws.parameters["nu"][:, None], draws["mean"].shape)
        return self._to_outcome(draws["mean"] + _compute_sd(draws) * errors)


def _approximate_student(parameters: Parameters) -> Mixture:
    """By the trapezoid rule over the logarithm of the latent precision."""
    shape = parameters["nu"][:, None] / 2
    low, high = (np.log(gammaincinv(shape, tail) / shape) for tail in (1e-5, 1 - 1e-5))
    nodes = low + (high - low) * _QUADRATURE_NODES
    weights = softmax(shape * (nodes - np.exp(nodes)), axis=1)
    return Mixture(weights, 0 * nodes, parameters["sds"] * np.exp(-nodes / 2))
