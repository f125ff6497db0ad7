"""A GPU trace's rows: kernels, copies and memsets, tied to their launches."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec.structs import astuple
from numpy.typing import NDArray

from overlaptrace.model.settings import Rule
from overlaptrace.model.trace import DEVICES, DURATION, IS_COMM, IS_COMPUTE, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import (
    IS_COMM_RANGE,
    comm_ranges,
    library_collectives,
)
from overlaptrace.parsers.identity import Device
from overlaptrace.parsers.raw import MESSAGE
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import (
    is_all_null,
    known_values,
    take,
)
from overlaptrace.support.text import count_of
from overlaptrace.tables.batch import (
    PROCESS,
    PROCESS_TYPE,
    THREAD,
    RawBatch,
    by_correlation,
    enclosing,
    for_process,
    processes_in,
)
from overlaptrace.tables.rows.classifier import classify_work
from overlaptrace.tables.rows.lost_kernels import warn_of_lost_kernels


def device_rows(batch: RawBatch, rules: Sequence[Rule]) -> pl.DataFrame:
    """Sorted by process, device, stream and start, with the enqueuing `thread`."""
    # Rows come nearly in order, which numpy's sort makes use of and polars' does not.
    keys = ("end_ns", "start_ns", "stream", "device", "process")
    rows = take(batch.work, np.lexsort([known_values(batch.work[key])[0] for key in keys]))
    enqueues = by_correlation(batch.calls, rows, "thread", "start_ns")
    rows = classify_work(rows.hstack(enqueues.rename({"start_ns": "launch_ns"})), rules)
    _warn_of_untimed_transfers(batch, rows)
    rows = _apply_batched_transfers(_apply_messages(rows, batch.messages), batch.messages)
    rows = _apply_nccl_ranges(rows, batch)
    if (marked := batch.ranges.filter(IS_COMM_RANGE)).height:
        marked = comm_ranges(marked)
        rows = _as_communication(rows, marked, enclosing(marked, rows))
    warn_of_lost_kernels(batch, rows)
    filled = [column for column in ("role", *MESSAGE) if not is_all_null(rows[column])]
    return rows.with_columns(
        *(pl.when(IS_COMM).then(column).alias(column) for column in filled),
        category=pl.when(IS_COMPUTE).then("category"),
    )


def device_waits(batch: RawBatch) -> pl.DataFrame:
    """The streams that were told to wait, whether or not the trace says for what."""
    on_gpu = PROCESS.is_in(processes_in(batch.work))
    waits = batch.syncs.filter(on_gpu, pl.col("stream").is_not_null(), kind="wait")
    asked = by_correlation(batch.calls, waits, "start_ns").to_series()
    return waits.with_columns(launch_ns=pl.coalesce(asked, "start_ns"))


def used_devices(batch: RawBatch, rows: pl.DataFrame) -> pl.DataFrame:
    used = set(rows.select("process", "device").unique().iter_rows())
    devices = {
        (process, each.device): (process, *astuple(each))
        for process, identity in enumerate(batch.identities)
        for each in identity.devices[::-1]
        if (process, each.device) in used
    }
    schema = {"process": PROCESS_TYPE} | {name: DEVICES[name] for name in Device.__struct_fields__}
    return pl.DataFrame([devices[key] for key in sorted(devices)], schema, orient="row")


def _apply_messages(rows: pl.DataFrame, messages: pl.DataFrame) -> pl.DataFrame:
    """Rows without arguments of their own take those of the op that launched them.

    Copies never have any, and torch 2.11 sometimes leaves them off one rank's kernels.
    """
    if messages.is_empty():
        return rows
    found = enclosing(messages, rows)
    found[rows["group_size"].is_not_null().to_numpy()] = -1
    if (found < 0).all():
        return rows
    around = take(messages.select(*MESSAGE), found)
    return rows.with_columns(
        *(pl.coalesce(around[key], key).alias(key) for key in MESSAGE if key != "bytes"),
        bytes=pl.coalesce("bytes", around["bytes"]),
    )


def _apply_batched_transfers(rows: pl.DataFrame, messages: pl.DataFrame) -> pl.DataFrame:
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
    kernels = kernels.select("row", *THREAD, "launch_ns", is_bare=is_bare).sort("launch_ns")

    def only(key: str) -> pl.Expr:
        return pl.when(pl.col(key).n_unique() == 1).then(pl.col(key).first()).alias(key)

    batches = (
        transfers.sort("start_ns")
        .join_asof(
            kernels,
            left_on="start_ns",
            right_on="launch_ns",
            by=THREAD,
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


def _apply_nccl_ranges(rows: pl.DataFrame, batch: RawBatch) -> pl.DataFrame:
    """A kernel's own arguments come first, then torch's range, then the kernel's name.

    The name is the least reliable: NCCL runs an all-to-all, and more, in a SendRecv kernel.
    """
    if not batch.ranges["name"].str.starts_with("nccl:").any():
        return rows.with_columns(pl.coalesce("collective", "named_collective"))
    size = for_process(identity.only_group_size for identity in batch.identities)
    ranges = library_collectives(batch.ranges, "nccl:", size)
    found = enclosing(ranges, rows)
    around = take(ranges.select("collective", "bytes", "group_size"), found)
    rows = rows.with_columns(
        collective=pl.coalesce("collective", around["collective"], "named_collective"),
        bytes=pl.coalesce("bytes", around["bytes"]),
        group_size=pl.coalesce("group_size", around["group_size"]),
    )
    carries = _copies_that_carry_a_call(rows, found)
    if not carries.any():
        return rows
    return _copies_as_calls(rows, np.where(carries, found, -1), around, batch.messages)


def _copies_as_calls(
    rows: pl.DataFrame, nccl_range: Ints, around: pl.DataFrame, messages: pl.DataFrame
) -> pl.DataFrame:
    """Makes the copies of each range one call. `around` is what the range of each row says.

    A copy's own size is that of one peer's share, or of a flag, and is dropped.
    """
    described = take(messages, enclosing(messages, rows))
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


def _warn_of_untimed_transfers(batch: RawBatch, rows: pl.DataFrame) -> None:
    """Kineto writes a negative duration as 0, and no kernel moves data in no time."""
    untimed = (DURATION == 0) & (pl.col("role") == "transfer") & (pl.col("activity") == "kernel")
    counts = batch.counts(rows, rows.select(untimed).to_series())
    for process in np.flatnonzero(counts):
        message = (
            f"no duration was recorded for {count_of(counts[process], 'communication kernel')}, so "
            "exposed time may be understated. Record it again."
        )
        batch.warnings[process].append(TraceWarning(Code.DROPPED_COMMUNICATION, message))
