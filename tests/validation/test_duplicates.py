import numpy as np

from bayestrees.validation.duplicates import find_duplicate_groups


def sample_uniform(n_rows, n_columns, seed=0):
    return np.random.default_rng(seed).random((n_rows, n_columns))


def test_only_non_coincidental_duplicates_are_grouped():
    rows = sample_uniform(200, 5)
    assert find_duplicate_groups(rows) is None
    assert find_duplicate_groups(np.floor(4 * sample_uniform(2000, 3))) is None
    assert find_duplicate_groups(np.vstack([rows, np.zeros((60, 5))])) is None  # a common row
    np.testing.assert_array_equal(
        find_duplicate_groups(np.tile(rows, (3, 1))), np.tile(np.arange(200), 3)
    )
    near_groups = find_duplicate_groups(
        np.tile(rows, (6, 1)) + 0.02 * sample_uniform(1200, 5, 1)
    ).reshape(6, 200)
    assert (near_groups == near_groups[0]).all(axis=0).mean() > 0.95 and near_groups.max() > 180
