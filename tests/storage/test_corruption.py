"""A corrupt model file raises InputError, or loads as a usable model."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayestrees import InputError, ReviewGate, load
from bayestrees.data.limits import MAX_MODEL_BYTES
from bayestrees.storage.archive import FORMAT, MANIFEST
from bayestrees.terms.soft_trees.draws import MAX_STORED_SPLITS, SPLIT
from tests.storage.model_files import (
    CURRENT_FIXTURES,
    get_fixture_path,
    read_members,
    read_recorded_results,
    write_members,
)

REGRESSION_PATH = get_fixture_path(f"{FORMAT}-regression")
# Format 2 files pass through the migration. Together, these hold every term and correction.
FORMAT_2_FIXTURES = ["2-regression", "2-temperature", "2-count", "2-hurdle"]
BOUNDARY_WORDS = st.sampled_from(
    [0, 1, 2, 255, 2**31 - 1, 2**31, 2**32 - 1, 0x7F800000, 0x7FF00000]
)
JSON_VALUES = st.sampled_from(
    [None, True, -1, 0, 2, 10**400, 0.5, 1e308, np.nan, "", "x", [], [0], {}]
)


@pytest.fixture(scope="module")
def corrupt_path(tmp_path_factory):
    return tmp_path_factory.mktemp("corrupt") / "model.bart"


@pytest.fixture(
    scope="module", params=[CURRENT_FIXTURES, FORMAT_2_FIXTURES], ids=["current", "format-2"]
)
def fixture_names(request):
    """A strategy for the name of a fixture."""
    return st.sampled_from(request.param)


def assert_rejected_or_usable(path, fixture_name):
    try:
        gate = load(path)
    except InputError as error:
        assert str(path) in str(error)
        return
    model = getattr(gate, "model", gate)
    assert str(gate) and repr(model.diagnostics_)
    assert len(model.inclusion_) == len(model.schema_.names)
    rows = read_recorded_results(fixture_name).iloc[:, :3].set_axis(range(3), axis=1)
    try:
        with np.errstate(all="ignore"):
            result = (gate if isinstance(gate, ReviewGate) else ReviewGate(gate)).predict(rows)
    except InputError:
        return  # an edited schema can describe other columns
    assert np.isfinite(result.loc[~result["review"], ["lower", "upper"]]).all(axis=None)


def iterate_key_paths(value, prefix=()):
    """The path to each nested JSON value, for at most three items of a list."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 3)):
            yield (*prefix, key)
            yield from iterate_key_paths(value[key], (*prefix, key))


def test_unrecognized_newer_and_oversized_files_are_rejected(corrupt_path):
    for data in (b"", b"a,b\n1,2\n", pickle.dumps(load(REGRESSION_PATH))):
        corrupt_path.write_bytes(data)
        with pytest.raises(InputError, match="not a bayestrees model"):
            load(corrupt_path)
    with pytest.raises(InputError, match="not a bayestrees model"):
        load(write_members(corrupt_path, {"weights.npy": b"0"}))
    with pytest.raises(InputError, match=f"newer model format {FORMAT + 1}"):
        load(write_members(corrupt_path, {MANIFEST: json.dumps({"format": FORMAT + 1})}))
    with pytest.raises(InputError, match="damaged"):
        load(write_members(corrupt_path, {MANIFEST: "[" * 100_000}))
    members = read_members(REGRESSION_PATH) | {"sigma": bytes(10**7)}
    with pytest.raises(InputError, match="uncompressed size exceeds"):
        load(write_members(corrupt_path, members, zipfile.ZIP_DEFLATED))
    os.truncate(corrupt_path, MAX_MODEL_BYTES + 1)  # a sparse file, which uses no disk space
    with pytest.raises(InputError, match="exceeds the limit"):
        load(corrupt_path)
    corrupt_path.unlink()
    with pytest.raises(InputError, match="does not exist"):
        load(corrupt_path)


