"""How well an unchanged replay reproduces the trace, and why a trace or an order is refused."""

import numpy as np
import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.graph.edges import NONE, Basis, Edges, Kind
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.ordering import shortest_cycle
from overlaptrace.analysis.graph.program import Program
from overlaptrace.analysis.graph.replay import Timing
from overlaptrace.model.prediction import Fit
from overlaptrace.model.warnings import Code
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import numbers_of
from overlaptrace.support.text import duration, percent, shorten
from overlaptrace.tables.rows.kernel_names import short_name

_GPU_ERROR_PCT = 2
_UNEXPLAINED_PCT = 15
_NAMED_IN_A_CYCLE = 8
_LOST_WORK = {
    Code.OPAQUE_GRAPHS: "The kernels inside CUDA graphs are missing: record them, under nsys with "
    "--cuda-graph-trace=node.",
    Code.LAUNCHES_WITHOUT_KERNELS: "Some launches have no kernel: record fewer steps, and "
    "synchronise before the capture ends.",
    Code.LAUNCHES_MISSING: "Some kernels have no launch: record the CUDA runtime and driver calls.",
    Code.CUT_OFF: "The trace is cut off: record it again.",
}


def fit_of(graph: Graph, replay: Timing, measured: Timing) -> Fit:
    by_step = (
        graph.steps.with_columns(replayed=replay.step_durations, measured=measured.step_durations)
        .group_by("launch", "step", maintain_order=True)
        .agg(error=100 * (pl.sum("replayed") / pl.sum("measured").clip(1) - 1))
    )
    errors, step = by_step["error"].to_numpy(), max(measured.step_ns, 1)
    waits, exposed = (
        graph.waits.filter(kind=Kind.WAIT.value)["basis"].to_numpy(),
        measured.exposed_ns,
    )
    return Fit(
        step_error_pct=100 * (replay.step_ns / step - 1),
        worst_step_error_pct=float(errors[np.abs(errors).argmax()]) if len(errors) else 0.0,
        exposed_error_pct=100 * (replay.exposed_ns / exposed - 1) if exposed else None,
        row_start_error_ns=_row_start_error(graph, replay.times - measured.times),
        unexplained_pct=100
        * float(graph.steps["unexplained_ns"].to_numpy() @ graph.steps["weight"].to_numpy())
        / step,
        recorded_waits=int((waits == Basis.RECORDED).sum()),
        inferred_waits=int(((waits == Basis.LOOSE) | (waits == Basis.POOLED)).sum()),
    )


def _row_start_error(graph: Graph, late: Ints) -> int:
    key = ["owner", "step"]
    rows = graph.rows.select(*key, "row").join(graph.steps.select(*key, "first"), on=key)
    within = late[rows["row"].to_numpy()] - late[graph.first_bound + rows["first"].to_numpy()]
    return int(np.median(np.abs(within))) if len(within) else 0


def describe_cycle(program: Program, edges: Edges) -> str:
    """Names a short cycle among edges that all lie on one."""
    starts = np.append(program.numbers("start_ns") + program.shifts[program.numbers("owner")], 0)
    source, target = (numbers_of(program.row_of(own)) for own in (edges.source, edges.target))
    backwards = (starts[source] - starts[target]) * (source != NONE) * (target != NONE)
    at = program.row_of(np.array(shortest_cycle(edges, int(backwards.argmax())))).drop_nulls()
    rows = program.rows[at.unique(maintain_order=True)]
    several = rows["rank"].n_unique() > 1
    names = [
        f"{shorten(row['label'] or row['collective'] or short_name(row['name']), 50)!r}"
        + (f" ({row['collective']})" if row["label"] and row["collective"] else "")
        + (f" on rank {row['rank']}" if several else "")
        for row in rows.iter_rows(named=True)
    ]
    names = [name for at, name in enumerate(names) if name not in names[max(at - 1, 0) : at]]
    shown = names if len(names) <= _NAMED_IN_A_CYCLE else [*names[:4], "…", *names[-3:]]
    return (
        "that order cannot run, because it makes a cycle in which each must come before the "
        f"next: {' → '.join([*shown, names[0]])}. Move it less far, or move what needs it too."
    )


def refusal(graph: Graph, replay: Timing, measured: Timing, fit: Fit) -> str | None:
    """Why nothing can be predicted from this trace, and what to record instead."""
    if not measured.step_ns:
        return "no step holds any work. Check that the capture covered it."
    limit = cpu_noise.REPLAY_ERROR_PCT if graph.on_cpu else _GPU_ERROR_PCT
    faults = []
    if abs(fit.step_error_pct) > limit:
        faults.append(
            f"the replayed step takes {duration(replay.step_ns)} and the measured one "
            f"{duration(measured.step_ns)}, which is "
            f"{percent(abs(fit.step_error_pct), decimals=1)} apart (the limit is {limit} %)"
        )
    if _has_no_enqueues(graph):
        faults.append("no kernel has a launch, so the replay could only copy recorded start times")
    if fit.unexplained_pct > _UNEXPLAINED_PCT:
        faults.append(
            f"for {percent(fit.unexplained_pct, decimals=0)} of the step, work that was ready did "
            "not start or the host stayed blocked, "
            f"and the trace does not show why (the limit is {_UNEXPLAINED_PCT} %)"
        )
    return f"{'; and '.join(faults)}. {what_to_record(graph)}" if faults else None


def what_to_record(graph: Graph) -> str:
    return " ".join(_what_is_missing(graph))


def _has_no_enqueues(graph: Graph) -> bool:
    return not graph.on_cpu and graph.rows["launch_ns"].null_count() == graph.row_count


def _what_is_missing(graph: Graph) -> list[str]:
    if graph.moments.is_empty() or _has_no_enqueues(graph):
        return [
            "The trace has no host calls. Give the .nsys-rep or its SQLite export instead of a "
            "CSV, or record with torch.profiler's CPU and CUDA activities."
        ]
    codes = {warning.code for warning in graph.warnings}
    missing = [advice for code, advice in _LOST_WORK.items() if code in codes]
    if graph.on_cpu:
        return missing or [
            "Threads started late by uneven amounts. Record it again on a quiet machine, with a "
            "core for each rank."
        ]
    if not graph.ranks["waits_recorded"].all() and graph.rows["lane"].n_unique() > 1:
        missing.append(
            "The streams' waits for each other were not recorded: use `overlaptrace record`, "
            "torch.profiler's enable_cuda_sync_events=True, or nsys --cuda-event-trace=true."
        )
    return [*missing, "Kernels may also be missing, as in a sampled trace, or the GPU was shared."]
