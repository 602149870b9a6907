"""Metrics that several benchmarks report."""

import numpy as np
import pandas as pd

from bayestrees.gate.reasons import Reason, parse_reasons
from benchmarks.measurement import print_row


def compute_rmse(predicted: np.ndarray, expected: np.ndarray) -> float:
    return np.sqrt(np.mean((predicted - expected) ** 2))


def compute_metrics(predicted: np.ndarray, y: np.ndarray, n_classes: int = 0) -> dict[str, float]:
    """`predicted` has class probabilities, or the mean and the bounds of a 90% interval."""
    if n_classes:
        likelihood = predicted[np.arange(len(y)), y].clip(0.001, 0.999)
        error_rate = np.mean(predicted.argmax(axis=1) != y)
        return {"log loss": -np.log(likelihood).mean(), "error": error_rate}
    mean, lower, upper = predicted.T
    width = upper - lower
    if np.isnan(width).any():
        return {"RMSE": compute_rmse(mean, y)}
    distance_outside = (lower - y).clip(0) + (y - upper).clip(0)
    narrowest_indices = np.argsort(width)[: int(0.8 * len(y))]
    return {
        "RMSE": compute_rmse(mean, y),
        "interval score": np.mean(width + 20 * distance_outside),
        "selective RMSE": compute_rmse(mean[narrowest_indices], y[narrowest_indices]),
        "coverage": np.mean(distance_outside == 0),
    }


def score_draws(draws: np.ndarray, true_mean: np.ndarray, seconds: float) -> list[float]:
    """RMSE, 90% coverage, median R-hat and median ESS per second of (chain, draw, row) `draws`."""
    from arviz_stats.base import array_stats

    lower, upper = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    monitored = np.moveaxis(draws[:, :, :200], 2, 0)
    return [
        compute_rmse(draws.mean(axis=(0, 1)), true_mean),
        np.mean((lower <= true_mean) & (true_mean <= upper)),
        np.median(array_stats.rhat(monitored)),
        np.median(array_stats.ess(monitored)) / seconds,
    ]


def compute_novelty_rate(decisions: pd.DataFrame) -> float:
    return np.mean(parse_reasons(decisions["reason"]) & Reason.NOVELTY != 0)


def print_ratios(label: str, values: pd.DataFrame) -> None:
    """Print the geometric mean, over rows, of the first column divided by each other column."""
    logs = np.log(values)
    print_row(label, *np.exp(logs.rsub(logs.iloc[:, 0], axis=0).mean()).round(3).iloc[1:])
