"""Detection of duplicate and near-duplicate rows that are not coincidental.

Duplicates leak the target across a split, so they must stay on one side and count once. Only
features are read, because a split that depended on the target would bias it.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_MAX_EXPECTED_COLLISIONS = 0.05  # coincidental duplicates of a rare row, in a table of this size
_MIN_CONTINUOUS_CARDINALITY = 50
_COMMON_ROW_RATIO = 10  # rows this many times the median frequency, such as all zeros, are not rare

_N_NEIGHBORS = 24
_N_PROBES = 400
# Above this row count, a k-d tree searches a random projection, which preserves proximity.
_MAX_UNPROJECTED_ROWS, _PROJECTION_DIMENSIONS = 30_000, 8
# The ratio of consecutive neighbor distances that separates one near duplicate, and many.
_FIRST_DISTANCE_RATIO, _MIN_DISTANCE_RATIO = 2.5, 1.4
# The required fraction of rows with near duplicates, in excess of that with permuted columns.
_MIN_CLUSTERED_EXCESS = 0.15


def hash_rows(encoded: NDArray) -> NDArray[np.uint64]:
    """Hash each row's values, independently of the batch and the process."""
    values = np.where(np.isnan(encoded), np.inf, encoded + 0.0)  # canonical NaN and zero
    cell_hashes = pd.util.hash_array(values.ravel()).reshape(values.shape)
    salts = pd.util.hash_array(np.arange(1, values.shape[1] + 1))
    return pd.util.hash_array((cell_hashes ^ salts).ravel()).reshape(values.shape).sum(axis=1)


def hash_rounded_rows(encoded: NDArray) -> NDArray[np.uint64]:
    """Hash rows at float32 precision, so that a round trip through a spreadsheet still matches."""
    with np.errstate(over="ignore"):
        return hash_rows(encoded.astype(np.float32).astype(np.float64))


def find_rare_rows(encoded: NDArray) -> NDArray[np.bool_]:
    """Mask the rows that an independent draw is unlikely to repeat, by marginal frequencies."""
    n_rows = len(encoded)
    _, first_indices, inverse, counts = np.unique(
        hash_rounded_rows(encoded), return_index=True, return_inverse=True, return_counts=True
    )
    log_probability, partitions = np.zeros(len(counts)), set()
    for column in encoded[first_indices].T:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        probability = np.bincount(codes, counts)[codes] / n_rows
        if len(values) >= _MIN_CONTINUOUS_CARDINALITY:
            # A value that occurs once gets the column's resolution over its range.
            spacings = np.diff(np.sort(values[~np.isnan(values)]))
            probability[np.bincount(codes)[codes] == 1] = spacings.min() / spacings.sum()
        elif codes.tobytes() in partitions:
            continue  # redundant with an earlier column, such as a code and its name
        else:
            partitions.add(codes.tobytes())
        log_probability += np.log(np.maximum(np.nan_to_num(probability), 1e-300))
    is_common = counts > max(_COMMON_ROW_RATIO * np.median(counts), n_rows / 100)
    return ((log_probability < np.log(_MAX_EXPECTED_COLLISIONS / n_rows)) & ~is_common)[inverse]


def find_duplicate_groups(encoded: NDArray) -> NDArray[np.intp] | None:
    """A group index for each row, shared with its duplicates and near duplicates; None if none."""
    n_rows, hashes = len(encoded), hash_rounded_rows(encoded)
    _, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
    is_grouped = find_rare_rows(encoded) if len(first_indices) < n_rows else np.zeros(n_rows, bool)
    if (clusters := _cluster_near_duplicates(encoded[first_indices])) is not None:
        groups = clusters[groups]
        is_grouped |= np.bincount(clusters)[groups] > 1
    codes, distinct = pd.factorize(np.where(is_grouped, groups, -1 - np.arange(n_rows)))
    return codes if len(distinct) < n_rows else None


def _cluster_near_duplicates(distinct: NDArray) -> NDArray[np.intp] | None:
    """Each row's cluster, if tight clusters are far more frequent than with permuted columns."""
    n_rows, rng = len(distinct), np.random.default_rng(0)
    if n_rows < 4 * _N_NEIGHBORS:
        return None
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ranks = pd.DataFrame(distinct).rank(pct=True).fillna(-0.5).to_numpy()
    probes = rng.permutation(n_rows)[:_N_PROBES]
    clustered_fraction, null_fraction = (
        _link_neighbors(table, table[probes])[1].any(axis=1).mean()
        for table in (ranks, rng.permuted(ranks, axis=0))
    )
    if clustered_fraction < null_fraction + _MIN_CLUSTERED_EXCESS:
        return None
    if n_rows > _MAX_UNPROJECTED_ROWS:
        directions = rng.standard_normal((ranks.shape[1], _PROJECTION_DIMENSIONS))
        ranks = ranks @ np.linalg.qr(directions)[0]
    neighbors, linked = _link_neighbors(ranks, ranks)
    graph = coo_array((linked[linked], (linked.nonzero()[0], neighbors[linked])), (n_rows, n_rows))
    # With weak connectivity, an isolated row between two clusters would merge them.
    return connected_components(graph, connection="strong")[1]


def _link_neighbors(points: NDArray, queries: NDArray) -> tuple[NDArray, NDArray[np.bool_]]:
    """(query, neighbor): indices, and a mask of those before the largest significant jump."""
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=_N_NEIGHBORS + 2).fit(points)
    distances, neighbors = search.kneighbors(queries)
    rank = np.arange(1, _N_NEIGHBORS + 1)
    # Coincidental jumps in log distance shrink as the rank grows.
    min_jump = np.log(_FIRST_DISTANCE_RATIO) / np.sqrt(rank)
    jumps = np.diff(np.log(distances[:, 1:] + 1e-4)) / min_jump.clip(np.log(_MIN_DISTANCE_RATIO))
    n_linked = (jumps.argmax(axis=1) + 1) * (jumps.max(axis=1) > 1)
    return neighbors[:, 1:-1], rank <= n_linked[:, None]
