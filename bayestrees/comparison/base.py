"""The tables of a comparison, from which its verdict and its report are built."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve, roc_curve

from bayestrees.classic.diagnostics import ErrorJump, OutOfBagError, error_jump
from bayestrees.comparison.analyses import Analyses, run_analyses
from bayestrees.comparison.coverage_checks import (
    IntervalCheck,
    check_intervals,
    compute_calibration_bins,
    compute_coverage_bands,
)
from bayestrees.comparison.fitting import PooledFits
from bayestrees.comparison.formatting import (
    METRIC_LABELS,
    format_conjunction,
    format_with_std_error,
)
from bayestrees.comparison.gate_replay import certify_automation, compute_routing_curves
from bayestrees.comparison.metrics import (
    Estimates,
    count_confusion,
    estimate_metrics,
    tabulate_differences,
)
from bayestrees.comparison.predictive import compute_predictive_check
from bayestrees.comparison.problem import Problem
from bayestrees.data.labels import quote_values
from bayestrees.errors import InputError
from bayestrees.review.cases import join_cases

_BRIEF_METRICS = (
    "rmse", "mae", "r2", "crps", "error", "f1", "auc", "log_loss", "bias", "true_rmse", "coverage",
    "above", "below", "width", "fit_seconds",
)  # fmt: skip


@dataclass(frozen=True, repr=False, eq=False)
class BaseComparison:
    """Every model's held-out predictions, and the tables derived from them without refitting."""

    problem: Problem
    outcomes: dict[str, PooledFits]
    level: float
    seed: int
    threads: int
    explained: Analyses | None  # set if `explain=True`
    truth: np.ndarray | None  # the true probability of each scored row
    earlier: OutOfBagError | None  # the forest's error in the baseline run
    max_error: float | None = None
    tolerance: float | None = None

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """`model`, `metric`, `value` and `std_error`, over the pooled held-out rows."""
        rows, clusters = [], self.problem.clusters
        for name, pooled in self.outcomes.items():
            for metric, estimate in self._estimates[name].items():
                rows.append((name, metric, estimate.value, estimate.compute_std_error(clusters)))
            if error := pooled.out_of_bag:
                rows.append((name, f"oob_{error.metric}", error.value, error.std_error))
            seconds = pd.Series([fit.fit_seconds for fit in pooled.fits])
            rows.append((name, "fit_seconds", seconds.mean(), seconds.sem()))
        return pd.DataFrame(rows, columns=["model", "metric", "value", "std_error"])

    @cached_property
    def differences(self) -> pd.DataFrame:
        """Paired differences, `model` minus `other`, with a 95% interval and `within_noise`."""
        return tabulate_differences(self._estimates, self.problem.clusters)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Each model's prediction for each held-out row, with any interval and review flag."""
        problem, tables = self.problem, []
        columns = ["row", "fold", "model", "observed", "prediction"]
        columns += ["probability"] if problem.n_classes else []
        for name, pooled in self.outcomes.items():
            table = pooled.rows.reindex(columns=[*columns, "lower", "upper", "review", "reason"])
            table["row"], table["model"] = problem.X_test.index[problem.scored_indices], name
            table["observed"] = problem.decode_target(problem.observed)
            table["prediction"] = problem.decode_target(pooled["prediction"])
            tables.append(table.astype({"review": "boolean", "reason": "str"}))
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def inclusion(self) -> pd.DataFrame:
        """Each BART model's variable inclusion proportions, averaged over the splits."""
        tables = {name: pooled.inclusion for name, pooled in self.bart_outcomes.items()}
        if not tables:
            return pd.DataFrame(columns=["model", "column", "rate", "share", "lower", "upper"])
        return pd.concat(tables, names=["model", "column"]).reset_index()

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """Each BART fit's family, and whether it is `converged` or at least `steady`."""
        rows = [
            {"model": name, "fold": fit.fold, **fit.diagnostics}
            for name, pooled in self.bart_outcomes.items()
            for fit in pooled.fits
        ]
        columns = None if rows else ["model", "fold", "converged", "steady"]
        return pd.DataFrame(rows, columns=columns)

    @cached_property
    def review_queue(self) -> pd.DataFrame:
        """The held-out rows that the first BART model routes to review, most uncertain first."""
        if self.gated is None:
            return pd.DataFrame(columns=["case", "row", "verdict", "prediction", "reason"])
        return join_cases(fit.cases for fit in self.outcomes[self.gated].fits)

    @cached_property
    def routing(self) -> pd.DataFrame:
        """Risk-coverage curves: `error` against the fraction `automated`, by `model` and `rule`."""
        return compute_routing_curves(self.problem, self.outcomes)

    @cached_property
    def automation(self) -> pd.DataFrame:
        """The fraction of rows `automated` by each `model` under risk control at `max_error`."""
        return certify_automation(self.problem, self.outcomes, self.max_error, self.tolerance)

    @property
    def headline_automation(self) -> pd.DataFrame:
        """`automation` at the lowest `max_error` that automates half the rows, else the highest."""
        table, rates = self.automation, self.automation["max_error"]
        useful_rates = rates[table["automated"] >= 0.5]
        return table[rates == (useful_rates.min() if len(useful_rates) else rates.max())]

    @cached_property
    def bands(self) -> pd.DataFrame:
        """In regression, each model's bias and coverage by quantile bin of its predictions."""
        outcomes = self._interval_outcomes.items()
        tables = {name: compute_coverage_bands(self.problem, pooled) for name, pooled in outcomes}
        if not tables:
            return pd.DataFrame(columns=["model", "band"])
        return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)

    @cached_property
    def interval_checks(self) -> dict[str, list[IntervalCheck]]:
        """In regression, each model's coverage and bias checks that did not pass, worst first."""
        problem, outcomes = self.problem, self._interval_outcomes.items()
        return {name: check_intervals(problem, pooled, self.level) for name, pooled in outcomes}

    @cached_property
    def analyses(self) -> Analyses:
        """Explanations of the last split's models. Those that need no fit are computed lazily."""
        return self.explained or run_analyses(self.problem, self.outcomes, self.seed)

    @property
    def family_note(self) -> str:
        """In regression, the likelihood family that the first BART model used, and why."""
        if self.gated is None or self.problem.n_classes:
            return ""
        fits = self.outcomes[self.gated].fits
        families = Counter(fit.diagnostics["family"] for fit in fits)
        (family, count), *other_counts = families.most_common()
        candidates = [fit for fit in fits if fit.diagnostics["family"] == family]
        # Prefer a reason that lists outliers, and then the most detailed one.
        candidates = [fit for fit in candidates if fit.has_outliers] or candidates
        reason = max((fit.diagnostics["family_reason"] for fit in candidates), key=len)
        if not other_counts:
            return reason
        others = format_conjunction(f"{name} in {n_fits}" for name, n_fits in other_counts)
        return f"{reason} That is in {count} of {len(fits)} fits; it is {others}."

    @property
    def baseline(self) -> ErrorJump | None:
        """The test of whether the forest's out-of-bag error has `jumped` since the baseline run."""
        current = self.earlier and self.outcomes["forest"].out_of_bag
        return error_jump(self.earlier, current) if self.earlier and current else None

    @property
    def models(self) -> dict[str, Any]:
        """Each model as fitted on the last split's training rows."""
        return {name: pooled.fits[-1].model for name, pooled in self.outcomes.items()}

    @property
    def bart_outcomes(self) -> dict[str, PooledFits]:
        return {name: pooled for name, pooled in self.outcomes.items() if pooled.is_bart}

    @property
    def gated(self) -> str | None:
        """The name of the first BART model, whose gate the report shows."""
        return next(iter(self.bart_outcomes), None)

    @property
    def lead_metric(self) -> str:
        """The primary metric. Log loss separates models on fewer rows than the error rate does."""
        shared_metrics = set.intersection(*map(set, self._estimates.values()))
        return next(metric for metric in ("rmse", "log_loss", "error") if metric in shared_metrics)

    @property
    def ranking(self) -> list[str]:
        """The model names by `lead_metric`, best first."""
        return sorted(self.outcomes, key=lambda name: self.value(name, self.lead_metric))

    @cached_property
    def indexed_metrics(self) -> pd.DataFrame:
        return self.metrics.set_index(["model", "metric"])

    def value(self, model: str, metric: str) -> float:
        """Return one value from `metrics`.

        Parameters
        ----------
        model, metric : names, as in `metrics`.
        """
        return float(self.indexed_metrics.at[(model, metric), "value"])

    def std_error(self, model: str, metric: str) -> float:
        """Return one standard error from `metrics`.

        Parameters
        ----------
        model, metric : names, as in `metrics`.
        """
        return float(self.indexed_metrics.at[(model, metric), "std_error"])

    def gap(self, model: str, other: str, metric: str) -> pd.Series:
        """Return the paired difference `model` minus `other`, as a row of `differences`.

        Parameters
        ----------
        model, other, metric : two model names, in either order, and a metric name.
        """
        differences = self.differences.set_index(["model", "other", "metric"])
        if (model, other, metric) in differences.index:
            return differences.loc[(model, other, metric)]
        row = differences.loc[(other, model, metric)].copy()
        row[["difference", "lower", "upper"]] = -row[["difference", "upper", "lower"]].to_numpy()
        return row

    def confusion(self, model: str) -> pd.DataFrame:
        """Return the confusion matrix, with observed classes as rows and predicted as columns.

        Parameters
        ----------
        model : the name of a classifier.
        """
        predicted = self._get_classifier(model)["prediction"]
        classes = pd.Index(self.problem.classes)
        counts = count_confusion(self.problem.observed, predicted, len(classes))
        return pd.DataFrame(counts, classes.rename("observed"), classes.rename("predicted"))

    def roc(self, model: str) -> pd.DataFrame:
        """Return the ROC curve, micro-averaged if there are more than two classes.

        Parameters
        ----------
        model : the name of a classifier with probabilities.
        """
        fpr, tpr, thresholds = roc_curve(*self._binarize_classes(model))
        return pd.DataFrame({"threshold": thresholds, "false_alarms": fpr, "recall": tpr})

    def precision_recall(self, model: str) -> pd.DataFrame:
        """Return the precision-recall curve, micro-averaged like `roc`.

        Parameters
        ----------
        model : the name of a classifier with probabilities.
        """
        precision, recall, thresholds = precision_recall_curve(*self._binarize_classes(model))
        curve = {"threshold": thresholds, "precision": precision[:-1], "recall": recall[:-1]}
        return pd.DataFrame(curve)

    def calibration(self, model: str) -> pd.DataFrame:
        """Return mean `probability` against the `observed` rate, in up to ten quantile bins.

        Parameters
        ----------
        model : the name of a classifier with probabilities.
        """
        self._get_probabilities(model)  # validates `model`
        return compute_calibration_bins(self.problem, self.outcomes[model])

    def predictive_check(self, model: str) -> pd.DataFrame:
        """Return the posterior predictive check: `observed` and `simulated` frequencies by bin.

        Parameters
        ----------
        model : the name of a BART regressor.
        """
        if self.problem.n_classes or model not in self.bart_outcomes:
            raise InputError(f"Expected `model` to name a BART regressor; got {model!r}.")
        simulations = [fit.simulation for fit in self.outcomes[model].fits if fit.simulation]
        return compute_predictive_check(simulations, self.level)

    def table(self, brief: bool = False) -> pd.DataFrame:
        """Format the metrics and their standard errors as text, with one column per model.

        Parameters
        ----------
        brief : whether to include only the main metrics.
        """
        cells = {
            (model, metric): format_with_std_error(metric, value, std_error)
            for model, metric, value, std_error in self.metrics.itertuples(index=False)
        }
        available = set(self.metrics["metric"])
        metrics = [m for m in (_BRIEF_METRICS if brief else METRIC_LABELS) if m in available]
        columns = {name: [cells.get((name, m), "") for m in metrics] for name in self.outcomes}
        return pd.DataFrame(columns, index=[METRIC_LABELS[metric] for metric in metrics])

    @cached_property
    def _estimates(self) -> dict[str, Estimates]:
        return {
            name: estimate_metrics(self.problem, pooled, self.level, self.truth)
            for name, pooled in self.outcomes.items()
        }

    @property
    def _interval_outcomes(self) -> dict[str, PooledFits]:
        outcomes = {} if self.problem.n_classes else self.outcomes
        return {name: pooled for name, pooled in outcomes.items() if "lower" in pooled}

    def _get_classifier(self, model: str) -> PooledFits:
        if not self.problem.n_classes:
            raise InputError("Expected a classification for this method; got a regression.")
        if model not in self.outcomes:
            raise InputError(f"Expected `model` in {quote_values(self.outcomes)}; got {model!r}.")
        return self.outcomes[model]

    def _get_probabilities(self, model: str) -> np.ndarray:
        probabilities = self._get_classifier(model).probabilities
        if probabilities is None:
            raise InputError(f"Expected `model` to have probabilities; {model!r} has none.")
        return probabilities

    def _binarize_classes(self, model: str) -> tuple[np.ndarray, np.ndarray]:
        """Return labels and scores of the positive class, or of all classes one-versus-rest."""
        classes = [1] if self.problem.n_classes == 2 else np.arange(self.problem.n_classes)
        scores = self._get_probabilities(model)[:, classes]
        return (self.problem.observed[:, None] == classes).ravel(), scores.ravel()
