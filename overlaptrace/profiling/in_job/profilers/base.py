"""What the runner and the recorder need from a profiler."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

ProfilerName = Literal["torch", "nsight"]

# Tells a workload or script which kind of range the profiler will see.
PROFILER_VARIABLE = "OVERLAPTRACE_PROFILER"


@dataclass(frozen=True)
class RankInfo:
    """The process that is profiled."""

    rank: int
    world_size: int
    backend: str | None
    cuda: bool
    marks_transfers: bool = False
    """Whether it is known to give its message sizes in comm:* ranges."""


class Profiler(Protocol):
    """One capture. The methods are called in this order; the two step methods repeatedly."""

    def prepare(self) -> None:
        """The slow part of starting, best done one step ahead."""

    def start(self) -> None: ...

    def open_step(self, number: int) -> None: ...

    def close_step(self) -> None: ...

    def stop(self) -> None: ...

    def save(self) -> None:
        """The trace file appears whole or not at all."""

    def discard(self) -> None:
        """Ends the capture, at any point, without a file."""


def make_profiler(
    name: ProfilerName, subject: RankInfo, folder: Path, nsys: str | None
) -> Profiler:
    """A profiler that writes its trace into `folder`."""
    if name == "nsight":
        from overlaptrace.profiling.in_job.profilers.nsight_profiler import NsightProfiler

        return NsightProfiler(subject, folder, nsys)
    from overlaptrace.profiling.in_job.profilers.torch_profiler import TorchProfiler

    return TorchProfiler(subject, folder)


def step_name(number: int) -> str:
    return f"ProfilerStep#{number}"
