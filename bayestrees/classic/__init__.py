"""scikit-learn's trees, bagging, random forests and boosting on raw tables."""

from bayestrees.classic.diagnostics import (
    ErrorJump,
    ForestCurve,
    Instability,
    OutOfBagError,
    error_jump,
    forest_curve,
    out_of_bag_error,
    tree_instability,
)
from bayestrees.classic.ensembles import Boosting, Forest
from bayestrees.classic.models import make_model, wrap_estimator
from bayestrees.classic.splits import ThresholdScan, impurity, scan_thresholds, split_impurity
from bayestrees.classic.tree import PruningCurve, Tree, describe_path, tree_nodes, tree_rules

__all__ = [
    "Boosting",
    "ErrorJump",
    "Forest",
    "ForestCurve",
    "Instability",
    "OutOfBagError",
    "PruningCurve",
    "ThresholdScan",
    "Tree",
    "describe_path",
    "error_jump",
    "forest_curve",
    "impurity",
    "make_model",
    "out_of_bag_error",
    "scan_thresholds",
    "split_impurity",
    "tree_instability",
    "tree_nodes",
    "tree_rules",
    "wrap_estimator",
]
