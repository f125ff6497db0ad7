"""The start of a file, from which its format is told."""

import json
import re
import sqlite3
import sys
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path

from overlaptrace.parsers.content import BLOCK_BYTES, ByteStream

HEAD_BYTES = 16 << 10
# User metadata can push a trace's event list far down, but not this far.
_LONG_HEAD_BYTES = 16 << 20
_MOST_SCHEMA_BLOCKS = (2 << 30) // BLOCK_BYTES
_TABLE_NAME = re.compile(rb"CREATE TABLE (?:IF NOT EXISTS )?[\"'`\[]?(\w+)")
# Only stored tables: a view or a virtual table could compute without end.
STORED_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"


class Head:
    """Whatever costs more than the first block is read only when it is asked for."""

    def __init__(self, path: Path) -> None:
        stream = ByteStream(path, sys.maxsize, HEAD_BYTES)
        self.path = path
        self.raw = _first(stream.raw(), HEAD_BYTES)
        """The first bytes, decompressed."""
        self.compressed = stream.compressed
        self.damage = stream.damage
        """Set if a compressed stream fails within these bytes."""
        self.is_whole = len(self.raw) < HEAD_BYTES
        """Whether these bytes are all that the file holds."""
        self.is_sqlite = self.raw.startswith(b"SQLite format 3\0")

    @cached_property
    def text(self) -> bytes:
        """The first text, as UTF-8 and without leading space."""
        if json.detect_encoding(self.raw) == "utf-8":
            return self.raw.lstrip()
        return _first(ByteStream(self.path, sys.maxsize, HEAD_BYTES), HEAD_BYTES).lstrip()

    @cached_property
    def long_text(self) -> bytes:
        """The first megabytes of text."""
        if self.is_whole:
            return self.text
        return _first(ByteStream(self.path, sys.maxsize), _LONG_HEAD_BYTES)

    @cached_property
    def tables(self) -> list[str] | None:
        """Names of an SQLite database's tables. None for any other file, or a corrupt one."""
        if not self.is_sqlite:
            return None
        if self.compressed:
            return self._first_tables_in_stream()
        try:
            with closing(sqlite3.connect(read_only_address(self.path), uri=True)) as connection:
                return [str(name) for (name,) in connection.execute(STORED_TABLES)]
        except (sqlite3.Error, UnicodeDecodeError):
            return None

    def has_table(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self.tables or ())

    def _first_tables_in_stream(self) -> list[str] | None:
        """SQLite cannot open a compressed file, but its schema is stored as text."""
        blocks = islice(ByteStream(self.path, sys.maxsize).raw(), _MOST_SCHEMA_BLOCKS)
        for block in blocks:
            if _TABLE_NAME.search(block):
                schema = block + _first(blocks, _LONG_HEAD_BYTES // 4)
                return [name.decode() for name in _TABLE_NAME.findall(schema)]
        return None


def read_only_address(database: Path) -> str:
    """Returns a URI with which SQLite makes no lock or journal files beside the input."""
    return f"{database.absolute().as_uri()}?mode=ro&immutable=1"


def _first(blocks: Iterable[bytes], size: int) -> bytes:
    head = bytearray()
    for block in blocks:
        head += block
        if len(head) >= size:
            break
    return bytes(head[:size])
