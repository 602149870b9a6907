"""`--scheduler`: runs joblib's tasks on a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from bayestrees.errors import InputError

_TIMEOUT_SECONDS = 10


@contextmanager
def use_cluster(address: str | None) -> Iterator[None]:
    """Within the block, joblib uses the cluster at `address`, unless that is None."""
    if address is None:
        yield
        return
    if find_spec("distributed") is None:
        raise InputError("--scheduler requires Dask. Run: pip install 'bayestrees[dask]'")
    import dask
    from distributed import Client, KilledWorker
    from joblib import parallel_config

    try:
        client = Client(address, timeout=_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler responds at {address}.") from error
    # Tasks are deliberately large; see `ClusterBackend.submit`.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            client.wait_for_workers(1, timeout=_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise InputError(f"The Dask cluster at {address} has no workers.") from error
        try:
            with parallel_config(_create_backend(client)):
                yield
        except KilledWorker as error:
            raise OSError("A task killed every worker that ran it. Add worker memory") from error


def _create_backend(client: Any) -> Any:
    from joblib._dask import DaskDistributedBackend

    class ClusterBackend(DaskDistributedBackend):
        def effective_n_jobs(self, n_jobs: int) -> int:
            # With one job, joblib would run the tasks locally.
            return max(super().effective_n_jobs(n_jobs), 2)

        def submit(self, batch: Any, callback: Any = None) -> Any:
            # joblib scatters a large argument to one worker, and it is lost if that worker dies.
            # Bound to the function, it stays with the scheduler, which can reschedule the task.
            batch.items = [(partial(_run_single_threaded, *call), (), {}) for call in batch.items]
            future = super().submit(batch, callback)
            # joblib skips the callback when Dask itself fails a task, and would then hang.
            future.add_done_callback(lambda done: done.exception() and callback(done.exception()))
            return future

        def retrieve_result_callback(self, out: Any) -> Any:
            if isinstance(out, BaseException):
                raise out
            return super().retrieve_result_callback(out)

    return ClusterBackend(client=client)


def _run_single_threaded(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Avoids oversubscription: Dask already runs one task on each of a worker's threads."""
    from joblib import parallel_config
    from threadpoolctl import threadpool_limits

    with parallel_config("sequential"), threadpool_limits(1):
        return function(*args, **kwargs)
