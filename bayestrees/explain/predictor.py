"""A common prediction interface for BART and the classic models."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bayestrees.classic.base import TableModel
from bayestrees.errors import InputError


class Predictor:
    """Evaluates a model on encoded rows, with about `n_draws` of its posterior draws.

    The outputs, named by `labels`, are the prediction in regression, the probability of the second
    class in binary classification, and otherwise the probability of each class.
    """

    def __init__(self, model: Any, n_draws: int) -> None:
        check_is_fitted(model)
        self.is_bayesian = hasattr(model, "posterior_")
        if not (self.is_bayesian or isinstance(model, TableModel)):
            raise InputError(
                "Expected a BART model, or one from `make_model` or `wrap_estimator`; "
                f"got {type(model).__name__}."
            )
        self._model = model.posterior_.thin_draws(n_draws) if self.is_bayesian else model
        labels = [f"P({label})" for label in getattr(model, "classes_", [])] or ["prediction"]
        self.labels = labels[1:] if len(labels) == 2 else labels

    def predict_draws(self, encoded: np.ndarray) -> np.ndarray:
        """Return shape (draw, row, output). A model without a posterior has one draw."""
        if self.is_bayesian:
            return self._model.predict_draws(encoded).reshape(-1, len(encoded), len(self.labels))
        outputs = self._model.predict_outputs(self._model.expand_encoded(encoded))
        return outputs[None, :, -len(self.labels) :]

    def predict_posterior_mean(self, encoded: np.ndarray) -> np.ndarray:
        return self._model.predict_mean(encoded).reshape(len(encoded), -1)


def validate_bart(model: Any, name: str = "model") -> None:
    check_is_fitted(model)
    if not hasattr(model, "posterior_"):
        raise InputError(f"Expected a fitted BART model as `{name}`; got {type(model).__name__}.")


def sample_rows(n_rows: int, max_rows: int, random_state: int | None) -> np.ndarray:
    """Return up to `max_rows` row indices, in random order."""
    return np.random.default_rng(random_state).choice(n_rows, min(max_rows, n_rows), replace=False)
