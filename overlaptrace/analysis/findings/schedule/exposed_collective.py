"""Calls that hold much of the step, and for which no rule knows a cause."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from overlaptrace.analysis.changes.durations import Drop, Scale
from overlaptrace.analysis.changes.order import Hide
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, largest, of_calls
from overlaptrace.analysis.findings.payloads import HAS_16_BITS, Payload, carries
from overlaptrace.analysis.findings.selectors import selector_for_calls
from overlaptrace.support.text import duration

_FAMILY = ("collective", "axis", "payload")


def find(context: Context) -> Iterator[Pattern]:
    """The time of a send, a barrier or an unknown kernel may all be waiting for another rank."""
    calls = context.calls.filter(
        ~pl.col("between_two"), pl.col("collective") != "barrier", ~carries(Payload.VALUES)
    )
    # A first gather, or a last reduction that finds the link free, never has compute beside it.
    finds_it_busy = pl.col("held_row").is_in(calls["row"].implode()).fill_null(False)
    of_the_model = carries(Payload.GRADIENTS, Payload.WEIGHTS)
    # FSDP's calls have streams of their own already.
    is_fsdps = carries(Payload.WEIGHTS) | pl.col("axis").eq_missing("fsdp")
    beside_compute = pl.col("exposed_ns") < pl.col("comm_ns") - context.devices.latency_ns
    calls = calls.with_columns(overlaps=of_the_model & beside_compute.any().over(_FAMILY)).filter(
        pl.when("overlaps")
        .then(finds_it_busy | ~pl.col("is_blocking"))
        .otherwise(pl.col("is_blocking") & pl.col("is_awaited") & ~is_fsdps)
    )
    for _, own in calls.sort(_FAMILY, maintain_order=True).group_by(_FAMILY, maintain_order=True):
        stall_ns = float(own["stall_ns"].sum())
        if not context.is_tempting(stall_ns):
            continue
        top, time = largest(own), duration(stall_ns / context.rank_steps)
        name = top["collective"] + (f" on {top['axis']}" if top["axis"] else "")
        if top["overlaps"]:
            yield _link_bound(context, own, f"the {top['collective']} of {top['payload']}", time)
        else:
            yield Pattern(
                code="exposed_collective",
                message=f"nothing runs beside the {name} for {time} a step, and the trace does "
                "not show whether other work could.",
                change=partial(_hidden, context, own),
                is_general=True,
                **of_calls(own),
            )


def _link_bound(context: Context, calls: pl.DataFrame, what: str, time: str) -> Pattern:
    """No order of work can hide more, so the edit is one that sends less."""
    family = context.calls.join(calls, on=_FAMILY, how="semi", nulls_equal=True)
    message = f"{what} already runs beside compute, and outlasts it by {time} a step."
    again = family.filter(carries(Payload.WEIGHTS), phase="backward")
    if again.height and "forward" in family["phase"]:
        return Pattern(
            code="link_bound",
            message=f"{message} The backward pass gathers the weights a second time.",
            change=lambda: Drop(selector_for_calls(context.graph, again, exact=True)),
            is_general=True,
            remedy="gathers_again",
            **of_calls(calls),
        )
    may_narrow = family.select((carries(Payload.GRADIENTS) & ~HAS_16_BITS).any()).item()
    return Pattern(
        code="link_bound",
        message=f"{message} The gain is that of half the bytes, or of a link twice as fast.",
        change=lambda: Scale(((selector_for_calls(context.graph, family), 0.5),)),
        is_general=True,
        remedy=None if may_narrow else "larger_batch",
        **of_calls(calls),
    )


def _hidden(context: Context, calls: pl.DataFrame) -> Hide:
    return Hide(selector_for_calls(context.graph, calls))
