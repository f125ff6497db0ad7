"""Writes a run folder.

The ranks of a job, on any number of nodes, write one folder with no word between them. Each claims
a file of its own, and whichever finishes rewrites the manifest from all of those. The marker is
written first and the manifest last, and never over an earlier run.
"""

import itertools
import os
import re
import shutil
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from overlaptrace.model.results import Overhead
from overlaptrace.runs.manifest import (
    MANIFEST_NAME,
    LaunchRecord,
    Manifest,
    experiment_difference,
    launch_difference,
    read_manifest,
)
from overlaptrace.support.errors import InputError
from overlaptrace.support.files import TEMPORARY_NAME, replacing
from overlaptrace.support.text import size

UNFINISHED_MARKER = "UNFINISHED"
LAUNCH_PREFIX = "launch-"
JOB_FILES_PREFIX = "written-by-launch-"
_OWN_TRACE = re.compile(
    rf"(rank-\d+|ranks-\d+-to-\d+)\.(json|nsys-rep|sqlite)|{TEMPORARY_NAME.pattern}"
)
_MARKER_TEXT = "overlaptrace is still writing this run, or was stopped before it had finished.\n"


def new_default_folder(name: str) -> Path:
    """Makes `runs/<name>-<time>`, with a number after it if that is taken."""
    stem = f"{re.sub(r'[^A-Za-z0-9_.-]', '-', name)}-{datetime.now():%Y%m%d-%H%M%S}"
    make_folder(Path("runs"))
    return new_folder(Path("runs", stem))


def new_folder(wanted: Path) -> Path:
    """Makes `wanted`, with a number after it if that is taken."""
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError.about(
            folder, "cannot_write", f"cannot make this folder: {error.strerror}.", "Choose another."
        ) from None


def check_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError.about(
            folder, "cannot_write", "cannot write in this folder.", "Choose another."
        )


