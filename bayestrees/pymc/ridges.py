"""Moves along posterior ridges, on which a term's intercept trades off with other parameters.

The data identify the sum of a term and an intercept, group effects or cut points, but not its
parts. Updated in turn, the parts would mix very slowly. Here they are shifted jointly.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bayestrees.kernels.variates import accept_metropolis_in_python
from bayestrees.pymc.density import PROBE, Density, Values

type ShiftRatio = Callable[[dict[str, float]], float]  # the trees' log prior ratio, by term shifts

_MAX_MISMATCH = 0.2
_MAX_INTERCEPT_CANDIDATES = 32  # in a variable of up to this size, any element may be an intercept
_MIN_ANCHOR_GAIN = 4.0  # in log density
_N_PROPOSALS, _TARGET_ACCEPTANCE = 3, 0.44


@dataclass
class Ridge:
    """Raising `term` by 1 is about cancelled by lowering other values by rate * `directions`."""

    term: str
    scale: float
    directions: Values
    rate: float
    anchor: Values
    step_size: float = 0.1  # relative to `scale`

    def sample_shift(
        self,
        rng: np.random.Generator,
        density: Density,
        values: Values,
        shift_ratio: ShiftRatio,
        adaptation_rate: float,
    ) -> tuple[Values, dict[str, float]]:
        """Random-walk Metropolis. Returns the new values, and how far each term was shifted.

        During tuning, the move returns to `anchor` unless it finds a far better point. NUTS then
        adapts to the ridge's width, and not to its length, which would make its steps too short.
        """
        # The rate may depend on fixed parameters, such as the sd of non-centred effects. It must
        # not depend on those that move, or the reverse move would be on another line.
        anchored = values | {name: self.anchor[name] for name in (self.term, *self.directions)}
        rate, _ = _match_rate(
            density, anchored, self.term, self.scale, self.directions, self.rate, 2
        )
        rate = rate if math.isfinite(rate) else self.rate
        if adaptation_rate:
            self.rate = rate
        line = self.build_line(rate)
        slopes = {name: float(line[name]) for name in density.term_names if name in line}
        position = 0.0
        logp = initial_logp = density.compute_logp(values)
        for _ in range(_N_PROPOSALS):
            proposal = position + self.step_size * self.scale * rng.standard_normal()
            proposed = density.compute_logp(_move_along(values, line, proposal))
            proposed += shift_ratio({name: proposal * slope for name, slope in slopes.items()})
            if is_accepted := accept_metropolis_in_python(rng, proposed - logp):
                position, logp = proposal, proposed
            self.step_size *= math.exp(adaptation_rate * (is_accepted - _TARGET_ACCEPTANCE))
        if adaptation_rate and logp > initial_logp + _MIN_ANCHOR_GAIN:
            self.anchor = _move_along(values, line, position)
        elif adaptation_rate:
            name = next(iter(self.directions))
            direction = np.broadcast_to(line[name], values[name].shape)
            position = np.sum((self.anchor[name] - values[name]) * direction) / np.sum(direction**2)
        shifts = {name: position * slope for name, slope in slopes.items()}
        return _move_along(values, line, position), shifts

    def build_line(self, rate: float) -> Values:
        return {self.term: np.array(1.0)} | {name: -rate * u for name, u in self.directions.items()}


def find_ridges(density: Density, values: Values, scales: dict[str, float]) -> list[Ridge]:
    ridges = []
    for index, (term, scale) in enumerate(scales.items()):
        names = [name for name in density.continuous_names if name not in list(scales)[: index + 1]]
        for name in names:
            matches = [
                (*_match_rate(density, values, term, scale, {name: direction}, rate, 6), direction)
                for direction in _list_directions(values[name], name in scales)
                for rate in (1.0, 1 / scale)
            ]
            rate, mismatch, direction = min(matches, key=lambda match: match[1])
            if mismatch < _MAX_MISMATCH:
                ridges.append(Ridge(term, scale, {name: direction}, rate, values))
                _add_parents(density, ridges[-1], [name for name in names if name not in scales])
    return ridges


def _list_directions(value: np.ndarray, is_term: bool) -> Iterator[np.ndarray]:
    """All elements at once, then single ones. The first is the location of ordered cut points."""
    yield np.array(1.0)
    if not is_term and value.size > 1:
        for unit in np.eye(
            value.size if value.size <= _MAX_INTERCEPT_CANDIDATES else 1, value.size
        ):
            yield unit.reshape(value.shape)


def _match_rate(
    density: Density,
    values: Values,
    term: str,
    scale: float,
    directions: Values,
    rate: float,
    n_iterations: int,
) -> tuple[float, float]:
    """The rate at which `directions` change the gradient as the term does, and the mismatch."""
    step, start = PROBE * scale, density.compute_gradient(values, term, values[term])
    expected = density.compute_gradient(values, term, values[term] + step) - start
    mismatch = math.inf
    for _ in range(n_iterations):
        actual = (
            density.compute_gradients(_move_along(values, directions, rate * step))[term] - start
        )
        if not (product := expected @ actual):
            return math.nan, math.inf
        mismatch = np.square(expected - actual).sum() / np.square(expected).sum()
        rate *= math.copysign(np.abs(expected).sum() / np.abs(actual).sum(), product)
        if mismatch < 1e-12:
            break
    return rate, mismatch if mismatch >= 0 else math.inf


def _add_parents(density: Density, ridge: Ridge, names: list[str]) -> None:
    """Add the variables that flatten the ridge, such as the mean of centred group effects."""

    def compute_curvature(extra: Values) -> float:
        line, step = ridge.build_line(ridge.rate) | extra, PROBE * ridge.scale
        ends = (density.compute_logp(_move_along(ridge.anchor, line, s * step)) for s in (-1, 1))
        return abs(2 * density.compute_logp(ridge.anchor) - sum(ends))

    for name in (name for name in names if name not in ridge.directions):
        if compute_curvature({name: np.array(-ridge.rate)}) < compute_curvature({}) / 2:
            ridge.directions[name] = np.array(1.0)


def _move_along(values: Values, line: Values, distance: float) -> Values:
    return values | {
        name: np.asarray(values[name] + distance * direction, values[name].dtype)
        for name, direction in line.items()
    }
