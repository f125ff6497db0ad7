"""What a file says about the process that it recorded."""

import re
from pathlib import Path

from msgspec import Struct

_NUMBER = r"[-_ =.\[(]?([0-9]{1,7})(?![0-9])"
_RANK_IN_NAME = re.compile(rf"(?<![a-z])rank{_NUMBER}", re.IGNORECASE)
# In the middle of a name, `worker-0` is a host: Kubernetes names its pods so.
_WORKER_IN_NAME = re.compile(rf"(?:^worker|(?<![a-z])worker(?=[0-9])){_NUMBER}", re.IGNORECASE)


class Device(Struct, frozen=True):
    device: int
    name: str | None
    sm_count: int | None


class Group(Struct, frozen=True, kw_only=True):
    """A process group or communicator that the process is in."""

    name: str
    description: str | None = None
    size: int | None = None
    ranks: tuple[int, ...] | None = None
    """Its members as ranks of the job, in the group's own order."""


class Identity(Struct, frozen=True, kw_only=True):
    profiler: str
    rank: int | None = None
    world_size: int | None = None
    pid: int | None = None
    host: str | None = None
    devices: tuple[Device, ...] = ()
    groups: tuple[Group, ...] = ()
    only_group_size: int | None = None
    """The world size, if the process has no group but the default one."""
    device: str | None = None
    """The GPU model, or "cpu". This and the rest are filled in from the events, not by readers."""
    has_work: bool = False
    serves: bool = False
    """Whether it has the step ranges of vLLM or SGLang."""
    start_ns: int = 0
    end_ns: int = 0


def rank_in_name(path: Path) -> int | None:
    """From the file's name, or else from a folder that is named for a rank and nothing more."""
    named = (
        _RANK_IN_NAME.search(path.name)
        or _RANK_IN_NAME.fullmatch(path.parent.name)
        or _WORKER_IN_NAME.search(path.name)
    )
    return int(named[1]) if named else None
