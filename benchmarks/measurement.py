"""Timers, subprocesses and Markdown output. It imports no numeric library."""

import importlib.util
import math
import multiprocessing
import re
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any


def time_call(function: Callable, *args: Any, clock: Callable = time.perf_counter, **kwargs: Any):
    """The elapsed seconds on `clock`, and the result."""
    start = clock()
    result = function(*args, **kwargs)
    return clock() - start, result


def get_peak_mb(usage: resource.struct_rusage | None = None) -> int:
    """Peak resident memory in `usage`, by default that of this process."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def run_isolated[T](function: Callable[..., T], *args: Any) -> T:
    """Call `function` in a new process, so that libraries share no threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@contextmanager
def run_server(*arguments: Any) -> Iterator[int]:
    """Run `bayestrees serve` with `arguments` on a free loopback port, and yield the port."""
    command = [sys.executable, "-m", "bayestrees", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.stdout.readline() + process.stdout.readline()
            yield int(re.search(r"http://127\.0\.0\.1:(\d+)", output)[1])
        finally:
            process.terminate()


def is_installed(package: str) -> bool:
    if package != "dbarts":
        return importlib.util.find_spec(package) is not None
    if not shutil.which("Rscript"):
        return False
    return subprocess.run(["Rscript", "-e", "library(dbarts)"], capture_output=True).returncode == 0


def round_significant(value: float) -> float:
    """Round to three significant digits, the precision of a single timing."""
    return float(f"{value:.3g}")


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:,.0f}" if cell >= 1000 else f"{cell:.4g}"
    return f"{cell:,}" if isinstance(cell, int) else str(cell)
