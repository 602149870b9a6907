"""Fit every model on every split through joblib, and pool the held-out predictions."""

import math
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import Parallel, delayed, parallel_config
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from bayestrees.bart.estimators import BART, BARTRegressor, create_bart
from bayestrees.classic.base import compute_error
from bayestrees.classic.diagnostics import OutOfBagError, out_of_bag_error
from bayestrees.classic.ensembles import Boosting, Forest
from bayestrees.classic.models import ExposureRegressor, build_fit_params
from bayestrees.classic.residuals import compute_interval_quantiles
from bayestrees.comparison.predictive import (
    CRPS_LEVELS,
    Simulation,
    compute_crps,
    fit_residual_quantiles,
    simulate_targets,
)
from bayestrees.comparison.problem import LabeledData, Problem
from bayestrees.errors import InputError, OutlierWarning
from bayestrees.explain.drivers import main_drivers
from bayestrees.gate.assessment import Assessment
from bayestrees.gate.gate import ReviewGate
from bayestrees.gate.policies import has_any_reason
from bayestrees.mcmc.progress import show_progress
from bayestrees.review.cases import routed_cases
from bayestrees.validation.splits import select_evenly_spaced

_MAX_SIMULATED_ROWS = 2000  # over all splits
_MAX_TRACED_PREDICTIONS = 200
_PRECOMPILE_PARAMS: dict[str, Any] = {"n_trees": 2, "warmup": 8, "draws": 8, "random_state": 0}
_PRECOMPILE_ROWS = 100


@dataclass(frozen=True)
class FoldJob:
    """All that a worker needs to fit one model on one split."""

    name: str
    fold: int
    estimator: Any
    training_data: LabeledData
    X_test: pd.DataFrame
    y_test: np.ndarray
    groups: np.ndarray | None  # of the training rows
    exposure: str | None
    classes: np.ndarray
    level: float
    seed: int
    n_threads: int
    max_simulated_rows: int
    returns_model: bool
    returns_cases: bool


@dataclass
class FoldFit:
    """The held-out predictions and the diagnostics of one fit.

    Classes are indices into `Problem.classes`, some of which the training rows may lack.
    """

    name: str
    fold: int
    fit_seconds: float
    rows: pd.DataFrame
    probabilities: np.ndarray | None  # (row, class)
    model: Any = None
    out_of_bag: OutOfBagError | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    has_outliers: bool = False
    inclusion: pd.DataFrame | None = None
    trace: dict[str, np.ndarray] = field(default_factory=dict)
    simulation: Simulation | None = None
    cases: pd.DataFrame | None = None


@dataclass(frozen=True)
class PooledFits:
    """One model's fit on each split. `rows` and `probabilities` follow `Problem.scored_indices`."""

    rows: pd.DataFrame
    probabilities: np.ndarray | None
    fits: list[FoldFit]

    @classmethod
    def from_fits(cls, problem: Problem, fits: list[FoldFit]) -> Self:
        order = np.argsort(np.concatenate([split.test for split in problem.plan.splits]))
        # The inner join retains intervals only if every split has them.
        rows = pd.concat([fit.rows.assign(fold=fit.fold) for fit in fits], join="inner").iloc[order]
        blocks = [fit.probabilities for fit in fits if fit.probabilities is not None]
        probabilities = np.concatenate(blocks)[order] if blocks else None
        return cls(rows.reset_index(drop=True), probabilities, fits)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.rows[column].to_numpy()

    def __contains__(self, column: str) -> bool:
        return column in self.rows

    @property
    def is_bart(self) -> bool:
        return "review" in self

    @property
    def inclusion(self) -> pd.DataFrame:
        """The mean of BART's `inclusion_` over the splits, by descending `share`."""
        means = pd.concat([fit.inclusion for fit in self.fits]).groupby(level=0).mean()
        return means.sort_values("share", ascending=False)

    @property
    def out_of_bag(self) -> OutOfBagError | None:
        """A forest's mean over the splits. They share rows, so `std_error` is that of one split."""
        errors = [fit.out_of_bag for fit in self.fits if fit.out_of_bag]
        if not errors:
            return None
        value, std_error, n_rows = np.mean([(e.value, e.std_error, e.n_rows) for e in errors], 0)
        return OutOfBagError(errors[0].metric, float(value), float(std_error), round(n_rows))

    def compute_losses(self, problem: Problem) -> np.ndarray:
        """Compute each row's 0-1 loss in classification, or squared error in regression."""
        if problem.n_classes:
            return (self["prediction"] != problem.observed).astype(float)
        return np.square(self["prediction"] - problem.observed)


