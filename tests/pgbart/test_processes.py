"""Fits in threads, workers, scripts and notebooks, and their effect on the calling process."""

import gc
import logging
import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import numpy as np
import psutil
import pymc as pm
import pytest
from sklearn.model_selection import ShuffleSplit, cross_val_score

from bayestrees import BARTRegressor
from bayestrees.mcmc.progress import ProgressBar

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Not converged")]

X = np.random.default_rng(0).random((200, 3))
SHORT_FIT = {"n_trees": 5, "chains": 2, "warmup": 10, "draws": 10, "random_state": 0}
SCRIPT = f"""
import numpy as np
from bayestrees import BARTRegressor
X = np.random.default_rng(0).random((200, 3))
model = BARTRegressor(engine="pymc", n_jobs=2, **{SHORT_FIT}).fit(X, X[:, 0])
np.save("draws.npy", model.predict_draws(X))
"""


def fit_model(n_rows=200, n_jobs=1, **options):
    model = BARTRegressor(engine="pymc", n_jobs=n_jobs, **SHORT_FIT | options)
    return model.fit(X[:n_rows], X[:n_rows, 0])


def get_child_pids():
    return {child.pid for child in psutil.Process().children(recursive=True)}


@pytest.fixture(scope="module")
def expected_draws():
    return fit_model().predict_draws(X)


def test_repeated_fits_leak_no_process_or_memory():
    def measure_rss_after_fits(row_counts):
        for n_rows in row_counts:
            fit_model(n_rows, n_jobs=1 + n_rows % 2, n_trees=50)
        gc.collect()
        return psutil.Process().memory_info().rss

    initial_pids, initial_rss = get_child_pids(), measure_rss_after_fits(range(160, 165))
    assert measure_rss_after_fits(range(165, 195)) - initial_rss < 15 * 2**20
    assert get_child_pids() <= initial_pids


def test_concurrent_fits_agree_and_preserve_global_state(expected_draws):
    def get_global_state():
        names = ("", "pymc", "pymc.sampling.mcmc", "pymc.stats.convergence", "pytensor")
        _, key, position, *_ = np.random.get_state()  # noqa: NPY002
        return [logging.getLogger(name).level for name in names], key.tolist(), position

    initial_state = get_global_state()
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda n_jobs: fit_model(n_jobs=n_jobs), [1, 2, 1]))
    assert get_global_state() == initial_state
    for model in models:
        np.testing.assert_array_equal(model.predict_draws(X), expected_draws)


def test_fit_adds_no_variable_to_an_enclosing_model(expected_draws):
    with pm.Model() as model:
        draws = fit_model().predict_draws(X)
    assert not model.named_vars
    np.testing.assert_array_equal(draws, expected_draws)


def test_fit_prints_only_a_requested_progress_bar(capfd, caplog):
    fit_model(n_jobs=2)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
    fit_model(progress=True)
    output = capfd.readouterr()
    assert not output.out
    assert "100%" in output.err


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("interrupt_step", [1, 15, 25, 39])
def test_keyboard_interrupt_stops_all_chains(monkeypatch, expected_draws, n_jobs, interrupt_step):
    steps, initial_pids = [], get_child_pids()

    def advance_until_interrupt(self, amount):
        steps.append(amount)
        if len(steps) == interrupt_step:
            signal.default_int_handler(signal.SIGINT, None)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressBar, "advance", advance_until_interrupt)
        fit_model(n_jobs=n_jobs)
    assert len(steps) == interrupt_step
    assert get_child_pids() <= initial_pids
    np.testing.assert_array_equal(fit_model().predict_draws(X), expected_draws)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_fit_runs_in_a_daemon_process(expected_draws, tmp_path):
    def save_draws():
        np.save(tmp_path / "draws.npy", fit_model(n_jobs=2).predict_draws(X))

    worker = multiprocessing.get_context("fork").Process(target=save_draws, daemon=True)
    worker.start()
    worker.join()
    np.testing.assert_array_equal(np.load(tmp_path / "draws.npy"), expected_draws)


def test_fit_runs_in_a_cross_validation_worker():
    model = BARTRegressor(engine="pymc", n_jobs=2, **SHORT_FIT)
    one_fold = ShuffleSplit(1, random_state=0)
    in_process_score, worker_score = (
        cross_val_score(model, X, X[:, 0], cv=one_fold, n_jobs=n_jobs, error_score="raise")
        for n_jobs in (1, 2)
    )
    assert in_process_score == worker_score


def test_fit_runs_in_a_script_without_a_main_guard(expected_draws, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "draws.npy"), expected_draws)


def test_fit_runs_in_a_notebook(expected_draws, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SCRIPT)])
    nbclient.execute(notebook, cwd=str(tmp_path))
    np.testing.assert_array_equal(np.load(tmp_path / "draws.npy"), expected_draws)


def test_saved_model_predicts_without_pymc(expected_draws, tmp_path):
    fit_model().save(tmp_path / "model.bart")
    np.save(tmp_path / "X.npy", X)
    script = """
import sys, numpy as np, bayestrees
np.save("draws.npy", bayestrees.load("model.bart").predict_draws(np.load("X.npy")))
assert not {"pymc", "pymc_bart", "bartrs", "pytensor"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "draws.npy"), expected_draws)
