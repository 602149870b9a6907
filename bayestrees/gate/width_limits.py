"""The default limits on an interval's width, from the intervals of training rows."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

LEVELS = np.array([0.5, 0.8, 0.9, 0.99])  # at which limits are measured and stored
_ROUTED_FRACTION = 0.05
# Where all rows are about equally certain, the widest intervals are wide by chance alone.
_MIN_RATIO_TO_MEDIAN = 1.25
_MIN_PROBABILITY_SD = 0.03


class RelativeLimit(NamedTuple):
    """A limit on the width of a 90% predictive interval, as a fraction of its prediction."""

    fraction: float = 0.0  # 0 unless the target is positive
    is_default: bool = False  # an absolute limit would route only the large predictions


def compute_relative_limit(summary: Any) -> RelativeLimit:
    """For a positive target. It is the default if relative widths vary less than absolute ones."""
    width, mean = np.maximum([summary.upper - summary.lower, summary.mean], 1e-100)
    is_default = bool(np.log(width / mean).std() < np.log(width).std())
    return RelativeLimit(_compute_threshold(width / mean), is_default)


def compute_width_limit(summary: Any, level: float, is_classifier: bool) -> float:
    """`summary` has the rows' `mean`, `lower` and `upper` at `level`."""
    width = summary.upper - summary.lower
    if width.ndim == 2:
        width = width[np.arange(len(width)), summary.mean.argmax(axis=1)]
    min_width = 2 * ndtri((1 + level) / 2) * _MIN_PROBABILITY_SD if is_classifier else 0.0
    return max(_compute_threshold(width), min_width)


def interpolate_limit(limits: np.ndarray, level: float) -> float:
    """From the limits at LEVELS. Between them, a width grows as a normal interval's would."""
    z, measured_z = ndtri((1 + level) / 2), ndtri((1 + LEVELS) / 2)
    return float(z * np.interp(z, measured_z, limits / measured_z))


def _compute_threshold(widths: np.ndarray) -> float:
    high, median = np.quantile(widths, [1 - _ROUTED_FRACTION, 0.5])
    return float(max(high, _MIN_RATIO_TO_MEDIAN * median))
