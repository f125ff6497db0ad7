"""The one route from paths to tables: find the files, store them, place the ranks, build them.

Whatever needs polars is imported late, so that the workers are busy while this process imports it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from overlaptrace.model.job import R, Reduced, Reducer
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.parsers.reading import read_file
from overlaptrace.runs.discovery import Inputs, discover
from overlaptrace.runs.likeness import pairs_to_compare, refuse_unlike
from overlaptrace.runs.placement import Capture, Launch, every_capture, place_files
from overlaptrace.runs.source import CaptureFacts, describe
from overlaptrace.support.imports import import_needed, needed_soon
from overlaptrace.support.progress import listener
from overlaptrace.tables.storage import cache
from overlaptrace.tables.storage.packing import BATCH_BYTES, BATCH_EVENTS, packed
from overlaptrace.tables.workers import dask_map
from overlaptrace.tables.workers.parallel import ProcessPool, map_in_threads, usable_cores

if TYPE_CHECKING:
    from distributed import Client

    from overlaptrace.model.trace import Trace
    from overlaptrace.parsers.raw import RawProcess
    from overlaptrace.tables.storage.store import Store, Stored
    from overlaptrace.tables.tasks import StoredFiles

_T = TypeVar("_T")
Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

# Below these, starting processes costs more than it saves.
_WORTH_SPLITTING_BYTES = 64 << 20
_WORTH_SHARING_BYTES = 128 << 20
_SHARE_BYTES = 16 << 20
_FIXED_COST_IN_BYTES = 1 << 20
_TYPICAL_COMPRESSION = 15
_TASKS = "overlaptrace.tables.tasks"


@dataclass(frozen=True)
class StoredJob:
    """A job whose ranks are placed, and whose events wait in the store."""

    inputs: Inputs
    launches: list[Launch]
    _warnings: list[TraceWarning]
    _store: Store
    _places: dict[Capture, Stored]
    _map: Map
    _stop_workers: Callable[[], None]

    @property
    def files(self) -> list[Path]:
        return [file.archive or file.path for file in self.inputs.files]

    @property
    def may_serve(self) -> bool:
        captures = every_capture(self.launches)
        return any(each.identity.serves or each.is_named_by_sglang for each in captures)

    @property
    def launch_starts(self) -> dict[int, int]:
        """The time of the first work in each launch."""
        return {
            number: min(captures[0].identity.start_ns for captures in launch.values())
            for number, launch in enumerate(self.launches)
        }

    def reduce(
        self,
        function: Reducer[R],
        *,
        host: bool = False,
        keep: Callable[[R], None] | None = None,
    ) -> Reduced[R]:
        batches, facts, results = self._batches(None), [], list[R]()
        reduced = self._each(batches, function, host)
        for own, found in _with_progress(reduced, list(map(len, batches))):
            facts += own
            for result in found:
                (keep or results.append)(result)
        if host:  # What follows needs the most memory, and seldom any more reading.
            self._stop_workers()
        source, warnings = describe(self.inputs, self.launches, facts)
        return Reduced(source, warnings + self._warnings, results)

    def ranks(
        self, chosen: Collection[tuple[int, int]] | None = None, *, host: bool = False
    ) -> Iterator[Trace]:
        from overlaptrace.model.trace import split_ranks

        for _, batch in self._each(self._batches(chosen), _whole_batch, host):
            yield from split_ranks(*batch)

    def load(self) -> Trace:
        """All ranks' tables in one trace."""
        from overlaptrace.model.trace import concat_traces

        reduced = self.reduce(_whole_batch, host=True)
        trace = concat_traces(reduced.results)
        return replace(trace, source=reduced.source, warnings=reduced.warnings)

    def refuse_unlike_launches(self) -> None:
        from overlaptrace.tables.steps.work import step_work

        pairs = list(pairs_to_compare(self.inputs, self.launches))
        captures = list(dict.fromkeys(capture for pair in pairs for capture in pair))
        counted = self._each([[each] for each in captures], step_work, False) if pairs else []
        work = {capture: own for capture, (_, [own]) in zip(captures, counted, strict=True)}
        for pair in pairs:
            refuse_unlike(pair, [work[capture] for capture in pair])

    def _each(
        self, batches: list[list[Capture]], function: Reducer[R], host: bool
    ) -> Iterable[tuple[list[CaptureFacts], list[R]]]:
        from overlaptrace.tables.tasks import reduce_batch

        places = [{capture: self._places[capture] for capture in own} for own in batches]
        return self._map(partial(reduce_batch, self._store, function, host), places)

    def _batches(self, chosen: Collection[tuple[int, int]] | None) -> list[list[Capture]]:
        """The captures of whole ranks, in order. Ranks that were stored together stay together."""
        ranks = (
            captures
            for number, launch in enumerate(self.launches)
            for rank, captures in launch.items()
            if chosen is None or (number, rank) in chosen
        )

        def part(rank: list[Capture]) -> object:
            return self._places[rank[0]].entry, self._places[rank[0]].part

        def events(captures: list[Capture]) -> int:
            return sum(self._places[capture].events for capture in captures)

        runs = (list(chain(*run)) for _, run in groupby(ranks, part))
        return [list(chain(*own)) for own in packed(runs, events, BATCH_EVENTS, len)]


def _whole_batch(batch: Trace) -> list[Trace]:
    return [batch]


