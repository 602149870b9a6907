"""The review gate: selective prediction around a fitted model."""

import hashlib
import json
import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayestrees.data.checks import to_json_value
from bayestrees.data.frames import validate_cells
from bayestrees.errors import InputError
from bayestrees.gate.assessment import Assessment, assess_scores
from bayestrees.gate.calibration import Calibration, calibrate_gate
from bayestrees.gate.certificate import Certificate
from bayestrees.gate.policies import WidthPolicy, compute_review_reasons, has_any_reason
from bayestrees.gate.reasons import Reason, format_reasons
from bayestrees.gate.risks import RiskConstraint, build_risk_constraints, get_positive_class
from bayestrees.gate.scorers import (
    BartScorer,
    EstimatorScorer,
    Scorer,
    attach_novelty,
    has_intervals,
    is_bart,
    validate_model,
)
from bayestrees.gate.settings import GateSettings, Label, RiskKind
from bayestrees.validation.duplicates import hash_rows


def gated_predict(
    model: Any,
    X: Any,
    max_width: float | None = None,
    level: float = GateSettings.level,
    *,
    exposure: Any = None,
    **options: Any,
) -> pd.DataFrame:
    """Predict with BART, and route wide intervals, ambiguous classes and novel rows to review.

    Parameters
    ----------
    model, max_width, level, options : as in `ReviewGate`.
    X, exposure : as in `ReviewGate.predict`, which describes the result.
    """
    return ReviewGate(model, max_width, level=level, **options).predict(X, exposure=exposure)