def check_space(folder: Path, needed_bytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed_bytes:
        raise InputError.about(
            folder,
            "cannot_write",
            f"its disk has {size(free)} free, and a capture needs at least {size(needed_bytes)}.",
            "Free some space, or choose another place.",
        )


def occupied(folder: Path, reason: str = "") -> InputError:
    return InputError.about(
        folder,
        "would_overwrite",
        f"{reason}a run is never written over what is there.",
        "Choose a new folder.",
    )


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


class Claim(Struct, frozen=True, kw_only=True):
    """One rank's place in one launch."""

    task: tuple[str, int] | None = None
    """The srun or mpirun, and its task, that made the claim."""
    stage: Literal["capturing", "measured", "succeeded"] = "capturing"
    published: bool = False
    """Whether its trace is in the folder, and its figures belong in the manifest."""
    overhead: Overhead = Overhead()
    peak_memory_bytes: int | None = None
    notes: list[str] = []


class RunFolder:
    """Writes the launches of one variant."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def traces(self, launch: int) -> Path:
        return self.path / f"{LAUNCH_PREFIX}{launch}"

    def job_files(self, launch: int) -> Path:
        """For what a job wrote in a temporary worktree. It is never read as traces, or deleted."""
        return self.path / f"{JOB_FILES_PREFIX}{launch}"

    def meeting_place(self, launch: int) -> Path:
        """Where the nodes of a job that is being stopped wait for each other."""
        return self.path / f".nodes-{launch}"

    def holds_a_run(self) -> bool:
        return (self.path / MANIFEST_NAME).exists() or any(self.path.glob(f"{LAUNCH_PREFIX}*/*"))

    def reserve(self) -> None:
        """Makes this an unfinished run of this process alone."""
        make_folder(self.path)
        if any(self.path.iterdir()) or not self._mark_unfinished():
            raise occupied(self.path)

    def is_free_for(self, task: tuple[str, int] | None) -> bool:
        """Whether a first launch may begin. Other tasks of the same srun may be ahead."""
        tasks = {claim.task for claim in self.claims(0).values()}
        if not tasks:
            return not self.holds_a_run()
        return task is not None and all(
            other is not None and other[0] == task[0] and other != task for other in tasks
        )

    def resume(self, manifest: Manifest) -> int:
        """Clears what an interrupted launch left, and returns the number of finished launches."""
        earlier = self._earlier_manifest()
        if earlier and (difference := experiment_difference(earlier, manifest)):
            raise occupied(self.path, f"it was recorded with {difference}, and ")
        listed = {each.launch for each in earlier.launches} if earlier else set()
        finished = 0
        while finished in listed and all(each.published for each in self.claims(finished).values()):
            if not any(self.traces(finished).glob("*")):
                raise occupied(self.path, f"launch {finished} has lost its traces, and ")
            finished += 1
        if self._claims(finished).is_dir():
            for file in self.traces(finished).glob("*"):
                if _OWN_TRACE.fullmatch(file.name):
                    file.unlink(missing_ok=True)
            remove_if_empty(self.traces(finished))
            self.forget_claims(finished)
            if finished in listed and earlier is not None:
                self._write_manifest(earlier, earlier.launches[:finished])
        if self.traces(finished).exists():
            raise occupied(self.path)
        return finished

    def claim(self, launch: int, rank: int, claim: Claim, manifest: Manifest) -> None:
        # A peer may have finished already, but would have described the same job.
        earlier = self._earlier_manifest()
        if earlier and (difference := launch_difference(earlier, manifest, is_first=not launch)):
            raise occupied(self.path, f"it was recorded with {difference}, and ")
        if self.traces(launch).exists() and not self._claims(launch).is_dir():
            raise occupied(self.path)
        make_folder(self._claims(launch))
        if not _create_once(self._claims(launch) / str(rank), msgspec.json.encode(claim)):
            raise occupied(self.path)
        if earlier is None:
            self._mark_unfinished()

    def update_claim(self, launch: int, rank: int, claim: Claim) -> None:
        _write_json(self._claims(launch) / str(rank), claim)

    def claims(self, launch: int) -> dict[int, Claim]:
        found = {}
        for path in self._claims(launch).glob("[0-9]*"):
            # A claim can be given up, or still be empty, as it is read.
            with suppress(FileNotFoundError, ValueError, msgspec.DecodeError):
                found[int(path.name)] = msgspec.json.decode(path.read_bytes(), type=Claim)
        return dict(sorted(found.items()))

    def release(self, launch: int, rank: int) -> None:
        """Gives up a claim that came to nothing. The last to go leaves no run behind."""
        (self._claims(launch) / str(rank)).unlink(missing_ok=True)
        remove_if_empty(self._claims(launch))
        if not self._claims(launch).exists():
            remove_if_empty(self.traces(launch))
            self.abandon_if_empty()

    def abandon_if_empty(self) -> None:
        if not self.holds_a_run():
            (self.path / UNFINISHED_MARKER).unlink(missing_ok=True)

    def forget_claims(self, launch: int) -> None:
        """For when every rank is known to have finished."""
        shutil.rmtree(self._claims(launch), ignore_errors=True)

    def add_trace(self, launch: int, source: Path) -> Path:
        """Moves a file in. It appears whole or not at all, even from another file system."""
        make_folder(self.traces(launch))
        target = self.traces(launch) / source.name
        with replacing(target) as temporary:
            shutil.move(source, temporary)
        return target

    def publish(self, launch: int, manifest: Manifest) -> None:
        """Writes the manifest, with this launch as its published claims describe it."""
        written = None
        # Another rank may publish meanwhile, and its manifest must not be replaced by an older.
        while (claims := self.claims(launch)) != written:
            ranks = {rank: claim for rank, claim in claims.items() if claim.published}
            record = LaunchRecord(
                launch=launch,
                overhead=_median_overhead([claim.overhead for claim in ranks.values()]),
                peak_memory_bytes={
                    rank: claim.peak_memory_bytes
                    for rank, claim in ranks.items()
                    if claim.peak_memory_bytes
                },
            )
            earlier = read_manifest(self.path) or manifest
            notes = [*earlier.notes, *(note for claim in ranks.values() for note in claim.notes)]
            self._write_manifest(
                replace(manifest, notes=list(dict.fromkeys(notes)), created=earlier.created),
                [*(each for each in earlier.launches if each.launch < launch), record],
            )
            written = claims

    def _write_manifest(self, manifest: Manifest, launches: list[LaunchRecord]) -> None:
        if not launches:
            (self.path / MANIFEST_NAME).unlink(missing_ok=True)
            return
        overhead = _median_overhead([each.overhead for each in launches if each.overhead])
        whole = replace(manifest, launches=launches, overhead=overhead)
        _write_json(self.path / MANIFEST_NAME, whole)
        (self.path / UNFINISHED_MARKER).unlink(missing_ok=True)

    def _earlier_manifest(self) -> Manifest | None:
        """Raises for another tool's file of that name."""
        existed = (self.path / MANIFEST_NAME).exists()
        if (earlier := read_manifest(self.path)) is None and existed:
            raise occupied(self.path)
        return earlier

    def _claims(self, launch: int) -> Path:
        return self.path / f".ranks-{launch}"

    def _mark_unfinished(self) -> bool:
        return _create_once(self.path / UNFINISHED_MARKER, _MARKER_TEXT.encode())


def _median_overhead(parts: Sequence[Overhead]) -> Overhead | None:
    def median(values: Iterable[int | None]) -> int | None:
        known = [value for value in values if value is not None]
        return round(statistics.median(known)) if known else None

    overhead = Overhead(
        **{
            name: median(getattr(each, name) for each in parts)
            for name in Overhead.__struct_fields__
        }
    )
    return None if overhead == Overhead() else overhead


def _create_once(path: Path, content: bytes) -> bool:
    """True for the one process, of all that try, which made the file."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True


def _write_json(path: Path, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
