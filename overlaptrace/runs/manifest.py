"""A run's manifest: what it holds, how it is read, and whether two describe the same job."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from overlaptrace.model.results import Emulation, Link, Overhead
from overlaptrace.parsers.content import read_text
from overlaptrace.runs.fingerprint import Fingerprint, command_difference, surroundings_difference
from overlaptrace.runs.stored import check_version, decode_stored
from overlaptrace.support.errors import InputError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"


class LaunchRecord(Struct, frozen=True, kw_only=True):
    """What was measured in one launch, outside its traces."""

    launch: int
    overhead: Overhead | None = None
    peak_memory_bytes: dict[int, int] = {}
    """For each rank, the most that tensors held on its GPU; on a CPU, its resident memory."""


class Manifest(Struct, frozen=True, kw_only=True):
    """How a run was made. It gets published, so it holds no value that could be a secret."""

    format_version: int = FORMAT_VERSION
    workload: str | None = None
    variant: str | None = None
    baseline: str | None = None
    """The variant that the workload's others are compared with."""
    command: list[str] | None = None
    """The recorded command, with `***` for every value but a script or a plain number."""
    ref: str | None = None
    swept: dict[str, str] = {}
    fingerprint: Fingerprint | None = None
    settings: dict[str, Any] = {}
    link: Link | None = None
    emulation: Emulation | None = None
    device: str | None = None
    profiler: str | None = None
    world_size: int | None = None
    profiled_ranks: list[int] | None = None
    """The ranks that were chosen for profiling; null for all."""
    overhead: Overhead | None = None
    launches: list[LaunchRecord] = []
    notes: list[str] = []
    """Shown as warnings with every result of this run."""
    versions: dict[str, str] = {}
    frameworks: dict[str, str | None] = {}
    """The modules of those that the job had imported, each with its version if that is known."""
    frameworks_in_use: list[str] = []
    """Those that it ran with, by the names that `explain` gives them."""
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


def job_difference(one: Manifest, other: Manifest, ignored: Collection[str] = ()) -> str | None:
    """In what the second job differs from the first, but for the `ignored` variables."""
    prints = one.fingerprint, other.fingerprint
    if prints[0] is None or prints[1] is None:
        # A command without a fingerprint was hidden by other rules, so compare like with like.
        are_alike = prints[0] is prints[1] and one.command and other.command
        return command_difference(one.command or [], other.command or []) if are_alike else None
    digests = list(zip(prints[0].command, prints[1].command, strict=False))
    return command_difference(
        one.command or [], other.command or [], digests
    ) or surroundings_difference(prints[0], prints[1], ignored)


def experiment_difference(earlier: Manifest, later: Manifest) -> str | None:
    """Why an experiment cannot be carried on, by what is known before its job starts."""
    for key, words in (
        ("git_commit", "another commit"),
        ("profiler", "another profiler"),
        ("settings", "other options"),
        ("emulation", "another --emulate or --link"),
    ):
        if getattr(earlier, key) != getattr(later, key):
            return words
    if earlier.fingerprint is None:
        return "`run`, `capture` or an earlier release, which store too little to tell jobs apart"
    return job_difference(earlier, later)


def launch_difference(earlier: Manifest, later: Manifest, *, is_first: bool) -> str | None:
    """Likewise by what only the job knows. In the first launch, `earlier` is another node's."""
    for key in ("profiler", "world_size", "profiled_ranks", "settings"):
        if getattr(earlier, key) != getattr(later, key):
            return f"another value of {key}"
    before, now = ({"device": m.device, **m.versions, **m.frameworks} for m in (earlier, later))
    for name in () if is_first else sorted(before.keys() & now.keys() - {"overlaptrace"}):
        if before[name] != now[name]:
            return f"{name} {before[name]} in place of {now[name]}"
    return None
