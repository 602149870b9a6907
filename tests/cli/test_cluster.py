"""A real Dask cluster of two worker processes, on loopback."""

import os
import socket

import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from joblib import Parallel, delayed, effective_n_jobs
from sklearn.base import BaseEstimator, RegressorMixin, clone
from threadpoolctl import threadpool_info

from bayestrees import BARTRegressor, InputError, ReviewGate, compare
from bayestrees.classic.ensembles import Forest
from bayestrees.cli import app, cluster
from bayestrees.cli.cluster import use_cluster
from bayestrees.data import reading
from bayestrees.data.examples import simulate_survey
from bayestrees.review import scoring

pytestmark = pytest.mark.slow

SURVEY = simulate_survey(200)
X, Y = SURVEY[["rainfall", "temperature"]], SURVEY["biomass"]
MODELS = [Forest(n_trees=20), BARTRegressor(warmup=40, draws=40, n_trees=10, chains=2)]


@pytest.fixture(scope="module")
def address():
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    # The scheduler serves HTTP even with no dashboard, by default on every interface.
    http_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs=http_options, **loopback
    ) as local_cluster:
        yield local_cluster.scheduler_address


def test_compare_matches_local_results_after_worker_crash(address, tmp_path):
    crash_marker, client_pid = tmp_path / "crashed", os.getpid()

    class CrashingRegressor(RegressorMixin, BaseEstimator):
        def fit(self, X, y):
            if os.getpid() != client_pid and not crash_marker.exists():
                crash_marker.touch()
                os._exit(1)
            self.mean_ = y.mean()
            return self

        def predict(self, X):
            return [self.mean_] * len(X)

    models = [*MODELS, CrashingRegressor()]
    local = compare(X, Y, models, folds=2, n_jobs=2)
    with use_cluster(address):
        remote = compare(X, Y, models, folds=2, n_jobs=2)
    assert crash_marker.exists()
    for table in ("predictions", "differences", "inclusion", "diagnostics", "review_queue"):
        pd.testing.assert_frame_equal(getattr(remote, table), getattr(local, table))
    assert remote.models["bart"].n_jobs == remote.models["Forest"].n_jobs == 1


def test_predict_matches_local_files_after_worker_crash(address, tmp_path, monkeypatch):
    crash_marker, client_pid = tmp_path / "crashed", os.getpid()

    def crash_worker_once(*arguments):
        from bayestrees.review.scoring import _score_block

        if arguments[-1] > 0 and os.getpid() != client_pid and not crash_marker.exists():
            crash_marker.touch()
            os._exit(1)
        return _score_block(*arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reading, "_CHUNK_CELLS", 100)
    X.to_csv("new.csv", index=False)
    ReviewGate(clone(MODELS[1]).fit(X, Y), audit_rate=0.2).save("model.bart")

    def predict_to_files(name, *options):
        command = f"predict model.bart new.csv --out {name}.csv --queue {name}-queue.csv"
        assert CliRunner().invoke(app, [*command.split(), *options]).exit_code == 0
        queue = pd.read_csv(f"{name}-queue.csv", dtype=str).drop(columns="decided_at")
        return (tmp_path / f"{name}.csv").read_text(), queue.to_csv()

    local = predict_to_files("local")
    monkeypatch.setattr(scoring, "_score_block", crash_worker_once)
    assert predict_to_files("remote", "--scheduler", address) == local
    assert crash_marker.exists()


def test_task_that_kills_every_worker_raises(address):
    def set_allowed_failures(count, dask_scheduler):
        dask_scheduler.allowed_failures = count

    with Client(address, set_as_default=False) as client:
        client.run_on_scheduler(set_allowed_failures, 0)
        with pytest.raises(OSError, match="killed every worker"), use_cluster(address):
            Parallel(timeout=60)([delayed(os._exit)(1)])
        client.run_on_scheduler(set_allowed_failures, 3)


def test_tasks_are_single_threaded(address):
    def get_pid_and_max_threads():
        pool_sizes = [pool["num_threads"] for pool in threadpool_info()]
        return os.getpid(), max([effective_n_jobs(-1), *pool_sizes])

    with use_cluster(address):
        ((pid, max_threads),) = Parallel()([delayed(get_pid_and_max_threads)()])
    assert pid != os.getpid() and max_threads == 1


def test_compare_command_accepts_scheduler(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SURVEY.to_csv("survey.csv", index=False)
    command = "compare survey.csv --target biomass --models linear"
    for arguments in ("local", f"remote --scheduler {address}"):
        assert CliRunner().invoke(app, f"{command} --out {arguments}".split()).exit_code == 0
    local, remote = (pd.read_csv(f"{out}/predictions.csv") for out in ("local", "remote"))
    pd.testing.assert_frame_equal(local, remote)


def test_unresponsive_scheduler_raises_input_error(monkeypatch):
    monkeypatch.setattr(cluster, "_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(InputError, match="No Dask scheduler"), use_cluster(address):
            pass
