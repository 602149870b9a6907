import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def mixed_data():
    """A table of every column kind, with missing values, and a target for each task."""
    rng = np.random.default_rng(0)
    n_rows = 240
    X = pd.DataFrame(
        {
            "size": rng.normal(size=n_rows).round(3),
            "colour": rng.choice(["red", "green", "blue", "grey"], n_rows),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 400, n_rows), "D"),
            "constant": 1.0,
            "empty": np.nan,
        }
    )
    signal = 2 * X["size"] + 2 * (X["colour"] == "red") + rng.normal(0, 0.3, n_rows)
    X.loc[::11, "size"] = np.nan
    X.loc[::13, "colour"] = None
    targets = {
        "regression": signal,
        "binary": np.where(signal > 0.5, "yes", "no"),
        "multiclass": pd.qcut(signal, 3, labels=["low", "mid", "high"]).astype(str),
    }
    return X, targets
