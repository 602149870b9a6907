"""A monotone transform from the latent scale z, on which the terms add up, to the target y."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import fft
from scipy.special import boxcox, ndtr, ndtri

from bayestrees.data.checks import declare_keys
from bayestrees.data.dataset import Dataset
from bayestrees.families.normal_math import Mixture
from bayestrees.kernels.compiler import entry_point

_N_POWER_KNOTS, _N_RANK_KNOTS = 400, 40
# Outcomes are bounded at this many training ranges beyond the data. A normal tail on a log scale
# would otherwise let values never observed dominate the mean.
_MAX_EXTRAPOLATION = 4.0
_N_MEANS, _N_SDS, _MAX_SD = 2048, 96, 8.0  # the grid of the table of moments


@declare_keys("z y")
@dataclass(frozen=True)
class MonotoneTransform:
    """y is linear in z between the knots, and constant beyond.

    Where y is constant, z is interval-censored: a rating, say, or a cap.
    """

    z: tuple[float, ...]
    y: tuple[float, ...]

    def __post_init__(self) -> None:
        knots = np.array([self.z, self.y])
        if not (np.isfinite(knots).all() and (np.diff(knots) >= 0).all() and np.ptp(self.y) > 0):
            raise ValueError("expected finite, increasing knots in the target's transform")

    @classmethod
    def from_power(
        cls, dataset: Dataset, power: float, lower: float | None, upper: float | None
    ) -> tuple[Self, float]:
        """A Box-Cox power of the distance from `lower`, minus that of the distance from `upper`.

        Also returns the standard deviation by which it was divided.
        """
        y, span = dataset.target, np.ptp(dataset.target)
        first = y.min() - _MAX_EXTRAPOLATION * span if lower is None else lower
        last = y.max() + _MAX_EXTRAPOLATION * span if upper is None else upper
        grids, sides = [np.array([first, last])], []
        for bound, sign in ((lower, 1), (upper, -1)) if power != 1 else ():
            if bound is not None:
                distance = sign * (y - bound)
                # Without this shift, a value at or near the bound is an outlier on a log scale.
                divisor = 2 if distance.min() == 0 else 20
                shift = np.quantile(distance[distance > 0], 0.01) / divisor
                steps = np.geomspace(shift, last - first + shift, _N_POWER_KNOTS) - shift
                grids.append(bound + sign * steps[1:-1])
                sides.append((bound, sign, shift))
        knots = np.unique(np.concatenate(grids))
        powers = [
            sign * boxcox((sign * (knots - bound) + shift) / span, power)
            for bound, sign, shift in sides
        ]
        z = np.sum(powers or [knots], axis=0)
        mean, sd = dataset.compute_mean_and_sd(np.interp(y, knots, z))
        return cls(tuple(((z - mean) / sd).tolist()), tuple(knots.tolist())), sd

    @classmethod
    def from_ranks(
        cls, dataset: Dataset, is_atom: np.ndarray, lower: float | None, upper: float | None
    ) -> Self:
        """Normal scores. `is_atom` marks the distinct values of y that are censored intervals."""
        values, inverse = np.unique(dataset.target, return_inverse=True)
        mass = np.bincount(inverse, dataset.weights) / dataset.weights.sum()
        cdf = np.cumsum(mass)
        midpoints = ndtri((cdf - mass / 2).clip(1e-12, 1 - 1e-12))
        grid = np.linspace(midpoints[0], midpoints[-1], _N_RANK_KNOTS)[:-1]
        indices = np.append(np.searchsorted(midpoints, grid), len(values) - 1)
        knots = []
        for i in np.union1d(indices, np.flatnonzero(is_atom)):
            edges = [cdf[i - 1]] * int(i > 0) + [cdf[i]] * int(i < len(values) - 1)
            scores = ndtri(np.clip(edges, 1e-12, 1 - 1e-12)) if is_atom[i] else [midpoints[i]]
            knots += [(float(score), float(values[i])) for score in scores]
        z, y = zip(*knots, strict=True)
        # An end that is not an atom is extended, or its one extreme row would be censored.
        ends = values[[0, -1]] + np.ptp(values) * np.array([-0.25, 0.25])
        first, last = ends.clip(lower, upper).tolist()
        if not is_atom[0]:
            z, y = (z[0] - 2, *z), (first, *y)
        if not is_atom[-1]:
            z, y = (*z, z[-1] + 2), (*y, last)
        return cls(z, y)

    @cached_property
    def _knots(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.z), np.array(self.y)

    def to_outcome(self, z: np.ndarray) -> np.ndarray:
        return np.interp(z, *self._knots)

    def to_latent_bounds(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The smallest and the largest z that map to each y."""
        z, knots = self._knots
        start, stop = np.searchsorted(knots, y, "left"), np.searchsorted(knots, y, "right")
        interpolated, is_knot = np.interp(y, knots, z), start < stop
        lower = np.where(is_knot, z[start.clip(max=len(z) - 1)], interpolated)
        upper = np.where(is_knot, z[stop - 1], interpolated)
        return np.where(y <= knots[0], -np.inf, lower), np.where(y >= knots[-1], np.inf, upper)

    def to_latent(self, y: np.ndarray) -> np.ndarray:
        """One z for each y: of an interval, the median under a standard normal."""
        lower, upper = self.to_latent_bounds(y)
        median = ndtri(((ndtr(lower) + ndtr(upper)) / 2).clip(1e-15, 1 - 1e-15))
        return np.where(lower == upper, lower, median.clip(lower, upper))

    def compute_log_jacobian(self, y: np.ndarray) -> np.ndarray:
        """log(dz / dy)."""
        z, knots = self._knots
        segment = (np.searchsorted(knots, y, "right") - 1).clip(0, len(z) - 2)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(np.diff(z) / np.diff(knots))[segment]

    def compute_moments(
        self, location: np.ndarray, factor: np.ndarray, errors: Mixture
    ) -> tuple[np.ndarray, np.ndarray]:
        """(draw, row): the mean and variance of y - y[0], for z = location + factor * error."""
        out = np.zeros((2, *location.shape))
        components = tuple(map(np.ascontiguousarray, errors))
        _interpolate_moments(*self._moment_table, location, factor, components, out)
        return out[0], np.maximum(out[1] - out[0] ** 2, 0)

    @cached_property
    def _moment_table(self) -> tuple[np.ndarray, float, float]:
        """(sd, mean, 2): two moments of y - y[0] under a normal z; the grid's start and density."""
        start, stop = self.z[0] - 4, self.z[-1] + 4
        grid, spacing = np.linspace(start, stop, _N_MEANS, retstep=True)
        increments = np.diff((self.to_outcome(grid) - self.y[0]) ** np.array([[1], [2]]))
        sds = _MAX_SD * np.linspace(1e-4, 1, _N_SDS)[:, None] ** 2
        # Each increment counts with the probability that z exceeds it, which is a convolution.
        exceedance = ndtr(spacing * (np.arange(1 - _N_MEANS, _N_MEANS) + 0.5) / sds)
        spectrum = fft.rfft(exceedance, 4 * _N_MEANS)[:, None] * fft.rfft(increments, 4 * _N_MEANS)
        table = fft.irfft(spectrum)[..., _N_MEANS - 2 : 2 * _N_MEANS - 2]
        table = table.clip(0, increments.sum(axis=1, keepdims=True))
        return np.ascontiguousarray(table.transpose(0, 2, 1)), start, float(1 / spacing)

    def __getstate__(self) -> dict[str, object]:
        return {"z": self.z, "y": self.y}  # the table is megabytes, and cheap to recompute


@entry_point
def _interpolate_moments(
    table: np.ndarray,
    start: float,
    density: float,
    location: np.ndarray,
    factor: np.ndarray,
    components: tuple[np.ndarray, ...],
    out: np.ndarray,
) -> None:
    weights, means, sds = components
    for draw in range(len(location)):
        for k in range(weights.shape[1]):
            weight, mean = weights[draw, k], means[draw, k]
            scaled_sd = sds[draw, k] * (_N_SDS - 1) ** 2 / _MAX_SD
            for i in range(location.shape[1]):
                u = (location[draw, i] + factor[draw, i] * mean - start) * density
                v = np.sqrt(abs(factor[draw, i] * scaled_sd))
                if u != u or v != v:
                    out[0, draw, i] = np.nan
                    continue
                u, v = min(max(u, 0.0), _N_MEANS - 1.001), min(v, _N_SDS - 1.001)
                a, b = np.uint32(v), np.uint32(u)
                u, v = u - b, v - a
                for moment in range(2):
                    low = table[a, b, moment] * (1 - u) + table[a, b + 1, moment] * u
                    high = table[a + 1, b, moment] * (1 - u) + table[a + 1, b + 1, moment] * u
                    out[moment, draw, i] += weight * (low + v * (high - low))
