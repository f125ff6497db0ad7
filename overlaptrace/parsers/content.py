"""Opens input as UTF-8 bytes, whatever compression and text encoding it was saved with."""

import codecs
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from overlaptrace.support.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
_BLOCK = 512 << 10
_SMALL_FILE_LIMIT = 1 << 30


def unreadable(path: Path, error: OSError) -> InputError:
    cause = error.strerror or str(error)
    return InputError(f"{path}: cannot read it: {cause}. Check the path and its permissions.")


def wide_encoding(head: bytes) -> str | None:
    """The codec for text that is not UTF-8 or a single-byte encoding."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    match [byte != 0 for byte in head[:4]]:
        case [True, False, True, False]:
            return "utf-16-le"
        case [False, True, False, True]:
            return "utf-16-be"
    return None


class ByteStream:
    """A file's content in blocks."""

    def __init__(self, path: Path, max_bytes: int, block_size: int = _BLOCK) -> None:
        self.path = path
        self.position = 0
        """How much of the file on disk has been read."""
        self.damage: str | None = None
        """Set once a compressed stream has ended early or proved corrupt."""
        self.is_plain = False
        """Set once the file has proved to be UTF-8 as it stands, so that offsets carry over."""
        self._max_bytes = max_bytes
        self._block_size = block_size

    def __iter__(self) -> Iterator[bytes]:
        total = 0
        try:
            with self.path.open("rb") as file:
                head = file.read(4)
                compressed = head.startswith(GZIP_MAGIC)
                self.is_plain = not (
                    compressed or wide_encoding(head) or head.startswith(codecs.BOM_UTF8)
                )
                if self.is_plain and file.seek(0, 2) > self._max_bytes:
                    raise too_large(self.path, self._max_bytes)
                file.seek(0)
                for block in _as_utf8(self._inflate(file) if compressed else self._plain(file)):
                    total += len(block)
                    if total > self._max_bytes:
                        raise too_large(self.path, self._max_bytes)
                    self.position = file.tell()
                    yield block
        except OSError as error:
            raise unreadable(self.path, error) from None

    def from_offset(self, offset: int) -> Iterator[bytes]:
        """The rest of a plain file."""
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                yield from self._plain(file)
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _plain(self, file: BinaryIO) -> Iterator[bytes]:
        while block := file.read(self._block_size):
            yield block

    def _inflate(self, file: BinaryIO) -> Iterator[bytes]:
        """Unlike a gzip file object, this keeps the bytes that came before a cut."""
        from isal import igzip_lib

        inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
        while True:
            data = b""
            if inflater.eof:
                data = inflater.unused_data + file.read(2)
                if not data.startswith(GZIP_MAGIC):
                    return
                inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
            elif inflater.needs_input:
                data = file.read(self._block_size // 16 + 1)
            try:
                block = inflater.decompress(data, self._block_size)
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                self.damage = f"its gzip stream is corrupt ({error})"
                return
            if block:
                yield block
            elif not data and not inflater.eof:
                if not (inflater.needs_input and file.read(1)):
                    self.damage = "its gzip stream ends early"
                    return
                file.seek(-1, 1)


def too_large(path: Path, max_bytes: int) -> InputError:
    return InputError(
        f"{path}: holds more than {max_bytes:,} bytes. If that is expected, raise "
        "limits.max_trace_bytes in the settings."
    )


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head = b""
    for block in blocks:
        head += block
        if len(head) >= 4:
            break
    codec = wide_encoding(head)
    if codec is None:
        yield head.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(codec)(errors="replace")
    yield decoder.decode(head).encode()
    for block in blocks:
        yield decoder.decode(block).encode()


def read_head(path: Path, size: int) -> bytes:
    """The first `size` bytes of content, or fewer."""
    head = bytearray()
    for block in ByteStream(path, sys.maxsize, block_size=min(size, _BLOCK)):
        head += block
        if len(head) >= size:
            break
    return bytes(head[:size])


def read_text(path: Path, max_bytes: int = _SMALL_FILE_LIMIT) -> str:
    """A whole file. Bytes that are not UTF-8 are taken as Windows saves them."""
    stream = ByteStream(path, max_bytes)
    content = b"".join(stream)
    if stream.damage:
        raise InputError(f"{path}: {stream.damage}. Copy or export it again.")
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
