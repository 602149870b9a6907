"""The TKI-resistance spectra: test errors against the published ones, and the top triples.

The files come from the course Machine Learning for Data Science at the University of Ljubljana.
"""

import argparse
from math import comb
from pathlib import Path

import pandas as pd

from bayestrees import BARTClassifier
from bayestrees.classic import Forest, Tree, make_model
from bayestrees.classic.base import compute_error
from bayestrees.explain import joint_importance
from benchmarks.measurement import print_header, print_row, time_call

TARGET, TASK = "Cell line", "classification"


def print_errors(train: pd.DataFrame, test: pd.DataFrame) -> None:
    print_header("model", "training error", "errors", "test error ± standard error", "published")
    for label, model, published_error in [
        ("full tree", Tree(TASK, "full", random_state=0), "0.316"),
        ("pruned tree", make_model("tree", TASK, 0), ""),
        ("forest, 100 trees", Forest(TASK, 100, random_state=0), "0.23"),
        ("forest, 500 trees", make_model("forest", TASK, 0), ""),
        ("logistic regression", make_model("linear", TASK, 0), ""),
        ("BART", BARTClassifier(random_state=0), ""),
    ]:
        model.fit(train.drop(columns=TARGET), train[TARGET])
        train_error_rate = (model.predict(train) != train[TARGET]).mean()
        test_errors = model.predict(test) != test[TARGET].to_numpy()
        error_rate, std_error = compute_error(test_errors, TASK)
        cells = f"{test_errors.sum()} of {len(test)}", f"{error_rate:.3f} ± {std_error:.3f}"
        print_row(label, f"{train_error_rate:.3f}", *cells, published_error)


def print_triples(train: pd.DataFrame) -> None:
    X = train.drop(columns=TARGET)
    fit_seconds, forest = time_call(Forest(TASK, 1000, random_state=0).fit, X, train[TARGET])
    joint_importance(forest, size=1)  # compiles the kernel, or loads it from the cache
    seconds, triples = time_call(joint_importance, forest, size=3, top=5)
    print(
        f"\nA forest of 1,000 trees took {fit_seconds:.1f} s to fit. Scoring all "
        f"{comb(X.shape[1], 3):,} triples of its {X.shape[1]} columns took {seconds:.1f} s."
    )
    print_header("wavenumbers", "increase in one tree's error")
    for triple in triples.itertuples():
        print_row(f"{triple.first}, {triple.second}, {triple.third}", f"{triple.importance:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains tki-train.tab and tki-test.tab")
    directory = parser.parse_args().directory
    train, test = (pd.read_csv(directory / f"tki-{p}.tab", sep="\t") for p in ("train", "test"))
    print_errors(train, test)
    print_triples(train)
