import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from bayestrees.classic import Boosting, Forest, Tree, make_model, wrap_estimator
from bayestrees.classic.models import MODEL_NAMES
from bayestrees.errors import InputError


@pytest.mark.parametrize("target", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "boosting")) for name in MODEL_NAMES],
)
def test_named_models_fit_raw_tables(mixed_data, name, target):
    X, y = mixed_data[0], mixed_data[1][target]
    model = make_model(name, "regression" if target == "regression" else "classification", 0)
    if isinstance(model, Forest):
        model.set_params(n_trees=30)
    model.fit(X[:160], y[:160])
    assert model.score(X[160:], y[160:]) > 0.6
    X_new = X[160:].assign(colour="never seen")
    np.testing.assert_array_equal(model.predict(X_new), model.predict(X_new.iloc[:, ::-1]))
    if target != "regression":
        probabilities = model.predict_proba(X_new)
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
        np.testing.assert_array_equal(model.classes_[probabilities.argmax(1)], model.predict(X_new))


@pytest.mark.slow
def test_forest_default_hyperparameters():
    X = np.random.default_rng(0).normal(size=(30, 16))
    regression = make_model("forest", "regression", 0).fit(X, X[:, 0]).estimator_
    assert len(regression.estimators_) == 500
    assert regression.estimators_[0].max_features_ == 8
    classification = Forest(n_trees=5).fit(X, X[:, 0] > 0).estimator_
    assert classification.estimators_[0].max_features_ == 4


@pytest.mark.slow
@pytest.mark.parametrize("model", [Forest(n_trees=60, random_state=0), Boosting(random_state=0)])
def test_intervals_have_nominal_coverage_and_adapt_to_noise(model):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(4000, 3))
    is_noisy = X[:, 1] > 0.5
    y = 3 * X[:, 0] + rng.normal(size=4000) * np.where(is_noisy, 1.0, 0.2)
    lower, upper = model.fit(X[:1000], y[:1000]).predict_interval(X).T
    covered = ((lower <= y) & (y <= upper))[1000:]
    assert covered.mean() == pytest.approx(0.9, abs=3 * np.sqrt(0.09 / 1000 + 0.09 / 3000))
    assert (upper - lower)[is_noisy].mean() > 1.5 * (upper - lower)[~is_noisy].mean()


@pytest.mark.slow
@pytest.mark.parametrize("model", [Forest(n_trees=60, random_state=0), Boosting(random_state=0)])
def test_skewed_target_intervals_are_equal_tailed_and_non_negative(model):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(4000, 2))
    y = rng.exponential(np.exp(2 * X[:, 0]))
    lower, upper = model.fit(X[:1000], y[:1000]).predict_interval(X[1000:]).T
    tolerance = 3 * np.sqrt(0.05 * 0.95 * (1 / 1000 + 1 / 3000))
    assert [(y[1000:] < lower).mean(), (y[1000:] > upper).mean()] == pytest.approx(
        [0.05] * 2, abs=tolerance
    )
    assert lower.min() >= 0


def test_grouped_early_stopping_prevents_overfitting_duplicates():
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=(60, 3)), rng.normal(size=60)
    group = np.arange(60).repeat(5)
    model = Boosting(random_state=0).fit(X[group], y[group], groups=group)
    assert model.predict(X).std() < 0.5 * y.std()
    assert np.mean((model.unseen_ - y[group]) ** 2) > 0.7 * y.var()


@pytest.mark.slow
def test_boosting_accepts_singleton_class():
    X, y = np.arange(40.0)[:, None], ["rare"] + ["a"] * 20 + ["b"] * 19
    assert Boosting(random_state=0).fit(X, y).predict(X[[10, 30]]).tolist() == ["a", "b"]


@pytest.mark.parametrize(("offset", "scale"), [(1.7e12, 1.0), (0.0, 1e-12), (0.0, 1e60)])
def test_trees_are_invariant_to_offset_and_scale(offset, scale):
    steps = np.arange(100.0)
    X, y = (offset + scale * steps)[:, None], offset + scale * (steps >= 40)
    for model in (Tree("regression"), Forest("regression", n_trees=20, random_state=0)):
        predicted = model.fit(X, y).predict(X[[10, 90]])
        np.testing.assert_allclose((predicted - offset) / scale, [0, 1], atol=0.01)


def test_forest_is_independent_of_n_jobs(mixed_data):
    X, y = mixed_data[0], mixed_data[1]["regression"]
    serial, parallel = (Forest(n_trees=20, n_jobs=n, random_state=3).fit(X, y) for n in (1, 2))
    np.testing.assert_array_equal(serial.predict_interval(X), parallel.predict_interval(X))


def test_tree_fits_step_function_and_linear_model_fits_line():
    x = np.linspace(0, 3, 90)[:, None]
    step, line = ((x > 1) & (x < 2))[:, 0] * 1.0, 2 * x[:, 0]
    tree, linear = Tree("regression", "full", max_depth=2), make_model("linear", "regression")
    assert tree.fit(x, step).score(x, step) == 1
    assert linear.fit(x, step).score(x, step) < 0.01
    assert linear.fit(x, line).score(x, line) > 0.9999 > tree.fit(x, line).score(x, line)


def test_wrapped_estimator_accepts_raw_table(mixed_data):
    X, y = mixed_data[0].drop(columns="day"), mixed_data[1]["binary"]
    classifier = wrap_estimator(SVC())
    assert not hasattr(classifier, "predict_proba")
    assert cross_val_score(classifier, X, y, cv=3).mean() > 0.8
    weighted = wrap_estimator(LogisticRegression(class_weight={"yes": 1e4, "no": 1})).fit(X, y)
    assert (weighted.predict(X) == "yes").mean() > (y == "yes").mean()


def test_wrapped_pipeline_keeps_its_column_transformer_and_imputer():
    X, y = pd.DataFrame({"a": [1, 2, 3, np.nan], "b": list("wxyz")}), [1.0, 2.0, 3.0, 10.0]
    imputer = SimpleImputer(strategy="constant", fill_value=10)
    by_column_name = make_pipeline(make_column_transformer((imputer, ["a"])), LinearRegression())
    np.testing.assert_allclose(wrap_estimator(by_column_name).fit(X, y).predict(X), y)
    wrapped = wrap_estimator(make_pipeline(imputer, LinearRegression())).fit(X[["a"]], y)
    np.testing.assert_allclose(wrapped.estimator_[-1].coef_, [1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: make_model("ferns", "regression"), "ferns"),
        (lambda X, y: make_model("tree", "ranking"), "ranking"),
        (lambda X, y: Tree(size="huge").fit(X, y), "huge"),
        (lambda X, y: Tree().fit(X, y[:5]), "5 values"),
        (lambda X, y: Tree("classification").fit(X, ["a"] * len(X)), "one class"),
        (lambda X, y: Tree().fit(X, y).predict(X.drop(columns="size")), "size"),
        (lambda X, y: Forest(n_trees=5).fit(X, y).predict_interval(X, 90), "level"),
        (lambda X, y: Forest(n_trees=5).fit(X, y > 0).predict_interval(X), "regression"),
    ],
)
def test_invalid_input_raises_descriptive_error(mixed_data, call, message):
    with pytest.raises(InputError, match=message):
        call(mixed_data[0], mixed_data[1]["regression"])
