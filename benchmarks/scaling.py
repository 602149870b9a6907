"""Time, memory and accuracy by the size and type of the data, and single-row latency."""

from functools import partial

import numpy as np
from scipy.special import ndtr

from bayestrees import BARTClassifier, BARTRegressor, gated_predict
from benchmarks.datasets import simulate_friedman
from benchmarks.measurement import get_peak_mb, print_header, print_row, run_isolated, time_call
from benchmarks.metrics import compute_rmse

# Rows, columns, variant, and the number of both warm-up sweeps and draws.
CONFIGURATIONS = [
    (1000, 10, "plain", 1000),
    (10_000, 10, "plain", 1000),
    (100_000, 10, "plain", 1000),
    (10_000, 10, "offsets of 1e9", 1000),
    (10_000, 10, "heteroscedastic", 1000),
    (10_000, 10, "two classes", 1000),
    (250, 250, "plain", 1000),
    (128, 396, "two classes", 1000),
    (100_000, 20, "plain", 200),
    (1_000_000, 20, "plain", 200),
]


def measure_fit(n_rows: int, n_columns: int, variant: str, n_draws: int) -> tuple[str, int, str]:
    """Seconds, peak megabytes, and RMSE against the true mean or probability."""
    X, y, mean = simulate_friedman(n_rows, 1, n_columns)
    X_test, _, test_mean = simulate_friedman(1000, 2, n_columns)
    match variant:
        case "heteroscedastic":
            y = mean + (y - mean) * np.exp(2 * X[:, 5] - 1)
        case "two classes":
            y, test_mean = (mean - 14) / 4 + (y - mean) > 0, ndtr((test_mean - 14) / 4)
        case "offsets of 1e9":
            X, y, X_test, test_mean = X + 1e9, y + 1e9, X_test + 1e9, test_mean + 1e9
    estimator = BARTClassifier if variant == "two classes" else BARTRegressor
    estimator(warmup=1, draws=1).fit(X[:50], y[:50])  # loads the compiled code
    model = estimator(warmup=n_draws, draws=n_draws, n_jobs=2, random_state=0)
    seconds, _ = time_call(model.fit, X, y)
    rmse = compute_rmse(model.predict_summary(X_test).mean, test_mean)
    return f"{seconds:.3g}", get_peak_mb(), f"{rmse:.3f}"


def print_row_latency() -> None:
    from sklearn.ensemble import RandomForestRegressor  # local, to keep it out of peak memory

    X, y, _ = simulate_friedman(1000, 1)
    bart = BARTRegressor(random_state=0).fit(X, y)
    forest = RandomForestRegressor(500, max_features=0.5, random_state=0).fit(X, y)
    print_header("one row", "ms")
    predictors = {"gated BART": partial(gated_predict, bart), "forest": forest.predict}
    for label, predict in predictors.items():
        seconds = [time_call(predict, X[[index]])[0] for index in range(50)]
        print_row(label, f"{1000 * np.median(seconds):.3g}")


if __name__ == "__main__":
    print_header("rows", "columns", "variant", "sweeps", "fit, s", "peak MB", "RMSE")
    for *dataset, n_draws in CONFIGURATIONS:
        print_row(*dataset, 2 * n_draws, *run_isolated(measure_fit, *dataset, n_draws))
    print_row_latency()
