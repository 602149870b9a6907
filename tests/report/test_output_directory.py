import errno
import subprocess
import sys
from pathlib import Path

import pytest

from bayestrees.errors import InputError
from bayestrees.report.output_directory import replace_output_directory, validate_output_directory

RUN = {"versions": {"bayestrees": "1"}}


def write_run(directory, text, plot_name="a.png"):
    with replace_output_directory(directory, RUN) as staging:
        (staging / "plots").mkdir()
        (staging / "plots" / plot_name).write_text(text)
        (staging / "review_queue.csv").write_text(text)


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


@pytest.fixture
def output_directory(tmp_path):
    write_run(tmp_path / "out", "old")
    return tmp_path / "out"


def test_rerun_replaces_all_files_and_removes_scratch_directory(output_directory):
    write_run(output_directory, "new", plot_name="b.png")
    assert sorted(read_files(output_directory)) == ["plots/b.png", "review_queue.csv", "run.json"]
    assert list(output_directory.parent.iterdir()) == [output_directory]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("notes.txt", "no comparison wrote"),
        ("plots/custom.png", "no comparison wrote"),
        ("review_queue.csv", "has been edited"),
        ("run.json", "no comparison wrote"),
    ],
)
def test_foreign_or_modified_file_is_rejected_and_preserved(output_directory, name, message):
    (output_directory / name).write_text("user data")
    before = read_files(output_directory)
    for operation in (validate_output_directory, lambda directory: write_run(directory, "new")):
        with pytest.raises(InputError, match=message):
            operation(output_directory)
    assert read_files(output_directory) == before


def test_file_added_during_write_is_preserved(output_directory):
    with pytest.raises(InputError, match="notes"), replace_output_directory(output_directory, RUN):
        (output_directory / "notes.txt").write_text("user data")
    assert read_files(output_directory)["notes.txt"] == "user data"


def test_file_path_and_working_directory_are_rejected(output_directory, monkeypatch):
    with pytest.raises(InputError, match="is a file"):
        validate_output_directory(output_directory / "run.json")
    monkeypatch.chdir(output_directory)
    with pytest.raises(InputError, match="Use a subdirectory"):
        validate_output_directory(".")


def test_symlink_to_directory_is_preserved(output_directory):
    link = output_directory.with_name("latest")
    link.symlink_to(output_directory)
    write_run(link, "new")
    assert link.is_symlink() and read_files(output_directory)["review_queue.csv"] == "new"


def test_concurrent_writer_is_rejected(output_directory):
    with replace_output_directory(output_directory, RUN) as staging:
        (staging / "first.csv").write_text("first")
        with pytest.raises(InputError, match="Another comparison"):
            write_run(output_directory, "second")
    assert read_files(output_directory)["first.csv"] == "first"


def test_disk_full_error_preserves_previous_output(output_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = read_files(output_directory)
    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_run(output_directory, "new")
    assert read_files(output_directory) == before
    assert list(output_directory.parent.iterdir()) == [output_directory]


EXIT_AT_RENAME_SCRIPT = """
import os, sys
from bayestrees.report.output_directory import replace_output_directory

remaining, rename = iter(range(int(sys.argv[2]))), os.rename
os.rename = lambda *paths: os._exit(9) if next(remaining, None) is None else rename(*paths)
with replace_output_directory(sys.argv[1], {"versions": {"bayestrees": "1"}}) as staging:
    (staging / "review_queue.csv").write_text("new")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("n_renames", "expected"), [(0, "old"), (1, "old"), (2, "new")])
def test_kill_during_swap_leaves_one_complete_run(output_directory, n_renames, expected):
    command = [sys.executable, "-c", EXIT_AT_RENAME_SCRIPT, output_directory, str(n_renames)]
    assert subprocess.run(command).returncode == 9
    validate_output_directory(output_directory)
    texts = {text for name, text in read_files(output_directory).items() if name != "run.json"}
    assert texts == {expected}
    assert list(output_directory.parent.iterdir()) == [output_directory]


def test_backup_left_by_version_0_1_0_is_restored(output_directory):
    expected = read_files(output_directory)
    scratch = output_directory.with_name(".out.bayestrees")
    scratch.mkdir()
    output_directory.rename(scratch / "earlier")
    validate_output_directory(output_directory)
    assert read_files(output_directory) == expected
