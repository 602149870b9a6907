"""Explanations of the models that were fitted on the last split."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from bayestrees.classic.diagnostics import forest_curve, tree_instability
from bayestrees.classic.ensembles import Forest
from bayestrees.classic.models import ExposureRegressor, make_model
from bayestrees.classic.splits import scan_thresholds
from bayestrees.classic.tree import Tree, describe_path, tree_nodes, tree_rules
from bayestrees.comparison.fitting import PooledFits
from bayestrees.comparison.problem import Problem
from bayestrees.errors import InputError
from bayestrees.explain.dependence import decision_boundaries, interacting_pairs, partial_dependence
from bayestrees.explain.importance import importance_table, select_columns
from bayestrees.explain.permutation import joint_importance
from bayestrees.gate.gate import gated_predict

DEPENDENCE_NAMES = ("dependence_1", "dependence_2", "dependence_3")  # by column rank
_MAX_TREE_DEPTH = 4


@dataclass
class Analyses:
    """By analysis name: its result in `found`, or the reason that it cannot run in `skipped`."""

    found: dict[str, Any] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def add_result(
        self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        """Record an `InputError` instead of raising it, which would discard the finished fits."""
        try:
            self.found[name] = function(*args, **kwargs)
        except InputError as error:
            self.skipped[name] = str(error)


def run_analyses(
    problem: Problem,
    outcomes: dict[str, PooledFits],
    seed: int,
    explain: bool = False,
    n_jobs: int = 1,
) -> Analyses:
    """Run the analyses that the compared models support, and with `explain` those that fit models.

    With an exposure, the analyzed target is the rate.
    """
    last_split = problem.plan.splits[-1]
    X, y = problem.divide_by_exposure(*problem.get_training_data(last_split))
    X_test, y_test = problem.divide_by_exposure(*problem.get_test_data(last_split))
    bart_fits = next((pooled for pooled in outcomes.values() if pooled.is_bart), None)
    bart = None if bart_fits is None else bart_fits.fits[-1].model
    models = [_unwrap_rate_model(pooled.fits[-1].model) for pooled in outcomes.values()]

    def get_or_fit_model(name: str, model_type: type) -> Any:
        model = next((model for model in models if isinstance(model, model_type)), None)
        if model is None and explain:
            return make_model(name, problem.task, seed, n_jobs).fit(X, y)
        return model

    forest, tree = get_or_fit_model("forest", Forest), get_or_fit_model("tree", Tree)
    analyses = Analyses()
    add_result = analyses.add_result
    add_seeded_result = partial(add_result, random_state=seed)
    if forest is not None:
        # BART's columns include the exposure, and the forest's do not.
        comparable_bart = None if problem.exposure else bart
        add_seeded_result("importance", importance_table, forest, comparable_bart, X_test, y_test)
        if bart_fits is not None and "importance" in analyses.found:
            # Use the mean over the folds, as the rest of the report does.
            analyses.found["importance"].update(bart_fits.inclusion.add_prefix("inclusion_"))
        add_result("forest_curve", forest_curve, forest, X_test, y_test)
    if tree is not None:
        add_result("tree", tree_nodes, tree, _MAX_TREE_DEPTH)
        add_result("rules", tree_rules, tree, _MAX_TREE_DEPTH)
        add_result("path", describe_path, tree, X_test)
        if hasattr(tree, "pruning_curve_"):
            analyses.found["pruning"] = tree.pruning_curve_
    if not explain:
        return analyses

    columns = _rank_columns(analyses.found.get("importance"), forest)
    criterion = "gini" if problem.n_classes else "mse"
    add_result("thresholds", scan_thresholds, X, y, columns[0], criterion)
    add_seeded_result("instability", tree_instability, X, y, problem.task)
    add_seeded_result("joint_pairs", joint_importance, forest, 2)
    add_seeded_result("joint_triples", joint_importance, forest, 3)
    rows = X.assign(**{problem.exposure: 1.0}) if problem.exposure else X
    explained_model = forest if bart is None else bart
    for name, column in zip(DEPENDENCE_NAMES, columns, strict=False):
        add_seeded_result(name, partial_dependence, explained_model, rows, column)
    if bart is not None:
        add_seeded_result("interactions", interacting_pairs, bart, rows)
    options = {"task": problem.task, "random_state": seed, "n_jobs": n_jobs}
    add_result("selection", select_columns, X, y, **options)
    # A warning from this auxiliary fit would be attributed to the compared models.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        add_result("boundaries", decision_boundaries, X, y, columns[:2], gated_predict, **options)
    return analyses


def _unwrap_rate_model(model: Any) -> Any:
    is_rate_model = isinstance(model, ExposureRegressor) and model.learns_rate_
    return model.estimator_ if is_rate_model else model


def _rank_columns(importance: pd.DataFrame | None, forest: Forest) -> list[str]:
    if importance is None:
        return list(forest.schema_.names)
    # One column of each correlated group comes first, because the others' plots are redundant.
    is_redundant = importance["group"].duplicated() & (importance["group"] != "")
    return [*importance.index[~is_redundant], *importance.index[is_redundant]]
