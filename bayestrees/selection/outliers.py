"""Outliers of the target that no plausible tail could produce, such as a sentinel of 999999."""

from dataclasses import replace

import numpy as np

from bayestrees.data.dataset import Dataset

MIN_ROWS, TAIL_ROWS = 15, 30
MAX_FRACTION, MAX_COUNT = 0.01, 3  # of the observations, whichever allows more
MIN_LOG_SPACING = np.log(8)  # between an outlier's distance from the median and the next value's
# In a Pareto tail, the k-th spacing of log distances is exponential with mean 1 / k of the tail
# index. This multiple of that mean is reached by chance about once in 3,000 tables.
MIN_SPACING_RATIO = 9.0
MAX_ROWS_PER_OUTLIER = 1.5  # in a feature's range, for that feature to explain the outliers


def find_outliers(dataset: Dataset) -> np.ndarray:
    """A mask over the rows."""
    y, weights = dataset.target, dataset.weights
    if dataset.exposure is not None:
        # A large count may have a large exposure, and an extreme rate a tiny one.
        counts = replace(dataset, exposure=None)
        return find_outliers(counts) & find_outliers(replace(counts, target=y / dataset.exposure))
    median = np.quantile(y, 0.5, weights=weights, method="inverted_cdf")
    distance = np.abs(y / 2 - median / 2)
    order = np.argsort(-distance, kind="stable")[: np.count_nonzero(distance)]
    is_outlier = np.zeros(len(y), bool)
    if len(order) < MIN_ROWS:
        return is_outlier
    logs, max_weight = np.log(distance[order]), max(MAX_COUNT, MAX_FRACTION * weights.sum())
    max_rank = min(np.searchsorted(np.cumsum(weights[order]), max_weight, "right"), len(order) // 5)
    for k in np.flatnonzero(-np.diff(logs[: max_rank + 1]) > MIN_LOG_SPACING)[::-1] + 1:
        tail = logs[k : k + min(TAIL_ROWS, len(order) // 3)]
        if k * (logs[k - 1] - logs[k]) > MIN_SPACING_RATIO * np.mean(tail - tail[-1]):
            is_outlier[order[:k]] = True
            return is_outlier & (k == 1 or not _is_explained_by_feature(dataset, is_outlier))
    return is_outlier


def _is_explained_by_feature(dataset: Dataset, mask: np.ndarray) -> bool:
    """Whether the rows lie in a range or level of some feature that few other rows are in."""
    x = np.nan_to_num(dataset.features[:, : len(mask)], nan=-1)
    low, high = x[:, mask].min(axis=1, keepdims=True), x[:, mask].max(axis=1, keepdims=True)
    return bool((((low <= x) & (x <= high)).sum(axis=1) <= MAX_ROWS_PER_OUTLIER * mask.sum()).any())
