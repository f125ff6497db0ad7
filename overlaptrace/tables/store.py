"""One cache entry: a file's tables as one Parquet file.

An entry appears by an atomic rename and carries a checksum, so that readers need no lock, and a
kill or a bad disk costs only a second read of the trace.
"""

import io
import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec
import polars as pl

from overlaptrace.model.trace import TABLES, from_tables, tables_of
from overlaptrace.parsers.identity import Identity
from overlaptrace.tables.build import Recording

_CHECKSUM_TAG = b"overlaptrace-crc32:"
_NO_CHECKSUM = b"00000000"


class _Process(msgspec.Struct):
    """In the Parquet footer: whose rows come next, and how many of each table."""

    identity: Identity
    heights: dict[str, int]


def fetch(entry: Path) -> list[Recording] | None:
    """None for an entry that is missing or damaged."""
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    at = content.rfind(_CHECKSUM_TAG) + len(_CHECKSUM_TAG)
    if content[at : at + len(_NO_CHECKSUM)] != _checksum(content, at):
        return None
    with suppress(OSError):  # A read-only cache still serves; it just cannot note the use.
        os.utime(entry)
    footer = pl.read_parquet_metadata(io.BytesIO(content))["processes"]
    rows = pl.read_parquet(io.BytesIO(content))
    recordings, first = [], 0
    for process in msgspec.json.decode(footer, type=list[_Process]):
        tables = {}
        for name, height in process.heights.items():
            tables[name] = rows.select(*TABLES[name]).slice(first, height)
            first += height
        recordings.append(Recording(process.identity, from_tables(tables)))
    return recordings


def store(entry: Path, recordings: list[Recording]) -> int:
    """Returns the entry's size. Raises OSError where the cache cannot be written."""
    tables = [tables_of(recording.trace) for recording in recordings]
    processes = [
        _Process(recording.identity, {name: table.height for name, table in own.items()})
        for recording, own in zip(recordings, tables, strict=True)
    ]
    buffer = io.BytesIO()
    pl.concat([table for own in tables for table in own.values()], how="diagonal").write_parquet(
        buffer,
        compression="lz4",
        statistics=False,
        metadata={
            "processes": msgspec.json.encode(processes).decode(),
            "checksum": (_CHECKSUM_TAG + _NO_CHECKSUM).decode(),
        },
    )
    content = bytearray(buffer.getbuffer())
    at = content.rfind(_CHECKSUM_TAG) + len(_CHECKSUM_TAG)
    content[at : at + len(_NO_CHECKSUM)] = _checksum(content, at)
    temporary = entry.with_name(f"{entry.stem}-{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(entry)
    finally:
        temporary.unlink(missing_ok=True)
    return len(content)


def _checksum(content: bytes | bytearray, at: int) -> bytes:
    """Of everything but the place where it stands."""
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[at + len(_NO_CHECKSUM) :], zlib.crc32(view[:at]))
