"""Finds, for each move that the gate reports, a call or a step on each side that shows it.

A move is a mean over ranks and steps, so a single call can contradict it. Only an example that
agrees with the move's headline is shown, and among those one near the median, not a best case.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dashboards.detail import Detail
from dashboards.packing import shown
from dashboards.ranks import median_exposed
from dashboards.runs import Owner, Place, Run, Scene
from overlaptrace.analysis.overlap.operations import cover_names
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.comparison import Comparison, Move
from overlaptrace.model.results import RankFigures
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION
from overlaptrace.regression.differences.moves import NEXT_TO_NONE
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration, percent, shorten

_MOST_MOVES = 24
_MOST_PANES = 6
_MOST_RANKS = 4
_MOST_STEPS_TRIED = 15
_NAME_WIDTH = 48


class Sample(NamedTuple):
    """One call of an operation, or all its calls in one step."""

    step: int
    calls: int
    start_ns: int
    end_ns: int
    time_ns: int
    exposed_ns: int
    hidden_ns: int
    under_ns: int
    """Hidden by the compute that the move names."""


class Pane(NamedTuple):
    side: int
    owner: Owner
    sample: Sample


@dataclass(frozen=True)
class Example:
    side: int
    move: Move
    panes: list[Pane]
    """The base, then the candidate, then other candidates. Empty if nothing shows the move."""
    paired: bool = False
    """Whether each pane is about one call, and not a whole step."""

    def scene(self, pane: Pane) -> Scene:
        mark = Place(pane.owner, pane.sample.start_ns, pane.sample.end_ns)
        return Scene((pane.owner,), pane.sample.step, mark)

    def is_kept(self, details: Sequence[Detail]) -> bool:
        return all(details[each.side].link(self.scene(each)) for each in self.panes)

    def note(self, sample: Sample) -> str:
        if not sample.calls:
            return "no such call"
        lead = "" if self.paired else f"{count_of(sample.calls, 'call')}, "
        note = f"{lead}{duration(sample.exposed_ns)} of {duration(sample.time_ns)} exposed"
        hidden, under = (
            percent(100 * each / max(sample.time_ns, 1), decimals=0)
            for each in (sample.hidden_ns, sample.under_ns)
        )
        if not sample.hidden_ns:
            return note
        by = f", {under} by {shorten(self.move.compute, _NAME_WIDTH)}" if self.move.compute else ""
        return f"{note}; {hidden} hidden{by}"

    def data(self, details: Sequence[Detail]) -> dict[str, Any]:
        return {
            "labels": [label and shown(label) for label in _labels(self.move)],
            "collectives": _collectives(self.move),
            "paired": self.paired,
            "beside": self.move.compute and shown(self.move.compute),
            "panes": [
                {
                    "side": pane.side,
                    "link": details[pane.side].link(self.scene(pane)),
                    "note": shown(self.note(pane.sample)),
                    "exposed": 2 * pane.sample.exposed_ns > pane.sample.time_ns,
                }
                for pane in self.panes
            ],
        }


class _Loaded(NamedTuple):
    timeline: Timeline
    steps: list[int]


def _labels(move: Move) -> list[str | None]:
    return list(dict.fromkeys(move.candidate_labels + move.base_labels))


def _collectives(move: Move) -> list[str | None]:
    return list(dict.fromkeys(move.base_collectives + move.candidate_collectives))


def find_examples(runs: Sequence[Run], comparison: Comparison, skip_steps: int) -> list[Example]:
    """The page opens on the first that has panes."""
    traced = [side for side, run in enumerate(runs) if run.job]
    if not traced:
        return []
    moves = _in_order_shown(comparison)[:_MOST_MOVES]
    by_rank = [grouped(run.analysis.ranks, lambda entry: entry.rank) for run in runs]
    ranks: list[int] = []
    for side, move in moves:
        # Each further rank costs a read of every side.
        among = ranks if len(set(ranks)) >= _MOST_RANKS else list(by_rank[0])
        ranks.append(_clearest_rank(move, by_rank[0], by_rank[side], among))
    examples = {}
    for rank, positions in grouped(range(len(moves)), ranks.__getitem__).items():
        loaded: dict[int, _Loaded] = {}
        for position in positions:
            stack = dict.fromkeys([0, moves[position][0], *traced])
            loaded = {
                side: loaded.get(side) or _load(runs[side], by_rank[side].get(rank), skip_steps)
                for side in [side for side in stack if side in traced][:_MOST_PANES]
            }
            examples[position] = _example(*moves[position], loaded)
    return [examples[position] for position in sorted(examples)]


def _in_order_shown(comparison: Comparison) -> list[tuple[int, Move]]:
    """Largest first, but led by the one that does most to explain the least exposed candidate."""
    results = dict(enumerate(comparison.candidates, 1))
    moves = [(side, move) for side, result in results.items() for move in result.moves]
    judged = [side for side, result in results.items() if result.verdict]
    best = min(judged or results, key=lambda side: results[side].candidate.typical.exposed_ns)
    worse = results[best].candidate.typical.exposed_ns > comparison.base.typical.exposed_ns
    worse |= results[best].verdict == "regression" and len(results) == 1
    first = (max if worse else min)(results[best].moves, key=lambda m: m.change_ns, default=None)
    return sorted(moves, key=lambda each: (each[1] is not first, -abs(each[1].change_ns)))


def _clearest_rank(
    move: Move,
    base: Mapping[int, list[RankFigures]],
    candidate: Mapping[int, list[RankFigures]],
    among: Collection[int],
) -> int:
    """The rank on which it changed most, of those in `among` that both sides recorded."""
    labels, collectives = set(_labels(move)), _collectives(move)

    def exposed(entry: RankFigures) -> float:
        own = (op for op in entry.operations if op.label in labels and op.collective in collectives)
        return sum(op.exposed_ns for op in own) / len(entry.steps)

    def change(rank: int) -> float:
        before, after = (fmean(map(exposed, side[rank])) for side in (base, candidate))
        return move.change_ns * (after - before)

    shared = [rank for rank in among if rank in base and rank in candidate]
    return max(shared, key=change, default=min(among))


def _load(run: Run, entries: list[RankFigures] | None, skip_steps: int) -> _Loaded:
    entry = median_exposed(entries or run.analysis.ranks)
    ((timeline, _),) = run.timelines([Owner.of(entry)])
    return _Loaded(timeline, [step.step for step in entry.steps[skip_steps:] or entry.steps])


def _agrees(move: Move, before: Sample, after: Sample) -> bool:
    """Whether all that the move's headline says is true of these two."""
    overlaps = {
        None: True,
        "began": before.under_ns < NEXT_TO_NONE * after.under_ns,
        "more": after.under_ns > before.under_ns,
        "less": after.under_ns < before.under_ns,
        "ended": before.under_ns > 0
        and after.hidden_ns <= NEXT_TO_NONE * min(before.hidden_ns, after.time_ns),
    }
    same_way = np.sign(after.exposed_ns - before.exposed_ns) == np.sign(move.change_ns)
    return bool(same_way) and overlaps[move.overlap]


