"""Reads every file of an input, keeping only a small result of each."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from overlaptrace.model.results import Source
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.runs.discovery import Inputs, discover
from overlaptrace.runs.placement import Capture, place, without_helpers
from overlaptrace.runs.source import describe
from overlaptrace.support.grouping import grouped
from overlaptrace.support.progress import listener
from overlaptrace.support.text import shorten
from overlaptrace.tables import dask_map as cluster
from overlaptrace.tables.parallel import map_in_processes, usable_cores
from overlaptrace.tables.per_file import FileResult, R, reduce_file

if TYPE_CHECKING:
    from distributed import Client

    from overlaptrace.model.trace import Trace

# Below these, starting processes costs more than it saves.
_WORTH_SPLITTING_BYTES = 64 << 20
_WORTH_SHARING_BYTES = 128 << 20
_FIXED_COST_IN_BYTES = 6 << 20
_TYPICAL_COMPRESSION = 15


@dataclass
class Survey(Generic[R]):
    source: Source
    warnings: list[TraceWarning]
    results: dict[Capture, R]
    """By launch, rank and time."""
    files: dict[Path, TraceFile]


def survey(
    paths: Sequence[Path],
    settings: Settings,
    reduce: Callable[["Trace"], R],
    client: "Client | None" = None,
) -> Survey[R]:
    """`reduce` gets one process's trace, in whichever process read it."""
    inputs = discover(paths, settings.limits, Path())
    outcomes = dict(
        zip(inputs.files, reduce_files(inputs.files, settings, reduce, client), strict=True)
    )
    results: dict[Capture, R] = {}
    folders = []
    for folder in inputs.folders:
        own = {
            Capture(file.path, identity, position, len(outcomes[file].processes) > 1): result
            for file in folder.files
            for position, (identity, result) in enumerate(outcomes[file].processes)
        }
        results |= own
        if own:
            folders.append((folder.launch, without_helpers(list(own))))
    _require_work(inputs, outcomes)
    launches = place(folders)
    source, warnings = describe(inputs, launches, settings.step_marker)
    ranks = {each: results[each] for launch in launches for own in launch.values() for each in own}
    warnings += _passed_over(inputs.files, results.keys() - ranks.keys(), ranks)
    warnings += _cache_warnings(outcomes.values())
    return Survey(source, warnings, ranks, {file.path: file for file in inputs.files})


def _require_work(inputs: Inputs, outcomes: Mapping[TraceFile, FileResult[R]]) -> None:
    """A file without work is an error only if its whole launch, or the whole input, has none."""
    for folders in grouped(inputs.folders, lambda folder: folder.launch).values():
        errors = [outcomes[file].no_work for folder in folders for file in folder.files]
        is_needed = folders[0].launch is not None or len(folders) == len(inputs.folders)
        if errors[0] is not None and all(errors) and is_needed:
            raise errors[0]


def _passed_over(
    files: Sequence[TraceFile], bystanders: Collection[Capture], ranks: Collection[Capture]
) -> list[TraceWarning]:
    used = {capture.path for capture in ranks}
    names = [file.path.name for file in files if file.path not in used] + sorted(
        f"process {each.identity.pid} of {each.path.name}"
        for each in bystanders
        if each.path in used
    )
    message = f"passed over {shorten(', '.join(names), 200)}: no rank and no communication."
    return [TraceWarning(Code.FILE_PASSED_OVER, message)] if names else []


def _cache_warnings(outcomes: Iterable[FileResult[R]]) -> list[TraceWarning]:
    trouble = next((each.cache_trouble for each in outcomes if each.cache_trouble), None)
    message = f"the cache cannot be written ({trouble}). Set OVERLAPTRACE_CACHE_DIR or --no-cache."
    return [TraceWarning(Code.CACHE_UNAVAILABLE, message)] if trouble else []


def reduce_files(
    files: Sequence[TraceFile],
    settings: Settings,
    reduce: Callable[["Trace"], R],
    client: "Client | None" = None,
) -> Iterator[FileResult[R]]:
    if client is None and settings.scheduler is not None:
        with cluster.connect(settings.scheduler) as connected:
            yield from reduce_files(files, settings, reduce, connected)
        return
    report = listener.get()
    total, done = sum(file.size for file in files) + 1, 0
    work = partial(reduce_file, settings, reduce)
    jobs = settings.jobs or usable_cores()

    def read_here(file: TraceFile) -> FileResult[R]:
        splits = jobs > 1 and file.size >= _WORTH_SPLITTING_BYTES
        spread = partial(map_in_processes, jobs, meanwhile=_import_tables) if splits else None
        return work(file, spread, lambda read: report(done + min(read, file.size), total))

    outcomes: Iterator[FileResult[R]]
    if client is not None:
        # A worker's folder is not this one.
        absolute = [replace(file, path=file.path.absolute()) for file in files]
        outcomes = cluster.map_on_cluster(client, work, absolute)
    elif min(jobs, len(files)) > 1 and (settings.jobs or _cost(files) >= _WORTH_SHARING_BYTES):
        outcomes = map_in_processes(jobs, work, files)
    else:
        outcomes = map(read_here, files)
    try:
        for file, outcome in zip(files, outcomes, strict=True):
            done += file.size
            report(done, total)
            yield outcome
    finally:
        report(total, total)


def _import_tables() -> None:
    import_module("overlaptrace.tables.build")


def _cost(files: Sequence[TraceFile]) -> int:
    """Roughly the bytes of plain JSON that would take as long."""
    return sum(
        _FIXED_COST_IN_BYTES
        + file.size * (_TYPICAL_COMPRESSION if file.path.suffix.lower() == ".gz" else 1)
        for file in files
    )
