"""From the paths that a user gives to the files to read, grouped by folder."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from overlaptrace.model.settings import Limits
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers import formats
from overlaptrace.parsers.content import named_as, unreadable
from overlaptrace.parsers.foreign import EXPECTED, FOREIGN, LFS_POINTER, Unread
from overlaptrace.parsers.formats import TraceFile, identify
from overlaptrace.parsers.head import Head
from overlaptrace.parsers.identity import rank_in_name
from overlaptrace.runs.archives import ARCHIVE_NAME, Location, Unpacker, locate, peeking
from overlaptrace.runs.fingerprint import DEVICE_VARIABLES
from overlaptrace.runs.folder import JOB_FILES_PREFIX, UNFINISHED_MARKER
from overlaptrace.runs.manifest import MANIFEST_NAME, Manifest, job_difference, read_manifest
from overlaptrace.runs.saved_result import is_saved_result as is_saved_result
from overlaptrace.support.errors import InputError
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, shorten

_DEEPEST = 6
# A CI artifact is often a zip around a tar.
_DEEPEST_ARCHIVE = 2
_SAME_RUN = ("workload", "variant", "swept", "settings", "link", "device", "profiler")
_LAUNCH_FOLDER = re.compile(r"launch-\d+")
_TRACE_LIKE_NAME = re.compile(
    r"((trace|rank\W?_?\d|worker\W?_?\d).*\.json|\.nsys-rep|\.qdrep|\.sqlite|gpu_?trace\.csv)"
    r"(\.(gz|zstd?|xz|bz2))?$",
    re.IGNORECASE,
)
_MAY_BE_A_LOST_TRACE = (formats.EMPTY, formats.UNKNOWN, formats.CUT_EARLY, LFS_POINTER)
_WORTH_NAMING = (*FOREIGN, formats.ARCHIVE, formats.OTHER_DATABASE, formats.SAVED_RESULT)


@dataclass(frozen=True)
class Folder:
    """Files that are the ranks of one launch, unless they say otherwise."""

    files: list[TraceFile]
    launch: Path | None = None
    """The folder named `launch-N` that it is, or lies in. Nothing outside that continues it."""


@dataclass
class Inputs:
    name: str
    folders: list[Folder] = field(default_factory=list)
    manifests: dict[Path, Manifest] = field(default_factory=dict)
    warnings: list[TraceWarning] = field(default_factory=list)
    """About what was passed over, cut off or pooled before any trace was read."""

    @property
    def files(self) -> list[TraceFile]:
        return [file for folder in self.folders for file in folder.files]

    @property
    def commits(self) -> list[str]:
        commits = (manifest.git_commit for manifest in self.manifests.values())
        return list(dict.fromkeys(filter(None, commits)))

    @property
    def manifest(self) -> Manifest | None:
        """What the runs have in common."""
        first = next(iter(self.manifests.values()), None)
        return replace(first, git_commit=None) if first and len(self.commits) > 1 else first


def discover(paths: Sequence[Path], limits: Limits, scratch: Path) -> Inputs:
    """The trace files under `paths`. Archives are unpacked into `scratch`, the caller's own."""
    if not paths:
        raise InputError("no input was given.", EXPECTED, code="usage")
    paths = list({os.path.realpath(path): path for path in paths}.values())
    common = paths[0] if len(paths) == 1 else os.path.commonpath([p.absolute() for p in paths])
    inputs = Inputs(Path(os.path.abspath(common)).name)  # noqa: PTH100 - keeps a link's own name
    named_files: list[TraceFile] = []
    for path in paths:
        search = _Search(inputs, Unpacker(limits, scratch, inputs.warnings), named_files)
        inputs.folders += search.given(path)
    if named_files:
        inputs.folders.append(Folder(_without_copies(named_files)))
    _refuse_repeats(inputs)
    _check_pooling(inputs)
    return inputs


