"""Validation of an interval's options, and equal-tailed intervals from draws."""

from numbers import Real

import numpy as np

from bayestrees.errors import InputError

INTERVAL_KINDS = ("credible", "predictive")


def validate_level(level: float, name: str = "level") -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"Expected `{name}` between 0 and 1, such as 0.9; got {level!r}.")


def validate_kind(kind: str) -> None:
    if kind not in INTERVAL_KINDS:
        raise InputError(f"Expected `kind` to be 'credible' or 'predictive'; got {kind!r}.")


def validate_interval(level: float, kind: str, is_classifier: bool) -> None:
    validate_level(level)
    validate_kind(kind)
    if kind == "predictive" and is_classifier:
        raise InputError(
            "Expected `kind='credible'`, as a classifier's intervals are for a probability; "
            "got 'predictive'."
        )


def compute_credible_bounds(draws: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles over the first axis, as `np.quantile` gives; a vectorized sort is much faster."""
    ordered = np.moveaxis(draws, 0, -1).copy()
    ordered.sort()
    position = (len(draws) - 1) * (1 - level) / 2
    outer = int(position)
    inner, fraction = min(outer + 1, len(draws) - 1), position - outer
    lower, upper = (
        tail[..., outer] + fraction * (tail[..., inner] - tail[..., outer]).astype(np.float64)
        for tail in (ordered, ordered[..., ::-1])
    )
    return lower, upper
