"""Calls that carry a few numbers each, and stop compute for their whole latency."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from overlaptrace.analysis.changes.durations import Drop, RemoveSync
from overlaptrace.analysis.changes.selection import time_in_ranges
from overlaptrace.analysis.findings.calls import FEWEST_CALLS, STEP
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, most, of_calls
from overlaptrace.analysis.findings.payloads import Payload, carries
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.analysis.graph.building.ranges import SYNC_BATCH_NORM
from overlaptrace.analysis.graph.draft import Change, Together
from overlaptrace.analysis.overlap.exposure import label_family
from overlaptrace.support.text import shorten, size

# Token counts and scales go just before their data, which cannot do without them.
_DESCRIBES_A_LARGER_CALL = (pl.col("payload").is_null() | carries(Payload.ACTIVATIONS)).any().over(
    *STEP, "gemms"
) & carries(Payload.VALUES)


def find(context: Context) -> Iterator[Pattern]:
    for payload in (Payload.BATCH_STATISTICS, Payload.VALUES):
        found = context.calls.filter(carries(payload), ~_DESCRIBES_A_LARGER_CALL)
        count = round(found.height / max(found.select(STEP).n_unique(), 1))
        # Beyond the shortest, the time of an unmatched call may be waiting for a late rank.
        shortest = pl.when(pl.col("peer_wait_ns").is_null()).then(pl.min("comm_ns"))
        latency_ns = found.select(pl.min_horizontal("stall_ns", shortest).sum()).item()
        if count < FEWEST_CALLS or not context.matters(latency_ns):
            continue
        typical = found.select(pl.median("bytes")).item()
        calls = f"{count:,} calls a step{f', of about {size(typical)} each,' if typical else ''}"
        is_batch_norm, label = payload == Payload.BATCH_STATISTICS, most(found, "label", "stall_ns")
        where = f", mostly in {shorten(label_family(label) or '', 50)}" if label else ""
        yield Pattern(
            code="small_blocking_calls",
            message=f"{calls} block to exchange the statistics of SyncBatchNorm."
            if is_batch_norm
            else f"{calls} block for a few numbers{where}.",
            change=partial(_dropped, context, found, is_batch_norm),
            proven=is_batch_norm,
            remedy="sync_batch_norm" if is_batch_norm else None,
            **of_calls(found),
        )


def _dropped(context: Context, calls: pl.DataFrame, is_batch_norm: bool) -> Change:
    """SyncBatchNorm also waits for the GPU, to mask the ranks that had an empty batch."""
    graph, operator = context.graph, SYNC_BATCH_NORM[0]
    drop = Drop(selector_for_calls(graph, calls, exact=True, in_range=f"*{operator}*"))
    owners, ends = context.synchronisations.select("owner", "end_ns").to_numpy().T
    waits = is_batch_norm and time_in_ranges(graph, [operator], owners, ends - 1, ends).any()
    return Together((drop, RemoveSync(f"range:{operator}"))) if waits else drop
