"""Variable inclusion, and the size of each column's effect."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayestrees.bart.posterior import Posterior

REFERENCE_ROWS = 992  # training rows on which effects and width limits are measured
_EFFECT_DRAWS = 200
_PROBITS_PER_PROBABILITY = 2.5  # at even odds


def build_inclusion_table(posterior: Posterior, names: list[str]) -> pd.DataFrame:
    """By column: how often it is used at all, and its fraction of splits with a 90% interval."""
    counts = posterior.count_splits().reshape(posterior.n_draws, -1)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)
    mean, (lower, upper) = fractions.mean(axis=0), np.quantile(fractions, [0.05, 0.95], axis=0)
    # A column used in under 5% of draws has a mean above both quantiles.
    bounds = {"lower": np.minimum(lower, mean), "upper": np.maximum(upper, mean)}
    columns = {"rate": (counts >= 1).mean(axis=0), "share": mean, **bounds}
    return pd.DataFrame(columns, index=pd.Index(names, name="column"))


class ColumnEffects(NamedTuple):
    """By column, how the predictors change when that column alone is permuted."""

    influence: np.ndarray  # the standard deviation that the column accounts for
    signal_to_noise: np.ndarray  # the change over its own posterior standard deviation


def compute_column_effects(posterior: Posterior, encoded: np.ndarray) -> ColumnEffects:
    posterior = posterior.thin_draws(_EFFECT_DRAWS * 3 // max(len(posterior.mean_predictors), 3))
    design, n_rows = posterior.design, len(encoded)
    features, permutation = (
        design.build_matrix(encoded),
        np.random.default_rng(0).permutation(n_rows),
    )
    squares = np.zeros((2, design.n_columns))

    def measure_column(column: int, baseline: np.ndarray, evaluate: Callable) -> None:
        is_permuted = design.feature_columns == column
        original = features[is_permuted, :n_rows]
        features[is_permuted, :n_rows] = original[:, permutation]
        change = (evaluate(features) - baseline)[:, :n_rows]
        features[is_permuted, :n_rows] = original
        signal, noise = np.mean(change.mean(axis=0) ** 2, axis=0), change.var(axis=0).mean(axis=0)
        measured = np.max(signal) / 2, np.max(signal / (noise + 1e-30))
        squares[:, column] = np.maximum(squares[:, column], measured)

    def evaluate_probabilities(features: np.ndarray) -> np.ndarray:
        draws = posterior.corrections.apply(posterior.evaluate_block(features))
        return _PROBITS_PER_PROBABILITY * posterior.family.compute_mean(draws)

    if posterior.family.is_coupled:
        # One class's predictor is not identified, and can move far where that class is ruled out.
        baseline = evaluate_probabilities(features)
        for column in np.flatnonzero(posterior.count_splits().any(axis=(0, 1))).tolist():
            measure_column(column, baseline, evaluate_probabilities)
        return ColumnEffects(*np.sqrt(squares))
    for predictor in posterior.mean_predictors:
        baseline = predictor.evaluate(features)
        for column in np.flatnonzero(predictor.count_splits(design).any(axis=0)).tolist():
            part = predictor.restrict_to_features(design.feature_columns == column)
            part_baseline = baseline if part is predictor else part.evaluate(features)
            measure_column(column, part_baseline, part.evaluate)
    return ColumnEffects(*np.sqrt(squares))