@contextmanager
def open_job(
    paths: Sequence[Path], settings: Settings, client: Client | None = None, *, host: bool = True
) -> Iterator[StoredJob]:
    """Parses what the store lacks and places the ranks. Workers end with the block.

    Pass `host=False` if nothing will ask for the host's tables, which makes parsing quicker.
    """
    needed_soon(_TASKS, "numpy.ma")  # polars imports the second for its first array.
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="overlaptrace-")))
        inputs = discover(paths, settings.limits, scratch)
        if client is None and settings.scheduler is not None:
            client = stack.enter_context(dask_map.connect(settings.scheduler))
        # Other machines see neither what was unpacked here nor a temporary store.
        if any(file.archive for file in inputs.files):
            client = None
        files, jobs = inputs.files, settings.jobs or usable_cores()
        if client is not None:
            files = [replace(file, path=file.path.absolute()) for file in files]
        batches = packed(files, _weight, BATCH_BYTES)
        mapping: Map = map
        pool = stack.enter_context(ProcessPool(min(jobs, len(batches))))
        if client is not None:
            mapping = partial(dask_map.map_on_cluster, client)
        elif min(jobs, len(batches)) > 1 and (
            settings.jobs or _cost(files) >= _WORTH_SHARING_BYTES
        ):
            pool.start(_TASKS)
            import_needed()
            mapping = pool.map
        folder, trouble = _store_folder(settings, None if client else scratch / ".store")
        if mapping is map:
            stored = _store_here(batches, folder, settings, host, jobs)
        else:
            stored = mapping(partial(_store, folder, settings, host), batches)
        outcomes = list(_with_progress(stored, list(map(_size, batches))))
        from overlaptrace.tables.storage.store import Store

        store = Store(folder, settings, host)
        if store.folder == cache.cache_folder():
            stack.callback(_trim, store.folder, settings.max_cache_bytes)
        trouble = trouble or next((each.trouble for each in outcomes if each.trouble), None)
        captures = dict(
            zip(inputs.files, chain(*(each.captures for each in outcomes)), strict=True)
        )
        launches, warnings = place_files(inputs, captures)
        if trouble:
            remedy = "Set OVERLAPTRACE_CACHE_DIR or --no-cache."
            message = f"the cache cannot be written ({trouble}). {remedy}"
            warnings.append(TraceWarning(Code.CACHE_UNAVAILABLE, message))
        if mapping is map and len(files) == 1 and jobs > 1:
            mapping = partial(map_in_threads, jobs)
        places = {capture: place for each in outcomes for capture, place in each.places.items()}
        job = StoredJob(inputs, launches, warnings, store, places, mapping, pool.stop)
        job.refuse_unlike_launches()
        yield job


def _store_folder(settings: Settings, temporary: Path | None) -> tuple[Path | None, str | None]:
    """The cache, or else the temporary one and, if the cache was wanted, what is wrong with it."""
    if not settings.cache:
        return temporary, None
    try:
        cache.cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        return temporary, str(error)
    return cache.cache_folder(), None


def _store(
    folder: Path | None, settings: Settings, host: bool, files: Sequence[TraceFile], **options: Any
) -> StoredFiles:
    from overlaptrace.tables.storage.store import Store
    from overlaptrace.tables.tasks import store_files

    return store_files(Store(folder, settings, host), files, **options)


def _store_here(
    batches: Sequence[list[TraceFile]],
    folder: Path | None,
    settings: Settings,
    host: bool,
    jobs: int,
) -> Iterable[StoredFiles]:
    """One batch after another. A large file is alone in its batch, and is split among processes."""
    report, total, done = listener.get(), sum(map(_size, batches)) + 1, 0
    store = partial(_store, folder, settings, host)
    for files in batches:
        first = files[0]

        def advance(read: int, before: int = done, size: int = first.size) -> None:
            report(before + min(read, size), total)

        splits = jobs > 1 and first.reader.splits and _plain_size(first) >= _WORTH_SPLITTING_BYTES
        name = cache.entry_name(files, settings.limits) if splits and len(files) == 1 else None
        if name and not (folder and cache.has_entry(folder / name, host)):
            options = ReadOptions(
                shown=first.shown, limits=settings.limits, host=host, advance=advance
            )
            yield store(files, parsed=cache.Parsed(name, _read_apart(first, options, jobs)))
        else:
            yield store(files, advance=advance)
        done += _size(files)


def _read_apart(file: TraceFile, options: ReadOptions, jobs: int) -> list[RawProcess]:
    def segment_map(function: Callable[[Any], _T], segments: Iterable[Any]) -> Iterable[_T]:
        results = pool.map_at_once(function, segments)
        import_needed()
        return results

    with ProcessPool(min(jobs, _plain_size(file) // _SHARE_BYTES + 1)) as pool:
        processes = read_file(file, replace(options, segment_map=segment_map))
        pool.stop(wait=False)
    return processes


def _with_progress(results: Iterable[_T], weights: Sequence[int]) -> Iterator[_T]:
    report, total, done = listener.get(), sum(weights) + 1, 0
    try:
        for weight, result in zip(weights, results, strict=True):
            done += weight
            report(done, total)
            yield result
    finally:
        report(total, total)


def _trim(folder: Path, max_bytes: int) -> None:
    if os.access(folder, os.W_OK):
        with suppress(OSError):  # The next command trims again, and no result depends on it.
            cache.trim(folder, max_bytes)


def _size(files: Sequence[TraceFile]) -> int:
    return sum(file.size for file in files)


def _weight(file: TraceFile) -> int:
    """An Nsight file stays alone: it holds a node's ranks, and can take seconds to export."""
    return _plain_size(file) if file.reader.splits else BATCH_BYTES


def _cost(files: Sequence[TraceFile]) -> int:
    """Roughly the bytes of plain JSON that would take as long."""
    return sum(_FIXED_COST_IN_BYTES + _plain_size(file) for file in files)


def _plain_size(file: TraceFile) -> int:
    return file.size * (_TYPICAL_COMPRESSION if file.compressed else 1)
