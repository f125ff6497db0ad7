"""Finds, for each move in a comparison, the stretch of the timelines that shows it.

If base and candidate call the operation equally often in a step, calls are paired by their order
and the timelines are aligned on the pair that moved furthest between exposed and hidden. Otherwise
whole steps are shown. Each side shows its median step, so the picture is not a best case.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dashboards.detail import Detail, typical
from dashboards.packing import shown
from dashboards.runs import Owner, Place, Run
from dashboards.tracks import calls_of
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.comparison import Comparison, Move
from overlaptrace.model.results import RankFigures
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION, IS_COMPUTE
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration, percent, shorten
from overlaptrace.tables.kernel_names import short_name

_MOST_MOVES = 24
_MOST_PANES = 6
_MOST_RANKS = 4
_NAME_WIDTH = 48
# Below this share of hidden time, naming the compute beside a call would mislead.
_WORTH_NAMING = 0.1


class Pane(NamedTuple):
    """What one side's timeline shows of a move."""

    side: int
    place: Place
    note: str
    beside: str | None = None
    """The label, or else the kernel, that hides most of it."""
    mostly_exposed: bool = False


class _SideMove(NamedTuple):
    side: int
    move: Move


@dataclass(frozen=True)
class MoveView:
    side: int
    move: Move
    panes: list[Pane]
    """The base, then the candidate, then other candidates; saved results have none."""
    paired: bool

    def is_kept(self, details: Sequence[Detail]) -> bool:
        return bool(self.panes) and all(details[each.side].link(each.place) for each in self.panes)

    def data(self, details: Sequence[Detail]) -> dict[str, Any]:
        beside = (pane.beside for pane in self.panes if pane.side in (0, self.side))
        return {
            "labels": [label and shown(label) for label in _labels(self.move)],
            "collectives": _collectives(self.move),
            "paired": self.paired,
            "beside": [shown(name) for name in beside if name],
            "panes": [
                {
                    "side": pane.side,
                    "link": details[pane.side].link(pane.place),
                    "note": shown(pane.note),
                    "exposed": pane.mostly_exposed,
                }
                for pane in self.panes
            ],
        }


class _Loaded(NamedTuple):
    timeline: Timeline
    calls: pl.DataFrame
    steps: list[int]


def _labels(move: Move) -> list[str | None]:
    return list(dict.fromkeys(move.candidate_labels + move.base_labels))


def _collectives(move: Move) -> list[str | None]:
    return list(dict.fromkeys(move.base_collectives + move.candidate_collectives))


def move_views(runs: Sequence[Run], comparison: Comparison, skip_steps: int) -> list[MoveView]:
    """The page opens on the first."""
    traced = [side for side, run in enumerate(runs) if run.job]
    if not traced:
        return []
    changes = _in_order_shown(comparison)[:_MOST_MOVES]
    by_rank = [grouped(run.analysis.ranks, lambda entry: entry.rank) for run in runs]
    ranks: list[int] = []
    for change in changes:
        # Each further rank costs a read of every side.
        among = ranks if len(set(ranks)) >= _MOST_RANKS else list(by_rank[0])
        ranks.append(_clearest_rank(change.move, by_rank[0], by_rank[change.side], among))
    moves = {}
    for rank, positions in grouped(range(len(changes)), ranks.__getitem__).items():
        loaded: dict[int, _Loaded] = {}
        for position in positions:
            stack = dict.fromkeys([0, changes[position].side, *traced])
            loaded = {
                side: loaded.get(side) or _load(runs[side], by_rank[side].get(rank), skip_steps)
                for side in [side for side in stack if side in traced][:_MOST_PANES]
            }
            moves[position] = _view(changes[position], loaded)
    return [moves[position] for position in sorted(moves)]


def _in_order_shown(comparison: Comparison) -> list[_SideMove]:
    """Largest first, but led by the one that does most to explain the least exposed candidate."""
    results = dict(enumerate(comparison.candidates, 1))
    moves = [_SideMove(side, move) for side, result in results.items() for move in result.moves]
    judged = [side for side, result in results.items() if result.verdict]
    best = min(judged or results, key=lambda side: results[side].candidate.typical.exposed_ns)
    worse = results[best].candidate.typical.exposed_ns > comparison.base.typical.exposed_ns
    worse |= results[best].verdict == "regression" and len(results) == 1
    own = [each for each in moves if each.side == best]
    first = (max if worse else min)(own, key=lambda each: each.move.change_ns, default=None)
    return sorted(moves, key=lambda each: (each is not first, -abs(each.move.change_ns)))


