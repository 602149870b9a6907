"""Feature importance, partial dependence, interactions and local explanations."""

from bayestrees.explain.dependence import (
    Boundaries,
    Dependence,
    decision_boundaries,
    interacting_pairs,
    partial_dependence,
)
from bayestrees.explain.drivers import driver_effects, main_drivers
from bayestrees.explain.importance import correlated_groups, importance_table, select_columns
from bayestrees.explain.permutation import joint_importance, permutation_importance

__all__ = [
    "Boundaries",
    "Dependence",
    "correlated_groups",
    "decision_boundaries",
    "driver_effects",
    "importance_table",
    "interacting_pairs",
    "joint_importance",
    "main_drivers",
    "partial_dependence",
    "permutation_importance",
    "select_columns",
]
