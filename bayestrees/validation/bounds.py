"""Distribution-free, finite-sample bounds."""

import math
from typing import Any

import numpy as np
from scipy.special import betainc, betaincinv


def compute_conformal_rank(n_rows: int, level: float) -> int:
    """The 1-based rank of the conformal quantile at `level`; above `n_rows` if rows are too few."""
    return math.ceil(round((n_rows + 1) * level, 9))


def compute_binomial_p_value(n_losses: Any, n_rows: Any, rate: float) -> Any:
    """P(at most `n_losses`) if the true loss rate is `rate`. Counts may be fractional."""
    n_correct = np.subtract(n_rows, n_losses)
    cdf = betainc(np.maximum(n_correct, 1e-300), np.add(n_losses, 1), 1 - rate)
    return np.where(n_correct > 0, cdf, 1.0)


def compute_binomial_interval(
    n_losses: float, n_rows: float, confidence: float = 0.95
) -> tuple[float, float]:
    """The exact (Clopper-Pearson) confidence interval of a rate."""
    tail = (1 - confidence) / 2

    def compute_upper_bound(count: float) -> float:
        return 1 - float(betaincinv(n_rows - count, count + 1, tail)) if count < n_rows else 1.0

    return 1 - compute_upper_bound(n_rows - n_losses), compute_upper_bound(n_losses)


def compute_min_sample_size(rate: float, delta: float) -> int:
    """The smallest row count at which zero losses give a p-value <= `delta` against `rate`."""
    return math.ceil(math.log(delta) / math.log1p(-rate))
