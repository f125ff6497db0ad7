"""The tables of a CPU trace, where a stream is a thread."""

import numpy as np
import polars as pl

from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import CALLS, INTERVALS, IS_COMPUTE, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.parsers.host_ranges import (
    IS_COMM_RANGE,
    IS_COMPUTE_RANGE,
    NAME,
    comm_ranges,
    library_collectives,
    number_field,
    outermost,
    surrounding,
    text_field,
)
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import take
from overlaptrace.support.text import count_of
from overlaptrace.tables.rows.classifier import categories_of
from overlaptrace.tables.rows.emulated import without_ids_of_futures

_WITHOUT_FIELDS = NAME.str.replace_all(r" \w+=\S*", "")
_IS_POINT_TO_POINT = NAME.str.contains(r"^gloo:(send|recv)")
# The op that first uses a functional collective's result blocks inside itself.
_WAITS_FOR_RESULT = NAME.str.ends_with("c10d_functional::wait_tensor")


def cpu_tables(process: RawProcess, host: bool) -> dict[str, pl.DataFrame]:
    ranges = process.ranges
    return {
        "intervals": _rows(process),
        "waits": _waits(ranges),
        "devices": _devices(ranges),
        "streams": _streams(ranges),
        "tasks": _tasks(ranges),
        **({"calls": _calls(process)} if host else {}),
    }


def _rows(process: RawProcess) -> pl.DataFrame:
    """Sorted by stream and start, with the launching `thread`."""
    ranges = process.ranges
    marked = comm_ranges(outermost(ranges.filter(IS_COMM_RANGE)))
    tasks = outermost(ranges.filter(IS_COMPUTE_RANGE))
    if process.ops is None:
        compute = _without(_with_task_fields(tasks), marked)
        gloo: list[pl.DataFrame] = []
    else:
        size = pl.lit(process.identity.only_group_size, pl.Int64)
        every_span = library_collectives(ranges, "gloo:", size)
        described = _described_calls(ranges)
        copying = every_span.filter(~_IS_POINT_TO_POINT)
        collectives = _outside(_with_gloo_enqueues(copying, process.ops, described), marked)
        transfers = _outside(every_span.filter(_IS_POINT_TO_POINT), marked)
        around = surrounding(described, transfers["thread"], transfers["start_ns"])
        transfers = _with_groups(transfers, take(described, around))
        waiting = process.ops.filter(_WAITS_FOR_RESULT)
        busy = pl.concat(
            [each.select("thread", "start_ns", "end_ns") for each in (marked, copying, waiting)]
        )
        ops = _without(outermost(process.ops.filter(NAME.str.starts_with("aten::"))), busy)
        task_fields = _with_task_fields(tasks).select("correlation", "grid")
        compute = ops.hstack(take(task_fields, surrounding(tasks, ops["thread"], ops["start_ns"])))
        gloo = [
            collectives,
            _blocked_parts(transfers, ops, process.warnings),
        ]
    role = pl.when(pl.col("collective") == "barrier").then(pl.lit("wait"))
    parts = [
        _as_rows(compute, "compute"),
        _as_rows(_with_task_fields(marked), "comm"),
        *(_as_rows(part.with_columns(role=role), "comm") for part in gloo),
    ]
    rows = _with_enqueues(pl.concat(parts), ranges).sort("stream", "start_ns", "end_ns", "name")
    rows = without_ids_of_futures(rows, ranges)
    return rows.with_columns(category=pl.when(IS_COMPUTE).then(categories_of(rows["name"])))


def _waits(ranges: pl.DataFrame) -> pl.DataFrame:
    waits = ranges.filter(NAME.str.starts_with("stream:wait ")).select(
        stream="thread", correlation=number_field("id"), on_correlation=number_field("on")
    )
    marks = _enqueue_marks(ranges).select("correlation", launch_ns="mark_ns")
    return (
        waits.drop_nulls("correlation")
        .join(_entry_streams(ranges), on="on_correlation", how="left", maintain_order="left")
        .join(marks, on="correlation", how="left", maintain_order="left")
    )