def _direction(move: Move) -> int:
    return 1 if move.change_ns > 0 else -1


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
        return _direction(move) * (after - before)

    shared = [rank for rank in among if rank in base and rank in candidate]
    return max(shared, key=change, default=min(among))


def _load(run: Run, entries: list[RankFigures] | None, skip_steps: int) -> _Loaded:
    entry = typical(entries or run.analysis.ranks)
    ((timeline, _),) = run.timelines([Owner.of(entry)])
    steps = [step.step for step in entry.steps[skip_steps:] or entry.steps]
    return _Loaded(timeline, calls_of(timeline).filter(pl.col("step").is_in(steps)), steps)


def _view(change: _SideMove, loaded: dict[int, _Loaded]) -> MoveView:
    calls = {each: _calls_in_usual_steps(own.calls, change.move) for each, own in loaded.items()}
    # Hidden time counts too: a call that slid under compute says more than one that got shorter.
    balance = (2 * pl.col("exposed_ns") - DURATION).median().alias("balance")
    medians = {
        each: own.group_by("order").agg(balance).sort("order")["balance"]
        for each, own in calls.items()
    }
    before, after = medians.get(0), medians.get(change.side)
    if before is None or after is None or not 0 < len(before) == len(after):
        panes = [_step_pane(each, loaded[each], calls[each]) for each in loaded]
        return MoveView(*change, panes, paired=False)
    order = int(np.argmax((after - before).to_numpy() * _direction(change.move)))
    return MoveView(*change, list(_call_panes(loaded, calls, order, len(before))), paired=True)


def _calls_in_usual_steps(calls: pl.DataFrame, move: Move) -> pl.DataFrame:
    """The operation's calls with their `order`, in the steps that make the usual number."""
    own = calls.filter(
        pl.col(column).is_in(pl.Series(values, dtype=pl.String).implode(), nulls_equal=True)
        for column, values in (("label", _labels(move)), ("collective", _collectives(move)))
    ).with_columns(order=pl.int_range(pl.len()).over("step"), count=pl.len().over("step"))
    return own.filter(pl.col("count") == pl.col("count").mode().max())


def _call_panes(
    loaded: dict[int, _Loaded], calls: dict[int, pl.DataFrame], order: int, count: int
) -> Iterator[Pane]:
    """A third side with another number of calls has no counterpart to show."""
    for side, own in calls.items():
        if own["count"].first() == count:
            alike = own.filter(order=order).sort("exposed_ns", "step")
            call = alike[(alike.height - 1) // 2]
            step, start, end = call.select("step", "start_ns", "end_ns").row(0)
            timeline = loaded[side].timeline
            yield _pane(side, Place(Owner.of(timeline), step, start, end), timeline, call, "")


def _step_pane(side: int, loaded: _Loaded, calls: pl.DataFrame) -> Pane:
    totals = (
        (loaded.calls if calls.is_empty() else calls).group_by("step").agg(pl.sum("exposed_ns"))
    )
    steps = totals.sort("exposed_ns", "step")["step"].to_list() or loaded.steps
    step = steps[(len(steps) - 1) // 2]
    start, end = loaded.timeline.steps.filter(step=step).select("start_ns", "end_ns").row(0)
    place = Place(Owner.of(loaded.timeline), step, start, end)
    own = calls.filter(step=step)
    if own.is_empty():
        return Pane(side, place, "no such call")
    return _pane(side, place, loaded.timeline, own, f"{count_of(own.height, 'call')}, ")


def _pane(side: int, place: Place, timeline: Timeline, calls: pl.DataFrame, lead: str) -> Pane:
    busy = Spans.of_rows(calls)
    hidden = (busy & timeline.compute).length / max(busy.length, 1)
    exposed = duration(int(calls["exposed_ns"].sum()))
    note = f"{lead}{exposed} of {duration(busy.length)} exposed"
    if hidden < _WORTH_NAMING:
        return Pane(side, place, note, mostly_exposed=True)
    beside = _compute_beside(timeline, busy)
    note += (
        f"; {percent(100 * hidden, decimals=0)} hidden, mainly by {shorten(beside, _NAME_WIDTH)}"
    )
    return Pane(side, place, note, beside, mostly_exposed=hidden < 0.5)


def _compute_beside(timeline: Timeline, busy: Spans) -> str:
    rows = timeline.rows.select("start_ns", "end_ns", "kind", "label", "name").filter(IS_COMPUTE)
    shared = busy.covered(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy())
    label, name, _ = (
        rows.with_columns(shared=shared, name=pl.when(pl.col("label").is_null()).then("name"))
        .group_by("label", "name")
        .agg(pl.sum("shared"))
        .sort("shared", "label", "name")
        .row(-1)
    )
    return str(label or short_name(name or ""))
