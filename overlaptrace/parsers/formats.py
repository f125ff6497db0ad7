"""Tells what a file is from its content."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from overlaptrace.parsers.content import read_head

_HEAD = 16 << 10
# User metadata can push the event list far down, but not this far.
_LONGEST_HEADER = 16 << 20
_KINETO_KEY = re.compile(rb'"(traceEvents|deviceProperties|distributedInfo)"\s*:\s*[\[{]')
_EVENT_KEY = re.compile(rb'"ph"\s*:\s*"')
_CSV_HEADER = re.compile(rb"(?im)^(?=.{0,200}\bstart\b).{0,400}\bduration\b")
_CSV_STREAM = re.compile(rb"(?i)\b(strm|corrid\W+grdx)\b")
# What overlaptrace itself exports for Perfetto is a view of a trace, not a trace.
PERFETTO_KEY = "overlaptraceExport"


class Format(Enum):
    KINETO = auto()
    NSIGHT_SQLITE = auto()
    NSIGHT_REPORT = auto()
    NSIGHT_CSV = auto()
    SAVED_RESULT = auto()
    OTHER_JSON = auto()
    OTHER_SQLITE = auto()
    EMPTY = auto()
    UNKNOWN = auto()


TRACE_FORMATS = (Format.KINETO, Format.NSIGHT_SQLITE, Format.NSIGHT_REPORT, Format.NSIGHT_CSV)


@dataclass(frozen=True)
class TraceFile:
    path: Path
    format: Format
    size: int
    shown: Path
    """What the user calls it: `path`, or the archive's path followed by its path in there."""
    archive: Path | None = None
    """The archive that it was unpacked from."""


def sniff(path: Path) -> Format:
    head = read_head(path, _HEAD)
    text = head.lstrip()
    if head.startswith(b"SQLite format 3\0"):
        from overlaptrace.parsers.nsight.database import is_nsight_export

        return Format.NSIGHT_SQLITE if is_nsight_export(path) else Format.OTHER_SQLITE
    if head.startswith(b"NVIDIA Tegra Profiler Report"):
        return Format.NSIGHT_REPORT
    if text.startswith(b"{"):
        return _json_object(path, head)
    if text.startswith(b"[") and _EVENT_KEY.search(text) and text[1:].lstrip().startswith(b"{"):
        return Format.KINETO
    if _CSV_HEADER.search(head) and _CSV_STREAM.search(head):
        return Format.NSIGHT_CSV
    if text.startswith(b"["):
        return Format.OTHER_JSON
    return Format.UNKNOWN if text or len(head) == _HEAD else Format.EMPTY


def _json_object(path: Path, head: bytes) -> Format:
    if f'"{PERFETTO_KEY}"'.encode() in head[:100]:
        return Format.OTHER_JSON
    if _KINETO_KEY.search(head):
        return Format.KINETO
    if len(head) == _HEAD and b'"overlap_pct"' not in head:
        head = read_head(path, _LONGEST_HEADER)
        if _KINETO_KEY.search(head):
            return Format.KINETO
    if b'"overlap_pct"' in head and (b'"schema_version"' in head or b'"exposed_ns"' in head):
        return Format.SAVED_RESULT
    if re.match(rb'\s*\{\s*"schema_version"', head) and path.suffix.lower() == ".json":
        return Format.SAVED_RESULT
    if re.match(rb'\s*\{\s*"schemaVersion"', head) and not head.rstrip().endswith(b"}"):
        return Format.KINETO  # Cut off within its first lines.
    return Format.OTHER_JSON
