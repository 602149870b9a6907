import numpy as np
import pandas as pd
import polars as pl
import pytest

from bayestrees.data.target import encode_class_target, infer_task, to_regression_target
from bayestrees.errors import InputError


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (["a", "b", "c"], "classification"),
        ([True, False], "classification"),
        ([-1.0, 1.0], "classification"),
        ([0, 1, 2] * 5, "classification"),
        (pd.Series([10, 20, 70], dtype="category"), "classification"),
        (pl.Series(["a", "b"]), "classification"),
        ([0.5, 1.5], "regression"),
        ([10, 20, 70] * 5, "regression"),
        (list(range(11)) * 5, "regression"),
        (["0.5", "1.5", "2"], "regression"),
    ],
)
def test_infer_task(y, expected):
    assert infer_task(y) == expected


@pytest.mark.parametrize("labels", [("no", "yes"), (False, True), (0, 1), (1, 2)])
@pytest.mark.parametrize("order", [[0, 1, 1], [1, 0, 0]])
def test_positive_class_is_independent_of_row_order(labels, order):
    classes, codes = encode_class_target([labels[index] for index in order])
    assert (tuple(classes), codes.tolist()) == (labels, order)


@pytest.mark.parametrize(
    ("convert_target", "y", "message"),
    [
        (encode_class_target, ["a", "a"], "only one class, 'a'"),
        (encode_class_target, ["a", "b", np.nan], "missing .* 1 of 3 rows, first at position 2"),
        (encode_class_target, pd.array([True, None]), "missing"),
        (encode_class_target, [0.5, 1], "continuous"),
        (encode_class_target, ["a", 1], "Unknown label type"),
        (encode_class_target, np.arange(51), "51 classes; the limit is 50"),
        (to_regression_target, [1, np.inf], "infinite"),
        (to_regression_target, ["a", "b"], "Expected a numeric target"),
        (to_regression_target, np.eye(2), "1d array"),
        (to_regression_target, [], "empty"),
        (lambda y: to_regression_target(y, 3), [1, 2], "X has 3 rows but y has 2"),
    ],
)
def test_invalid_targets_are_rejected(convert_target, y, message):
    with pytest.raises(InputError, match=message):
        convert_target(y)
