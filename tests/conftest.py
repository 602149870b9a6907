import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from bayestrees import BARTClassifier, BARTRegressor

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHORT_FIT = {"n_trees": 20, "warmup": 100, "draws": 100, "random_state": 0}


def simulate_orders(n_rows, seed):
    """`X`, and numeric, binary and multiclass targets. `batch` increases with `seed`."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.random(n_rows),
            "age": rng.random(n_rows),
            "depot": rng.choice(["007", "north", "=south"], n_rows),
            "batch": 10_000 * seed + np.arange(n_rows),
        }
    )
    signal = 8 * (X["size"] - 0.5) + 2 * (X["age"] - 0.5) + 1.5 * (X["depot"] == "north")
    amount = signal + rng.standard_normal(n_rows) * (0.4 + 0.8 * X["age"])
    outcomes = {
        "amount": amount,
        "late": pd.Series(np.where(amount > 0.5, "yes", "no")),
        "grade": pd.cut(amount, [-np.inf, -1, 2, np.inf], labels=["a", "b", "c"]).astype(str),
    }
    return X, pd.DataFrame(outcomes)


@pytest.fixture(scope="session")
def make_orders():
    return simulate_orders


@pytest.fixture(scope="session")
def models():
    """A fitted model for each target of `simulate_orders`."""
    X, outcomes = simulate_orders(600, 0)
    return {
        name: (BARTRegressor if name == "amount" else BARTClassifier)(**SHORT_FIT).fit(X, y)
        for name, y in outcomes.items()
    }


@pytest.fixture(params=["amount", "late", "grade"])
def outcome(request):
    return request.param


def require_executable(*names, fallbacks=()):
    """The first executable found. Without one, the test fails in CI and is skipped elsewhere."""
    path = next(filter(None, [*map(shutil.which, names), *fallbacks]), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return Path(path)


@pytest.fixture(scope="module")  # Playwright's event loop must not outlive the tests that use it
def browser():
    from playwright.sync_api import sync_playwright

    executable = require_executable("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="session")
def postgres():
    """The URL, without a database name, of a temporary PostgreSQL server on loopback."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    bin_directory = require_executable("initdb", fallbacks=debian_paths).resolve().parent
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    password = secrets.token_hex(8)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(password)
        if user:
            for path in (directory, Path(directory, "password")):
                shutil.chown(path, user)

        def run_command(program, *arguments):
            command = [bin_directory / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, capture_output=True)

        credentials = "-U", "tester", "-A", "password", "--pwfile=password"
        run_command("initdb", "--no-sync", "--no-locale", "-E", "UTF8", *credentials)
        options = f"-h 127.0.0.1 -p {port} -F -c unix_socket_directories="
        run_command("pg_ctl", "-l", "log", "-o", options, "start")
        yield f"postgresql://tester:{password}@127.0.0.1:{port}"
        run_command("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture
def make_store_location(request, tmp_path):
    """A factory for the location of an empty store of `kind` "csv", "sqlite" or "postgresql"."""

    def create_location(kind):
        name = f"cases_{secrets.token_hex(4)}"
        if kind != "postgresql":
            return str(tmp_path / f"{name}.{'csv' if kind == 'csv' else 'db'}")
        import psycopg

        server_url = request.getfixturevalue("postgres")
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{server_url}/postgres?options=-csearch_path={name}"

    return create_location
