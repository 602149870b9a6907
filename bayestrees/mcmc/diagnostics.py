"""R-hat, effective sample size and Monte Carlo error, and the thresholds on them.

ArviZ computes the reported diagnostics. On 200 predictions it takes longer than a small fit does,
so the stopping rule uses the vectorized R-hat and ESS here, which are tested against it.
"""

import numpy as np
from scipy import fft
from scipy.special import ndtri
from scipy.stats import rankdata

MONITORED_ROWS = 200
MAX_MEDIAN_R_HAT = 1.01
MAX_HIGH_R_HAT = 1.05  # for the 95th percentile, and for the family's parameters
MIN_MEDIAN_ESS = 400
MAX_STEADY_ERROR = 0.05  # between-chain error of an interval's bounds, as a fraction of its width
MIN_DRAWS = 4  # in a chain, for any diagnostic
ARVIZ_COLUMNS = ["r_hat", "ess_bulk", "ess_tail", "mcse"]


def estimate_length_ratio(r_hat: np.ndarray, ess: np.ndarray, n_parameters: int) -> float:
    """About how many times longer the chains must be to converge; at most 1 when they have.

    The first `n_parameters` quantities are the family's parameters.
    """
    # R-hat's excess over 1 is about inversely proportional to the length.
    high_r_hat = np.max([np.quantile(r_hat, 0.95), *r_hat[:n_parameters]])
    ratios = [
        (np.median(r_hat) - 1) / (MAX_MEDIAN_R_HAT - 1),
        (high_r_hat - 1) / (MAX_HIGH_R_HAT - 1),
        MIN_MEDIAN_ESS / np.median(ess),
    ]
    return float(np.nan_to_num(np.max(ratios), nan=np.inf, posinf=np.inf))


def compute_arviz_diagnostics(draws: np.ndarray) -> np.ndarray:
    """(quantity, ARVIZ_COLUMNS), from draws shaped (quantity, chain, draw)."""
    from arviz_stats.base import array_stats

    table = np.full((len(draws), len(ARVIZ_COLUMNS)), np.nan)
    if draws.shape[2] < MIN_DRAWS:
        return table
    # A constant prediction, such as a probability of exactly 1, is the same in every chain.
    varies = np.ptp(draws, axis=(1, 2)) != 0
    table[~varies] = 1.0, draws[0].size, draws[0].size, 0.0
    if varies.any():
        draws = draws[varies]
        with np.errstate(divide="ignore", invalid="ignore"):
            if draws.shape[1] > 1:
                table[varies, 0] = array_stats.rhat(draws)
            table[varies, 1] = array_stats.ess(draws)
            table[varies, 2] = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
            table[varies, 3] = array_stats.mcse(draws)
    return table


@np.errstate(divide="ignore", invalid="ignore")
def compute_r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalized split R-hat and bulk ESS of draws shaped (quantity, chain, draw)."""
    if draws.shape[2] < MIN_DRAWS:
        return np.full(len(draws), np.nan), np.full(len(draws), np.nan)
    half = draws.shape[2] // 2
    split = np.concatenate([draws[:, :, :half], draws[:, :, -half:]], axis=1)
    bulk = _normalize_ranks(split)
    folded = _normalize_ranks(np.abs(split - np.median(split, axis=(1, 2), keepdims=True)))
    within, pooled = _compute_variances(bulk)
    r_hat = np.sqrt(np.fmax(pooled / within, np.divide(*_compute_variances(folded)[::-1])))
    is_constant, ess = np.ptp(split, axis=(1, 2)) == 0, _compute_ess(bulk, within, pooled)
    return np.where(is_constant, 1.0, r_hat), np.where(is_constant, split[0].size, ess)


def _normalize_ranks(draws: np.ndarray) -> np.ndarray:
    flat = draws.reshape(len(draws), -1)
    size, order, scores = flat.shape[1], flat.argsort(), np.empty(flat.shape, np.float32)
    np.put_along_axis(scores, order, ndtri((np.arange(size) + 0.625) / (size + 0.25)), 1)
    # Tied draws get their mean rank. Ranked by position, they would make the chains differ.
    has_ties = (np.diff(np.take_along_axis(flat, order, 1)) == 0).mean(axis=1) > 0.01
    scores[has_ties] = ndtri((rankdata(flat[has_ties], axis=1) - 0.375) / (size + 0.25))
    return scores.reshape(draws.shape)


def _compute_variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within chains, and pooled."""
    length, within = draws.shape[2], draws.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (length - 1) / length + draws.mean(axis=2).var(axis=1, ddof=1)


def _compute_ess(draws: np.ndarray, within: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    length = draws.shape[2]
    n_fft = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(draws - draws.mean(axis=2, keepdims=True), n_fft)
    covariance = fft.irfft((np.abs(spectrum) ** 2).mean(axis=1), n_fft)[:, :length] / length
    correlation = 1 - (within[:, None] - covariance) / pooled[:, None]
    correlation[:, 0] = 1
    pairs = correlation[:, : length - 1 : 2] + correlation[:, 1::2]
    autocorrelation_time = 2 * np.minimum.accumulate(pairs.clip(0), axis=1).sum(axis=1) - 1
    return draws[0].size / np.maximum(autocorrelation_time, 1 / np.log10(draws[0].size))


def estimate_mean_error(draws: np.ndarray, n_chains: int, uses_whole_chains: bool) -> np.ndarray:
    """The Monte Carlo error of the mean over the first axis, by batch means.

    Half-chains give a more stable estimate while the chains mix, and too low a one when they are
    stuck, so with `uses_whole_chains` the larger of the two counts.
    """

    def compute_error(n_batches: int) -> np.ndarray:
        means = [batch.mean(axis=0) for batch in np.array_split(draws, n_batches)]
        return np.std(means, axis=0, ddof=1, dtype=np.float64) / np.sqrt(n_batches)

    if len(draws) < 2:
        return np.full(draws.shape[1:], np.nan)
    error = compute_error(min(max(2 * n_chains, 8), len(draws)))
    return (
        np.maximum(error, compute_error(n_chains)) if uses_whole_chains and n_chains > 1 else error
    )
