"""Serialization of the novelty detector. The keys and array names are part of the file format."""

from typing import Annotated, Any, TypedDict

import numpy as np
from annotated_types import Interval

from bayestrees.data.checks import deserialize_value
from bayestrees.data.schema import Schema
from bayestrees.gate.novelty import (
    HOLE_DTYPE,
    N_BINS,
    N_TREES,
    NODE_DTYPE,
    DensityRatioForest,
    JointSupport,
    NoveltyDetector,
    OccupancyGrids,
)
from bayestrees.gate.settings import Fraction
from bayestrees.storage.archive import ArrayStore, require

_GridParameter = Annotated[int, Interval(ge=0, le=N_BINS)]


class _NoveltyRecord(TypedDict):
    marked_share: Fraction
    forest_floor: Fraction | None
    cells: tuple[_GridParameter, _GridParameter] | None


def serialize_novelty_detector(
    detector: NoveltyDetector,
) -> tuple[_NoveltyRecord, dict[str, np.ndarray]]:
    """Convert to a JSON record and named arrays."""
    record = _NoveltyRecord(marked_share=detector.rare_fraction, forest_floor=None, cells=None)
    arrays = {"edges": detector.bounds, "holes": detector.holes, "marks": detector.row_hashes}
    if joint := detector.joint_support:
        record["forest_floor"] = joint.forest.min_support
        arrays |= {"columns": joint.columns, "cuts": joint.bin_edges, "nodes": joint.forest.nodes}
        if grids := joint.grids:
            record["cells"], arrays["cells"] = (grids.cell_width, grids.min_support), grids.hashes
    return record, {f"familiar/{name}": values for name, values in arrays.items()}


def deserialize_novelty_detector(
    saved: Any, arrays: ArrayStore, schema: Schema, weights: np.ndarray
) -> NoveltyDetector:
    """Invert `serialize_novelty_detector`, and validate every index."""
    record, n_columns = deserialize_value(_NoveltyRecord, saved, "novelty detector"), len(weights)
    bounds = arrays.read_array("familiar/edges", np.float64, n_columns, 2)
    holes = arrays.read_array("familiar/holes", HOLE_DTYPE, -1)
    _validate_indices(holes["column"], n_columns)
    joint = None if record["forest_floor"] is None else _read_joint(record, arrays, n_columns)
    hashes = arrays.read_array("familiar/marks", np.uint32, -1)
    return NoveltyDetector(schema, weights, bounds, holes, joint, hashes, record["marked_share"])


def _read_joint(record: Any, arrays: ArrayStore, n_columns: int) -> JointSupport:
    columns = arrays.read_array("familiar/columns", np.int64, -1)
    edges = arrays.read_array("familiar/cuts", np.float64, len(columns), N_BINS)
    nodes = arrays.read_array("familiar/nodes", NODE_DTYPE, -1)
    _validate_indices(columns, n_columns)
    _validate_indices(nodes["column"], len(columns))
    _validate_indices(np.append(nodes["child"], N_TREES - 1), len(nodes))
    grids = None
    if record["cells"]:
        grids = OccupancyGrids(arrays.read_array("familiar/cells", np.uint32, -1), *record["cells"])
        require(len(grids.hashes) and grids.cell_width, "expected nonempty familiar/cells")
    return JointSupport(columns, edges, DensityRatioForest(nodes, record["forest_floor"]), grids)


def _validate_indices(indices: np.ndarray, size: int) -> None:
    is_valid = (indices >= 0) & (indices < size)
    require(is_valid.all(), f"expected novelty indices in [0, {size}); got {indices[~is_valid]}")
