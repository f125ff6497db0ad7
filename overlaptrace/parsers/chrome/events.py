"""The fields that every event of a Chrome trace has, and what takes the events of a scan."""

from typing import Any, Protocol, Self

from msgspec import Raw, Struct

ABSENT = -1


class Event(Struct, gc=False):
    cat: str = ""
    name: str = ""
    pid: int | str = ABSENT
    tid: int | str = ABSENT
    ts: float = ABSENT
    dur: float = ABSENT
    args: Raw = Raw(b"{}")
    """Left as text, for `decode_args`: they are most of a file, and few events' are needed."""

    @property
    def is_work(self) -> bool:
        """Whether it is device work, in which a field of the wrong type counts as damage."""
        return False


class Collector(Protocol):
    """Keeps what a format needs of a stretch of the event list. It may be sent to a process."""

    @property
    def event_type(self) -> type[Event]: ...

    def add(self, events: list[Any]) -> None: ...

    def extend(self, following: Self) -> None:
        """Takes in what was kept of the next stretch."""