def _example(side: int, move: Move, loaded: dict[int, _Loaded]) -> Example:
    calls = {each: _calls(own, move) for each, own in loaded.items()}
    steps = {each: _steps(calls[each], own) for each, own in loaded.items()}

    def example(samples: Mapping[int, Sample], paired: bool = False) -> Example:
        panes = [Pane(each, Owner.of(loaded[each].timeline), own) for each, own in samples.items()]
        return Example(side, move, panes, paired)

    medians = {each: own[0] for each, own in steps.items()}
    if not {0, side} <= loaded.keys():  # A saved result has no call that could disagree.
        return example(medians)
    usual = {each: list(_median_calls(own)) for each, own in calls.items()}
    if len(usual[0]) == len(usual[side]):
        pairs = enumerate(zip(usual[0], usual[side], strict=True))
        # Hidden time counts too: a call that slid under compute says more than one that shrank.
        moved = {
            order: move.change_ns
            * (new.exposed_ns - new.hidden_ns - old.exposed_ns + old.hidden_ns)
            for order, (old, new) in pairs
            if _agrees(move, old, new)
        }
        if moved:
            order, count = max(moved, key=moved.__getitem__), len(usual[0])
            return example({k: own[order] for k, own in usual.items() if len(own) == count}, True)
    for (_, old), (_, new) in sorted(
        product(enumerate(steps[0]), enumerate(steps[side])), key=lambda two: two[0][0] + two[1][0]
    ):
        if _agrees(move, old, new):
            return example(medians | {0: old, side: new})
    return example({})


def _calls(loaded: _Loaded, move: Move) -> pl.DataFrame:
    """The operation's calls in order, with the fields of a `Sample`."""
    timeline = loaded.timeline
    rows = timeline.comm_rows.with_columns(exposed_ns=timeline.exposed_by_row).filter(
        pl.col(column).is_in(pl.Series(values, dtype=dtype).implode(), nulls_equal=True)
        for column, values, dtype in (
            ("label", _labels(move), pl.String),
            ("collective", _collectives(move), pl.String),
            ("step", loaded.steps, pl.Int64),
        )
    )
    edges = rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy()
    return rows.with_columns(
        calls=pl.lit(1),
        time_ns=DURATION,
        hidden_ns=pl.Series(timeline.compute.covered(*edges)),
        under_ns=pl.Series(_compute_named(timeline, move.compute).covered(*edges)),
    ).select(Sample._fields)


def _compute_named(timeline: Timeline, name: str | None) -> Spans:
    rows = np.flatnonzero(timeline.is_compute)
    names, codes = cover_names(timeline, rows)
    return timeline.spans(rows[np.array([each == name for each in names])[codes]])


def _median_calls(calls: pl.DataFrame) -> Iterator[Sample]:
    """For each place in a step with the usual number of calls, that of median exposed time."""
    own = calls.with_columns(order=pl.int_range(pl.len()).over("step"), count=pl.len().over("step"))
    median = pl.int_range(pl.len()).over("order") == (pl.len().over("order") - 1) // 2
    usual = own.filter(pl.col("count") == pl.col("count").mode().max())
    rows = usual.sort("order", "exposed_ns", "step").filter(median).select(Sample._fields)
    return map(Sample._make, rows.iter_rows())


def _steps(calls: pl.DataFrame, loaded: _Loaded) -> list[Sample]:
    """The steps that make such calls, the nearest to the median first; or else one without."""
    worst = pl.col("start_ns", "end_ns").get(pl.col("exposed_ns").arg_max())
    sums = calls.group_by("step").agg(worst, pl.exclude("start_ns", "end_ns").sum())
    if sums.is_empty():
        step = loaded.steps[(len(loaded.steps) - 1) // 2]
        start, end = loaded.timeline.steps.filter(step=step).select("start_ns", "end_ns").row(0)
        return [Sample(step, 0, start, end, 0, 0, 0, 0)]
    distance = (pl.int_range(pl.len()) - (pl.len() - 1) // 2).abs()
    ranked = sums.sort("exposed_ns", "step").sort(distance, maintain_order=True)
    return list(map(Sample._make, ranked.head(_MOST_STEPS_TRIED).select(Sample._fields).rows()))
