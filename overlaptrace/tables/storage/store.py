"""The Parquet store: each file's raw events.

An entry is a folder with an index, and a Parquet file for each table of each process. It appears
by a rename, so readers need no lock. One that is missing or damaged only costs another parse.
So does one that was written without the host's events, the first time that they are needed.
"""

import errno
import os
import shutil
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from overlaptrace.model.trace import conform, empty
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.parsers import raw
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.parsers.reading import read_file
from overlaptrace.support.files import replacing
from overlaptrace.tables.storage.cache import INDEX_NAME, entry_name
from overlaptrace.tables.storage.extent import with_extent

TABLES = {
    "work": raw.WORK,
    "calls": raw.CALLS,
    "syncs": raw.SYNCS,
    "ranges": raw.RANGES,
    "messages": raw.MESSAGES,
    "ops": raw.OPS,
    "marks": raw.MARKS,
    "autograd": raw.AUTOGRAD,
}


class _Process(msgspec.Struct):
    identity: Identity
    warnings: list[TraceWarning]
    dropped: dict[str, dict[str, int]]
    has_ops: bool
    has_host: bool
    checksums: dict[str, int]
    """For each table that has rows."""


@dataclass(frozen=True)
class Store:
    folder: Path | None
    """With none, every read parses the file."""

    def add(self, file: TraceFile, options: ReadOptions) -> tuple[list[Identity], str | None]:
        """The file's processes, and why they could not be stored, if so."""
        entry = self._entry(file, options)
        if entry is not None and (index := _read_index(entry, options.host)) is not None:
            with suppress(OSError):  # A read-only cache still serves; it just cannot note the use.
                os.utime(entry)
            return [process.identity for process in index], None
        processes, trouble = self._parse(file, options, entry)
        return [process.identity for process in processes], trouble

    def read(
        self, file: TraceFile, options: ReadOptions, position: int, tables: Collection[str]
    ) -> RawProcess:
        """One of the file's processes, with at least the given tables."""
        entry = self._entry(file, options)
        if entry is not None and (index := _read_index(entry, options.host)) is not None:
            process = _read_process(entry, position, index[position], tables)
            if process is not None:
                return process
        return self._parse(file, options, entry)[0][position]

    def _entry(self, file: TraceFile, options: ReadOptions) -> Path | None:
        return None if self.folder is None else self.folder / entry_name(file, options.limits)

    def _parse(
        self, file: TraceFile, options: ReadOptions, entry: Path | None
    ) -> tuple[list[RawProcess], str | None]:
        scratch = self.folder if self.folder and os.access(self.folder, os.W_OK) else None
        processes = list(map(with_extent, read_file(file, replace(options, scratch=scratch))))
        try:
            if entry is not None:
                _write(entry, processes)
        except OSError as error:
            # A folder in the entry's place is that of another command, which was faster.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                return processes, str(error)
        return processes, None


def _write(entry: Path, processes: list[RawProcess]) -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    shutil.rmtree(entry, ignore_errors=True)  # It is damaged, if it is there.
    with replacing(entry) as folder:
        folder.mkdir()
        with ThreadPoolExecutor() as threads:  # polars writes outside the GIL.
            each = threads.map if len(processes) > 1 else map
            index = list(each(partial(_write_process, folder), count(), processes))
        text = msgspec.json.encode(index)
        (folder / INDEX_NAME).write_bytes(b"[%d,%b]" % (zlib.crc32(text), text))


def _write_process(folder: Path, position: int, process: RawProcess) -> _Process:
    checksums = {}
    for name in TABLES:
        if (table := getattr(process, name)) is not None and table.height:
            content = BytesIO()
            filled = pl.DataFrame([each for each in table if each.null_count() < table.height])
            # Parquet's own encodings leave little to compress, and that would double the time.
            filled.write_parquet(content, compression="uncompressed", statistics=False)
            (folder / f"{position}-{name}.parquet").write_bytes(content.getbuffer())
            checksums[name] = zlib.crc32(content.getbuffer())
    has_ops = process.ops is not None
    return _Process(
        process.identity, process.warnings, process.dropped, has_ops, process.has_host, checksums
    )


def _read_index(entry: Path, host: bool) -> list[_Process] | None:
    """None for an entry that is missing or damaged, or lacks host events that are needed."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        content = (entry / INDEX_NAME).read_bytes()
        checksum, text = msgspec.json.decode(content, type=tuple[int, msgspec.Raw])
        if checksum == zlib.crc32(text):
            index = msgspec.json.decode(text, type=list[_Process])
            return index if not host or all(each.has_host for each in index) else None
    return None


def _read_process(
    entry: Path, position: int, stored: _Process, tables: Collection[str]
) -> RawProcess | None:
    frames: dict[str, Any] = {}
    for name in stored.checksums.keys() & tables:
        try:
            content = (entry / f"{position}-{name}.parquet").read_bytes()
        except OSError:
            return None
        if zlib.crc32(content) != stored.checksums[name]:
            return None
        frames[name] = conform(pl.read_parquet(content), TABLES[name])
    if stored.has_ops:
        frames.setdefault("ops", empty(raw.OPS))
    return RawProcess(
        identity=stored.identity,
        has_host=stored.has_host,
        warnings=stored.warnings,
        dropped=stored.dropped,
        **frames,
    )
