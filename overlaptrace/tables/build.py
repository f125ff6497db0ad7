"""Builds the stream-interval table of one process, from either profiler's events."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from msgspec.structs import replace

from overlaptrace.model.settings import Settings
from overlaptrace.model.spans import one_after_another
from overlaptrace.model.trace import (
    DURATION,
    IS_COMPUTE,
    TABLES,
    Trace,
    conform,
    from_tables,
    relabel,
)
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import NAME, surrounding, user_labels
from overlaptrace.parsers.identity import Identity, rank_in_name
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.support.errors import InputError, NoWorkError
from overlaptrace.support.lookup import take
from overlaptrace.support.text import count_of, duration, shorten
from overlaptrace.tables.cpu_rows import cpu_devices, cpu_rows, cpu_streams, cpu_tasks, cpu_waits
from overlaptrace.tables.device_rows import device_rows
from overlaptrace.tables.dropped import dropped_warnings
from overlaptrace.tables.kernel_names import function_name, short_name
from overlaptrace.tables.steps import assign_steps, find_steps

_MANY_SWALLOWED = 8
_COMMUNICATION_WORDS = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_?scatter|a2a|comm(?!on)|ring|p2p|peer|send|recv|shmem|rdma",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Recording:
    identity: Identity
    trace: Trace


def assemble(path: Path, process: RawProcess, settings: Settings) -> Recording:
    warnings = process.warnings
    for reason, names in process.dropped.items():
        warnings += dropped_warnings(names, reason, settings.rules)
    on_gpu = not process.work.is_empty()
    if on_gpu:
        rows = device_rows(process, settings.rules)
        devices = conform(
            pl.DataFrame(
                [(d.device, d.name, d.sm_count) for d in process.identity.devices],
                ["device", "name", "sm_count"],
                orient="row",
            ),
            TABLES["devices"],
        ).unique("device", maintain_order=True)
        used = devices.filter(pl.col("device").is_in(rows["device"].unique().implode()))
        tables = {"waits": process.syncs.filter(kind="wait"), "devices": used}
    else:
        rows, ranges = cpu_rows(process), process.ranges
        tables = {
            "waits": cpu_waits(ranges),
            "devices": cpu_devices(ranges),
            "streams": cpu_streams(ranges),
            "tasks": cpu_tasks(ranges),
        }
    steps = find_steps(process.ranges, settings.step_marker, warnings)
    _require_work(path, process, rows, steps)
    rows = _one_thing_at_a_time(rows, warnings if on_gpu else [])
    rows = rows.with_columns(label=_labels(rows, process, steps))
    tables["intervals"], tables["steps"] = assign_steps(rows, steps, warnings)
    trace = from_tables(
        {name: conform(tables.get(name, pl.DataFrame()), TABLES[name]) for name in TABLES}
    )
    return Recording(_identity(process, trace, on_gpu), relabel(trace, 0, 0))


def _require_work(path: Path, process: RawProcess, rows: pl.DataFrame, steps: pl.DataFrame) -> None:
    warnings = process.warnings
    if not rows.is_empty():
        return
    if steps.is_empty():
        causes = "".join(f" Note: {warning.message}" for warning in warnings)
        is_bystander = process.identity.rank is None and rank_in_name(path) is None and not warnings
        raise (NoWorkError if is_bystander else InputError)(
            f"{path}: it holds no kernels, ops or comm:* and compute:* ranges. Check that the "
            f"capture covered the work, and record it again.{causes}"
        )
    warnings.append(TraceWarning(Code.NO_WORK, "steps were recorded, but no work in them."))


def _one_thing_at_a_time(rows: pl.DataFrame, warnings: list[TraceWarning]) -> pl.DataFrame:
    """Where rows on one stream overlap, the later one starts when the earlier one ends."""
    recorded_ends = rows["end_ns"].to_numpy()
    starts, ends = rows["start_ns"].to_numpy().copy(), recorded_ends.copy()
    devices, streams = rows["device"].fill_null(0).to_numpy(), rows["stream"].to_numpy()
    changes = np.flatnonzero((devices[1:] != devices[:-1]) | (streams[1:] != streams[:-1])) + 1
    for first, stop in pairwise([0, *changes, len(starts)]):
        starts[first:stop], ends[first:stop] = one_after_another(
            starts[first:stop], ends[first:stop]
        )
    survivors = np.flatnonzero(ends == recorded_ends)
    swallowed = np.diff(survivors, append=len(ends)) - 1
    if len(swallowed) and swallowed.max() >= _MANY_SWALLOWED:
        worst = rows.row(int(survivors[swallowed.argmax()]), named=True)
        such_rows = count_of(int((swallowed >= _MANY_SWALLOWED).sum()), "such row")
        message = (
            f"{shorten(short_name(worst['name']), 60)} on stream {worst['stream']} lasts "
            f"{duration(worst['end_ns'] - worst['start_ns'])} and covers {swallowed.max():,} later "
            f"rows of its stream ({such_rows} in all). Its duration is probably wrong, and so is "
            "the overlap; record it again."
        )
        warnings.append(TraceWarning(Code.OVERLONG_ROW, message))
    return rows.with_columns(start_ns=starts, end_ns=ends)


def _labels(rows: pl.DataFrame, process: RawProcess, steps: pl.DataFrame) -> pl.Series:
    """The launching thread's range, or else the main thread's: autograd launches on its behalf."""
    labels = user_labels(process.ranges).filter(~NAME.is_in(steps["name"].implode()))
    found = surrounding(labels, rows["thread"], rows["launch_ns"])
    main_thread = process.identity.pid if steps.is_empty() else steps["thread"][0]
    if main_thread is not None and not labels.is_empty():
        threads = pl.repeat(main_thread, rows.height, dtype=pl.Int64, eager=True)
        found = np.where(found >= 0, found, surrounding(labels, threads, rows["launch_ns"]))
    return take(labels.select("name"), found)["name"]


def _identity(process: RawProcess, trace: Trace, on_gpu: bool) -> Identity:
    rows, steps = trace.intervals, trace.steps
    timed = steps if rows.is_empty() else rows
    has_communication = (rows["kind"] == "comm").any()
    models = sorted(trace.devices["name"].drop_nulls().unique())
    numbers = steps["step"].to_numpy()
    return replace(
        process.identity,
        device=", ".join(models) or "gpu",
        start_ns=int(timed["start_ns"].to_numpy().min()),
        end_ns=int(timed["end_ns"].to_numpy().max()),
        first_step=int(numbers.min()),
        last_step=int(numbers.max()),
        marks_steps=steps["marked"][0],
        has_communication=has_communication,
        device_count=rows["device"].filter(rows["kind"] != "copy").n_unique(),
        suspects=_suspects(rows) if on_gpu and not has_communication else (),
        warnings=tuple(process.warnings),
    )


def _suspects(rows: pl.DataFrame) -> tuple[str, ...]:
    """Communication tends to say so in its name, to use a side stream and to use few blocks."""
    kernels = rows.filter(IS_COMPUTE)
    if kernels.is_empty():
        return ()
    busiest = kernels["stream"].mode().sort()[0]
    totals = kernels.group_by("name").agg(
        time=DURATION.sum(), aside=(pl.col("stream") != busiest).all(), grid=pl.col("grid").max()
    )

    def likelihood(row: tuple[str, int, bool, int | None]) -> tuple[int, int, str]:
        name, time, aside, grid = row
        says_so = bool(_COMMUNICATION_WORDS.search(short_name(name)))
        return 3 * says_so + 2 * aside + (grid is not None and grid <= 64), time, name

    ranked = sorted(totals.iter_rows(), key=likelihood, reverse=True)
    names = dict.fromkeys(function_name(row[0]).partition("<")[0] for row in ranked)
    return tuple(names)[:3]
