import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bayestrees.validation.intervals import compute_credible_bounds


@given(st.integers(0, 2**32 - 1), st.integers(1, 60), st.floats(0.01, 0.999))
def test_credible_bounds_match_numpy_quantiles(seed, n_draws, level):
    draws = np.random.default_rng(seed).normal(size=(n_draws, 4, 3))
    expected = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    np.testing.assert_allclose(compute_credible_bounds(draws, level), expected, atol=1e-12)
