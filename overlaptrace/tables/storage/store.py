"""The Parquet store: the raw events of each batch of files.

An entry is a folder with an index, and a Parquet file for each table of each part. A part is a
batch of the files' processes. An entry appears by a rename, so readers need no lock. One that is
missing or damaged only costs another parse. So does one that was written without the host's
events, the first time that they are needed.
"""

import errno
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import product, starmap
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from overlaptrace.model.settings import Settings
from overlaptrace.model.trace import conform, empty
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.parsers import raw
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.parsers.reading import read_file
from overlaptrace.support.files import replacing
from overlaptrace.support.grouping import grouped
from overlaptrace.tables.batch import RawBatch, process_column, with_process
from overlaptrace.tables.storage.cache import INDEX_NAME, Parsed, entry_name
from overlaptrace.tables.storage.extent import with_extent
from overlaptrace.tables.storage.packing import BATCH_EVENTS, packed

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
    file: int
    part: int
    warnings: list[TraceWarning]
    dropped: dict[str, dict[str, int]]
    has_ops: bool
    has_host: bool
    rows: dict[str, tuple[int, int]]
    """For each table in which it has any: its first row in the part, and how many."""


class _Index(msgspec.Struct):
    processes: list[_Process]
    checksums: dict[str, int]
    """Of each Parquet file."""


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    files: Sequence[TraceFile]


@dataclass(frozen=True)
class Stored:
    """Where a process is in the store."""

    entry: Entry
    position: int
    part: int
    events: int


_Tables = dict[tuple[int, str], pl.DataFrame]
"""By part and name."""


@dataclass(frozen=True)
class Store:
    folder: Path | None
    """With none, every read parses the files."""
    settings: Settings
    host: bool
    """Whether the host's events are needed."""

    def add(
        self, files: Sequence[TraceFile], parsed: Parsed | None = None, **options: Any
    ) -> tuple[list[list[tuple[Identity, Stored]]], str | None]:
        """Each file's processes, and why they could not be stored, if so.

        `options` are further `ReadOptions`.
        """
        name = parsed.entry_name if parsed else entry_name(files, self.settings.limits)
        entry, trouble = Entry(name, files), None
        index: _Index | None
        if parsed:
            index, _, trouble = self._keep(entry, [parsed.processes])
        elif self.folder is not None and (index := self._index(entry)) is not None:
            with suppress(OSError):  # A read-only cache still serves; it just cannot note the use.
                os.utime(self.folder / entry.name)
        else:
            index, _, trouble = self._parse(entry, **options)
        found: list[list[tuple[Identity, Stored]]] = [[] for _ in files]
        for position, own in enumerate(index.processes):
            events = sum(count for _, count in own.rows.values())
            found[own.file].append((own.identity, Stored(entry, position, own.part, events)))
        return found, trouble

    def read(self, chosen: Sequence[Stored], names: Collection[str]) -> RawBatch:
        """The chosen processes, with the tables of those names. The others are empty."""
        opened = {
            entry: self._open(entry, {each.part for each in own}, names)
            for entry, own in grouped(chosen, lambda each: each.entry).items()
        }
        processes = [opened[each.entry][0].processes[each.position] for each in chosen]
        frames = {name: empty(with_process(schema)) for name, schema in TABLES.items()}
        for name in names:
            slices = [
                opened[each.entry][1][own.part, name].slice(*own.rows[name])
                for each, own in zip(chosen, processes, strict=True)
                if name in own.rows
            ]
            if slices:
                owners = process_column(own.rows.get(name, (0, 0))[1] for own in processes)
                frames[name] = conform(_joined(slices).hstack([owners]), with_process(TABLES[name]))
        return RawBatch(
            identities=[own.identity for own in processes],
            warnings=[own.warnings for own in processes],
            dropped=[own.dropped for own in processes],
            has_ops=[own.has_ops for own in processes],
            **frames,
        )

    def _index(self, entry: Entry) -> _Index | None:
        return None if self.folder is None else _read_index(self.folder / entry.name, self.host)

    def _open(
        self, entry: Entry, parts: Collection[int], names: Collection[str]
    ) -> tuple[_Index, _Tables]:
        if self.folder is not None and (index := self._index(entry)) is not None:
            tables = _read_tables(self.folder / entry.name, index, product(parts, names))
            if tables is not None:
                return index, tables
        return self._parse(entry)[:2]

    def _parse(self, entry: Entry, **options: Any) -> tuple[_Index, _Tables, str | None]:
        options |= {"limits": self.settings.limits, "nsys": self.settings.nsys, "host": self.host}
        if self.folder and os.access(self.folder, os.W_OK):
            options["scratch"] = self.folder
        read = (read_file(file, ReadOptions(shown=file.shown, **options)) for file in entry.files)
        return self._keep(entry, read)

    def _keep(
        self, entry: Entry, files: Iterable[list[RawProcess]]
    ) -> tuple[_Index, _Tables, str | None]:
        index, tables = _in_parts(
            [(number, with_extent(each)) for number, own in enumerate(files) for each in own]
        )
        try:
            if self.folder is not None:
                _write(self.folder / entry.name, index, tables)
        except OSError as error:
            # A folder in the entry's place is that of another command, which was faster.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                return index, tables, str(error)
        return index, tables, None


