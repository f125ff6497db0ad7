"""A `map` over a Dask cluster, whose workers read the traces from shared storage."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from overlaptrace.support.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

_I = TypeVar("_I")
_R = TypeVar("_R")

_CONNECT_SECONDS = 15


@contextmanager
def connect(address: str) -> Iterator["Client"]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "a scheduler needs Dask.",
            "Install overlaptrace with its `dask` extra.",
            code="missing_dependency",
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {address}: {error}.",
            "Check the address, or leave it out to read on this machine.",
            code="worker_failed",
        ) from None
    with client:
        yield client


def map_on_cluster(
    client: "Client", function: Callable[[_I], _R], items: Sequence[_I]
) -> Iterator[_R]:
    """Results in order. Dask itself runs again whatever a lost worker held."""
    from distributed import KilledWorker

    if not client.nthreads():
        logging.getLogger("overlaptrace").warning("Waiting for the Dask cluster's first worker.")
    futures = client.map(function, items, pure=False, key="overlaptrace-read")
    try:
        for future in futures:
            yield future.result()
            future.release()
    except KilledWorker as error:
        raise InputError(
            f"every Dask worker that tried one of the traces died: {error}.",
            "Give the workers more memory.",
            code="worker_failed",
        ) from None
    finally:
        client.cancel(futures)
