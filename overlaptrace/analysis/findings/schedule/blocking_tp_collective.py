"""A gather or reduce-scatter of activations that blocks the GEMM beside it."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.overlap import Overlap
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, of_calls
from overlaptrace.analysis.findings.payloads import SHARDS_DATA, Payload, carries
from overlaptrace.analysis.findings.schedule.gather_between_dgrad_and_wgrad import second_gathers
from overlaptrace.analysis.findings.selectors import selector_for_calls


def find(context: Context) -> Iterator[Pattern]:
    is_gather = pl.col("collective") == "all_gather"
    bursts = context.bursts.filter(
        "is_blocking",
        pl.col("collective").is_in(["all_gather", "reduce_scatter"]),
        ~SHARDS_DATA,
        pl.col("phase").ne_missing("optimizer"),
        pl.col("payload").is_null() | carries(Payload.VALUES),
        ~pl.col("burst").is_in(second_gathers(context)["burst"].implode()),
    ).with_columns(
        pl.when(is_gather).then(f"after_{key}").otherwise(f"before_{key}").alias(f"gemm_{key}")
        for key in ("name", "start_ns", "end_ns", "free_ns")
    )
    # A GEMM that runs beside a transfer already is the last chunk of an overlapped one.
    found = bursts.filter(
        2 * pl.col("gemm_free_ns") > pl.col("gemm_end_ns") - pl.col("gemm_start_ns")
    )
    if found.is_empty():
        return
    kinds = " or ".join(found["collective"].unique().sort())
    yield Pattern(
        code="blocking_tp_collective",
        message=f"a blocking {kinds} stands next to a GEMM.",
        change=lambda: Overlap(selector_for_calls(context.graph, found)),
        **of_calls(
            found,
            *("name", "gemm_name"),
            start_ns=pl.min_horizontal("start_ns", "gemm_start_ns"),
            end_ns=pl.max_horizontal("end_ns", "gemm_end_ns"),
        ),
    )
