"""The four answers that open the report. Their text is for non-specialists."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.coverage_checks import (
    Finding,
    IntervalCheck,
    Severity,
    check_bias,
    check_coverage,
    sort_findings,
)
from bayestrees.comparison.formatting import (
    METRIC_LABELS,
    format_conjunction,
    format_inline_label,
    format_metric,
    format_number,
    format_percent,
    format_with_std_error,
)
from bayestrees.comparison.metrics import CONFIDENCE, estimate_mean
from bayestrees.data.labels import quote_value
from bayestrees.mcmc.diagnostics import (
    MAX_HIGH_R_HAT,
    MAX_MEDIAN_R_HAT,
    MAX_STEADY_ERROR,
    MIN_MEDIAN_ESS,
)

type Tone = Literal["good", "warn", "plain"]
type Summary = tuple[str, str, Tone]  # headline, detail, tone

R_HAT_PATTERN = "^r_hat_(?!median)"  # the columns that `MAX_HIGH_R_HAT` applies to
_MIN_CALIBRATION_BINS = 3
_MIN_REPORTED_TIE_RATE = 0.01
_NO_BART_SUMMARY: Summary = ("Not measured", "This needs a BART model in the comparison.", "plain")
_METRIC_DEFINITIONS = {
    "rmse": "RMSE is the typical size of a miss, in the target's units; lower is better.",
    "log_loss": "Error is the share of wrong calls. Log loss also charges for being sure and "
    "wrong. Lower is better for both.",
    "error": "Error is the share of wrong calls; lower is better.",
}
_CHAIN_DEFINITION = (
    "BART explores at random, in separate runs called chains. Converged means that they agree "
    "closely; steady, that their differences hardly matter. R-hat and ESS measure this."
)
_GATE_DEFINITION = "The gate is the rule that lets a prediction stand or sends its row to a person."


class ConvergenceState(StrEnum):
    """The convergence criterion that a fit meets, best first. Values are display labels."""

    CONVERGED = "converged"
    STEADY = "steady"
    UNCONVERGED = "not settled"


class Answer(NamedTuple):
    """A question, its short answer, the supporting numbers and the definitions of its terms."""

    question: str
    headline: str
    detail: str
    tone: Tone
    definitions: str

    def __str__(self) -> str:
        return f"{self.question} {self.headline}. {self.detail}"


def build_answers(result: BaseComparison) -> list[Answer]:
    """Summarize the ranking, convergence, interval calibration and review rate."""
    level, has_bart = format_percent(result.level), result.gated is not None
    if result.problem.n_classes:
        calibration = _summarize_probability_intervals(result)
        claim = f"is the range in which a row's true probability should lie {level} of the time"
    else:
        calibration = _summarize_prediction_intervals(result)
        tail = format_percent((1 - result.level) / 2)
        claim = f"should hold {level} of outcomes, and miss at most {tail} on each side"
    ranking, convergence = _summarize_ranking(result), _summarize_convergence(result)
    review = _summarize_review(result)
    return [
        Answer("Which model is better?", *ranking, _METRIC_DEFINITIONS[result.lead_metric]),
        Answer("Would another run agree?", *convergence, _CHAIN_DEFINITION * has_bart),
        Answer("Are the intervals calibrated?", *calibration, f"The {level} interval {claim}."),
        Answer("How many cases need a person?", *review, _GATE_DEFINITION * has_bart),
    ]


def _summarize_ranking(result: BaseComparison) -> Summary:
    metric, (best, *others) = result.lead_metric, result.ranking
    label = format_inline_label(metric)
    # The runner-up decides the answer, and the forest is the usual reference model.
    references = [name for name in others if name in (others[0], "forest")]
    names = [name for name in result.ranking if name in (best, *references, result.gated)]
    detail = _format_values(result, metric, names)
    if metric == "log_loss":
        detail += f" {_format_values(result, 'error', names)}"
    if not others:
        return f"Only {best} was fitted", detail, "plain"
    if np.isnan(result.std_error(best, metric)):
        detail += " One held-out row or group gives no standard errors."
        return "Too little to tell", detail, "plain"
    tied = [name for name in others if result.gap(name, best, metric).within_noise]
    closest = (tied or others)[0]
    difference = result.gap(closest, best, metric)
    lead = format_with_std_error(metric, difference.difference, difference.std_error)
    detail += f" The lead over {closest} in {label}, {lead}, {_format_significance(difference)}"
    if metric == "log_loss":
        detail += f"; their gap in error {_format_significance(result.gap(closest, best, 'error'))}"
    detail += "."
    if len(tied) == len(others):
        return "No clear winner: the gap could be luck", detail, "plain"
    if tied:
        headline = f"{best} leads, but is not clearly ahead of {format_conjunction(tied)}"
        return headline, detail, "plain"
    ratios = {name: result.value(best, metric) / result.value(name, metric) for name in references}
    gains = (f"{format_number(100 * (1 - ratios[name]), 2)}% below {name}" for name in references)
    return f"{best}, with {label} {format_conjunction(gains)}", detail, "good"


def _format_values(result: BaseComparison, metric: str, names: Iterable[str]) -> str:
    values = [f"{name} {format_metric(metric, result.value(name, metric))}" for name in names]
    return f"{METRIC_LABELS[metric]}: {', '.join(values)}."


def _format_significance(difference: pd.Series) -> str:
    return "could be luck" if difference.within_noise else "is too large to be luck"


def get_convergence_state(fit: pd.Series | dict) -> ConvergenceState:
    """Classify one row of `Comparison.diagnostics`."""
    if fit["converged"]:
        return ConvergenceState.CONVERGED
    return ConvergenceState.STEADY if fit["steady"] else ConvergenceState.UNCONVERGED


def _summarize_convergence(result: BaseComparison) -> Summary:
    if result.gated is None:
        return _NO_BART_SUMMARY
    details, worst_states = [], {}
    for name, fits in result.diagnostics.groupby("model", sort=False):
        states = fits.apply(get_convergence_state, axis=1)
        worst = worst_states[name] = max(states, key=list(ConvergenceState).index)
        counts = [f"{count} {state}" for state, count in states.value_counts().items()]
        if len(counts) > 1:
            details.append(f"Of {name}'s {len(fits)} fits: {format_conjunction(counts)}.")
        else:
            scope = {1: "its one fit", 2: "both fits"}.get(len(fits), f"all {len(fits)} fits")
            details.append(f"{name}: {worst} in {scope}.")
        if worst != ConvergenceState.CONVERGED:
            details.append(_format_unmet_criteria(fits[states == worst]))
    failed = [name for name in worst_states if worst_states[name] == ConvergenceState.UNCONVERGED]
    passed, detail = [name for name in worst_states if name not in failed], " ".join(details)
    if not failed:
        is_steady = ConvergenceState.STEADY in worst_states.values()
        return "Yes, near enough: steady" if is_steady else "Yes: converged", detail, "good"
    detail += " So review flags can move with the seed."
    headline = f"Yes for {format_conjunction(passed)}, not for {format_conjunction(failed)}"
    return headline if passed else "No: neither converged nor steady", detail, "warn"


def _format_unmet_criteria(fits: pd.DataFrame) -> str:
    """Format the worst diagnostics of unconverged `fits`, each with its threshold."""
    if fits["r_hat_median"].isna().any():
        return "It takes two chains and a few draws to judge."
    median_r_hat, ess = fits["r_hat_median"].max(), fits["ess_bulk_median"].min()
    r_hat = fits.filter(regex=R_HAT_PATTERN).max(axis=None)
    unmet = []
    if median_r_hat > MAX_MEDIAN_R_HAT:
        unmet.append(f"differ (R-hat {format_number(median_r_hat, 4)}, aim {MAX_MEDIAN_R_HAT})")
    elif r_hat > MAX_HIGH_R_HAT:
        unmet.append(f"differ in places (R-hat {format_number(r_hat, 4)}, aim {MAX_HIGH_R_HAT})")
    if ess < MIN_MEDIAN_ESS:
        unmet.append(f"are short (ESS {int(ess)}, aim {MIN_MEDIAN_ESS})")
    return (
        f"Another run would move a typical interval by up to {fits['chain_error'].max():.1%} of "
        f"its width (steady is {MAX_STEADY_ERROR:.0%}). The chains {format_conjunction(unmet)}."
    )


def format_checks(checks: list[IntervalCheck]) -> str:
    """Format the most severe findings of one model's `checks`, which are sorted by severity."""
    if not checks:
        return "calibrated"
    findings = [check.finding for check in checks if check.severity == checks[0].severity]
    if Finding.INSUFFICIENT_DATA in findings:
        return Finding.INSUFFICIENT_DATA.value
    prefix = "perhaps " if checks[0].severity == Severity.INCONCLUSIVE else ""
    return prefix + format_conjunction(findings)