class ReviewGate:
    """Selective prediction: a fitted model with a rule for routing rows to review.

    The rule is `max_width`, `review_rate`, or any of the three risk constraints (promises). All
    but `max_width` need `calibrate`, as do `conformal` and any model other than BART.

    Parameters
    ----------
    model : BART, a pipeline that ends in BART, or another fitted scikit-learn-style estimator.
    max_width : the widest interval to automate. BART has a default, fixed at fit time.
    review_rate : the fraction of rows to route, highest doubt first.
    max_error : the limit on the error rate among automated decisions.
    max_miss : the limit on the fraction of truly `positive` rows automated as another class.
    max_false_alarm : the limit on the fraction of the other rows automated as `positive`.
    positive : the class to detect; by default the second of two.
    confidence : the probability, over calibration sets, that the risk constraints hold.
    tolerance : in regression, the largest absolute residual that is not an error.
    relative : treat widths as fractions of the prediction, and `tolerance` as a fraction of the
        true value. Without `max_width` and `tolerance`, it defaults to True if the target is
        positive and the widths grow with it.
    threshold, false_alarm_cost, miss_cost : for two classes, the probability above which
        `positive` is predicted, or the two error costs that imply it.
    audit_rate : the fraction of automated decisions that are also sampled for review.
    conformal, level : whether to rescale regression intervals by split conformal calibration, and
        the intervals' nominal coverage.
    """

    def __init__(
        self,
        model: Any,
        max_width: float | None = None,
        *,
        review_rate: float | None = None,
        max_error: float | None = None,
        max_miss: float | None = None,
        max_false_alarm: float | None = None,
        positive: Label | None = None,
        confidence: float = GateSettings.confidence,
        tolerance: float | None = None,
        relative: bool | None = None,
        threshold: float | None = None,
        false_alarm_cost: float | None = None,
        miss_cost: float | None = None,
        audit_rate: float = GateSettings.audit_rate,
        conformal: bool = GateSettings.conformal,
        level: float = GateSettings.level,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "model")}
        self.model, self._classes = model, validate_model(model)
        self.settings = GateSettings(**options).resolve_for_classes(self._classes.tolist())
        self.calibration_: Calibration | None = None
        self._scorer: Scorer | None = BartScorer(model) if is_bart(model) else None
        if not isinstance(self._scorer, BartScorer):
            self._require_explicit_rule()
        elif not self.settings.filter_specified("relative", "max_width", "tolerance"):
            relative = self._scorer.bart.training_statistics_.relative_limit.is_default
            self.settings = replace(self.settings, relative=relative)

    @property
    def promises(self) -> tuple[RiskConstraint, ...]:
        """The risk constraints that the gate was asked to certify."""
        return build_risk_constraints(self.settings, self._classes)

    @property
    def positive(self) -> Any:
        """The positive class. None in regression and, unless specified, for multiclass."""
        return get_positive_class(self.settings, self._classes)

    @property
    def relative(self) -> bool:
        """Whether widths and the tolerance are fractions, and not in the target's units."""
        return bool(self.settings.relative)

    @property
    def width_limit(self) -> float:
        """`max_width`, or else BART's default. It applies only if there is no other rule."""
        if self.settings.max_width is not None:
            return self.settings.max_width
        return BartScorer(self.model).compute_width_limit(self.settings.level, self.relative)

    @property
    def certificate_(self) -> Certificate | None:
        """What was certified, or why nothing was. None without a risk constraint."""
        return getattr(self._get_state()[1].policy, "certificate", None)

    @property
    def fingerprint(self) -> str:
        """A short hash that identifies this fit, rule and calibration, and survives saving."""
        scorer, _ = self._get_state()
        digest = hashlib.blake2b(json.dumps(self._to_dict(), default=str).encode(), digest_size=6)
        if isinstance(scorer, BartScorer):
            digest.update(np.append(scorer.bart.influence_, scorer.bart.width_limit()).tobytes())
        return f"g{digest.hexdigest()}"  # a spreadsheet would parse some bare digests as numbers

    def calibrate(self, X: Any, y: Any = None, groups: Any = None, *, exposure: Any = None) -> Self:
        """Calibrate the rule on held-out rows that are exchangeable with future rows.

        Parameters
        ----------
        X, y : rows and targets. `review_rate` needs `y` only for a regressor without intervals.
        groups : one value per row, such as a customer. Each group counts as one observation.
        exposure : for a count model, each row's exposure.
        """
        scorer = BartScorer(self.model) if is_bart(self.model) else EstimatorScorer(self.model, X)
        self.calibration_ = calibrate_gate(scorer, self.settings, X, y, groups, exposure)
        self._scorer, self._classes = scorer, scorer.classes
        return self

    def predict(
        self, X: Any, ids: Any = None, *, exposure: Any = None, doubt: bool = False
    ) -> pd.DataFrame:
        """Return one decision for each row of `X`, with its index. Rows are independent.

        The columns are `prediction`, `probability` (of the positive class; for multiclass, of the
        predicted class), `lower`, `upper`, `width`, `review` and `reason` (comma-separated codes).

        Parameters
        ----------
        X, exposure : a table, a dict or Series for one row, or a list of those; and its exposures.
        ids : row identifiers, so that the audit samples equal rows independently.
        doubt : whether to add the column `doubt`.
        """
        decisions, rows = self.predict_with_assessment(X, ids, exposure)
        return decisions.assign(doubt=rows.doubt_bound) if doubt else decisions

    def doubt(self, X: Any, *, exposure: Any = None) -> NDArray:
        """Each row's uncertainty score, which cutoffs apply to and which orders the queue.

        Parameters
        ----------
        X, exposure : as in `predict`.
        """
        return self.predict_with_assessment(X, None, exposure)[1].doubt_bound

    def predict_with_assessment(
        self, X: Any, ids: Any = None, exposure: Any = None
    ) -> tuple[pd.DataFrame, Assessment]:
        settings, (scorer, calibration) = self.settings, self._get_state()
        scores, encoded = scorer.score_rows(X, settings.level, exposure)
        scores = attach_novelty(scorer, scores, encoded, calibration.check_joint)
        rows = reported = assess_scores(scores, scorer.classes, settings)
        if scale := calibration.conformal_scale:
            reported = assess_scores(scale.scale_intervals(scores), scorer.classes, settings)
            # Other limits were set on unscaled widths, so calibration targets must not move them.
            rows = rows if settings.max_width is None else reported
        masks = compute_review_reasons(calibration.policy or WidthPolicy(self.width_limit), rows)
        if settings.audit_rate:
            uniform = (compute_audit_hashes(encoded, ids) >> np.uint64(11)) / 2.0**53
            masks[Reason.AUDIT] = ~has_any_reason(masks) & (uniform < settings.audit_rate)
        reasons = np.sum([mask * reason for reason, mask in masks.items()], axis=0)

        lower, upper = reported.lower, reported.upper
        if not scorer.has_intervals:
            lower = upper = np.full(len(encoded), np.nan)
        columns = {
            "prediction": rows.prediction,
            **({} if rows.probability is None else {"probability": rows.probability}),
            "lower": lower,
            "upper": upper,
            "width": upper - lower,
            "review": reasons != Reason.NONE,
            "reason": format_reasons(reasons),
        }
        return pd.DataFrame(columns, index=_get_row_index(X)), rows

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write BART and its gate to one file, which `bayestrees.load` reads.

        Parameters
        ----------
        path : the file to create or replace.
        """
        from bayestrees.storage.model import write_model

        if not hasattr(self.model, "posterior_"):
            raise InputError(
                "Only a gate around a BARTRegressor or BARTClassifier can be saved; got "
                f"{type(self.model).__name__}. Persist the gate as you persist that model."
            )
        write_model(path, self.model, gate=self._to_dict())

    def __str__(self) -> str:
        if self._needs_calibration and self.calibration_ is None:
            return "A gate that is not calibrated yet."
        scorer, calibration = self._get_state()
        if calibration.policy:
            return str(calibration.policy)
        limit = self.width_limit
        if calibration.conformal_scale and self.settings.max_width is None:
            limit *= calibration.conformal_scale.factor
        width = f"{limit * 100:.3g}% of their prediction" if self.relative else f"{limit:.4g}"
        ambiguous = ", close calls" if len(scorer.classes) else ""
        novel = " and rows unlike the training rows" if scorer.novelty_detector else ""
        return f"The gate routes intervals wider than {width}{ambiguous}{novel}."

    @property
    def _needs_calibration(self) -> bool:
        return self.settings.needs_calibration or not is_bart(self.model)

    def _get_state(self) -> tuple[Scorer, Calibration]:
        if not self._needs_calibration:
            return BartScorer(self.model), self.calibration_ or Calibration()
        if self._scorer is None or self.calibration_ is None:
            raise InputError("The gate is not calibrated. Call calibrate(X, y) on held-out rows.")
        if self._scorer.is_stale:
            raise InputError("The model was refitted after calibration. Calibrate again.")
        return self._scorer, self.calibration_

    def _to_dict(self) -> dict[str, Any]:
        calibration = to_json_value(self._get_state()[1])
        return {"settings": to_json_value(self.settings), "calibration": calibration}

    def _require_explicit_rule(self) -> None:
        rules: list[str] = ["review_rate", *(RiskKind if len(self._classes) else [RiskKind.ERROR])]
        if has_intervals(self.model) or not len(self._classes):
            rules.append("max_width")
        if not self.settings.filter_specified(*rules):
            raise InputError(
                f"A gate around {type(self.model).__name__} needs `{'` or `'.join(rules)}`. Only "
                "BART has a default limit, and intervals for a probability."
            )


def compute_audit_hashes(encoded: NDArray, ids: Any = None) -> NDArray[np.uint64]:
    """Hash each row's values and id, so that any batch or process samples the same rows."""
    hashes = hash_rows(encoded)
    if ids is None:
        return hashes
    if len(ids) != len(hashes):
        raise InputError(f"Expected one of `ids` for each of {len(hashes)} rows; got {len(ids)}.")
    validate_cells(np.asarray(ids), "The id at position")
    texts = np.asarray(ids, dtype=str).astype(object)
    return pd.util.hash_array(hashes + pd.util.hash_array(texts, categorize=False))


def _get_row_index(X: Any) -> Any:
    if isinstance(X, pd.Series):
        return None if X.name is None else [X.name]
    return X.index if isinstance(X, pd.DataFrame) else None