@pytest.mark.parametrize(
    ("predictor", "tags", "message"),
    [
        ("mean", ["trees", "splines"], r"expected a term among .* got 'splines'"),
        ("noise", ["splines"], r"expected a term among .* got 'splines'"),
        ("mean", ["trees", "trees"], "expected distinct terms in mean"),
        ("mean", ["oblivious_trees", "trees"], "expected trees first in mean"),
        ("mean", [], "expected trees first in mean"),
    ],
)
def test_unknown_duplicate_and_misordered_term_tags_are_rejected(
    corrupt_path, predictor, tags, message
):
    members = read_members(REGRESSION_PATH)
    manifest = json.loads(members[MANIFEST])
    manifest["posterior"]["predictors"][predictor] = tags
    with pytest.raises(InputError, match=message):
        load(write_members(corrupt_path, members | {MANIFEST: json.dumps(manifest)}))


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("node", 0, 1, "node"),
        ("node", 1, 3, "node"),
        ("node", 1, -1, "node"),
        ("feature", 2, 4, "expected feature indices below 4"),
        ("feature", 2, -1, "expected feature indices below 4"),
        ("value", 2, np.nan, "expected values of trees within .* got nan"),
    ],
)
@pytest.mark.parametrize("member", ["mean/trees/splits", "noise/trees/splits"])
def test_invalid_split_is_rejected(corrupt_path, member, field, index, value, message):
    members = read_members(REGRESSION_PATH)
    splits = np.frombuffer(members[member], SPLIT).copy()
    splits[field][index] = value
    with pytest.raises(InputError, match=message):
        load(write_members(corrupt_path, members | {member: splits.tobytes()}))


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_nonfinite_random_effect_is_rejected(corrupt_path, value):
    members, member = (
        read_members(get_fixture_path(f"{FORMAT}-count")),
        "mean/random_effects/effects",
    )
    effects = np.frombuffer(members[member], np.float16).copy()
    effects[0] = value
    with pytest.raises(
        InputError, match=f"expected values of random_effects within .* got {value}"
    ):
        load(write_members(corrupt_path, members | {member: effects.tobytes()}))


def test_tree_larger_than_the_kernel_buffer_is_rejected(corrupt_path):
    members = read_members(REGRESSION_PATH)
    splits = np.zeros(MAX_STORED_SPLITS + 1, SPLIT)
    splits["node"] = 2 * np.arange(len(splits))
    sizes = np.zeros_like(np.frombuffer(members["mean/trees/sizes"], np.int64))
    sizes[0] = len(splits)
    members |= {"mean/trees/splits": splits.tobytes(), "mean/trees/sizes": sizes.tobytes()}
    with pytest.raises(InputError, match="node"):
        load(write_members(corrupt_path, members))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data(), st.floats(0, 0.99999))
def test_truncated_file_is_rejected(corrupt_path, fixture_names, data, fraction):
    contents = get_fixture_path(data.draw(fixture_names)).read_bytes()
    corrupt_path.write_bytes(contents[: int(fraction * len(contents))])
    with pytest.raises(InputError, match=r"truncated|not a bayestrees model"):
        load(corrupt_path)


@pytest.mark.slow
@settings(max_examples=100)
@given(st.data(), st.integers(-1200, 10**5), st.integers(1, 255))
def test_changed_byte_is_rejected_or_has_no_effect(
    corrupt_path, fixture_names, data, offset, xor_mask
):
    name = data.draw(fixture_names)
    source = get_fixture_path(name)
    contents = bytearray(source.read_bytes())
    contents[offset % len(contents)] ^= xor_mask
    corrupt_path.write_bytes(contents)
    try:
        load(corrupt_path).save(corrupt_path)
    except InputError:
        return
    expected_path = source
    if name not in CURRENT_FIXTURES:  # saving migrates it
        load(source).save(expected_path := corrupt_path.with_stem("migrated"))
    actual, expected = read_members(corrupt_path), read_members(expected_path)
    assert actual | {MANIFEST: b""} == expected | {MANIFEST: b""}


@pytest.mark.slow
@settings(max_examples=120)
@given(st.data())
def test_edited_array_is_rejected_or_usable(corrupt_path, fixture_names, data):
    name = data.draw(fixture_names)
    members = read_members(get_fixture_path(name))
    member = data.draw(
        st.sampled_from([key for key in members if key != MANIFEST and members[key]])
    )
    words = np.frombuffer(members[member], np.uint32).copy()
    index = data.draw(st.integers(0, len(words) - 1))
    words[index] = data.draw(BOUNDARY_WORDS | st.integers(0, 2**32 - 1))
    length = len(words) - data.draw(st.sampled_from([0, 0, 0, 1, 6]))
    members[member] = words[:length].tobytes()
    assert_rejected_or_usable(write_members(corrupt_path, members), name)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data())
def test_edited_manifest_is_rejected_or_usable(corrupt_path, fixture_names, data):
    name = data.draw(fixture_names)
    members = read_members(get_fixture_path(name))
    parent = manifest = json.loads(members[MANIFEST])
    *parent_keys, key = data.draw(st.sampled_from(list(iterate_key_paths(manifest))))
    for parent_key in parent_keys:
        parent = parent[parent_key]
    parent[key] = data.draw(JSON_VALUES)
    if data.draw(st.integers(0, 9)) == 9:
        del parent[key]
    members[MANIFEST] = json.dumps(manifest)
    assert_rejected_or_usable(write_members(corrupt_path, members), name)