def _summarize_checks(
    name: str, checks: list[IntervalCheck], coverage: str, detail: str
) -> Summary:
    match checks[0].severity if checks else Severity.PASSED:
        case Severity.FAILED:
            return f"No: {name}'s are {format_checks(checks)}", detail, "warn"
        case Severity.INCONCLUSIVE:
            return f"Not clear for {name}: {format_checks(checks)}", detail, "plain"
    return f"Yes{', and cautious' * bool(checks)}: {name}'s hold {coverage}", detail, "good"


def _summarize_prediction_intervals(result: BaseComparison) -> Summary:
    checks = result.interval_checks
    if not checks:
        return "Not measured", "None of these models gives intervals.", "plain"
    name, *others = sorted(checks, key=lambda name: name != result.gated)
    coverage, above, below, bias = (
        result.value(name, metric) for metric in ("coverage", "above", "below", "bias")
    )
    observed, pooled = result.problem.observed, result.outcomes[name]
    detail = f"{above:.1%} of outcomes fall above them and {below:.1%} below"
    tie_rate = np.mean((observed == pooled["lower"]) | (observed == pooled["upper"]))
    if tie_rate > _MIN_REPORTED_TIE_RATE:
        detail += f"; {tie_rate:.0%} lie on a bound, so that side can rightly miss fewer"
    mean_prediction, mean_target = map(format_number, (observed.mean() + bias, observed.mean()))
    detail += f". Predictions average {mean_prediction} and outcomes {mean_target}."
    for band in filter(None, (check.worst_band for check in checks[name])):
        location = format_number(band["prediction"])
        detail += f" They hold {band['coverage']:.0%} at predictions near {location}."
    names_by_label = defaultdict(list)
    for other in others:
        names_by_label[format_checks(checks[other])].append(other)
    for label, names in names_by_label.items():
        detail += f" For {format_conjunction(names)}: {label}."
    return _summarize_checks(name, checks[name], f"{coverage:.0%} of outcomes", detail)


