"""The normal CDF and the quantiles of normal mixtures, against SciPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from bayestrees.families.normal_math import compute_mixture_quantile, compute_normal_cdf

SEEDS = st.integers(0, 2**32 - 1)


@given(st.lists(st.floats(-9, 9, width=32) | st.floats(width=32), min_size=1))
def test_tabulated_normal_cdf_matches_scipy(values):
    z = np.float32(values)
    actual = compute_normal_cdf(z)
    np.testing.assert_allclose(actual, special.ndtr(z.astype(float)), rtol=1e-7, atol=1e-24)
    assert not ((actual < 0) | (actual > 1)).any()


@settings(max_examples=40)
@given(SEEDS, st.integers(1, 200), st.floats(0.2, 0.999), st.sampled_from([0.02, 1, 30]))
def test_mixture_quantiles_have_the_nominal_tail_mass(seed, n_draws, level, median_sd):
    rng = np.random.default_rng(seed)
    mean = np.float32(rng.standard_t(3, (n_draws, 16)))
    sd = np.float32(median_sd * rng.lognormal(0, 0.7, (n_draws, 16)))
    lower, upper = (compute_mixture_quantile(mean, sd, (1 + sign * level) / 2) for sign in (-1, 1))
    lower_tail = special.ndtr((lower - mean) / sd).mean(axis=0)
    upper_tail = special.ndtr((mean - upper) / sd).mean(axis=0)
    np.testing.assert_allclose([lower_tail, upper_tail], (1 - level) / 2, rtol=0.01)
