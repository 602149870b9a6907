"""Means and intervals on skewed and count targets, against LightGBM.

Arguments name the data sets. `--normal` fits the normal family instead of selecting one.
"""

import sys
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.metrics import mean_tweedie_deviance

from bayestrees import BARTRegressor
from benchmarks.datasets import Split, convert_text_to_categories, iter_folds
from benchmarks.measurement import print_header, print_row
from benchmarks.metrics import compute_metrics
from benchmarks.models import MAX_TREES, predict_bart, split_validation
from benchmarks.skewed_datasets import HELD_OUT, SIMULATED, TUNING, load_dataset, simulate_dataset


def iter_splits(name: str) -> Iterator[tuple[Split, np.ndarray | None]]:
    """Three folds, or three simulations with the true mean of their 3,000 test rows."""
    if name not in SIMULATED:
        yield from ((fold, None) for fold in iter_folds(*load_dataset(name)))
        return
    for seed in range(3):
        train = simulate_dataset(name, 300 if name == "zeros" else 1500, seed)
        test = simulate_dataset(name, 3000, 100 + seed)
        yield Split(train.X, test.X, train.y, test.y), test.mean


def select_tweedie_power(y: np.ndarray) -> float | None:
    """1 (Poisson) for counts, 2 (gamma) for positive `y`, 1.5 with zeros, None with negatives."""
    if y.min() < 0:
        return None
    return 1.0 if (y == np.rint(y)).all() else 2.0 if y.min() > 0 else 1.5


def predict_lightgbm(split: Split, power: float) -> np.ndarray:
    """Select `num_leaves` and the number of rounds on a validation set, then refit."""
    import lightgbm as lgb

    X_all = convert_text_to_categories(pd.concat([split.X_train, split.X_test]))
    X, X_test = X_all[: len(split.y_train)], X_all[len(split.y_train) :]
    X_fit, X_valid, y_fit, y_valid, _ = split_validation(X, split)
    objective = {1.0: "poisson", 1.5: "tweedie", 2.0: "gamma"}[power]
    options = {"objective": objective, "learning_rate": 0.05, "verbose": -1, "num_threads": 1}
    candidates = []
    for n_leaves in (4, 8, 31):
        pilot = lgb.train(
            options | {"num_leaves": n_leaves},
            lgb.Dataset(X_fit, y_fit),
            MAX_TREES,
            [lgb.Dataset(X_valid, y_valid)],
            callbacks=[lgb.early_stopping(50, verbose=False)],
        )
        candidates.append((pilot.best_score["valid_0"][objective], n_leaves, pilot.best_iteration))
    _, n_leaves, n_rounds = min(candidates)
    booster = lgb.train(options | {"num_leaves": n_leaves}, lgb.Dataset(X, split.y_train), n_rounds)
    return booster.predict(X_test)


def score_split(split: Split, true_mean: np.ndarray | None, family: str) -> dict[str, float]:
    model = BARTRegressor(random_state=0, family=family).fit(split.X_train, split.y_train)
    predicted = predict_bart(model, split)
    mean, lower, upper = predicted.T
    metrics = compute_metrics(predicted, split.y_test) | {
        "mean ratio": model.predict(split.X_train).mean() / split.y_train.mean(),
        "below": np.mean(split.y_test < lower),
        "above": np.mean(split.y_test > upper),
        "lowest bound": lower.min(),
    }
    if true_mean is not None:
        lower, upper = model.predict_interval(split.X_test).T
        metrics["credible coverage"] = np.mean((lower <= true_mean) & (true_mean <= upper))
    if power := select_tweedie_power(split.y_train):
        bart_deviance, lightgbm_deviance = (
            mean_tweedie_deviance(split.y_test, prediction.clip(1e-9), power=power)
            for prediction in (mean, predict_lightgbm(split, power))
        )
        metrics["deviance over LightGBM's"] = bart_deviance / lightgbm_deviance
    return metrics


def main(names: list[str], family: str) -> None:
    warnings.simplefilter("ignore")
    columns = ["mean ratio", "credible coverage", "below", "above", "lowest bound"]
    columns += ["deviance over LightGBM's", "RMSE", "interval score"]
    print_header("set", *columns)
    for name in names or (*HELD_OUT, *TUNING, *SIMULATED):
        scores = pd.DataFrame([score_split(*pair, family) for pair in iter_splits(name)])
        print_row(name, *scores.mean().reindex(columns))


if __name__ == "__main__":
    names = [argument for argument in sys.argv[1:] if argument != "--normal"]
    main(names, "normal" if "--normal" in sys.argv else "auto")
