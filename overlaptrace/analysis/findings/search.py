"""Replays each edit of what holds the step, and ranks them by what they gain.

Several edits may be about the same time. It goes to the one that gains most, and the others are
left out. So a symptom gives way to its cause, and the findings together hold no more than the step.
"""

import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.assumptions import of_change
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.frameworks import remedy_for
from overlaptrace.analysis.findings.pattern import Pattern
from overlaptrace.analysis.graph.critical_path import critical_path
from overlaptrace.analysis.graph.draft import Change
from overlaptrace.analysis.graph.edges import Floats
from overlaptrace.analysis.graph.replay import Replay
from overlaptrace.analysis.overlap.exposure import label_family, locate
from overlaptrace.model.explanation import Finding
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import percent, shorten

# Of a pattern's time. With less of it left, an earlier finding is about the same thing.
_FREE = 0.75


@dataclass(frozen=True)
class _Price:
    gain_ns: int
    range_ns: tuple[int, int]
    is_bound: bool
    assumptions: list[str]
    change: Change | None = None
    limit: str | None = None


def search(
    patterns: Iterable[Pattern],
    context: Context,
    frameworks: Collection[str],
    predict_command: Sequence[str],
) -> list[tuple[Finding, Change | None]]:
    """The findings, the largest gain first, each with the change that was replayed for it."""
    book, found = _Book(context), list[tuple[Pattern, _Price, int]]()
    specific, general, in_vain = list[tuple[Pattern, _Price]](), list[Pattern](), []
    for pattern in filter(book.holds_the_step, patterns):
        if pattern.is_general:
            general.append(pattern)
        else:  # At once, to go on from a replay that found the pattern.
            specific.append((pattern, _price(pattern, book)))
    for is_general in (False, True):
        still_free = ((each, _price(each, book)) for each in general if book.is_free(each))
        tried = list(still_free) if is_general else specific
        # What the trace proves has the first claim, since a guess can always promise more.
        for pattern, price in sorted(tried, key=lambda own: (not own[0].proven, -own[1].gain_ns)):
            if price.gain_ns <= context.least_gain_ns:
                in_vain += [(pattern, price)] * (not is_general)
            # What may as well lose as much as it gains is no advice.
            elif book.is_free(pattern) and price.gain_ns > -price.range_ns[0]:
                found.append((pattern, price, book.take(pattern)))
    for pattern, price in in_vain:
        if price.limit and book.is_free(pattern):
            found.append((pattern, price, book.take(pattern)))
    found.sort(key=lambda each: (-each[1].gain_ns, each[0].code))
    return [
        (_finding(*each, context, frameworks, predict_command), each[1].change) for each in found
    ]


class _Book:
    """Keeps track of which lines of the ledger the findings so far hold."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._times = context.ledger["time_ns"].to_numpy()
        self._left = self._times.copy()

    def is_free(self, pattern: Pattern) -> bool:
        return bool(self._left[pattern.lines].sum() >= _FREE * self._times[pattern.lines].sum())

    def is_tempting(self, pattern: Pattern) -> bool:
        return self.context.is_tempting(int(self._times[pattern.lines].sum()))

    def take(self, pattern: Pattern) -> int:
        lines = np.unique(pattern.lines)
        held, self._left[lines] = int(self._left[lines].sum()), 0
        return held

    def holds_the_step(self, pattern: Pattern) -> bool:
        """Whether it leaves a device without compute, or lies on the critical path."""
        least = self.context.least_gain_ns
        return self.bound_ns(pattern) > least or self._on_the_path[pattern.lines].sum() > least

    def bound_ns(self, pattern: Pattern) -> int:
        """What the device that has most of these lines could gain in a step."""
        if pattern.bound_ns is not None:
            return pattern.bound_ns
        context = self.context
        lines = context.ledger[pattern.lines.unique()]
        return round(context.most_on_a_device(lines) / context.rank_steps)

    @cached_property
    def _on_the_path(self) -> Floats:
        """For each line, what its transfer adds to the typical step."""
        context, times = self.context, np.zeros(len(self._times))
        if context.simulation.refusal is None:
            path = critical_path(context.simulation.base).filter(kind="transfer")
            own = context.calls.join(path.select("row", "step_time_ns"), on="row")
            np.add.at(times, own["line"].to_numpy(), own["step_time_ns"].to_numpy())
        return times


def _price(pattern: Pattern, book: _Book) -> _Price:
    """By a replay. Where there can be none, the time that the pattern holds is a bound."""
    simulation = book.context.simulation
    if pattern.change is None:
        why = "No change of the graph expresses this, so the gain is only a bound."
    elif simulation.refusal is not None:
        why = "The trace cannot be replayed, so the gain is only a bound."
    else:
        try:
            outcome = simulation.outcome([change := pattern.change()])
        except InputError as error:
            why = f"The gain is only a bound, as the change cannot be replayed: {error}"
        else:
            is_told = outcome.gain_ns <= book.context.least_gain_ns and book.is_tempting(pattern)
            return _Price(
                *(outcome.gain_ns, outcome.gain_range_ns, outcome.is_bound),
                of_change(simulation, outcome),
                change,
                _limit(outcome.replay) if is_told else None,
            )
    bound = min(book.bound_ns(pattern), book.context.step_ns)
    return _Price(bound, (0, bound), True, [why])


def _finding(
    pattern: Pattern,
    price: _Price,
    held_ns: int,
    context: Context,
    frameworks: Collection[str],
    predict_command: Sequence[str],
) -> Finding:
    text, arguments = pattern.message, price.change.arguments if price.change else []
    return Finding(
        code=pattern.code,
        message=text[0].upper() + text[1:] if pattern.proven else f"Candidate: {text}",
        remedy=remedy_for(pattern.remedy or pattern.code, frameworks, pattern.axis, pattern.values),
        candidate=not pattern.proven,
        at_stake_ns=held_ns,
        at_stake_per_step_ns=round(held_ns / context.rank_steps),
        predicted_gain_ns=price.gain_ns,
        gain_range_ns=price.range_ns,
        gain_is_bound=price.is_bound,
        limit=price.limit,
        assumptions=price.assumptions,
        change=arguments,
        command=shlex.join([*predict_command, *arguments]) if arguments else None,
        axis=pattern.axis,
        ranks=list(pattern.ranks),
        evidence=[
            locate(context.owners[launch, rank, device], *place)
            for launch, rank, device, *place in pattern.places.iter_rows()
        ],
    )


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
