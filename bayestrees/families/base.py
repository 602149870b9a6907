"""The protocols of a family and its likelihoods. `docs/families.md` is the guide to adding one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import Generator

from bayestrees.data.dataset import Dataset
from bayestrees.errors import InputError
from bayestrees.kernels.compiler import Record, inline
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.variates import sample_polya_gamma
from bayestrees.terms.rows import PRECISION, RESIDUAL, RESPONSE, compute_log_scale_ratio

type Parameters = dict[str, np.ndarray]  # by name, with the draw as the first axis

# Added to each squared residual, so that an exact fit cannot drive the noise below what float32
# sums resolve: a thousandth of the target's standard deviation.
NOISE_FLOOR = 1e-6


@dataclass(eq=False)
class Likelihood:
    """Links one predictor to its rows.

    The state of `update` is `parameters`. `terms.rows` lists what else it reads and writes.
    """

    name: ClassVar[str]
    update: ClassVar[StepKernel]
    has_noise: ClassVar[bool] = False  # whether variance terms can scale its precision
    is_coupled: ClassVar[bool] = False  # whether its link offset depends on the other predictors

    dataset: Dataset
    parameters: np.ndarray = field(default_factory=lambda: np.zeros(0))  # initial values
    intercept: float = 0.0  # prior mean of the predictor
    # A simpler likelihood for the start of the warm-up, when the residuals are still mostly
    # signal, which a flexible one could permanently mistake for noise.
    warmup_likelihood: Likelihood | None = None

    def compute_link_offset(self, fits: np.ndarray, index: int) -> np.ndarray:
        """LINK_OFFSET of predictor `index`, from the (predictor, row) values of all of them."""
        raise NotImplementedError

    def name_parameters(self, draws: np.ndarray, variance_factor: np.ndarray) -> Parameters:
        """`draws` is (draw, parameter), and `variance_factor` the mean of 1 / PRECISION_FACTOR."""
        return {}


class BlockDraws:
    """A posterior's draws at a block of rows. Each predictor is evaluated on first use."""

    def __init__(
        self,
        evaluate: Callable[[str], np.ndarray],
        parameters: Parameters,
        exposure: np.ndarray | float = 1.0,
    ) -> None:
        self._evaluate, self.parameters, self.exposure = evaluate, parameters, exposure
        self._cache: dict[str, Any] = {}

    def __getitem__(self, predictor: str) -> np.ndarray:
        """(draw, padded row) float32. It is shared, so it must not be modified."""
        return self.compute_once(predictor, lambda: self._evaluate(predictor))

    def compute_once[T](self, key: str, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]


@dataclass(frozen=True)
class Family(ABC):
    """The distribution of y given the predictors. Its fields are saved with the model."""

    name: ClassVar[str]  # as `family_` reports it
    tag: ClassVar[str]  # identifies the class in model files, so it never changes
    has_noise: ClassVar[bool] = False  # whether it has a predictor "noise": log(precision factor)
    takes_exposure: ClassVar[bool] = False
    is_coupled: ClassVar[bool] = False  # whether its predictors are identified only jointly

    @classmethod  # noqa: B027
    def validate_target(cls, y: np.ndarray) -> None:
        """Raise InputError for a target outside the family's support."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        return cls()

    @property
    def n_classes(self) -> int:
        return 0

    @property
    def units(self) -> tuple[float, float]:
        """y = center + scale * `compute_mean`, which keeps float32 draws accurate."""
        return 0.0, 1.0

    @property
    def is_discrete(self) -> bool:
        return self.n_classes > 0

    @property
    def predictor_names(self) -> tuple[str, ...]:
        """One for each likelihood. They are keys in model files."""
        return ("mean",)

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Of one draw. Scalars are monitored, and shown by ArviZ."""
        return {}

    @abstractmethod
    def build_likelihoods(self, dataset: Dataset) -> list[Likelihood]: ...

    @abstractmethod
    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        """(draw, row[, class]): the mean of y in `units`, or the probability of a class."""

    @abstractmethod
    def compute_log_density(self, draws: BlockDraws, y: np.ndarray) -> np.ndarray:
        """(draw, row)."""

    @abstractmethod
    def sample_outcomes(self, draws: BlockDraws, rng: Generator) -> np.ndarray:
        """(draw, row)."""

    def compute_variance(self, draws: BlockDraws) -> np.ndarray:
        """(draw, row), in regression: the variance of y in `units`, up to a constant factor."""
        raise NotImplementedError

    def compute_quantile(self, draws: BlockDraws, probability: np.ndarray | float) -> np.ndarray:
        """(row,), in regression: a quantile of the posterior predictive distribution."""
        raise NotImplementedError


def validate_support(
    is_valid: np.ndarray, y: np.ndarray, family: str, expected: str, remedy: str
) -> None:
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(
            f"Expected {expected} for the {family} family; got a target of {y[index]:g} at "
            f"position {index} ({(~is_valid).sum():,} of {len(y):,} rows are invalid). {remedy}"
        )


@inline
def get_fit(rows: np.ndarray, i: int) -> float:
    """The predictor at row `i`."""
    return float(np.float64(rows[RESPONSE, i]) - rows[RESIDUAL, i])


@inline
def set_working_response(
    rows: np.ndarray, i: int, fit: float, residual: float, precision: float
) -> None:
    rows[RESPONSE, i], rows[RESIDUAL, i], rows[PRECISION, i] = fit + residual, residual, precision


@inline
def set_binomial_response(
    rng: Generator,
    rows: np.ndarray,
    i: int,
    fit: float,
    log_odds: float,
    successes: float,
    trials: float,
) -> None:
    """By Polya-gamma augmentation (Polson, Scott and Windle, 2013)."""
    # A precision nearer 0 is as uninformative, but its response would exceed float32's accuracy.
    precision = max(sample_polya_gamma(rng, trials, log_odds), 2e-4 * trials)
    set_working_response(rows, i, fit, (successes - trials / 2) / precision - log_odds, precision)


@inline
def compute_scale_prior_ratio(scale: float, context: Record) -> float:
    """The log prior ratio, with the Jacobian, of rescaling all terms and their priors."""
    if not scale < context.max_scale:
        return -math.inf
    return compute_log_scale_ratio(scale, context.scale_dof, context.scale_rate)