def _calls(process: RawProcess) -> pl.DataFrame:
    """The host's calls in order: enqueuing a task or a wait, posting to gloo, and waiting."""
    ranges = process.ranges
    waits = _waits(ranges).select("correlation", "on_stream", "on_correlation", is_wait=True)
    streams = _entry_streams(ranges).rename(
        {"on_stream": "stream", "on_correlation": "correlation"}
    )
    enqueued = (
        ranges.filter(NAME.str.starts_with("stream:launch "))
        .with_columns(correlation=number_field("id"))
        .join(streams, on="correlation", how="left")
        .join(waits.unique("correlation"), on="correlation", how="left")
        .with_columns(kind=pl.when("is_wait").then(pl.lit("wait")).otherwise(pl.lit("launch")))
    )
    awaited = (
        ranges.filter(NAME.str.starts_with("stream:sync "))
        .with_columns(on_correlation=number_field("on"))
        .join(_entry_streams(ranges), on="on_correlation", how="left")
    )
    parts = [conform(enqueued, CALLS), conform(awaited, CALLS, kind="event_sync")]
    if process.ops is not None:
        # Inside a task, these belong to the task's own row.
        ops = process.ops.filter(
            surrounding(_stream_entries(ranges), *process.ops["thread", "start_ns"]) < 0
        )
        posts = outermost(ops.filter(NAME.str.starts_with("c10d::")))
        parts.append(conform(posts, CALLS, kind="launch"))
        waiting = ops.filter(_WAITS_FOR_RESULT)
        # An emulated group marks the wait itself, and says for what.
        named = surrounding(waiting, *awaited["thread", "start_ns"])
        waiting = waiting.filter(~np.isin(np.arange(waiting.height), named))
        parts.append(conform(waiting, CALLS, kind="event_sync"))
    return pl.concat(parts).with_columns(name=_WITHOUT_FIELDS).sort("start_ns", "correlation")


def _streams(ranges: pl.DataFrame) -> pl.DataFrame:
    named = _stream_entries(ranges).select(stream="thread", name=text_field("stream"))
    return named.drop_nulls().unique("stream", keep="first", maintain_order=True)


def _tasks(ranges: pl.DataFrame) -> pl.DataFrame:
    tasks = _with_task_fields(ranges.filter(IS_COMPUTE_RANGE)).drop_nulls("correlation")
    return tasks.with_columns(NAME.str.strip_prefix("compute:"), stream="thread")


def _devices(ranges: pl.DataFrame) -> pl.DataFrame:
    """A CPU has an SM count only where a workload models one."""
    tasks = ranges.filter(IS_COMPUTE_RANGE)
    return tasks.select(name=pl.lit("cpu"), sm_count=number_field("sms").max())


def _stream_entries(ranges: pl.DataFrame) -> pl.DataFrame:
    return ranges.filter(IS_COMM_RANGE | IS_COMPUTE_RANGE | NAME.str.starts_with("stream:wait "))


def _entry_streams(ranges: pl.DataFrame) -> pl.DataFrame:
    entries = _stream_entries(ranges).select(on_stream="thread", on_correlation=number_field("id"))
    return entries.unique("on_correlation")


def _enqueue_marks(ranges: pl.DataFrame) -> pl.DataFrame:
    marks = ranges.filter(NAME.str.starts_with("stream:launch ")).select(
        correlation=number_field("id"), mark_ns="start_ns", mark_thread="thread"
    )
    return marks.unique("correlation")


def _with_task_fields(tasks: pl.DataFrame) -> pl.DataFrame:
    return tasks.with_columns(
        correlation=number_field("id"), grid=number_field("grid"), name=_WITHOUT_FIELDS
    )


def _as_rows(frame: pl.DataFrame, kind: str) -> pl.DataFrame:
    if "stream" not in frame.columns:
        frame = frame.with_columns(stream="thread")
    rows = conform(frame.with_columns(kind=pl.lit(kind)), INTERVALS)
    return rows.with_columns(pl.col("role").fill_null("transfer")) if kind == "comm" else rows


