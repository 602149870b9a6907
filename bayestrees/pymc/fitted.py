"""A sampled term, or a model's outcome, as a fitted estimator for explanations and gates."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pymc as pm
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from bayestrees.bart.diagnostics import Diagnostics
from bayestrees.bart.inclusion import REFERENCE_ROWS, build_inclusion_table, compute_column_effects
from bayestrees.bart.posterior import Posterior, Summary, to_class_probabilities
from bayestrees.data.design import Design
from bayestrees.data.frames import to_frame
from bayestrees.data.schema import Schema
from bayestrees.data.training import get_spaced_indices
from bayestrees.errors import InputError
from bayestrees.families.base import BlockDraws, Family
from bayestrees.mcmc.diagnostics import MONITORED_ROWS
from bayestrees.mcmc.engine import SamplingResult
from bayestrees.pymc.forward import ForwardSampler, RowInputs
from bayestrees.pymc.packing import LocationScale, unpack_draw
from bayestrees.pymc.term import TermTable
from bayestrees.terms.registry import PredictorDraws
from bayestrees.validation.intervals import validate_interval

_BLOCK_ROWS = 4000


def _reject_call(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "This estimator represents part of a PyMC model. Sample or score it with PyMC."
    )


@dataclass(frozen=True)
class EmpiricalFamily(Family):
    """The likelihood stays in PyMC. Only draws, of a mean and of an outcome, are known here."""

    name = "pymc"

    prior: LocationScale
    outcome_name: str = "mean"  # a term has no noise, so it is its own outcome

    build_likelihoods = compute_log_density = _reject_call

    @property
    def units(self) -> tuple[float, float]:
        return self.prior

    def compute_mean(self, draws: BlockDraws) -> np.ndarray:
        return draws["mean"]

    def compute_variance(self, draws: BlockDraws) -> np.ndarray:
        return np.square(draws[self.outcome_name] - draws["mean"])

    def compute_quantile(self, draws: BlockDraws, probability: np.ndarray | float) -> np.ndarray:
        return np.quantile(self.sample_outcomes(draws), probability, axis=0, method="inverted_cdf")

    def sample_outcomes(self, draws: BlockDraws, rng: Any = None) -> np.ndarray:
        return self.prior.mean + self.prior.scale * draws[self.outcome_name].astype(np.float64)


class PymcEstimator(BaseEstimator):
    """An estimator that PyMC has fitted."""

    schema_: Schema
    fit = _reject_call  # scikit-learn recognizes an estimator by this name

    def predict_summary(self, X: Any, level: float = 0.9, kind: str = "credible") -> Summary:
        """The posterior mean, an interval, and their Monte Carlo errors."""
        raise NotImplementedError

    def predict_interval(self, X: Any, level: float = 0.9, kind: str = "credible") -> np.ndarray:
        """(row, 2), or (row, class, 2) beyond two classes."""
        summary = self.predict_summary(X, level, kind)
        return np.stack([summary.lower, summary.upper], axis=-1)


class FittedTerm(RegressorMixin, PymcEstimator):
    """The result of `fitted_term`. It predicts the term itself, on the term's own scale."""

    posterior_: Posterior
    diagnostics_: Diagnostics
    inclusion_: pd.DataFrame
    influence_: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        """The term's posterior mean."""
        return self.posterior_.predict_mean(self.schema_.encode(X))

    def predict_draws(self, X: Any) -> np.ndarray:
        """(chain, draw, row), in the order of PyMC's draws."""
        return self.posterior_.predict_draws(self.schema_.encode(X))

    def predict_summary(self, X: Any, level: float = 0.9, kind: str = "credible") -> Summary:
        return self.posterior_.summarize_rows(self.schema_.encode(X), level, kind)


def fitted_term(data: Any, name: str, *, centred: bool = False) -> FittedTerm:
    """A sampled term as an estimator, which `bayestrees.explain` accepts. It needs no model.

    It has `inclusion_`, `diagnostics_`, `predict`, `predict_interval` and `predict_draws`.

    Parameters
    ----------
    data : what `pm.sample` returned.
    name : the term's name.
    centred : whether to subtract each draw's mean over the training rows, which the data do not
        identify beside an intercept.
    """
    table, rows_name = TermTable.load(data, name)
    if f"{name}_trees" not in data["posterior"]:
        raise InputError(f"The draws hold no '{name}_trees'. List it in pm.sample's `var_names`.")
    if rows_name not in data["constant_data"]:
        raise InputError(f"The rows of {name!r} were not stored. Give BART a table or pm.Data.")
    encoded = table.from_data(data["constant_data"][rows_name].to_numpy())
    draws = data["posterior"].to_dataset().transpose("chain", "draw", ...)
    posterior = _unpack_posterior(draws[f"{name}_trees"].to_numpy(), table)
    reference = encoded[get_spaced_indices(len(encoded), REFERENCE_ROWS)]
    centered, intercept = _center_posterior(posterior, reference)
    # Diagnosed separately, since an unidentified intercept would hide how the rest mixes.
    scalars = {key: values.to_numpy().ravel() for key, values in draws.items() if values.ndim == 2}
    monitored = get_spaced_indices(len(encoded), MONITORED_ROWS)
    n_sweeps = data["sample_stats"]["bart_sweeps"].max() if "sample_stats" in data else 0
    term = FittedTerm()
    term.diagnostics_ = Diagnostics.from_posterior(
        replace(centered, parameters=scalars | {f"{name}_level": intercept}),
        (encoded[monitored], None),
        [f"{name}[{row}]" for row in monitored],
        SamplingResult([], posterior.n_chains, posterior.n_trees, int(n_sweeps), {}),
        can_resume=False,
    )
    term.schema_, term.posterior_ = table.schema, centered if centred else posterior
    term.inclusion_ = build_inclusion_table(posterior, table.schema.names)
    term.influence_ = compute_column_effects(posterior, reference).influence
    return term


