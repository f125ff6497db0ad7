"""The run folder and its manifest, read and written.

The marker is written first and the manifest last, and never over an earlier run.
"""

import itertools
import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from overlaptrace.model.results import Link, Overhead
from overlaptrace.parsers.content import read_text
from overlaptrace.runs.stored import check_version, decode_stored
from overlaptrace.support.errors import InputError
from overlaptrace.support.files import replacing

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
UNFINISHED_MARKER = "UNFINISHED"
LAUNCH_PREFIX = "launch-"
_MARKER_TEXT = "overlaptrace is still writing this run, or was stopped before it had finished.\n"


class Manifest(Struct, frozen=True, kw_only=True):
    """How a run was made. It never holds environment variables."""

    format_version: int = FORMAT_VERSION
    workload: str | None = None
    variant: str | None = None
    baseline: str | None = None
    """The variant that the workload's others are compared with."""
    settings: dict[str, Any] = {}
    link: Link | None = None
    device: str | None = None
    profiler: str | None = None
    world_size: int | None = None
    profiled_ranks: list[int] | None = None
    """The ranks that were chosen for profiling; null for all."""
    overhead: Overhead | None = None
    notes: list[str] = []
    """Shown as warnings with every result of this run."""
    versions: dict[str, str] = {}
    git_commit: str | None = None
    created: str | None = None
    """ISO 8601, in UTC."""


class _Envelope(Struct):
    """Just enough of a manifest to tell whose it is before trusting its layout."""

    format_version: int | None = None
    workload: msgspec.Raw = msgspec.Raw()
    profiler: msgspec.Raw = msgspec.Raw()


def read_manifest(folder: Path) -> Manifest | None:
    """None when the folder has no manifest of ours: other tools use the same file name."""
    path = folder / MANIFEST_NAME
    if not path.is_file():
        return None
    text = read_text(path)
    holds_launches = any(folder.glob("launch-*"))
    if '"format_version"' not in text and (text.strip().endswith("}") or not holds_launches):
        return None
    remedy = "Restore it, or remove it to read the traces without it."
    try:
        envelope = decode_stored(path, text, _Envelope, remedy)
    except InputError:
        if holds_launches:
            raise
        return None
    is_familiar = envelope.format_version == FORMAT_VERSION or "overlaptrace" in text
    if not (holds_launches or (is_familiar and (envelope.workload or envelope.profiler))):
        return None
    check_version(path, envelope.format_version, FORMAT_VERSION)
    return decode_stored(path, text, Manifest, remedy)


def new_default_folder(name: str) -> Path:
    """Makes `runs/<name>-<time>`, with a number after it if that is taken."""
    stem = f"{re.sub(r'[^A-Za-z0-9_.-]', '-', name)}-{datetime.now():%Y%m%d-%H%M%S}"
    make_folder(Path("runs"))
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot make this folder: {error.strerror}. Choose another."
        ) from None


def check_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{folder}: cannot write in this folder. Choose another.")


def launch_folder(run: Path, launch: int) -> Path:
    return run / f"{LAUNCH_PREFIX}{launch}"


def occupied(folder: Path) -> InputError:
    return InputError(f"{folder}: a run is never written over what is there. Choose a new folder.")


def claim(run: Path) -> None:
    """Makes `run` an unfinished run of this process alone."""
    make_folder(run)
    if any(run.iterdir()):
        raise occupied(run)
    if not mark_unfinished(run):
        raise occupied(run)


def mark_unfinished(run: Path) -> bool:
    """False if the marker was there already."""
    return create_once(run / UNFINISHED_MARKER, _MARKER_TEXT)


def create_once(path: Path, text: str = "") -> bool:
    """True for the one process, of all that try, which made the file."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def finish(run: Path, manifest: Manifest) -> None:
    write_json(run / MANIFEST_NAME, manifest)
    (run / UNFINISHED_MARKER).unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Atomic, also when processes on several nodes write the same file."""
    with replacing(path) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def move_into_place(source: Path, target: Path) -> None:
    """Atomic at the target, even from another file system."""
    with replacing(target) as temporary:
        shutil.move(source, temporary)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("overlaptrace", "torch"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def git_commit() -> str | None:
    """The commit of the repository around the working folder, if there is one."""
    try:
        done = subprocess.run(
            ["git", "rev-parse", "--verify", "--quiet", "HEAD"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=10,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
