"""What a job's processes are asked to capture."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from .emulation.plan import EmulationPlan

ProfilerName = Literal["torch", "nsight"]

# Holds the scratch folder through which overlaptrace and the processes of one launch talk.
SCRATCH_VARIABLE = "OVERLAPTRACE_RECORD"
# Tells a workload or script which kind of range the profiler will see.
PROFILER_VARIABLE = "OVERLAPTRACE_PROFILER"
# The nsys session's folder, which also gives the session its name.
NSYS_SESSION_VARIABLE = "OVERLAPTRACE_NSYS_SESSION"
# An emulated rank's launcher variables, as NAME=VALUE words, for where torchrun has set its own.
EMULATION_VARIABLE = "OVERLAPTRACE_EMULATE"
# Two files in the scratch folder: the ranks are to leave their scripts, and then may exit.
STOP_FILE = "stop"
EXIT_FILE = "exit"
MAX_TIMED_STEPS = 20
PLAN_FILE = "plan.json"


class CaptureError(Exception):
    """The capture cannot go on. The message is for the user."""


@dataclass(frozen=True, kw_only=True)
class CapturePlan:
    profiler: ProfilerName = "torch"
    nsys: str | None = None
    sync_events: bool = True
    stacks: bool = False
    marks_transfers: bool = False
    """Whether the job is known to give its message sizes in comm:* ranges."""
    ranks: list[int] | None = None
    skip: int = 0
    steps: int = 0
    timed_steps: int = MAX_TIMED_STEPS
    """Steps to time without the profiler, after the capture."""
    duration_s: float | None = None
    """The length of a time window, which takes the place of `skip` and `steps`."""
    delay_s: float = 0
    started_at: float = 0
    """When the delay began, in seconds since the epoch."""
    step_range: str | None = None
    step_module: str | None = None
    stop: bool = False
    stoppable: bool = False
    """Whether the ranks watch for STOP_FILE, as a user's do if they may not outlive `record`."""
    emulation: EmulationPlan | None = None

    @property
    def last_step(self) -> int | None:
        """The step after which every rank exits. One step after the capture is never timed."""
        if not self.stop or self.duration_s is not None:
            return None
        return self.skip + self.steps + 1 + self.timed_steps

    def chosen_ranks(self, world_size: int) -> list[int]:
        return [rank for rank in self.ranks or range(world_size) if rank < world_size]

    def write(self, scratch: Path) -> None:
        (scratch / PLAN_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, scratch: Path) -> "CapturePlan":
        fields = json.loads((scratch / PLAN_FILE).read_text())
        emulation = fields["emulation"] and EmulationPlan.from_json(fields["emulation"])
        return cls(**fields | {"emulation": emulation})
