"""Overlap and exposed communication for one rank, and for each of its steps."""

from itertools import pairwise

import numpy as np

from overlaptrace.analysis.overlap.budget import step_budgets
from overlaptrace.analysis.overlap.operations import (
    call_orders,
    operations_of,
    start_wait_ns,
    whole_bytes,
)
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.results import RankFigures, StepFigures, figure_fields
from overlaptrace.model.spans import Ints, Spans


def timeline_figures(timeline: Timeline) -> RankFigures:
    rows = timeline.comm_rows
    starts, ends, roles = (rows[name].to_numpy() for name in ("start_ns", "end_ns", "role"))
    has_rows = len(timeline.starts) > 0
    return RankFigures(
        **figure_fields(
            timeline.comm.length,
            timeline.compute.length,
            (timeline.comm & timeline.compute).length,
            whole_bytes(timeline.wire_bytes.sum()),
        ),
        launch=timeline.launch,
        rank=timeline.rank,
        device=timeline.device,
        wait_ns=Spans.union_of(starts[roles == "wait"], ends[roles == "wait"]).length,
        fused_ns=Spans.union_of(starts[roles == "fused"], ends[roles == "fused"]).length,
        duration_ns=int(timeline.ends.max() - timeline.starts.min()) if has_rows else 0,
        comm_rows=rows.height,
        start_wait_ns=start_wait_ns(timeline),
        steps=_step_figures(timeline, starts, ends),
        operations=operations_of(timeline),
        call_orders=call_orders(timeline),
    )


def _step_figures(timeline: Timeline, comm_starts: Ints, comm_ends: Ints) -> list[StepFigures]:
    count, windows = timeline.steps.height, timeline.windows
    comm_rows = _rows_by_step(timeline.comm_step_positions, count)
    compute_rows = _rows_by_step(np.where(timeline.is_compute, timeline.step_positions, -1), count)
    budgets, gaps = step_budgets(timeline), (windows.ends - windows.starts).tolist()
    figures = []
    for at, (step, start, end, host) in enumerate(timeline.steps.iter_rows()):
        own, computing = comm_rows[at], compute_rows[at]
        comm = Spans.union_of(comm_starts[own], comm_ends[own])
        figures.append(
            StepFigures(
                **figure_fields(
                    comm.length,
                    Spans.union_of(timeline.starts[computing], timeline.ends[computing]).length,
                    (comm & timeline.compute).length,
                    whole_bytes(timeline.wire_bytes[own].sum()),
                ),
                step=step,
                duration_ns=end - start,
                host_ns=host,
                start_ns=start,
                comm_rows=len(own),
                gap_ns=gaps[at] if windows.has_own_gap[at] else None,
                budget=budgets[at],
                kind=timeline.batches[at][0],
                batch=timeline.batches[at][1],
            )
        )
    return figures


def _rows_by_step(positions: Ints, count: int) -> list[Ints]:
    order = np.argsort(positions, kind="stable")
    bounds = np.searchsorted(positions[order], np.arange(count + 1))
    return [order[first:last] for first, last in pairwise(bounds)]
