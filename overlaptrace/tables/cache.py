"""The cache folder: what its entries are named, and how it is kept within bounds."""

import hashlib
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from overlaptrace.model.settings import Settings
from overlaptrace.parsers.content import unreadable

_SAMPLE_BYTES = 64 << 10
_ENTRY = re.compile(r"[0-9a-f]{40}\.parquet")
_LEFTOVER = re.compile(r"([0-9a-f]{40}|export)-\w+\.tmp")
_ABANDONED_SECONDS = 6 * 3600


def cache_folder() -> Path:
    if chosen := os.environ.get("OVERLAPTRACE_CACHE_DIR"):
        return Path(chosen).absolute()
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(base or os.path.expanduser(default)) / "overlaptrace"  # noqa: PTH111 - never raises


def entry_path(trace: Path, settings: Settings) -> Path:
    """Named for the file, the reader and every setting that changes what is read."""
    try:
        with trace.open("rb") as file:
            stat = os.fstat(file.fileno())
            # File times can be coarser than two writes, so both ends are sampled too.
            sample = file.read(_SAMPLE_BYTES)
            file.seek(max(0, stat.st_size - _SAMPLE_BYTES))
            sample += file.read(_SAMPLE_BYTES)
    except OSError as error:
        raise unreadable(trace, error) from None
    stamp = (trace.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    choices = (settings.rules, settings.step_marker, settings.limits)
    key = hashlib.sha256(ascii((stamp, choices)).encode() + _reader_version() + sample)
    return cache_folder() / f"{key.hexdigest()[:40]}.parquet"


@cache
def _reader_version() -> bytes:
    """A digest of the reader's own source, which nobody can forget to raise."""
    package = Path(__file__).parent.parent
    sources = [
        path
        for part in ("model", "parsers", "tables")
        for path in sorted((package / part).rglob("*"))
        if path.suffix in (".py", ".toml")
    ]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def trim(folder: Path, max_bytes: int) -> None:
    """Removes the least recently used entries past the bound, and what killed writers left."""
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another command may be trimming too.
            stat = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries.append((stat.st_mtime_ns, stat.st_size, path))
            elif (
                _LEFTOVER.fullmatch(path.name) and time.time() - stat.st_mtime > _ABANDONED_SECONDS
            ):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    held = 0
    for _, size, path in sorted(entries, reverse=True):
        held += size
        if held > max_bytes:
            path.unlink(missing_ok=True)
