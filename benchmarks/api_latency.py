"""The Python calls that `benchmarks.cli_latency` times, in directories named by row count.

Each call has its own process. It runs twice at the base size, so that the difference is the time to
load libraries and compiled code, and then once at each larger size.
"""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from typing import Any

import joblib
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import bayestrees as bt
from bayestrees import classic, explain
from bayestrees.data.examples import simulate_rollbacks
from benchmarks import measurement

COLUMN = "canary_error_rate"


class Inputs:
    """The calls' arguments. Models are loaded on demand, before the timer starts."""

    def __init__(self) -> None:
        self.X = pd.read_csv("train.csv")
        self.y = self.X.pop("rollback")
        X_test = simulate_table(len(self.X), seed=1)
        self.test = X_test, X_test.pop("rollback")

    @property
    def bart(self) -> Any:
        return bt.load("model.bart").model

    @property
    def forest(self) -> Any:
        return self.comparison.models["forest"]

    @property
    def comparison(self) -> Any:
        return joblib.load("comparison.joblib")


def build_model(name: str, n_jobs: int | None = None) -> Any:
    return classic.make_model(name, "classification", 0, n_jobs)


# BART's fit and `compare` are timed as commands.
CALLS: dict[str, Callable[[Inputs], Callable[[], Any]]] = {
    "read_table, Parquet": lambda i: partial(bt.read_table, "large.parquet", notify=lambda _: None),
    "load": lambda i: partial(bt.load, "model.bart"),
    "predict_proba": lambda i: partial(i.bart.predict_proba, i.X),
    "predict_interval": lambda i: partial(i.bart.predict_interval, i.X),
    "predict_draws": lambda i: partial(i.bart.predict_draws, i.X),
    "to_arviz": lambda i: partial(i.bart.to_arviz, log_likelihood=False),
    "gated_predict": lambda i: partial(bt.gated_predict, i.bart, i.X),
    "gated_predict of one row": lambda i: partial(bt.gated_predict, i.bart, i.X[:1]),
    "calibrate": lambda i: partial(bt.ReviewGate(i.bart, max_error=0.05).calibrate, *i.test),
    "main_drivers": lambda i: partial(explain.main_drivers, i.bart, i.X),
    "partial_dependence": lambda i: partial(explain.partial_dependence, i.bart, i.X, COLUMN),
    "interacting_pairs": lambda i: partial(explain.interacting_pairs, i.bart, i.X),
    "forest fit": lambda i: partial(build_model("forest", -1).fit, i.X, i.y),
    "forest_curve": lambda i: partial(classic.forest_curve, i.forest, *i.test),
    "importance_table": lambda i: partial(explain.importance_table, i.forest, i.bart, *i.test),
    "joint_importance": lambda i: partial(explain.joint_importance, i.forest),
    "pruned tree": lambda i: partial(build_model("tree").fit, i.X, i.y),
    "tree_instability": lambda i: partial(classic.tree_instability, i.X, i.y),
    "Comparison.save": lambda i: partial(i.comparison.save, "report"),
}


def simulate_table(n_rows: int, seed: int) -> pd.DataFrame:
    return simulate_rollbacks(n_rows, seed).drop(columns="true_probability")


def write_inputs(n_rows: int) -> None:
    simulate_table(n_rows, seed=0).to_csv("train.csv", index=False)
    large_table = pa.table(simulate_table(100 * n_rows, seed=2))
    pyarrow.csv.write_csv(large_table, "large.csv")
    pyarrow.parquet.write_table(large_table, "large.parquet")
    # A short fit suffices: the report's cost depends on the stored draws, not on the sweep count.
    models = ["forest", bt.BARTClassifier(n_trees=20, warmup=50, draws=250)]
    inputs = Inputs()
    result = bt.compare(inputs.X, inputs.y, models, holdout=0.2)
    joblib.dump(result, "comparison.joblib")
    forest = classic.Forest(n_trees=2).fit(inputs.X, inputs.y)
    explain.joint_importance(forest)  # these two calls fill the compilation cache
    explain.permutation_importance(forest)


def measure_call(name: str, n_rows: int) -> tuple[int, float, int]:
    """The row count, the seconds, and the process's peak megabytes so far."""
    with chdir(str(n_rows)):
        seconds, result = measurement.time_call(CALLS[name](Inputs()))
    row_count = len(result) if name.startswith("read_table") else n_rows
    return row_count, measurement.round_significant(seconds), measurement.get_peak_mb()


def print_call(name: str, sizes: list[int]) -> None:
    first_seconds = measure_call(name, sizes[0])[1]
    runs = [measure_call(name, n_rows) for n_rows in sizes]
    load_seconds = f"{max(first_seconds - runs[0][1], 0):.2f}"
    measurement.print_row(name, load_seconds, *(cell for run in runs for cell in run))


def print_calls(sizes: list[int]) -> None:
    measurement.print_header("call", "first use, s more", *["rows", "s", "peak MB"] * len(sizes))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bayestrees.explain"])
    for name in CALLS:
        with ProcessPoolExecutor(1, context) as pool:
            pool.submit(print_call, name, sizes).result()


if __name__ == "__main__":
    task, sizes = sys.argv[1], list(map(int, sys.argv[2:]))
    if task == "prepare":
        write_inputs(*sizes)
    else:
        print_calls(sizes)
