"""A rank's process, as the runner sees it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from overlaptrace.profiling.in_job.profilers.base import PROFILER_VARIABLE
from overlaptrace.profiling.nsight_session import NsysLaunch
from overlaptrace.profiling.workloads.orders import Order, RankFiles, Status

# nsys clears up its helper processes itself, if it is given the time.
_NSYS_GRACE_S = 10


class _Tail:
    """The whole lines that a file has gained."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._path = path
        self._offset = 0

    def lines(self, *, to_the_end: bool = False) -> list[bytes]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        if not to_the_end:
            data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.splitlines()


class RankProcess:
    def __init__(self, order: Order, scratch: Path) -> None:
        self.rank = order.rank
        self.files = RankFiles(scratch, order.rank)
        self.status: Status | None = None
        self.error: Status | None = None
        self.exit_code: int | None = None
        self._statuses, self._output = _Tail(self.files.status), _Tail(self.files.output)
        self.files.order.write_bytes(msgspec.json.encode(order))
        command = [sys.executable, "-P", "-u", "-m", f"{__package__}.rank"]
        command += [str(scratch), str(order.rank)]
        environment, nsys = _environment(order), order.experiment.nsys
        self._nsys: NsysLaunch | None = None
        with self.files.output.open("ab") as output, Path(os.devnull).open("rb") as nothing:
            if nsys is not None:
                streams = (nothing.fileno(), output.fileno(), output.fileno())
                self._nsys = NsysLaunch(nsys, command, environment, streams, scratch)
                self._process = self._nsys.process
            else:
                self._process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=nothing,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is for the runner alone.
                )

    @property
    def failure_to_start(self) -> str | None:
        return self._nsys.failure_to_start() if self._nsys else None

    @property
    def phase(self) -> str:
        return self.status.phase if self.status else "starting"

    @property
    def failed(self) -> bool:
        done = self.status is not None and self.status.done
        ended_badly = self.exit_code is not None and (self.exit_code != 0 or not done)
        return self.error is not None or ended_badly

    def refresh(self) -> bool:
        """True if the rank has moved on since the last call."""
        self.exit_code = (self._nsys or self._process).poll()
        lines = self._statuses.lines()
        for line in lines:
            self.status = msgspec.json.decode(line, type=Status)
            if self.status.error is not None and self.error is None:
                self.error = self.status
        return bool(lines)

    def new_output(self) -> list[str]:
        lines = self._output.lines(to_the_end=self.exit_code is not None)
        return [line.decode(errors="replace") for line in lines]

    def ask_for_stacks(self) -> None:
        if self.status is not None and self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.status.pid, signal.SIGUSR1)

    def stacks(self) -> str:
        with suppress(FileNotFoundError):
            return self.files.stacks.read_text(errors="replace").strip()
        return ""

    def kill(self) -> None:
        """Ends the rank and whatever it started."""
        deadline = time.monotonic() + _NSYS_GRACE_S
        while self._nsys and not self._nsys.job_pid and time.monotonic() < deadline:
            if self._process.poll() is not None:
                break
            time.sleep(0.05)
        _kill_group((self._nsys and self._nsys.job_pid) or self._process.pid)

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_NSYS_GRACE_S)
        _kill_group(self._process.pid)
        self._process.wait()


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a group of zombies.
        os.killpg(leader, signal.SIGKILL)


def _environment(order: Order) -> dict[str, str]:
    # torch.set_num_threads does not hold on the threads that stand in for streams.
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    environment[PROFILER_VARIABLE] = order.experiment.profiler
    if order.store is None:
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
        environment |= {
            "RANK": str(order.rank),
            "LOCAL_RANK": str(order.local_rank),
            "WORLD_SIZE": str(order.experiment.world_size),
            "LOCAL_WORLD_SIZE": str(order.experiment.world_size),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
    return environment