def _unpack_posterior(packed: np.ndarray, table: TermTable) -> Posterior:
    vectors = packed.reshape(-1, packed.shape[-1])
    unpacked = (unpack_draw(vector, table.checksum, table.design) for vector in vectors)
    draws, priors, n_trees = zip(*unpacked, strict=True)
    if len(set(priors)) > 1:
        raise InputError(f"Expected draws from one prior; got {len(set(priors))} different priors.")
    predictors = {"mean": PredictorDraws.concatenate(draws)}
    return Posterior(
        table.design, EmpiricalFamily(priors[0]), len(packed), n_trees[0], predictors, {}
    )


def _center_posterior(posterior: Posterior, encoded: np.ndarray) -> tuple[Posterior, np.ndarray]:
    predictor, features = posterior.predictors["mean"], posterior.design.build_matrix(encoded)
    intercept = predictor.evaluate(features)[:, : len(encoded)].mean(axis=1)
    trees = replace(predictor.trees, offsets=predictor.trees.offsets - intercept)
    predictors = {"mean": replace(predictor, terms=(trees, *predictor.terms[1:]))}
    family = EmpiricalFamily(LocationScale(0.0, posterior.family.units[1]))
    return replace(posterior, family=family, predictors=predictors), intercept


class _FittedOutcome(PymcEstimator):
    _sampler: ForwardSampler

    def predict_summary(self, X: Any, level: float = 0.9, kind: str = "credible") -> Summary:
        sampler, frame = self._sampler, to_frame(X)
        validate_interval(level, kind, bool(sampler.n_classes))
        if kind == "credible" and not sampler.has_mean:
            raise InputError("PyMC knows no mean for this outcome: use `kind='predictive'`.")
        family = EmpiricalFamily(LocationScale(0.0, 1.0), "outcome")
        summarizer, summaries = Posterior(Design(0, ()), family, sampler.n_chains, 0, {}, {}), []
        for start in range(0, len(frame), _BLOCK_ROWS):
            outputs = sampler(frame.iloc[start : start + _BLOCK_ROWS])
            draws = BlockDraws({"mean": outputs[0], "outcome": outputs[-1]}.__getitem__, {})
            summaries.append(summarizer.summarize_block(draws, level, kind))
        return Summary(*map(np.concatenate, zip(*summaries, strict=True)))


class OutcomeRegressor(RegressorMixin, _FittedOutcome):
    """The result of `fitted_outcome` for a numeric outcome."""

    def predict(self, X: Any) -> np.ndarray:
        """The posterior mean of the outcome."""
        return self.predict_summary(X, kind="predictive").mean


class OutcomeClassifier(ClassifierMixin, _FittedOutcome):
    """The result of `fitted_outcome` for a Bernoulli, categorical or ordered outcome."""

    classes_: np.ndarray

    def predict_proba(self, X: Any) -> np.ndarray:
        """(row, class): posterior mean probabilities, in the order of `classes_`."""
        return to_class_probabilities(self.predict_summary(X).mean)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


def fitted_outcome(
    data: Any,
    name: str,
    *,
    inputs: RowInputs | None = None,
    classes: Any = None,
    model: pm.Model | None = None,
) -> OutcomeRegressor | OutcomeClassifier:
    """An estimator that predicts the variable `name` from a frame, using up to 1,000 draws.

    Parameters
    ----------
    data : what `pm.sample` returned.
    name : an observed variable, or a deterministic one with a value for each row.
    inputs : for each `pm.Data` that has a value for each row, such as an exposure or a group
        index, the column that holds it or a function of the frame. Terms find their own columns.
    classes : labels for the outcomes 0, 1, and so on.
    model : by default, that of the `with` block.
    """
    sampler = ForwardSampler(pm.modelcontext(model), data, name, inputs or {})
    if classes is not None and len(set(classes)) != sampler.n_classes:
        raise InputError(f"Expected {sampler.n_classes} `classes` for {name!r}; got {classes!r}.")
    fitted = OutcomeClassifier() if sampler.n_classes else OutcomeRegressor()
    if isinstance(fitted, OutcomeClassifier):
        fitted.classes_ = np.arange(sampler.n_classes) if classes is None else np.asarray(classes)
    fitted._sampler, fitted.schema_ = sampler, sampler.sites[0].function.table.schema
    return fitted