def split_variants(path: Path, limits: Limits | None = None) -> list[Path]:
    """The run folders of several variants in `path`, the baseline first; or else `[path]`."""
    with peeking(path, limits or Limits(), _describes_a_run) as found:
        if not found.is_dir():
            return [path]
        folder = found if found == path else unwrapped(found)
        if read_manifest(folder) is not None:
            return [path]
        runs = {}
        for entry in filter(Path.is_dir, _entries(folder)):
            _refuse_unfinished(entry)
            if (manifest := read_manifest(entry)) is not None:
                runs[path / entry.relative_to(found)] = manifest
    variants = {manifest.variant for manifest in runs.values()}
    if len(runs) < 2 or len(variants) < len(runs):
        return [path]
    return sorted(runs, key=lambda run: runs[run].variant != runs[run].baseline)


def split_history(path: Path, limits: Limits) -> list[Path]:
    """The saved results and run folders in the folder or archive `path`, in order of name.

    What is left of a damaged one is among them, so that it cannot pass for a quiet commit.
    """

    def is_outside_launches(member: Path) -> bool:
        return not any(map(_LAUNCH_FOLDER.fullmatch, member.parts))

    with peeking(path, limits, is_outside_launches) as found:
        folder = found if found == path else unwrapped(found)
        if read_manifest(folder) is not None:
            return []
        entries = _entries(folder)
        results = set(filter(_is_result, entries))
        kept = [each for each in entries if each in results or (results and _is_remnant(each))]
        return [path / each.relative_to(found) for each in kept]


def _is_result(path: Path) -> bool:
    try:
        return is_saved_result(path) or read_manifest(path) is not None
    except InputError:  # Whoever reads it gets the same error.
        return path.is_dir()


def _is_remnant(path: Path) -> bool:
    """Such as the empty file of a failed `analyze > FILE`, or a run that never finished."""
    if path.is_dir():
        return (path / UNFINISHED_MARKER).exists()
    if ".json" not in path.suffixes:
        return False
    if not (path.is_file() and os.access(path, os.R_OK)):
        return True
    return identify(Head(path)) in _MAY_BE_A_LOST_TRACE


def is_folder(path: Path, limits: Limits) -> bool:
    """Whether `path` is a folder, an archive, or a folder in an archive."""
    if (location := locate(path)) is None or location.archive == path:
        return location is not None or path.is_dir()
    with peeking(path, limits, lambda member: False) as found:
        return found.is_dir()


