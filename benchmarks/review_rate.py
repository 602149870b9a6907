"""The gate's review rate against MAPIE's, and its agreement across seeds.

Models train on half of each data set. The other half is repeatedly split at random, into 75% for
calibration and 25% on which the review rate is measured.
Arguments name the data sets. `--one-seed` skips the second fit, which only measures agreement.
"""

import sys
import warnings
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayestrees import ReviewGate, gated_predict
from bayestrees.classic import make_model
from bayestrees.gate.risks import find_errors
from bayestrees.gate.settings import RiskKind
from benchmarks import datasets
from benchmarks.datasets import Split
from benchmarks.measurement import print_header, print_row
from benchmarks.metrics import compute_novelty_rate
from benchmarks.models import build_bart, run_catboost

CONFIDENCE, SPLIT_COUNT = 0.95, 12
CONSTRAINTS = ((RiskKind.ERROR, 0.05), (RiskKind.ERROR, 0.1), (RiskKind.MISS, 0.1))
TOLERANCE = 0.5  # in standard deviations of the target


class BaselineScores(NamedTuple):
    """A baseline model's test predictions, and its confidence scores in [0, 1]."""

    prediction: np.ndarray
    confidence: np.ndarray
    min_threshold: float  # the lowest of MAPIE's candidate thresholds
    probabilities: np.ndarray | None = None

    @classmethod
    def from_outputs(cls, outputs: np.ndarray, n_classes: int) -> Self:
        """`outputs` has class probabilities, or the columns (mean, lower, upper)."""
        if n_classes:
            return cls(outputs.argmax(axis=1), outputs.max(axis=1), 1 / n_classes, outputs)
        # Ranking the widths spreads MAPIE's candidate thresholds evenly over the rows.
        width_rank = pd.Series(outputs[:, 2] - outputs[:, 1]).rank(pct=True).to_numpy()
        return cls(outputs[:, 0], 1 - width_rank, 0.0)


def load_split(name: str) -> Split:
    X, y = datasets.load_small_dataset(name)
    n_classes = 0 if name in datasets.SMALL_REGRESSION else y.nunique()
    # The rarest class is last, so in a binary task it is the positive class.
    y = y.value_counts().index.get_indexer(y) if n_classes else y.to_numpy()
    split = datasets.split_rows(datasets.convert_text_to_categories(X), y, n_classes, 0.5)
    return split._replace(X_test=split.X_test.reset_index(drop=True))


def score_baselines(split: Split) -> dict[str, BaselineScores]:
    X, X_test, y, _, n_classes = split
    forest = make_model("forest", "classification" if n_classes else "regression", 0).fit(X, y)
    if n_classes:
        outputs = forest.predict_proba(X_test)
    else:
        outputs = np.column_stack([forest.predict(X_test), forest.predict_interval(X_test)])
    return {
        "forest": BaselineScores.from_outputs(outputs, n_classes),
        "CatBoost": BaselineScores.from_outputs(run_catboost(split)[0], n_classes),
    }


def cache_predictions(model: Any, X: pd.DataFrame) -> None:
    """Patch `model` to reuse one prediction of `X`, which speeds up repeated calibration."""
    summary = model.predict_summary(X, 0.9, model.gated_kind)
    model.predict_summary = lambda rows, *_: summary._make(field[rows.index] for field in summary)
    statistics = model.training_statistics_
    statistics.summarize_reference = cache(statistics.summarize_reference)


def find_mapie_thresholds(
    scores: np.ndarray, labels: np.ndarray, risk: str, limit: float, min_threshold: float
) -> dict[str, np.ndarray]:
    """The valid thresholds on `scores` under each of three MAPIE settings."""
    from mapie.risk_control import BinaryClassificationController
    from mapie.risk_control.fwer_control import FWERFixedSequenceTesting

    thresholds = {}
    for setting, n_candidates, method in [
        ("default", 100, "bonferroni_holm"),
        ("10 candidates", 10, "bonferroni_holm"),
        # Recall is monotone in the threshold, so it needs only one fixed sequence.
        ("sequences", 100, FWERFixedSequenceTesting(5 if risk == "precision" else 1)),
    ]:
        controller = BinaryClassificationController(
            lambda scores: np.column_stack([1 - scores, scores]),
            risk=risk,
            target_level=1 - limit,
            confidence_level=CONFIDENCE,
            list_predict_params=np.linspace(min_threshold, 0.99, n_candidates),
            fwer_method=method,
        )
        thresholds[setting] = np.asarray(controller.calibrate(scores, labels).valid_predict_params)
    return thresholds


