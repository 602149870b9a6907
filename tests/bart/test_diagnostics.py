import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from bayestrees import BARTClassifier, BARTRegressor


def test_verdict_reports_a_diverged_chain():
    X = np.arange(20.0)[:, None]
    model = BARTRegressor(n_trees=2, warmup=8, draws=8, random_state=0).fit(X, X[:, 0])
    model.posterior_.predictors["mean"].trees.offsets[0] = np.nan
    assert "diverged" in model.diagnostics_.verdict
    assert not model.diagnostics_.steady


@pytest.mark.slow
def test_chain_error_is_the_between_chain_standard_error_of_interval_bounds():
    rng = np.random.default_rng(0)
    X = rng.random((150, 2))
    model = BARTRegressor(n_trees=5, warmup=50, draws=200, random_state=0)
    model.fit(X, X[:, 0] + rng.normal(0, 0.1, 150))
    offsets = model.posterior_.predictors["mean"].trees.offsets
    offsets[:200] += 1  # shifts the first of four chains by one standard deviation of y
    width = np.median(np.diff(model.posterior_.select_chain(1).predict_quantiles(X, [0.05, 0.95])))
    expected = np.std([model.posterior_.family.scale, 0, 0, 0], ddof=1) / 2 / width
    assert model.diagnostics_.chain_error == pytest.approx(expected, rel=0.1)
    assert not model.diagnostics_.steady


@pytest.mark.slow
def test_steady_unconverged_fit_is_reported_without_a_warning():
    rng = np.random.default_rng(0)
    X = rng.random((1000, 4))
    y = np.sin(9 * X[:, 0] * X[:, 1]) + X[:, 2] + rng.normal(0, 0.1, 1000)
    with warnings.catch_warnings(action="error", category=ConvergenceWarning):
        diagnostics = BARTRegressor(budget=0.01, random_state=0).fit(X, y).diagnostics_
    assert diagnostics.steady and not diagnostics.converged
    assert diagnostics.verdict.startswith("Steady after")


def test_verdict_requests_more_draws_for_a_classifier_with_one_draw_per_chain():
    x = np.linspace(0, 1, 40)[:, None]
    model = BARTClassifier(n_trees=2, chains=2, warmup=8, draws=1, random_state=0)
    assert "Raise chains or draws" in model.fit(x, x[:, 0] > 0.5).diagnostics_.verdict
