import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from bayestrees.classic import impurity, scan_thresholds, split_impurity
from bayestrees.errors import InputError


def test_rss_before_and_after_split():
    left, right = [2, 3, 3, 4], [9, 10, 11, 12]
    assert impurity(left + right, "rss") == pytest.approx(119.5)
    assert split_impurity(left, right, "rss") == pytest.approx(7.0)
    best = scan_thresholds([[0]] * 4 + [[1]] * 4, left + right, 0, "rss").best
    assert (best["left"], best["right"]) == pytest.approx((3.0, 10.5))


def test_class_impurities_before_and_after_split():
    left, right = ["yes"] * 10 + ["no"] * 2, ["yes"] * 3 + ["no"] * 25
    gini = [impurity(side, "gini") for side in (left, right, left + right)]
    assert gini == pytest.approx([0.278, 0.191, 0.439], abs=5e-4)
    assert split_impurity(left, right, "gini") == pytest.approx(0.3 * gini[0] + 0.7 * gini[1])
    assert split_impurity(left, right, "error") == pytest.approx(5 / 40)
    assert impurity(list("aabc"), "entropy") == pytest.approx(1.5)


def test_scan_lists_every_threshold_and_best_split():
    scan = scan_thresholds(
        pd.DataFrame({"age": range(10, 90, 10)}), [7, 5, 7, 1, 2, 1, 5, 4], "age"
    )
    assert scan.table["threshold"].tolist() == list(range(15, 85, 10))
    expected = [3.964, 3.917, 1.983, 4.25, 4.983, 5.167, 5.25]
    assert scan.table["impurity"].tolist() == pytest.approx(expected, abs=5e-4)
    best = scan.best[["threshold", "left", "right"]].tolist()
    assert best == pytest.approx([35, 6.333, 2.6], abs=5e-4)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 2.5, 7, np.nan]), st.integers(0, 3)), min_size=2),
    st.sampled_from(["rss", "mse", "gini", "entropy", "error"]),
)
def test_scan_matches_brute_force(rows, criterion):
    x, y = np.array(rows, dtype=float).T
    assume(len(np.unique(x[~np.isnan(x)])) > 1)
    scan = scan_thresholds(x[:, None], y, 0, criterion)
    for split in scan.table.itertuples():
        sides = {"right": x <= split.threshold, "left": ~(x > split.threshold)}
        impurities = {
            side: split_impurity(y[mask], y[~mask], criterion) for side, mask in sides.items()
        }
        assert split.impurity == pytest.approx(min(impurities.values()), abs=1e-9)
        assert split.left_rows == sides[split.gaps or "right"].sum()
        assert split.impurity <= scan.before + 1e-9


def test_scan_decodes_levels_and_dates(mixed_data):
    X, targets = mixed_data
    assert scan_thresholds(X, targets["binary"], "colour").best["threshold"] == "red"
    is_late = X["day"] > "2020-06-30"
    best = scan_thresholds(X, is_late, "day").best
    assert X["day"][~is_late].max() < best["threshold"] < X["day"][is_late].min()


@pytest.mark.parametrize(
    ("column", "criterion", "message"),
    [
        ("constant", "", "constant"),
        ("absent", "", "absent"),
        (9, "", "got 9"),
        ("size", "f1", "f1"),
    ],
)
def test_scan_rejects_invalid_column_or_criterion(mixed_data, column, criterion, message):
    with pytest.raises(InputError, match=message):
        scan_thresholds(mixed_data[0], mixed_data[1]["regression"], column, criterion)
