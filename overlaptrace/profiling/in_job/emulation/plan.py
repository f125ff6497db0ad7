"""Which rank of how many a process is to be, and how long its collectives take."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class GroupTimes:
    """The link model's answers for a group of so many ranks on so many nodes."""

    ranks: int
    nodes: int
    channels: int
    """How many SMs NCCL would take for a large collective."""
    sizes: list[float]
    times_ns: dict[str, list[float]]
    """For each collective, its time at each of `sizes`."""

    def time_ns(self, collective: str, size_bytes: int) -> float:
        right = min(bisect_right(self.sizes, size_bytes), len(self.sizes) - 1)
        small, large = self.sizes[right - 1 : right + 1]
        short, long = self.times_ns[collective][right - 1 : right + 1]
        return short + (long - short) * (size_bytes - small) / (large - small)


@dataclass(frozen=True, kw_only=True)
class LinkTimes:
    """A link as tables, since the job's Python may be unable to import the link model."""

    name: str
    gpus_per_node: int
    groups: list[GroupTimes]
    network_note: str | None = None
    """What to say if a group spans nodes, and the network is a guess."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "LinkTimes":
        return cls(groups=[GroupTimes(**each) for each in fields.pop("groups")], **fields)

    def layout(self, members: Sequence[int]) -> tuple[int, int]:
        return len(members), len({member // self.gpus_per_node for member in members})

    def nearest(self, members: Sequence[int]) -> GroupTimes:
        """The table of this group. One that no device mesh could make gets the most like it."""
        ranks, nodes = self.layout(members)
        return min(
            self.groups,
            key=lambda each: (
                (each.nodes > 1) != (nodes > 1),
                math.hypot(math.log(each.ranks / ranks), math.log(each.nodes / nodes)),
            ),
        )


@dataclass(frozen=True, kw_only=True)
class EmulationPlan:
    world_size: int
    rank: int
    link: LinkTimes
    axis_links: dict[str, LinkTimes]
    axis_pattern: str
    """Matches a group's description in snake case, with a named group for each axis."""

    def axis_of(self, description: str) -> str | None:
        found = re.fullmatch(self.axis_pattern, re.sub("[ -]", "_", description.lower()))
        return found.lastgroup if found else None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "EmulationPlan":
        link, by_axis = LinkTimes.from_json(fields.pop("link")), fields.pop("axis_links")
        axis_links = {axis: LinkTimes.from_json(own) for axis, own in by_axis.items()}
        return cls(link=link, axis_links=axis_links, **fields)
