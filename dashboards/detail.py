"""Decides which ranks and stretches keep their timeline, so that the file's size is bounded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dashboards.runs import Owner, Place, Run
from dashboards.tracks import Track, encode_track
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.results import Figures, RankFigures
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION

_F = TypeVar("_F", bound=Figures)

# Each rank costs a read, so ranks that nothing links to are kept only up to the lower number.
_MOST_TRACKS = 32
_USUAL_TRACKS = 16
_LEAST_TRACK_BYTES = 20_000
_FEATURED_WEIGHT = 4
_USUAL_ROW_BYTES = 10


@dataclass(frozen=True)
class Detail:
    """The timelines that a page holds for one side."""

    tracks: dict[Owner, Track]
    roles: dict[Owner, str]
    opening: Owner | None

    def link(self, place: Place) -> dict[str, int | None] | None:
        """Where the page finds `place`; None if its detail was not kept."""
        track = self.tracks.get(place.owner)
        if track is None or not track.holds(place.start_ns, place.end_ns):
            return None
        return {
            "track": list(self.tracks).index(place.owner),
            "step": place.step,
            "start": place.start_ns - track.origin_ns,
            "end": place.end_ns - track.origin_ns,
        }


def most_exposed(figures: Sequence[_F]) -> _F:
    return max(figures, key=lambda each: each.exposed_ns)


def typical(figures: Sequence[_F]) -> _F:
    """The one with the median exposed time, of those that communicate."""
    active = [each for each in figures if each.comm_ns] or figures
    return sorted(active, key=lambda each: each.exposed_ns)[(len(active) - 1) // 2]


def keep_detail(run: Run, places: Sequence[Place], most_bytes: int) -> Detail:
    """Packs the worst and typical ranks, those that `places` point at, and others that fit."""
    if run.job is None:
        return Detail({}, {}, None)
    entries = {Owner.of(entry): entry for entry in run.analysis.ranks}
    roles = _roles(run.analysis.ranks, run.analysis.summary.worst_rank)
    room = max(most_bytes // _LEAST_TRACK_BYTES, len(roles) + 1)
    linked = list(dict.fromkeys([*roles, *(place.owner for place in places)]))
    count = min(max(len(linked), _USUAL_TRACKS), _MOST_TRACKS, room)
    chosen = list(dict.fromkeys([*linked, *entries]))[:count]
    weights = {owner: _FEATURED_WEIGHT if owner in roles else 1 for owner in chosen}
    opening, tracks = chosen[0], {}
    for timeline, stream_names in run.timelines(chosen):
        owner = Owner.of(timeline)
        # What a small rank leaves unused goes to those after it.
        share = most_bytes * weights[owner] // sum(weights.values())
        own = [place for place in places if place.owner == owner]
        tracks[owner] = _fitted(timeline, stream_names, entries[owner], own, share)
        most_bytes -= len(tracks[owner].packed)
        del weights[owner]
    return Detail(tracks, roles if len(entries) > 1 else {}, opening)


def _roles(entries: Sequence[RankFigures], worst_rank: int | None) -> dict[Owner, str]:
    roles = {Owner.of(most_exposed(entries)): "most exposed"} if worst_rank is not None else {}
    if of_worst := [entry for entry in entries if entry.rank == worst_rank and entry.comm_ns]:
        lowest = min(of_worst, key=lambda entry: entry.overlap_pct or 0)
        roles.setdefault(Owner.of(lowest), "lowest overlap")
    roles.setdefault(Owner.of(typical(entries)), "typical")
    return roles


def _fitted(
    timeline: Timeline,
    stream_names: dict[int, str],
    entry: RankFigures,
    places: Sequence[Place],
    most_bytes: int,
) -> Track:
    notes = {typical(entry.steps).step: "typical"}
    if entry.comm_ns:
        notes.setdefault(most_exposed(entry.steps).step, "most exposed")
    most_rows = max(most_bytes, 0) // _USUAL_ROW_BYTES
    while True:
        whole = timeline.rows.height <= most_rows
        kept = None if whole else _kept_stretches(timeline, list(notes), places, most_rows)
        track = encode_track(timeline, stream_names, entry, notes, kept)
        if len(track.packed) <= most_bytes or not most_rows:
            return track
        # Many distinct names make rows dearer than usual.
        fitting = max(most_bytes, 0) / len(track.packed)
        most_rows = int(min(most_rows, timeline.rows.height) * min(0.9 * fitting, 0.8))


class _Selection:
    """Stretches of a timeline, with a count of the rows that begin in them."""

    def __init__(self, timeline: Timeline, most_rows: int) -> None:
        self._starts = np.sort(timeline.rows["start_ns"].to_numpy())
        self._taken = np.zeros(len(self._starts), bool)
        self._stretches: list[tuple[int, int]] = []
        self.room = most_rows

    def add(self, start: int, end: int) -> bool:
        """Takes the stretch if all of it fits."""
        first, last = np.searchsorted(self._starts, [start, end])
        cost = int(np.count_nonzero(~self._taken[first:last]))
        if cost > self.room:
            return False
        self._taken[first:last] = True
        self.room -= cost
        self._stretches.append((start, end))
        return True

    def add_around(self, start: int, end: int, rows: int) -> None:
        """Takes about `rows` rows: the stretch or its beginning, and what lies either side."""
        first, last = map(int, np.searchsorted(self._starts, [start, end]))
        first = max(first - max(rows - (last - first), 0) // 2, 0)
        begin = min(int(self._starts[min(first, len(self._starts) - 1)]), start)
        past = first + rows
        self.add(begin, int(self._starts[past]) if past < len(self._starts) else end)

    def spans(self) -> Spans:
        starts, ends = np.array(self._stretches, np.int64).reshape(-1, 2).T
        return Spans.union_of(starts, ends)


def _kept_stretches(
    timeline: Timeline, featured: list[int], places: Sequence[Place], most_rows: int
) -> Spans:
    """The surroundings of each place, then the featured steps, then other steps that fit."""
    selection = _Selection(timeline, most_rows)
    steps = {step: (start, end) for step, start, end, _ in timeline.steps.iter_rows()}
    for place in places:
        selection.add_around(place.start_ns, place.end_ns, most_rows // (3 * len(places)))
    for position, step in enumerate(featured):
        if not selection.add(*steps[step]):
            rows = selection.room // (len(featured) - position)
            selection.add_around(*_longest_exposed(timeline, *steps[step]), rows)
    linked = [place.step for place in places if place.step is not None and place.step in steps]
    for step in dict.fromkeys([*linked, *steps]):
        if selection.room:
            selection.add(*steps[step])
    return selection.spans()


def _longest_exposed(timeline: Timeline, start: int, end: int) -> tuple[int, int]:
    """Within the given stretch, which stands in if nothing is exposed."""
    exposed = timeline.exposed
    inside = exposed.filter(exposed["start_ns"].is_between(start, end, closed="left"))
    if inside.is_empty():
        return start, end
    _, first, last = inside.top_k(1, by=DURATION).row(0)
    return first, last
