"""The scikit-learn estimators."""

import os
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from bayestrees.bart.diagnostics import Diagnostics, Inputs
from bayestrees.bart.fitting import FitState, TrainingStatistics
from bayestrees.bart.inclusion import build_inclusion_table
from bayestrees.bart.inference_data import to_data_tree
from bayestrees.bart.posterior import Posterior, Summary, to_class_probabilities
from bayestrees.data.frames import to_frame
from bayestrees.data.labels import quote_values
from bayestrees.data.schema import Schema
from bayestrees.data.target import (
    encode_class_target,
    to_regression_target,
    validate_target,
    validate_task,
)
from bayestrees.data.training import (
    TrainingTable,
    read_exposure_column,
    validate_exposure,
    validate_weights,
)
from bayestrees.errors import InputError, OutlierWarning
from bayestrees.families.registry import get_family_type
from bayestrees.gate.width_limits import interpolate_limit
from bayestrees.mcmc.engine import Engine, GibbsEngine
from bayestrees.mcmc.settings import BartSettings
from bayestrees.pgbart.engine import PymcEngine
from bayestrees.selection.plan import plan_fit
from bayestrees.validation import intervals

if TYPE_CHECKING:
    from xarray import DataTree

_ENGINES: dict[str, type[Engine]] = {"gibbs": GibbsEngine, "pymc": PymcEngine}


