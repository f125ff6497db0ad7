"""What passes between the runner and a rank: files in a scratch folder.

Files, unlike inherited descriptors, also reach a rank that runs under nsys.
"""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from overlaptrace.profiling.workloads.plan import Experiment


class StoreAddress(Struct, frozen=True):
    """Where ranks on several nodes meet."""

    host: str
    port: int
    prefix: str


class Order(Struct, frozen=True, kw_only=True):
    experiment: Experiment
    variant: str
    rank: int
    local_rank: int
    folder: str
    store: StoreAddress | None
    """None for ranks of one node, which meet through a file."""


class Status(Struct, frozen=True, kw_only=True):
    """One line of a rank's status file."""

    pid: int
    time_ns: int
    phase: str
    steps_done: int = 0
    error: str | None = None
    done: bool = False


@dataclass(frozen=True)
class RankFiles:
    scratch: Path
    rank: int

    @property
    def order(self) -> Path:
        return self.scratch / f"{self.rank}.order"

    @property
    def status(self) -> Path:
        return self.scratch / f"{self.rank}.status"

    @property
    def output(self) -> Path:
        return self.scratch / f"{self.rank}.output"

    @property
    def stacks(self) -> Path:
        return self.scratch / f"{self.rank}.stacks"


def lifeline(scratch: Path) -> Path:
    """A named pipe that only the runner holds open for writing: it closes however that ends."""
    return scratch / "lifeline"
