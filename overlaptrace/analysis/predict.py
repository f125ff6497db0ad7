"""Puts a prediction together from a job's graph and a list of changes."""

import shlex
from collections.abc import Sequence

import polars as pl

from overlaptrace.analysis import assumptions
from overlaptrace.analysis.changes.options import Question
from overlaptrace.analysis.changes.world_size import recorded_size
from overlaptrace.analysis.graph.critical_path import critical_path
from overlaptrace.analysis.graph.fit import what_to_record
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.analysis.graph.simulation import Outcome, Simulation
from overlaptrace.analysis.overlap.exposure import label_names
from overlaptrace.model.explanation import Location
from overlaptrace.model.prediction import PathItem, Prediction, Scaling
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration

_NOTABLE_SKEW = 0.05


def prediction_of(simulation: Simulation, question: Question) -> Prediction:
    graph, changes = simulation.graph, question.changes
    if simulation.refusal is not None:
        remedy = what_to_record(graph) if simulation.measured.step_ns else None
        text = f"{graph.source.name} cannot be replayed: {simulation.refusal}"
        raise InputError(remedy=remedy, code="not_replayed").reworded(text)
    outcome = simulation.outcome(changes)
    shrinkage = simulation.shrinkage
    path = path_items(simulation.base, shrinkage)
    notes = assumptions.of_change(simulation, outcome)
    scaling = _scaling(simulation, question, outcome, notes)
    notes += assumptions.of_trace(simulation, bool(changes))
    changed_path = path_items(outcome.replay, shrinkage) if changes else []
    path_ns = sum(item.time_ns for item in changed_path or path)
    if abs(path_ns - shrinkage * outcome.replay.step_ns) > _NOTABLE_SKEW * path_ns:
        notes.append(
            f"The critical path is that of the rank that ends last, and takes {duration(path_ns)}. "
            "The step is a mean with other ranks, which began or ended at other times."
        )
    return Prediction(
        source=graph.source,
        launches=graph.ranks["launch"].n_unique(),
        ranks=graph.ranks["rank"].n_unique(),
        steps=graph.steps.group_by("owner").len().select(pl.max("len")).item(),
        changes=[shlex.join(change.arguments) for change in changes],
        measured_step_ns=simulation.measured.step_ns,
        replayed_step_ns=simulation.replayed_step_ns,
        base_step_ns=simulation.base_step_ns,
        predicted_step_ns=simulation.base_step_ns - outcome.gain_ns,
        gain_ns=outcome.gain_ns,
        gain_range_ns=outcome.gain_range_ns,
        gain_is_bound=outcome.is_bound,
        scaling=scaling,
        assumptions=list(dict.fromkeys(notes)),
        fit=simulation.fit,
        copied_host_pct=sum(item.share_pct for item in path if item.kind == "host"),
        critical_path=path,
        predicted_critical_path=changed_path,
        warnings=graph.warnings,
    )


def _scaling(
    simulation: Simulation, question: Question, asked: Outcome, notes: list[str]
) -> list[Scaling]:
    """The step at each size and the recorded one, with the other changes. Adds to `notes`."""
    if not question.world_sizes:
        return []
    recorded, base = recorded_size(simulation.graph), simulation.base_step_ns

    def gains(size: int) -> Sequence[int]:
        changes = question.at_size(size)
        outcome = asked if changes == question.changes else simulation.outcome(changes)
        notes.extend(outcome.assumptions)
        return outcome.gain_ns, *outcome.gain_range_ns

    steps = {
        size: [base - gain for gain in gains(size)]
        for size in sorted({recorded, *question.world_sizes})
    }
    return [
        Scaling(
            world_size=size,
            step_ns=step,
            step_range_ns=(shortest, longest),
            efficiency_pct=100 * steps[recorded][0] / max(step, 1),
        )
        for size, (step, longest, shortest) in steps.items()
    ]


def path_items(replay: Replay, factor: float = 1.0) -> list[PathItem]:
    """The critical path by rank, kind, name and label, largest first. `factor` scales its times."""
    graph, kind = replay.program, pl.col("kind")
    is_named = ~kind.is_in(["host", "latency"])
    longest = pl.col("time_ns").arg_max()
    place = ("launch", "device", "step", "start_ns", "end_ns")
    path = critical_path(replay).filter(pl.col("step_time_ns") > 0)
    names = label_names(path["label"].drop_nulls().unique())
    items = (
        path.with_columns(
            kernel=pl.when(is_named).then("name"),
            name=pl.when(is_named).then(pl.coalesce("collective", "name")),
            label=pl.when(kind != "latency").then(pl.col("label").replace(names)),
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
            time_ns=round(factor * item["time"]),
            share_pct=item["share"],
            longest=Location(
                **{key: item[key] for key in ("rank", *place)},
                offset_ns=item["start_ns"] - (item["began"] or item["start_ns"]),
                kernels=[item["kernel"]] if item["kernel"] else [],
            ),
        )
        for item in items.iter_rows(named=True)
    ]
