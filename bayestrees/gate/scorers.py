"""Adapters that score rows with BART, or with any scikit-learn-style estimator."""

import copy
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from bayestrees.data.frames import extract_records, to_frame, to_table
from bayestrees.data.schema import Schema
from bayestrees.errors import InputError
from bayestrees.gate.assessment import Scores
from bayestrees.gate.novelty import NoveltyDetector
from bayestrees.gate.reasons import Mask

_RESIDUAL_FRACTION = 1 / 3  # of the calibration rows; the rest scale the intervals and certify
_MIN_RESIDUAL_ROWS = 10


@runtime_checkable
class BartModel(Protocol):
    """The members that identify BART, fitted or not. Fitting adds `posterior_` and `schema_`."""

    @property
    def influence_(self) -> NDArray: ...
    @property
    def training_statistics_(self) -> Any: ...
    def width_limit(self, level: float = ...) -> float: ...
    def predict_summary(self, X: Any, level: float, kind: Any) -> Any: ...
    def fit(self, X: Any, y: Any, sample_weight: Any = ...) -> Any: ...


class BartScorer:
    """Scores with BART, alone or as the final step of a pipeline."""

    has_intervals = True

    def __init__(self, model: Any) -> None:
        self.model, self.bart = model, _get_final_step(model)
        self.classes, self._posterior = _get_classes(self.bart), self.bart.posterior_

    @property
    def is_stale(self) -> bool:
        """Whether the model was refitted after this scorer was created."""
        return _get_final_step(self.model).posterior_ is not self._posterior

    @property
    def novelty_detector(self) -> NoveltyDetector:
        return self.bart.training_statistics_.novelty_detector

    def score_training_rows(self, level: float) -> Scores | None:
        """Score a sample of the training rows; None for a model loaded from a file."""
        summary = self.bart.training_statistics_.summarize_reference(level)
        return None if summary is None else Scores.from_summary(summary)

    def compute_width_limit(self, level: float, relative: bool) -> float:
        """The default limit, in the target's units or as a fraction of the prediction."""
        if not relative:
            return self.bart.width_limit(level)
        if not (fraction := self.bart.training_statistics_.relative_limit.fraction):
            raise InputError(
                "This model has no default limit for `relative=True`, which needs a strictly "
                "positive target. Specify `max_width` too."
            )
        return fraction * self.bart.width_limit(level) / (self.bart.width_limit(0.9) or 1.0)

    def score_rows(self, X: Any, level: float, exposure: Any) -> tuple[Scores, NDArray]:
        """Return the scores and the encoded rows."""
        step = self.model
        while isinstance(step, Pipeline):
            if len(step) > 1:
                X = step[:-1].transform(_convert_records(X))
            step = step[-1]
        return _score_posterior(self.bart, X, level, exposure), self.bart.schema_.encode(X)


class EstimatorScorer:
    """Scores with a copy of any other model, so that refitting the original changes nothing."""

    is_stale, novelty_detector = False, None

    def __init__(self, model: Any, X: Any) -> None:
        self.model, self.classes = copy.deepcopy(model), _get_classes(model)
        self.has_intervals = has_intervals(model)
        self._residual_model: Any = None
        table = to_table(_convert_records(X))
        self._schema = Schema.learn(table)
        self._dtypes = table.dtypes if isinstance(table, pd.DataFrame) else None

    def score_training_rows(self, level: float) -> None:
        """The rows are unavailable, and most models are overconfident on them."""

    def score_rows(self, X: Any, level: float, exposure: Any) -> tuple[Scores, NDArray]:
        """Return the scores and the encoded rows."""
        model, encoded, X = self.model, self._schema.encode(X), self._align_columns(X)
        if hasattr(model, "predict_summary"):
            return _score_posterior(model, X, level, exposure), encoded
        if exposure is not None:
            raise InputError(f"`exposure` applies only to BART; got {type(model).__name__}.")
        if len(self.classes):
            return Scores.from_predictions(_predict_probabilities(model, X)), encoded
        mean = np.asarray(model.predict(X), dtype=np.float64)
        if mean.size != len(encoded):
            raise InputError(f"Expected one prediction for each row; got shape {mean.shape}.")
        if self._residual_model is not None:
            return self.predict_intervals(mean.ravel(), encoded), encoded
        bounds = np.transpose(model.predict_interval(X, level)) if self.has_intervals else ()
        return Scores.from_predictions(mean.ravel(), *bounds), encoded

    def fit_intervals(self, mean: NDArray, encoded: NDArray, y: NDArray, units: NDArray) -> Mask:
        """Fit a model of the absolute residual to a random subset of `units`; return its mask."""
        from sklearn.ensemble import ExtraTreesRegressor

        from bayestrees.classic.residuals import ResidualScaleModel

        n_units = units.max() + 1
        rows = np.random.default_rng(1).permutation(n_units)[units] < _RESIDUAL_FRACTION * n_units
        if (n_rows := int(rows.sum())) < _MIN_RESIDUAL_ROWS:
            raise InputError(
                f"Expected at least {_MIN_RESIDUAL_ROWS / _RESIDUAL_FRACTION:.0f} calibration rows "
                f"or groups for a regressor without intervals; got {n_units}."
            )
        leaf_size = max(5, round(n_rows**0.5 / 2))
        forest = ExtraTreesRegressor(50, min_samples_leaf=leaf_size, random_state=0)
        model = ResidualScaleModel(forest, max_magnitude=1e30)  # the trees cast to float32
        self._residual_model = model.fit(encoded[rows], mean[rows], y[rows])
        self.has_intervals = True
        return rows

    def predict_intervals(self, mean: NDArray, encoded: NDArray) -> Scores:
        scale = self._residual_model.predict(encoded, mean)
        return Scores.from_predictions(mean, mean - scale, mean + scale)

    def _align_columns(self, X: Any) -> Any:
        """Give frames and dicts the columns and dtypes of the calibration rows."""
        if self._dtypes is None or not (isinstance(X, pd.DataFrame | dict) or extract_records(X)):
            return X
        frame = self._schema.select(X).set_axis(self._dtypes.index, axis=1)
        for name, dtype in self._dtypes[self._dtypes != frame.dtypes].items():
            if dtype.kind in "iufb":
                frame[name] = pd.to_numeric(frame[name])
            else:
                frame[name] = frame[name].astype("category" if dtype == "category" else dtype)
        return frame


