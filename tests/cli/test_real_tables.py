"""The commands on realistic tables, with default reading options."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from bayestrees import BARTRegressor
from bayestrees.cli import app
from bayestrees.explain.drivers import main_drivers

SHORT_RUN_FLAGS = "--trees 10 --warmup 50 --draws 50"


def simulate_passengers(n_rows, seed):
    """Names, ticket codes that are mostly numbers, and cabins that are mostly empty."""
    rng = np.random.default_rng(seed)
    sex, rank = rng.choice(["male", "female"], n_rows), rng.integers(1, 4, n_rows)
    prefixes = rng.choice(["", "PC ", "A/5 ", "STON/O2. "], n_rows, p=[0.79, 0.07, 0.07, 0.07])
    tickets = [f"{prefix}{rng.integers(1000, 400000)}" for prefix in prefixes]
    cabins = pd.Series([f"{rng.choice(list('ABC'))}{rng.integers(60)}" for _ in range(n_rows)])
    return pd.DataFrame(
        {
            "PassengerId": np.arange(n_rows) + 1 + seed * 1000,
            "Survived": (rng.random(n_rows) < np.where(sex == "male", 0.1, 0.9)).astype(int),
            "Pclass": rank,
            "Name": [f'Family{seed}x{n}, Mx. Given ("Nick")' for n in range(n_rows)],
            "Sex": sex,
            "Age": np.where(rng.random(n_rows) < 0.2, np.nan, rng.integers(1, 140, n_rows) / 2),
            "Ticket": [*tickets[:-4], *["LINE"] * 4],
            "Fare": rng.lognormal(3, 1, n_rows).round(4),
            "Cabin": cabins.where(rank == 1),
        }
    )


def run_command(command):
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.slow
def test_passenger_table_needs_no_read_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_passengers(500, 0).to_csv("train.csv", index=False)
    test_table = simulate_passengers(200, 1)
    test_table.drop(columns="Survived").to_csv("test.csv", index=False)
    run_command("compare train.csv --target Survived --models linear --out compared")
    output = run_command(f"fit train.csv --target Survived --out model.bart {SHORT_RUN_FLAGS}")
    assert "--numbers PassengerId" in output and "'Ticket' looks like an identifier" in output
    run_command("predict model.bart test.csv --out scores.csv")
    scores = pd.read_csv("scores.csv")
    assert (scores["prediction"] == (test_table["Sex"] == "female")).mean() > 0.95
    assert not scores["reason"].fillna("").str.contains("unseen").any()


def test_driver_shows_rare_category_verbatim():
    codes = [f"G{n % 2}" if n < 80 else f"R{n}" for n in range(200)]
    X, y = pd.DataFrame({"code": codes}), np.random.default_rng(0).normal(size=200)
    model = BARTRegressor(n_trees=10, warmup=50, draws=50).fit(X, y + 9 * (X.index >= 80))
    texts = main_drivers(model, pd.DataFrame({"code": ["R150", "R999", None]}))
    assert [text.split()[2] for text in texts] == ["R150", "R999", "missing"]


@pytest.mark.slow
def test_label_outside_stdout_encoding_is_escaped(tmp_path):
    table = pd.DataFrame({"x": np.arange(40) % 7, "city": ["Łódź", "Oslo"] * 20})
    table.to_csv(tmp_path / "t.csv", index=False)
    arguments = f"fit t.csv --target city --out m {SHORT_RUN_FLAGS}".split()
    command = [sys.executable, "-m", "bayestrees", *arguments]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, check=True
    )
    assert r"\u0141ód\u017a" in process.stdout.decode("cp1252") and (tmp_path / "m").exists()
