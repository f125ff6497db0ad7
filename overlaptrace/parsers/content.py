"""A file's content, whatever it was compressed with, as bytes or as text."""

import codecs
import json
import lzma
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import cast

from isal.igzip_lib import IsalError
from xopen import xopen

from overlaptrace.support.errors import ErrorCode, InputError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

BLOCK_BYTES = 128 << 10
_ISAL_ERROR = cast("type[Exception]", IsalError)  # Its stub declares an instance.
STREAM_ERRORS = (EOFError, OSError, _ISAL_ERROR, ZstdError, lzma.LZMAError, zlib.error)
"""What the decompressors raise for a stream that is cut off or corrupt."""
_SMALL_FILE_LIMIT = 1 << 30
# pzstd begins with a skippable frame, which xopen does not know for zstd.
_PARALLEL_ZSTD = b"\x50\x2a\x4d\x18"


def unreadable(path: Path, error: OSError) -> InputError:
    cause = error.strerror or str(error)
    code: ErrorCode = "not_found" if isinstance(error, FileNotFoundError) else "unreadable"
    remedy = "Check the path and its permissions."
    return InputError.about(path, code, f"cannot read it: {cause}.", remedy)


def too_large(path: Path, max_bytes: int) -> InputError:
    return InputError.about(
        path,
        "too_large",
        f"holds more than {max_bytes:,} bytes.",
        "If that is expected, raise limits.max_trace_bytes in the settings.",
    )


@contextmanager
def named_as(path: Path, shown: Path) -> Iterator[None]:
    """Makes errors about the temporary file or folder `path` name what the user gave."""
    try:
        yield
    except InputError as error:
        error.reworded(str(error).replace(str(path), str(shown)))
        error.file = error.file and error.file.replace(str(path), str(shown))
        raise


class ByteStream:
    """A file's content in blocks. Iterating gives text as UTF-8; `raw` gives any content."""

    def __init__(self, path: Path, max_bytes: int, block_size: int | None = None) -> None:
        self.path = path
        self.position = 0
        """How much of the file on disk has been read."""
        self.damage: str | None = None
        """Set once a compressed stream has ended early or proved corrupt."""
        self.compressed = False
        """Set by the first block."""
        self.is_plain = False
        """Set once the file has proved to be UTF-8 as it stands, so that offsets carry over."""
        self._max_bytes = max_bytes
        self._block_size = block_size or BLOCK_BYTES

    def __iter__(self) -> Iterator[bytes]:
        rest = self.raw()
        first = b""
        while len(first) < 4 and (block := next(rest, b"")):
            first += block
        blocks, encoding = chain([first], rest), json.detect_encoding(first)
        if encoding == "utf-8":
            self.is_plain = not self.compressed
            yield from blocks
        else:
            yield from map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))

    def raw(self) -> Iterator[bytes]:
        """The decompressed bytes, as far as they are sound."""
        total = 0
        try:
            with self._open() as (file, content):
                self.compressed = content is not file
                if not self.compressed and os.fstat(file.fileno()).st_size > self._max_bytes:
                    raise too_large(self.path, self._max_bytes)
                while block := content.read1(self._block_size):
                    total += len(block)
                    if total > self._max_bytes:
                        raise too_large(self.path, self._max_bytes)
                    self.position = file.tell()
                    yield block
        except STREAM_ERRORS as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise unreadable(self.path, error) from None
            fault = "ends early" if isinstance(error, EOFError) else f"is corrupt ({error})"
            self.damage = f"its compressed stream {fault}"
            if last := self._last_sound_bytes(total):
                yield last

    def from_offset(self, offset: int) -> Iterator[bytes]:
        """The rest of a plain file."""
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                while block := file.read(self._block_size):
                    yield block
        except OSError as error:
            raise unreadable(self.path, error) from None

    def require_whole(self) -> None:
        """For content of which a part is of no use. Call it after reading."""
        if self.damage:
            raise InputError.about(
                self.path, "damaged", f"{self.damage}.", "Copy or export it again."
            )

    @contextmanager
    def _open(self) -> Iterator[tuple[BufferedReader, BufferedReader]]:
        """The file on disk, and its content."""
        # A file opened by descriptor has no name, so xopen goes by its content alone.
        with open(os.open(self.path, os.O_RDONLY), "rb") as file:  # noqa: PTH123
            known = "zst" if file.peek(4).startswith(_PARALLEL_ZSTD) else None
            with xopen(file, "rb", threads=0, format=known) as content:
                yield file, cast("BufferedReader", content)

    def _last_sound_bytes(self, offset: int) -> bytes:
        """Reads the block at `offset` a byte at a time: a read that fails returns nothing."""
        block = bytearray()
        with suppress(*STREAM_ERRORS), self._open() as (_, content):
            while offset and (skipped := content.read1(min(offset, BLOCK_BYTES))):
                offset -= len(skipped)
            while len(block) < self._block_size and (byte := content.read1(1)):
                block += byte
        return bytes(block)


def read_text(path: Path) -> str:
    """A whole small file. A byte that cannot be decoded becomes U+FFFD."""
    stream = ByteStream(path, _SMALL_FILE_LIMIT)
    content = b"".join(stream)
    stream.require_whole()
    return content.decode(errors="replace")
