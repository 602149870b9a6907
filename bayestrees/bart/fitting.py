"""The state of a fit: its rows, its engine, and the statistics measured on those rows."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from bayestrees.bart.diagnostics import (
    Diagnostics,
    collect_monitored_draws,
    compute_chain_error,
    format_advice,
)
from bayestrees.bart.inclusion import REFERENCE_ROWS, ColumnEffects, compute_column_effects
from bayestrees.bart.posterior import Posterior, Summary
from bayestrees.data.dataset import Dataset
from bayestrees.data.training import TrainingTable
from bayestrees.families.base import BlockDraws
from bayestrees.gate.novelty import NoveltyDetector, compute_column_weights
from bayestrees.gate.width_limits import (
    LEVELS,
    RelativeLimit,
    compute_relative_limit,
    compute_width_limit,
)
from bayestrees.mcmc.diagnostics import MONITORED_ROWS, compute_r_hat_and_ess, estimate_length_ratio
from bayestrees.mcmc.engine import Engine, SamplingResult
from bayestrees.mcmc.stopping import MARGIN, RequiredLengthRatio
from bayestrees.selection.corrections import calibrate_intercept, calibrate_temperature
from bayestrees.selection.plan import FamilyReason, FitPlan
from bayestrees.validation.intervals import INTERVAL_KINDS

_SHORT_CHAINS, _SHORT_WARMUP, _SHORT_DRAWS = 2, 200, 64  # the most, for a fit that holds rows out


class TrainingStatistics(NamedTuple):
    """What a loaded model has in place of its `FitState`, which holds the training rows."""

    diagnostics: Diagnostics
    width_limits: np.ndarray  # (interval kind, level); a classifier has credible intervals only
    effects: ColumnEffects
    novelty_detector: NoveltyDetector
    relative_limit: RelativeLimit
    family_reason: FamilyReason

    def summarize_reference(self, level: float) -> None:
        """A model file holds no training rows."""


class FitState:
    """Samples on construction. The `TrainingStatistics` are computed on first use."""

    def __init__(
        self, table: TrainingTable, plan: FitPlan, engine_type: type[Engine], seed: int
    ) -> None:
        def fit_and_evaluate(training: Dataset, held_out: Dataset) -> BlockDraws:
            short_fit = FitState(table, _shorten_plan(plan, training), engine_type, seed + 1)
            return short_fit.posterior.evaluate_block(held_out.features)

        if plan.calibrates_temperature:
            corrections = calibrate_temperature(plan.family, plan.dataset, fit_and_evaluate)
            plan = plan._replace(corrections=corrections)
        self.table, self.plan = table, plan
        self.likelihoods = plan.family.build_likelihoods(plan.dataset)
        self.engine = engine_type(self.likelihoods, plan.settings, np.random.SeedSequence(seed))
        self._monitored = np.sort(table.select_spaced_indices(MONITORED_ROWS))
        self.sample_posterior()

    def sample_posterior(self) -> None:
        """Sample, or resume."""
        self._warning = ""
        self._result = self.engine.sample(self._check_convergence)
        self.posterior = posterior = self._build_posterior(self._result)

        def evaluate_draws(dataset: Dataset, n_draws: int) -> BlockDraws:
            return posterior.thin_draws(n_draws).evaluate_block(dataset.features, dataset.exposure)

        if self.plan.calibrates_intercept:
            arguments = posterior.family, posterior.corrections, self.plan.dataset, evaluate_draws
            self.posterior = replace(posterior, corrections=calibrate_intercept(*arguments))
        for name in TrainingStatistics._fields:
            vars(self).pop(name, None)
        if self._warning:
            warnings.warn(self._warning, ConvergenceWarning, stacklevel=5)

    @property
    def family_reason(self) -> FamilyReason:
        return self.plan.reason

    @cached_property
    def diagnostics(self) -> Diagnostics:
        n_classes, inputs = self.table.n_classes, self.table.get_inputs(self._monitored)
        suffixes = [f", {index}" for index in range(n_classes)] if n_classes > 2 else [""]
        names = [f"prediction[{row}{suffix}]" for row in self._monitored for suffix in suffixes]
        can_resume = self.engine.can_resume
        return Diagnostics.from_posterior(self.posterior, inputs, names, self._result, can_resume)

    @cached_property
    def width_limits(self) -> np.ndarray:
        is_classifier = self.table.n_classes > 0
        limits = [
            compute_width_limit(self.summarize_reference(level, kind), level, is_classifier)
            for kind in INTERVAL_KINDS[: 1 if is_classifier else None]
            for level in LEVELS
        ]
        return np.reshape(limits, (-1, len(LEVELS)))

    @cached_property
    def effects(self) -> ColumnEffects:
        indices = self.table.select_spaced_indices(REFERENCE_ROWS)
        return compute_column_effects(self.posterior, self.table.encoded[indices])

    @cached_property
    def novelty_detector(self) -> NoveltyDetector:
        schema, encoded = self.table.schema, self.table.encoded
        return NoveltyDetector.fit(schema, encoded, compute_column_weights(schema, *self.effects))

    @cached_property
    def relative_limit(self) -> RelativeLimit:
        if self.table.n_classes or (self.table.target <= 0).any():
            return RelativeLimit()
        return compute_relative_limit(self.summarize_reference(0.9))

    def summarize_reference(self, level: float, kind: str | None = None) -> Summary:
        """Intervals at evenly spaced training rows; by default, those that a gate judges."""
        encoded, exposure = self.table.get_inputs(self.table.select_spaced_indices(REFERENCE_ROWS))
        kind = kind or self.posterior.gated_kind
        return self.posterior.summarize_rows(encoded, level, kind, exposure)

    def _build_posterior(self, result: SamplingResult) -> Posterior:
        family, traces = self.plan.family, result.traces
        predictors = dict(zip(family.predictor_names, (t.mean for t in traces), strict=True))
        return Posterior(
            self.plan.dataset.design,
            family,
            result.n_chains,
            result.n_trees,
            predictors | ({"noise": traces[0].noise} if family.has_noise else {}),
            {name: values for trace in traces for name, values in trace.parameters.items()},
            self.plan.corrections,
            self.table.exposure_column,
            n_jobs=self.plan.settings.n_jobs,
        )

    def _check_convergence(self, result: SamplingResult) -> RequiredLengthRatio:
        posterior, inputs = self._build_posterior(result), self.table.get_inputs(self._monitored)
        r_hat, ess = compute_r_hat_and_ess(collect_monitored_draws(posterior, inputs))
        to_converge = estimate_length_ratio(r_hat, ess, len(posterior.scalar_parameters))
        error = 0.0 if MARGIN * to_converge <= 1 else compute_chain_error(posterior, inputs)
        ratio = RequiredLengthRatio.from_estimates(to_converge, error)
        advice = format_advice(result.n_sweeps, error, self.engine.can_resume)
        self._warning = advice if min(ratio) > MARGIN else ""
        return ratio


def _shorten_plan(plan: FitPlan, dataset: Dataset) -> FitPlan:
    settings = plan.settings
    short_settings = replace(
        settings,
        chains=min(settings.n_chains, _SHORT_CHAINS),
        warmup=min(_SHORT_WARMUP if settings.warmup is None else settings.warmup, _SHORT_WARMUP),
        draws=min(settings.draws or _SHORT_DRAWS, _SHORT_DRAWS),
    )
    return FitPlan(plan.family, dataset, short_settings)
