"""The two pieces of work that run in workers: storing one file, and reducing one placed rank."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from overlaptrace.model.job import R, Reducer
from overlaptrace.model.settings import Settings
from overlaptrace.model.trace import Trace, concat_traces
from overlaptrace.parsers.chrome.segments import SegmentMap
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.runs.placement import Capture
from overlaptrace.runs.source import CaptureFacts
from overlaptrace.tables.build import build_tables, communicates, tables_needed
from overlaptrace.tables.steps.marks import marked_steps
from overlaptrace.tables.steps.serving import ranges_from_functions
from overlaptrace.tables.storage.store import Store


@dataclass(frozen=True)
class StoredFile:
    captures: list[Capture]
    trouble: str | None
    """Why the store could not be written, if so."""


def store_file(
    store: Store,
    settings: Settings,
    host: bool,
    file: TraceFile,
    segment_map: SegmentMap | None = None,
    advance: Callable[[int], None] = lambda done: None,
) -> StoredFile:
    """Parses the file unless it is stored, and describes its processes for placing."""
    options = _options(file, settings, host, segment_map, advance)
    identities, trouble = store.add(file, options)

    def capture(position: int, identity: Identity) -> Capture:
        # The members of the world group, for every rank, would grow with the square of the job.
        found = Capture(file, replace(identity, groups=()), position, len(identities) > 1)
        if not identity.has_work:
            process = store.read(file, options, position, ("ranges", "ops"))
            found.is_idle = marked_steps(process, settings.step_marker).is_empty()
            found.notes = [warning.message for warning in process.warnings]
            found.notes += [
                f"events were dropped {why}." for why, n in process.dropped.items() if n
            ]
        elif found.claimed_rank is None and (identity.device == "cpu" or found.shares_file):
            process = store.read(file, options, position, ("work", "ranges"))
            found.communicates = communicates(process, settings.rules)
        return found

    return StoredFile([capture(*each) for each in enumerate(identities)], trouble)


def reduce_batch(
    store: Store, settings: Settings, function: Reducer[R], host: bool, ranks: list[list[Capture]]
) -> tuple[list[list[CaptureFacts]], list[R]]:
    """Builds the tables of some ranks from their consecutive captures, and applies `function`."""
    facts, traces = zip(*(_rank(store, settings, host, each) for each in ranks), strict=True)
    return list(facts), list(function(concat_traces(traces)))


def _rank(
    store: Store, settings: Settings, host: bool, captures: list[Capture]
) -> tuple[list[CaptureFacts], Trace]:
    traces: list[Trace] = []
    facts = []
    for capture in captures:
        number = traces[-1].steps["capture"][-1] + 1 if traces else 0
        last_step = int(traces[-1].steps["step"].to_numpy().max()) if traces else None
        trace, found = build_tables(
            _read(store, settings, capture, host),
            settings,
            owner={"launch": capture.launch, "rank": capture.rank, "capture": number},
            after_step=last_step,
            host=host,
        )
        traces.append(trace)
        facts.append(found)
    return facts, concat_traces(traces)


def _read(store: Store, settings: Settings, capture: Capture, host: bool) -> RawProcess:
    is_older_sglang = capture.is_named_by_sglang and not capture.identity.serves
    host |= is_older_sglang
    options, tables = _options(capture.file, settings, host), tables_needed(capture.identity, host)
    process = store.read(capture.file, options, capture.position, tables)
    if is_older_sglang and process.ops is not None:
        process.ranges = pl.concat([process.ranges, ranges_from_functions(process.ops)])
    marker = settings.step_marker
    if host or marker is None or process.ops is None or marked_steps(process, marker).height:
        return process
    return _read(store, settings, capture, host=True)  # The marker may name an op or a function.


def _options(
    file: TraceFile,
    settings: Settings,
    host: bool,
    segment_map: SegmentMap | None = None,
    advance: Callable[[int], None] = lambda done: None,
) -> ReadOptions:
    return ReadOptions(
        shown=file.shown,
        limits=settings.limits,
        host=host,
        nsys=settings.nsys,
        segment_map=segment_map,
        advance=advance,
    )
