"""Gradients that are reduced after every micro-batch, where once a step would do."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.durations import Drop
from overlaptrace.analysis.findings.calls import STEP
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, of_calls
from overlaptrace.analysis.findings.payloads import Payload, carries
from overlaptrace.analysis.findings.selectors import selector_for_calls

_PASS = (*STEP, "pass")


def find(context: Context) -> Iterator[Pattern]:
    passes = _with_passes(context)
    # The same calls again show that these are the same gradients, and not those of other layers.
    series = (
        passes.group_by(_PASS, maintain_order=True)
        .agg(
            calls=pl.struct("collective", "group", "bytes", "label").hash().sort(),
            updates=pl.col("next_updates").last().fill_null(False),
        )
        .with_columns(update=pl.col("updates").cum_sum().shift(fill_value=0).over(STEP))
    )
    update = (*STEP, "update")
    is_repeated = (pl.col("calls").n_unique().over(update) == 1) & (pl.len().over(update) > 1)
    series = series.filter(is_repeated).with_columns(micro_batches=pl.len().over(update))
    found = passes.join(
        series.filter(~pl.struct(update).is_last_distinct()), on=_PASS, nulls_equal=True
    )
    if found.is_empty():
        return
    count = int(found["micro_batches"].mode().to_numpy().max())
    needless = round(found.height / found.select(STEP).n_unique())
    yield Pattern(
        code="redundant_reductions",
        message=f"the gradients are reduced after each of {count} micro-batches, though only "
        f"their sum is used. {needless:,} of a step's {needless * count // (count - 1):,} "
        "reductions need not happen.",
        change=lambda: Drop(selector_for_calls(context.graph, found, exact=True)),
        proven=True,
        values={"micro_batches": str(count)},
        **of_calls(found),
    )


def _with_passes(context: Context) -> pl.DataFrame:
    """The reductions of gradients, each with the number of its backward `pass` in the step.

    A pass has ended where compute waits for its last reduction, and then begins a forward pass.
    With no phases that must follow reductions that compute did not wait for.
    """
    calls = context.calls.filter(carries(Payload.GRADIENTS, Payload.SINGLE_GRADIENTS))
    is_last = (pl.col("gemms").shift(-1).over(STEP) > pl.col("gemms_by_its_end")).fill_null(True)
    is_awaited = is_last & (pl.col("exposed_ns") > 0)
    goes_forward = (pl.col("next_phase") == "forward").fill_null(
        ~is_awaited.shift(fill_value=True).over(STEP)
    )
    ends = is_last & (pl.col("next_updates") | (is_awaited & goes_forward))
    calls = calls.with_columns(ends=ends.fill_null(False))
    return calls.with_columns(pl.col("ends").cum_sum().shift(fill_value=0).over(STEP).alias("pass"))
