"""Local explanations: the effect of each of a row's values on its BART prediction."""

from typing import Any

import numpy as np
import pandas as pd

from bayestrees.classic.base import format_number, format_value, validate_minimum
from bayestrees.data.frames import to_frame
from bayestrees.data.labels import to_label
from bayestrees.explain.predictor import Predictor, validate_bart

_N_DRAWS = 40
_MAX_COLUMNS = 12
_NUMERIC_REFERENCE_COUNT = 4
_CATEGORY_REFERENCE_COUNT = 8
_MAX_LABEL_LENGTH = 60
_BLOCK_CELLS = 4_000_000
_MIN_RELATIVE_EFFECT = 0.1  # of the row's largest effect; smaller ones only distract a reviewer


def driver_effects(model: Any, X: Any) -> pd.DataFrame:
    """Compute each value's effect on its row's prediction, for the 12 most influential columns.

    An effect is the prediction minus its mean with that value replaced by reference values from
    training. It is in target units, or in the probability of the second class (binary) or of the
    predicted class (multiclass). Effects are not causal, and do not sum to the prediction.

    Parameters
    ----------
    model, X : a fitted BART model, and the rows to explain, each independently of the others.
    """
    validate_bart(model)
    indices, effects, _ = _compute_effects(model, model.schema_.encode(X))
    return pd.DataFrame(effects, to_frame(X).index, [model.schema_.names[j] for j in indices])


def main_drivers(model: Any, X: Any, top: int = 3) -> pd.Series:
    """Format each row's largest `driver_effects` as text, at about the cost of a prediction.

    For example "canary_error_rate = 0.061 raises P(yes) by 0.52; hour = 3 lowers it by 0.11".

    Parameters
    ----------
    model, X : a fitted BART model, and the rows to explain, whose index the result keeps.
    top : maximum number of effects per row.
    """
    validate_bart(model)
    validate_minimum(1, top=top)
    if len(X) == 0:
        return pd.Series(index=getattr(X, "index", [])[:0], dtype=str, name="drivers")
    encoded = model.schema_.encode(X)
    indices, effects, output_labels = _compute_effects(model, encoded)
    columns = [model.schema_.columns[j] for j in indices]
    # A rare label of a free-text column is encoded as missing, so show the raw value instead.
    raw_values = np.full(effects.shape, None)
    if any(is_text := [column.is_free_text for column in columns]):
        raw_values[:, is_text] = model.schema_.select(X).iloc[:, indices[is_text]].to_numpy(object)
    texts = []
    for row, magnitudes in enumerate(np.abs(effects)):
        subject, clauses = output_labels[row], []
        order = np.argsort(-magnitudes, kind="stable")[:top]
        for j in order[magnitudes[order] > _MIN_RELATIVE_EFFECT * magnitudes.max()]:
            label = "" if pd.isna(raw_values[row, j]) else to_label(raw_values[row, j])
            value = label[:_MAX_LABEL_LENGTH] or format_value(columns[j], encoded[row, indices[j]])
            verb = "raises" if effects[row, j] > 0 else "lowers"
            amount = format_number(magnitudes[j], 2)
            clauses.append(f"{columns[j].name} = {value} {verb} {subject} by {amount}")
            subject = "it"
        texts.append("; ".join(clauses))
    return pd.Series(texts, to_frame(X).index, name="drivers")


def _compute_effects(model: Any, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return column indices, their effects (row, column), and the output explained in each row."""
    predictor = Predictor(model, _N_DRAWS)
    labels = predictor.labels if hasattr(model, "classes_") else ["the prediction"]
    ranking = np.argsort(-model.influence_, kind="stable")
    # An exposure scales every count equally, so it does not explain a row's rate.
    indices = ranking[ranking != model.posterior_.exposure_column][:_MAX_COLUMNS]
    references = [_select_reference_values(model, index) for index in indices]
    counts = np.array([len(values) for values in references])
    n_copies = counts.sum() + 1  # one per reference value, and a last one unmodified
    effects, output_labels = [], []
    block_size = max(_BLOCK_CELLS // (n_copies * max(encoded.shape[1], len(labels))), 1)
    for block in np.split(encoded, range(block_size, len(encoded), block_size)):
        copies = np.tile(block, (n_copies, 1, 1))
        copies[np.arange(n_copies - 1), :, indices.repeat(counts)] = np.concat(references)[:, None]
        means = predictor.predict_posterior_mean(copies.reshape(-1, block.shape[1]))
        outputs = np.zeros(len(block), dtype=np.intp)
        if len(labels) > 1:  # use all draws, or a near tie could differ from `predict`
            outputs = model.posterior_.predict_mean(block).argmax(axis=1)
        means = means.reshape(n_copies, len(block), -1)[:, np.arange(len(block)), outputs]
        differences = means[-1].astype(float) - means[:-1]
        effects.append(np.add.reduceat(differences, counts.cumsum() - counts).T / counts)
        output_labels += [labels[output] for output in outputs]
    return indices, np.vstack(effects), output_labels


def _select_reference_values(model: Any, index: int) -> np.ndarray:
    """Return values evenly spaced over a column's levels or training quantiles."""
    column = model.schema_.columns[index]
    features = [feature for feature in model.posterior_.design.features if feature.column == index]
    if not features:
        return np.array([column.low])
    if column.kind == "category":
        values = np.concatenate([feature.knots for feature in features])
        count = _CATEGORY_REFERENCE_COUNT
    elif features[0].n_levels:  # a constant with missing values
        return np.array([column.low, np.nan])
    else:
        values, count = features[0].knots, _NUMERIC_REFERENCE_COUNT
    return values[np.unique(((np.arange(count) + 0.5) / count * len(values)).astype(int))]
