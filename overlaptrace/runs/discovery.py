"""From the paths that a user gives to the files to read, grouped by folder."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from overlaptrace.model.settings import Limits
from overlaptrace.parsers.content import read_head, unreadable
from overlaptrace.parsers.formats import TRACE_FORMATS, Format, TraceFile, sniff
from overlaptrace.runs.folder import UNFINISHED_MARKER, Manifest, read_manifest
from overlaptrace.support.errors import InputError

_DEEPEST = 6
_LAUNCH_FOLDER = re.compile(r"launch-\d+")
_TRACE_LIKE_NAME = re.compile(
    r"((trace|rank\W?_?\d|worker\W?_?\d).*\.json(\.gz)?|\.nsys-rep|\.qdrep|\.sqlite"
    r"|gpu_?trace\.csv)$",
    re.IGNORECASE,
)
_NSIGHT_PREFERENCE = (Format.NSIGHT_SQLITE, Format.NSIGHT_REPORT, Format.NSIGHT_CSV)
_EXPECTED = "Give a torch.profiler trace, an Nsight Systems report or export, or a folder of them."
_REFUSALS = {
    Format.SAVED_RESULT: "a saved result holds figures, but no timeline",
    Format.OTHER_JSON: "it is JSON, but not a trace: it has no traceEvents list",
    Format.OTHER_SQLITE: "it is an SQLite database, but not an Nsight Systems export",
    Format.EMPTY: "the file is empty; whatever wrote it may have failed or been stopped",
    Format.UNKNOWN: "it is damaged or not in a format that overlaptrace reads",
}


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

    @property
    def files(self) -> list[TraceFile]:
        return [file for folder in self.folders for file in folder.files]

    @property
    def manifest(self) -> Manifest | None:
        return next(iter(self.manifests.values()), None)


def discover(paths: Sequence[Path], limits: Limits, scratch: Path) -> Inputs:
    """The trace files under `paths`. Archives are unpacked into `scratch`, the caller's own."""
    if not paths:
        raise InputError(f"no input was given. {_EXPECTED}")
    paths = list({path.resolve(): path for path in paths}.values())
    common = paths[0] if len(paths) == 1 else os.path.commonpath([p.absolute() for p in paths])
    inputs = Inputs(Path(os.path.abspath(common)).name)  # noqa: PTH100 - keeps a link's own name
    named_files = []
    for path in paths:
        _note_enclosing_run(path, inputs)
        if path.is_dir():
            found = list(_walk(path, inputs, set(), 0, None))
            if not found:
                raise InputError(f"{path}: no traces were found in this folder. {_EXPECTED}")
            inputs.folders += found
        else:
            named_files.append(_named_file(path))
    if named_files:
        inputs.folders.append(Folder(_one_of_each_capture(named_files)))
    _refuse_repeats(inputs)
    _refuse_mixed_runs(inputs)
    return inputs


def is_saved_result(path: Path) -> bool:
    return path.is_file() and sniff(path) is Format.SAVED_RESULT


def split_variants(path: Path) -> list[Path]:
    """The run folders of several variants in `path`, the baseline first; or else `[path]`."""
    if not path.is_dir() or read_manifest(path) is not None:
        return [path]
    runs = {}
    for entry in _entries(path):
        if entry.is_dir():
            _refuse_unfinished(entry)
            if (manifest := read_manifest(entry)) is not None:
                runs[entry] = manifest
    variants = {manifest.variant for manifest in runs.values()}
    if len(runs) < 2 or len(variants) < len(runs):
        return [path]
    return sorted(runs, key=lambda run: runs[run].variant != runs[run].baseline)


