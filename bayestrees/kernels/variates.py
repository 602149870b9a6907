"""The Metropolis test, and variates that NumPy lacks or Numba cannot draw without allocating."""

import math

import numpy as np
from numpy.random import Generator

from bayestrees.kernels.compiler import inline

_POLYA_GAMMA_TERMS = 2


def accept_metropolis_in_python(rng: Generator, log_ratio: float) -> bool:
    """True with probability min(1, exp(`log_ratio`)); never for NaN."""
    return log_ratio > -rng.standard_exponential()


accept_metropolis = inline(accept_metropolis_in_python)


@inline
def sample_index(rng: Generator, n: int) -> int:
    return int(rng.random() * n)


@inline
def sample_step(rng: Generator) -> float:
    """A random-walk step of widely varying scale, since the posterior's width is unknown."""
    return rng.standard_normal() * math.exp(0.5 - 4 * rng.random() ** 2)


@inline
def sample_precision(rng: Generator, dof: float, sum_of_squares: float) -> float:
    return 2 * rng.standard_gamma(dof / 2) / sum_of_squares


@inline
def sample_normal_above(rng: Generator, bound: float) -> float:
    """A standard normal truncated to exceed `bound` (Robert, 1995)."""
    if bound < 0:
        while True:
            z = rng.standard_normal()
            if z > bound:
                return z
    rate = (bound + math.sqrt(bound * bound + 4)) / 2
    while True:
        z = bound + rng.standard_exponential() / rate
        if not 2 * rng.standard_exponential() <= (z - rate) * (z - rate):  # NaN must not loop
            return z


@inline
def sample_normal_between(rng: Generator, lower: float, upper: float) -> float:
    sign = 1.0
    if -lower > upper:
        sign, lower, upper = -1.0, -upper, -lower
    mode = max(lower, 0.0)
    is_narrow = upper * upper - mode * mode < 4
    while True:
        if is_narrow:
            z = lower + (upper - lower) * rng.random()
            if 2 * rng.standard_exponential() > z * z - mode * mode:
                return sign * z
        else:
            z = sample_normal_above(rng, lower)
            if not z > upper:
                return sign * z


@inline
def sample_poisson(rng: Generator, mean: float) -> float:
    """Count the arrivals of a Poisson process. A batch overshoots with probability below 1e-12."""
    arrivals = 0.0
    while mean > 100:
        batch_size = np.floor(0.4 * mean)
        arrivals, mean = arrivals + batch_size, mean - rng.standard_gamma(batch_size)
    while True:
        mean -= rng.standard_exponential()
        if not mean > 0:
            return arrivals
        arrivals += 1


@inline
def sample_inverse_gaussian(rng: Generator, mean: float, shape: float) -> float:
    """Michael, Schucany and Haas (1976), through the larger root, which has no cancellation."""
    z = rng.standard_normal()
    half = mean * z * z / (2 * shape)
    ratio = 1 + half + math.sqrt(half * (2 + half))
    return mean * ratio if rng.random() * (1 + ratio) < 1 else mean / ratio


@inline
def sample_polya_gamma(rng: Generator, shape: float, tilt: float) -> float:
    """The series' first gamma terms, plus one gamma with the mean and variance of the remainder."""
    c = max(abs(tilt), 0.02)  # below, the moments barely change and their formulas lose precision
    decay = math.exp(-c)
    tanh = (1 - decay) / (1 + decay)
    mean, variance = tanh / (2 * c), (2 * tanh - c * (1 - tanh * tanh)) / (4 * c * c * c)
    partial_sum = 0.0
    for k in range(_POLYA_GAMMA_TERMS):
        scale = 2 / (4 * math.pi * math.pi * (k + 0.5) * (k + 0.5) + c * c)
        partial_sum += scale * rng.standard_gamma(shape)
        mean, variance = mean - scale, variance - scale * scale
    return partial_sum + variance / mean * rng.standard_gamma(shape * mean * mean / variance)
