"""Overlap and exposed communication for each timeline, and for each of its steps."""

from itertools import pairwise

import numpy as np

from overlaptrace.analysis.overlap.budget import step_budgets
from overlaptrace.analysis.overlap.operations import (
    call_orders,
    operations_of,
    start_waits_ns,
    whole_bytes,
)
from overlaptrace.analysis.overlap.timeline import DEVICE, Timelines
from overlaptrace.model.results import RankFigures, StepFigures, figure_fields
from overlaptrace.model.spans import disjoint_within
from overlaptrace.support.arrays import Ints, runs, sums_by


def timeline_figures(timelines: Timelines) -> list[RankFigures]:
    def length_in_role(role: str) -> list[int]:
        has_role = timelines.comm_rows["role"].eq_missing(role).to_numpy()
        return list(timelines.lengths(timelines.spans(timelines.comm_lines[has_role])).tolist())

    count, steps = len(timelines), _step_figures(timelines)
    sets = timelines.comm, timelines.compute, timelines.comm & timelines.compute
    comm, compute, hidden = (timelines.lengths(spans).tolist() for spans in sets)
    sizes = np.bincount(timelines.comm_timelines, timelines.wire_bytes, count).tolist()
    columns = {
        **timelines.devices.select(DEVICE).to_dict(as_series=False),
        "wait_ns": length_in_role("wait"),
        "fused_ns": length_in_role("fused"),
        "duration_ns": _durations(timelines).tolist(),
        "comm_rows": np.bincount(timelines.comm_timelines, minlength=count).tolist(),
        "start_wait_ns": start_waits_ns(timelines).tolist(),
        "steps": [steps[first:last] for first, last in pairwise(timelines.first_steps)],
        "operations": operations_of(timelines),
        "call_orders": call_orders(timelines),
    }
    return [
        RankFigures(
            **figure_fields(comm[at], compute[at], hidden[at], whole_bytes(sizes[at])),
            **{name: values[at] for name, values in columns.items()},
        )
        for at in range(count)
    ]


def _durations(timelines: Timelines) -> Ints:
    """From each timeline's first row to the end of its last."""
    firsts, durations = runs(timelines.row_timelines), np.zeros(len(timelines), np.int64)
    last = np.maximum.reduceat(timelines.ends, firsts)
    durations[timelines.row_timelines[firsts]] = last - np.minimum.reduceat(
        timelines.starts, firsts
    )
    return durations


def _step_figures(timelines: Timelines) -> list[StepFigures]:
    def in_steps(rows: Ints) -> tuple[Ints, Ints, Ints]:
        return disjoint_within(
            timelines.row_steps[rows], timelines.starts[rows], timelines.ends[rows]
        )

    count, budgets = timelines.steps.height, step_budgets(timelines)
    steps, starts, ends = in_steps(timelines.is_compute.nonzero()[0])
    compute = sums_by(steps, ends - starts, count).tolist()
    steps, starts, ends = in_steps(timelines.comm_lines)
    comm = sums_by(steps, ends - starts, count).tolist()
    hidden = sums_by(steps, timelines.compute.covered(starts, ends), count).tolist()
    sizes, comm_rows = (
        np.bincount(timelines.comm_steps + 1, weights, count + 1)[1:].tolist()
        for weights in (timelines.wire_bytes, None)
    )
    return [
        StepFigures(
            **figure_fields(comm[at], compute[at], hidden[at], whole_bytes(sizes[at])),
            step=step["step"],
            duration_ns=step["end_ns"] - step["start_ns"],
            host_ns=step["host_ns"],
            start_ns=step["start_ns"],
            comm_rows=comm_rows[at],
            gap_ns=step["gap_end_ns"] - step["gap_start_ns"] if step["own_gap"] else None,
            budget=budgets[at],
            kind=step["kind"],
            batch=step["batch"],
        )
        for at, step in enumerate(timelines.steps.iter_rows(named=True))
    ]