def _with_enqueues(rows: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """An enqueued task was launched at its mark. Other work is launched by running it."""
    marks = _enqueue_marks(ranges)
    unmarked = pl.when(pl.col("correlation").is_null() | marks.is_empty()).then("start_ns")
    return rows.join(marks, on="correlation", how="left").with_columns(
        launch_ns=pl.coalesce("mark_ns", "launch_ns", unmarked),
        thread=pl.coalesce("mark_thread", "thread"),
    )


def _outside(spans: pl.DataFrame, marked: pl.DataFrame) -> pl.DataFrame:
    """The gloo spans that are not part of a `comm:*` range, which may be on another thread."""
    starts, ends = spans["start_ns"].to_numpy(), spans["end_ns"].to_numpy()
    return spans.filter(pl.Series(Spans.of_rows(marked).covered(starts, ends) < ends - starts))


def _described_calls(ranges: pl.DataFrame) -> pl.DataFrame:
    """The ranges in which `record` says what torch does not: a gloo call's group and peer."""
    return ranges.filter(NAME.str.starts_with("overlaptrace:call ")).with_columns(
        group=text_field("group"), group_size=number_field("group_size"), peer=number_field("peer")
    )


def _with_groups(spans: pl.DataFrame, described: pl.DataFrame) -> pl.DataFrame:
    """Gives each span the fields of the same row of `described`."""
    size = pl.coalesce(described["group_size"], "group_size")
    is_gather = pl.col("collective").is_in(["all_gather", "gather"])
    return spans.with_columns(
        described["group"],
        described["peer"],
        group_size=size,
        bytes=pl.when(is_gather).then(pl.col("input_bytes") * size).otherwise("bytes"),
    )


def _with_gloo_enqueues(
    spans: pl.DataFrame, ops: pl.DataFrame, described: pl.DataFrame
) -> pl.DataFrame:
    """Ties each collective to the op that posted it, and so to its step, label and group."""
    spans = spans.sort("start_ns").with_columns(stream="thread")
    posts = outermost(ops.filter(NAME.str.contains(r"^c10d::") & ~NAME.str.contains("send|recv")))
    posts = posts.sort("start_ns")
    inside = surrounding(posts, described["thread"], described["start_ns"])
    own = np.full(posts.height + 1, -1)
    own[inside] = np.arange(described.height)
    posts = posts.hstack(take(described.select("group", "group_size", "peer"), own[:-1]))
    posted = take(posts, _posts_of(spans, posts))
    return _with_groups(spans, posted).with_columns(
        launch_ns=posted["start_ns"], thread=pl.coalesce(posted["thread"], "thread")
    )


def _posts_of(spans: pl.DataFrame, posts: pl.DataFrame) -> Ints:
    """For each span, the row of its post, or -1. Nothing but their order links the two.

    A group's workers take its collectives in the order posted, and serve no other group.
    """
    found = np.full(spans.height, -1)
    waiting = list(enumerate(posts.select("start_ns", "name", "group").iter_rows()))[::-1]
    queued: list[tuple[int, str | None, str | None]] = []
    group_of: dict[int, str | None] = {}
    for row, (start, collective, thread) in enumerate(
        spans.select("start_ns", "collective", "thread").iter_rows()
    ):
        while waiting and waiting[-1][1][0] <= start:
            post, (_, name, group) = waiting.pop()
            queued.append((post, collective_of(name), group))
        own = [each for each in queued if group_of.get(thread, each[2]) == each[2]]
        # gloo runs a reduce-scatter as an all-reduce, so the kinds need not agree.
        chosen = next((each for each in own if each[1] == collective), own[0] if own else None)
        if chosen is not None:
            found[row], group_of[thread] = chosen[0], chosen[2]
            queued.remove(chosen)
    return found


def _blocked_parts(
    spans: pl.DataFrame, ops: pl.DataFrame, warnings: list[TraceWarning]
) -> pl.DataFrame:
    if spans.is_empty():
        return spans
    message = (
        f"{count_of(spans.height, 'gloo send or receive span')} ran from posting until wait(), so "
        "only the posting and the wait count, and neither as hidden by the calling thread. "
        "Wrap a blocking transfer in a comm:* range on its own thread to see more."
    )
    warnings.append(TraceWarning(Code.GLOO_POINT_TO_POINT, message))
    spans = spans.with_columns(launch_ns="start_ns").with_row_index("span")
    threads = spans.partition_by("thread", as_dict=True).items()
    ends = [_posting_and_wait(own, ops.filter(thread=thread)) for (thread,), own in threads]
    parts = _without(pl.concat(ends), ops)
    is_first = pl.col("span").is_first_distinct().cast(pl.Int64)
    return parts.with_columns(bytes=pl.col("bytes") * is_first)


def _posting_and_wait(spans: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """Each span up to the next thing that its thread did, and from the last thing before its end.

    In between the thread did other work, or waited for another transfer.
    """
    starts, ends = spans["start_ns"].to_numpy(), spans["end_ns"].to_numpy()
    events = np.unique(np.concatenate([starts, ends, ops["start_ns"], ops["end_ns"]]))
    following = events[np.minimum(np.searchsorted(events, starts) + 1, len(events) - 1)]
    previous = events[np.maximum(np.searchsorted(events, ends) - 1, 0)]
    postings = spans.with_columns(end_ns=np.minimum(following, ends))
    waits = spans.with_columns(start_ns=np.maximum(previous, starts))
    return pl.concat([postings.filter(pl.Series(~np.isin(following, ends))), waits])


def _without(rows: pl.DataFrame, taken: pl.DataFrame) -> pl.DataFrame:
    """The parts of `rows` in which their thread is not in any of `taken`."""
    by_thread = taken.partition_by("thread", as_dict=True)
    parts = [rows.clear()]
    for key, own in rows.partition_by("thread", as_dict=True).items():
        free = Spans.of_rows(by_thread.get(key, taken.clear())).complement()
        owner, starts, ends = free.clip(own["start_ns"].to_numpy(), own["end_ns"].to_numpy())
        parts.append(own[np.asarray(owner)].with_columns(start_ns=starts, end_ns=ends))
    return pl.concat(parts)
