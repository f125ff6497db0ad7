"""A GPU trace's rows: kernels, copies and memsets, tied to their launches."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec.structs import astuple
from numpy.typing import NDArray

from overlaptrace.model.settings import Rule
from overlaptrace.model.spans import Ints
from overlaptrace.model.trace import DEVICES, DURATION, IS_COMM, IS_COMPUTE, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import (
    IS_COMM_RANGE,
    NAME,
    comm_ranges,
    library_collectives,
    surrounding,
)
from overlaptrace.parsers.identity import Device
from overlaptrace.parsers.raw import MESSAGE, RawProcess
from overlaptrace.support.lookup import (
    is_all_null,
    known_values,
    look_up,
    positions,
    rows_where,
    take,
)
from overlaptrace.support.text import count_of, percent
from overlaptrace.tables.rows.classifier import classify_work

# A few kernels are always still queued when a capture ends.
_LOST_SHARE_WORTH_A_WARNING = 0.01
_LOST_SHARE_THAT_SPOILS_FIGURES = 0.05
_KERNEL_LAUNCH = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")
_COLLECTIVE_RANGE = r"^(nccl:|comm:|nccl[A-Z])"


def device_rows(process: RawProcess, rules: Sequence[Rule]) -> pl.DataFrame:
    """Sorted by device, stream and start, with the launching `thread`."""
    # Rows come nearly in order, which numpy's sort makes use of and polars' does not.
    keys = [
        known_values(process.work[key])[0] for key in ("end_ns", "start_ns", "stream", "device")
    ]
    rows = take(process.work, np.lexsort(keys))
    calls = process.calls.select("correlation", "thread", launch_ns="start_ns")
    rows = classify_work(rows.hstack(look_up(calls, rows["correlation"])), rules)
    process.warnings += _untimed_transfer_warnings(rows)
    rows = _apply_batches(_apply_messages(rows, process.messages), process.messages)
    rows = _apply_nccl_ranges(rows, process)
    if (marked := process.ranges.filter(IS_COMM_RANGE)).height:
        marked = comm_ranges(marked)
        rows = _as_communication(
            rows, marked, surrounding(marked, rows["thread"], rows["launch_ns"])
        )
    process.warnings += _lost_kernel_warnings(process, rows)
    filled = [column for column in ("role", *MESSAGE) if not is_all_null(rows[column])]
    return rows.with_columns(
        *(pl.when(IS_COMM).then(column).alias(column) for column in filled),
        category=pl.when(IS_COMPUTE).then("category"),
    )


def device_waits(process: RawProcess) -> pl.DataFrame:
    """The streams that were told to wait, whether or not the trace says for what."""
    if process.syncs.is_empty():
        return process.syncs
    waits = process.syncs.filter(pl.col("stream").is_not_null(), kind="wait")
    calls = look_up(process.calls.select("correlation", "start_ns"), waits["correlation"])
    return waits.with_columns(launch_ns=pl.coalesce(calls["start_ns"], "start_ns"))


def used_devices(process: RawProcess, rows: pl.DataFrame) -> pl.DataFrame:
    used = set(rows["device"].unique())
    devices = {each.device: each for each in process.identity.devices[::-1] if each.device in used}
    return pl.DataFrame(
        [astuple(devices[device]) for device in sorted(devices)],
        {name: DEVICES[name] for name in Device.__struct_fields__},
        orient="row",
    )


def _apply_messages(rows: pl.DataFrame, messages: pl.DataFrame) -> pl.DataFrame:
    """Rows without arguments of their own take those of the op that launched them.

    Copies never have any, and torch 2.11 sometimes leaves them off one rank's kernels.
    """
    if messages.is_empty():
        return rows
    found = surrounding(messages, rows["thread"], rows["launch_ns"])
    found[rows["group_size"].is_not_null().to_numpy()] = -1
    if (found < 0).all():
        return rows
    around = take(messages.select(*MESSAGE), found)
    return rows.with_columns(
        *(pl.coalesce(around[key], key).alias(key) for key in MESSAGE if key != "bytes"),
        bytes=pl.coalesce("bytes", around["bytes"]),
    )


def _apply_batches(rows: pl.DataFrame, messages: pl.DataFrame) -> pl.DataFrame:
    """`batch_isend_irecv` describes each transfer first, and then launches one kernel for all.

    The kernel takes their group and their larger size, and their peer if they have only one.
    """
    if messages.is_empty():
        return rows
    transfers = messages.filter(pl.col("collective").is_in(["send", "recv"]))
    if transfers.is_empty():
        return rows
    is_bare = pl.col("group_size").is_null() & (pl.col("named_collective") == "send_recv")
    kernels = rows.with_row_index("row").filter(IS_COMM).drop_nulls(["thread", "launch_ns"])
    kernels = kernels.select("row", "thread", "launch_ns", is_bare=is_bare).sort("launch_ns")

    def only(key: str) -> pl.Expr:
        return pl.when(pl.col(key).n_unique() == 1).then(pl.col(key).first()).alias(key)

    batches = (
        transfers.sort("start_ns")
        .join_asof(
            kernels,
            left_on="start_ns",
            right_on="launch_ns",
            by="thread",
            strategy="forward",
            check_sortedness=False,
        )
        .filter("is_bare")
        .group_by("row")
        .agg(*map(only, ("collective", "group", "group_size", "peer")), pl.max("bytes"))
    )
    found = np.full(rows.height, -1)
    found[batches["row"].to_numpy()] = np.arange(batches.height)
    around = take(batches.drop("row"), found)
    return rows.with_columns(pl.coalesce(key, around[key]) for key in around.columns)


def _apply_nccl_ranges(rows: pl.DataFrame, process: RawProcess) -> pl.DataFrame:
    """A kernel's own arguments come first, then torch's range, then the kernel's name.

    The name is the least reliable: NCCL runs an all-to-all, and more, in a SendRecv kernel.
    """
    if not process.ranges["name"].str.starts_with("nccl:").any():
        return rows.with_columns(pl.coalesce("collective", "named_collective"))
    ranges = library_collectives(process.ranges, "nccl:", process.identity.only_group_size)
    found = surrounding(ranges, rows["thread"], rows["launch_ns"])
    around = take(ranges.select("collective", "bytes", "group_size"), found)
    rows = rows.with_columns(
        collective=pl.coalesce("collective", around["collective"], "named_collective"),
        bytes=pl.coalesce("bytes", around["bytes"]),
        group_size=pl.coalesce("group_size", around["group_size"]),
    )
    carries = _copies_that_carry_a_call(rows, found)
    if not carries.any():
        return rows
    return _copies_as_calls(rows, np.where(carries, found, -1), around, process.messages)


def _copies_as_calls(
    rows: pl.DataFrame, nccl_range: Ints, around: pl.DataFrame, messages: pl.DataFrame
) -> pl.DataFrame:
    """Makes the copies of each range one call. `around` is what the range of each row says.

    A copy's own size is that of one peer's share, or of a flag, and is dropped.
    """
    described = take(messages, surrounding(messages, rows["thread"], rows["launch_ns"]))
    calls = around.with_columns(bytes=pl.coalesce(described["bytes"], "bytes"))
    is_part = pl.col("nccl_range") >= 0
    rows = rows.with_columns(nccl_range=pl.Series(nccl_range)).with_columns(
        bytes=pl.when(~is_part).then("bytes"),
        part_of=pl.when(is_part).then(pl.col("correlation").min().over("nccl_range")),
    )
    _, first_rows, call = np.unique(nccl_range, return_index=True, return_inverse=True)
    return _as_communication(rows, calls, np.where(nccl_range >= 0, first_rows[call], -1))


def _copies_that_carry_a_call(rows: pl.DataFrame, nccl_range: Ints) -> NDArray[np.bool]:
    """NCCL can move a collective with the copy engines, and then launches no kernel that does.

    Beside such a kernel, a copy only packs or unpacks. A group of one rank moves nothing.
    """
    carries: NDArray[np.bool] = rows["between_devices"].to_numpy() & (nccl_range >= 0)
    if carries.any():
        moves = rows.select(IS_COMM & (pl.col("activity") == "kernel") & (pl.col("role") != "wait"))
        carries &= ~np.isin(nccl_range, nccl_range[moves.to_series().fill_null(False).to_numpy()])
        carries &= rows["group_size"].ne_missing(1).to_numpy()
    return carries


def _as_communication(rows: pl.DataFrame, ranges: pl.DataFrame, found: Ints) -> pl.DataFrame:
    """Makes each row that has a range in `found` a part of that range's operation."""
    around = take(conform(ranges, {"role": pl.String, **MESSAGE}), found)
    rows = rows.with_columns(comm_range=pl.Series(found), range_bytes=around["bytes"])
    # A range's size is counted once, on its longest row that does more than wait.
    weight = pl.when(pl.col("role") == "wait").then(-1).otherwise(DURATION)
    carries_size = (pl.int_range(pl.len()) == weight.arg_max()).over("comm_range")
    return rows.with_columns(
        *(pl.coalesce(around[key], key).alias(key) for key in MESSAGE if key != "bytes"),
        kind=pl.when(pl.col("comm_range") >= 0).then(pl.lit("comm")).otherwise("kind"),
        role=pl.coalesce(around["role"], "role", pl.lit("transfer")),
        bytes=pl.coalesce(pl.col("range_bytes") * carries_size.cast(pl.Int64), "bytes"),
    )


