"""Serialization of a posterior. Kernels check no bounds, so every index is validated on load."""

from functools import partial
from typing import Annotated, Any, TypedDict

import numpy as np
from annotated_types import Ge, Interval

from bayestrees.bart.posterior import Posterior
from bayestrees.data.checks import deserialize_value, to_json_value
from bayestrees.data.design import OTHER_CODE, Design, Feature
from bayestrees.data.schema import Schema
from bayestrees.errors import InputError
from bayestrees.families.registry import FAMILIES_BY_TAG
from bayestrees.selection.corrections import Corrections
from bayestrees.storage.archive import ArrayStore, require
from bayestrees.terms.registry import MAX_MAGNITUDE, PredictorDraws, deserialize_term
from bayestrees.terms.soft_trees.draws import TreeDraws

_Count = Annotated[int, Interval(gt=0, lt=2**31)]


class _PosteriorRecord(TypedDict):
    n_chains: _Count
    n_draws: _Count
    n_trees: _Count
    family: dict[str, Any]
    predictors: dict[str, list[str]]  # the tags of each one's terms
    corrections: Corrections
    exposure_column: Annotated[int, Ge(0)] | None
    whole_chain_errors: bool


def serialize_posterior(posterior: Posterior) -> tuple[_PosteriorRecord, dict[str, np.ndarray]]:
    """The posterior's part of the manifest, and its arrays."""
    features, predictors = posterior.design.features, posterior.predictors
    layout = [(f.column, len(f.knots), len(f.scaled_knots)) for f in features]
    arrays = {
        "design/layout": np.array(layout, np.int64),
        "design/knots": np.concatenate([f.knots for f in features], dtype=np.float64),
        "design/heights": np.concatenate([f.scaled_knots for f in features], dtype=np.float64),
    }
    for name, values in posterior.parameters.items():
        arrays[f"parameters/{name}"] = values.astype(np.float64)
    for name, predictor in predictors.items():
        for term in predictor.terms:
            if not (magnitude := term.compute_max_magnitude()) <= MAX_MAGNITUDE:
                raise InputError(
                    f"The fit diverged, so it is not saved: expected values within "
                    f"±{MAX_MAGNITUDE:g}; got {magnitude:g}."
                )
            arrays |= {f"{name}/{term.tag}/{key}": array for key, array in term.to_arrays().items()}
    return _PosteriorRecord(
        n_chains=posterior.n_chains,
        n_draws=posterior.n_draws,
        n_trees=posterior.n_trees,
        family={"kind": posterior.family.tag, **to_json_value(posterior.family)},
        predictors={name: [term.tag for term in draws.terms] for name, draws in predictors.items()},
        corrections=to_json_value(posterior.corrections),
        exposure_column=posterior.exposure_column,
        whole_chain_errors=posterior.uses_whole_chains,
    ), arrays


def deserialize_posterior(
    saved: Any, arrays: ArrayStore, schema: Schema, n_classes: int, n_jobs: int | None
) -> Posterior:
    """Invert `serialize_posterior`, for input that may be corrupt."""
    record = deserialize_value(_PosteriorRecord, saved, "posterior")
    n_draws, n_chains, column = record["n_draws"], record["n_chains"], record["exposure_column"]
    require(n_draws % n_chains == 0, f"expected a multiple of {n_chains} draws; got {n_draws}")
    family_type = FAMILIES_BY_TAG[record["family"].pop("kind")]
    family = deserialize_value(family_type, record["family"], "family")
    require(family.n_classes == n_classes, f"expected {n_classes} classes; got {family.n_classes}")
    require(column is None or column < len(schema.columns), f"no column {column} for the exposure")
    design = _read_design(arrays, schema)
    parameters = {
        name: arrays.read_array(f"parameters/{name}", np.float64, n_draws, *shape)
        for name, shape in family.parameter_shapes.items()
    }
    require(all(np.isfinite(v).all() for v in parameters.values()), "expected finite parameters")

    def read_array(prefix: str, key: str, *layout: Any) -> np.ndarray:
        return arrays.read_array(f"{prefix}/{key}", *layout)

    predictors = {}
    for name in (*family.predictor_names, *["noise"] * family.has_noise):
        tags = record["predictors"][name]
        require(len(set(tags)) == len(tags), f"expected distinct terms in {name}; got {tags}")
        require(name == "noise" or tags[:1] == [TreeDraws.tag], f"expected trees first in {name}")
        terms = (
            deserialize_term(tag, partial(read_array, f"{name}/{tag}"), n_draws, design)
            for tag in tags
        )
        predictors[name] = PredictorDraws(n_draws, tuple(terms))
    options = record["corrections"], column, record["whole_chain_errors"], n_jobs
    return Posterior(design, family, n_chains, record["n_trees"], predictors, parameters, *options)


def _read_design(arrays: ArrayStore, schema: Schema) -> Design:
    columns, n_knots, n_scaled = arrays.read_array("design/layout", np.int64, -1, 3).T
    knots = arrays.read_array("design/knots", np.float64, -1)
    scaled = arrays.read_array("design/heights", np.float64, -1)
    require(
        0 < len(columns) <= sum(2 + len(column.levels) for column in schema.columns)
        and ((columns >= 0) & (columns < len(schema.columns))).all()
        and ((n_knots > 0) & (n_knots <= len(knots))).all()
        and np.where(n_scaled == 0, n_knots <= OTHER_CODE, n_scaled == n_knots).all()
        and (n_knots.sum(), n_scaled.sum()) == (len(knots), len(scaled)),
        "design/layout does not match the columns and the knots",
    )
    parts = np.split(knots, n_knots.cumsum()[:-1]), np.split(scaled, n_scaled.cumsum()[:-1])
    features = tuple(map(Feature, columns.tolist(), *parts, strict=True))
    for feature in features:
        # Levels may end with NaN, which stands for a missing value.
        has_missing = feature.n_levels and np.isnan(feature.knots[-1])
        values = feature.knots[:-1] if has_missing else feature.knots
        require(
            np.isfinite(values).all()
            and (values[1:] > values[:-1]).all()
            and ((feature.scaled_knots >= 0) & (feature.scaled_knots <= 1)).all(),
            f"expected increasing knots scaled to [0, 1] in column {feature.column}",
        )
    return Design(len(schema.columns), features)