def _in_parts(processes: list[tuple[int, RawProcess]]) -> tuple[_Index, _Tables]:
    """`processes` each come with the number of their file."""
    index, pieces = _Index([], {}), defaultdict[tuple[int, str], list[pl.DataFrame]](list)
    parts = packed(processes, lambda each: sum(map(len, _filled(each[1]).values())), BATCH_EVENTS)
    for part, members in enumerate(parts):
        for file, own in members:
            rows = {}
            for name, table in _filled(own).items():
                rows[name] = sum(map(len, pieces[part, name])), table.height
                pieces[part, name].append(table)
            facts = own.warnings, own.dropped, own.ops is not None, own.has_host
            index.processes.append(_Process(own.identity, file, part, *facts, rows))
    return index, {key: _joined(own) for key, own in pieces.items()}


def _filled(process: RawProcess) -> dict[str, pl.DataFrame]:
    tables = {name: getattr(process, name) for name in TABLES}
    return {name: table for name, table in tables.items() if table is not None and table.height}


def _joined(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, how="diagonal", rechunk=True) if len(frames) > 1 else frames[0]


def _file_name(part: int, name: str) -> str:
    return f"{part}-{name}.parquet"


def _write(entry: Path, index: _Index, tables: _Tables) -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    shutil.rmtree(entry, ignore_errors=True)  # It is damaged, if it is there.
    with replacing(entry) as folder:
        folder.mkdir()
        names = list(starmap(_file_name, tables))
        with ThreadPoolExecutor(pl.thread_pool_size()) as threads:  # polars works outside the GIL.
            checksums = threads.map(_write_table, map(folder.joinpath, names), tables.values())
            index.checksums = dict(zip(names, checksums, strict=True))
        text = msgspec.json.encode(index)
        (folder / INDEX_NAME).write_bytes(b"[%d,%b]" % (zlib.crc32(text), text))


def _write_table(path: Path, table: pl.DataFrame) -> int:
    content = BytesIO()
    filled = pl.DataFrame([each for each in table if each.null_count() < table.height])
    # Parquet's own encodings leave little to compress, and that would double the time.
    filled.write_parquet(content, compression="uncompressed", statistics=False)
    path.write_bytes(content.getbuffer())
    return zlib.crc32(content.getbuffer())


def _read_index(entry: Path, host: bool) -> _Index | None:
    """None for an entry that is missing or damaged, or lacks host events that are needed."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        content = (entry / INDEX_NAME).read_bytes()
        checksum, text = msgspec.json.decode(content, type=tuple[int, msgspec.Raw])
        if checksum == zlib.crc32(text):
            index = msgspec.json.decode(text, type=_Index)
            return index if not host or all(each.has_host for each in index.processes) else None
    return None


def _read_tables(entry: Path, index: _Index, wanted: Iterable[tuple[int, str]]) -> _Tables | None:
    """None if one of them is damaged."""
    tables = {}
    for key in wanted:
        if (checksum := index.checksums.get(_file_name(*key))) is not None:
            try:
                content = (entry / _file_name(*key)).read_bytes()
            except OSError:
                return None
            if zlib.crc32(content) != checksum:
                return None
            tables[key] = pl.read_parquet(content)
    return tables
