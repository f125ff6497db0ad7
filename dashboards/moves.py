"""Finds, for each operation whose exposed time changed, the stretch that shows the change.

If base and candidate call the operation equally often in a step, calls are paired by their order
and the timelines are aligned on the pair that moved furthest between exposed and hidden. Otherwise
whole steps are shown. Each side shows its median step, so the picture is not a best case.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dashboards.changes import Change, ranked_changes
from dashboards.detail import Detail, typical
from dashboards.packing import shown
from dashboards.runs import Owner, Place, Run
from dashboards.tracks import calls_of
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.comparison import Comparison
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


@dataclass(frozen=True)
class Move:
    change: Change
    panes: list[Pane]
    """The base, then the candidate, then other candidates; saved results have none."""
    paired: bool

    @property
    def turn(self) -> str:
        """How the operation's company changed, if it went from exposed to hidden or back."""
        if [pane.side for pane in self.panes[:2]] != [0, self.change.side]:
            return ""
        before, after = self.panes[:2]
        if before.mostly_exposed and after.beside and not after.mostly_exposed:
            return f"now overlaps {self._compute_name(after.beside)}"
        if after.mostly_exposed and before.beside and not before.mostly_exposed:
            return f"no longer overlaps {self._compute_name(before.beside)}"
        return ""

    def _compute_name(self, beside: str) -> str:
        return "its own compute" if beside == self.change.label else shorten(beside, _NAME_WIDTH)

    def is_kept(self, details: Sequence[Detail]) -> bool:
        return bool(self.panes) and all(details[each.side].link(each.place) for each in self.panes)

    def data(self, details: Sequence[Detail]) -> dict[str, Any]:
        beside = (pane.beside for pane in self.panes if pane.side in (0, self.change.side))
        return {
            "label": self.change.label and shown(self.change.label),
            "collectives": self.change.collectives,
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


def find_moves(runs: Sequence[Run], comparison: Comparison, skip_steps: int) -> list[Move]:
    """The page opens on the first."""
    traced = [side for side, run in enumerate(runs) if run.job]
    if not traced:
        return []
    changes = ranked_changes([run.analysis for run in runs], comparison)[:_MOST_MOVES]
    by_rank = [grouped(run.analysis.ranks, lambda entry: entry.rank) for run in runs]
    ranks: list[int] = []
    for change in changes:
        # Each further rank costs a read of every side.
        among = ranks if len(set(ranks)) >= _MOST_RANKS else list(by_rank[0])
        ranks.append(change.clearest_rank(by_rank[0], by_rank[change.side], among))
    moves = {}
    for rank, positions in grouped(range(len(changes)), ranks.__getitem__).items():
        loaded: dict[int, _Loaded] = {}
        for position in positions:
            stack = dict.fromkeys([0, changes[position].side, *traced])
            loaded = {
                side: loaded.get(side) or _load(runs[side], by_rank[side].get(rank), skip_steps)
                for side in [side for side in stack if side in traced][:_MOST_PANES]
            }
            moves[position] = _move(changes[position], loaded)
    return [moves[position] for position in sorted(moves)]


def _load(run: Run, entries: list[RankFigures] | None, skip_steps: int) -> _Loaded:
    entry = typical(entries or run.analysis.ranks)
    ((timeline, _),) = run.timelines([Owner.of(entry)])
    steps = [step.step for step in entry.steps[skip_steps:] or entry.steps]
    return _Loaded(timeline, calls_of(timeline).filter(pl.col("step").is_in(steps)), steps)


def _move(change: Change, loaded: dict[int, _Loaded]) -> Move:
    calls = {each: _calls_in_usual_steps(own.calls, change) for each, own in loaded.items()}
    # Hidden time counts too: a call that slid under compute says more than one that got shorter.
    balance = (2 * pl.col("exposed_ns") - DURATION).median().alias("balance")
    medians = {
        each: own.group_by("order").agg(balance).sort("order")["balance"]
        for each, own in calls.items()
    }
    before, after = medians.get(0), medians.get(change.side)
    if before is None or after is None or not 0 < len(before) == len(after):
        panes = [_step_pane(each, loaded[each], calls[each]) for each in loaded]
        return Move(change, panes, paired=False)
    order = int(np.argmax((after - before).to_numpy() * change.direction))
    return Move(change, list(_call_panes(loaded, calls, order, len(before))), paired=True)


def _calls_in_usual_steps(calls: pl.DataFrame, change: Change) -> pl.DataFrame:
    """The operation's calls with their `order`, in the steps that make the usual number."""
    own = calls.filter(
        pl.col("label").eq_missing(change.label),
        pl.any_horizontal(pl.col("collective").eq_missing(each) for each in change.collectives),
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
