"""One SQLite export in, the events of each of its processes out."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.content import too_large
from overlaptrace.parsers.host_ranges import CAPTURE_RANGE, IS_COMM_RANGE, IS_COMPUTE_RANGE, NAME
from overlaptrace.parsers.identity import Device, Identity, rank_in_name
from overlaptrace.parsers.nsight.database import Database
from overlaptrace.parsers.nsight.nccl import with_messages
from overlaptrace.parsers.nsight.ranks import host_name, recorded_rank
from overlaptrace.parsers.nsight.tables import THREAD_NAME_TYPE, Export
from overlaptrace.parsers.raw import CALLS, NO_USABLE_TIME, RANGES, SYNCS, WORK, RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of, duration

_FARTHEST_NS = 4 * 10**18
_IS_TIMED = (
    pl.col("start_ns").is_between(-_FARTHEST_NS, _FARTHEST_NS)
    & pl.col("end_ns").is_between(pl.col("start_ns"), _FARTHEST_NS)
    & (DURATION < 10**16)
).fill_null(False)
_IS_WINDOW = NAME.str.starts_with(CAPTURE_RANGE)
_IS_TASK = IS_COMM_RANGE | IS_COMPUTE_RANGE


def read_sqlite(path: Path, options: ReadOptions) -> list[RawProcess]:
    shown = options.shown
    if path.stat().st_size > options.limits.max_trace_bytes:
        raise too_large(shown, options.limits.max_trace_bytes)
    export = Export(Database(path, shown))
    tables = _read_tables(export)
    pids = _working_processes(export, tables)
    unseen = tables["graphs"].filter(_IS_TIMED & ~pl.col("pid").is_in(pids))
    is_complete = unseen.is_empty() or not tables["nvtx"].filter(_IS_WINDOW).is_empty()
    # Each table is let go as soon as it has been shared out.
    shares = {name: _by_process(tables.pop(name), pids) for name in list(tables)}
    session_start, alone = export.session_start_ns(), len(pids) == 1
    # A communicator's rank may be a subgroup's, so a rank in the file's name is safer.
    trust_nccl = not alone or rank_in_name(shown) is None

    def read_process(pid: int) -> RawProcess:
        own = {name: share.pop(pid) for name, share in shares.items()}
        process = _process(export, pid, own)
        rank = recorded_rank(export.database, pid, own["nvtx"], alone=alone, trust_nccl=trust_nccl)
        if rank is not None:
            process.identity = replace(process.identity, rank=rank[0], world_size=rank[1])
        _shift(process, session_start)
        return process

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        processes = list(threads.map(read_process, pids))
    if not is_complete:
        processes[0].warnings.append(_opaque_graphs(unseen))
    claimed = Counter(process.identity.rank for process in processes)
    if any(count > 1 for rank, count in claimed.items() if rank is not None):
        for process in processes:
            process.identity = replace(process.identity, rank=None, world_size=None)
    return processes


def _read_tables(export: Export) -> dict[str, pl.DataFrame]:
    readers = (export.nvtx, export.work, export.calls, export.waits, export.graphs)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        reading = {reader.__name__: threads.submit(reader) for reader in readers}
    return {name: table.result() for name, table in reading.items()}


def _by_process(table: pl.DataFrame, pids: list[int]) -> dict[int, pl.DataFrame]:
    return {pid: table.drop("pid").filter(table["pid"] == pid) for pid in pids}


def _working_processes(export: Export, tables: dict[str, pl.DataFrame]) -> list[int]:
    """In order of GPU, which is the best guess at rank. Launchers and data loaders are left out."""
    work, nvtx, graphs = tables["work"], tables["nvtx"], tables["graphs"]
    kernels = work.select("pid", "device", "activity").filter(activity="kernel")
    candidates = (
        nvtx.filter(_IS_WINDOW),
        kernels,
        work,
        nvtx.filter(_IS_TASK),
        nvtx.filter(type=59),
    )
    found = next((table["pid"].unique() for table in candidates if not table.is_empty()), None)
    if not graphs.is_empty() and work.is_empty():
        raise InputError(f"{export.database.shown}: {_opaque_graphs(graphs).message}")
    if found is None:
        raise _nothing_captured(export.database)
    first_gpu = dict(kernels.group_by("pid").agg(pl.col("device").min()).iter_rows())
    return sorted(found, key=lambda pid: (first_gpu.get(pid, 0), pid))


def _nothing_captured(database: Database) -> InputError:
    rows = database.rows(
        "DIAGNOSTIC_EVENT", "text", where="text LIKE '%CUDA%' OR text LIKE '%NVTX%'"
    )
    said = f" nsys noted: {' '.join(str(text) for (text,) in rows[-2:])[:300]}" if rows else ""
    return InputError(
        f"{database.shown}: it holds no GPU work, steps or comm:* and compute:* ranges. Capture "
        f"with --trace=cuda,nvtx, and check that the capture covered the work.{said}"
    )


def _process(export: Export, pid: int, own: dict[str, pl.DataFrame]) -> RawProcess:
    work, calls = own["work"], own["calls"]
    ranges = own["nvtx"].filter(pl.col("type") != THREAD_NAME_TYPE)
    warnings = []
    ranges = _closed(ranges, work)
    untimed = Counter(work.filter(~_IS_TIMED)["name"]) + Counter(
        ranges.filter(~_IS_TIMED & _IS_TASK)["name"]
    )
    work, ranges = work.filter(_IS_TIMED), ranges.filter(_IS_TIMED)
    calls = calls.filter(pl.col("launch_ns").is_between(-_FARTHEST_NS, _FARTHEST_NS))
    work = with_messages(work, calls, ranges)
    graphs = own["graphs"].filter(_IS_TIMED)
    if len(window := Spans.of_rows(ranges.filter(_IS_WINDOW))):
        work, graphs = (_launched_in(window, table, calls) for table in (work, graphs))
        calls = calls.filter(_within(window, calls["launch_ns"]))
        ranges = ranges.filter(_within(window, ranges["start_ns"]) | ~_IS_TASK)
    if not graphs.is_empty():
        warnings.append(_opaque_graphs(graphs))
    if work.is_empty():
        if calls["name"].str.contains("Launch").any():
            raise InputError(
                f"{export.database.shown}: process {pid} launched GPU work, but none was "
                "recorded. Capture it again with --trace=cuda,nvtx --cuda-graph-trace=node."
            )
        message = "without CUDA, Nsight Systems sees only steps and comm:* and compute:* ranges."
        warnings.append(TraceWarning(Code.RANGES_ONLY, message))
    return RawProcess(
        work=conform(work, WORK),
        calls=conform(calls.rename({"launch_ns": "start_ns"}), CALLS),
        ranges=conform(ranges, RANGES),
        syncs=conform(own["waits"].with_columns(kind=pl.lit("wait")), SYNCS),
        dropped={NO_USABLE_TIME: untimed},
        identity=Identity(
            profiler="nsight",
            pid=pid,
            host=host_name(export.database),
            devices=tuple(Device(*row) for row in export.devices(pid).rows()),
        ),
        warnings=warnings,
    )


def _closed(ranges: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    """A label or step that was still open lasts to the end. An open task has no known length."""
    times = pl.concat([ranges["start_ns"], ranges["end_ns"], work["end_ns"]])
    last = pl.lit(times.filter(times < _FARTHEST_NS).max(), pl.Int64) + 1
    return ranges.with_columns(
        unfinished=pl.col("end_ns").is_null(),
        end_ns=pl.coalesce("end_ns", pl.when(~_IS_TASK).then(last)),
    )


def _within(window: Spans, times: pl.Series) -> pl.Series:
    at = times.to_numpy()
    return pl.Series(window.covered(at, at + 1) > 0)


def _launched_in(window: Spans, work: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    launches = calls.select("correlation", "launch_ns").unique("correlation")
    joined = work.join(launches, on="correlation", how="left")
    times = joined["launch_ns"].fill_null(joined["start_ns"])
    return joined.filter(_within(window, times)).drop("launch_ns")


def _opaque_graphs(graphs: pl.DataFrame) -> TraceWarning:
    return TraceWarning(
        Code.OPAQUE_GRAPHS,
        f"{duration(graphs.select(DURATION.sum()).item())} ran in "
        f"{count_of(graphs.height, 'CUDA graph launch')} whose kernels were not recorded, so the "
        "figures leave that work out. Capture again with --cuda-graph-trace=node.",
    )


def _shift(process: RawProcess, offset_ns: int) -> None:
    later = pl.col("start_ns", "end_ns") + offset_ns
    process.work = process.work.with_columns(later)
    process.ranges = process.ranges.with_columns(later)
    process.calls = process.calls.with_columns(later)
