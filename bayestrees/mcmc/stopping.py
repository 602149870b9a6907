"""The stopping rule: how long an open-ended fit runs, on how many chains, and what it keeps.

Budgets count work, not seconds, so that a seed gives the same draws on every machine.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bayestrees.families.base import Likelihood
from bayestrees.mcmc.chain import Chain
from bayestrees.mcmc.diagnostics import MAX_STEADY_ERROR
from bayestrees.mcmc.settings import get_update_interval, is_large

# A small table can converge, and gets a fixed amount of work for that.
SMALL_WARMUP, SMALL_INITIAL_LENGTH = 400, 2000
BUDGET_SWEEPS, REFERENCE_COST = 25_000, 256_000  # a sweep of 4 chains of 40 trees over 1,000 rows
MAX_FULL_BUDGET_CLASSES = 4
# A large one aims to be steady. These lengths are multiplied by the update interval.
LARGE_WARMUP, LARGE_LENGTHS, MULTIMODAL_LENGTHS = 180, (500, 1000), (290, 340)  # initial, maximum
MAX_CHAINS = 10
WARMUP_FRACTION = 0.2  # of an open-ended chain, however long it becomes
MIN_GROWTH, MAX_GROWTH = 1.25, 3  # of the length, from one check to the next
MIN_KEPT_DRAWS, MAX_KEPT_DRAWS = 16, 640  # per chain; thinning by powers of two keeps half or more
MAX_DRAW_BYTES = 26e6  # of all draws, which also bounds the time to predict
MARGIN = 1.03  # stop a little past each threshold, so that ArviZ's estimates also pass it


class RequiredLengthRatio(NamedTuple):
    """About how many times longer the chains must be; at most 1 once the goal is reached."""

    to_converge: float
    to_steady: float

    @classmethod
    def from_estimates(cls, to_converge: float, chain_error: float) -> Self:
        return cls(MARGIN * to_converge, MARGIN * (chain_error / MAX_STEADY_ERROR) ** 2)


class SweepBudget(NamedTuple):
    """Lengths of a chain, in sweeps."""

    initial_length: int  # at which it is first checked
    convergence_length: float  # up to which convergence is pursued, and steadiness beyond
    max_length: int
    max_chains: int = 0

    @classmethod
    def from_chains(cls, chains: Sequence[Chain], budget: float) -> Self:
        likelihood = chains[0].likelihood
        if is_large(likelihood):
            interval = get_update_interval(likelihood)
            is_multimodal = any(term.is_multimodal for chain in chains for term in chain.states)
            initial, maximum = MULTIMODAL_LENGTHS if is_multimodal else LARGE_LENGTHS
            initial, maximum = interval * initial, int(interval * maximum * budget)
            if is_multimodal:
                return cls(initial, 0, maximum, int(MAX_CHAINS * budget) // 2 * 2)
            return cls(initial, maximum, maximum)
        speed = REFERENCE_COST / sum(chain.sweep_cost for chain in chains)
        length = BUDGET_SWEEPS * speed * budget
        if likelihood.is_coupled:
            # Each class has latents of its own, and many classes are seldom steady.
            length *= min(MAX_FULL_BUDGET_CLASSES / len({chain.likelihood for chain in chains}), 1)
            return cls(SMALL_INITIAL_LENGTH // 2, length, int(length))
        # Smaller problems get the same work. Larger ones mix no faster, so they get more.
        max_length = int(BUDGET_SWEEPS * max(speed, speed**0.25) * budget)
        return cls(SMALL_INITIAL_LENGTH, length, max_length)

    def start_from(self, warmup: int, n_sweeps_done: int) -> Self:
        """The budget in absolute lengths. A resumed fit pursues convergence to the maximum."""
        initial = max(n_sweeps_done * 3 // 2, warmup + self.initial_length)
        maximum = max(n_sweeps_done + self.max_length, initial)
        if n_sweeps_done:
            return type(self)(initial, np.inf, maximum)
        return self._replace(initial_length=initial, max_length=maximum)

    def compute_next_length(self, length: int, ratio: RequiredLengthRatio) -> int:
        """`length` itself means to stop."""
        # R-hat often falls faster than its early values suggest, hence the halving.
        can_converge = length * max(ratio.to_converge / 2, MIN_GROWTH) <= self.convergence_length
        required = ratio.to_converge if can_converge else ratio.to_steady
        if required <= 1:
            return length
        growth = min(max(1.1 * np.nan_to_num(required, nan=MAX_GROWTH), MIN_GROWTH), MAX_GROWTH)
        length = int(length * growth)
        return self.max_length if 1.1 * length > self.max_length else length

    def count_extra_chains(self, n_chains: int, ratio: RequiredLengthRatio) -> int:
        """How many more chains would be steady; 0 if that is far beyond `max_chains`.

        A multimodal term on a large table stays near the mode that it first found. Longer chains
        then agree no better, but the error between chains still falls with their number.
        """
        if not 1 < ratio.to_steady <= 1.2 * self.max_chains / n_chains:
            return 0
        return max(
            min(int(0.5 * n_chains * ratio.to_steady + 1) * 2, self.max_chains) - n_chains, 0
        )


def get_min_warmup(likelihood: Likelihood) -> int:
    return LARGE_WARMUP * get_update_interval(likelihood) if is_large(likelihood) else SMALL_WARMUP


def get_max_draws(chains: Sequence[Chain]) -> int:
    sizes = (term.estimate_draw_bytes(state) for c in chains for term, state in c.states.items())
    return int(min(max(MAX_DRAW_BYTES / max(sum(sizes), 1), MIN_KEPT_DRAWS), MAX_KEPT_DRAWS))


def select_kept_sweeps(length: int, warmup: int, max_draws: int) -> np.ndarray:
    """A mask over the sweeps. A longer chain never keeps a sweep that a shorter one dropped."""
    thinning, sweeps = 1, np.arange(length)
    while length - warmup > thinning * max_draws:
        thinning *= 2
    return (sweeps >= warmup) & (sweeps % thinning == 0)
