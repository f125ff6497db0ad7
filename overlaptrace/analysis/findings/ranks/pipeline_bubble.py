"""The time in which a pipeline's stages wait for it to fill and drain."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.support.text import count_of, duration, percent


def find(context: Context) -> Iterator[Pattern]:
    pipeline = context.pipeline
    if pipeline is None or pipeline.waits.is_empty():
        return
    stages, count = pipeline.table, pipeline.micro_batches
    measured = sum(stage.bubble_ns for stage in stages) / len(stages)
    implied = stages[0].implied_bubble_ns
    # The rest of the waiting is for a heavy stage, or for the hosts.
    bubble = min(measured, min(stage.bubble_ns for stage in stages) if implied is None else implied)
    if not bubble:
        return
    step = sum(stage.step_ns for stage in stages) / len(stages)
    schedule = f"{count_of(len(stages), 'stage')}"
    if count is not None and implied is not None:
        schedule += f" and {count_of(count, 'micro-batch')} imply {duration(implied)}"
    yield Pattern(
        code="pipeline_bubble",
        message=f"the pipeline's bubble is {duration(measured)} a step, or "
        f"{percent(100 * measured / step, decimals=0)} ({schedule}). Twice the micro-batches "
        "would halve what the schedule causes.",
        places=places(pipeline.waits, pl.col("bubble_ns") * (bubble / measured / 2), "name"),
        proven=True,
        axis="pp",
    )
