"""The graph's edges. A node is a moment, and an edge says "at least this long after"."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from overlaptrace.analysis import cpu_noise
from overlaptrace.support.arrays import Ints

Mask = NDArray[np.bool_]
Floats = NDArray[np.floating]
Positions = NDArray[np.signedinteger[Any]]
"""Of nodes, edges or ranks. A graph holds them in 32 bits, as scipy's searches do."""
NONE = -1
"""In place of a row, a moment or a node."""


class Kind(IntEnum):
    """Where two edges bind alike, the earlier kind counts as the cause."""

    WORK = 0
    """To a row's end: from its start or, in a matched collective, from the last arrival."""
    STREAM = 1
    """From the end of the row before it on its stream."""
    WAIT = 2
    """From the end of a row on another stream, which it was told to wait for."""
    COMMUNICATOR = 3
    """From the end of the collective before it on its communicator, on another stream."""
    SMS = 4
    """From the end of a kernel that it was not told to wait for, but that held the device."""
    LAUNCH = 5
    HOST = 6
    """The host's own time between two of its moments."""
    SYNC = 7
    """From a row to the moment at which a host that waited for it can go on."""
    QUEUE = 8
    """From a row to the launch that needed its place in the launch queue."""
    ARRIVAL = 9
    """From a member's start to the point at which its collective can begin."""
    ORDER = 10
    """Takes no time: it gathers moments, such as those that end a step."""
    ORIGIN = 11
    """A recorded time: a rank's first moment, or work that was queued before the capture."""


class Basis(IntEnum):
    """How an edge is known. A replay takes the edges of one basis and of all earlier ones."""

    RECORDED = 0
    LOOSE = 1
    """Timing shows it: the row started late, just as the other ended."""
    POOLED = 2
    """It delayed nothing, but is the likeliest wait that held in every step."""
    TIGHT = 3
    """Timing does not rule it out."""


@dataclass(frozen=True, eq=False)
class Edges:
    source: Positions
    target: Positions
    length: Ints
    kind: NDArray[np.uint8]
    basis: NDArray[np.uint8]

    @classmethod
    def of(
        cls,
        kind: Kind | NDArray[Any],
        source: Positions | int,
        target: Positions,
        length: Ints | int = 0,
        basis: Basis | NDArray[Any] = Basis.RECORDED,
    ) -> Self:
        def spread(value: Any, dtype: type[np.integer[Any]]) -> NDArray[Any]:
            return np.broadcast_to(np.asarray(value).astype(dtype, copy=False), len(target))

        return cls(
            spread(source, np.int32),
            spread(target, np.int32),
            spread(length, np.int64),
            spread(kind, np.uint8),
            spread(basis, np.uint8),
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(
            *(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls))
        )

    def __getitem__(self, chosen: Ints | Mask | slice) -> Self:
        return type(self)(*(getattr(self, f.name)[chosen] for f in fields(self)))

    def __len__(self) -> int:
        return len(self.target)

    @property
    def node_count(self) -> int:
        return int(max(self.source.max(initial=NONE), self.target.max(initial=NONE))) + 1


@dataclass(frozen=True)
class Tolerances:
    """The scale of a device's own delays: a GPU's queue, or the waking of a thread."""

    late_ns: int
    """A row that starts this long after it was ready was held by something."""
    follows_ns: int
    """What starts within this time of another's end may have waited for it."""
    skew_ns: int
    """A host call can seem to return this long before the work that it waited for ends."""
    stall_ns: int
    """A longer delay that no edge accounts for is unexplained, and enters no constant."""
    launch_ns: int
    """The host takes at most this long to launch one kernel. A longer gap holds other work."""


GPU = Tolerances(
    late_ns=8_000, follows_ns=60_000, skew_ns=30_000, stall_ns=100_000, launch_ns=500_000
)
CPU = Tolerances(
    cpu_noise.LATE_NS,
    cpu_noise.FOLLOWS_NS,
    cpu_noise.SKEW_NS,
    cpu_noise.STALL_NS,
    cpu_noise.LONGEST_ENQUEUE_NS,
)
