"""The processes of one launch, with or without nsys around them."""

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from overlaptrace.profiling.in_job.plan import (
    PROFILER_VARIABLE,
    SCRATCH_VARIABLE,
    STOP_FILE,
    CapturePlan,
)
from overlaptrace.profiling.launch.nsight_session import NsysSession
from overlaptrace.profiling.launch.processes import end_processes, wait_for_exit
from overlaptrace.support.errors import InputError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_NSYS_START_S = 10
# For a script's `finally` blocks and exit handlers, and then for its answer to SIGTERM.
_EXIT_S = 30
TERMINATE_S = 10


class Job:
    """With `log`, the job has no terminal and its output goes there. Else it has our streams."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        plan: CapturePlan,
        scratch: Path,
        *,
        folder: Path | None = None,
        log: Path | None = None,
    ) -> None:
        self.scratch = scratch
        self._since = psutil.Process().create_time()
        environment = {**environment, PROFILER_VARIABLE: plan.profiler}
        streams = [0, 1, 2]
        if log is not None:
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            streams = [os.open(os.devnull, os.O_RDONLY), output, output]
        self._process: subprocess.Popen[bytes] | NsysSession
        try:
            if plan.nsys is not None:
                self._process = NsysSession(plan, command, environment, folder, streams, scratch)
            else:
                self._process = subprocess.Popen(
                    command,
                    env=environment | {SCRATCH_VARIABLE: str(scratch)},
                    cwd=folder,
                    stdin=streams[0],
                    stdout=streams[1],
                    stderr=streams[2],
                    close_fds=False,  # MPI launchers talk to a job through inherited descriptors.
                    start_new_session=log is not None,
                )
        except OSError as error:
            raise InputError(f"{command[0]}: it cannot be started: {error.strerror}.") from None
        finally:
            for descriptor in set(streams) if log is not None else ():
                os.close(descriptor)

    def poll(self) -> int | None:
        """The exit code, negative for a signal."""
        return self._process.poll()

    def send_signal(self, number: int) -> None:
        if (pid := self._pid()) is not None and self.poll() is None:
            # Under nsys the job is out of the terminal's reach, which signals a whole group.
            from_keyboard = number in (signal.SIGINT, signal.SIGQUIT)
            to_group = from_keyboard and isinstance(self._process, NsysSession)
            with suppress(ProcessLookupError):
                (os.killpg if to_group else os.kill)(pid, number)

    def release(self, paused: Iterable[int]) -> None:
        """Lets the paused ranks exit, waits for them and their launchers, and ends the rest."""
        members = self._members()
        leaving = {each for each in members if each.pid in set(paused)}
        with suppress(psutil.Error):
            leaving |= {parent for each in leaving for parent in each.parents()} & members
            # A script would take the exit for success, and go on to its next command.
            for shell in self._outer_shells(leaving):
                shell.terminate()
        (self.scratch / STOP_FILE).touch()
        wait_for_exit(leaving, _EXIT_S)
        end_processes(self.scratch, self._since, TERMINATE_S, members)

    def end(self, grace_s: float = 0) -> None:
        """Ends whatever is left of the job."""
        end_processes(self.scratch, self._since, grace_s, self._members())

    def wait(self) -> None:
        self._process.wait()

    def _pid(self) -> int | None:
        deadline = time.monotonic() + _NSYS_START_S
        with suppress(InputError):
            while self._process.pid is None and self.poll() is None:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        return self._process.pid

    def _members(self) -> set[psutil.Process]:
        with suppress(psutil.Error):
            if (pid := self._pid()) is not None and self.poll() is None:
                root = psutil.Process(pid)
                return {root, *root.children(recursive=True)}
        return set()

    def _outer_shells(self, leaving: set[psutil.Process]) -> list[psutil.Process]:
        """The shells that started the launcher, not any that a launcher started."""
        shells, level = [], [each for each in leaving if each.pid == self._process.pid]
        while level := [each for each in level if Path(each.exe()).name in _SHELLS]:
            shells += level
            level = [child for shell in level for child in shell.children() if child in leaving]
        return shells
