"""Explains and predicts each kind of a server's steps in turn, and joins the results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from overlaptrace.analysis.changes.link import AxisLinks
from overlaptrace.analysis.changes.options import Question
from overlaptrace.analysis.explain import Explained, Reading, explain_job, predict_command, read_job
from overlaptrace.analysis.graph.building.join import build_graph
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.analysis.overlap.kinds import kinds_of
from overlaptrace.analysis.predict import prediction_of
from overlaptrace.model.explanation import Explanation
from overlaptrace.model.job import Job
from overlaptrace.model.prediction import Prediction
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.support.errors import InputError

_Result = TypeVar("_Result", Explanation, Prediction)


def jobs_by_kind(job: Job) -> dict[str | None, Job]:
    """A job without kinds of step has the one key None."""
    return {own.kind: own for own in kinds_of(job)} or {None: job}


def for_each_kind(
    unprofiled_ns: Mapping[str | None, int], kinds: Sequence[str | None]
) -> list[int | None]:
    """Each kind's step without the profiler. One time will do only for a job with one kind."""
    if unprofiled_ns.keys() == {None} and len(kinds) == 1:
        return [unprofiled_ns[None]]
    if not unprofiled_ns.keys() <= set(kinds):
        named = " and ".join(filter(None, kinds))
        raise InputError(
            f"--unprofiled-step: this job has {named} steps. Say which one a time is for, as in "
            f"{kinds[0]}=6ms."
            if named
            else "--unprofiled-step: this job has no kinds of step. Give one time, such as 120ms."
        )
    return [unprofiled_ns.get(kind) for kind in kinds]


def joined(results: Sequence[_Result], warnings: Sequence[TraceWarning] = ()) -> _Result:
    """The first kind's result, with all of them in `kinds`."""
    if len(results) == 1 and not warnings:
        return results[0]
    every = dict.fromkeys([*(each for own in results for each in own.warnings), *warnings])
    kinds = list(results) if len(results) > 1 else []
    return msgspec.structs.replace(results[0], kinds=kinds, warnings=list(every))


def read_kinds(job: Job) -> dict[str | None, Reading]:
    readings = {kind: read_job(own) for kind, own in jobs_by_kind(job).items()}
    first, *others = (own.simulation for own in readings.values())
    first.other_kinds = others
    return readings


def explain_kinds(
    readings: Mapping[str | None, Reading],
    paths: Sequence[Path],
    settings: Settings,
    links: AxisLinks,
    unprofiled_ns: Mapping[str | None, int],
) -> Explanation:
    unprofiled = for_each_kind(unprofiled_ns, list(readings))
    return joined(
        [
            explain_job(own, predict_command(paths, settings, time, kind), links, time).explanation
            for (kind, own), time in zip(readings.items(), unprofiled, strict=True)
        ]
    )


def explain_one_kind(
    job: Job,
    paths: Sequence[Path],
    settings: Settings,
    unprofiled_ns: Mapping[str | None, int],
    kind: str | None,
) -> tuple[Job, Explained]:
    """The job of that kind, or else of the first, and its explanation. No other is read."""
    jobs = jobs_by_kind(job)
    kind = kind if kind in jobs else next(iter(jobs))
    time = for_each_kind(unprofiled_ns, list(jobs))[list(jobs).index(kind)]
    command = predict_command(paths, settings, time, kind)
    return jobs[kind], explain_job(read_job(jobs[kind]), command, (), time)


def simulation_of(job: Job) -> Simulation:
    first, *others = (Simulation(build_graph(own)) for own in jobs_by_kind(job).values())
    first.other_kinds = others
    return first


def predict_kinds(simulation: Simulation, question: Question) -> Prediction:
    """A kind that cannot be replayed or changed so is left out, unless that holds for all."""
    every = [simulation, *simulation.other_kinds]
    kinds = [own.graph.source.step_kind for own in every]
    results, errors = [], {}
    unprofiled = for_each_kind(question.unprofiled_steps_ns, kinds)
    for own, kind, step_ns in zip(every, kinds, unprofiled, strict=True):
        try:
            results.append(
                prediction_of(own.with_unprofiled_step(step_ns) if step_ns else own, question)
            )
        except InputError as error:
            errors[kind] = error
    if not results:
        raise errors[kinds[0]].by_default("change_refused")
    left_out = [
        TraceWarning(Code.NOT_REPLAYED, f"{kind} steps are left out: {error}")
        for kind, error in errors.items()
    ]
    return joined(results, left_out)
