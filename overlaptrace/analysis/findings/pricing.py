"""Turns patterns into findings: each change is replayed, and they are ranked by what it gains."""

import shlex
from collections.abc import Collection, Iterable, Sequence

import polars as pl

from overlaptrace.analysis.assumptions import of_change
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.frameworks import remedy_for
from overlaptrace.analysis.findings.pattern import Pattern
from overlaptrace.analysis.graph.critical_path import critical_path
from overlaptrace.analysis.graph.draft import Change
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.analysis.graph.simulation import Outcome, Simulation
from overlaptrace.analysis.overlap.exposure import label_family, locate
from overlaptrace.model.explanation import Finding
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import percent, shorten

_EVIDENCE_KEPT = 3
# Shares of the step. A smaller gain is lost in the noise between launches, and a pattern that
# gains nothing is worth mentioning only if it is large enough to tempt someone.
_LEAST_GAIN = 0.01
_LEAST_STAKE_WITHOUT_GAIN = 0.05


def priced(
    patterns: Iterable[Pattern],
    context: Context,
    step_ns: int,
    frameworks: Collection[str],
    predict_command: Sequence[str],
) -> list[tuple[Finding, Change | None]]:
    """The findings worth reporting, the largest gain first, each with the change it replayed."""
    found = [
        (finding, pattern.change if finding.change else None)
        for pattern in patterns
        if (finding := _finding(pattern, context, step_ns, frameworks, predict_command))
    ]
    return sorted(found, key=lambda pair: (-pair[0].predicted_gain_ns, pair[0].code))


def _finding(
    pattern: Pattern,
    context: Context,
    step_ns: int,
    frameworks: Collection[str],
    predict_command: Sequence[str],
) -> Finding | None:
    stake = int(pattern.places["stake_ns"].sum())
    per_step = round(stake / context.rank_steps)
    bound = max(per_step, pattern.bound_ns or 0)
    if bound <= _LEAST_GAIN * step_ns:
        return None
    outcome, assumptions = _replayed(pattern, context.simulation)
    gain = bound if outcome is None else outcome.gain_ns
    gains_nothing = gain <= _LEAST_GAIN * step_ns
    if gains_nothing and per_step <= _LEAST_STAKE_WITHOUT_GAIN * step_ns:
        return None
    arguments = pattern.change.arguments if pattern.change and outcome else None
    text = pattern.message
    evidence = pattern.places.sort(-pl.col("stake_ns"), "launch", "rank", "start_ns")
    return Finding(
        code=pattern.code,
        message=text[0].upper() + text[1:] if pattern.proven else f"Candidate: {text}",
        remedy=remedy_for(pattern.remedy_code or pattern.code, frameworks, pattern.axis),
        candidate=not pattern.proven,
        at_stake_ns=stake,
        at_stake_per_step_ns=per_step,
        predicted_gain_ns=gain,
        gain_range_ns=outcome.gain_range_ns if outcome else (0, gain),
        gain_is_bound=outcome is None or outcome.is_bound,
        limit=_limit(outcome.replay) if outcome and gains_nothing else None,
        assumptions=assumptions,
        change=arguments or [],
        command=shlex.join([*predict_command, *arguments]) if arguments else None,
        axis=pattern.axis,
        ranks=list(pattern.ranks),
        evidence=[
            locate(context.owners[launch, rank, device], start, end, kernels)
            for launch, rank, device, start, end, _, kernels in evidence.head(
                _EVIDENCE_KEPT
            ).iter_rows()
        ],
    )


def _replayed(pattern: Pattern, simulation: Simulation) -> tuple[Outcome | None, list[str]]:
    """The outcome and what it assumes, or else why there is none."""
    if pattern.change is None:
        return None, ["No change of the graph expresses this, so the gain is only a bound."]
    if simulation.refusal is not None:
        return None, ["The trace cannot be replayed, so the gain is only a bound."]
    try:
        outcome = simulation.outcome([pattern.change])
    except InputError as error:
        return None, [f"The gain is only a bound, as the change cannot be replayed: {error}"]
    return outcome, of_change(simulation, outcome)


def _limit(replay: Replay) -> str:
    """What holds the largest part of the critical path once the change is made."""
    path = critical_path(replay).filter(pl.col("kind") != "latency")
    total = int(path["time_ns"].sum())
    kind = path.group_by("kind").agg(pl.sum("time_ns")).sort("time_ns", "kind")["kind"][-1]
    own = path.filter(kind=kind)

    def most(column: str) -> object:
        top, time = own.group_by(column).agg(pl.sum("time_ns")).sort("time_ns", column).row(-1)
        return top if 2 * time > own["time_ns"].sum() else None

    what = {"host": "the host", "transfer": f"{most('collective') or 'collective'} transfers"}
    text = what.get(kind, "copies" if kind == "copy" else kind)
    if kind == "host" and (label := most("label")):
        text += f" in {shorten(label_family(str(label)) or '', 50)}"
    if (
        replay.program.ranks["rank"].n_unique() > 1
        and kind != "transfer"
        and (rank := most("rank")) is not None
    ):
        text += f" on rank {rank}"
    share = percent(100 * int(own["time_ns"].sum()) / total, decimals=0)
    return f"{text}, with {share} of the critical path"
