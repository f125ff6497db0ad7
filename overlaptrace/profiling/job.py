"""Runs a user's command with the recorder attached, and leaves its streams and signals its own."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from overlaptrace.profiling.in_job.plan import (
    PLAN_FILE,
    RECORD_VARIABLE,
    REPORT_SUFFIX,
    CapturePlan,
    Report,
)
from overlaptrace.profiling.in_job.profilers.base import PROFILER_VARIABLE
from overlaptrace.profiling.nsight_session import NsysLaunch
from overlaptrace.profiling.signals import STOP_SIGNALS, handling_signals
from overlaptrace.runs.folder import write_json
from overlaptrace.support.errors import InputError

_POLL_S = 0.2
# Schedulers send the last two to ask for a checkpoint.
_FORWARDED = (*STOP_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


@dataclass(frozen=True)
class JobResult:
    exit_code: int
    interrupted: bool
    reports: list[Report]
    unattached: str | None
    """A Python of the job that could not load the recorder, and why."""


def check_command(command: Sequence[str]) -> None:
    if shutil.which(command[0]) is None:
        hint = " Put `python` before a script." if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: no such program, or it is not executable.{hint}")


def run_job(
    command: Sequence[str], plan: CapturePlan, on_reports: Callable[[list[Report]], None]
) -> JobResult:
    signals: list[int] = []
    with (
        handling_signals(signals.append, _FORWARDED),
        tempfile.TemporaryDirectory(prefix="overlaptrace-", ignore_cleanup_errors=True) as name,
    ):
        scratch = Path(name)
        write_json(scratch / PLAN_FILE, plan)
        job = _start(command, plan, scratch)
        reports = _Reports(scratch, on_reports)
        forwarded = 0
        while (exit_code := job.poll()) is None:
            while forwarded < len(signals) and _forward(job, signals[forwarded]):
                forwarded += 1
            reports.refresh()
            time.sleep(_POLL_S)
        if isinstance(job, NsysLaunch) and (failure := job.failure_to_start()):
            raise InputError(failure)
        unattached = scratch / "unattached"
        return JobResult(
            exit_code=exit_code,
            interrupted=any(number in STOP_SIGNALS for number in signals),
            reports=reports.refresh(),
            unattached=unattached.read_text() if unattached.exists() else None,
        )


def _start(
    command: Sequence[str], plan: CapturePlan, scratch: Path
) -> "subprocess.Popen[bytes] | NsysLaunch":
    search_path = [str(Path(__file__).parent / "in_job" / "startup"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        RECORD_VARIABLE: str(scratch),
        PROFILER_VARIABLE: plan.profiler,
    }
    if plan.nsys is not None:
        return NsysLaunch(plan.nsys, command, environment, (0, 1, 2), scratch)
    # MPI launchers talk to a job through inherited descriptors.
    return subprocess.Popen(command, env=environment, close_fds=False)


def _forward(job: "subprocess.Popen[bytes] | NsysLaunch", number: int) -> bool:
    """False if the job cannot be reached yet."""
    if not isinstance(job, NsysLaunch):
        if not (number in _FROM_THE_KEYBOARD and _in_the_foreground()):
            job.send_signal(number)
        return True
    # nsys puts the job in a session of its own, out of the terminal's reach.
    if (pid := job.job_pid) is not None:
        with suppress(ProcessLookupError):
            (os.killpg if number in _FROM_THE_KEYBOARD else os.kill)(pid, number)
    return pid is not None


def _in_the_foreground() -> bool:
    """Then the terminal has sent Ctrl-C to the job as well."""
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class _Reports:
    """The latest report of each process. They are read only when the folder has changed."""

    def __init__(self, scratch: Path, on_change: Callable[[list[Report]], None]) -> None:
        self._scratch, self._on_change = scratch, on_change
        self._read_at_ns = 0
        self._reports: list[Report] = []

    def refresh(self) -> list[Report]:
        # A cleaner may empty the temporary folder under a long job, and standard error may
        # close. Neither is a reason to abandon the job.
        with suppress(OSError):
            # The margin is for file systems with coarse times.
            if self._scratch.stat().st_mtime_ns > self._read_at_ns - 2 * 10**9:
                self._read_at_ns = time.time_ns()
                paths = sorted(self._scratch.glob(f"*{REPORT_SUFFIX}"))
                self._reports = [msgspec.json.decode(p.read_bytes(), type=Report) for p in paths]
                self._on_change(self._reports)
        return self._reports
