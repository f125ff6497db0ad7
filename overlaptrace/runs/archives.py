"""Unpacks tar and zip archives, which are read as the folders that they hold.

Only plain files are written, and only below the given folder. No symbolic link is ever made, so
no later member can be led outside it.
"""

import io
import os
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from overlaptrace.model.settings import Limits
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.content import STREAM_ERRORS, ByteStream, named_as, too_large
from overlaptrace.parsers.formats import ARCHIVE, UNKNOWN, ZIP_MAGIC, identify
from overlaptrace.parsers.head import Head
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import shorten

MOST_MEMBERS = 100_000
# Checkpoints and spreadsheets are zip files too, so one that was not asked for goes by its name.
ARCHIVE_NAME = re.compile(r"(?i)\.(zip|tgz|tzst|txz|tbz2?|tar(\.\w+)?)$")
_DEEPEST = 64
_ENOUGH_TO_IDENTIFY = 4 << 20
_LONGEST_TAR_HEADER = 2 << 20
_TAR_READ = 64 << 10
# zipfile inflates all the bzip2 or LZMA that it reads at once, so it reads little at a time.
_ZIP_READ = 16 << 10
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, ValueError, *STREAM_ERRORS)


class Location(NamedTuple):
    """What a path such as `runs.tar.gz/baseline` names."""

    archive: Path
    member: Path
    """`.` for the whole archive."""


def locate(path: Path) -> Location | None:
    """None unless `path` is an archive or leads into one."""
    for each in (path, *path.parents):
        if os.path.isfile(each):  # noqa: PTH113 - never raises
            is_archive = identify(Head(each)) is ARCHIVE
            return Location(each, path.relative_to(each)) if is_archive else None
    return None


