"""The estimators with `engine="pymc"`. A test that samples is slow: it compiles a PyMC model."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import ndtr
from sklearn.exceptions import ConvergenceWarning

from bayestrees import BARTClassifier, BARTRegressor, gated_predict
from bayestrees.errors import InputError
from bayestrees.pgbart.columns import ColumnEncoder

pytestmark = pytest.mark.filterwarnings("ignore:Not converged")

SHORT_FIT = {"n_trees": 10, "warmup": 20, "draws": 20, "n_jobs": 1, "random_state": 0}


def create_model(estimator_type=BARTRegressor, **options):
    return estimator_type(engine="pymc", **SHORT_FIT | options)


@pytest.fixture(scope="module")
def table():
    rng, n_rows = np.random.default_rng(0), 150
    X = pd.DataFrame(
        {
            "continuous": rng.normal(size=n_rows),
            "integer": rng.integers(5, size=n_rows),
            "binary": rng.integers(2, size=n_rows),
            "category": rng.choice(["a", "b", "c", None], n_rows, p=[0.6, 0.2, 0.1, 0.1]),
            "high_cardinality": [f"level {i % 40}" for i in range(n_rows)],
            "incomplete": np.where(rng.random(n_rows) < 0.3, np.nan, rng.random(n_rows)),
        }
    )
    signal = X["continuous"] + X["integer"] + 2 * X["binary"] + 2 * (X["category"] == "b")
    return X, (signal + X["incomplete"].fillna(3) + rng.normal(0, 0.5, n_rows)).to_numpy()


@pytest.fixture
def pymc_results(monkeypatch):
    """The result of each call of `pm.sample`, with every variable recorded."""
    results, sample = [], pm.sample

    def sample_all_variables(*args, **options):
        results.append(sample(*args, **options | {"var_names": None}))
        return results[-1]

    monkeypatch.setattr(pm, "sample", sample_all_variables)
    return results


def sort_in_fitted_order(model, X):
    return X.iloc[model.training_statistics_.table.select_spaced_indices(len(X))]


@pytest.mark.slow
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_regressor_reproduces_pymc_draws_paired_with_their_noise(table, pymc_results, n_jobs):
    X, y = table
    model = create_model(n_jobs=n_jobs).fit(X, y)
    posterior = pymc_results[0]["posterior"]
    assert (model.inclusion_["rate"] > 0).all()
    draws = model.predict_draws(sort_in_fitted_order(model, X))
    np.testing.assert_allclose(draws, y.mean() + y.std() * posterior["mu"], atol=1e-4)
    sigma = y.std() * np.sqrt(posterior["variance"].to_numpy())
    np.testing.assert_allclose(model.posterior_.parameters["sigma"], sigma.ravel())
    expected = stats.norm.logpdf(y[0], model.predict_draws(X[:1])[..., 0], sigma)
    log_likelihood = model.to_arviz(X[:1], y[:1])["log_likelihood"]["y"][..., 0]
    np.testing.assert_allclose(log_likelihood, expected, rtol=1e-4)


@pytest.mark.slow
def test_binary_classifier_reproduces_pymc_draws(table, pymc_results):
    X, y = table
    model = create_model(BARTClassifier).fit(X, np.where(y > 5, "yes", "no"))
    draws = model.predict_draws(sort_in_fitted_order(model, X))
    np.testing.assert_allclose(draws, ndtr(pymc_results[0]["posterior"]["mu"]), atol=1e-5)


@pytest.mark.slow
def test_three_classes_are_learned_and_gated():
    X = np.random.default_rng(0).random((300, 1))
    labels = np.array(["low", "middle", "high"])[(3 * X[:, 0]).astype(int)]
    model = create_model(BARTClassifier).fit(X, labels)
    centers = np.array([[1], [3], [5]]) / 6
    assert gated_predict(model, centers)["prediction"].tolist() == ["low", "middle", "high"]
    assert model.predict_draws(centers).shape == (4, 20, 3, 3)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_type", [BARTRegressor, BARTClassifier])
def test_chains_differ_and_depend_only_on_the_seed(table, estimator_type):
    X, y = table[0], (table[1] > 5).astype(int)

    def sample_draws(**options):
        return create_model(estimator_type, **options).fit(X, y).predict_draws(X)

    draws = sample_draws()
    for first, second in itertools.combinations(draws, 2):
        assert not np.allclose(first, second)
    assert not np.allclose(draws, sample_draws(random_state=1))
    for n_jobs in (1, 2):
        np.testing.assert_array_equal(draws, sample_draws(n_jobs=n_jobs))


@pytest.mark.slow
def test_fit_is_independent_of_the_previous_fit(table):
    X, y = table
    expected = create_model().fit(X, y).predict_draws(X)
    create_model(n_trees=3, warmup=0, draws=7).fit(X.iloc[:30, :2], y[:30])
    np.testing.assert_array_equal(create_model().fit(X, y).predict_draws(X), expected)


@pytest.mark.slow
def test_inclusion_counts_every_tree_of_a_draw(monkeypatch):
    histories, convert_draws = [], ColumnEncoder.convert_draws

    def record_history(self, *history):
        histories.append(history)
        return convert_draws(self, *history)

    monkeypatch.setattr(ColumnEncoder, "convert_draws", record_history)
    X = np.random.default_rng(0).random((100, 3))
    model = create_model(chains=1).fit(X, X[:, 1])
    ((trees, members),) = histories
    split_columns = (np.compress(np.less(tree.threshold, 1), tree.column) for tree in trees)
    counts = np.array([np.bincount(columns, minlength=3) for columns in split_columns])[members]
    assert counts.shape == (20, 10, 3)
    by_draw = counts.sum(axis=1)
    np.testing.assert_allclose(model.inclusion_["share"], (by_draw.T / by_draw.sum(1)).mean(1))


@pytest.mark.slow
@pytest.mark.parametrize("total_weight", [400, 400.5])
def test_sample_weights_are_frequencies(total_weight):
    model = create_model(BARTClassifier, warmup=200, draws=200)
    model.fit(np.zeros((2, 1)), [0, 1], sample_weight=[0.8 * total_weight, 0.2 * total_weight])
    draws, sd = model.predict_draws([[0.0]]), np.sqrt(0.2 * 0.8 / total_weight)
    ess = model.diagnostics_.summary()["ess_bulk_median"]
    assert draws.mean() == pytest.approx(0.2, abs=4 * sd / np.sqrt(ess) + 1 / total_weight)
    # An upper bound only: pymc-bart's leaf proposals act as a prior, which narrows the posterior.
    assert draws.std() < sd * (1 + 4 / np.sqrt(2 * ess))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("X", "y"),
    [
        (np.arange(20.0)[:, None], np.full(20, 3.0)),
        (np.ones((5, 2)), np.full(5, 3.0)),
        (np.full((6, 1), np.nan), np.arange(6.0)),
        (np.random.default_rng(0).random((30, 50)), np.arange(30.0)),
    ],
    ids=["constant target", "one distinct row", "only missing values", "more columns than rows"],
)
def test_degenerate_tables_give_finite_intervals_around_the_target(X, y):
    lower, upper = create_model().fit(X, y).predict_interval(X, kind="predictive").T
    assert np.isfinite([lower, upper]).all()
    assert lower.mean() < y.mean() < upper.mean()


@pytest.mark.parametrize(
    ("name", "value"),
    [("soft", True), ("sparse", True), ("varying_noise", True), ("budget", 2), ("draws", 10**6)],
)
def test_unsupported_option_is_rejected_by_name(table, name, value):
    with pytest.raises(InputError, match=f"engine='pymc'.*`{name}`"):
        create_model(**{name: value}).fit(*table)


@pytest.mark.slow
def test_short_chains_warn_and_cannot_be_resumed(table):
    with pytest.warns(ConvergenceWarning, match="Not converged after 40 sweeps"):
        model = create_model(soft=False, sparse=False, varying_noise=False).fit(*table)
    with pytest.raises(InputError, match=r"cannot resume\(\)"):
        model.resume()
