import numpy as np
import pandas as pd
import pytest

import bayestrees


@pytest.fixture(scope="session")
def short_run_settings():
    return {"n_trees": 20, "chains": 2, "warmup": 100, "draws": 100}


@pytest.fixture(scope="session")
def interaction_data():
    """Nine columns. Only `a` times `b`, `slope` and the level "red" affect the target."""
    rng = np.random.default_rng(0)
    names = ["n0", "n1", "n2", "n3", "a", "b", "slope"]
    X = pd.DataFrame(rng.uniform(-1, 1, (400, 7)), columns=names, index=np.arange(400) * 2 + 5)
    X.insert(7, "colour", rng.choice(["blue", "green", "red"], 400))
    X.insert(4, "day", pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, 400), "D"))
    y = 3 * X["a"] * X["b"] + 2 * X["slope"] + 1.5 * (X["colour"] == "red")
    return X.assign(n0=X["n0"].where(X["n0"] < 0.7)), y + rng.normal(0, 0.2, 400)


@pytest.fixture(scope="session")
def targets(interaction_data):
    y = interaction_data[1]
    terciles = pd.qcut(y, 3, labels=["low", "mid", "high"]).astype(str)
    return {
        "regression": y,
        "binary": y.gt(0.5).map({True: "yes", False: "no"}),
        "multiclass": terciles,
    }


@pytest.fixture(scope="session")
def bart_models(interaction_data, targets, short_run_settings):
    estimator_classes = dict.fromkeys(targets, bayestrees.BARTClassifier)
    estimator_classes["regression"] = bayestrees.BARTRegressor
    return {
        name: estimator_class(random_state=0, **short_run_settings).fit(
            interaction_data[0], targets[name]
        )
        for name, estimator_class in estimator_classes.items()
    }