def fit_models(
    problem: Problem, models: dict, level: float, seed: int, n_threads: int, progress: bool | None
) -> dict[str, PooledFits]:
    """Fit each model on each split. Local fits run sequentially, so timings are comparable."""
    splits, clusters = problem.plan.splits, problem.plan.clusters
    gated_name = next((name for name, model in models.items() if isinstance(model, BART)), None)
    jobs = (
        FoldJob(
            name,
            fold,
            estimator,
            problem.get_training_data(split),
            *problem.get_test_data(split),
            groups=None if clusters is None else clusters[split.train],
            exposure=problem.exposure,
            classes=problem.classes,
            level=level,
            seed=seed,
            n_threads=n_threads,
            max_simulated_rows=math.ceil(_MAX_SIMULATED_ROWS / len(splits)),
            returns_model=fold == len(splits) - 1,
            returns_cases=name == gated_name,
        )
        for fold, split in enumerate(splits)
        for name, estimator in models.items()
    )
    # joblib scatters an argument to one Dask worker, and loses it if that worker dies. Bound to
    # the function, the job stays with the scheduler, which can retry it on another worker.
    calls = (delayed(partial(_run_job, job))() for job in jobs)
    fits: dict[str, list[FoldFit]] = {name: [] for name in models}
    with show_progress(progress) as progress_bar:
        progress_bar.start("Fitting", len(models) * len(splits))
        for fit in Parallel(return_as="generator", batch_size=1)(calls):
            fits[fit.name].append(fit)
            progress_bar.advance(1)
    return {name: PooledFits.from_fits(problem, fits[name]) for name in models}


def _run_job(job: FoldJob) -> FoldFit:
    with parallel_config("threading", n_jobs=1), threadpool_limits(job.n_threads):
        model, fit_seconds = _fit_and_time(job)
        if isinstance(model, BART):
            gate = ReviewGate(model, level=job.level)
            decisions, assessment = gate.predict_with_assessment(job.X_test)
            replay_columns = _build_replay_columns(gate, job, decisions, assessment)
        else:
            decisions = pd.DataFrame({"prediction": np.ravel(model.predict(job.X_test))})
            replay_columns = {}
        _reject_nan_predictions(decisions, job)
        probabilities = _predict_probabilities(model, job, decisions)
        columns = {name: values.to_numpy() for name, values in decisions.items()} | replay_columns
        if len(job.classes):
            columns["prediction"] = pd.Index(job.classes).get_indexer(columns["prediction"])
        else:
            columns |= _score_distribution(model, job, columns["prediction"])
        if probabilities is not None:
            class_index = 1 if len(job.classes) == 2 else columns["prediction"]
            columns["probability"] = probabilities[np.arange(len(probabilities)), class_index]
        fit = FoldFit(job.name, job.fold, fit_seconds, pd.DataFrame(columns), probabilities)
        fit.out_of_bag = _compute_out_of_bag_error(model, job)
        if isinstance(model, BART):
            fit.diagnostics = _summarize_diagnostics(model, job.training_data[0].index)
            fit.inclusion = model.inclusion_.drop(index=[job.exposure] if job.exposure else [])
            fit.trace = _extract_trace(model)
        if isinstance(model, BARTRegressor):
            fit.has_outliers = bool(model.training_statistics_.family_reason.outlier_positions)
            fit.simulation = simulate_targets(model, job.X_test, job.y_test, job.max_simulated_rows)
        if job.returns_cases:
            drivers = main_drivers(model, job.X_test[columns["review"]])
            fit.cases = routed_cases(gate, job.X_test, decisions, drivers=drivers)
        fit.model = model if job.returns_model else None
        return fit


def _fit_and_time(job: FoldJob) -> tuple[Any, float]:
    model, (X, y) = clone(job.estimator), job.training_data
    fit_params = build_fit_params(model, groups=job.groups)
    with warnings.catch_warnings():
        if isinstance(model, BART):
            # The verdict reports convergence and outliers once, for all fits.
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", OutlierWarning)
            fit_params |= {} if job.exposure is None else {"exposure": job.exposure}
            _precompile_engine(model.engine, "classification" if len(job.classes) else "regression")
        if isinstance(model, BARTRegressor) and model.engine == "gibbs":
            # Also compile the kernels of the family that this target selects.
            rows = select_evenly_spaced(np.arange(len(y)), _PRECOMPILE_ROWS)
            small_model = clone(model).set_params(progress=False, **_PRECOMPILE_PARAMS)
            with suppress(InputError):  # the target may be constant in this subsample
                small_model.fit(X.iloc[rows], y[rows], **fit_params)
        start = time.perf_counter()
        model.fit(X, y, **fit_params)
        return model, time.perf_counter() - start


@cache
def _precompile_engine(engine: str, task: str) -> None:
    """Fit a tiny model, so that `fit_seconds` excludes imports and compilation."""
    model = create_bart(task, engine=engine, progress=False, **_PRECOMPILE_PARAMS)
    x = np.arange(20.0)
    model.fit(x[:, None], x if task == "regression" else x > 9)


