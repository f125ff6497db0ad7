"""The temporary folder of one command, and a watchdog that clears up if that command is killed.

The watchdog is this module, run as `python -m ... FOLDER SINCE`.
"""

import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import environ
from pathlib import Path

import psutil

from overlaptrace.profiling.experiments.worktrees import remove_worktrees
from overlaptrace.profiling.launch.processes import end_processes, same_imports
from overlaptrace.profiling.launch.signals import JOB_SIGNALS, handling_signals

# Time for nsys, which ends by itself after the job, to clear up.
_GRACE_S = 2


@contextmanager
def workspace(*, owns_jobs: bool) -> Iterator[Path]:
    """With `owns_jobs`, no job that works in the folder outlives this process."""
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
                _remove(folder)


def _ignore_signals() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _remove(folder: Path) -> None:
    remove_worktrees(folder)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()  # Only the parent holds the other end, so this returns however that ends.
    end_processes(Path(sys.argv[1]), float(sys.argv[2]), _GRACE_S)
    _remove(Path(sys.argv[1]))
