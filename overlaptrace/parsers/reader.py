"""What a reader of one trace format is given, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.head import Head

if TYPE_CHECKING:
    from overlaptrace.parsers.chrome.segments import SegmentMap
    from overlaptrace.parsers.raw import RawProcess


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Nothing here changes how events are interpreted, so what is read can be stored."""

    shown: Path
    """The file's name in messages, where the one being read is an export or was unpacked."""
    limits: Limits
    host: bool = True
    """If false, a reader may leave out the host events that a GPU's figures do not need."""
    nsys: str | None = None
    scratch: Path | None = None
    """Where to put large temporary files."""
    segment_map: "SegmentMap | None" = None
    """Lets a reader split one file among processes."""
    advance: Callable[[int], None] = lambda done: None
    """Told how many bytes of the file have been read."""


class Reader(Protocol):
    """One profiler's files. To add one, implement this in a folder and list it in `READERS`.

    A reader is sent to workers and compared, so make it a frozen dataclass. Every command asks
    every reader about its files, so import polars and the like only in `read`.
    """

    splits: ClassVar[bool] = False
    """Whether `read` makes use of a `segment_map`."""

    def claims(self, head: Head) -> bool:
        """Whether the file is of this format, even if it is damaged."""

    def read(self, path: Path, options: ReadOptions) -> "list[RawProcess]":
        """The events of each process in the file. Raises InputError if it cannot be used."""

    def without_copies(self, paths: list[Path]) -> list[Path]:
        """Which of these files to read, where several can be forms of one capture."""
        return paths