class BART(BaseEstimator):
    """The base class of the regressor and the classifier.

    Parameters
    ----------
    engine : "gibbs", our own sampler, or "pymc", which is pymc-bart.
    family : a regression's likelihood: "normal", "student", "positive", "count" or "hurdle".
        "auto" selects one from the training rows; `family_reason_` says why.
    n_trees : soft trees in the sum; None leaves it to the engine.
    chains : independent Markov chains. None is 4, and more if a large fit needs them to be steady.
    warmup, draws : sweeps that a chain discards, then keeps. With `draws=None` the chains run
        until they converge, or are steady where that would be slow, and are thinned as they go.
    soft, sparse : smooth splits, and a Dirichlet prior that favours few columns. Both are on
        unless set to False; with both off this is the BART of Chipman et al. (2010).
    deep : whether the sum also has deep oblivious trees. By default it has them if it is `soft`
        and a trial during the warm-up finds that they explain something.
    varying_noise : whether variance trees make a regression heteroscedastic; by default, if `soft`.
    budget : the maximum work with `draws=None`, as a multiple of the default.
    n_jobs : threads; None uses every core. It never changes a result.
    progress : whether to show a progress bar; None shows one on a terminal.
    random_state : seed.
    """

    schema_: Schema
    posterior_: Posterior
    classes_: np.ndarray

    def __init__(
        self,
        *,
        engine: str = "gibbs",
        family: str = "auto",
        n_trees: int | None = None,
        chains: int | None = None,
        warmup: int | None = None,
        draws: int | None = None,
        soft: bool | None = None,
        sparse: bool | None = None,
        deep: bool | None = None,
        varying_noise: bool | None = None,
        budget: float = 1.0,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.engine = engine
        self.family = family
        self.n_trees = n_trees
        self.chains = chains
        self.warmup = warmup
        self.draws = draws
        self.soft = soft
        self.sparse = sparse
        self.deep = deep
        self.varying_noise = varying_noise
        self.budget = budget
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any, exposure: Any = None) -> Self:
        parameters = self.get_params()
        seed = check_random_state(parameters.pop("random_state")).randint(2**31)
        settings, frame = BartSettings(**parameters), to_frame(X)
        y, weights = validate_target(y, len(frame)), validate_weights(sample_weight, len(frame))
        positions = np.flatnonzero(weights)
        classes, target = self._learn_target(y, positions, exposure is not None)
        frame = frame if len(positions) == len(frame) else frame.iloc[positions]
        schema = Schema.learn(frame)
        if len(frame) == 1:
            raise InputError("Expected at least 2 rows in `X`; got 1 sample.")
        n_classes = 0 if classes is None else len(classes)
        table = TrainingTable(schema, schema.encode(frame), target, weights[positions], n_classes)
        if exposure is not None:
            table, positions = table.attach_exposure(exposure, positions, len(weights))
        plan = plan_fit(table, settings, positions)
        if plan.reason.outlier_positions:
            warnings.warn(plan.reason.format(), OutlierWarning, stacklevel=3)
        state = FitState(table, plan, _ENGINES[settings.engine], seed)
        return self.set_fitted_state(schema, state.posterior, classes, state)

    def _learn_target(
        self, y: np.ndarray, positions: np.ndarray, has_exposure: bool
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """The classes, if any, and the numeric target at `positions`."""
        raise NotImplementedError

    def resume(self) -> Self:
        """Continue the same chains, for at least half as long again and at most another budget."""
        if not isinstance(state := self.training_statistics_, FitState):
            raise InputError("A model file holds no training rows, so it cannot be resumed.")
        state.sample_posterior()
        self.posterior_ = state.posterior
        return self

    def set_fitted_state(
        self,
        schema: Schema,
        posterior: Posterior,
        classes: np.ndarray | None,
        statistics: FitState | TrainingStatistics,
    ) -> Self:
        """From `fit` or from a model file."""
        self.schema_, self.posterior_, self._statistics = schema, posterior, statistics
        self.n_features_in_ = len(schema.columns)
        if schema.named:
            self.feature_names_in_ = np.array(schema.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        if classes is not None:
            self.classes_ = classes
        return self

    def predict_summary(
        self, X: Any, level: float = 0.9, kind: str = "credible", exposure: Any = None
    ) -> Summary:
        """The posterior mean, an interval, and their Monte Carlo errors.

        Parameters
        ----------
        X, level, kind, exposure : as for `predict_interval`.
        """
        encoded, exposure = self._encode_inputs(X, exposure)
        return self.posterior_.summarize_rows(encoded, level, kind, exposure)

    def predict_interval(
        self, X: Any, level: float = 0.9, kind: str = "credible", exposure: Any = None
    ) -> np.ndarray:
        """Equal-tailed intervals: (row, 2), or (row, class, 2) beyond two classes.

        Parameters
        ----------
        X : the rows to predict.
        level : the probability inside the interval.
        kind : "credible" is for the mean of y, or for a class's probability (of two classes,
            `classes_[1]`). In regression, "predictive" is for one new observation of y.
        exposure : for a count: a number, an array or a column's name.
        """
        summary = self.predict_summary(X, level, kind, exposure)
        return np.stack([summary.lower, summary.upper], axis=-1)

    def predict_draws(self, X: Any, kind: str = "credible", exposure: Any = None) -> np.ndarray:
        """(chain, draw, row): the mean of y or a probability, with a class axis beyond two classes.

        Parameters
        ----------
        X, exposure : as for `predict_interval`.
        kind : "predictive" samples an outcome, or a class, for each draw instead.
        """
        intervals.validate_kind(kind)
        inputs = self._encode_inputs(X, exposure)
        if kind == "credible":
            return self.posterior_.predict_draws(*inputs)
        outcomes = self.posterior_.sample_outcomes(*inputs)
        return self.classes_[outcomes.astype(np.intp)] if is_classifier(self) else outcomes

    @property
    def exposure_column_(self) -> str | None:
        """The column of X that holds the exposure, if `fit` was given its name."""
        check_is_fitted(self)
        index = self.posterior_.exposure_column
        return None if index is None else self.schema_.names[index]

    @property
    def training_statistics_(self) -> FitState | TrainingStatistics:
        check_is_fitted(self)
        return self._statistics

    @property
    def diagnostics_(self) -> Diagnostics:
        """Whether the chains converged or are steady, and the metrics behind that."""
        return self.training_statistics_.diagnostics

    @property
    def influence_(self) -> np.ndarray:
        """How far predictions move with each column, in sds of y or on the probit scale."""
        return self.training_statistics_.effects.influence

    @property
    def inclusion_(self) -> pd.DataFrame:
        """By column: `rate` of being split on at all, and `share` of splits, `lower` to `upper`."""
        check_is_fitted(self)
        return build_inclusion_table(self.posterior_, self.schema_.names)

    @property
    def gated_kind(self) -> str:
        check_is_fitted(self)
        return self.posterior_.gated_kind

    def width_limit(self, level: float = 0.9, kind: str | None = None) -> float:
        """The default limit on an interval's width for review, set by the training rows.

        Parameters
        ----------
        level, kind : as for `predict_interval`. None is "predictive" in regression.
        """
        kind = kind or self.gated_kind
        intervals.validate_interval(level, kind, is_classifier(self))
        limits = self.training_statistics_.width_limits[intervals.INTERVAL_KINDS.index(kind)]
        return interpolate_limit(limits, level)

    def to_arviz(
        self, X: Any = None, y: Any = None, *, exposure: Any = None, log_likelihood: bool = True
    ) -> DataTree:
        """Draws for ArviZ: the family's parameters, and the predictions at up to 200 rows.

        Parameters
        ----------
        X, y, exposure : the rows; by default the training rows, which a loaded model lacks.
        log_likelihood : whether to add every row's log likelihood and posterior predictive draws.
        """
        statistics, classes = self.training_statistics_, getattr(self, "classes_", ())
        table = statistics.table if isinstance(statistics, FitState) else None
        if X is not None:
            encoded, exposure = self._encode_inputs(X, exposure)
            target, weights = self._encode_target(y, len(encoded)), np.ones(len(encoded))
            table = TrainingTable(self.schema_, encoded, target, weights, len(classes), exposure)
        return to_data_tree(self.posterior_, table, classes, log_likelihood)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which `bayestrees.load` reads.

        Parameters
        ----------
        path : the file, which is replaced atomically.
        """
        from bayestrees.storage.model import write_model

        check_is_fitted(self)
        write_model(path, self)

    def _encode_inputs(self, X: Any, exposure: Any) -> Inputs:
        column = self.exposure_column_
        encoded, family = self.schema_.encode(X, type(self).__name__), self.posterior_.family
        if exposure is not None and not family.takes_exposure:
            raise InputError(f"Expected the count family for an `exposure`; got {family.name}.")
        if exposure is not None and not isinstance(exposure, str):
            return encoded, validate_exposure(exposure, len(encoded))
        if column := exposure or column:
            return encoded, read_exposure_column(self.schema_, encoded, column)[1]
        return encoded, None

    def _encode_target(self, y: Any, n_rows: int) -> np.ndarray:
        if not is_classifier(self):
            return to_regression_target(y, n_rows)
        labels = validate_target(y, n_rows)
        codes = pd.Index(self.classes_).get_indexer(labels)
        if (codes < 0).any():
            raise InputError(
                f"Expected `y` to hold the classes {quote_values(self.classes_)}; "
                f"got {quote_values(pd.unique(labels[codes < 0]))}."
            )
        return codes


class BARTRegressor(RegressorMixin, BART):
    """Bayesian additive regression trees for a numeric target. See `BART` for the parameters."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> Self:
        """Sample the posterior.

        Parameters
        ----------
        X, y : the training table, and its target.
        sample_weight : frequency weights: a row of weight 2 counts as that row seen twice.
        exposure : the time or size that each count is for: an array, or the name of a column of
            X, which predictions then read too.
        """
        return self._fit(X, y, sample_weight, exposure)

    def predict(self, X: Any, exposure: Any = None) -> np.ndarray:
        """The posterior mean of y. With no exposure, a count's is for an exposure of 1.

        Parameters
        ----------
        X, exposure : as for `predict_interval`.
        """
        inputs = self._encode_inputs(X, exposure)
        return self.posterior_.predict_mean(*inputs)

    def predict_quantiles(self, X: Any, quantiles: Any, exposure: Any = None) -> np.ndarray:
        """(row, quantile): quantiles of the posterior predictive distribution.

        Parameters
        ----------
        X, exposure : as for `predict_interval`.
        quantiles : probabilities between 0 and 1.
        """
        probabilities = np.atleast_1d(quantiles).tolist()
        for probability in probabilities or [None]:
            intervals.validate_level(probability, "quantiles")
        encoded, exposure = self._encode_inputs(X, exposure)
        return self.posterior_.predict_quantiles(encoded, probabilities, exposure)

    @property
    def family_(self) -> str:
        """The name of the likelihood that was fitted."""
        check_is_fitted(self)
        return self.posterior_.family.name

    @property
    def family_reason_(self) -> str:
        """Which family was fitted and why, and the positions of any outliers in y."""
        return self.training_statistics_.family_reason.format()

    def _learn_target(
        self, y: np.ndarray, positions: np.ndarray, has_exposure: bool
    ) -> tuple[np.ndarray | None, np.ndarray]:
        target = to_regression_target(y)
        if family_type := get_family_type(self.family, has_exposure):
            masked = np.ones(len(target))  # every family accepts 1, so rows of weight 0 pass
            masked[positions] = target[positions]
            family_type.validate_target(masked)
        return None, target[positions]


class BARTClassifier(ClassifierMixin, BART):
    """BART for two or more classes. See `BART` for the parameters."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Sample the posterior.

        Parameters
        ----------
        X, y : the training table, and its class labels.
        sample_weight : frequency weights: a row of weight 2 counts as that row seen twice.
        """
        return self._fit(X, y, sample_weight)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(row, class): posterior mean probabilities, in the order of `classes_`.

        Parameters
        ----------
        X : the rows to predict.
        """
        inputs = self._encode_inputs(X, None)
        return to_class_probabilities(self.posterior_.predict_mean(*inputs))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class.

        Parameters
        ----------
        X : the rows to predict.
        """
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def _learn_target(
        self, y: np.ndarray, positions: np.ndarray, has_exposure: bool
    ) -> tuple[np.ndarray | None, np.ndarray]:
        if self.varying_noise:
            raise InputError("`varying_noise` is for regression: expected None or False; got True.")
        if self.family != "auto":
            raise InputError(f"`family` is for regression: expected 'auto'; got {self.family!r}.")
        return encode_class_target(y[positions])


def create_bart(task: str, **parameters: Any) -> BARTRegressor | BARTClassifier:
    """An unfitted estimator for "regression" or "classification"."""
    return (BARTRegressor if validate_task(task) == "regression" else BARTClassifier)(**parameters)