def _predict_probabilities(model: Any, job: FoldJob, decisions: pd.DataFrame) -> np.ndarray | None:
    if not hasattr(model, "predict_proba"):
        return None
    if len(job.classes) == 2 and "probability" in decisions:  # already computed by the gate
        return np.column_stack([1 - decisions["probability"], decisions["probability"]])
    probabilities = np.zeros((len(job.X_test), len(job.classes)))
    class_indices = pd.Index(job.classes).get_indexer(model.classes_)
    probabilities[:, class_indices] = model.predict_proba(job.X_test)
    return probabilities


def _score_distribution(model: Any, job: FoldJob, prediction: np.ndarray) -> dict[str, np.ndarray]:
    """Compute each held-out row's CRPS, and its interval unless the gate supplies one."""
    X, y = job.X_test, job.y_test
    if isinstance(model, BARTRegressor):
        return {"crps": compute_crps(model.predict_quantiles(X, CRPS_LEVELS), y)}
    levels = [*compute_interval_quantiles(job.level), *CRPS_LEVELS]
    if isinstance(model, Forest | Boosting):
        quantiles = model.predict_quantiles(X, levels)
    elif residual_model := fit_residual_quantiles(model, *job.training_data, job.groups, job.seed):
        quantiles = residual_model.predict_quantiles(X, prediction, levels)
    else:
        return {}
    lower, upper = quantiles[:, :2].T
    return {"lower": lower, "upper": upper, "crps": compute_crps(quantiles[:, 2:], y)}


def _compute_out_of_bag_error(model: Any, job: FoldJob) -> OutOfBagError | None:
    if isinstance(model, ExposureRegressor) and isinstance(model.estimator_, Forest):
        # The forest's own error is in units of the rate, not of the target.
        losses = np.square(model.unseen_ - job.training_data[1])[~np.isnan(model.unseen_)]
        return OutOfBagError("rmse", *compute_error(losses, "regression"), len(losses))
    return out_of_bag_error(model) if isinstance(model, Forest) else None


def _reject_nan_predictions(decisions: pd.DataFrame, job: FoldJob) -> None:
    """NaN metrics would be reported as a tie."""
    if nan_count := decisions.filter(["prediction", "probability"]).isna().any(axis=1).sum():
        raise InputError(
            f"Expected predictions from model {job.name!r}; got NaN for {nan_count:,} rows of fold "
            f"{job.fold}. Try another `random_state`, or remove the model."
        )


def _build_replay_columns(
    gate: ReviewGate, job: FoldJob, decisions: pd.DataFrame, assessment: Assessment
) -> dict[str, Any]:
    """Collect the per-row values that replay `gate` at other settings without its model."""
    # A relative limit is stored as one absolute limit per row, in the units of the target.
    scale = np.abs(assessment.prediction) if gate.relative else 1.0
    columns = {
        "is_relative": gate.relative,
        "width_limit": gate.width_limit * scale,
        "width_bound": assessment.width_bound * scale,
        "doubt_margin": assessment.doubt_margin * scale,
        "is_novel": has_any_reason(assessment.novelty),
        "is_ambiguous": assessment.is_ambiguous,
        "is_class_unstable": assessment.is_class_unstable,
    }
    if len(job.classes) > 2 and len(gate.model.classes_) == 2:
        # The fold trained on only two classes, so its intervals are for the second of those.
        is_first_class = decisions["prediction"] == gate.model.classes_[0]
        bounds = decisions[["lower", "upper"]].to_numpy().T
        columns["lower"], columns["upper"] = np.where(is_first_class, 1 - bounds[::-1], bounds)
    return columns


def _summarize_diagnostics(model: BART, row_labels: pd.Index) -> dict[str, Any]:
    """Build one row of `Comparison.diagnostics`. `row_labels` is the index of the training rows."""
    diagnostics = model.diagnostics_
    row: dict = {"converged": bool(diagnostics.converged), "steady": bool(diagnostics.steady)}
    if isinstance(model, BARTRegressor):
        # Outliers are reported by label, because their positions are relative to the split.
        reason = model.training_statistics_.family_reason.format(row_labels)
        row |= {"family": model.family_, "family_reason": reason}
    return row | diagnostics.summary() | {"verdict": diagnostics.verdict}


def _extract_trace(model: BART) -> dict[str, np.ndarray]:
    """Extract draws of predictions by ascending R-hat, and of the highest-R-hat parameter."""
    posterior = model.to_arviz(log_likelihood=False)["posterior"]
    r_hat, parameters = model.diagnostics_.table["r_hat"], model.diagnostics_.parameters
    draws = posterior["prediction"].to_numpy()
    order = np.argsort(r_hat.drop(parameters).to_numpy())
    indices = select_evenly_spaced(order, _MAX_TRACED_PREDICTIONS)
    trace = {"prediction": draws.reshape(*draws.shape[:2], -1)[..., indices]}
    worst_parameters = r_hat[parameters].sort_values().index[-1:]  # empty if there is none
    return trace | {name: posterior[name].to_numpy() for name in worst_parameters}