def _untimed_transfer_warnings(rows: pl.DataFrame) -> list[TraceWarning]:
    """Kineto writes a negative duration as 0, and no kernel moves data in no time."""
    untimed = (DURATION == 0) & (pl.col("role") == "transfer") & (pl.col("activity") == "kernel")
    count = rows.select(untimed.sum()).item()
    message = (
        f"no duration was recorded for {count_of(count, 'communication kernel')}, so exposed time "
        "may be understated. Record it again."
    )
    return [TraceWarning(Code.DROPPED_COMMUNICATION, message)] if count else []


def _kernel_enqueues(calls: pl.DataFrame) -> pl.DataFrame:
    names = [name for name in calls["name"].unique() if _KERNEL_LAUNCH.search(name)]
    return calls.filter(NAME.is_in(names)) if names else calls.clear()


def _lost_kernel_warnings(process: RawProcess, rows: pl.DataFrame) -> list[TraceWarning]:
    calls = process.calls
    has_no_work = positions(process.work["correlation"], calls["correlation"]) < 0
    lost = _kernel_enqueues(rows_where(calls, pl.Series(has_no_work)))
    if lost.is_empty():
        return []
    enqueues = _kernel_enqueues(calls)
    # A launch after the last recorded kernel began was merely outrun by the end of the capture.
    graphs = lost.filter(
        NAME.str.contains("GraphLaunch") & (pl.col("start_ns") < process.work["start_ns"].max())
    )
    if any(warning.code == Code.OPAQUE_GRAPHS for warning in process.warnings):
        lost = lost.filter(~NAME.str.contains("GraphLaunch"))
    elif not graphs.is_empty():
        message = (
            f"the kernels of {count_of(graphs.height, 'CUDA graph launch')} were not recorded, so "
            "the figures leave them out. Record with a newer CUDA driver, or under nsys with "
            "--cuda-graph-trace=node."
        )
        return [TraceWarning(Code.OPAQUE_GRAPHS, message)]
    warnings = _lost_collective_warnings(process, rows, lost)
    if lost.height <= _LOST_SHARE_WORTH_A_WARNING * enqueues.height:
        return warnings
    message = (
        f"{lost.height:,} of {enqueues.height:,} kernel launches have no kernel in the trace, so "
        "the figures miss that work. The capture ended before they ran, the profiler's buffer "
        "overflowed, or they were captured into a graph. Synchronise before the capture ends, "
        "or record fewer steps."
    )
    warnings.append(TraceWarning(Code.LAUNCHES_WITHOUT_KERNELS, message))
    if lost.height > _LOST_SHARE_THAT_SPOILS_FIGURES * enqueues.height:
        share = percent(100 * lost.height / enqueues.height, decimals=0)
        message = f"with {share} of the kernels missing, the figures cannot be compared."
        warnings.append(TraceWarning(Code.KERNELS_MISSING, message))
    return warnings


def _lost_collective_warnings(
    process: RawProcess, rows: pl.DataFrame, lost: pl.DataFrame
) -> list[TraceWarning]:
    """Collectives are few among all kernels, so their loss is counted apart."""
    places = process.ranges.filter(NAME.str.contains(_COLLECTIVE_RANGE)), process.messages
    found = [surrounding(each, lost["thread"], lost["start_ns"]) >= 0 for each in places]
    times = lost["start_ns"].to_numpy()[found[0] | found[1]]
    recorded = rows.filter(IS_COMM)["launch_ns"]
    enqueued = len(times) + len(recorded)
    # Those after the last recorded one may only have been outrun by the end of the capture.
    earlier = np.sum(times < np.max(recorded.drop_nulls().to_numpy(), initial=0))
    if (
        earlier <= _LOST_SHARE_WORTH_A_WARNING * enqueued
        and len(times) <= _LOST_SHARE_THAT_SPOILS_FIGURES * enqueued
    ):
        return []
    message = (
        f"{len(times):,} of {enqueued:,} collectives were launched and have no kernel in the "
        "trace, so communication is understated. Synchronise before the capture ends, or record "
        "fewer steps."
    )
    return [TraceWarning(Code.KERNELS_MISSING, message)]
