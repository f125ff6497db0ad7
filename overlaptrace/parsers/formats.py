"""The list of readers, and what a file is, going by its content."""

import re
from dataclasses import dataclass
from pathlib import Path

from overlaptrace.parsers.foreign import FOREIGN, Unread
from overlaptrace.parsers.head import Head
from overlaptrace.parsers.kineto import KinetoReader
from overlaptrace.parsers.nsight import NsightReader
from overlaptrace.parsers.reader import Reader

READERS: tuple[Reader, ...] = (
    KinetoReader(),
    NsightReader(),
)

# What overlaptrace itself exports for Perfetto is a view of a trace, not a trace.
PERFETTO_KEY = "overlaptraceExport"
ZIP_MAGIC = (b"PK\3\4", b"PK\5\6")


@dataclass(frozen=True)
class TraceFile:
    path: Path
    reader: Reader
    size: int
    shown: Path
    """What the user calls it: `path`, or the archive's path followed by its path in there."""
    archive: Path | None = None
    """The archive that it was unpacked from."""
    compressed: bool = False


def _is_archive(head: Head) -> bool:
    is_zip = head.raw.startswith(ZIP_MAGIC) and not head.compressed
    return is_zip or head.raw.startswith((b"ustar\0", b"ustar  \0"), 257)


def _is_saved_result(head: Head) -> bool:
    text = head.text
    if not text.startswith(b"{") or b'"traceEvents"' in text:
        return False
    if b'"overlap_pct"' in text and (b'"schema_version"' in text or b'"exposed_ns"' in text):
        return True
    return bool(re.match(rb'\{\s*"schema_version"', text)) and ".json" in head.path.name.lower()


def _is_cut_early(head: Head) -> bool:
    """Too little was written to tell what it was to be."""
    text = head.text.rstrip()
    is_open_json = text.startswith((b"{", b"[")) and not text.endswith((b"}", b"]"))
    return head.damage is not None or (head.is_whole and is_open_json and len(text) < 256)


ARCHIVE = Unread(
    "an archive beside other traces, or deep in other archives, is read only if you name it",
    _is_archive,
    "Give it alone, or unpack it.",
    may_hold_ranks=True,
)
SAVED_RESULT = Unread("a saved result holds figures, but no timeline", _is_saved_result)
PERFETTO_EXPORT = Unread(
    "it is overlaptrace's own export for Perfetto, which is not a trace",
    lambda head: f'"{PERFETTO_KEY}"'.encode() in head.text[:100],
)
OTHER_DATABASE = Unread(
    "it is another tool's SQLite database, not an Nsight Systems export",
    lambda head: head.tables is not None,
)
CORRUPT_DATABASE = Unread(
    "cannot read this SQLite file: it is corrupt or incomplete",
    lambda head: head.is_sqlite,
    "Export the report again with `nsys export --type=sqlite`.",
)
CUT_EARLY = Unread(
    "it is cut off or corrupt before anything can be read",
    _is_cut_early,
    "Copy or record it again.",
)
OTHER_JSON = Unread(
    "it is JSON, but not a trace: it has no traceEvents list",
    lambda head: head.text.startswith((b"{", b"[")),
)
EMPTY = Unread(
    "the file is empty; whatever wrote it may have failed or been stopped",
    lambda head: head.is_whole and not head.text,
)
UNKNOWN = Unread("it is not in a format that overlaptrace reads, or its start is lost")

# A reader could mistake these for its own: many tools write Chrome's JSON.
_BEFORE_READERS = (ARCHIVE, PERFETTO_EXPORT, *FOREIGN)
_AFTER_READERS = (SAVED_RESULT, OTHER_DATABASE, CORRUPT_DATABASE, CUT_EARLY, OTHER_JSON, EMPTY)


def identify(head: Head) -> Reader | Unread:
    """The file's reader, or else the kind of file that it is."""
    return (
        next((kind for kind in _BEFORE_READERS if kind.matches(head)), None)
        or next((reader for reader in READERS if reader.claims(head)), None)
        or next((kind for kind in _AFTER_READERS if kind.matches(head)), UNKNOWN)
    )
