"""The fields that every event of a Chrome trace has, and what takes the events of a scan."""

from typing import Any, Protocol

from msgspec import Struct

ABSENT = -1


class Event(Struct, gc=False):
    """A format adds `args`, a struct of the arguments that it needs. All others are skipped."""

    cat: str = ""
    name: str = ""
    pid: int | str = ABSENT
    tid: int | str = ABSENT
    ts: float = ABSENT
    dur: float = ABSENT

    @property
    def is_work(self) -> bool:
        """Whether it is device work, in which a field of the wrong type counts as damage."""
        return False


class Collector(Protocol):
    """Keeps what a format needs of a stretch of the event list. It may be sent to a process."""

    @property
    def event_type(self) -> type[Event]: ...

    def add(self, events: list[Any]) -> None: ...
