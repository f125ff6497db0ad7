"""All-reduces of activations, each of which blocks between two GEMMs."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.overlap import Overlap
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, of_calls
from overlaptrace.analysis.findings.payloads import Payload, carries
from overlaptrace.analysis.findings.selectors import selector_for_calls

# Servers split no smaller batch in two, as half of it takes about as long as the whole.
_FEWEST_TOKENS = 32


def find(context: Context) -> Iterator[Pattern]:
    found = context.calls.filter(
        carries(Payload.ACTIVATIONS),
        "is_blocking",
        pl.col("before_name").is_not_null(),
        pl.col("is_between") | pl.col("axis").eq_missing("tp"),
    )
    if found.is_empty():
        return
    yield Pattern(
        code="blocking_all_reduce",
        message="in layer after layer, an all_reduce blocks between two GEMMs.",
        change=lambda: Overlap(selector_for_calls(context.graph, found)),
        remedy="all_reduce_of_a_small_batch" if _has_small_batches(context) else None,
        **of_calls(found, "before_name", "name", start_ns="before_start_ns"),
    )


def _has_small_batches(context: Context) -> bool:
    batches = [step.batch for each in context.owners.values() for step in each.steps if step.batch]
    return bool(batches) and max(batches) < _FEWEST_TOKENS
