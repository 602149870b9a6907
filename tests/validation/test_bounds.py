import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from bayestrees.validation.bounds import (
    compute_binomial_interval,
    compute_binomial_p_value,
    compute_conformal_rank,
    compute_min_sample_size,
)


@given(st.integers(1, 500), st.floats(0, 1), st.floats(0.001, 0.999))
def test_binomial_bounds_match_scipy(n_rows, fraction, rate):
    n_losses = round(fraction * n_rows)
    np.testing.assert_allclose(
        compute_binomial_p_value(n_losses, n_rows, rate),
        binom.cdf(n_losses, n_rows, rate),
        atol=1e-12,
    )
    exact = binomtest(n_losses, n_rows).proportion_ci(0.9)
    np.testing.assert_allclose(compute_binomial_interval(n_losses, n_rows, 0.9), exact, atol=1e-9)


def test_bounds_for_zero_rows_and_minimum_sample_size():
    assert compute_binomial_p_value(0, 0, 0.05) == 1
    assert compute_binomial_interval(0, 0) == (0, 1)
    assert compute_min_sample_size(0.05, 0.05) == 59
    assert compute_binomial_p_value(0, 59, 0.05) <= 0.05 < compute_binomial_p_value(0, 58, 0.05)


def test_conformal_rank_is_robust_to_rounding():
    assert [compute_conformal_rank(n, 0.9) for n in (8, 9, 19, 20)] == [9, 9, 18, 19]
    assert compute_conformal_rank(99, 0.07) == 7