def natural_order(path: Path) -> list[int | str]:
    """`rank2` before `rank10`."""
    parts = re.split(r"([0-9]+)", str(path).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


@dataclass
class _Search:
    """Looks through one path on disk, or through what one archive held."""

    inputs: Inputs
    unpacker: Unpacker
    named_files: list[TraceFile]
    root: Path | None = None
    """Where the archive was unpacked."""
    archives: tuple[Path, ...] = ()
    """That archive as the user would name it, after any that it was inside."""
    _seen: set[Path] = field(default_factory=set)
    _unread: dict[Path, Unread] = field(default_factory=dict)

    def given(self, path: Path) -> list[Folder]:
        """The folders of traces at `path`. A single trace goes to `named_files` instead."""
        if self.root is None and (location := locate(path)) is not None:
            return self._in_archive(location)
        self._note_enclosing_run(path)
        if not path.is_dir():
            self.named_files.append(self._named_file(path))
            return []
        found = list(self._walk(path, 0, None)) or self._in_archives_found()
        if not found:
            raise self._no_traces(path)
        self._warn_of_unread()
        return found

    def _in_archive(self, location: Location) -> list[Folder]:
        def is_wanted(member: Path) -> bool:
            return member.is_relative_to(location.member) or _describes_a_run(member)

        root = self.unpacker.unpack(location.archive, is_wanted)
        archives = (*self.archives, self._shown(location.archive))
        inside = _Search(self.inputs, self.unpacker, self.named_files, root, archives)
        with named_as(root, archives[-1]):
            return inside.given(unwrapped(root / location.member))

    def _in_archives_found(self) -> list[Folder]:
        """Only where there are no loose traces: beside those, an archive is often their copy."""
        if len(self.archives) >= _DEEPEST_ARCHIVE:
            return []
        found = []
        for path in [path for path, kind in self._unread.items() if kind is formats.ARCHIVE]:
            del self._unread[path]
            found += self._in_archive(Location(path, Path()))
        return found

    def _shown(self, path: Path) -> Path:
        return path if self.root is None else self.archives[-1] / path.relative_to(self.root)

    def _walk(self, folder: Path, depth: int, launch: Path | None) -> Iterator[Folder]:
        if depth > _DEEPEST or folder.resolve() in self._seen:
            return
        self._seen.add(folder.resolve())
        is_run = self._note_run(folder)
        launch = self._shown(folder) if _LAUNCH_FOLDER.fullmatch(folder.name) else launch
        entries = _without_second_names(_entries(folder))
        files = [file for each in entries if not each.is_dir() and (file := self._found_file(each))]
        if files:
            yield Folder(_without_copies(files), launch)
        for entry in filter(Path.is_dir, entries):
            if entry.name.startswith(JOB_FILES_PREFIX):
                continue
            found = list(self._walk(entry, depth + 1, launch))
            if not found and is_run and _LAUNCH_FOLDER.fullmatch(entry.name):
                raise InputError.about(
                    entry, "damaged", "this launch has lost its traces.", "Restore or remove it."
                )
            yield from found

    def _named_file(self, path: Path) -> TraceFile:
        try:
            path.stat()
        except FileNotFoundError:
            raise InputError.about(
                path, "not_found", "no such file or folder.", "Check the path."
            ) from None
        except OSError as error:
            raise unreadable(path, error) from None
        if not path.is_file():
            raise InputError.about(
                path, "unreadable", "not a regular file.", "Save it to a file first."
            )
        if isinstance(found := self._identified(path), Unread):
            raise found.refusal(path)
        return found

    def _found_file(self, path: Path) -> TraceFile | None:
        """An unrelated file is passed over; one that is named like a trace must be readable."""
        looks_like_trace = _TRACE_LIKE_NAME.search(path.name)
        if not (path.is_file() and os.access(path, os.R_OK)):
            return self._named_file(path) if looks_like_trace else None
        found = self._identified(path)
        if isinstance(found, TraceFile):
            return found
        if found is formats.CORRUPT_DATABASE or (
            looks_like_trace and found in _MAY_BE_A_LOST_TRACE
        ):
            raise found.refusal(path)
        if found is not formats.ARCHIVE or ARCHIVE_NAME.search(path.name):
            self._unread[path] = found
        return None

    def _identified(self, path: Path) -> TraceFile | Unread:
        head = Head(path)
        if isinstance(found := identify(head), Unread):
            return found
        archive = self.archives[0] if self.archives else None
        size = path.stat().st_size
        return TraceFile(path, found, size, self._shown(path), archive, head.compressed)

    def _no_traces(self, folder: Path) -> InputError:
        for kind in _WORTH_NAMING:
            for path in (path for path, found in self._unread.items() if found is kind):
                return kind.refusal(path)
        where = "folder" if self.root is None else "archive"
        return InputError.about(
            folder, "not_found", f"no traces were found in this {where}.", EXPECTED
        )

    def _warn_of_unread(self) -> None:
        for kind, paths in grouped(self._unread, self._unread.__getitem__).items():
            if kind.may_hold_ranks:
                others = f" and {count_of(len(paths) - 1, 'other')}" if len(paths) > 1 else ""
                message = f"passed over {paths[0].name}{others}: {kind.cause}."
                self.inputs.warnings.append(TraceWarning(Code.FILE_PASSED_OVER, message))

    def _note_enclosing_run(self, path: Path) -> None:
        """A launch or a file picked out of a run folder still had that run's link."""
        folder = (path if path.is_dir() else path.parent).absolute()
        if _LAUNCH_FOLDER.fullmatch(folder.name) and folder.is_dir():
            self._note_run(folder.parent)

    def _note_run(self, folder: Path) -> bool:
        _refuse_unfinished(folder)
        if (manifest := read_manifest(folder)) is not None:
            self.inputs.manifests[self._shown(folder)] = manifest
        return manifest is not None


def _describes_a_run(member: Path) -> bool:
    return member.name in (MANIFEST_NAME, UNFINISHED_MARKER)


def _entries(folder: Path) -> list[Path]:
    try:
        visible = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise unreadable(folder, error) from None
    return sorted(visible, key=natural_order)


def unwrapped(path: Path) -> Path:
    """Goes down through the folders that an archive has only around what it holds."""
    while path.is_dir() and len(entries := list(path.iterdir())) == 1:
        if not entries[0].is_dir() or _LAUNCH_FOLDER.fullmatch(entries[0].name):
            break
        path = entries[0]
    return path


def _without_second_names(entries: list[Path]) -> list[Path]:
    """Leaves out a link, such as `latest`, to something that lies beside it."""
    links = {entry for entry in entries if entry.is_symlink()}
    if not links:
        return entries
    real = {os.path.realpath(entry) for entry in entries if entry not in links}
    return [each for each in entries if each not in links or os.path.realpath(each) not in real]


def _without_copies(files: list[TraceFile]) -> list[TraceFile]:
    files = _without_hard_links(files)
    kept: set[Path] = set()
    for reader in formats.READERS:
        kept.update(reader.without_copies([file.path for file in files if file.reader == reader]))
    return [file for file in files if file.path in kept]


def _without_hard_links(files: list[TraceFile]) -> list[TraceFile]:
    """Of one file's several names, such as `latest.json`, keeps those with a rank or the first."""
    kept: set[TraceFile] = set()
    for names in grouped(files, lambda file: _inode(file.path)).values():
        kept.update([each for each in names if rank_in_name(each.shown) is not None] or names[:1])
    return [file for file in files if file in kept]


def _inode(path: Path) -> object:
    state = path.stat()
    return (state.st_dev, state.st_ino) if state.st_nlink > 1 else path


def _refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED_MARKER).exists():
        raise InputError.about(
            folder,
            "incomplete",
            "this run is unfinished: it is still running, or it failed.",
            "Wait for it, or run it again.",
        )


