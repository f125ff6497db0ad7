"""How well an unchanged replay reproduces the trace, and whether that is well enough to predict."""

import numpy as np
import polars as pl

from overlaptrace.analysis import cpu_noise
from overlaptrace.analysis.graph.edges import Basis, Kind
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.model.prediction import Fit
from overlaptrace.model.warnings import Code
from overlaptrace.support.text import duration, percent

_GPU_ERROR_PCT = 2
_UNEXPLAINED_PCT = 15
_LOST_WORK = {
    Code.OPAQUE_GRAPHS: "The kernels inside CUDA graphs are missing: record them, under nsys with "
    "--cuda-graph-trace=node.",
    Code.LAUNCHES_WITHOUT_KERNELS: "Some launches have no kernel: record fewer steps, and "
    "synchronise before the capture ends.",
    Code.LAUNCHES_MISSING: "Some kernels have no launch: record the CUDA runtime and driver calls.",
    Code.CUT_OFF: "The trace is cut off: record it again.",
}


def fit_of(replay: Replay, measured: Replay) -> Fit:
    graph = replay.graph
    by_step = (
        graph.steps.select(
            launch=graph.ranks["launch"].gather(graph.steps["owner"]),
            place=pl.int_range(pl.len()).over("owner"),
            replayed=replay.step_durations,
            measured=measured.step_durations,
        )
        .group_by("launch", "place", maintain_order=True)
        .agg(error=100 * (pl.sum("replayed") / pl.sum("measured").clip(1) - 1))
    )
    errors, total = by_step["error"].to_numpy(), max(int(measured.step_durations.sum()), 1)
    waits = graph.edges.basis[graph.edges.kind == Kind.WAIT]
    exposed = measured.overlap_ns[1]
    return Fit(
        step_error_pct=100 * (int(replay.step_durations.sum()) / total - 1),
        worst_step_error_pct=float(errors[np.abs(errors).argmax()]) if len(errors) else 0.0,
        exposed_error_pct=100 * (replay.overlap_ns[1] / exposed - 1) if exposed else None,
        row_start_error_ns=_row_start_error(replay),
        unexplained_pct=100 * int(graph.ranks["unexplained_ns"].sum()) / total,
        recorded_waits=int((waits == Basis.RECORDED).sum()),
        inferred_waits=int(((waits == Basis.LOOSE) | (waits == Basis.POOLED)).sum()),
    )


def _row_start_error(replay: Replay) -> int:
    graph, key = replay.graph, ["owner", "step"]
    rows = graph.rows.select(*key, "row").join(graph.steps.select(*key, "first"), on=key)
    own, first = (rows[column].to_numpy() for column in ("row", "first"))
    within = replay.times[own] - graph.recorded[own] - replay.times[first] + graph.recorded[first]
    return int(np.median(np.abs(within))) if len(within) else 0


def refusal(replay: Replay, measured: Replay, fit: Fit) -> str | None:
    """Why nothing can be predicted from this trace, and what to record instead."""
    graph = replay.graph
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
    if _has_no_launches(graph):
        faults.append("no kernel has a launch, so the replay could only copy recorded start times")
    if fit.unexplained_pct > _UNEXPLAINED_PCT:
        faults.append(
            f"for {percent(fit.unexplained_pct, decimals=0)} of the step, work that was ready did "
            "not start or the host stayed blocked, "
            f"and the trace does not show why (the limit is {_UNEXPLAINED_PCT} %)"
        )
    return f"{'; and '.join(faults)}. {' '.join(_what_is_missing(graph))}" if faults else None


def _has_no_launches(graph: Graph) -> bool:
    return not graph.on_cpu and graph.rows["launch_ns"].null_count() == graph.row_count


def _what_is_missing(graph: Graph) -> list[str]:
    if graph.moments.is_empty() or _has_no_launches(graph):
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
