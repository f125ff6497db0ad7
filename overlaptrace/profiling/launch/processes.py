"""Finds and ends the processes of a job, also those that have left their parent or session."""

import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from overlaptrace.profiling.in_job.plan import SCRATCH_VARIABLE

# Holds the id of the job's first process, in the scratch folder or in one inside it.
PID_FILE = "pid"
_POLL_S = 0.05
_KILL_ROUNDS = 20


class JobProcesses:
    """Those whose environment names `scratch`, and their descendants. No others are signalled.

    `since` is the creation time of a process that is older than the job.
    """

    def __init__(self, scratch: Path, since: float) -> None:
        self.scratch, self._since = scratch, since
        self._known: set[psutil.Process] = set()

    def running(self) -> set[psutil.Process]:
        children: dict[int, list[psutil.Process]] = {}
        found = list(filter(is_running, self._known))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.create_time() >= self._since:
                    children.setdefault(process.ppid(), []).append(process)
                    if process.environ().get(SCRATCH_VARIABLE) == str(self.scratch):
                        found.append(process)
        for process in found:
            found += children.pop(process.pid, [])
        self._known = set(filter(is_running, found))
        return set(self._known)

    def add(self, pid: int) -> None:
        """For the first process, which may have replaced its environment, as `env -i` does."""
        with suppress(psutil.Error):
            self._known.add(psutil.Process(pid))

    def first(self) -> set[psutil.Process]:
        """The process that `record` started, while it runs."""
        pids = {path.read_text().strip() for path in self.scratch.rglob(PID_FILE)}
        return {each for each in self.running() if str(each.pid) in pids}

    def end(self, grace_s: float = 0) -> None:
        """Sends SIGTERM if there is a grace period, and then SIGKILL until none is left."""
        if grace_s:
            send(processes := self.running(), signal.SIGTERM)
            wait_for_exit(processes, grace_s)
        for _ in range(_KILL_ROUNDS):  # One may have started another meanwhile.
            if not (processes := self.running()):
                return
            send(processes, signal.SIGKILL)
            wait_for_exit(processes, 1)


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil refuses a process id that has been used again.
            process.send_signal(number)


def outermost(processes: set[psutil.Process]) -> list[psutil.Process]:
    """Those whose parent is not among them."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [] if process.parent() in processes else [process]
    return sorted(found, key=lambda process: process.pid)


def program_of(process: psutil.Process) -> str:
    """Its name alone: the rest of a command line may hold secrets."""
    with suppress(psutil.Error):
        return process.name()
    return "a program"


def wait_for_exit(processes: Iterable[psutil.Process], timeout_s: float) -> None:
    """Unlike psutil's, this leaves a child's exit code for its Popen to collect."""
    deadline, waiting = time.monotonic() + timeout_s, list(processes)
    while (waiting := list(filter(is_running, waiting))) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def is_running(process: psutil.Process | int) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(process) if isinstance(process, int) else process
        # Until its last thread has gone, a zombie's parent takes it to be alive.
        is_gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_gone
    return False


def same_imports() -> dict[str, str]:
    """Variables under which `python -m` imports the same copy of everything as this process."""
    entries = [str(Path(entry).absolute()) for entry in sys.path]
    return {"PYTHONPATH": os.pathsep.join(entries), "PYTHONSAFEPATH": "1"}
