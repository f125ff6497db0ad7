"""The temporary folder of one command, and a watchdog that clears up if that command is killed.

The watchdog is this module, run as `python -m ... FOLDER SINCE`.
"""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from os import environ
from pathlib import Path

import psutil

from overlaptrace.profiling.experiments.worktrees import keep_all_job_files, remove_worktrees
from overlaptrace.profiling.in_job.plan import PLAN_FILE, CapturePlan
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.ending import Ending
from overlaptrace.profiling.launch.held_back import discard_checkpoints
from overlaptrace.profiling.launch.peers import Peers
from overlaptrace.profiling.launch.processes import JobProcesses, same_imports, send
from overlaptrace.profiling.launch.reports import ReportReader
from overlaptrace.profiling.launch.signals import JOB_SIGNALS, handling_signals

# Time for nsys, which ends by itself after the job, to clear up.
_GRACE_S = 2
_POLL_S = 0.1


@contextmanager
def workspace(say: Callable[[str], None], *, owns_jobs: bool) -> Iterator[Path]:
    """With `owns_jobs`, a job that works in the folder is ended if this process is killed."""
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="overlaptrace-"))
        if owns_jobs:
            watchdog = subprocess.Popen(
                [sys.executable, "-m", __name__, folder, repr(psutil.Process().create_time())],
                env=environ | same_imports(),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=_ignore_signals,
            )
            stack.callback(watchdog.communicate)
            stack.callback(watchdog.kill)
        try:
            yield folder
        finally:
            with handling_signals(lambda number: None):
                _remove(folder, say)


def _ignore_signals() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _remove(folder: Path, say: Callable[[str], None]) -> None:
    keep_all_job_files(folder, say)
    remove_worktrees(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _end_job(scratch: Path, since: float) -> None:
    processes, reader = JobProcesses(scratch, since), ReportReader(scratch)
    if not CapturePlan.read(scratch).stoppable:
        processes.end(_GRACE_S)
        return

    def look() -> list[Report]:
        time.sleep(_POLL_S)
        return reader.read()

    send(processes.running(), signal.SIGCONT)  # `record` may have been holding the launchers.
    ending = Ending(processes, look, print)
    ending.stop(Peers())
    while not ending.is_over():
        look()


if __name__ == "__main__":
    sys.stdin.read()  # Only the parent holds the other end, so this returns however that ends.
    for plan in Path(sys.argv[1]).glob(f"*/{PLAN_FILE}"):
        _end_job(plan.parent, float(sys.argv[2]))
        discard_checkpoints(plan.parent, print)
    _remove(Path(sys.argv[1]), print)
