"""Counts a rank's work in a step, by which launches of different jobs are told apart."""

from collections import Counter, defaultdict

import polars as pl

from overlaptrace.model.trace import Trace
from overlaptrace.runs.likeness import COMPUTE, PLACE, StepWork


def step_work(trace: Trace) -> list[StepWork]:
    """That of a batch of one capture."""
    # What a server does depends on its requests, but for the calls of a decode step.
    kinds = trace.steps["kind"]
    marked = set(trace.steps.filter("marked", kinds.fill_null("decode") == "decode")["step"])
    is_compute = pl.col("kind") == "compute"
    size = pl.when(kinds.null_count() == len(kinds)).then("bytes")
    # On a GPU the host's order of launches is the schedule, whatever the kernels' times were.
    is_ordered = pl.col("launch_ns").is_not_null().all() & pl.col("device").is_not_null().all()
    totals = (
        trace.intervals.filter(pl.col("kind").is_in(["comm", "compute"]))
        .sort("launch_ns", "correlation")
        .with_columns(
            collective=pl.when(~is_compute).then(pl.col("collective").fill_null("a collective")),
            place=pl.when(is_ordered)
            .then(100 * is_compute.cum_sum() / is_compute.sum())
            .over("step"),
        )
        .group_by("step", "collective")
        .agg(
            calls=pl.len(),
            bytes=pl.when(size.is_not_null().all()).then(size.sum()),
            place=pl.col("place").fill_nan(None).mean().round().cast(pl.Int64),
        )
    )
    seen = defaultdict[tuple[str | None, str], Counter[int]](Counter)
    for step, collective, calls, total, place in totals.iter_rows():
        own = {"calls": calls, "bytes": total, PLACE: place} if collective else {COMPUTE: calls}
        for what, value in own.items():
            if step in marked and value is not None:
                seen[collective, what][value] += 1
    usual = {key: _recurring(values, len(marked)) for key, values in seen.items()}
    work = StepWork(
        always_calls={c for (c, _), steps in seen.items() if c and steps.total() == len(marked)},
        ever_calls=set(totals["collective"].drop_nulls()),
        usual={key: values for key, values in usual.items() if values},
    )
    return [work]


def _recurring(values: Counter[int], steps: int) -> list[int]:
    """The values that come again, if most steps have one of them."""
    recurring = [value for value, count in values.most_common() if count >= min(2, steps)]
    return recurring if 2 * sum(values[each] for each in recurring) > steps else []
