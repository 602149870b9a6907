"""Wall time and peak memory of each command and public call, at a base size and ten times it.

Each measurement runs in its own process, on simulated rollbacks with default settings. An argument
sets the base row count. No numeric library is imported: a child inherits its parent's peak memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measurement import get_peak_mb, print_header, print_row, round_significant

ROOT = Path(__file__).parents[1]
REVIEW_INPUT = "yes\n" * 10

# Input rows as a multiple of the training rows, and arguments. Later commands read earlier output.
COMMANDS = [
    (1, "compare train.csv --target rollback --holdout 0.2 --out comparison"),
    (1, "fit train.csv --target rollback --out model.bart"),
    (1, "predict base.bart train.csv --out scores.csv --queue queue.csv"),
    (1, "review queue.csv"),
    (100, "predict base.bart large.csv --out large-scores.csv"),
]
FILES = ["comparison/report.html", "model.bart", "queue.csv", "large.csv", "large-scores.csv"]


def run_python(directory: Path, *arguments: str, show_output: bool = False) -> tuple[float, int]:
    """The seconds and peak megabytes of one Python process."""
    with tempfile.TemporaryFile("w+") as stdin, tempfile.TemporaryFile("w+") as stderr:
        stdin.write(REVIEW_INPUT)
        stdin.seek(0)
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=stdin,
            stdout=None if show_output else subprocess.DEVNULL,
            stderr=stderr,
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            stderr.seek(0)
            raise RuntimeError(f"{child.args} exited with {child.returncode}:\n{stderr.read()}")
    return round_significant(seconds), get_peak_mb(usage)


def print_startup_times(directory: Path) -> None:
    print_header("start-up", "s", "peak MB")
    imports = ("from bayestrees import BARTClassifier", "import pandas, sklearn.base")
    commands = {"bayestrees --help": ("-m", "bayestrees", "-h")}
    for label, arguments in (commands | {line: ("-c", line) for line in imports}).items():
        print_row(f"`{label}`", *min(run_python(directory, *arguments) for _ in range(2)))


def print_command_times(directories: dict[int, Path]) -> None:
    print_header("command, with start-up", *["rows", "s", "peak MB"] * len(directories))
    for row_factor, command in COMMANDS:
        arguments, cells = ["-m", "bayestrees", *command.split()], []
        for n_rows, directory in directories.items():
            cells += [n_rows * row_factor, *run_python(directory, *arguments)]
        print_row(f"`{command}`", *cells)
    base_directory = directories[min(directories)]
    print_row("`demo`", "", *run_python(base_directory, "-m", "bayestrees", "demo"), "", "", "")


def print_file_sizes(directories: dict[int, Path]) -> None:
    print_header("file, MB", "base size", "ten times it")
    for name in FILES:
        sizes = [(directory / name).stat().st_size / 1e6 for directory in directories.values()]
        print_row(f"`{name}`", *map(round_significant, sizes))


def main(base_rows: int = 1000) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        directories = {n_rows: root / str(n_rows) for n_rows in (base_rows, 10 * base_rows)}
        api_latency = "-m", "benchmarks.api_latency"
        for n_rows, directory in directories.items():
            directory.mkdir()
            run_python(directory, *api_latency, "prepare", str(n_rows))
            # One model scores both sizes, so that only the row count differs.
            (directory / "base.bart").symlink_to(directories[base_rows] / "model.bart")
        print_startup_times(root)
        print_command_times(directories)
        print_file_sizes(directories)
        run_python(root, *api_latency, "time", *map(str, directories), show_output=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