@contextmanager
def peeking(path: Path, limits: Limits, wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields where `path` is on disk. Of an archive, that has its folders and the wanted files."""
    if (location := locate(path)) is None:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="overlaptrace-") as scratch:
        root = Unpacker(limits, Path(scratch)).unpack(location.archive, wanted)
        with named_as(root, location.archive):
            yield root / location.member


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None
    """None for a link or a device."""
    same_as: str | None = None
    """For a hard link: the earlier member that has the content."""


@dataclass
class Unpacker:
    """The limits hold for each archive together with any that were inside it."""

    limits: Limits
    scratch: Path
    warnings: list[TraceWarning] = field(default_factory=list)
    _bytes: int = 0
    _members: int = 0

    def unpack(self, archive: Path, wanted: Callable[[Path], bool] = lambda member: True) -> Path:
        """Writes the wanted members into a new folder in `scratch`, and returns that."""
        root = Path(tempfile.mkdtemp(prefix="archive-", dir=self.scratch)).absolute()
        is_zip = Head(archive).raw.startswith(ZIP_MAGIC)
        members = _zip_members(archive) if is_zip else _tar_members(archive, self.limits)
        links, whole = [], 0
        hard_links: dict[Path | None, list[Path]] = {}
        try:
            for member in members:
                self._count(archive, member)
                if (name := _safe_name(member.name)) is None:
                    continue
                if member.name.endswith(("/", "\\")):
                    (root / name).mkdir(parents=True, exist_ok=True)
                elif member.open is not None:
                    _write(archive, member, root / name, wanted(name))
                    whole += 1
                elif wanted(name) and member.same_as is not None:
                    hard_links.setdefault(_safe_name(member.same_as), []).append(name)
                elif wanted(name):
                    links.append(str(name))
        except _ARCHIVE_ERRORS as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise _cannot_unpack(archive, error.strerror or str(error)) from None
            cause = f"the archive is cut off or corrupt ({error})"
            if is_zip or not whole:
                raise InputError.about(archive, "damaged", f"{cause}.", "Copy it again.") from None
            message = f"{cause}. The figures cover only the whole files before that; copy it again."
            self._warn(Code.CUT_OFF, archive, message)
        links += map(str, self._link(archive, root, hard_links))
        if links:
            message = f"passed over {shorten(', '.join(links), 200)}: links and devices."
            self._warn(Code.FILE_PASSED_OVER, archive, message)
        return root

    def _link(self, archive: Path, root: Path, names: dict[Path | None, list[Path]]) -> list[Path]:
        """Makes the hard links, and returns those to something that the archive does not hold."""
        sources = {each: root / each for each in names if each and (root / each).is_file()}
        if names.keys() - sources.keys():  # Their content came under a name that was not wanted.
            with suppress(*_ARCHIVE_ERRORS):  # The first reading has reported the damage.
                for member in _tar_members(archive, self.limits):
                    name = _safe_name(member.name)
                    if name and member.open and name in names and name not in sources:
                        _write(archive, member, root / names[name][0], is_wanted=True)
                        sources[name] = root / names[name][0]
        for name, source in sources.items():
            for link in (root / each for each in names[name] if not (root / each).exists()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(source)
        return [link for name, links in names.items() if name not in sources for link in links]

    def _count(self, archive: Path, member: _Member) -> None:
        self._bytes += max(member.size, 0)
        self._members += 1
        if self._bytes > self.limits.max_trace_bytes:
            raise too_large(archive, self.limits.max_trace_bytes)
        if self._members > MOST_MEMBERS:
            raise _cannot_unpack(archive, f"it has more than {MOST_MEMBERS:,} members")

    def _warn(self, code: Code, archive: Path, message: str) -> None:
        self.warnings.append(TraceWarning(code, f"{archive.name}: {message}"))


def _cannot_unpack(archive: Path, cause: str) -> InputError:
    return InputError.about(
        archive, "unreadable", f"cannot unpack it: {cause}.", "Unpack it, and give the folder."
    )


def _safe_name(name: str) -> Path | None:
    """The name without a root or `..`, as unzip has it. None for what is never read."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
    is_litter = "__MACOSX" in parts or (parts and parts[-1].startswith(("._", ".DS_Store")))
    return Path(*parts) if 0 < len(parts) <= _DEEPEST and not is_litter else None


def _write(archive: Path, member: _Member, target: Path, is_wanted: bool) -> None:
    """Writes the whole member or nothing. Of a large one that is no trace, its start will do."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not is_wanted or member.open is None or (source := member.open()) is None:
        return
    try:
        with source, target.open("wb") as file:
            while file.tell() < _ENOUGH_TO_IDENTIFY and (block := source.read(_ZIP_READ)):
                file.write(block)
            file.flush()
            if file.tell() < member.size and _is_unrelated(target):
                return
            if member.size - file.tell() > shutil.disk_usage(target).free:
                raise _cannot_unpack(archive, f"the temporary folder has no room for {member.name}")
            shutil.copyfileobj(source, file, _ZIP_READ)
    except _ARCHIVE_ERRORS:
        if target.is_file():
            target.unlink()
        raise


def _is_unrelated(path: Path) -> bool:
    kind = identify(Head(path))
    return kind is UNKNOWN or (kind is ARCHIVE and not ARCHIVE_NAME.search(path.name))


def _zip_members(path: Path) -> Iterator[_Member]:
    def open_member(entry: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return archive.open(entry)
        except RuntimeError:
            cause = f"{entry.filename} is encrypted, or compressed by an unknown method"
            raise _cannot_unpack(path, cause) from None

    try:
        archive = zipfile.ZipFile(path)
    except NotImplementedError as error:
        raise _cannot_unpack(path, str(error)) from None
    with archive:
        for entry in archive.infolist():
            is_link = stat.S_ISLNK(entry.external_attr >> 16)
            opener = None if is_link else partial(open_member, entry)
            yield _Member(entry.filename, entry.file_size, opener)


def _tar_members(path: Path, limits: Limits) -> Iterator[_Member]:
    # Headers and padding come on top of the members' own bytes, which the caller counts.
    stream = ByteStream(path, limits.max_trace_bytes + MOST_MEMBERS * 2048, _TAR_READ)
    content = _TarContent(stream.raw())
    with tarfile.open(fileobj=content, mode="r|", bufsize=_TAR_READ) as archive:
        for entry in archive:
            content.allowance = entry.size + _LONGEST_TAR_HEADER
            opener = partial(archive.extractfile, entry) if entry.isfile() else None
            same_as = entry.linkname if entry.islnk() else None
            yield _Member(entry.name + "/" * entry.isdir(), entry.size, opener, same_as)
        # tarfile takes a missing or spoilt header for the end, where there should be only zeros.
        rest = archive.fileobj
        is_closed = rest.tell() == archive.offset + tarfile.BLOCKSIZE
        if not is_closed or any(rest.read(_LONGEST_TAR_HEADER // 2)) or stream.damage:
            raise tarfile.ReadError(stream.damage or "a header is missing")


class _TarContent(io.RawIOBase):
    """Gives tarfile a stream's blocks, within an allowance: it holds a header of any size whole."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self.allowance = _LONGEST_TAR_HEADER

    def read(self, size: int = -1) -> bytes:
        block = next(self._blocks, b"")
        self.allowance -= len(block)
        if self.allowance < 0:
            raise tarfile.ReadError("a header is too long")
        return block
