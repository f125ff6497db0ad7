"""Puts a prediction together from a job's graph and a list of changes."""

import shlex
from collections.abc import Sequence

import polars as pl

from overlaptrace.analysis.graph.changes.draft import Change
from overlaptrace.analysis.graph.critical_path import critical_path
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.model.explanation import Location
from overlaptrace.model.prediction import PathItem, Prediction
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of, duration, percent

_HOST_BOUND_PCT = 25
_NOTABLE_UNEXPLAINED_PCT = 3
_NOTABLE_SKEW = 0.05


def prediction_of(simulation: Simulation, changes: Sequence[Change] = ()) -> Prediction:
    graph = simulation.graph
    if simulation.refusal is not None:
        raise InputError(f"{graph.source.name} cannot be replayed: {simulation.refusal}")
    outcome = simulation.outcome(changes)
    path = path_items(simulation.replayed)
    return Prediction(
        source=graph.source,
        launches=graph.ranks["launch"].n_unique(),
        ranks=graph.ranks["rank"].n_unique(),
        steps=graph.steps.group_by("owner").len().select(pl.max("len")).item(),
        changes=[shlex.join(change.arguments) for change in changes],
        measured_step_ns=simulation.measured.step_ns,
        replayed_step_ns=simulation.replayed.step_ns,
        predicted_step_ns=outcome.replay.step_ns,
        gain_ns=outcome.gain_ns,
        gain_range_ns=outcome.gain_range_ns,
        gain_is_bound=outcome.is_bound,
        assumptions=[*outcome.assumptions, *_assumptions(simulation, path, bool(changes))],
        fit=simulation.fit,
        critical_path=path,
        predicted_critical_path=path_items(outcome.replay) if changes else [],
        warnings=graph.warnings,
    )


def _assumptions(simulation: Simulation, path: Sequence[PathItem], changed: bool) -> list[str]:
    """What holds for any change to this trace."""
    graph, fit, found = simulation.graph, simulation.fit, []
    calls = graph.matching.calls.filter(pl.col("unmatched") != "signal")
    if not calls.is_empty():
        missing = (calls["unmatched"] == "ranks").all()
        found.append(
            f"{count_of(calls.height, 'call')} of {graph.matching.calls.height:,} "
            f"{'involve ranks that were not recorded' if missing else 'could not be matched'}. "
            "Their transfer time includes waiting, and the other ranks are taken to change alike."
        )
    if fit.inferred_waits and changed:
        found.append(
            f"{fit.inferred_waits:,} waits between streams were inferred from timing. The range "
            "runs from only those that delayed something to all that timing allows."
        )
    host_pct = sum(item.share_pct for item in path if item.kind == "host")
    if host_pct >= _HOST_BOUND_PCT and not graph.on_cpu:
        found.append(
            f"The host is {percent(host_pct, decimals=0)} of the critical path, and profiling "
            "slows it. Without the profiler, a change on the device may gain more."
        )
    path_ns = sum(item.time_ns for item in path)
    if abs(path_ns / simulation.replayed.step_ns - 1) > _NOTABLE_SKEW:
        found.append(
            f"The critical path is that of the rank that ends last, and takes {duration(path_ns)}. "
            "Other ranks began or ended at other times, which more steps would even out."
        )
    if fit.unexplained_pct >= _NOTABLE_UNEXPLAINED_PCT:
        found.append(
            f"Stalls with no known cause, {percent(fit.unexplained_pct, decimals=0)} of the step, "
            "are left out of the replay."
        )
    return found


def path_items(replay: Replay) -> list[PathItem]:
    """The critical path by rank, kind, name and label, largest first."""
    graph, kind = replay.graph, pl.col("kind")
    is_named = ~kind.is_in(["host", "latency"])
    longest = pl.col("time_ns").arg_max()
    place = ("launch", "device", "step", "start_ns", "end_ns")
    items = (
        critical_path(replay)
        .with_columns(
            kernel=pl.when(is_named).then("name"),
            name=pl.when(is_named).then(pl.coalesce("collective", "name")),
            label=pl.when(kind != "latency").then(pl.col("label").str.replace_all("[0-9]+", "#")),
        )
        # In a fixed order, the shares are summed and rounded alike in every run.
        .group_by("rank", "kind", "name", "label", maintain_order=True)
        .agg(pl.col(*place, "kernel").get(longest), time=pl.sum("step_time_ns"))
        .with_columns(share=100 * pl.col("time") / pl.sum("time"))
    )
    steps = graph.steps.select("step", began="start_ns").hstack(
        graph.ranks.select("launch", "rank")[graph.steps["owner"]]
    )
    items = items.join(steps, on=["launch", "rank", "step"], how="left").sort(
        -pl.col("time"), "rank", "kind", "name", "label"
    )
    return [
        PathItem(
            **{key: item[key] for key in ("rank", "kind", "name", "label")},
            time_ns=round(item["time"]),
            share_pct=item["share"],
            longest=Location(
                **{key: item[key] for key in ("rank", *place)},
                offset_ns=item["start_ns"] - (item["began"] or item["start_ns"]),
                kernels=[item["kernel"]] if item["kernel"] else [],
            ),
        )
        for item in items.iter_rows(named=True)
    ]
