"""Fitting a model and its gate from one table, and the choice of calibration rows."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier, is_regressor

from bayestrees.data.checks import validate_option
from bayestrees.data.frames import to_frame, to_table
from bayestrees.data.labels import quote_value
from bayestrees.data.schema import Schema
from bayestrees.data.target import encode_class_target, validate_target
from bayestrees.errors import InputError
from bayestrees.gate.calibration import Calibration
from bayestrees.gate.gate import ReviewGate
from bayestrees.gate.reasons import Mask
from bayestrees.gate.scorers import BartModel, BartScorer, is_bart
from bayestrees.gate.settings import DEFAULT_CALIBRATION_SHARE, GateSettings, Rate
from bayestrees.validation.duplicates import find_duplicate_groups, hash_rounded_rows
from bayestrees.validation.splits import extract_column, plan_splits

_MAX_CALIBRATION_ROWS = 20_000  # more would barely tighten a certificate
_MAX_GROUPS_PER_ROW = 0.85  # above this, duplicates do not imply that future rows are new entities


class Holdout(NamedTuple):
    """The calibration rows, every row's group, and a message that describes the split."""

    mask: Mask
    groups: NDArray | None
    description: str


def fit_gate(
    model: Any,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    time: Any = None,
    shuffle: bool = False,
    calibration_share: float = DEFAULT_CALIBRATION_SHARE,
    exposure: Any = None,
    extra: tuple[pd.DataFrame, pd.Series] | None = None,
    random_state: int = 0,
    notify: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> ReviewGate:
    """Fit a clone of `model`, and calibrate a gate around it on held-out rows, if it needs them.

    Parameters
    ----------
    model, X, y : an estimator, a table and its target.
    groups : hold out entire groups. One value per row, or a column name, which is then no feature.
    time : hold out the latest rows. One value per row, or a column name; by default a date column.
    shuffle : hold out random rows even if there is a date column. Duplicates stay together.
    calibration_share, random_state : the fraction of rows to hold out, and the split's seed.
    exposure : for a BART count model, one value per row or a column name.
    extra : additional rows and their targets, used only for training.
    notify : called with each message about the split.
    options : as in `ReviewGate`.
    """
    fraction = validate_option(Rate, calibration_share, "calibration_share")
    if time is not None and (shuffle or groups is not None):
        raise InputError(f"Split by `time` or by `{'shuffle' if shuffle else 'groups'}`, not both.")
    has_names = isinstance(to_table(X), pd.DataFrame)
    X, groups = extract_column(to_frame(X), groups, "groups")
    time = extract_column(X, time, "time")[1]
    y, settings = validate_target(y, len(X)), GateSettings(**options)
    has_tags = hasattr(model, "__sklearn_tags__")
    classes = encode_class_target(y)[0].tolist() if has_tags and is_classifier(model) else []
    if classes or (has_tags and is_regressor(model)):
        settings = settings.resolve_for_classes(classes)  # fail before a long fit

    holdout = Holdout(np.zeros(len(X), dtype=bool), None, "")
    if settings.needs_calibration or not is_bart(model):
        holdout = select_holdout(X, fraction, groups, time, shuffle, random_state)
        _validate_holdout(holdout.mask, y if classes else None, settings.positive)
        notify(holdout.description)
    held_out, is_array = holdout.mask, exposure is not None and not isinstance(exposure, str)
    if is_array and (extra is not None or np.shape(exposure) != (len(X),)):
        raise InputError(
            f"`exposure` must name a column or, without `extra`, have shape ({len(X)},); "
            f"got an array of shape {np.shape(exposure)}."
        )
    if exposure is not None and not (isinstance(model, BartModel) and is_regressor(model)):
        raise InputError(f"`exposure` applies only to BARTRegressor; got {type(model).__name__}.")

    table, target, is_training = _append_extra_rows(X, y, held_out, extra, notify)
    features, fitted = table if has_names else table.to_numpy(), clone(model)
    if isinstance(fitted, BartModel):
        # BART drops rows of zero weight, and its messages then index rows as the table does.
        fit_params = {} if exposure is None else {"exposure": exposure}
        fitted.fit(features, target, sample_weight=is_training, **fit_params)
    else:
        fitted.fit(features[is_training], target[is_training])
    gate = ReviewGate(fitted, **options)
    if held_out.any():
        gate.calibrate(
            X[held_out] if has_names else X[held_out].to_numpy(),
            y[held_out],
            None if holdout.groups is None else holdout.groups[held_out],
            exposure=np.asarray(exposure)[held_out] if is_array else None,
        )
    elif groups is not None:
        gate.calibration_ = Calibration(check_joint=False)  # a new group is not a novelty
    last_dates = BartScorer(fitted).novelty_detector.get_last_dates() if is_bart(fitted) else {}
    for name, date in last_dates.items():
        notify(
            f"The model relies on {quote_value(name)} and cannot extrapolate a trend, so rows "
            f"dated after {date} go to review. To automate those, drop the column."
        )
    return gate


def select_holdout(
    X: pd.DataFrame,
    fraction: float,
    groups: pd.Series | None = None,
    time: pd.Series | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> Holdout:
    """Select entire `groups`, or the latest rows, or random rows. The target is never read."""
    fraction, schema = min(fraction, _MAX_CALIBRATION_ROWS / len(X)), Schema.learn(X)

    def split_rows(groups: pd.Series | None = None, time: pd.Series | None = None) -> Mask:
        plan = plan_splits(len(X), holdout=fraction, groups=groups, time=time, random_state=seed)
        return np.isin(np.arange(len(X)), plan.splits[0].test)

    def describe_latest(mask: Mask, name: Any) -> str:
        return f"Set the latest {mask.sum():,} rows by {quote_value(name)} aside for calibration."

    if groups is not None:
        mask, codes = split_rows(groups, time), pd.factorize(groups)[0]
        detail = f"{len(np.unique(codes[mask])):,} whole groups of {quote_value(groups.name)}"
        return Holdout(mask, codes, f"Set {mask.sum():,} rows aside for calibration: {detail}.")

    encoded = schema.encode(X)
    duplicates = entities = find_duplicate_groups(encoded)
    if duplicates is not None and duplicates.max() >= _MAX_GROUPS_PER_ROW * len(X):
        entities = None  # `calibrate` still counts each set of duplicates once
    if time is not None:
        mask = split_rows(time=time)
        return Holdout(mask, entities, describe_latest(mask, time.name))
    for dates in () if shuffle else _find_date_columns(schema, encoded):
        with contextlib.suppress(InputError):  # too few distinct dates
            if (mask := split_rows(time=dates)).mean() >= fraction / 2:
                hint = "If future rows are no later than these, use `shuffle=True`."
                return Holdout(mask, entities, f"{describe_latest(mask, dates.name)} {hint}")

    mask = split_rows(None if duplicates is None else pd.Series(duplicates))
    description = f"Set {mask.sum():,} rows aside for calibration."
    if duplicates is not None:
        description += (
            f" {(np.bincount(duplicates)[duplicates] > 1).sum():,} rows of the table have a "
            "duplicate or near duplicate. Duplicates stay on one side and count once."
        )
    return Holdout(mask, entities, description)


def _find_date_columns(schema: Schema, encoded: NDArray) -> list[pd.Series]:
    """Mostly complete date columns, the most recent first. A missing date sorts first."""
    columns = [
        pd.Series(values, name=column.name).fillna(-np.inf)
        for column, values in zip(schema.columns, encoded.T, strict=True)
        if column.kind == "date" and np.isnan(values).mean() < 0.5
    ]
    return sorted(columns, key=lambda dates: -dates.median())


def _validate_holdout(held_out: Mask, labels: NDArray | None, positive: Any) -> None:
    if held_out.all() or not held_out.any():
        raise InputError(
            "There are too few independent rows for training and calibration: the split has "
            f"{(~held_out).sum():,} and {held_out.sum():,}."
        )
    if labels is None:
        return
    trained = set(labels[~held_out].tolist())
    lacks_positive = positive is not None and positive not in trained
    if lacks_positive or len(trained) < 2:
        absent = positive if lacks_positive else min(set(labels.tolist()) - trained)
        raise InputError(
            f"Every {quote_value(absent)} row was held out for calibration, so none remains for "
            "training. Add rows of that class."
        )


def _append_extra_rows(
    X: pd.DataFrame,
    y: NDArray,
    held_out: Mask,
    extra: tuple[pd.DataFrame, pd.Series] | None,
    notify: Callable[[str], None],
) -> tuple[pd.DataFrame, NDArray, Mask]:
    """Return all rows, their targets, and the mask of training rows."""
    if extra is None:
        return X, y, ~held_out
    schema = Schema.learn(X)
    extra_X = schema.select(extra[0]).set_axis(X.columns, axis=1)
    extra_y = validate_target(extra[1], len(extra_X))
    hashes, extra_hashes = (hash_rounded_rows(schema.encode(rows)) for rows in (X, extra_X))
    is_leak = np.isin(extra_hashes, np.setdiff1d(hashes[held_out], hashes[~held_out]))
    if is_leak.any():
        notify(f"{is_leak.sum():,} verdict(s) are left out, as their rows are calibration rows.")
    notify(f"Added {(~is_leak).sum():,} verdict(s) to the training rows.")
    categorical = dict.fromkeys(X.select_dtypes("category").columns, "category")
    table = pd.concat([X, extra_X], ignore_index=True).astype(categorical)
    return table, np.concatenate([y, extra_y]), ~np.concatenate([held_out, is_leak])
