"""A model's scores, and the task-independent predictions and doubts derived from them."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bayestrees.gate.reasons import Mask, ReasonMasks
from bayestrees.gate.settings import GateSettings

_MARGIN_STANDARD_ERRORS = 2.0
_MAX_RELATIVE_WIDTH = 1e6  # reached where the prediction is zero


@dataclass(frozen=True)
class Scores:
    """Arrays of (row,), or of (row, class) for multiclass. Binary scores are of the second class.

    A `_margin` is the Monte Carlo margin of error: how far another run could move the value.
    """

    mean: NDArray
    lower: NDArray
    upper: NDArray
    mean_margin: NDArray
    width_margin: NDArray
    novelty: ReasonMasks = field(default_factory=dict)

    @classmethod
    def from_predictions(cls, mean: NDArray, lower: Any = None, upper: Any = None) -> Self:
        """The scores of a deterministic model, with or without intervals."""
        lower, upper = (mean, mean) if lower is None else (lower, upper)
        return cls(mean, lower, upper, np.zeros(mean.shape), np.zeros(mean.shape))

    @classmethod
    def from_summary(cls, summary: Any) -> Self:
        """The scores of a posterior, from the result of `predict_summary`."""
        errors = summary.mean_error, summary.width_error
        margins = (_MARGIN_STANDARD_ERRORS * error for error in errors)
        return cls(summary.mean, summary.lower, summary.upper, *margins)

    def select_rows(self, rows: NDArray) -> Self:
        arrays = {name: values[rows] for name, values in vars(self).items() if name != "novelty"}
        return type(self)(**arrays, novelty={key: mask[rows] for key, mask in self.novelty.items()})


@dataclass(frozen=True)
class Assessment:
    """Arrays by row, with margins as in `Scores`."""

    prediction: NDArray
    probability: NDArray | None  # of the positive class; for multiclass, of the predicted class
    lower: NDArray
    upper: NDArray
    width: NDArray  # a fraction of the prediction, if `relative` is set
    width_margin: NDArray
    doubt: NDArray  # the expected misclassification cost; in regression, the width
    doubt_margin: NDArray
    is_predicted_positive: Mask
    is_ambiguous: Mask  # the interval holds the threshold, or overlaps the runner-up class's
    is_class_unstable: Mask  # another run could predict another class
    novelty: ReasonMasks = field(default_factory=dict)

    @property
    def width_bound(self) -> NDArray:
        """The value that width limits apply to."""
        return self.width + self.width_margin

    @property
    def doubt_bound(self) -> NDArray:
        """The value that cutoffs apply to, and that orders the queue."""
        return self.doubt + self.doubt_margin

    @property
    def is_unreliable(self) -> Mask:
        return self.is_class_unstable | ~np.isfinite(self.width_bound + self.doubt_bound)

    @property
    def is_eligible(self) -> Mask:
        """Rows that a large enough limit would automate."""
        return ~np.logical_or.reduce([self.is_unreliable, *self.novelty.values()])


def assess_scores(scores: Scores, classes: NDArray, settings: GateSettings) -> Assessment:
    """Derive each row's prediction and doubt. `classes` is empty in regression."""
    assess = {0: _assess_regression, 2: _assess_binary}.get(len(classes), _assess_multiclass)
    return replace(assess(scores, classes, settings), novelty=scores.novelty)


def _assess_regression(scores: Scores, classes: NDArray, settings: GateSettings) -> Assessment:
    width, margin = scores.upper - scores.lower, scores.width_margin
    if settings.relative:
        min_scale = width / _MAX_RELATIVE_WIDTH + np.finfo(np.float32).tiny
        scale = np.maximum(np.abs(scores.mean), min_scale)
        width, margin = width / scale, margin / scale
    no_rows = np.zeros(len(width), dtype=bool)
    values = (scores.lower, scores.upper, width, margin, width, margin)
    return Assessment(scores.mean, None, *values, no_rows, no_rows, ~np.isfinite(scores.mean))


def _assess_binary(scores: Scores, classes: NDArray, settings: GateSettings) -> Assessment:
    mean, lower, upper = scores.mean, scores.lower, scores.upper
    if settings.positive is not None and settings.positive == classes[0]:
        classes, mean, lower, upper = classes[::-1], 1 - mean, 1 - upper, 1 - lower
    threshold = settings.decision_threshold
    is_positive = mean > threshold
    # The threshold implies the ratio of the two error costs, which are normalized to a mean of 1.
    cost = 2 * np.where(is_positive, threshold, 1 - threshold)
    return Assessment(
        prediction=classes[is_positive.astype(np.intp)],
        probability=mean,
        lower=lower,
        upper=upper,
        width=upper - lower,
        width_margin=scores.width_margin,
        doubt=cost * np.where(is_positive, 1 - mean, mean),
        doubt_margin=cost * scores.mean_margin,
        is_predicted_positive=is_positive,
        is_ambiguous=(lower <= threshold) & (threshold <= upper),
        is_class_unstable=np.abs(mean - threshold) < scores.mean_margin,
    )


def _assess_multiclass(scores: Scores, classes: NDArray, settings: GateSettings) -> Assessment:
    mean, margin, rows = scores.mean, scores.mean_margin, np.arange(len(scores.mean))
    ranking = np.argsort(-mean, axis=1, kind="stable")
    best, second = (rows, ranking[:, 0]), (rows, ranking[:, 1])
    doubt, doubt_margin, is_positive = 1 - mean[best], margin[best], np.zeros(len(rows), dtype=bool)
    if settings.positive is not None:
        index = classes.tolist().index(settings.positive)
        is_positive = ranking[:, 0] == index
        if settings.max_miss is not None and settings.max_error is None:
            # For a negative prediction, a false negative is the only constrained error.
            doubt, doubt_margin = np.where(is_positive, doubt, mean[:, index]), margin[:, index]
    return Assessment(
        prediction=classes[ranking[:, 0]],
        probability=mean[best],
        lower=scores.lower[best],
        upper=scores.upper[best],
        width=scores.upper[best] - scores.lower[best],
        width_margin=scores.width_margin[best],
        doubt=doubt,
        doubt_margin=doubt_margin,
        is_predicted_positive=is_positive,
        is_ambiguous=scores.lower[best] <= scores.upper[second],
        is_class_unstable=mean[best] - mean[second] < margin[best] + margin[second],
    )
