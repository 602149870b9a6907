"""Parallel calls of kernels. They release the GIL, so threads are enough."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import joblib


def get_thread_count(n_jobs: int | None) -> int:
    """By default every core, or the limit that joblib or Dask has set for this worker."""
    if n_jobs is None:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        return max(int(limit), 1) if limit.isdigit() else joblib.cpu_count()
    return n_jobs if n_jobs > 0 else max(joblib.cpu_count() + 1 + n_jobs, 1)


def map_threads[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    n_jobs: int | None,
    stop_event: threading.Event | None = None,
) -> list[R]:
    """`map`, in order. Ctrl-C or an error sets `stop_event`, so running calls can return early."""
    n_threads = min(len(items), 1 if len(items) < 2 else get_thread_count(n_jobs))
    if n_threads <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(n_threads) as pool:
        try:
            return list(pool.map(function, items))
        except BaseException:
            if stop_event:
                stop_event.set()
            pool.shutdown(cancel_futures=True)
            raise