def natural_order(path: Path) -> list[int | str]:
    """`rank2` before `rank10`."""
    parts = re.split(r"([0-9]+)", str(path).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _named_file(path: Path) -> TraceFile:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise InputError(f"{path}: no such file or folder. Check the path.") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not path.is_file():
        raise InputError(f"{path}: not a regular file. Save it to a file first.")
    found = sniff(path)
    if found not in TRACE_FORMATS:
        raise InputError(f"{path}: {_REFUSALS[found]}. {_EXPECTED}")
    return TraceFile(path, found, size, path)


def _entries(folder: Path) -> list[Path]:
    try:
        visible = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise unreadable(folder, error) from None
    return sorted(visible, key=natural_order)


def _walk(
    folder: Path, inputs: Inputs, seen: set[Path], depth: int, launch: Path | None
) -> Iterator[Folder]:
    if depth > _DEEPEST or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    _note_run(folder, inputs)
    launch = folder if _LAUNCH_FOLDER.fullmatch(folder.name) else launch
    entries = _without_second_names(_entries(folder))
    files = [file for entry in entries if not entry.is_dir() and (file := _stray_or_trace(entry))]
    if files:
        yield Folder(_one_of_each_capture(files), launch)
    for entry in entries:
        if entry.is_dir():
            found = list(_walk(entry, inputs, seen, depth + 1, launch))
            if not found and folder in inputs.manifests and _LAUNCH_FOLDER.fullmatch(entry.name):
                raise InputError(f"{entry}: this launch has lost its traces. Restore or remove it.")
            yield from found


def _without_second_names(entries: list[Path]) -> list[Path]:
    """Leaves out a link, such as `latest`, to something that lies beside it."""
    links = {entry for entry in entries if entry.is_symlink()}
    if not links:
        return entries
    real = {os.path.realpath(entry) for entry in entries if entry not in links}
    return [each for each in entries if each not in links or os.path.realpath(each) not in real]


def _stray_or_trace(path: Path) -> TraceFile | None:
    """An unrelated file is passed over; one that is named like a trace must be readable."""
    looks_like_trace = _TRACE_LIKE_NAME.search(path.name)
    if not (path.is_file() and os.access(path, os.R_OK)):
        return _named_file(path) if looks_like_trace else None
    found = sniff(path)
    if found in TRACE_FORMATS:
        return TraceFile(path, found, path.stat().st_size, path)
    if looks_like_trace and (found in (Format.EMPTY, Format.UNKNOWN) or _is_cut_json(path, found)):
        return _named_file(path)
    return None


def _is_cut_json(path: Path, found: Format) -> bool:
    """Too little was written to tell that it is a trace."""
    head = read_head(path, 256)
    return found is Format.OTHER_JSON and len(head) < 256 and head.strip()[-1:] not in b"}]"


def _one_of_each_capture(files: list[TraceFile]) -> list[TraceFile]:
    """An Nsight report and its exports share a stem; the richest that needs no nsys is kept."""

    def capture(file: TraceFile) -> Path:
        stem = r"(_(cuda_)?gpu_?trace\w*)?(\.(nsys-rep|qdrep|sqlite3?|db|csv|gz))*$"
        return file.path.parent / re.sub(stem, "", file.path.name.lower(), count=1)

    best: dict[Path, int] = {}
    nsight = [file for file in files if file.format in _NSIGHT_PREFERENCE]
    for file in nsight:
        rank = _NSIGHT_PREFERENCE.index(file.format)
        best[capture(file)] = min(rank, best.get(capture(file), rank))
    return [
        file
        for file in files
        if file.format is Format.KINETO or file.format is _NSIGHT_PREFERENCE[best[capture(file)]]
    ]


def _note_enclosing_run(path: Path, inputs: Inputs) -> None:
    """A launch or a file picked out of a run folder still had that run's link."""
    folder = (path if path.is_dir() else path.parent).absolute()
    if _LAUNCH_FOLDER.fullmatch(folder.name) and folder.is_dir():
        _note_run(folder.parent, inputs)


def _note_run(folder: Path, inputs: Inputs) -> None:
    _refuse_unfinished(folder)
    if (manifest := read_manifest(folder)) is not None:
        inputs.manifests[folder] = manifest


def _refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED_MARKER).exists():
        raise InputError(
            f"{folder}: this run is unfinished: it is still running, or it failed. Wait for it, "
            "or run it again."
        )


def _refuse_repeats(inputs: Inputs) -> None:
    seen: set[Path] = set()
    for file in inputs.files:
        if file.path.resolve() in seen:
            raise InputError(f"{file.path}: this trace is reached twice. Give it only once.")
        seen.add(file.path.resolve())


def _refuse_mixed_runs(inputs: Inputs) -> None:
    runs = list(inputs.manifests.items())
    for folder, manifest in runs[1:]:
        for key in ("workload", "variant", "settings", "link", "device", "profiler"):
            if getattr(manifest, key) != getattr(runs[0][1], key):
                raise InputError(
                    f"{runs[0][0]} and {folder} differ in {key}, and different runs are never "
                    "pooled. Give one of them, or use `overlaptrace compare`."
                )
