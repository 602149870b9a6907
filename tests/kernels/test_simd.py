import numpy as np
import pytest
from scipy import stats

from bayestrees.kernels.compiler import entry_point
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    compute_log,
    load_vector,
    sample_normals,
    store_vector,
)

pytestmark = pytest.mark.slow

N_VALUES = 2**20


@entry_point
def fill_normals(seed, out):
    for i in range(0, out.shape[1], FLOAT_LANES):
        store_vector(out, 0, i, sample_normals(seed, i))


@entry_point
def fill_logarithms(values, out):
    for i in range(0, out.shape[1], FLOAT_LANES):
        store_vector(out, 0, i, compute_log(load_vector(values, 0, i)))


def test_vector_normals_are_standard_and_uncorrelated():
    out = np.empty((1, N_VALUES), np.float32)
    fill_normals(12345, out)
    (z,) = out
    assert stats.kstest(z, "norm").pvalue > 1e-3
    assert stats.binomtest(int((abs(z) > 4).sum()), N_VALUES, 2 * stats.norm.sf(4)).pvalue > 1e-3
    assert abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 4.5 / np.sqrt(N_VALUES)


def test_vector_logarithm_matches_numpy():
    values = np.geomspace(1e-30, 1e30, N_VALUES, dtype=np.float32).reshape(1, -1)
    out = np.empty_like(values)
    fill_logarithms(values, out)
    np.testing.assert_allclose(out, np.log(values.astype(float)), rtol=1e-6, atol=1e-7)
