"""One SQLite export in, the events of each of its processes out."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from overlaptrace.model.settings import PROFILER_STEP
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.content import too_large
from overlaptrace.parsers.host_ranges import CAPTURE_RANGE, IS_COMM_RANGE, IS_COMPUTE_RANGE, NAME
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.nsight.communicators import Communicator, resolve
from overlaptrace.parsers.nsight.database import Database
from overlaptrace.parsers.nsight.nccl import UNNAMED, communicator_usage, with_messages
from overlaptrace.parsers.nsight.ranks import host_name, recorded_ranks
from overlaptrace.parsers.nsight.syncs import sync_rows
from overlaptrace.parsers.nsight.tables import (
    DOMAIN_TYPE,
    THREAD_NAME_TYPE,
    Export,
    ProcessTables,
)
from overlaptrace.parsers.raw import CALLS, NO_USABLE_TIME, RANGES, WORK, RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.support.errors import InputError
from overlaptrace.support.lookup import look_up
from overlaptrace.support.text import count_of, duration

_MOST_THREADS = 16
_LIBRARY_DOMAINS = r"(?i)^(nccl|cublas|cudnn|cccl|mpi|nvshmem|ucx|opengl|tensorrt$)"
_IS_TIMED = DURATION.is_between(0, 10**16, closed="left").fill_null(False)
_IS_RANGE = ~pl.col("type").is_in([THREAD_NAME_TYPE, DOMAIN_TYPE])
_IS_WINDOW = NAME.str.starts_with(CAPTURE_RANGE)
_IS_TASK = IS_COMM_RANGE | IS_COMPUTE_RANGE


def read_sqlite(path: Path, options: ReadOptions) -> list[RawProcess]:
    if path.stat().st_size > options.limits.max_trace_bytes:
        raise too_large(options.shown, options.limits.max_trace_bytes)
    export = Export(Database(path, options.shown), options.host)
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        return _read_processes(export, threads)
    finally:
        threads.shutdown(cancel_futures=True)


def _read_processes(export: Export, threads: Executor) -> list[RawProcess]:
    database, tables = export.database, export.read(threads)
    pids = _working_processes(database, tables)
    warnings = _warnings_about_the_others(tables, pids)
    usages = {pid: communicator_usage(tables[pid].nvtx) for pid in pids}
    ranks, whole_job = recorded_ranks(database, {pid: tables[pid].nvtx for pid in pids}, usages)
    communicators = resolve(usages, ranks, whole_job=whole_job)
    communicators.pop(UNNAMED, None)
    host = host_name(database)

    def read_process(pid: int) -> RawProcess:
        rank, world_size = ranks.get(pid, (None, None))
        identity = Identity(
            profiler="nsight",
            rank=rank,
            world_size=world_size,
            pid=pid,
            host=host,
            devices=export.devices(pid),
            groups=tuple(communicators[name].group() for name in usages[pid] if name != UNNAMED),
        )
        process = _process(database, identity, tables.pop(pid), communicators)
        process.has_host = export.host
        return process

    processes = list(threads.map(read_process, pids))
    processes[0].warnings += warnings
    return processes


def _working_processes(database: Database, tables: Mapping[int, ProcessTables]) -> list[int]:
    """The ids of the job's ranks in order of GPU, without its launchers and data loaders."""
    graphs = [own.graphs for own in tables.values() if own.graphs.height]
    if graphs and not any(map(_has_work, tables.values())):
        raise InputError.about(
            database.shown, "incomplete", _opaque_graphs(pl.concat(graphs)).message
        )
    # The strongest sign that any process shows decides.
    signs: tuple[Callable[[ProcessTables], bool], ...] = (
        lambda own: _has_range(own, _IS_WINDOW),
        lambda own: not own.kernels.is_empty(),
        _has_work,
        lambda own: _has_range(own, _IS_TASK | NAME.str.contains(PROFILER_STEP)),
        # Any range may yet be named as the step marker.
        lambda own: _has_range(own, _IS_RANGE),
    )
    for sign in signs:
        if found := [pid for pid, own in tables.items() if sign(own)]:
            return sorted(found, key=lambda pid: (tables[pid].kernels["device"].min() or 0, pid))
    raise InputError.about(
        database.shown,
        "incomplete",
        "it holds no GPU work, steps or comm:* and compute:* ranges.",
        "Capture with --trace=cuda,nvtx, and check that the capture covered the work."
        + _notes(database),
    )


def _has_work(own: ProcessTables) -> bool:
    return bool(own.kernels.height or own.copies.height or own.memsets.height)


def _has_range(own: ProcessTables, condition: pl.Expr) -> bool:
    return bool(own.nvtx.select((_IS_RANGE & condition).any()).item())


