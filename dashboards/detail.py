"""Decides which ranks and stretches keep their timeline, so that the file's size is bounded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dashboards.fixes import Fix
from dashboards.ranks import Ranks, median_exposed
from dashboards.runs import Owner, Run, Scene
from dashboards.tracks import USUAL_ROW_BYTES, Drawing, Track, encode_track, measured
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION

# Each rank costs a read, so ranks that nothing links to are kept only up to the lower number.
_MOST_TRACKS = 32
_USUAL_TRACKS = 16
_LEAST_TRACK_BYTES = 20_000
_FEATURED_WEIGHT = 4
_OPENING_SHARE = 0.7
_REPLAY_SHARE = 0.15


@dataclass(frozen=True)
class Detail:
    """The timelines that a page holds for one side."""

    tracks: dict[Owner, Track] = field(default_factory=dict)
    roles: dict[Owner, str] = field(default_factory=dict)
    replays: dict[tuple[int, Owner], Track] = field(default_factory=dict)
    """By the position of the fix."""

    def index(self, owner: Owner) -> int:
        return list(self.tracks).index(owner)

    def link(self, scene: Scene) -> dict[str, Any] | None:
        """Where the page finds `scene`; None if its detail was not kept."""
        kept = [owner for owner in scene.owners if owner in self.tracks]
        link: dict[str, Any] = {"tracks": list(map(self.index, kept)), "step": scene.step}
        if scene.mark is None:
            return link if kept else None
        owner, start, end = scene.mark
        if (track := self.tracks.get(owner)) is None or not track.holds(start, end):
            return None
        edges = {"start": start + track.shift_ns, "end": end + track.shift_ns}
        return link | {"mark": {"track": self.index(owner), **edges, "call": scene.call}}


class _Wanted(NamedTuple):
    """Of one timeline, in the order in which they are kept."""

    opening_steps: list[int]
    marks: list[tuple[int, int]]
    peer_marks: list[tuple[int, int]]
    """Those of links to other ranks, from which a reader may change to this one."""
    linked_steps: list[int]


def keep_detail(
    run: Run,
    ranks: Ranks,
    openings: Sequence[Scene],
    scenes: Sequence[Scene],
    fixes: Sequence[Fix],
    most_bytes: int,
) -> Detail:
    """Packs what the page opens on, then what `scenes` point at, then other ranks that fit."""
    roles, scenes = _roles(ranks), [*openings, *scenes]
    first = list(dict.fromkeys(owner for scene in openings for owner in scene.owners))
    linked = list(dict.fromkeys([*first, *roles, *(o for scene in scenes for o in scene.owners)]))
    room = max(most_bytes // _LEAST_TRACK_BYTES, len({*first, *roles}))
    count = min(max(len(linked), _USUAL_TRACKS), _MOST_TRACKS, room)
    peers = sorted(ranks.entries, key=lambda owner: owner.launch != ranks.opening.owners[0].launch)
    chosen = list(dict.fromkeys([*linked, *peers]))[:count]
    weights = {owner: _FEATURED_WEIGHT if owner in {*first, *roles} else 1 for owner in chosen}
    replay_bytes = int(_REPLAY_SHARE * most_bytes) if fixes else 0
    replayed = _replays_that_fit(fixes, replay_bytes)
    most_bytes -= replay_bytes
    allowance = int(_OPENING_SHARE * most_bytes / len(first))
    tracks, replays = {}, {}
    for owners in (first, chosen[len(first) :]):
        for timeline, stream_names in run.timelines(owners):
            owner, drawing = Owner.of(timeline), measured(timeline, stream_names, ranks)
            # What a small rank leaves unused goes to those after it.
            share = most_bytes * weights[owner] // sum(weights.values())
            wanted = _wanted(owner, ranks, openings, scenes)
            tracks[owner] = _fitted(drawing, wanted, share, max(share, allowance))
            most_bytes -= len(tracks[owner].packed)
            del weights[owner]
            for at in (at for at, whose in replayed if whose == owner):
                track = encode_track(fixes[at].drawing(drawing))
                if len(track.packed) <= replay_bytes:
                    replays[at, owner] = track
                    replay_bytes -= len(track.packed)
    in_order = {owner: tracks[owner] for owner in ranks.entries if owner in tracks}
    return Detail(in_order, roles if len(ranks.entries) > 1 else {}, replays)


def _roles(ranks: Ranks) -> dict[Owner, str]:
    entries, worst_rank = list(ranks.entries.values()), ranks.explanation.summary.worst_rank
    roles = {}
    if worst_rank is not None:
        roles[Owner.of(max(entries, key=lambda entry: entry.exposed_ns))] = "most exposed"
    if of_worst := [entry for entry in entries if entry.rank == worst_rank and entry.comm_ns]:
        lowest = min(of_worst, key=lambda entry: entry.overlap_pct or 0)
        roles.setdefault(Owner.of(lowest), "lowest overlap")
    roles.setdefault(Owner.of(median_exposed(entries)), "median")
    return roles


def _replays_that_fit(fixes: Sequence[Fix], most_bytes: int) -> list[tuple[int, Owner]]:
    """The largest gain comes first, and within it the rank that waits."""
    found = []
    for at, fix in enumerate(fixes):
        for owner in reversed(fix.replayed):
            if (needed := fix.rows(owner).height * USUAL_ROW_BYTES) <= most_bytes:
                most_bytes -= needed
                found.append((at, owner))
    return found


def _wanted(
    owner: Owner, ranks: Ranks, openings: Sequence[Scene], scenes: Sequence[Scene]
) -> _Wanted:
    def steps(chosen: Sequence[Scene]) -> list[int]:
        return list(dict.fromkeys(each.step for each in chosen if each.step is not None))

    def marks(chosen: Sequence[Scene]) -> list[tuple[int, int]]:
        places = dict.fromkeys(each.mark for each in chosen if each.mark)
        apart = (ranks.shift(place.owner) - ranks.shift(owner) for place in places)
        return [(p.start_ns + by, p.end_ns + by) for p, by in zip(places, apart, strict=True)]

    of_launch = [scene for scene in scenes if scene.owners[0].launch == owner.launch]
    own = [scene for scene in of_launch if owner in scene.owners]
    opening = [scene for scene in openings if owner in scene.owners]
    return _Wanted(steps(opening), marks(own), marks(of_launch), steps([*own, *of_launch]))


def _fitted(drawing: Drawing, wanted: _Wanted, share: int, allowance: int) -> Track:
    """Takes up to `share` bytes, or up to `allowance` where its opening steps need more."""
    timeline = drawing.timeline
    bounds = timeline.steps.select("step", "start_ns", "end_ns").iter_rows()
    steps = {step: (start, end) for step, start, end in bounds}
    opening = _Selection(timeline, timeline.rows.height)
    for step in filter(steps.__contains__, wanted.opening_steps):
        opening.add(*steps[step])
    needed = timeline.rows.height - opening.room
    most_bytes = min(share + 2 * needed * USUAL_ROW_BYTES, allowance) if needed else share
    most_rows = max(most_bytes, 0) // USUAL_ROW_BYTES
    while True:
        whole = timeline.rows.height <= most_rows
        kept = None if whole else _kept_stretches(drawing, steps, wanted, most_rows)
        track = encode_track(drawing, kept)
        if len(track.packed) <= most_bytes or not most_rows:
            return track
        # Many distinct names make rows dearer than usual.
        fitting = max(most_bytes, 0) / len(track.packed)
        most_rows = int(min(most_rows, timeline.rows.height) * min(0.9 * fitting, 0.8))


class _Selection:
    """Stretches of a timeline, with a count of the rows that begin in them."""

    def __init__(self, timeline: Timeline, most_rows: int) -> None:
        self._starts = np.sort(timeline.starts)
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

    def add_each_around(self, stretches: Sequence[tuple[int, int]]) -> None:
        rows = self.room // (3 * max(len(stretches), 1))
        for stretch in stretches:
            self.add_around(*stretch, rows)

    def spans(self) -> Spans:
        starts, ends = np.array(self._stretches, np.int64).reshape(-1, 2).T
        return Spans.union_of(starts, ends)


def _kept_stretches(
    drawing: Drawing, steps: dict[int, tuple[int, int]], wanted: _Wanted, most_rows: int
) -> Spans:
    selection = _Selection(drawing.timeline, most_rows)
    cut = [
        step for step in wanted.opening_steps if step in steps and not selection.add(*steps[step])
    ]
    if cut and wanted.marks:
        selection.add_around(*wanted.marks[0], selection.room // 3)
    selection.add_each_around(wanted.marks)
    for position, step in enumerate(drawing.featured):
        if not selection.add(*steps[step]):
            rows = selection.room // (len(drawing.featured) - position + 1)
            selection.add_around(*_longest_exposed(drawing.timeline, *steps[step]), rows)
    selection.add_each_around(wanted.peer_marks)
    for step in filter(steps.__contains__, dict.fromkeys([*wanted.linked_steps, *steps])):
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
