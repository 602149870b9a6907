"""A gate's options, and the keys that its state is stored under. This imports no NumPy."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, Any, Self

from annotated_types import Ge, Interval

from bayestrees.data.checks import FiniteFloat, declare_keys, validate_fields
from bayestrees.data.labels import LabelIndex, normalize_label, quote_values, to_label
from bayestrees.errors import InputError

Label = str | bool | int | float
Rate = Annotated[float, Interval(gt=0, lt=1)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
NonNegative = Annotated[float, Ge(0)]
FiniteNonNegative = Annotated[FiniteFloat, Ge(0)]
Cost = Annotated[float, Interval(gt=0, le=sys.float_info.max / 2)]

DEFAULT_CALIBRATION_SHARE = 0.3
_COST_OPTIONS = ("false_alarm_cost", "miss_cost")
# (negative, positive) pairs for which `positive` can be inferred.
_BOOLEAN_LABELS = {
    *[("0", "1"), ("-1", "1"), ("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y")],
    *[("negative", "positive"), ("neg", "pos")],
}


class RiskKind(StrEnum):
    """A rate that a gate can certify. Its value is the name of the option that limits it."""

    ERROR = "max_error"
    MISS = "max_miss"
    FALSE_ALARM = "max_false_alarm"

    @property
    def is_class_conditional(self) -> bool:
        """Whether the denominator is all rows of a true class, and not the automated rows."""
        return self is not RiskKind.ERROR


@declare_keys(
    "max_width review_rate max_error max_miss max_false_alarm positive confidence tolerance "
    "relative threshold false_alarm_cost miss_cost audit_rate conformal level"
)
@dataclass(frozen=True)
class GateSettings:
    """The options of `ReviewGate`, which documents them."""

    max_width: NonNegative | None = None
    review_rate: Fraction | None = None
    max_error: Rate | None = None
    max_miss: Rate | None = None
    max_false_alarm: Rate | None = None
    positive: Label | None = None
    confidence: Rate = 0.95
    tolerance: NonNegative | None = None
    relative: bool | None = None
    threshold: Rate | None = None
    false_alarm_cost: Cost | None = None
    miss_cost: Cost | None = None
    audit_rate: Fraction = 0.0
    conformal: bool = False
    level: Rate = 0.9

    def __post_init__(self) -> None:
        validate_fields(self)
        for name in self.filter_specified("max_width", "tolerance"):  # JSON has no infinity
            object.__setattr__(self, name, min(getattr(self, name), sys.float_info.max))
        rules = self.filter_specified("max_width", "review_rate", *self.risk_kinds[:1])
        if len(rules) > 1:
            raise InputError(f"Specify only one of `{'` and `'.join(rules)}`.")
        if len(costs := self.filter_specified(*_COST_OPTIONS)) == 1:
            raise InputError("Specify `false_alarm_cost` and `miss_cost` together.")
        if costs and self.threshold is not None:
            raise InputError("Specify `threshold` or the two costs that imply it, not both.")

    def resolve_for_classes(self, classes: Sequence[Any]) -> Self:
        """Validate against `classes` (empty in regression), and match `positive` to one of them."""
        self._validate_task(len(classes))
        if self.positive is not None:
            return replace(self, positive=_match_class(self.positive, classes))
        asymmetric = self.filter_specified(RiskKind.MISS, RiskKind.FALSE_ALARM)
        if self.miss_cost != self.false_alarm_cost:
            asymmetric.append("miss_cost")
        labels = tuple(normalize_label(to_label(label)) for label in classes)
        if asymmetric and labels not in _BOOLEAN_LABELS:
            raise InputError(
                f"`{asymmetric[0]}` needs `positive`: the class to detect, which is one of "
                f"{quote_values(classes)}."
            )
        return self

    @property
    def risk_kinds(self) -> list[RiskKind]:
        return [kind for kind in RiskKind if getattr(self, kind) is not None]

    @property
    def needs_calibration(self) -> bool:
        return self.needs_target or self.review_rate is not None

    @property
    def needs_target(self) -> bool:
        return self.conformal or bool(self.risk_kinds)

    @property
    def decision_threshold(self) -> float:
        """The probability above which the positive class is predicted."""
        if self.false_alarm_cost is not None and self.miss_cost is not None:
            return self.false_alarm_cost / (self.false_alarm_cost + self.miss_cost)
        return 0.5 if self.threshold is None else self.threshold

    def filter_specified(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def _validate_task(self, n_classes: int) -> None:
        if n_classes != 2 and (names := self.filter_specified("threshold", *_COST_OPTIONS)):
            raise InputError(f"`{names[0]}` needs a target with two classes; got {n_classes}.")
        if n_classes:
            names = [name for name in ("conformal", "relative") if getattr(self, name)]
            if names := names + self.filter_specified("tolerance"):
                raise InputError(f"`{names[0]}` applies only to regression; got class labels.")
        elif names := self.filter_specified(RiskKind.MISS, RiskKind.FALSE_ALARM, "positive"):
            raise InputError(f"`{names[0]}` applies only to classification; got a numeric target.")
        elif self.max_error is not None and self.tolerance is None:
            raise InputError(
                "In regression, `max_error` needs a `tolerance`: the largest residual that is not "
                "an error, in the target's units or, with `relative=True`, as a fraction."
            )


def _match_class(name: Label, classes: Sequence[Any]) -> Any:
    labels = [label.item() if hasattr(label, "item") else label for label in classes]
    if name in labels:
        return labels[labels.index(name)]
    if (index := LabelIndex([*map(to_label, labels)]).find_index(name)) is None:
        raise InputError(f"`positive` must be one of {quote_values(labels)}; got {name!r:.60}.")
    return labels[index]
