"""An estimator's validated parameters, and the model that they specify."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from annotated_types import Gt, Interval

from bayestrees.data.checks import FiniteFloat, validate_fields
from bayestrees.errors import InputError
from bayestrees.families.base import Likelihood
from bayestrees.terms.base import TermOptions

DEFAULT_CHAINS = 4
N_SOFT_TREES, N_HARD_TREES = 40, 200
N_TREES_PER_CLASS = 12  # in a softmax with oblivious trees
PRIOR_SD = 1.5  # of the sum of trees, in standard units or on the link scale
MIN_LARGE_ROWS = 2_500


@dataclass(frozen=True)
class BartSettings:
    """None leaves a choice to the engine."""

    engine: Literal["gibbs", "pymc"] = "gibbs"
    family: str = "auto"
    n_trees: Annotated[int, Interval(ge=1, le=5_000)] | None = None
    chains: Annotated[int, Interval(ge=1, le=256)] | None = None
    warmup: Annotated[int, Interval(ge=0, le=10_000_000)] | None = None
    draws: Annotated[int, Interval(ge=1, le=1_000_000)] | None = None
    soft: bool | None = None
    sparse: bool | None = None
    deep: bool | None = None
    varying_noise: bool | None = None
    budget: Annotated[FiniteFloat, Gt(0)] = 1.0
    n_jobs: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.n_jobs == 0:
            raise InputError("Expected `n_jobs` to be a nonzero integer; got 0.")

    @property
    def n_chains(self) -> int:
        """The initial number."""
        return int(self.chains or DEFAULT_CHAINS)

    @property
    def is_classic(self) -> bool:
        """Whether this is the BART of Chipman et al. (2010)."""
        return self.soft is False and self.sparse is False


def is_large(likelihood: Likelihood) -> bool:
    return likelihood.dataset.n_rows >= MIN_LARGE_ROWS


def get_update_interval(likelihood: Likelihood) -> int:
    """Sweeps for each update of an expensive term. Latent responses need more sweeps to mix."""
    return (1 if likelihood.has_noise else 2) if is_large(likelihood) else 4


def specify_model(likelihood: Likelihood, settings: BartSettings) -> tuple[Likelihood, TermOptions]:
    """The likelihood with its final intercept, and the options of its predictor's terms."""
    soft, prior_sd = settings.soft is not False, PRIOR_SD
    deep = False if settings.deep is None and not soft else settings.deep
    varying_noise = soft if settings.varying_noise is None else settings.varying_noise
    n_trees = N_SOFT_TREES if soft else N_HARD_TREES
    if likelihood.is_coupled and deep is not False:
        n_trees = N_TREES_PER_CLASS
    if settings.is_classic and likelihood.has_noise:
        # Chipman et al. put two prior standard deviations on each half of the target's range.
        y = (likelihood.warmup_likelihood or likelihood).dataset.target
        prior_sd = max(np.ptp(y) / 4, 1e-3)
        likelihood = replace(likelihood, intercept=(y.min() + y.max()) / 2)
    return likelihood, TermOptions(
        likelihood.dataset.design,
        likelihood.dataset.n_rows,
        int(settings.n_trees or n_trees),
        prior_sd,
        soft,
        sparse=settings.sparse is not False,
        deep=deep,
        varying_noise=varying_noise and likelihood.has_noise,
        is_classic=settings.is_classic,
        is_coupled=likelihood.is_coupled,
        update_interval=get_update_interval(likelihood),
    )
