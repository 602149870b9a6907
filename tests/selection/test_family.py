"""Automatic selection of a regression's family."""

import numpy as np

from bayestrees import BARTRegressor
from tests.skewed_fits import TINY_FIT


def test_symmetric_errors_select_the_untransformed_normal_family():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(600, 2))  # y is skewed, but only through its inputs
    y = 10 + 3 * X[:, 0] + rng.normal(size=600)
    auto, normal = (BARTRegressor(**TINY_FIT, family=name).fit(X, y) for name in ("auto", "normal"))
    np.testing.assert_array_equal(auto.predict_draws(X), normal.predict_draws(X))


def test_zero_inflated_integer_amounts_select_the_hurdle_family():
    rng = np.random.default_rng(0)
    y = (rng.random(500) < 0.4) * np.rint(rng.gamma(4, 4, 500))
    assert BARTRegressor(**TINY_FIT).fit(rng.random((500, 2)), y).family_ == "hurdle"
