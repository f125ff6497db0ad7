"""What each process says of its capture: one line of JSON for each change, in a file of its own."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

REPORT_SUFFIX = ".report"
# Written in place of a report by a Python that could not load the recorder.
UNATTACHED_FILE = "unattached"

Outcome = Literal["waiting", "not_chosen", "capturing", "saved", "failed"]


@dataclass(frozen=True, kw_only=True)
class Report:
    pid: int = field(default_factory=os.getpid)
    time_ns: int = 0
    outcome: Outcome = "waiting"
    rank: int | None = None
    world_size: int | None = None
    cuda: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    frameworks: dict[str, str | None] = field(default_factory=dict)
    frameworks_in_use: tuple[str, ...] = ()
    steps_seen: int = 0

    files: tuple[str, ...] = ()
    """The traces that this process has saved in the scratch folder."""
    profiled_step_ns: int | None = None
    unprofiled_step_ns: int | None = None
    step_before_capture_ns: int | None = None
    step_after_capture_ns: int | None = None
    peak_memory_bytes: int | None = None
    timed: bool = False
    """Whether the figures above are final."""
    paused: bool = False
    """Whether the process has done its last step, and waits to be told to stop."""

    progress: Literal["working", "leaving", "left"] = "working"
    """`leaving` in its `finally` blocks and exit handlers, and `left` after the last of them."""
    stop_signal: int | None = None
    """What to send to a process that has been asked to stop, if no step of it ends."""
    blocked_s: int = 0
    """For how long such a process has been in one collective."""

    problem: str | None = None
    """Why the capture was given up."""
    notices: tuple[str, ...] = ()
    """For whoever watches the job."""
    notes: tuple[str, ...] = ()
    """For whoever reads the run."""
    error: str | None = None
    """The exception that ended the process."""
    phase: str | None = None
    """What a workload's rank is doing."""

    @property
    def is_rank(self) -> bool:
        """False for a launcher or a helper that only imports torch."""
        return self.steps_seen > 0 or self.rank is not None


def append_report(scratch: Path, report: Report) -> None:
    path = scratch / f"{report.pid}{REPORT_SUFFIX}"
    with suppress(FileNotFoundError), path.open("a") as file:  # The job may outlive `record`.
        file.write(json.dumps(vars(report)) + "\n")
