"""Who starts which ranks: this process all of them, or under torchrun or srun each its own."""

import json
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from overlaptrace.profiling.emulation import launcher_variables
from overlaptrace.profiling.in_job.emulation.plan import EmulationPlan
from overlaptrace.profiling.in_job.slurm import is_srun_task, task_count
from overlaptrace.profiling.launch.writer import LostPeerError
from overlaptrace.profiling.workloads.plan import StoreAddress
from overlaptrace.support.errors import InputError, JobError, OverlaptraceError

DEFAULT_RANKS = 2
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_FIRST_PORT, _PORTS = 20_000, 10_000
_POLL_S = 0.1
# How long a rank that lost its peer waits to hear why. That node first ends its own rank.
_PEER_ERROR_WAIT_S = 30


class OneNode:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.rank_variables: Mapping[str, str] | None = None
        """Those of this process's one rank; None if it starts them all."""
        self.leads = True
        """Whether this process owns the run folder and prints the result."""

    def store_address(self, launch: str) -> StoreAddress | None:
        return None

    def gather(self, key: str, value: Any) -> list[Any]:
        """Every process's JSON value, the leader's first."""
        return [value]

    def meet(self, point: str) -> None:
        """Returns once every process has come to `point`."""

    def check(self) -> None:
        """Raises if another process has failed."""

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        yield


class Emulated(OneNode):
    """One process stands for every rank."""

    def __init__(self, emulation: EmulationPlan) -> None:
        super().__init__(emulation.world_size)
        self.rank_variables = launcher_variables(emulation)


class Launched(OneNode):
    """Each process that torchrun or srun started supervises one rank, new for every launch."""

    def __init__(self, variables: Mapping[str, str], timeout_s: float) -> None:
        from torch._C._distributed_c10d import PrefixStore
        from torch.distributed.rendezvous import rendezvous

        self.rank_variables = variables
        self._timeout_s = timeout_s
        try:
            self._host, self._port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
            host = f"[{self._host}]" if ":" in self._host else self._host
            store, self._rank, self.world_size = next(
                rendezvous(
                    f"tcp://{host}:{self._port}",
                    int(variables["RANK"]),
                    int(variables["WORLD_SIZE"]),
                    timeout=timedelta(seconds=timeout_s),
                )
            )
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise JobError(f"could not join the other ranks: {reason}") from None
        self.leads = self._rank == 0
        self._prefix = f"overlaptrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = PrefixStore(self._prefix, store)

    def store_address(self, launch: str) -> StoreAddress:
        return StoreAddress(self._host, self._port, f"{self._prefix}/ranks/{launch}")

    def gather(self, key: str, value: Any) -> list[Any]:
        with _talking():
            self._store.set(f"{key}/{self._rank}", json.dumps(value))
        self.meet(key)
        with _talking():
            keys = [f"{key}/{rank}" for rank in range(self.world_size)]
            return [json.loads(each) for each in self._store.multi_get(keys)]

    def meet(self, point: str) -> None:
        self._arrive(point)
        self._wait(f"met/{point}")

    def check(self) -> None:
        with _talking():
            failure = self._store.get("failure") if self._store.check(["failure"]) else None
        if failure is not None:
            exit_code, message, fields = json.loads(failure)
            error = (JobError if exit_code == JobError.exit_code else InputError)(message)
            vars(error).update(fields)
            raise error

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
            failure = json.dumps([error.exit_code, str(error), vars(error)])
            with suppress(LostPeerError), _talking():
                self._store.compare_set("failure", "", failure)
            raise
        self._arrive("end")
        if self.leads:  # Under srun the store lives in this process, and others may still read it.
            self._wait("met/end")

    def _arrive(self, point: str) -> None:
        with _talking():
            if self._store.add(f"count/{point}", 1) == self.world_size:
                self._store.set(f"met/{point}", "")

    def _wait(self, key: str) -> None:
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            with _talking():
                if self._store.check([key]):
                    return
            self.check()
            time.sleep(_POLL_S)
        raise JobError(
            f"the other ranks did not arrive within {self._timeout_s:g} s.",
            "Every node must run the same command; if they are only slow, raise --timeout.",
        )


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise LostPeerError("lost the connection to the first node. See its output.") from None


def find_cluster(
    ranks: int | None, timeout_s: float, emulation: EmulationPlan | None = None
) -> OneNode:
    if emulation is not None:
        if ranks is not None:
            raise InputError("--emulate gives the number of ranks. Leave --ranks out.")
        if os.environ.get("WORLD_SIZE", "1") != "1" or (is_srun_task() and task_count() != "1"):
            raise InputError("--emulate runs one process. Start it without torchrun or srun.")
        return Emulated(emulation)
    if all(name in os.environ for name in _TORCHRUN_VARIABLES):
        launcher, variables = "torchrun", {name: os.environ[name] for name in _TORCHRUN_VARIABLES}
    elif is_srun_task() and task_count() != "1":
        launcher, variables = "srun", _srun_variables()
    else:
        return OneNode(ranks or DEFAULT_RANKS)
    if ranks is not None and str(ranks) != variables["WORLD_SIZE"]:
        raise InputError(
            f"--ranks is {ranks}, but {launcher} started {variables['WORLD_SIZE']}. "
            "Leave the option out."
        )
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "0")
    return Launched(variables | {"LOCAL_RANK": local_rank}, timeout_s)


def _srun_variables() -> dict[str, str]:
    """What torchrun would have set: the tasks meet on the step's first node."""
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}"
    port = _FIRST_PORT + zlib.crc32(step.encode()) % _PORTS
    nodes = os.environ.get("SLURM_STEP_NODELIST", "localhost")
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        nodes = "localhost"
    return {
        "RANK": os.environ.get("SLURM_PROCID", "0"),
        "WORLD_SIZE": task_count(),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or first_host(nodes),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(port),
    }


def first_host(nodes: str) -> str:
    """`gpu007` from a Slurm list such as `gpu[007-009,012],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
