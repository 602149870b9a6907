"""The oblivious trees' evaluation against NumPy, and their effect on a fitted estimator."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayestrees import BARTClassifier, BARTRegressor, load
from bayestrees.bart import fitting
from bayestrees.bart.inclusion import REFERENCE_ROWS, compute_column_effects
from bayestrees.data.design import MAX_BIN, Design, Feature
from bayestrees.errors import InputError
from bayestrees.mcmc import stopping
from bayestrees.terms.oblivious_trees.draws import AXIS_WEIGHT, RULE, ObliviousDraws
from bayestrees.terms.registry import PredictorDraws
from tests.problems import build_unit_design

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SHORT_FIT = {"chains": 2, "warmup": 300, "draws": 40, "random_state": 0}
IRRELEVANT_COLUMNS = ["irrelevant_number", "irrelevant_category"]


def simulate_grid_data(n_rows, seed):
    """`X`, `y` and its mean: a constant per cell of a 12 x 12 grid, plus two additive effects."""
    rng = np.random.default_rng(seed)
    columns = ["east", "north", "slope", "irrelevant_number"]
    X = pd.DataFrame(rng.random((n_rows, 4)), columns=columns)
    X["kind"], X["irrelevant_category"] = rng.choice(list("abcdef"), (2, n_rows))
    cell_means = np.random.default_rng(0).normal(size=(12, 12))
    mean = cell_means[(X["east"] * 12).astype(int), (X["north"] * 12).astype(int)] + X["slope"]
    mean += X["kind"].isin(["a", "d"]) * 0.5
    X.loc[::15, "slope"] = np.nan
    return X, mean + rng.normal(0, 0.3, n_rows), mean


def fit_grid_data(**parameters):
    return BARTRegressor(**SHORT_FIT, **parameters).fit(*simulate_grid_data(3000, 1)[:2])


def find_oblivious_draws(model):
    terms = model.posterior_.mean_predictors[0].terms
    return next((draws for draws in terms if isinstance(draws, ObliviousDraws)), None)


@pytest.fixture(scope="module")
def model():
    return fit_grid_data(family="normal")


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(4, 10), st.integers(0, 999))
def test_stored_trees_evaluate_to_the_leaves_that_their_rules_select(n_rows, n_trees, depth, seed):
    rng = np.random.default_rng(seed)
    design = Design(3, (*build_unit_design(2).features, Feature(2, np.arange(31.0), np.empty(0))))
    features = np.float32([rng.random(80), rng.random(80), rng.integers(32, size=80)])
    features[1, ::3] = np.nan
    leaves = rng.integers(-32767, 32767, (2, n_trees, 1 << depth), np.int16)
    rules, cells = np.zeros((2, n_trees, depth), RULE), np.zeros((2, n_trees, 80), int)
    for draw, tree, level in np.ndindex(rules.shape):
        kind = rng.choice(["axis-aligned", "oblique", "subset", "empty"])
        missing_bin, cut = rng.choice([-1, 32767]), rng.integers(-500, 8000)
        if kind == "subset":
            subset = int(rng.integers(1, 2**32))
            rules[draw, tree, level] = (2, 0), (0, 0), 0, 0, subset
            cells[draw, tree] += (subset >> features[2].astype(int) & 1) << level
        elif kind != "empty":
            weights = (9000, -12000) if kind == "oblique" else (AXIS_WEIGHT, 0)
            bins = np.nan_to_num(features[[1, 0]] * np.float32(MAX_BIN), nan=missing_bin).astype(
                int
            )
            rules[draw, tree, level] = (1, 0), weights, cut, missing_bin, 0
            cells[draw, tree] += ((bins.T * weights // 2**16).sum(axis=1) > cut) << level
    draws = ObliviousDraws(design, rules, leaves, np.float32([0.5, 2]))
    expected = np.take_along_axis(leaves, cells, axis=2).sum(axis=1) * draws.units[:, None]
    actual = PredictorDraws(2, (draws,)).evaluate(features, n_rows)
    np.testing.assert_array_equal(actual[:, :n_rows], expected[:, :n_rows])


def test_last_stored_draw_matches_the_fit_of_the_last_chain(model):
    chain = model.training_statistics_.engine.chains[0][-1]
    stored = model.posterior_.mean_predictors[0].evaluate(chain.likelihood.dataset.features)[-1]
    np.testing.assert_allclose(stored[:3000], chain.fit[:3000], atol=1e-3)


def test_oblivious_trees_reduce_the_error_on_a_fine_grid(model):
    soft_only = fit_grid_data(family="normal", deep=False)
    X, _, mean = simulate_grid_data(1000, 2)
    assert find_oblivious_draws(soft_only) is None
    assert np.std(model.predict(X) - mean) < 0.7 * np.std(soft_only.predict(X) - mean)


def test_oblivious_trees_are_removed_on_smooth_data_unless_deep_is_true():
    rng = np.random.default_rng(0)
    X = rng.random((500, 3))
    y = X[:, 0] + np.sin(3 * X[:, 1]) + rng.normal(0, 0.2, 500)
    assert find_oblivious_draws(BARTRegressor(**SHORT_FIT).fit(X, y)) is None
    assert find_oblivious_draws(BARTClassifier(**SHORT_FIT).fit(X, y > 1.2)) is None
    assert find_oblivious_draws(BARTRegressor(deep=True, **SHORT_FIT).fit(X, y)) is not None


@pytest.mark.slow
def test_large_fit_with_high_chain_error_adds_chains_unless_chains_is_set(monkeypatch):
    def compute_chain_error(posterior, inputs):
        return 0.11 / posterior.n_chains**0.5  # 5.5% with four chains

    monkeypatch.setattr(stopping, "MULTIMODAL_LENGTHS", (196, 196))
    monkeypatch.setattr(fitting, "compute_chain_error", compute_chain_error)
    X, y, _ = simulate_grid_data(2600, 1)
    adaptive, fixed = (
        BARTRegressor(family="normal", chains=chains, random_state=0).fit(X, y).predict_draws(X[:5])
        for chains in (None, 4)
    )
    assert (len(adaptive), len(fixed)) == (6, 4)
    np.testing.assert_array_equal(adaptive[:4], fixed)
    assert len(np.unique(adaptive[:, 0, 0])) == 6


def test_classic_bart_has_no_oblivious_trees():
    assert find_oblivious_draws(fit_grid_data(soft=False, sparse=False, n_trees=5)) is None


def test_irrelevant_columns_rank_below_all_relevant_columns(model):
    irrelevant = model.inclusion_.loc[IRRELEVANT_COLUMNS]
    relevant = model.inclusion_.drop(IRRELEVANT_COLUMNS)
    assert irrelevant["share"].max() < relevant["share"].min()
    assert (relevant["rate"] == 1).all()
    assert irrelevant["rate"].max() < 0.99
    pair_counts = np.triu(model.posterior_.count_pairs(), 1)
    assert np.unravel_index(pair_counts.argmax(), pair_counts.shape) == (0, 1)


def test_omitting_unaffected_trees_preserves_column_effects(model, monkeypatch):
    restricted, table = model.training_statistics_.effects, model.training_statistics_.table
    monkeypatch.setattr(ObliviousDraws, "restrict_to_features", lambda draws, _: draws)
    encoded = table.encoded[table.select_spaced_indices(REFERENCE_ROWS)]
    unrestricted = compute_column_effects(model.posterior_, encoded)
    np.testing.assert_allclose(restricted, unrestricted, rtol=1e-3)


def test_prediction_is_identical_for_a_single_row_a_batch_and_a_loaded_model(model, tmp_path):
    X = simulate_grid_data(600, 2)[0]
    model.save(tmp_path / "model.bart")
    batch = model.predict(X)
    np.testing.assert_array_equal(load(tmp_path / "model.bart").predict(X), batch)
    np.testing.assert_array_equal([model.predict(X[i : i + 1])[0] for i in range(20)], batch[:20])


@pytest.mark.parametrize("feature", [-1, 7, 2**31 - 1])
def test_load_rejects_a_rule_with_an_out_of_range_feature(model, tmp_path, feature):
    model.save(tmp_path / "valid.bart")
    corrupt = load(tmp_path / "valid.bart")
    find_oblivious_draws(corrupt).rules["features"][3, 2, 1, 1] = feature
    corrupt.save(tmp_path / "corrupt.bart")
    with pytest.raises(InputError, match=f"feature indices below 7; got {feature % 2**32}"):
        load(tmp_path / "corrupt.bart")
