"""Loading a saved model or gate."""

import os
import sys
from dataclasses import replace
from typing import Any, TypedDict

from bayestrees.bart.estimators import BART, create_bart
from bayestrees.data.checks import FiniteFloat, deserialize_value
from bayestrees.gate.calibration import Calibration, ConformalScale
from bayestrees.gate.certificate import Certificate, RiskCheck
from bayestrees.gate.gate import ReviewGate
from bayestrees.gate.policies import RatePolicy, RiskControlPolicy
from bayestrees.gate.risks import Count, get_positive_class
from bayestrees.gate.settings import FiniteNonNegative, GateSettings
from bayestrees.storage.archive import reject_corruption, require
from bayestrees.storage.model import read_model


def load(path: str | os.PathLike[str]) -> BART | ReviewGate:
    """Load a model, or a gate with its model. No code in the file is executed.

    Parameters
    ----------
    path : a file written by `save`.
    """
    model, state = read_model(path, create_bart)
    if state is None:
        return model
    with reject_corruption(path):
        settings = deserialize_value(GateSettings, state["settings"], "gate")
        if "cutoff" in state["calibration"]:
            gate, calibration = _migrate_format_1(model, settings, state["calibration"])
        else:
            gate = ReviewGate(model, **vars(settings))
            calibration = deserialize_value(Calibration, state["calibration"], "gate")
        gate.calibration_, policy = calibration, calibration.policy
        certified = policy.certificate.constraints if isinstance(policy, RiskControlPolicy) else ()
        require(
            certified == gate.promises
            and getattr(policy, "rate", None) == settings.review_rate
            and bool(calibration.conformal_scale) == settings.conformal,
            "the gate's calibration does not match its settings",
        )
        return gate


class _Format1Counts(TypedDict):
    rows: Count
    eligible: Count
    accepted: Count
    errors: Count


class _Format1Calibration(TypedDict):
    cutoff: FiniteFloat | None
    stretch: FiniteNonNegative
    certificate: _Format1Counts | None


def _migrate_format_1(
    model: BART, settings: GateSettings, state: Any
) -> tuple[ReviewGate, Calibration]:
    """Format 1 has one cutoff, on a doubt that is cost-weighted only under `review_rate`."""
    saved = deserialize_value(_Format1Calibration, state, "gate")
    positive = get_positive_class(settings, getattr(model, "classes_", ()))
    gate = ReviewGate(model, **vars(replace(settings, positive=positive, relative=False)))
    cutoff, counts, threshold = saved["cutoff"], saved["certificate"], settings.decision_threshold

    def scale_cutoff(factor: float) -> Any:
        # A cutoff lies just below a routed row's doubt, and rounding must not automate that row.
        return cutoff and min(factor * cutoff * (1 - 1e-6), sys.float_info.max)

    policy: RatePolicy | RiskControlPolicy | None = None
    if settings.review_rate is not None and cutoff is not None:
        policy = RatePolicy(settings.review_rate, scale_cutoff(1 if threshold == 0.5 else 2))
    elif counts and gate.promises:
        failed = cutoff is None
        check = RiskCheck(gate.promises[0], counts["accepted"], 0 if failed else counts["errors"])
        certificate = Certificate(
            (check,), settings.confidence, not failed, **counts, closed=(failed, failed)
        )
        cutoffs = scale_cutoff(2 * (1 - threshold)), scale_cutoff(2 * threshold)
        policy = RiskControlPolicy(cutoffs, certificate, model.width_limit(settings.level))
    scale = ConformalScale(saved["stretch"]) if settings.conformal else None
    return gate, Calibration(policy, scale)