def _refuse_repeats(inputs: Inputs) -> None:
    for files in grouped(inputs.files, lambda file: file.shown.resolve()).values():
        if len(files) > 1:
            raise InputError.about(
                files[1].shown, "mixed_inputs", "this trace is reached twice.", "Give it only once."
            )


def _check_pooling(inputs: Inputs) -> None:
    """Refuses runs of different things. Those of several commits can be one baseline, so warns."""
    runs = list(inputs.manifests.items())
    for (one, first), (other, second) in pairwise(runs):
        keys = [key for key in _SAME_RUN if getattr(first, key) != getattr(second, key)]
        difference = job_difference(first, second, DEVICE_VARIABLES)
        if keys or difference:
            how = f"differ in {keys[0]}" if keys else f"are unlike: the second has {difference}"
            raise InputError(
                f"{one} and {other} {how}. Different runs are never pooled.",
                "Give one of them, or use `overlaptrace compare`.",
                code="mixed_inputs",
                file=other,
            )
    if len(inputs.commits) > 1:
        which = ", ".join(
            f"{folder.name} is of {run.git_commit[:10]}" for folder, run in runs if run.git_commit
        )
        message = (
            f"runs of {len(inputs.commits)} different commits are pooled as launches of one job "
            f"({shorten(which, 200)}). To see what changed, use `overlaptrace compare`."
        )
        inputs.warnings.append(TraceWarning(Code.DIFFERENT_COMMITS, message))
