"""Runs commands side by side under a time limit, each with a log of its own."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.results import SUMMARY_PREFIX, CheckError

GRACE_S = 5
_POLL_S = 0.02
_ERROR_LINE = re.compile(r"(^|[\s.])(\w*Error|\w*Exception|error): \S")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    log: Path
    variables: Mapping[str, str] = field(default_factory=dict)
    output: Path | None = None
    """Where standard output goes, if not into the log."""


def run_together(commands: Sequence[Command], limit_s: float) -> None:
    """Raise CheckError as soon as one fails or time is up. No process outlives the call."""
    deadline = time.monotonic() + limit_s
    processes: list[subprocess.Popen[bytes]] = []
    try:
        processes.extend(map(_start, commands))
        while True:
            codes = [process.poll() for process in processes]
            for command, code in zip(commands, codes, strict=True):
                if code:
                    raise CheckError(f"{_cause(command.log, code)} (see {_shown(command.log)})")
            if None not in codes:
                return
            if time.monotonic() > deadline:
                log = commands[codes.index(None)].log
                raise CheckError(f"no result after {limit_s:.0f} s (see {_shown(log)})")
            time.sleep(_POLL_S)
    finally:
        _stop(processes)


def summary_in(log: Path) -> str | None:
    """What a job reported for the table."""
    lines = [line for line in _lines(log) if line.startswith(SUMMARY_PREFIX)]
    return lines[-1].removeprefix(SUMMARY_PREFIX) if lines else None


def _start(command: Command) -> subprocess.Popen[bytes]:
    with command.log.open("ab") as log, (command.output or command.log).open("ab") as output:
        return subprocess.Popen(
            command.words,
            env={**os.environ, **command.variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=log,
            start_new_session=True,
        )


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """SIGTERM comes first: jobs then log their stacks, and launchers end their own children."""
    running = [process for process in processes if process.poll() is None]
    for process in running:
        os.killpg(process.pid, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_S
    for process in running:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process can be stuck in the GPU's driver.
            process.wait(1)


def _cause(log: Path, code: int) -> str:
    """The job's own words, else the first error in the log: later ones tend to follow from it."""
    errors = (line.strip() for line in _lines(log) if _ERROR_LINE.search(line))
    ending = f"exit code {code}" if code > 0 else f"ended by {signal.Signals(-code).name}"
    if code < 0:
        return next(errors, ending)
    return summary_in(log) or next(errors, ending)


def _lines(log: Path) -> list[str]:
    return log.read_text(errors="replace").splitlines()


def _shown(log: Path) -> str:
    return f"{log.parent.name}/{log.name}"
