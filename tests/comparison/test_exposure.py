import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from bayestrees import BARTRegressor, compare
from bayestrees.classic import Forest

FAST_PARAMS = {"warmup": 60, "draws": 60, "n_trees": 15, "chains": 2}
RNG = np.random.default_rng(0)
X = pd.DataFrame({"age": RNG.random(600), "years": RNG.uniform(0.02, 4, 600)})
MEAN = X["years"] * np.exp(2 * X["age"] - 1)
CLAIMS = pd.Series(RNG.poisson(MEAN), name="claims")


@pytest.mark.slow
def test_every_model_uses_exposure_and_has_intervals():
    models = {"forest": Forest(n_trees=30), "boosting": "boosting", "linear": "linear"}
    result = compare(X, CLAIMS, models | {"tree": "tree"}, exposure="years", holdout=0.3)
    for name, model in result.models.items():
        assert result.value(name, "r2") > 0.3 and result.value(name, "crps") > 0
        assert result.value(name, "coverage") > 0.9 - 3 * np.sqrt(0.09 / 180)
        if name != "tree":  # it accepts no weights, so the exposure is one of its features
            doubled = model.predict(X.assign(years=2 * X["years"]))
            assert doubled == pytest.approx(2 * model.predict(X))
    assert result.value("forest", "oob_rmse") == pytest.approx(
        result.value("forest", "rmse"), rel=0.3
    )
    assert result.analyses.found["importance"].index.tolist() == ["age"]


@pytest.mark.parametrize("exposure", ["years", X["years"].to_numpy()])
def test_rates_are_weighted_by_exposure(exposure):
    table = X if isinstance(exposure, str) else X[["age"]].to_numpy()
    result = compare(table, CLAIMS, [DummyRegressor()], exposure=exposure, holdout=0.3)
    train, test = result.problem.plan.splits[0]
    rate = CLAIMS[train].sum() / X["years"][train].sum()
    assert result.predictions["prediction"].tolist() == pytest.approx(list(rate * X["years"][test]))


def test_failed_inner_fit_drops_only_intervals():
    table = X.assign(category=["rare"] + ["common"] * 599)
    pipeline = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["category"])), LinearRegression()
    )
    with pytest.warns(UserWarning, match="gets no intervals"):
        result = compare(table, CLAIMS, [pipeline], task="regression", test=(table, CLAIMS))
    assert "rmse" in set(result.metrics["metric"]) and result.answers[2].headline == "Not measured"


@pytest.mark.slow
def test_bart_uses_count_family_and_accepts_zero_exposure():
    table = X.assign(years=X["years"].mask((CLAIMS == 0) & (X.index < 60), 0))
    models = {"bart": BARTRegressor(**FAST_PARAMS), "forest": Forest(n_trees=30)}
    result = compare(table[:400], CLAIMS[:400], models, exposure="years", test=(table, CLAIMS))
    assert "family is count" in result.verdict
    assert result.value("bart", "coverage") > 0.9 - 3 * np.sqrt(0.09 / 600)
    for model in result.models.values():
        assert model.predict(table.assign(years=2 * table["years"])) == pytest.approx(
            2 * model.predict(table), rel=1e-5
        )
    check = result.predictive_check("bart")
    assert check.loc[0, ["start", "end", "observed"]].tolist() == [0, 1, (CLAIMS == 0).mean()]
    assert abs(check.loc[0, "simulated"] - check.loc[0, "observed"]) < 4 * np.sqrt(0.25 / 400)
