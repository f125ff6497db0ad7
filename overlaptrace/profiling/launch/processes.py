"""Finds and ends the processes of a job, also those that have left their parent or session."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from overlaptrace.profiling.in_job.plan import SCRATCH_VARIABLE

_POLL_S = 0.05
_KILL_ROUNDS = 20


def job_processes(scratch: Path, since: float) -> set[psutil.Process]:
    """Those whose environment names `scratch`, or a folder in it, and their descendants.

    `since` is the creation time of a process that is older than the job.
    """
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in found and process.create_time() >= since:
                named = process.environ().get(SCRATCH_VARIABLE)
                if named is not None and Path(named).is_relative_to(scratch):
                    found |= {process, *process.children(recursive=True)}
    return found


def end_processes(
    scratch: Path, since: float, grace_s: float, known: Iterable[psutil.Process] = ()
) -> None:
    """Sends SIGTERM if there is a grace period, and then SIGKILL until none is left."""
    processes = job_processes(scratch, since) | set(known)
    if grace_s:
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
        wait_for_exit(processes, grace_s)
    for _ in range(_KILL_ROUNDS):  # One may have started another meanwhile.
        processes = set(filter(is_running, processes | job_processes(scratch, since)))
        if not processes:
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        wait_for_exit(processes, 1)


def wait_for_exit(processes: Iterable[psutil.Process], timeout_s: float) -> None:
    """Unlike psutil's, this leaves a child's exit code for its Popen to collect."""
    deadline, waiting = time.monotonic() + timeout_s, list(processes)
    while (waiting := list(filter(is_running, waiting))) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def is_running(process: psutil.Process | int) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def same_imports() -> dict[str, str]:
    """Variables under which `python -m` imports the same copy of everything as this process."""
    entries = [str(Path(entry).absolute()) for entry in sys.path]
    return {"PYTHONPATH": os.pathsep.join(entries), "PYTHONSAFEPATH": "1"}
