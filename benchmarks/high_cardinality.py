"""Categorical columns with thousands of levels: lme4's InstEval ratings, against CatBoost."""

import time
import warnings

from catboost import CatBoostRegressor

from bayestrees import BARTRegressor
from benchmarks.datasets import Source, Split, read_source, split_rows
from benchmarks.measurement import print_header, print_row, time_call
from benchmarks.metrics import compute_rmse
from benchmarks.models import CATBOOST_OPTIONS, MAX_TREES, split_validation

CATEGORICAL = ["s", "d", "dept"]


def fit_bart(split: Split) -> BARTRegressor:
    return BARTRegressor(random_state=0).fit(split.X_train, split.y_train)


def fit_catboost(split: Split) -> CatBoostRegressor:
    """Stop early on a validation set, then refit on all training rows."""
    options = CATBOOST_OPTIONS | {"cat_features": CATEGORICAL}
    X_fit, X_valid, y_fit, y_valid, _ = split_validation(split.X_train, split)
    pilot = CatBoostRegressor(MAX_TREES, **options)
    pilot.fit(X_fit, y_fit, eval_set=(X_valid, y_valid), early_stopping_rounds=50)
    return CatBoostRegressor(pilot.best_iteration_ + 1, **options).fit(split.X_train, split.y_train)


def main() -> None:
    warnings.simplefilter("ignore")
    table = read_source(Source("lme4", "InstEval", "y"))
    y = table.pop("y").to_numpy(float)
    split = split_rows(table.astype(dict.fromkeys(CATEGORICAL, "category")), y)
    print_header("model", "RMSE", "CPU seconds")
    for label, fit in {"bayestrees": fit_bart, "CatBoost": fit_catboost}.items():
        seconds, model = time_call(fit, split, clock=time.process_time)
        print_row(label, compute_rmse(model.predict(split.X_test), split.y_test), seconds)


if __name__ == "__main__":
    main()
