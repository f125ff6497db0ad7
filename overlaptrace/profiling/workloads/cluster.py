"""Who starts which ranks: this process all of them, or under torchrun each process its own."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from overlaptrace.profiling.workloads.failures import LostPeerError
from overlaptrace.profiling.workloads.orders import StoreAddress
from overlaptrace.profiling.workloads.plan import DEFAULT_RANKS
from overlaptrace.support.errors import InputError, JobError, OverlaptraceError

_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_POLL_S = 0.1
# How long a rank that lost its peer waits to hear why.
_PEER_ERROR_WAIT_S = 3


class OneNode:
    def __init__(self, world_size: int) -> None:
        self.world_size = self.local_size = world_size
        self.leads = True
        """Whether this process owns the run folder and prints the result."""
        self.local_ranks = {rank: rank for rank in range(world_size)}
        """The ranks that this process starts, with their numbers on the node."""

    def store_address(self, launch: str) -> StoreAddress | None:
        return None

    def agree_on(self, choose: Callable[[], Path]) -> Path:
        """The folder that the leader chooses."""
        return choose()

    def meet(self, point: str) -> None:
        """Returns once every process has come to `point`."""

    def check(self) -> None:
        """Raises if another process has failed."""

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        yield


class Torchrun(OneNode):
    """Each process that torchrun started supervises one rank, which is new for every launch."""

    def __init__(self, timeout_s: float) -> None:
        from torch._C._distributed_c10d import PrefixStore
        from torch.distributed.rendezvous import rendezvous

        self._timeout_s = timeout_s
        try:
            store, rank, self.world_size = next(
                rendezvous("env://", timeout=timedelta(seconds=timeout_s))
            )
            local_rank = int(os.environ["LOCAL_RANK"])
            self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise JobError(f"could not join the other ranks of torchrun: {reason}") from None
        self.leads = rank == 0
        self.local_ranks = {rank: local_rank}
        self._prefix = f"overlaptrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = PrefixStore(self._prefix, store)

    def store_address(self, launch: str) -> StoreAddress:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return StoreAddress(host, port, f"{self._prefix}/ranks/{launch}")

    def agree_on(self, choose: Callable[[], Path]) -> Path:
        if self.leads:
            folder = choose()
            with _talking():
                self._store.set("folder", json.dumps(str(folder)))
        self._wait("folder")
        with _talking():
            return Path(json.loads(self._store.get("folder")))

    def meet(self, point: str) -> None:
        with _talking():
            if self._store.add(f"count/{point}", 1) == self.world_size:
                self._store.set(f"met/{point}", "")
        self._wait(f"met/{point}")

    def check(self) -> None:
        with _talking():
            failure = self._store.get("failure") if self._store.check(["failure"]) else None
        if failure is not None:
            exit_code, message = json.loads(failure)
            raise (JobError if exit_code == JobError.exit_code else InputError)(message)

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Every process ends with the first real error, wherever that happened."""
        try:
            yield
        except LostPeerError:
            with suppress(LostPeerError):
                for _ in range(round(_PEER_ERROR_WAIT_S / _POLL_S)):
                    self.check()
                    time.sleep(_POLL_S)
            raise
        except OverlaptraceError as error:
            with suppress(LostPeerError), _talking():
                self._store.compare_set("failure", "", json.dumps([error.exit_code, str(error)]))
            raise

    def _wait(self, key: str) -> None:
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            with _talking():
                if self._store.check([key]):
                    return
            self.check()
            time.sleep(_POLL_S)
        raise JobError(
            f"the other ranks did not arrive within {self._timeout_s:g} s. Every node must run "
            "the same command; if they are only slow, raise --timeout."
        )


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise LostPeerError("lost the connection to the first node. See its output.") from None


def find_cluster(ranks: int | None, timeout_s: float) -> OneNode:
    if not all(name in os.environ for name in _TORCHRUN_VARIABLES):
        return OneNode(ranks or DEFAULT_RANKS)
    if ranks is not None and str(ranks) != os.environ["WORLD_SIZE"]:
        raise InputError(
            f"--ranks is {ranks}, but torchrun started {os.environ['WORLD_SIZE']}. "
            "Leave the option out."
        )
    return Torchrun(timeout_s)
