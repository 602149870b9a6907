"""`compare`, and the resolution of its `models` to unfitted estimators."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import clone, is_classifier, is_regressor

from bayestrees.bart.estimators import BART, create_bart
from bayestrees.classic.ensembles import Forest
from bayestrees.classic.models import MODEL_NAMES, ExposureRegressor, make_model, wrap_estimator
from bayestrees.comparison.analyses import run_analyses
from bayestrees.comparison.fitting import fit_models
from bayestrees.comparison.problem import Problem, build_problem
from bayestrees.comparison.result import Comparison
from bayestrees.comparison.run_record import read_baseline
from bayestrees.errors import InputError
from bayestrees.families.registry import get_family_type
from bayestrees.gate.settings import GateSettings
from bayestrees.kernels.threads import get_thread_count
from bayestrees.mcmc.settings import BartSettings


def compare(
    X: Any,
    y: Any,
    models: Iterable[Any] | Mapping[str, Any] = ("forest", "bart"),
    *,
    task: str | None = None,
    family: str = "auto",
    exposure: Any = None,
    folds: int = 5,
    holdout: float | None = None,
    test: tuple[Any, Any] | None = None,
    groups: Any = None,
    time: Any = None,
    level: float = 0.9,
    max_error: float | None = None,
    tolerance: float | None = None,
    budget: float = 1.0,
    explain: bool = False,
    baseline: str | Path | None = None,
    true_probability: Any = None,
    random_state: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Cross-validate models on identical splits, and score their held-out predictions.

    Parameters
    ----------
    X, y : the feature table and the target.
    models : names ("forest", "bart", "pymc-bart", "tree", "bagging", "boosting", "linear") and
        scikit-learn estimators, or a mapping from your own names to either.
    task : "regression" or "classification"; by default inferred from `y`.
    family : BART's likelihood in regression.
    exposure : each row's duration or size, as values or a column name. Every model then predicts
        a rate times the exposure.
    folds : the number of cross-validation folds, stratified by class.
    holdout : the fraction of rows to hold out in a single split, instead of `folds`.
    test : a separate `(X_test, y_test)` to score on, instead of `folds`.
    groups, time : values, or the name of a column of `X`, which is then not a feature. `groups`
        keeps each group on one side of a split; `time` trains on earlier rows only.
    level : the nominal coverage of the intervals.
    max_error : the certified error rate at which `automation` compares models; by default several.
    tolerance : in regression, the absolute residual above which a prediction counts as an error.
    budget : a multiplier of the sampling work that "bart" may do to converge.
    explain : whether to add the slow analyses to the report.
    baseline : the directory of an earlier run, to test the forest's out-of-bag error against.
    true_probability : for simulated data with two classes, probabilities to score against as well.
    random_state : the seed of the splits, and of every model that has none.
    n_jobs : the number of threads per fit; by default one per core.
    progress : whether to show a progress bar; by default only on a terminal.
    """
    gate = GateSettings(level=level, max_error=max_error, tolerance=tolerance)
    level, max_error, tolerance = gate.level, gate.max_error, gate.tolerance
    if not (isinstance(random_state, Integral) and 0 <= random_state < 2**32):
        raise InputError(f"Expected an integer `random_state` in [0, 2**32); got {random_state!r}.")
    seed, n_jobs = int(random_state), BartSettings(n_jobs=n_jobs).n_jobs
    # Use one thread per fit if a joblib backend already runs the fits in parallel.
    n_threads = 1 if effective_n_jobs(None) > 1 else int(get_thread_count(n_jobs))
    if task is None and (family != "auto" or exposure is not None):
        task = "regression"  # small counts would be inferred to be class codes
    split_options = {"folds": folds, "holdout": holdout, "groups": groups, "time": time}
    problem = build_problem(X, y, task, test, exposure, random_state=seed, **split_options)
    estimators = _resolve_models(models, problem, family, budget, seed, n_threads)
    if tolerance is not None and problem.n_classes:
        raise InputError("`tolerance` applies only to regression; got a classification target.")
    truth = None if true_probability is None else _validate_truth(true_probability, problem)
    earlier = None
    if baseline is not None:
        forest = estimators.get("forest")
        forest = forest.estimator if isinstance(forest, ExposureRegressor) else forest
        if not isinstance(forest, Forest):
            raise InputError("`baseline` tests a forest's error. Add 'forest' to `models`.")
        earlier = read_baseline(baseline, problem)

    outcomes = fit_models(problem, estimators, level, seed, n_threads, progress)
    analyses = run_analyses(problem, outcomes, seed, explain, n_threads) if explain else None
    return Comparison(
        problem, outcomes, level, seed, n_threads, analyses, truth, earlier, max_error, tolerance
    )