def _notes(database: Database) -> str:
    """What nsys itself said about tracing CUDA or NVTX, which can explain an empty capture."""
    rows = database.rows(
        "DIAGNOSTIC_EVENT", "text", where="text LIKE '%CUDA%' OR text LIKE '%NVTX%'"
    )
    return f" nsys noted: {' '.join(str(text) for (text,) in rows[-2:])[:300]}" if rows else ""


def _warnings_about_the_others(
    tables: Mapping[int, ProcessTables], pids: list[int]
) -> list[TraceWarning]:
    """A process that was left out may be a rank whose work is all in graphs, unless marks tell."""
    unseen = [own.graphs.filter(_IS_TIMED) for pid, own in tables.items() if pid not in pids]
    if _has_range(tables[pids[0]], _IS_WINDOW) or all(graphs.is_empty() for graphs in unseen):
        return []
    return [_opaque_graphs(pl.concat(unseen))]


def _process(
    database: Database,
    identity: Identity,
    own: ProcessTables,
    communicators: Mapping[str, Communicator],
) -> RawProcess:
    work = own.take_work()
    ranges, calls = _ranges(own.nvtx, work), _each_call_once(own.calls)
    untimed = Counter(work.select(NAME.filter(~_IS_TIMED)).to_series())
    untimed.update(ranges.filter(~_IS_TIMED & _IS_TASK)["name"])
    work, ranges, graphs = (table.filter(_IS_TIMED) for table in (work, ranges, own.graphs))
    syncs = sync_rows(own.syncs, own.records, calls, work)
    work = with_messages(work, calls, ranges, communicators)
    if len(window := Spans.of_rows(ranges.filter(_IS_WINDOW))):
        work, graphs, syncs = (_called_in(window, table, calls) for table in (work, graphs, syncs))
        calls = calls.filter(_within(window, calls["start_ns"]))
        ranges = ranges.filter(_within(window, ranges["start_ns"]) | ~_IS_TASK)
    warnings = [] if graphs.is_empty() else [_opaque_graphs(graphs)]
    if work.is_empty():
        if calls["name"].str.contains("Launch").any():
            raise InputError.about(
                database.shown,
                "incomplete",
                f"process {identity.pid} launched GPU work, but none was recorded.",
                "Capture it again with --trace=cuda,nvtx --cuda-graph-trace=node.",
            )
        message = "without CUDA, Nsight Systems sees only steps and comm:* and compute:* ranges."
        notes = "" if _has_range(own, _IS_TASK) else _notes(database)
        warnings.append(TraceWarning(Code.RANGES_ONLY, message + notes))
    return RawProcess(
        identity=identity,
        work=conform(work, WORK),
        calls=conform(calls, CALLS),
        syncs=syncs,
        ranges=conform(ranges, RANGES),
        warnings=warnings,
        dropped={NO_USABLE_TIME: untimed},
    )


def _ranges(nvtx: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    """A label or step that was still open lasts to the end. An open task has no known length."""
    libraries = nvtx.filter(NAME.str.contains(_LIBRARY_DOMAINS), type=DOMAIN_TYPE)["domain"]
    ranges = nvtx.filter(_IS_RANGE).drop_nulls("start_ns")
    times = pl.concat([ranges["start_ns"], ranges["end_ns"], work["end_ns"]])
    last = pl.lit(times.max(), pl.Int64) + 1
    return ranges.with_columns(
        end_ns=pl.when(pl.col("unfinished") & ~_IS_TASK).then(last).otherwise("end_ns"),
        library=pl.col("domain").is_in(libraries.implode()).fill_null(False),
    )


def _each_call_once(calls: pl.DataFrame) -> pl.DataFrame:
    """Older exports list a call twice, as `cudaMemcpy` and as `cudaMemcpy_v3020`."""
    correlation = calls["correlation"]
    # Ids come nearly in order, so this is far quicker than the search for repeats below.
    if np.diff(np.sort(correlation.drop_nulls().to_numpy(), kind="stable")).all():
        return calls
    return calls.filter(correlation.is_first_distinct() | (correlation.fill_null(0) == 0))


def _within(window: Spans, times: pl.Series) -> pl.Series:
    at = times.fill_null(0).to_numpy()
    return pl.Series(window.covered(at, at + 1) > 0) & times.is_not_null()


def _called_in(window: Spans, rows: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """The rows whose call began in the window. One without a call goes by its own start."""
    called = look_up(calls.select("correlation", "start_ns"), rows["correlation"])["start_ns"]
    return rows.filter(_within(window, called.fill_null(rows["start_ns"])))


def _opaque_graphs(graphs: pl.DataFrame) -> TraceWarning:
    return TraceWarning(
        Code.OPAQUE_GRAPHS,
        f"{duration(graphs.select(DURATION.sum()).item())} ran in "
        f"{count_of(graphs.height, 'CUDA graph launch')} whose kernels were not recorded, so the "
        "figures leave that work out. Capture again with --cuda-graph-trace=node.",
    )
