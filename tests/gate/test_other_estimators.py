import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.stats import binom
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from bayestrees import BARTClassifier, InputError, ReviewGate, fit_gate
from bayestrees.classic.ensembles import Forest


def wrap_with_encoder(model):
    columns = make_column_transformer(
        (OneHotEncoder(), ["depot"]), ("passthrough", ["size", "age"])
    )
    return make_pipeline(columns, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (wrap_with_encoder(RandomForestClassifier(30, min_samples_leaf=5, random_state=0)), "late"),
        (wrap_with_encoder(RidgeClassifier()), "late"),
        (Forest(n_trees=30, random_state=0), "grade"),
        (Forest(n_trees=30, random_state=0), "amount"),
        (wrap_with_encoder(LinearRegression()), "amount"),
    ],
    ids=["forest", "margins", "three classes", "own intervals", "no intervals"],
)
def test_any_estimator_satisfies_risk_constraint(make_orders, model, name):
    X, y = make_orders(3000, 1)
    X = X.drop(columns="batch")
    tolerance = 1.7 if name == "amount" else None
    gate = fit_gate(model, X, y[name], max_error=0.1, tolerance=tolerance, calibration_share=0.6)
    X, y = make_orders(3000, 2)
    result = gate.predict(X)
    counted, losses = gate.promises[0].compute_losses(
        result["prediction"], y[name], ~result["review"]
    )
    assert counted.sum() > 300 and losses.sum() <= binom.ppf(0.999, counted.sum(), 0.1)
    if name == "amount":
        assert abs(y[name].between(result["lower"], result["upper"]).mean() - 0.9) < 0.04
    else:
        assert result[["lower", "upper", "width"]].isna().all(axis=None)


@pytest.mark.slow
def test_predict_accepts_dicts_and_series(models, make_orders):
    X, y = make_orders(600, 1)
    X = X.astype({"depot": "category"})
    boosting = HistGradientBoostingClassifier(max_iter=20).fit(X[:300], y["late"][:300])
    for model in (models["late"], boosting):
        gate = ReviewGate(model, review_rate=0.2, audit_rate=0.5).calibrate(X[300:])
        expected, rows = gate.predict(X[:5]), X[:5].to_dict("records")
        assert_frame_equal(gate.predict(rows), expected)
        assert_frame_equal(
            gate.predict(dict(reversed(rows[0].items())) | {"note": "x"}), expected[:1]
        )
        assert_frame_equal(gate.predict(X.loc[3]), expected.loc[[3]])
        with pytest.raises(InputError, match="no column 'size'"):
            gate.predict({"age": 0.5, "depot": "north", "batch": 1})


def test_pipeline_ending_in_bart_behaves_like_bart(make_orders, tmp_path):
    X, y = make_orders(300, 0)
    bart = BARTClassifier(n_trees=10, warmup=50, draws=50, random_state=0)
    doubler = FunctionTransformer(lambda rows: 2 * rows[["size", "age"]])
    pipeline = make_pipeline(doubler, bart).fit(X, y["late"])
    X_new = make_orders(50, 1)[0]
    X_new.loc[0, "size"] = 9
    result = ReviewGate(pipeline).predict(X_new)
    assert_frame_equal(result, ReviewGate(bart).predict(2 * X_new[["size", "age"]]))
    assert "out_of_range" in result["reason"][0]
    with pytest.raises(InputError, match="are training rows"):
        ReviewGate(pipeline, max_error=0.1).calibrate(X, y["late"])
    with pytest.raises(InputError, match="Only a gate around a BART"):
        ReviewGate(pipeline).save(tmp_path / "gate.bart")


def test_refitting_estimator_does_not_change_decisions():
    X = np.random.default_rng(0).random((200, 2))
    model = RidgeClassifier().fit(X[:100], X[:100, 0] > 0.5)
    gate = ReviewGate(model, review_rate=0.2).calibrate(X[100:])
    before = gate.predict(X)
    model.fit(X, X[:, 1] > 0.5)
    assert_frame_equal(gate.predict(X), before)


def test_unsupported_estimator_use_is_rejected():
    X = pd.DataFrame({"x": np.arange(20.0)})
    classifier, regressor = RidgeClassifier().fit(X, X["x"] > 9), LinearRegression().fit(X, X["x"])
    for action, message in [
        (lambda: ReviewGate(RidgeClassifier(), max_error=0.1), "not fitted yet"),
        (lambda: ReviewGate(RidgeClassifier, max_error=0.1), "instance.*got RidgeClassifier"),
        (lambda: ReviewGate(classifier), "Only BART has a default"),
        (lambda: ReviewGate(classifier, max_width=0.1), "intervals for a probability"),
        (lambda: ReviewGate(regressor, max_width=1).predict(X), "Call calibrate"),
        (lambda: ReviewGate(regressor, max_width=1).calibrate(X, X["x"]), "at least 30"),
    ]:
        with pytest.raises(InputError, match=message):
            action()