type Scorer = BartScorer | EstimatorScorer


def is_bart(model: Any) -> bool:
    """Whether `model` is BART, or a pipeline that ends in BART."""
    return isinstance(_get_final_step(model), BartModel)


def has_intervals(model: Any) -> bool:
    is_interval_regressor = hasattr(model, "predict_interval") and not len(_get_classes(model))
    return is_bart(model) or hasattr(model, "predict_summary") or is_interval_regressor


def attach_novelty(scorer: Scorer, scores: Scores, encoded: NDArray, check_joint: bool) -> Scores:
    """Add the novelty reasons to `scores`, if the model has a novelty detector."""
    if not (detector := scorer.novelty_detector):
        return scores
    return replace(scores, novelty=detector.detect_novelty(encoded, check_joint))


def validate_model(model: Any) -> NDArray:
    """Reject a model that a gate cannot use. Return its classes, which are empty in regression."""
    name = getattr(model, "__name__", type(model).__name__)
    if isinstance(model, type) or not hasattr(model, "predict"):
        raise InputError(f"Expected a fitted model instance with a predict method; got {name}.")
    try:
        if hasattr(model, "is_fitted"):  # CatBoost
            is_fitted = model.is_fitted()
        else:
            is_estimator = hasattr(model, "__sklearn_tags__") and hasattr(model, "fit")
            is_fitted = not is_estimator or check_is_fitted(model) is None
    except NotFittedError:
        is_fitted = False
    if not is_fitted:
        raise InputError(f"Expected a fitted model; this {name} is not fitted yet.")
    classes = _get_classes(model)
    if len(classes) == 1 or classes.ndim != 1:
        raise InputError(f"Expected a 1-D {name}.classes_ of size >= 2; got {classes.shape}.")
    has_scores = hasattr(model, "predict_proba") or hasattr(model, "decision_function")
    if len(classes) and not has_scores:
        raise InputError(f"Expected predict_proba or decision_function; {name} has neither.")
    return classes


def _get_final_step(model: Any) -> Any:
    return _get_final_step(model[-1]) if isinstance(model, Pipeline) else model


def _get_classes(model: Any) -> NDArray:
    classes = getattr(model, "classes_", None)
    return np.asarray(() if classes is None else classes)


def _convert_records(X: Any) -> Any:
    return X if extract_records(X) is None else to_frame(X).infer_objects()


def _score_posterior(model: Any, X: Any, level: float, exposure: Any) -> Scores:
    kind = "credible" if len(_get_classes(model)) else "predictive"
    options = {} if exposure is None else {"exposure": exposure}
    return Scores.from_summary(model.predict_summary(X, level, kind, **options))


def _predict_probabilities(model: Any, X: Any) -> NDArray:
    """Fall back on decision scores, because certification needs only a ranking."""
    if hasattr(model, "predict_proba"):
        probabilities = np.asarray(model.predict_proba(X), dtype=np.float64)
        return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    margins = model.decision_function(X)
    return expit(margins) if margins.ndim == 1 else softmax(margins, axis=1)
