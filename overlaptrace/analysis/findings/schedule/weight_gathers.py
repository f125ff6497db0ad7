"""Weights that are gathered only when nothing is left to run beside them."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.order import Prefetch
from overlaptrace.analysis.changes.selection import enqueued_in_ranges, range_names
from overlaptrace.analysis.findings.calls import STEP
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, of_calls
from overlaptrace.analysis.findings.payloads import Payload, carries
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.support.text import size

# fp8 weights beside fp32 gradients, and some of them not sharded.
_NARROWEST = 5
_PASS = (*STEP, "group", "phase")


def find(context: Context) -> Iterator[Pattern]:
    yield from _after_the_optimiser(context)
    yield from _layer_by_layer(context)


def _after_the_optimiser(context: Context) -> Iterator[Pattern]:
    """With no axis, only a gather between the update and the step's end is surely of weights."""
    ends_step = (pl.col("last_step") == pl.col("step")) & pl.col("next_step").ne_missing(
        pl.col("step")
    )
    is_unplaced = pl.col("axis").is_null() & pl.col("payload").is_null() & ends_step
    gathers = context.calls.filter(carries(Payload.WEIGHTS) | is_unplaced, collective="all_gather")
    found = gathers.filter(
        ((pl.col("gemms").n_unique() == 1) & pl.col("last_updates").all()).over(STEP),
        pl.col("last_row").is_not_null(),
    )
    # Unless gradients are sharded too, only the size tells weights from other results.
    gradients = context.calls.filter(carries(Payload.GRADIENTS, Payload.SINGLE_GRADIENTS))
    are_weights = "reduce_scatter" in gradients["collective"] or (
        0 < gradients["bytes"].sum() <= _NARROWEST * found["bytes"].sum()
    )
    if found.is_empty() or not are_weights:
        return
    total = found.group_by(STEP).agg(pl.sum("bytes")).select(pl.max("bytes")).item()
    yield Pattern(
        code="gather_after_optimizer",
        message=f"all the weights{f' ({size(total)})' * bool(total)} are gathered at once after "
        "the optimiser, and the next forward pass waits for the last of them.",
        change=lambda: Prefetch(selector_for_calls(context.graph, found)),
        proven=True,
        **of_calls(found),
    )


def _layer_by_layer(context: Context) -> Iterator[Pattern]:
    gathers = context.bursts.filter(
        carries(Payload.WEIGHTS), pl.col("phase").ne_missing("optimizer")
    )
    # The first of a pass has no earlier layer to hide behind. One that waited for another
    # transfer was asked for in time.
    later = gathers.filter(~pl.struct(_PASS).is_first_distinct())
    found = later.filter(
        "is_blocking",
        ~pl.col("was_queued"),
        ~_is_prefetched(context).gather(later["first_row"]),
    )
    # A prefetched gather can be exposed now and then. Without prefetching, nearly all are.
    every = later.group_by("phase").len("all")
    passes = found.group_by("phase").len().join(every, on="phase", nulls_equal=True)
    phases = passes.filter(2 * pl.col("len") > pl.col("all")).select("phase")
    found, moved = (
        each.join(phases, on="phase", how="semi", nulls_equal=True) for each in (found, gathers)
    )
    if found.is_empty():
        return
    names = " and ".join(phases["phase"].drop_nulls().sort(descending=True))
    where = f"in the {names} pass, " if names else ""
    yield Pattern(
        code="missing_prefetch",
        message=f"{where}each layer's weights are gathered only after the layer before has "
        "finished, with no prefetch.",
        change=lambda: Prefetch(selector_for_calls(context.graph, moved)),
        proven=True,
        **of_calls(found, "name", "after_name"),
    )


def _is_prefetched(context: Context) -> pl.Series:
    """For each row, whether a range says so. A slow link or a busy core can still expose it."""
    names = [name for name in range_names(context.graph) if "prefetch" in name.lower()]
    return pl.Series(enqueued_in_ranges(context.graph, names))
