"""Packed format 1: the round trip, and draws that an earlier version stored."""

from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayestrees import InputError
from bayestrees.pymc import BART, fitted_term
from bayestrees.pymc.packing import (
    N_MONITORED,
    LocationScale,
    PackedDraw,
    get_max_splits,
    pack_draw,
    unpack_draw,
)
from bayestrees.pymc.term import TermTable
from bayestrees.terms.registry import PredictorDraws
from bayestrees.terms.soft_trees.draws import SPLIT, TreeDraws

# `pm.sample` on `BART("f", X, n_trees=2)`, where X is the CSV file. Never regenerate it.
STORED_PATH = Path(__file__).parent / "formats" / "1-packed-trees.nc"
DESIGN, TABLE_CHECKSUM = TermTable.learn(np.eye(2)).design, 7


@given(st.integers(1, 6), st.floats(0, 1), st.integers(0, 2**32 - 1))
def test_round_trip_is_exact_and_detects_a_flipped_bit(n_trees, fill_fraction, seed):
    rng, n_splits = np.random.default_rng(seed), round(fill_fraction * get_max_splits(n_trees))
    splits = np.frombuffer(rng.bytes(SPLIT.itemsize * n_splits), SPLIT).copy()
    splits["node"], splits["feature"] = np.arange(n_splits) % 3, 1
    trees = TreeDraws(splits, np.array([n_splits]), np.float32([0.25]))
    content = PackedDraw(PredictorDraws(1, (trees,)), LocationScale(-3.0, 0.1), n_trees)
    packed = pack_draw(rng, content, np.zeros(5), TABLE_CHECKSUM)
    unpacked = unpack_draw(packed, TABLE_CHECKSUM, DESIGN)
    assert unpacked.draw.trees.splits.tobytes() == splits.tobytes()
    assert unpacked.draw.trees.offsets[0] == 0.25
    assert (unpacked.prior, unpacked.n_trees) == ((-3.0, 0.1), n_trees)
    packed[rng.integers(N_MONITORED, len(packed))] ^= 1 << int(rng.integers(63))
    with pytest.raises(InputError, match="damaged"):
        unpack_draw(packed, TABLE_CHECKSUM, DESIGN)


@pytest.fixture(scope="module")
def stored_data():
    with az.from_netcdf(STORED_PATH) as data:
        return data.load()


@pytest.fixture(scope="module")
def X():
    return pd.read_csv(STORED_PATH.with_suffix(".csv"))


def evaluate_stored_trees(data, rows, **options):
    """(draw, row): the term of a new model on `rows`, at each stored draw."""
    with pm.Model() as model:
        f = BART("f", rows, n_trees=2, **options)
    draws = data.posterior["f_trees"].to_numpy()[0]
    return [f.eval({model["f_trees"]: packed}, mode="FAST_COMPILE") for packed in draws]


def test_fitted_term_reproduces_stored_values(stored_data, X):
    expected = stored_data.posterior["f"].to_numpy()
    assert np.ptp(expected, axis=-1).all()  # every draw has a split
    np.testing.assert_allclose(fitted_term(stored_data, "f").predict_draws(X), expected, atol=1e-6)


def test_model_rebuilt_on_the_training_table_reproduces_stored_values(stored_data, X):
    actual = evaluate_stored_trees(stored_data, X)
    np.testing.assert_allclose(actual, stored_data.posterior["f"][0], atol=1e-6)


def test_model_built_with_like_reproduces_stored_values(stored_data, X):
    indices = [7, 2, 4]
    actual = evaluate_stored_trees(stored_data, X.iloc[indices], like=stored_data)
    np.testing.assert_allclose(actual, stored_data.posterior["f"][0, :, indices], atol=1e-6)
    with pytest.raises(InputError, match="another table"):
        evaluate_stored_trees(stored_data, X.iloc[indices])
