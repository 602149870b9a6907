"""Accuracy and CPU time on data sets of 2,000 rows or more, against CatBoost and LightGBM."""

import argparse
import json
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayestrees import ReviewGate
from benchmarks import datasets, measurement
from benchmarks.datasets import Split
from benchmarks.measurement import print_header, print_row, round_significant, time_call
from benchmarks.metrics import compute_metrics, print_ratios
from benchmarks.models import build_bart, predict_bart, run_catboost, run_forest, run_lightgbm

type Metrics = dict[str, float]


def measure_bart(split: Split, **parameters: Any) -> Metrics:
    X, X_test, y, y_test, n_classes = split
    build_bart(n_classes, warmup=8, draws=4).fit(X[:3000], y[:3000])  # loads the compiled code
    model = build_bart(n_classes, n_jobs=1, **parameters)
    seconds, _ = time_call(model.fit, X, y, clock=time.process_time)
    peak_megabytes = measurement.get_peak_mb()
    metrics = compute_metrics(predict_bart(model, split), y_test, n_classes)
    gate = ReviewGate(model)
    row_seconds = [time_call(gate.predict, X_test[index : index + 1])[0] for index in range(21)]
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.bart"))
        file_megabytes = path.stat().st_size / 1e6
    return metrics | {
        "CPU s": seconds,
        "chains": model.posterior_.n_chains,
        "sweeps": model.diagnostics_.sweeps,
        "chain error": model.diagnostics_.chain_error,
        "file, MB": file_megabytes,
        "gated row, ms": 1000 * np.median(row_seconds),
        "peak MB": peak_megabytes,
    }


def measure_baseline(run: Callable[[Split], tuple[np.ndarray, float]], split: Split) -> Metrics:
    predicted, seconds = run(split)
    return compute_metrics(predicted, split.y_test, split.n_classes) | {"CPU s": seconds}


MODELS = {
    "bayestrees": measure_bart,
    "budget 0.5": partial(measure_bart, budget=0.5),
    "CatBoost": partial(measure_baseline, run_catboost),
    "LightGBM": partial(measure_baseline, run_lightgbm),
    "forest": partial(measure_baseline, run_forest),
}


def measure_model(model: str, name: str, uci_directory: Path) -> Metrics:
    warnings.simplefilter("ignore")
    return MODELS[model](datasets.load_large_split(name, uci_directory))


def get_metrics(model: str, name: str, uci_directory: Path, cache_directory: Path) -> Metrics:
    path = cache_directory / f"{model}, {name}.json"
    if not path.exists():
        metrics = measurement.run_isolated(measure_model, model, name, uci_directory)
        path.write_text(json.dumps(metrics, default=float))
    return json.loads(path.read_text())


def print_results(results: pd.DataFrame, models: list[str]) -> None:
    """`results` is indexed by model and data set."""
    compared = results.reindex(columns=["RMSE", "interval score", "log loss", "CPU s"])
    details = results.loc[models[0]].dropna(how="all", axis=1)
    details = details.drop(columns=[*compared, "selective RMSE", "error"], errors="ignore")
    print_header("set", *models)
    for name in details.index:
        cells = (compared.loc[model, name].dropna().map(round_significant) for model in models)
        print_row(name, *(" / ".join(map("{:g}".format, cell)) for cell in cells))
    print_header(models[0], *details)
    for name, values in details.iterrows():
        print_row(name, *values.map(round_significant))
    print_header(f"{models[0]} over (geometric mean)", *models[1:])
    for metric in compared.dropna(how="all", axis=1):
        print_ratios(metric, compared[metric].unstack(0)[models])


def main() -> None:
    defaults = [*datasets.LARGE_HELD_OUT, *datasets.LARGE_TUNING]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uci", type=Path, help="directory of kin8nm, power, protein and phoneme")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tables", nargs="+", choices=datasets.LARGE_SOURCES, default=defaults)
    parser.add_argument("--cache", type=Path, help="directory that keeps results between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = options.cache or Path(temporary_directory)
        cache_directory.mkdir(exist_ok=True)
        for suite in (datasets.LARGE_HELD_OUT, datasets.LARGE_TUNING, datasets.FULL_SIZE):
            metrics = {
                (model, name): get_metrics(model, name, options.uci, cache_directory)
                for model in options.models
                for name in options.tables
                if name in suite
            }
            if metrics:
                print_results(pd.DataFrame(metrics).T, options.models)


if __name__ == "__main__":
    main()
