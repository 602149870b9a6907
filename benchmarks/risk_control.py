"""Violations of certified risk limits, including on data whose rows are not exchangeable.

Each repetition simulates a data set, runs the `fit` command with a small model, and scores the
saved gate on future rows. That sample is finite, so a risk just under its limit can count as a
violation. An argument caps the number of repetitions.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from click.testing import CliRunner
from numpy.random import Generator
from scipy.special import ndtr

from bayestrees import ReviewGate, load
from bayestrees.cli import app
from benchmarks.datasets import Source, read_source
from benchmarks.measurement import print_header, print_row
from benchmarks.metrics import compute_novelty_rate

SMALL_MODEL = "--trees 20 --warmup 100 --draws 50"
N_FUTURE_ROWS = 6000
START_DATE = pd.Timestamp("2022-01-01")

type PastAndFuture = tuple[pd.DataFrame, pd.DataFrame]  # each with the target in `y`


def simulate_rows(rng: Generator, n: int, slope: float = 8.0, shift: object = 0.0) -> pd.DataFrame:
    table = pd.DataFrame(rng.random((n, 5)), columns=list("abcde"))
    signal = slope * (table["a"] - 0.5 + 0.5 * (table["b"] - 0.5)) + shift
    return table.assign(y=(rng.random(n) < ndtr(signal)).astype(int))


def simulate_independent(rng: Generator) -> PastAndFuture:
    return simulate_rows(rng, 1500), simulate_rows(rng, N_FUTURE_ROWS)


def simulate_rare_event(rng: Generator) -> PastAndFuture:
    return simulate_rows(rng, 3000, 4, -2.6), simulate_rows(rng, 3 * N_FUTURE_ROWS, 4, -2.6)


def simulate_duplicates(rng: Generator) -> PastAndFuture:
    return pd.concat([simulate_rows(rng, 150, 2.5)] * 4), simulate_rows(rng, N_FUTURE_ROWS, 2.5)


def simulate_entities(rng: Generator, n_entities: int = 200, slope: float = 3.0) -> PastAndFuture:
    past = pd.concat([simulate_rows(rng, n_entities, slope)] * 8)
    past[list("abcde")] += 0.01 * rng.standard_normal((8 * n_entities, 5))
    return past.assign(entity=past.index), simulate_rows(rng, N_FUTURE_ROWS, slope)


def simulate_rare_classes(rng: Generator) -> PastAndFuture:
    def simulate_table(n: int) -> pd.DataFrame:
        table = simulate_rows(rng, n)
        rare = pd.Series(rng.integers(45, size=n)).map("rare {}".format)
        common = pd.Series(np.where(table["a"] > 0.5, "high", "low"))
        return table.assign(y=rare.where(rng.random(n) < 0.055, common))

    return simulate_table(700), simulate_table(N_FUTURE_ROWS // 4)


def simulate_trend(rng: Generator, trend: float) -> PastAndFuture:
    def simulate_table(first_day: int, end_day: int, n: int) -> pd.DataFrame:
        days = rng.integers(first_day, end_day, n)
        table = simulate_rows(rng, n, shift=trend * (days / 730 - 0.5))
        return table.assign(date=START_DATE + pd.to_timedelta(days, "D"))

    return simulate_table(0, 730, 1500), simulate_table(730, 820, N_FUTURE_ROWS)


def simulate_discrete(rng: Generator) -> PastAndFuture:
    def simulate_table(n: int) -> pd.DataFrame:
        X = pd.DataFrame(rng.integers(5, size=(n, 3)), columns=list("abc"))
        probability = ndtr(1.6 * (X["a"] - 2) + 0.8 * (X["b"] - 2))
        return X.assign(y=(rng.random(n) < probability).astype(int))

    return simulate_table(1500), simulate_table(N_FUTURE_ROWS)


@cache
def load_table(source: Source) -> pd.DataFrame:
    return read_source(source).rename(columns={source.target: "y"})


def split_computers(_: Generator) -> PastAndFuture:
    table = load_table(Source("Ecdat", "Computers", "price"))
    month = table["trend"]
    table = table.assign(trend=pd.Timestamp("1993-01-01") + pd.to_timedelta(30 * (month - 1), "D"))
    return table[month <= 24], table[month.between(25, 27)]


def split_in_half(source: Source, rng: Generator) -> PastAndFuture:
    table = load_table(source).sample(frac=1, random_state=rng)
    return table[: len(table) // 2], table[len(table) // 2 :]


split_loans = partial(split_in_half, Source("modeldata", "lending_club", "Class"))
split_houses = partial(split_in_half, Source("modeldata", "ames", "Sale_Price"))
simulate_easy_entities = partial(simulate_entities, n_entities=800, slope=8)

MAX_ERROR = "--max-error 0.05"
# Label, data generator, options of `fit`, and number of repetitions.
SCENARIOS = [
    ("independent rows", simulate_independent, MAX_ERROR, 40),
    ("the same", simulate_independent, f"{MAX_ERROR} --false-alarm-cost 1 --miss-cost 20", 8),
    ("the same", simulate_independent, "--max-miss 0.03 --max-false-alarm 0.05", 20),
    ("the same", simulate_independent, "--max-miss 0.03 --max-error 0.1", 20),
    ("a rare event", simulate_rare_event, "--max-miss 0.2", 30),
    ("150 rows, four times each", simulate_duplicates, MAX_ERROR, 20),
    ("200 entities of 8 rows", simulate_entities, f"{MAX_ERROR} --drop entity", 15),
    ("the same", simulate_entities, f"{MAX_ERROR} --groups entity", 15),
    ("800 easier entities", simulate_easy_entities, f"{MAX_ERROR} --drop entity", 5),
    ("the same", simulate_easy_entities, f"{MAX_ERROR} --groups entity", 5),
    ("45 rare classes", simulate_rare_classes, f"{MAX_ERROR} --trees 5 --draws 25", 8),
    ("two years with a trend", partial(simulate_trend, trend=6), MAX_ERROR, 12),
    ("two years with a slight trend", partial(simulate_trend, trend=1), MAX_ERROR, 15),
    ("two years with no trend", partial(simulate_trend, trend=0), MAX_ERROR, 20),
    ("three discrete columns", simulate_discrete, MAX_ERROR, 20),
    ("Computers, 3 months on", split_computers, "--max-error 0.1 --tolerance 300", 1),
    ("lending_club", split_loans, MAX_ERROR, 3),
    ("the same", split_loans, "--max-miss 0.2 --positive bad", 8),
    ("ames", split_houses, f"{MAX_ERROR} --tolerance 0.25 --relative", 3),
]


def run_fit_command(table: pd.DataFrame, options: str, seed: int) -> ReviewGate:
    with tempfile.TemporaryDirectory() as directory:
        data_path, gate_path = Path(directory, "past.parquet"), Path(directory, "gate.bart")
        table.to_parquet(data_path, index=False)
        flags = f"--target y {SMALL_MODEL} --seed {seed} {options}".split()
        result = CliRunner().invoke(app, ["fit", str(data_path), "--out", str(gate_path), *flags])
        if result.exit_code:
            raise RuntimeError(result.output) from result.exception
        return load(gate_path)


def print_violations(label: str, generate_data: Callable, options: str, n_repetitions: int) -> None:
    violation_count, automation_rates = 0, []
    for seed in range(n_repetitions):
        past, future = generate_data(np.random.default_rng(seed))
        gate = run_fit_command(past, options, seed)
        decisions = gate.predict(future)
        predicted, is_automated = decisions["prediction"], ~decisions["review"]
        for constraint in gate.promises:
            is_counted, losses = constraint.compute_losses(predicted, future["y"], is_automated)
            if losses.sum() > constraint.limit * is_counted.sum():
                violation_count += 1
                break
        automation_rates.append(is_automated.mean())
    cells = f"{violation_count} of {n_repetitions}", f"{np.mean(automation_rates):.0%}"
    print_row(label, f"`{options}`", *cells)


def simulate_novelties(rng: Generator) -> dict[str, PastAndFuture]:
    """Training rows, and future rows outside their support."""
    past, future = simulate_rows(rng, 800), simulate_rows(rng, 1000)
    bimodal = past.assign(a=past["a"] / 2 + 0.5 * (past["a"] > 0.5))
    with_outlier = past.assign(a=past["a"].mask(past.index == 0, 999))
    correlated = past.assign(b=past["a"] + 0.1 * rng.standard_normal(len(past)))
    tables = {
        "no value from 0.25 to 0.75; tested at 0.5": (bimodal, future.assign(a=0.5)),
        "one outlier of 999 among 0 to 1; tested at 5": (with_outlier, future.assign(a=5)),
        "two correlated columns; tested far apart": (correlated, future.assign(a=0.15, b=0.85)),
    }
    return {
        label: (table.assign(y=3 * table["a"].clip(0, 1) + 3 * table["b"] + table["c"]), novel)
        for label, (table, novel) in tables.items()
    }


def print_novelty_rates(n_repetitions: int) -> None:
    rates = defaultdict(list)
    for seed in range(n_repetitions):
        rng = np.random.default_rng(seed)
        controls = simulate_novelties(rng)
        for label, (past, novel) in simulate_novelties(rng).items():
            noisy = past.assign(y=past["y"] + 0.3 * rng.standard_normal(len(past)))
            gate = run_fit_command(noisy, "", seed)
            tables = novel, controls[label][0][1:]  # row 0 of a control may be the outlier
            rates[label].append([compute_novelty_rate(gate.predict(table)) for table in tables])
    print_header("training and test rows", "routed as novel", "of in-distribution rows")
    for label, values in rates.items():
        print_row(label, *(f"{rate:.1%}" for rate in np.mean(values, axis=0)))


def print_width_limits() -> None:
    past, future = split_houses(np.random.default_rng(0))
    print_header("ames", "routed", "of those, below the median price", "errors above 25% routed")
    for label, options in {"default": "", "`--absolute`": "--absolute"}.items():
        decisions = run_fit_command(past, f"--trees 40 --draws 200 {options}", 0).predict(future)
        is_routed = decisions["review"]
        is_error = (decisions["prediction"] / future["y"] - 1).abs() > 0.25
        below_median = (future["y"] < future["y"].median())[is_routed].mean()
        routed_errors = f"{is_routed[is_error].sum()} of {is_error.sum()}"
        print_row(label, f"{is_routed.mean():.1%}", f"{below_median:.0%}", routed_errors)


def main(max_repetitions: int = sys.maxsize) -> None:
    print_header("data", "options", "limit violated", "future rows automated")
    for *scenario, n_repetitions in SCENARIOS:
        print_violations(*scenario, min(n_repetitions, max_repetitions))
    print_novelty_rates(min(3, max_repetitions))
    print_width_limits()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