def _summarize_probability_intervals(result: BaseComparison) -> Summary:
    name, problem, truth = result.gated, result.problem, result.truth
    if name is None:
        return _NO_BART_SUMMARY
    pooled, bins = result.outcomes[name], result.calibration(name)
    overlaps = (bins["observed_lower"] <= bins["upper"]) & (bins["lower"] <= bins["observed_upper"])
    detail = (
        f"With rows grouped by their predicted probability, what happened agrees with {name}'s "
        f"intervals in {overlaps.sum()} of {len(bins)} groups."
    )
    checks = []
    # Even the true probabilities fall outside the 95% interval in one bin of twenty.
    if (~overlaps).sum() > stats.binom.ppf(0.9, len(bins), 1 - CONFIDENCE):
        checks.append(IntervalCheck(Severity.FAILED, Finding.MISCALIBRATION))
    if problem.n_classes == 2 and (bias := check_bias(problem, pooled["probability"])).severity:
        checks.append(bias)
        detail += f" Predictions average {format_number(pooled['probability'].mean())}, "
        detail += f"outcomes {format_number(problem.observed.mean())}."
    if truth is None:
        coverage = "up, as far as outcomes show"
        detail += " One row's true probability is never seen, so only groups can be checked."
        if len(bins) < _MIN_CALIBRATION_BINS:
            checks.append(IntervalCheck(Severity.INCONCLUSIVE, Finding.INSUFFICIENT_DATA))
    else:
        miscoverage = estimate_mean((truth < pooled["lower"]) | (pooled["upper"] < truth))
        coverage = f"{1 - miscoverage.value:.0%} of true probabilities"
        checks.append(check_coverage(problem, miscoverage, result.level))
        detail = f"{_format_values(result, 'true_coverage', result.bart_outcomes)} {detail}"
    return _summarize_checks(name, sort_findings(checks), coverage, detail)


def _summarize_review(result: BaseComparison) -> Summary:
    name, problem, notes = result.gated, result.problem, _format_automation(result)
    if problem.shuffled_date_column is not None:
        notes += (
            " These figures are not for later rows: the splits ignore the dates in "
            f"{quote_value(problem.shuffled_date_column)}, and a gate that relies on a date routes "
            "rows past the last one. If you will predict later rows, split by time."
        )
    if name is None:
        return "Not measured", f"The default gate needs a BART model.{notes}", "plain"
    review = result.outcomes[name]["review"]
    headline = f"{review.sum():,} of {len(review):,} ({review.mean():.1%})"
    if review.all() or not review.any():
        detail = f"{name}'s default gate sends {'every' if review.all() else 'no'} row to a person."
    else:
        metric = "error" if problem.n_classes else "rmse"
        values = (result.value(name, prefix + metric) for prefix in ("kept_", "routed_", ""))
        automated, routed, overall = (format_metric(metric, value) for value in values)
        detail = (
            f"With {name}'s default gate, {format_inline_label(metric)} is {automated} on "
            f"automated rows and {routed} on those that a person gets; with no review, {overall}."
        )
    if problem.n_classes == 2:  # report both classes, because either may be the rare one
        observed = problem.observed
        is_missed = ~review & (result.outcomes[name]["prediction"] != observed)
        miss_rates = format_conjunction(
            f"{is_missed[observed == k].mean():.0%} of the {quote_value(problem.classes[k])} rows"
            for k in np.unique(observed)
        )
        detail += f" It misses {miss_rates}."
    return headline, detail + notes, "plain"


def _format_automation(result: BaseComparison) -> str:
    rows = result.headline_automation.sort_values("automated", ascending=False, kind="stable")
    if rows.empty:
        return ""
    max_error, tolerance = rows.iloc[0][["max_error", "tolerance"]]
    condition = "wrong" if np.isnan(tolerance) else f"off by more than {tolerance:,.10g}"
    constraint = f"at most {format_percent(max_error)} of automated rows are {condition}"
    if not rows["certified"].any():
        return f" No model can be certified so that {constraint}."
    rates = format_conjunction(f"{row.model} {row.automated:.0%}" for row in rows.itertuples())
    return f" Certified so that {constraint}, the models automate: {rates}."
