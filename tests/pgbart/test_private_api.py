"""If these tests fail after an upgrade, update bayestrees/pgbart/private.py."""

import ctypes
import multiprocessing
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pymc as pm
import pymc_bart
import pytest
from bartrs import PGBART
from bartrs.bartrs import PyBartSettings
from scipy import stats

import bayestrees
from bayestrees import BARTClassifier, BARTRegressor
from bayestrees.pgbart import private
from bayestrees.pgbart.columns import ColumnEncoder
from bayestrees.pgbart.engine import BATCH_FRACTION, N_PARTICLES
from bayestrees.pgbart.model import get_sampler, interpolate_log_normal_cdf

pytestmark = pytest.mark.filterwarnings("ignore:Not converged")

X = np.random.default_rng(0).random((50, 3))
SHORT_FIT = {"n_trees": 10, "chains": 1, "warmup": 15, "draws": 15, "random_state": 0}


def test_installed_versions_match_the_pinned_private_api():
    assert (version("pymc-bart"), version("bartrs")) == ("0.13.1", "0.4.0")
    assert version("pymc").startswith("6.5.")


def test_only_one_module_imports_pymc_bart():
    pattern = re.compile(r"^\s*(from|import) (bartrs|pymc_bart)\b", re.MULTILINE)
    paths = Path(bayestrees.__file__).parent.rglob("*.py")
    importers = [path.name for path in paths if pattern.search(path.read_text("utf-8"))]
    assert importers == ["private.py"]


@pytest.mark.slow
def test_seeded_step_matches_the_upstream_step(monkeypatch):
    # The upstream step always uses seed 0.
    monkeypatch.setattr(private, "PyBartSettings", lambda seed, **kwargs: PyBartSettings(**kwargs))
    model = BARTClassifier(engine="pymc", **SHORT_FIT).fit(X, X[:, 0] > 0.5)
    (likelihood,) = model.training_statistics_.likelihoods
    dataset = likelihood.dataset
    with pm.Model() as upstream_model:
        mu = private.create_bart_variable("mu", ColumnEncoder(dataset).matrix, dataset.target, 10)
        pm.Potential("likelihood", interpolate_log_normal_cdf((2 * dataset.target - 1) * mu))
        step = PGBART([mu], N_PARTICLES, batch=(BATCH_FRACTION,) * 2)
    point, expected = upstream_model.initial_point(), []
    for index in range(30):
        step.tune = index < 15
        expected.append(step.step(point)[0]["mu"])
    actual = model.posterior_.mean_predictors[0].evaluate(dataset.features)[:, : len(X)]
    np.testing.assert_allclose(actual, expected[15:], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("n_rows", [1, 7, 300])
def test_compiled_likelihood_is_weighted(is_binary, n_rows):
    rng = np.random.default_rng(n_rows)
    mu, weights = rng.uniform(-12, 12, n_rows), rng.uniform(0.1, 3, n_rows)
    y = rng.integers(2, size=n_rows).astype(float)
    likelihood = get_sampler(is_binary).tree_step.likelihood
    likelihood.load_data(y, weights)
    likelihood.set_noise(np.log(0.7**2))
    actual = likelihood.function.ctypes(mu.ctypes.data_as(ctypes.POINTER(ctypes.c_double)), n_rows)
    if is_binary:
        expected = stats.norm.logcdf(np.where(y, mu, -mu))
    else:
        expected = stats.norm.logpdf(y, mu, 0.7) + np.log(2 * np.pi) / 2
    assert actual == pytest.approx(weights @ expected, abs=2e-6 * weights.sum())


@pytest.mark.slow
def test_replay_after_exceeding_max_depth_changes_no_draw(monkeypatch, capfd):
    expected = BARTRegressor(engine="pymc", **SHORT_FIT).fit(X, X[:, 0]).predict_draws(X)
    monkeypatch.setattr(private, "calculate_max_tree_depth", lambda *_: 2)
    draws = BARTRegressor(engine="pymc", **SHORT_FIT).fit(X, X[:, 0]).predict_draws(X)
    assert "exceed maximum capacity" in capfd.readouterr().err
    np.testing.assert_array_equal(draws, expected)


def test_create_bart_variable_starts_no_manager_and_reverts_its_patch():
    initial_children = multiprocessing.active_children()
    with pm.Model():
        mu = private.create_bart_variable("mu", X, X[:, 0], 5)
    assert isinstance(mu.owner.op, pymc_bart.bart.BARTRV)
    assert set(multiprocessing.active_children()) <= set(initial_children)
    assert pymc_bart.bart.Manager == multiprocessing.Manager
