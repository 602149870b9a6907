import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import njit
from scipy import stats

from bayestrees.kernels import variates

pytestmark = pytest.mark.slow


@njit
def sample_variates(sample_variate, rng, *parameters):
    out = np.empty(20_000)
    for i in range(len(out)):
        out[i] = sample_variate(rng, *parameters)
    return out


def assert_iid_mean_close(values, expected):
    assert abs(values.mean() - expected) < 5 * stats.sem(values) + 1e-12


@settings(max_examples=15)
@given(st.floats(-6, 6), st.floats(0.01, 8), st.floats(0.2, 500))
def test_variates_follow_their_distributions(location, shape, mean):
    rng, bounds = np.random.default_rng(0), (location, location + shape)
    draws = sample_variates(variates.sample_normal_between, rng, *bounds)
    assert stats.kstest(draws, stats.truncnorm(*bounds).cdf).pvalue > 1e-5

    draws = sample_variates(variates.sample_inverse_gaussian, rng, mean, shape)
    assert stats.kstest(draws, stats.invgauss(mean / shape, scale=shape).cdf).pvalue > 1e-5

    draws = sample_variates(variates.sample_poisson, rng, mean)
    assert_iid_mean_close(draws, mean)
    assert_iid_mean_close((draws - mean) ** 2, mean)

    # The Laplace transform of PG(b, c) at t is (cosh(c / 2) / cosh(sqrt(c² / 4 + t / 2)))^b.
    draws = sample_variates(variates.sample_polya_gamma, rng, shape, location)
    for t in (0.5, 8):
        expected = (np.cosh(location / 2) / np.cosh(np.sqrt(location**2 / 4 + t / 2))) ** shape
        assert_iid_mean_close(np.exp(-t * draws), expected)
