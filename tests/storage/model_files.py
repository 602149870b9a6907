"""Access to the fixtures in `formats/`, and to the members of a model file."""

import zipfile
from pathlib import Path

import pandas as pd

from bayestrees.storage.archive import FORMAT

FIXTURE_DIRECTORY = Path(__file__).with_name("formats")
CURRENT_FIXTURES = [f"{FORMAT}-{name}" for name in ("regression", "classes", "count")]


def get_fixture_path(name):
    return FIXTURE_DIRECTORY / f"{name}.bart"


def read_recorded_results(name):
    """Three feature columns, then the gate's output for them when the fixture was written."""
    return pd.read_csv(FIXTURE_DIRECTORY / f"{name}.csv", dtype={"reason": str}).fillna(
        {"reason": ""}
    )


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members, compression=zipfile.ZIP_STORED):
    """The checksums are valid, so only the loader's own validation can reject the file."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path
