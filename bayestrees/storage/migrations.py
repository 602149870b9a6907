"""Migrations of an earlier model file's contents to the current format."""

from typing import Any

import numpy as np

from bayestrees.storage.archive import ArrayStore

# Format 2's arrays of a predictor, by the tag of their term, in the order that it summed them.
_FORMAT_2_TERMS = {
    "trees": {"splits": "splits", "sizes": "sizes", "offsets": "offsets"},
    "oblivious_trees": {"rules": "rules", "leaves": "leaves", "units": "units"},
    "random_effects": {"levels": "effects"},
}


def migrate_contents(manifest: dict[str, Any], arrays: ArrayStore) -> None:
    """In place. The manifest keeps its `format`."""
    for migrate in (_migrate_format_1, _migrate_format_2)[manifest["format"] - 1 :]:
        migrate(manifest, arrays)


def _migrate_format_1(manifest: dict[str, Any], arrays: ArrayStore) -> None:
    """It has normal errors, whose trees hold the entire log precision, or probit stages."""
    posterior = manifest["posterior"]
    order, center, scale = (posterior.pop(key) for key in ("class_order", "centre", "scale"))
    if order:
        family = {"kind": "Probit", "order": order}
        names = {f"forest{stage}": f"stage{stage}" for stage in range(len(order) - 1)}
    else:
        family, names = {"kind": "Normal", "centre": center, "scale": scale}, {"forest0": "mean"}
        manifest["parameters"]["family"] = "normal"
        sigma = arrays.read_array("sigma", np.float64, -1)
        arrays.write_array("parameters/sigma", sigma)
        arrays.write_array("parameters/sds", np.ones_like(sigma))
    for old, new in names.items():
        for key in _FORMAT_2_TERMS["trees"]:
            arrays[f"{new}/{key}"] = arrays.pop(f"{old}/{key}")
    posterior |= {"family": family, "deep": {}, "levels": [], "shift": 0}
    posterior |= {"exposure_column": None, "whole_chain_errors": False}
    metrics = arrays.read_array("diagnostics/figures", np.float64, -1)
    arrays.write_array("diagnostics/figures", np.insert(metrics, 2, np.nan))  # no `chain_error`
    arrays.write_array("relative_limit", np.zeros(2))
    manifest["family_reason"] = "" if order else "The family is normal."


def _migrate_format_2(manifest: dict[str, Any], arrays: ArrayStore) -> None:
    """It has a fixed set of terms, and keeps the corrections in its family."""
    posterior, family = manifest["posterior"], manifest["posterior"]["family"]
    shapes, has_effects = posterior.pop("deep"), posterior.pop("levels")
    posterior["predictors"] = {}
    for name in [key.removesuffix("/splits") for key in arrays if key.endswith("/splits")]:
        tags = ["trees"] + ["oblivious_trees"] * (name in shapes)
        tags += ["random_effects"] * (name in has_effects)
        posterior["predictors"][name] = tags
        for tag in tags:
            for old, new in _FORMAT_2_TERMS[tag].items():
                arrays[f"{name}/{tag}/{new}"] = arrays.pop(f"{name}/{old}")
    for name, shape in shapes.items():
        size = np.array([shape["n_trees"], shape["depth"]], np.int64)
        arrays.write_array(f"{name}/oblivious_trees/shape", size)
    posterior["corrections"] = {
        "intercept_shift": posterior.pop("shift"),
        "inverse_temperature": family.pop("boldness", 1.0),
        "max_rate": family.pop("most_rate", None),
    }
