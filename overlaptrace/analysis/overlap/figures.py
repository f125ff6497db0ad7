"""Overlap and exposed communication for one rank, and for each of its steps."""

from collections import defaultdict

import numpy as np
import polars as pl

from overlaptrace.analysis.overlap.timeline import Timeline, timelines
from overlaptrace.model.results import (
    Operation,
    RankFigures,
    StepFigures,
    figure_fields,
)
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import BUS_FACTOR, IS_COMPUTE, Trace

_MOST_OPERATION_VALUES = 20_000
_FEWEST_LABELS_KEPT = 64
_OTHER_LABELS = "(other labels)"
_MOVES_DATA = pl.col("role") != "wait"
_WIRE_BYTES = pl.col("bytes") * BUS_FACTOR
_TOTAL_BYTES = pl.when(~(_WIRE_BYTES.is_null() & _MOVES_DATA).any()).then(
    _WIRE_BYTES.sum().round().cast(pl.Int64, strict=False)
)


def rank_figures(trace: Trace) -> list[RankFigures]:
    """One entry for each device of a single rank's trace."""
    return [timeline_figures(timeline) for timeline in timelines(trace)]


def timeline_figures(timeline: Timeline) -> RankFigures:
    rows = timeline.comm_rows
    steps = _step_figures(timeline)
    return RankFigures(
        **figure_fields(
            timeline.comm.length,
            timeline.compute.length,
            (timeline.comm & timeline.compute).length,
            rows.select(_TOTAL_BYTES).item(),
        ),
        launch=timeline.launch,
        rank=timeline.rank,
        device=timeline.device,
        wait_ns=Spans.of_rows(rows.filter(role="wait")).length,
        fused_ns=Spans.of_rows(rows.filter(role="fused")).length,
        steps=steps,
        operations=_operations(timeline, [step.step for step in steps]),
    )


def _step_figures(timeline: Timeline) -> list[StepFigures]:
    comm = _union_by_step(timeline.comm_rows)
    compute = _union_by_step(
        timeline.rows.select("step", "start_ns", "end_ns", "kind").filter(IS_COMPUTE)
    )
    by_step = timeline.comm_rows.group_by("step")
    sizes, counts = dict(by_step.agg(_TOTAL_BYTES).iter_rows()), dict(by_step.len().iter_rows())
    return [
        StepFigures(
            **figure_fields(
                comm[step].length,
                compute[step].length,
                (comm[step] & timeline.compute).length,
                sizes.get(step, 0),
            ),
            step=step,
            duration_ns=end - start,
            host_ns=host,
            start_ns=start,
            comm_rows=counts.get(step, 0),
        )
        for step, start, end, host in timeline.steps.iter_rows()
    ]


def _union_by_step(rows: pl.DataFrame) -> defaultdict[int, Spans]:
    none = np.empty(0, np.int64)
    unions = defaultdict[int, Spans](lambda: Spans(none, none))
    by_step = rows.select("step", "start_ns", "end_ns").partition_by("step", as_dict=True)
    unions.update({step: Spans.of_rows(own) for (step,), own in by_step.items()})
    return unions


def _operations(timeline: Timeline, steps: list[int]) -> list[Operation]:
    rows = timeline.comm_rows.with_columns(exposed=timeline.exposed_by_row)
    # Labels such as "batch 17" would make the result grow with the square of the steps.
    most = max(_FEWEST_LABELS_KEPT, _MOST_OPERATION_VALUES // len(steps))
    if rows["label"].n_unique() > most:
        totals = rows.group_by("label").agg(pl.col("exposed").sum())
        kept = totals.sort(-pl.col("exposed"), "label")["label"].head(most)
        is_kept = pl.col("label").is_in(kept.implode()).fill_null(True)
        rows = rows.with_columns(
            label=pl.when(is_kept).then("label").otherwise(pl.lit(_OTHER_LABELS))
        )
    sums = rows.group_by("collective", "label", "step")
    by_operation = defaultdict[tuple[str | None, str | None], dict[int | None, int]](dict)
    for collective, label, step, time in sums.agg(pl.col("exposed").sum()).iter_rows():
        by_operation[collective, label][step] = time
    return _ranked(
        [
            Operation(
                collective=collective,
                label=label,
                exposed_ns=sum(by_step.values()),
                step_exposed_ns=[by_step.get(step, 0) for step in steps],
            )
            for (collective, label), by_step in by_operation.items()
        ]
    )


def _ranked(operations: list[Operation]) -> list[Operation]:
    return sorted(
        operations, key=lambda each: (-each.exposed_ns, each.collective or "", each.label or "")
    )
