"""pymc-bart's tree count, fraction of trees updated per step, and particle count, at equal work.

Every chain grows as many particles as with pymc-bart's defaults. Fits are scored on one test fold.
"""

import time
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from bayestrees.pgbart import engine
from benchmarks.datasets import iter_small_folds
from benchmarks.measurement import print_header, print_row, time_call
from benchmarks.metrics import compute_rmse
from benchmarks.models import build_bart

DATASETS = ("concrete", "diamonds", "churn", "credit")
TOTAL_PARTICLES = 2000 * 5 * 10  # steps, trees per step, particles per tree


class Candidate(NamedTuple):
    n_trees: int
    batch_fraction: float
    n_particles: int

    @property
    def n_steps(self) -> int:
        return round(TOTAL_PARTICLES / (self.n_trees * self.batch_fraction * self.n_particles))


CANDIDATES = (
    Candidate(50, 0.1, 10),  # pymc-bart's defaults
    Candidate(50, 0.4, 10),
    Candidate(50, 1.0, 10),
    Candidate(20, 1.0, 10),
    Candidate(100, 0.2, 10),
    Candidate(200, 0.1, 10),
    Candidate(400, 0.05, 10),
    Candidate(100, 0.2, 5),
    Candidate(100, 0.2, 20),
    Candidate(200, 0.1, 20),
)


def score_candidate(name: str, candidate: Candidate) -> tuple[float, float, float]:
    """RMSE or log loss, median R-hat, and CPU seconds."""
    X, X_test, y, y_test, n_classes = next(iter_small_folds(name))
    model = build_bart(n_classes, engine="pymc", n_trees=candidate.n_trees, chains=2, n_jobs=1)
    settings = {"BATCH_FRACTION": candidate.batch_fraction, "N_PARTICLES": candidate.n_particles}
    with mock.patch.multiple(engine, **settings):
        model.set_params(warmup=4, draws=4).fit(X[:100], y[:100])  # compiles
        model.set_params(warmup=candidate.n_steps // 2, draws=candidate.n_steps // 2)
        seconds, _ = time_call(model.fit, X, y, clock=time.process_time)
    if n_classes:
        loss = log_loss(y_test, model.predict_proba(X_test))
    else:
        loss = compute_rmse(model.predict(X_test), y_test)
    return loss, model.diagnostics_.summary()["r_hat_median"], seconds


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_header("trees", "batch", "particles", "steps", *DATASETS, "loss ratio", "R-hat", "CPU s")
    default_loss = None
    for candidate in CANDIDATES:
        loss, r_hat, seconds = np.transpose([score_candidate(name, candidate) for name in DATASETS])
        default_loss = loss if default_loss is None else default_loss
        ratio = np.exp(np.log(loss / default_loss).mean())
        summary = f"{ratio:.3f}", f"{np.median(r_hat):.2f}", f"{seconds.mean():.1f}"
        print_row(*candidate, candidate.n_steps, *loss, *summary)


if __name__ == "__main__":
    main()
