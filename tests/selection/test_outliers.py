"""Detection and treatment of outliers in the target."""

import warnings

import numpy as np
import pandas as pd
import pytest

from bayestrees import BARTRegressor
from tests.skewed_fits import SHORT_FIT, TINY_FIT


@pytest.mark.slow
@pytest.mark.parametrize(("is_skewed", "family"), [(False, "student"), (True, "positive")])
def test_single_outlier_is_reported_and_does_not_shift_predictions(is_skewed, family):
    rng = np.random.default_rng(0)
    X, noise = rng.random((400, 3)), rng.normal(size=400)
    y = np.exp(2 * X[:, 0] + 0.7 * noise) if is_skewed else 5 + 20 * X[:, 0] + noise
    baseline_draws = BARTRegressor(**SHORT_FIT).fit(X, y).predict_draws(X)
    y[17] = 999_999
    with pytest.warns(UserWarning, match="far from all its other values at position 17 "):
        model = BARTRegressor(**SHORT_FIT).fit(X, y)
    assert model.family_ == family
    shift = model.predict(X) - baseline_draws.mean(axis=(0, 1))
    assert np.median(abs(shift) / baseline_draws.std(axis=(0, 1))) < 1


def test_large_count_is_an_outlier_unless_its_exposure_is_large():
    rng = np.random.default_rng(0)
    X, hours = rng.random((300, 2)), np.append(rng.uniform(1, 3, 299), 1e5)
    y = rng.poisson(3 * hours)
    assert "far from" not in BARTRegressor(**TINY_FIT).fit(X, y, exposure=hours).family_reason_
    with pytest.warns(UserWarning, match="position 299 "):
        model = BARTRegressor(**TINY_FIT).fit(X, y, exposure=hours.clip(max=3))
    assert model.predict(X).mean() == pytest.approx(3, abs=4 * np.sqrt(3 / hours[:-1].sum()))


def test_extreme_values_explained_by_a_feature_are_not_outliers():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"plan": ["firm"] * 5 + ["home"] * 795, "age": rng.random(800)})
    y = rng.normal(100, 5, 800) * np.where(X["plan"] == "firm", 300, 1)
    with warnings.catch_warnings(action="error"):
        model = BARTRegressor(**SHORT_FIT).fit(X, y)
    assert model.predict(X[:5]).mean() == pytest.approx(30_000, rel=0.15)