def _validate_truth(true_probability: Any, problem: Problem) -> np.ndarray:
    """Return the true probabilities of the scored rows."""
    values = np.asarray(true_probability, dtype=float)
    n_valid = np.count_nonzero((values >= 0) & (values <= 1))
    if problem.n_classes != 2 or values.shape != problem.y_test.shape or n_valid < values.size:
        raise InputError(
            f"Expected two classes and {len(problem.y_test):,} values of `true_probability` in "
            f"[0, 1], one per row (of `test`, if given); got {problem.n_classes} classes, shape "
            f"{values.shape} and {n_valid:,} values in range."
        )
    return values[problem.scored_indices]


def _resolve_models(
    models: Any, problem: Problem, family: str, budget: float, seed: int, n_threads: int
) -> dict[str, Any]:
    """Build unfitted estimators by name, filling in any unset seed, thread count and family."""
    get_family_type(family, has_exposure=False)  # validates `family`
    has_exposure = bool(problem.exposure)
    if problem.n_classes and (family != "auto" or has_exposure):
        raise InputError("`family` and `exposure` are for regression; got a classification target.")
    if isinstance(models, str) or hasattr(models, "fit"):
        models = [models]
    items = models.items() if isinstance(models, Mapping) else [(_get_name(m), m) for m in models]
    estimators: dict[str, Any] = {}
    for name, model in items:
        if str(name) in estimators:
            raise InputError(f"Expected unique `models`; got {name!r} twice. Use a dict of names.")
        estimator = _build_estimator(model, problem.task, budget)
        _fill_default_params(estimator, seed, n_threads)
        if isinstance(estimator, BART):
            if family != "auto" and estimator.family == "auto":
                estimator.set_params(family=family)
            family_type = not problem.n_classes and get_family_type(estimator.family, has_exposure)
            if family_type:  # validate now, so that an error gives a position in the whole table
                family_type.validate_target(problem.y)
        elif problem.exposure is not None:
            estimator = ExposureRegressor(estimator, problem.exposure)
        estimators[str(name)] = estimator
    if not estimators:
        raise InputError("Expected at least one model in `models`; got none.")
    return estimators


def _get_name(model: Any) -> str:
    if isinstance(model, BART):
        return "pymc-bart" if model.engine == "pymc" else "bart"
    return model if isinstance(model, str) else type(model).__name__


def _build_estimator(model: Any, task: str, budget: float) -> Any:
    if isinstance(model, str):
        bart_params: dict[str, dict] = {"bart": {"budget": budget}, "pymc-bart": {"engine": "pymc"}}
        if model in bart_params:
            return create_bart(task, **bart_params[model])
        if model not in MODEL_NAMES:
            names = ", ".join([*bart_params, *MODEL_NAMES])
            raise InputError(f"There is no model called {model!r}. Expected `models` from {names}.")
        return make_model(model, task)
    if isinstance(model, type) or not hasattr(model, "__sklearn_tags__"):
        raise InputError(f"Expected a name or scikit-learn estimator in `models`; got {model!r}.")
    if getattr(model, "task", task) is None:
        model = clone(model).set_params(task=task)
    if not (is_regressor if task == "regression" else is_classifier)(model):
        raise InputError(
            f"Expected `models` that support {task}; got {type(model).__name__}. "
            "Choose another model, or set `task`."
        )
    return clone(model) if isinstance(model, BART) else wrap_estimator(model)


def _fill_default_params(estimator: Any, seed: int, n_threads: int) -> None:
    # A nested `n_jobs` is left unset: some scikit-learn estimators have deprecated it.
    defaults = {"n_jobs": n_threads, "progress": False}
    for name, value in estimator.get_params().items():
        if value is None and (name in defaults or name.rpartition("__")[2] == "random_state"):
            estimator.set_params(**{name: defaults.get(name, seed)})
