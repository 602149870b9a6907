"""The warm-up schedule.

Likelihood tempering raises the rows' weight in steps, or many rows would force deep trees that take
very long to prune. Sparse priors, variance terms and a flexible likelihood wait for a quarter of
the warm-up, so that they do not adapt to an unfinished fit. Late terms join after that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayestrees.terms.base import LATE_START_FRACTION, LateTerm, Term, TermSchedule

INITIAL_TOTAL_WEIGHT = 1000
TEMPERING_FRACTION, N_TEMPERING_STEPS = 0.75, 16  # of the sweeps before the late terms start
TRIAL_SWEEPS = 30
MIN_SD_RATIO = 0.5  # an optional term's prior sd over the noise sd, for it to be kept


@dataclass(frozen=True)
class WarmupSchedule:
    adaptive_sweep: int
    inverse_temperatures: dict[int, float]  # the factor on the rows' weight, from each sweep
    late_terms: TermSchedule

    @classmethod
    def from_terms(cls, terms: Sequence[Term], warmup: int, total_weight: float) -> Self:
        fractions = [term.start_fraction for term in terms if isinstance(term, LateTerm)]
        start = int(warmup * min(fractions, default=LATE_START_FRACTION))
        n_tempered = int((start if fractions else warmup) * TEMPERING_FRACTION)
        sweeps = np.linspace(0, n_tempered, N_TEMPERING_STEPS).astype(int).tolist()
        factors = np.geomspace(min(INITIAL_TOTAL_WEIGHT / total_weight, 1), 1, N_TEMPERING_STEPS)
        return cls(
            warmup // 4,
            dict(zip(sweeps, factors, strict=True)) if factors[0] < 1 else {},
            TermSchedule(start, min(start + TRIAL_SWEEPS, warmup), warmup),
        )

    @property
    def breakpoints(self) -> tuple[int, ...]:
        return *self.inverse_temperatures, self.adaptive_sweep, *self.late_terms


def should_keep_term(variance_ratios: list[float]) -> bool:
    """Decided from all chains at the selection sweep, so that they sample the same model."""
    return bool(np.median(variance_ratios) > MIN_SD_RATIO**2)
