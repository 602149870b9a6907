import csv
import errno
import io
import re
import stat
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayestrees.data.writing import atomic_write, unescape_formulas, write_csv
from bayestrees.errors import InputError


def test_failed_write_keeps_original_and_removes_temporary_file(file_factory):
    path = file_factory("original")
    with pytest.raises(OSError, match="disk full"), atomic_write(path) as temporary:
        temporary.write_text("partial")
        raise OSError(errno.ENOSPC, "disk full")
    assert path.read_text() == "original"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_killed_process_keeps_original_file(file_factory):
    path = file_factory("original")
    script = (
        "import os, sys\nfrom bayestrees.data.writing import atomic_write\n"
        "with atomic_write(sys.argv[1]) as path:\n    path.write_text('partial')\n    os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert path.read_text() == "original"


def test_permissions_and_symlinks_are_preserved(file_factory, tmp_path):
    path = file_factory("original")
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    with atomic_write(tmp_path / "link") as temporary:
        temporary.write_text("updated")
    assert path.read_text() == "updated"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_directory_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="directory"):
        write_csv(pd.DataFrame({"a": [1]}), tmp_path)


def test_formulas_are_escaped_and_signed_numbers_are_not(tmp_path):
    frame = pd.DataFrame({"=a": pd.Categorical(["=1+1", "@x", "-2.5", None]), "b": -1})
    write_csv(frame, tmp_path / "new" / "t.csv")
    assert (tmp_path / "new" / "t.csv").read_text() == "'=a,b\n'=1+1,-1\n'@x,-1\n-2.5,-1\n,-1\n"


@pytest.mark.parametrize("cell", ["x;=1+1", "x; @A1;", "x\n=1+1;", 'x;"=1+1";'])
def test_formulas_after_semicolons_and_newlines_are_escaped(cell):
    file = io.StringIO(newline="")
    write_csv(pd.DataFrame({"a": cell, "b": [cell]}), file)
    fields = re.split("[;\n]", file.getvalue())
    assert not any(field.lstrip('" ').startswith(("=", "@")) for field in fields)


@pytest.mark.slow
@given(st.lists(st.text("=+-@'\"\t\r\n ,;a1", max_size=5), min_size=1, max_size=5))
def test_text_round_trips(cells):
    file = io.StringIO(newline="")
    write_csv(pd.DataFrame({"a": cells, "b": "x"}), file)
    header, *rows = csv.reader(io.StringIO(file.getvalue(), newline=""))
    assert not any(row[0].lstrip().startswith(("=", "@")) for row in rows)
    assert unescape_formulas(pd.DataFrame(rows, columns=header))["a"].tolist() == cells


@pytest.mark.slow
@given(st.lists(st.floats(), min_size=1, max_size=5))
def test_floats_round_trip_and_input_frame_is_unchanged(numbers):
    frame, file = pd.DataFrame({"a": numbers, "b": "=x"}), io.StringIO(newline="")
    write_csv(frame, file)
    restored = pd.read_csv(io.StringIO(file.getvalue()))
    pd.testing.assert_frame_equal(unescape_formulas(restored), frame, check_exact=True)
