"""Write the fixtures of the current format: `python tests/storage/formats/write_fixtures.py`.

The fixtures of a released format are never rewritten: they test backward compatibility.
"""

from pathlib import Path

import numpy as np

from bayestrees import BARTClassifier, BARTRegressor, ReviewGate
from bayestrees.data.examples import simulate_survey
from bayestrees.storage.archive import FORMAT

TINY_FIT = {"n_trees": 5, "chains": 2, "warmup": 200, "draws": 8, "deep": False, "random_state": 0}


def write_fixture(name, model, X, y, n_train, **gate_options) -> None:
    """Fit on the first `n_train` rows, calibrate on the others, and record the last 12."""
    gate = ReviewGate(model.fit(X[:n_train], y[:n_train]), **gate_options)
    path = Path(__file__).with_name(f"{FORMAT}-{name}.bart")
    gate.calibrate(X[n_train:], y[n_train:]).save(path)
    X[-12:].join(gate.predict(X[-12:])).to_csv(path.with_suffix(".csv"), index=False)


def main() -> None:
    """Together, the fixtures hold every type of term and every correction."""
    table = simulate_survey(400, seed=0)
    table["soil"] = np.where(table["rainfall"] > table["rainfall"].median(), "clay", "sand")
    table.loc[::7, "temperature"] = np.nan
    X, biomass = table[["rainfall", "temperature", "soil"]], table["biomass"]

    # Each draw of the oblivious trees takes 25 kB.
    regressor = BARTRegressor(**TINY_FIT | {"deep": True, "draws": 1})
    options = {"review_rate": 0.3, "conformal": True, "audit_rate": 0.3}
    write_fixture("regression", regressor, X, biomass, 30, **options)
    write_fixture("classes", BARTClassifier(**TINY_FIT), X, table["biome"], 60, max_error=0.4)

    # A column of many levels adds random effects.
    X = X.drop(columns="soil").assign(site=[f"s{index % 40}" for index in X.index])
    counts = np.random.default_rng(0).poisson(biomass.clip(0) / 10)
    regressor = BARTRegressor(**TINY_FIT, family="count")
    write_fixture("count", regressor, X, counts, 100, review_rate=0.3)


if __name__ == "__main__":
    main()
