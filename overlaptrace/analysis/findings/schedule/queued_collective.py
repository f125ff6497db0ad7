"""A collective that compute waits for, and that itself waited behind an unrelated transfer."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.durations import Drop
from overlaptrace.analysis.changes.queues import OwnQueue
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, of_calls
from overlaptrace.analysis.findings.payloads import Payload, carries
from overlaptrace.analysis.findings.selectors import kernel_selector, selector_for_calls
from overlaptrace.model.trace import DURATION, IS_DOWNLOAD, IS_UPLOAD
from overlaptrace.support.lookup import as_text, numbers_of, take
from overlaptrace.support.text import duration


def find(context: Context) -> Iterator[Pattern]:
    queued = context.calls.filter(
        pl.col("held_by").is_in(["stream", "communicator"]),
        pl.col("device").is_not_null(),
        ~pl.Series(context.devices.on_compute_stream[context.calls["row"]]),
    )
    ahead = take(
        context.graph.rows.select("kind", "name", "start_ns", "end_ns"),
        numbers_of(queued["held_row"]),
    )
    ahead = as_text(ahead).with_columns(ns=DURATION, uploads=IS_UPLOAD, downloads=IS_DOWNLOAD)
    queued = queued.hstack(ahead.rename(lambda name: f"ahead_{name}"))
    yield from _behind_a_copy(context, queued)
    yield from _behind_its_communicator(context, queued)


def _behind_a_copy(context: Context, queued: pl.DataFrame) -> Iterator[Pattern]:
    found = queued.filter(pl.col("ahead_uploads") | pl.col("ahead_downloads"), ahead_kind="copy")
    if found.is_empty():
        return
    top, copies = largest(found), context.graph.rows[found["held_row"]]
    # FSDP chooses the stream of these copies itself, so its user can only do without them.
    are_shards = top["ahead_uploads"] and top["axis"] == "fsdp"
    yield Pattern(
        code="queued_behind_copy",
        message=f"each {top['collective']} queues on its stream behind a copy "
        f"{'from' if top['ahead_uploads'] else 'to'} the host of {duration(top['ahead_ns'])}, as "
        "with offloading, so the two take turns.",
        change=lambda: (Drop if are_shards else OwnQueue)(kernel_selector(copies)),
        remedy="offloaded_shards" if are_shards else None,
        proven=True,
        **of_calls(found, "ahead_name", "name", start_ns="ahead_start_ns"),
    )


def _behind_its_communicator(context: Context, queued: pl.DataFrame) -> Iterator[Pattern]:
    """Only the optimiser needs gradients, so nothing else has to wait for their reduction."""
    reductions = context.calls.filter(carries(Payload.GRADIENTS))
    found = queued.filter("was_queued", ~carries(Payload.GRADIENTS), ~pl.col("next_updates")).join(
        reductions.select("group", held_row="row", ahead_collective="collective"),
        on=["held_row", "group"],
        nulls_equal=True,
    )
    if found.is_empty():
        return
    top = largest(found)
    ahead = reductions.filter(pl.col("group").is_in(found["group"].implode(), nulls_equal=True))
    yield Pattern(
        code="shared_communicator",
        message=f"compute waits for each {top['collective']}, which queues behind the "
        f"{top['ahead_collective']} of gradients, since the calls of one process group run one at "
        "a time.",
        change=lambda: OwnQueue(selector_for_calls(context.graph, ahead)),
        **of_calls(found, "ahead_name", "name", start_ns="ahead_start_ns"),
    )