def measure_mapie_error_control(
    baseline: BaselineScores, is_correct: np.ndarray, indices: list[np.ndarray], limit: float
) -> dict[str, float]:
    """The test review rate by setting. The precision of automating a row is 1 - error rate."""
    (test, calibration), scores = indices, baseline.confidence
    thresholds = find_mapie_thresholds(
        scores[calibration], is_correct[calibration], "precision", limit, baseline.min_threshold
    )
    return {key: np.mean(scores[test] < valid.min(initial=2)) for key, valid in thresholds.items()}


def measure_mapie_miss_control(
    baseline: BaselineScores, y: np.ndarray, indices: list[np.ndarray], limit: float
) -> dict[str, float]:
    """As in `ReviewGate`, positive predictions are automated and uncertain negative ones routed."""
    (test, calibration), scores = indices, baseline.probabilities[:, 1]
    thresholds = find_mapie_thresholds(scores[calibration], y[calibration], "recall", limit, 0.0)
    return {
        key: np.mean((valid.max(initial=0) <= scores[test]) & (scores[test] <= 0.5))
        for key, valid in thresholds.items()
    }


def measure_review_rates(split: Split, bart: Any) -> pd.DataFrame:
    """The mean review rate of each method (column) under each risk constraint (row)."""
    baselines, X, y, results = score_baselines(split), split.X_test, split.y_test, []
    tolerance = None if split.n_classes else TOLERANCE * split.y_train.std()
    task = "classes" if split.n_classes else "regression"
    for kind, limit in CONSTRAINTS if split.n_classes == 2 else CONSTRAINTS[:-1]:
        rng, repetitions = np.random.default_rng(0), []
        for _ in range(SPLIT_COUNT):
            test, calibration = indices = np.split(rng.permutation(len(y)), [len(y) // 4])
            gate = ReviewGate(bart, tolerance=tolerance, confidence=CONFIDENCE, **{kind: limit})
            gate.calibrate(X.iloc[calibration], y[calibration])
            rates = {"bayestrees": gate.predict(X.iloc[test])["review"].mean()}
            for name, baseline in baselines.items():
                if kind is RiskKind.MISS:
                    mapie_rates = measure_mapie_miss_control(baseline, y, indices, limit)
                else:
                    is_correct = ~find_errors(baseline.prediction, y, tolerance)
                    mapie_rates = measure_mapie_error_control(baseline, is_correct, indices, limit)
                rates |= {f"{name}, {setting}": rate for setting, rate in mapie_rates.items()}
            repetitions.append(rates)
        group = "misses" if kind is RiskKind.MISS else task
        results.append(pd.DataFrame(repetitions).mean().rename(group))
    return pd.DataFrame(results)


def summarize_default_gate(first: pd.DataFrame, second: pd.DataFrame | None = None) -> list[float]:
    """The review and novelty rates of `first`, and its rate of agreement with `second`."""
    agrees = pd.Series([np.nan]) if second is None else first["review"] == second["review"]
    if second is not None and "probability" in first:
        agrees &= first["review"] | (first["prediction"] == second["prediction"])
    return [first["review"].mean(), compute_novelty_rate(first), agrees.mean()]


def select_best_settings(rates: pd.DataFrame) -> list[float]:
    """The gate's mean review rate, then MAPIE's on each baseline at its best setting."""
    return [rates.filter(like=name).mean().min() for name in ("bayestrees", "forest", "CatBoost")]


def main(names: list[str], n_seeds: int) -> None:
    warnings.simplefilter("ignore")  # MAPIE warns whenever no threshold is valid
    rates, summaries = [], []
    methods = ("bayestrees", "MAPIE, forest", "MAPIE, CatBoost")
    print_header("set", *methods, "default review rate", "novelty rate", "agreement of two seeds")
    for name in names or datasets.SMALL_TUNING.sources:
        X, X_test, y, _, n_classes = split = load_split(name)
        fits = [build_bart(n_classes, seed).fit(X, y) for seed in range(n_seeds)]
        cache_predictions(fits[0], X_test)
        summaries.append(summarize_default_gate(*(gated_predict(fit, X_test) for fit in fits)))
        rates.append(measure_review_rates(split, fits[0]))
        print_row(name, *select_best_settings(rates[-1]), *summaries[-1])
    print_row("mean", "", "", "", *np.mean(summaries, axis=0))

    print_header("review rate", *methods, "over the forest", "over CatBoost")
    for group, rows in pd.concat(rates).groupby(level=0):
        feasible_rows = rows[rows.min(axis=1) <= 0.95]
        for label, subset in {group: rows, "where any method automates 5%": feasible_rows}.items():
            gate_rate, *mapie_rates = select_best_settings(subset)
            print_row(label, gate_rate, *mapie_rates, *(gate_rate / rate for rate in mapie_rates))


if __name__ == "__main__":
    names = [argument for argument in sys.argv[1:] if argument != "--one-seed"]
    main(names, 1 if "--one-seed" in sys.argv else 2)
