"""The time in which a pipeline's stages wait for it to fill and drain."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.pattern import Pattern, places
from overlaptrace.analysis.findings.ranks.stage_imbalance import heavy_stage, stage_waits
from overlaptrace.support.text import count_of, duration, percent


def find(context: Context) -> Iterator[Pattern]:
    pipeline = context.pipeline
    if pipeline is None or pipeline.waits.is_empty():
        return
    stages, count = pipeline.table, pipeline.micro_batches
    measured = sum(stage.bubble_ns for stage in stages) / len(stages)
    implied = stages[0].implied_bubble_ns
    # What the busiest stage waits is filling and draining. The others also wait for that stage.
    busiest = max(stages, key=lambda stage: stage.busy_ns)
    filling = busiest.bubble_ns + busiest.transfer_ns
    waits = stage_waits(context, pipeline)
    is_own = pl.col("rank").is_in(busiest.ranks) | (heavy_stage(pipeline) is None)
    step = sum(stage.step_ns for stage in stages) / len(stages)
    schedule = f"{count_of(len(stages), 'stage')}"
    if count is not None and implied is not None:
        schedule += f" and {count_of(count, 'micro-batch')} imply {duration(implied)}"
    yield Pattern(
        code="pipeline_bubble",
        message=f"the pipeline's bubble is {duration(measured)} a step, or "
        f"{percent(100 * measured / step, decimals=0)} ({schedule}). Twice the micro-batches "
        "would halve what the schedule causes.",
        lines=waits.filter(is_own)["wait_line"],
        places=places(waits, "name", by="bubble_ns"),
        change=None,
        bound_ns=filling // 2,
        proven=True,
        axis="pp",
    )
