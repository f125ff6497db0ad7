"""The cache folder: what its entries are named, and how it is kept within bounds."""

import hashlib
import os
import re
import shutil
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from platformdirs import user_cache_path

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.content import unreadable
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.support.files import TEMPORARY_NAME

if TYPE_CHECKING:
    from overlaptrace.parsers.raw import RawProcess

_SAMPLE_BYTES = 64 << 10
INDEX_NAME = "index.json"
_ENTRY_NAME = re.compile(r"[0-9a-f]{40}")
_TABLE_NAME = re.compile(r"\d+-[a-z]+\.parquet")
# The entries of earlier releases begin without the key, and must be trimmed too.
_INDEX_START = re.compile(rb'\[\d+,(\{"processes":)?\[\{"identity":')
_ABANDONED_SECONDS = 6 * 3600


class Parsed(NamedTuple):
    """A file that was read before the store was opened."""

    entry_name: str
    """Taken before reading, so that a file which changed meanwhile will be read again."""
    processes: "list[RawProcess]"


def cache_folder() -> Path:
    chosen = os.environ.get("OVERLAPTRACE_CACHE_DIR")
    return Path(chosen).absolute() if chosen else user_cache_path("overlaptrace", appauthor=False)


def entry_name(files: Sequence[TraceFile], limits: Limits) -> str:
    """A digest of the files' state and the readers' source. Rules and steps play no part."""
    key = hashlib.sha256(ascii(limits).encode() + _reader_version())
    for file in files:
        key.update(_state(file))
    return key.hexdigest()[:40]


def _state(file: TraceFile) -> bytes:
    path = file.archive or file.path
    try:
        with path.open("rb") as handle:
            stat = os.fstat(handle.fileno())
            # File times can be coarser than two writes, so both ends are sampled too.
            sample = handle.read(_SAMPLE_BYTES)
            handle.seek(max(0, stat.st_size - _SAMPLE_BYTES))
            sample += handle.read(_SAMPLE_BYTES)
    except OSError as error:
        raise unreadable(path, error) from None
    stamp = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    # A reader may take a rank from the name, which differs for a link or a member of an archive.
    return ascii((stamp, file.shown.absolute(), zlib.crc32(sample))).encode()


def has_entry(entry: Path, host: bool) -> bool:
    """Whether it seems to hold what is needed, as far as can be told without polars."""
    try:
        index = (entry / INDEX_NAME).read_bytes()
    except OSError:
        return False
    return not (host and b'"has_host":false' in index)


@cache
def _reader_version() -> bytes:
    """A digest of the readers' own source, which nobody can forget to raise."""
    package = Path(__file__).parents[2]
    sources = [
        path for part in ("model", "parsers") for path in sorted((package / part).rglob("*.py"))
    ]
    sources += [Path(__file__).with_name(name) for name in ("store.py", "extent.py")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def trim(folder: Path, max_bytes: int) -> None:
    """Removes the least recently used entries past the bound, and what killed writers left.

    The folder may be shared with other programs, whose files are neither counted nor touched.
    """
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):  # Another command may be trimming too, or it may not be ours.
            used = path.lstat().st_mtime
            if (size := _entry_size(path)) is not None:
                entries.append((used, size, path))
            elif TEMPORARY_NAME.fullmatch(path.name) and time.time() - used > _ABANDONED_SECONDS:
                _remove(path)
    held = 0
    for _, size, path in sorted(entries, reverse=True):
        held += size
        if held > max_bytes:
            _remove(path)


def _entry_size(path: Path) -> int | None:
    """None unless all that it holds is as the store writes it: model caches have such names too."""
    if not _ENTRY_NAME.fullmatch(path.name) or path.is_symlink():
        return None
    with (path / INDEX_NAME).open("rb") as index:
        has_index = _INDEX_START.match(index.read(64))
    files = list(os.scandir(path))
    is_ours = all(f.name == INDEX_NAME or _TABLE_NAME.fullmatch(f.name) for f in files)
    return sum(file.stat().st_size for file in files) if has_index and is_ours else None


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
