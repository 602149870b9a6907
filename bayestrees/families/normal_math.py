"""The normal distribution function, and quantiles of normal mixtures, as compiled kernels."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from bayestrees.kernels.compiler import entry_point
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    broadcast_scalar,
    load_vector,
    select_greater,
    store_vector,
)

_MAX_Z, _KNOTS_PER_UNIT = 37, 128  # float64 underflows soon after _MAX_Z
_KNOTS = np.arange(-_MAX_Z * _KNOTS_PER_UNIT, _MAX_Z * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
_DENSITY = np.exp(-(_KNOTS**2) / 2) / np.sqrt(2 * np.pi)
# The Taylor series about the nearest knot: a relative error below 1e-7 for values above 1e-17.
_SERIES = np.column_stack(
    [ndtr(_KNOTS), _DENSITY, -_KNOTS * _DENSITY / 2, (_KNOTS**2 - 1) * _DENSITY / 6]
)
# Abramowitz and Stegun 26.2.19: the normal tail is p(|z|)^-16 / 2, to within 1.5e-7.
D1, D2, D3, D4, D5, D6 = 0.049867347, 0.0211410061, 0.0032776263, 3.80036e-5, 4.88906e-5, 5.383e-6
_MAX_NEWTON_STEPS = 40
_MAX_COMPONENTS = 1024


class Mixture(NamedTuple):
    """A mixture of normals for each draw. Each field is (draw, component)."""

    weights: np.ndarray
    means: np.ndarray
    sds: np.ndarray


def compute_normal_cdf(z: np.ndarray) -> np.ndarray:
    """Float64 from float32, several times faster than SciPy."""
    out = np.empty(z.shape)
    _evaluate_series(z.ravel(), _SERIES, out.ravel())
    return out


@entry_point
def _evaluate_series(z: np.ndarray, series: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(z)):
        value = np.float64(z[i])
        if not abs(value) < _MAX_Z:
            out[i] = 1.0 if value > 0 else 0.0 if value < 0 else value
            continue
        k = np.uint32((value + _MAX_Z) * _KNOTS_PER_UNIT + 0.5)
        t = value + _MAX_Z - k / _KNOTS_PER_UNIT
        out[i] = series[k, 0] + t * (series[k, 1] + t * (series[k, 2] + t * series[k, 3]))


def compute_scaled_quantile(
    location: np.ndarray, factor: np.ndarray, errors: Mixture, probability: np.ndarray | float
) -> np.ndarray:
    """(row,): a quantile of location + factor * error, over the draws."""
    thinned = slice(None, None, max(errors.weights.size // _MAX_COMPONENTS, 1))
    weights, means, sds = (values[thinned, :, None].astype(np.float32) for values in errors)
    location, factor, n_rows = location[thinned, None], factor[thinned, None], location.shape[1]
    mean, sd = (array.reshape(-1, n_rows) for array in (location + factor * means, factor * sds))
    return compute_mixture_quantile(mean, sd, probability, weights.ravel())


def compute_mixture_quantile(
    mean: np.ndarray,
    sd: np.ndarray,
    probability: np.ndarray | float,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """`mean` and `sd` are (component, padded row) float32. There is no simulation error.

    This is a bracketed Newton's method on the probit scale, where a normal's cdf is linear.
    """
    # Float32 resolves a small tail better than its complement, so upper quantiles are mirrored.
    sign = np.where(np.asarray(probability) > 0.5, -1, 1).astype(np.float32)
    z = ndtri(np.minimum(probability, np.subtract(1, probability)).clip(1e-12)).astype(np.float32)
    mean = sign * mean
    quantiles = mean + z * sd
    low, high, x = quantiles.min(axis=0), quantiles.max(axis=0), np.average(quantiles, 0, weights)
    inverse_sd, sums = 1 / sd, np.empty((2, mean.shape[1]), np.float32)
    # The tolerance is on a step; the error after it is about its square.
    tolerance = 0.01 * sd.mean(axis=0) if weights is None else 0.003 * np.average(sd, 0, weights)
    weights = np.ones(len(mean), np.float32) if weights is None else weights
    is_active = np.ones(len(x), bool)
    for _ in range(_MAX_NEWTON_STEPS):
        _sum_normal_cdfs(mean, inverse_sd, weights, x[None], sums)
        cdf, density = sums / weights.sum()
        current_z = ndtri(cdf.clip(1e-20, 1 - 1e-7))
        low, high = np.where(current_z < z, x, low), np.where(current_z < z, high, x)
        step = (z - current_z) * np.exp(-(current_z**2) / 2) / (2 * np.pi) ** 0.5 / density
        is_bracketed = (low <= x + step) & (x + step <= high)
        # A converged row is frozen, so that it never depends on the other rows of its batch.
        x = np.where(is_active, np.where(is_bracketed, x + step, (low + high) / 2), x)
        # On a narrow component's flank a step is short, although the root is still far off.
        is_near = is_bracketed & (abs(current_z - z) < 0.03)
        is_active &= np.where(is_near, abs(step), 100 * (high - low)) > tolerance
        if not is_active.any():
            break
    return (sign * x).astype(np.float64)


@entry_point
def _sum_normal_cdfs(
    mean: np.ndarray, inverse_sd: np.ndarray, weights: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """Sum the cdfs and densities of (component, row) normals at `x[0]`, into out[0] and out[1]."""
    for i in range(0, mean.shape[1], FLOAT_LANES):
        point = load_vector(x, 0, i)
        cdf = density = broadcast_scalar(0.0)
        for k in range(len(mean)):
            scale = load_vector(inverse_sd, k, i)
            z = (point - load_vector(mean, k, i)) * scale
            a = select_greater(z, 0.0, z, 0.0 - z)
            a = select_greater(a, 8.0, 8.0, a)  # beyond, the powers would be subnormal and slow
            root = 1.0 / (1.0 + a * (D1 + a * (D2 + a * (D3 + a * (D4 + a * (D5 + a * D6))))))
            slope = D1 + a * (2 * D2 + a * (3 * D3 + a * (4 * D4 + a * (5 * D5 + a * (6 * D6)))))
            power = root * root
            power *= power
            power *= power
            tail = 0.5 * (power * power)
            cdf += weights[k] * select_greater(z, 0.0, 1.0 - tail, tail)
            density += np.float32(16 * weights[k]) * tail * root * slope * scale
        store_vector(out, 0, i, cdf)
        store_vector(out, 1, i, density)
