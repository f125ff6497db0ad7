"""What a reader of one trace format is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.chrome.segments import SegmentMap


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Nothing here changes how events are interpreted, so what is read can be stored."""

    shown: Path
    """The file's name in messages, where the one being read is an export or was unpacked."""
    limits: Limits
    nsys: str | None = None
    scratch: Path | None = None
    """Where to put large temporary files."""
    segment_map: SegmentMap | None = None
    """Lets a reader split one file among processes."""
    advance: Callable[[int], None] = lambda done: None
    """Told how many bytes of the file have been read."""
