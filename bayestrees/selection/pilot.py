"""Short pilot fits with a fixed seed, and the statistics of their residuals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayestrees.data.dataset import Dataset
from bayestrees.families.normal import NormalLikelihood
from bayestrees.families.transform import MonotoneTransform
from bayestrees.mcmc.chain import Chain, Trace
from bayestrees.mcmc.settings import BartSettings, specify_model
from bayestrees.terms.registry import configure_terms

N_TREES, WARMUP, N_SWEEPS, THINNING = 20, 120, 240, 4
Z_90 = 1.645  # the half-width of a 90% normal interval
MAX_RESIDUAL = 3.5  # residuals are clipped, so that one or two cannot determine a moment
# Residuals are skewed if either statistic exceeds its limit, and that many standard errors.
MAX_TAIL_IMBALANCE, TAIL_IMBALANCE_ERRORS = 0.025, 3
MAX_SKEWNESS, SKEWNESS_ERRORS = 0.45, 3.5
# In a small table, a few large residuals are as likely to be signal that the pilot missed.
MAX_KURTOSIS, MIN_HEAVY_TAIL_WEIGHT = 5.5, 500


def run_pilot(dataset: Dataset, standardized: np.ndarray) -> np.ndarray:
    """(draw, row) fits under normal errors."""
    settings = BartSettings(n_trees=N_TREES, deep=False, varying_noise=False)
    likelihood, options = specify_model(
        NormalLikelihood.from_target(dataset, standardized), settings
    )
    chain = Chain(likelihood, configure_terms(options), WARMUP, np.random.default_rng(0))
    sweeps = np.arange(N_SWEEPS)
    blocks = chain.run((sweeps >= WARMUP) & (sweeps % THINNING == 0), N_SWEEPS)
    trace = Trace.concatenate([trace for _, traces in blocks for trace in traces])
    return trace.mean.evaluate(dataset.features)[:, : dataset.n_rows].astype(np.float64)


@dataclass(frozen=True, eq=False)
class PilotFit:
    dataset: Dataset
    power: float
    transform: MonotoneTransform
    scale: float  # by which the transformed target was divided
    fits: np.ndarray  # (draw, row) on the latent scale

    @cached_property
    def residual(self) -> np.ndarray:
        """Standardized."""
        latent = self.transform.to_latent(self.dataset.target)
        return self.dataset.standardize_values(latent - self.fits.mean(axis=0))

    @cached_property
    def variance(self) -> float:
        squares = np.square(self.transform.to_latent(self.dataset.target) - self.fits).mean(axis=0)
        return self.dataset.compute_mean(squares) + 1e-6

    @property
    def log_likelihood(self) -> float:
        """Per observation and in y's units, as Box and Cox compare powers."""
        log_jacobian = self.transform.compute_log_jacobian(self.dataset.target)
        return self.dataset.compute_mean(log_jacobian) - np.log(self.variance) / 2

    @property
    def is_skewed(self) -> bool:
        n = self.dataset.weights.sum()
        above, below = (self.dataset.compute_mean(sign * self.residual > Z_90) for sign in (1, -1))
        max_imbalance = max(
            MAX_TAIL_IMBALANCE, TAIL_IMBALANCE_ERRORS * np.sqrt((above + below) / n)
        )
        max_skewness = MAX_SKEWNESS + SKEWNESS_ERRORS * np.sqrt(6 / n)
        return bool(
            abs(above - below) > max_imbalance or abs(self.compute_moment(3)) > max_skewness
        )

    @property
    def is_heavy_tailed(self) -> bool:
        has_enough_rows = self.dataset.weights.sum() >= MIN_HEAVY_TAIL_WEIGHT
        return bool(has_enough_rows and self.compute_moment(4) > MAX_KURTOSIS)

    @property
    def heteroscedasticity(self) -> float:
        """The covariance of the standardized fit with the absolute residual."""
        fit = self.dataset.standardize_values(self.fits.mean(axis=0))
        return self.dataset.compute_mean(fit * np.abs(self.residual))

    def compute_moment(self, order: int) -> float:
        clipped = self.dataset.standardize_values(self.residual.clip(-MAX_RESIDUAL, MAX_RESIDUAL))
        return self.dataset.compute_mean(clipped**order)

    def compute_crossing_rate(self, lower: float | None, upper: float | None) -> float:
        """The fraction of rows whose 90% normal interval would cross a bound."""
        fit, half_width = self.fits.mean(axis=0), Z_90 * np.sqrt(self.variance)
        is_below = self.transform.to_outcome(fit - half_width) < (
            -np.inf if lower is None else lower
        )
        is_above = self.transform.to_outcome(fit + half_width) > (
            np.inf if upper is None else upper
        )
        return self.dataset.compute_mean(is_below | is_above)
