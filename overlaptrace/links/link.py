"""What every link answers, and the simplest link: a plain rate."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from overlaptrace.support.collectives import ONE_SHARE_STAYS, POINT_TO_POINT
from overlaptrace.support.units import bytes_per_second


class Link(Protocol):
    """Times of collectives on idle GPUs.

    `size_bytes` is the whole buffer, as nccl-tests counts it. `members` are the group's ranks in
    the job, and consecutive ranks fill a node.
    """

    @property
    def name(self) -> str:
        """Text that `parse_link` reads back to the same link."""

    def time_ns(self, collective: str, size_bytes: float, members: range) -> float:
        """The call's time, which never falls as the size grows. A size of 0 gives the latency."""

    def doubt(self, collective: str, size_bytes: float, members: range) -> float:
        """The relative error to expect of `time_ns`: 0.1 is 10 % either way."""


class Layout(NamedTuple):
    """How many ranks a group has, and on how many nodes."""

    ranks: int
    nodes: int

    @classmethod
    def of(cls, members: range, gpus_per_node: int) -> "Layout":
        spanned = abs(members[-1] // gpus_per_node - members[0] // gpus_per_node) + 1
        return cls(len(members), min(len(members), spanned))

    @property
    def per_node(self) -> float:
        return self.ranks / self.nodes

    def used_by(self, collective: str) -> "Layout":
        """The ranks that set the time. For point-to-point calls, that is the furthest pair."""
        return Layout(2, min(self.nodes, 2)) if collective in POINT_TO_POINT else self


def bus_factor(collective: str, ranks: int) -> float:
    """What nccl-tests multiplies a buffer's size by, for the bytes that cross one rank's link."""
    share = (ranks - 1) / ranks
    if collective == "all_reduce":
        return 2 * share
    return share if collective in ONE_SHARE_STAYS else 1.0


@dataclass(frozen=True, slots=True)
class Rate:
    """One bus bandwidth for every size and group, with no latency."""

    bytes_per_s: float

    @property
    def name(self) -> str:
        units = ((1e9, "GB/s"), (1e6, "MB/s"), (1e3, "kB/s"))
        short = (
            f"{self.bytes_per_s / one:g}{unit}" for one, unit in units if self.bytes_per_s >= one
        )
        exact = (text for text in short if bytes_per_second(text) == self.bytes_per_s)
        return next(exact, f"{self.bytes_per_s}B/s")

    def time_ns(self, collective: str, size_bytes: float, members: range) -> float:
        if len(members) < 2:
            return 0.0
        return size_bytes * bus_factor(collective, len(members)) * 1e9 / self.bytes_per_s

    def doubt(self, collective: str, size_bytes: float, members: range) -> float:
        return 0.0
