"""The result of risk certification, with its supporting counts."""

from dataclasses import dataclass

from bayestrees.data.checks import declare_keys
from bayestrees.data.labels import quote_value
from bayestrees.gate.risks import ClassCount, Count, RiskConstraint
from bayestrees.gate.settings import Rate, RiskKind
from bayestrees.validation.bounds import compute_min_sample_size

_MAX_CLASSES_SHOWN = 10
# Warn if always predicting the majority class errs at most this many times `max_error`.
_MAX_BASELINE_RATIO = 2.0


@declare_keys("promise counted losses")
@dataclass(frozen=True)
class RiskCheck:
    """One constraint's denominator and numerator on the calibration rows."""

    constraint: RiskConstraint
    n_counted: Count
    n_losses: Count


@declare_keys("checks confidence certified rows eligible accepted errors classes groups closed")
@dataclass(frozen=True)
class Certificate:
    """The result of certifying a gate's risk constraints. It prints as a few sentences.

    With `max_miss` or `max_false_alarm`, negative and positive predictions are certified
    separately. All predictions of a side that fails go to review, so no constraint is violated.

    Parameters
    ----------
    checks : each constraint, with its counted rows and losses.
    confidence, certified : the confidence level, and whether any constrained side is automated.
    rows, eligible, accepted : the number of calibration rows, of those that no other rule routes,
        and of those that the gate automates.
    errors : the number among the accepted rows or, if both sides failed, the eligible rows.
    classes, groups : the counts by true class, and the number of groups if rows are grouped.
    closed : whether certification failed for negative predictions, and for positive ones.
    """

    checks: tuple[RiskCheck, ...]
    confidence: Rate
    certified: bool
    rows: Count
    eligible: Count
    accepted: Count
    errors: Count
    classes: tuple[ClassCount, ...] = ()
    groups: Count | None = None
    closed: tuple[bool, bool] = (False, False)

    def __post_init__(self) -> None:
        if not self.checks or not max(self.accepted, self.errors) <= self.eligible <= self.rows:
            raise ValueError("expected a check, and max(accepted, errors) <= eligible <= rows")

    @property
    def constraints(self) -> tuple[RiskConstraint, ...]:
        return tuple(check.constraint for check in self.checks)

    @property
    def rows_needed(self) -> int:
        """The minimum number of counted rows, with zero losses, to certify the first constraint."""
        return self._compute_min_rows(self.constraints[0])

    def __str__(self) -> str:
        limits = " and ".join(map(str, self.constraints))
        claim = f"{limits} at {self.confidence * 100:g}% confidence"
        side = f"{'not ' * self.closed[0]}called {quote_value(self.constraints[-1].positive)}"
        routing = f"every row {'' if all(self.closed) else side + ' '}goes to review."
        if self.certified:
            sentences = [
                f"Certified at most {claim}: the gate automates {self.accepted:,} of "
                f"{self.rows:,} calibration rows, {self.errors:,} of them wrongly.",
                f"To keep that promise, {routing}" if any(self.closed) else "",
            ]
        else:
            sentences = [f"Cannot certify {claim}, so {routing}"]
            sentences += [*map(self._format_requirement, self.checks), "Add rows or allow more."]
        if self.groups is not None:
            sentences.append(f"The rows count as {self.groups:,} independent groups.")
        if self.classes and self.accepted:
            counts = "; ".join(map(str, self.classes[:_MAX_CLASSES_SHOWN]))
            if (n_omitted := len(self.classes) - _MAX_CLASSES_SHOWN) > 0:
                counts += f"; and {n_omitted} rarer classes"
            sentences += [f"By true class: {counts}.", self._format_imbalance_warning()]
        return " ".join(filter(None, sentences))

    def _compute_min_rows(self, constraint: RiskConstraint) -> int:
        delta = (1 - self.confidence) / min(len(self.checks), 2)
        return compute_min_sample_size(constraint.limit, delta)

    def _format_requirement(self, check: RiskCheck) -> str:
        constraint, min_rows = check.constraint, self._compute_min_rows(check.constraint)
        unit = "rows" if self.groups is None else "groups"
        if constraint.kind == RiskKind.ERROR:
            return (
                f"{constraint} needs at least {min_rows:,} accepted calibration {unit} with none "
                f"wrong, and more if some are. Of {self.rows:,} rows, {self.eligible:,} could be "
                f"accepted and {self.errors:,} of those are wrong."
            )
        label = f"{'not ' * (constraint.kind != RiskKind.MISS)}{quote_value(constraint.positive)}"
        return (
            f"`{constraint.kind}` needs at least {min_rows:,} calibration {unit} that are {label}, "
            f"and {check.n_counted:,} rows are."
        )

    def _format_imbalance_warning(self) -> str:
        majority, *minority = self.classes
        n_minority, limit = sum(count.rows for count in minority), self.constraints[0].limit
        is_imbalanced = 0 < n_minority <= min(_MAX_BASELINE_RATIO * limit, 0.25) * self.rows
        if not is_imbalanced or any(risk.kind.is_class_conditional for risk in self.constraints):
            return ""
        verb, rare = "meets" if n_minority <= limit * self.rows else "nearly meets", minority[0]
        return (
            f"Calling every row {quote_value(majority.label)} errs on "
            f"{n_minority / self.rows:.1%}, so doing nothing {verb} this promise, and the gate "
            f"misses {rare.errors:,} of {rare.rows:,} {quote_value(rare.label)} rows. To limit "
            f"those, give `max_miss` and `positive={rare.label!r}`."
        )
