"""Changes to the order of work. A trace cannot prove that the moved work is independent."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.changes.draft import Draft
from overlaptrace.analysis.graph.changes.selection import select_communication, select_rows
from overlaptrace.analysis.graph.edges import NONE, Edges, Kind, Mask
from overlaptrace.model.spans import Ints
from overlaptrace.support.errors import InputError
from overlaptrace.support.lookup import numbers_of

Block = list[int]
"""Rows that follow one another on a stream, in one step."""

_WAITS = (Kind.WAIT, Kind.SMS)


@dataclass(frozen=True)
class Hide:
    """Collectives run on a stream of their own, and only the end of their step waits for them."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--hide", self.selector]

    def apply(self, draft: Draft) -> None:
        graph, count = draft.graph, draft.graph.row_count
        chosen = select_communication(graph, self.selector)
        hidden = graph.rows.filter(chosen).sort("owner", "lane", "start_ns")
        at, edges = hidden["row"].to_numpy(), draft.edges
        before_the_next_step = _before_the_next_step(draft, hidden)
        # What followed a hidden row now follows a stand-in for it, which takes no time.
        stand_in = np.full(count, NONE)
        stand_in[at] = draft.add_nodes(len(at))
        entering, leaving = draft.enters(chosen), draft.leaves(chosen)
        edges.source[leaving] = stand_in[edges.source[leaving] - count]
        edges.length[leaving] = 0
        copies = edges[entering]
        copies.target[:] = stand_in[copies.target]
        in_turn = hidden.select(pl.struct("owner", "lane").rle_id().diff() == 0).to_series()
        follows = np.flatnonzero(in_turn.fill_null(False).to_numpy())
        ends = hidden.join(graph.steps.select("owner", "step", "last"), on=["owner", "step"])
        draft.add(
            copies,
            Edges.of(Kind.STREAM, count + at[follows - 1], at[follows]),
            Edges.of(Kind.ORDER, count + ends["row"].to_numpy(), ends["last"].to_numpy()),
            before_the_next_step,
        )
        draft.is_bound = True
        draft.assume(f"Nothing in the step needs the result of {self.selector!r}.")


def _before_the_next_step(draft: Draft, rows: pl.DataFrame) -> Edges:
    graph = draft.graph
    lasts = rows.drop_nulls("step").group_by("owner", "lane", "step").agg(source=pl.last("row"))
    following = graph.steps.select("owner", "step", next=pl.col("step").shift(-1).over("owner"))
    # An earlier change may have put another row first.
    steps = np.append(numbers_of(graph.rows["step"]), NONE)
    opening = graph.rows.filter(steps[_Queues(draft).previous] != steps[:-1])
    firsts = opening.group_by("owner", "lane", next="step").agg(target=pl.min("row"))
    pairs = lasts.join(following, on=["owner", "step"]).join(firsts, on=["owner", "next"])
    pairs = pairs.sort("source", "target")
    return Edges.of(
        Kind.WAIT, graph.row_count + pairs["source"].to_numpy(), pairs["target"].to_numpy()
    )


class _Queues:
    """The order of the rows on their streams, as linked lists that a change can edit."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._count = draft, draft.graph.row_count
        stream = draft.stream
        is_row = (stream.source >= self._count) & (stream.source < 2 * self._count)
        self.previous = np.where(is_row, stream.source - self._count, NONE)
        self.next = np.full(self._count + 1, NONE)
        self.next[self.previous] = np.arange(self._count)
        self._was = self.previous.copy()

    def blocks(self, chosen: Mask) -> dict[tuple[int, int], list[Block]]:
        """The runs of chosen rows for each owner and step, in order of launch."""
        rows = self._draft.graph.rows
        steps = numbers_of(rows["step"])
        follows = chosen[self.previous] & (self.previous != NONE) & (steps[self.previous] == steps)
        found = defaultdict[tuple[int, int], list[Block]](list)
        firsts = rows.filter(chosen & ~follows).sort(pl.coalesce("launch_ns", "start_ns"), "row")
        for row, *key in firsts.drop_nulls("step").select("row", "owner", "step").iter_rows():
            block = [row]
            while (after := self.next[block[-1]]) != NONE and chosen[after] and follows[after]:
                block.append(int(after))
            found[key[0], key[1]].append(block)
        return found

    def unlink(self, block: Block) -> None:
        self._link(self.previous[block[0]], self.next[block[-1]])
        self.previous[block[0]] = self.next[block[-1]] = NONE

    def insert(self, block: Block, before: int, after: int) -> None:
        self._link(before, block[0])
        self._link(block[-1], after)

    def save(self) -> None:
        stream, changed = self._draft.stream, np.flatnonzero(self.previous != self._was)
        has_one = self.previous[changed] != NONE
        stream.source[changed] = np.where(has_one, self._count + self.previous[changed], NONE)
        stream.kind[changed] = np.where(has_one, Kind.STREAM, Kind.ORDER)
        self._draft.is_reordered = True

    def _link(self, first: int, second: int) -> None:
        if first != NONE:
            self.next[first] = second
        if second != NONE:
            self.previous[second] = first


@dataclass(frozen=True)
class Move:
    """Each run of the selected rows moves behind the next run of `anchor` in its step, or ahead of
    the one before it. It takes its waits along, and what waited for it still does."""

    selector: str
    anchor: str
    after: bool = True

    @property
    def arguments(self) -> list[str]:
        return ["--move", self.selector, "--after" if self.after else "--before", self.anchor]

    def apply(self, draft: Draft) -> None:
        graph = draft.graph
        moved = select_rows(graph, self.selector)
        anchors = select_rows(graph, self.anchor) & ~moved
        if not anchors.any():
            raise InputError(f"{self.selector!r} holds all of {self.anchor!r}. Name two things.")
        if graph.where(pl.col("inline") | pl.col("posted"))[moved].any():
            raise InputError(
                f"the host runs {self.selector!r} itself, and only work on a stream can be moved. "
                "For a collective, try --prefetch or --hide."
            )
        queues, lanes = _Queues(draft), graph.rows["lane"].to_numpy()
        pairs = list(self._pairs(draft, queues.blocks(moved), queues.blocks(anchors)))
        if not pairs:
            side = "followed" if self.after else "preceded"
            raise InputError(f"{self.selector!r} is in no step {side} by {self.anchor!r}.")
        along = [pair for pair in pairs if lanes[pair[0][0]] == lanes[pair[1][0]]]
        across = [pair for pair in pairs if lanes[pair[0][0]] != lanes[pair[1][0]]]
        if not self.after:
            _launch_with(draft, [(block, anchor[0]) for block, anchor in pairs])
        self._move_across(draft, queues, across)
        self._move_along(draft, queues, along)
        draft.assume(f"{self.selector!r} and the work that it passes do not need each other.")

    def _pairs(
        self,
        draft: Draft,
        moved: dict[tuple[int, int], list[Block]],
        anchors: dict[tuple[int, int], list[Block]],
    ) -> Iterator[tuple[Block, Block]]:
        """Where several runs face one anchor, only the nearest moves. The others belong to
        iterations that have no such anchor."""
        rows = draft.graph.rows
        launches = rows.select(pl.coalesce("launch_ns", "start_ns")).to_series().to_numpy()
        for key, blocks in moved.items():
            theirs = anchors.get(key, [])
            places = [(launches[block[0]], block[0]) for block in theirs]
            nearest: dict[int, Block] = {}
            for block in blocks if self.after else blocks[::-1]:
                at = bisect_left(places, (launches[block[0]], block[0])) - (not self.after)
                if 0 <= at < len(theirs):
                    nearest[at] = block
            yield from ((block, theirs[at]) for at, block in nearest.items())

    def _move_along(self, draft: Draft, queues: _Queues, pairs: list[tuple[Block, Block]]) -> None:
        # What waited for the stream to drain must now wait for the row that has become its last.
        heir = np.full(draft.graph.row_count, NONE)
        for block, anchor in pairs:
            if self.after:
                heir[anchor[-1]] = block[-1]
            else:
                heir[block[-1]] = queues.previous[block[0]]
            queues.unlink(block)
            edge = anchor[-1] if self.after else anchor[0]
            around = (edge, queues.next[edge]) if self.after else (queues.previous[edge], edge)
            queues.insert(block, *map(int, around))
        queues.save()
        drains = draft.leaves(heir != NONE) & np.isin(draft.edges.kind, (Kind.ORDER, Kind.SYNC))
        copies = draft.edges[drains]
        copies.source[:] = draft.graph.row_count + heir[copies.source - draft.graph.row_count]
        draft.add(copies)

    def _move_across(self, draft: Draft, queues: _Queues, pairs: list[tuple[Block, Block]]) -> None:
        """Rows of another stream stay on it, and wait for the anchor's stream at the new place."""
        graph, edges = draft.graph, draft.edges
        count, lanes = graph.row_count, graph.rows["lane"].to_numpy()
        anchor_lane = np.full(count, NONE)
        for block, anchor in pairs:
            anchor_lane[block] = lanes[anchor[0]]
        waits = np.flatnonzero(draft.enters(anchor_lane != NONE) & np.isin(edges.kind, _WAITS))
        old = lanes[edges.source[waits] % count] == anchor_lane[edges.target[waits]]
        draft.remove(waits[old])
        new = [
            (own[-1] if self.after else queues.previous[own[0]], block[0]) for block, own in pairs
        ]
        sources, targets = np.array(new, np.int64).reshape(-1, 2).T
        draft.add(Edges.of(Kind.WAIT, count + sources, targets)[sources != NONE])


def _launch_with(draft: Draft, pairs: list[tuple[Block, int]]) -> None:
    """Has each block launched when the row that it is paired with was."""
    launch, was = draft.launch, draft.launch[np.array([row for _, row in pairs], np.int64)]
    for at, (block, _) in enumerate(pairs):
        launch.source[block], launch.kind[block] = was.source[at], was.kind[at]
        launch.length[block] = was.length[at]
    draft.is_reordered = True


@dataclass(frozen=True)
class Prefetch:
    """Each selected collective but a step's first starts where the one before it did."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--prefetch", self.selector]

    def apply(self, draft: Draft) -> None:
        graph, count = draft.graph, draft.graph.row_count
        chosen = select_communication(graph, self.selector)
        order = (
            graph.rows.filter(chosen)
            .drop_nulls("step")
            .sort("owner", pl.coalesce("launch_ns", "start_ns"), "row")
            .select("row", ahead=pl.col("row").shift().over("owner", "device", "step", "group"))
            .drop_nulls()
        )
        if order.is_empty():
            raise InputError(f"no step has two calls of {self.selector!r}, so none can go earlier.")
        at, ahead = order["row"].to_numpy(), order["ahead"].to_numpy()
        heir, moved = np.full(count, NONE), np.zeros(count, bool)
        heir[ahead], moved[at] = at, True
        is_wait = np.isin(draft.edges.kind, _WAITS)
        inherited = draft.edges[draft.enters(heir != NONE) & is_wait]
        inherited.target[:] = heir[inherited.target]
        own_waits = np.flatnonzero(draft.enters(moved) & is_wait)
        bridges = _bridges(draft, own_waits)
        draft.remove(own_waits)
        _launch_with(draft, [([row], before) for row, before in zip(at, ahead, strict=True)])
        in_turn = Edges.of(Kind.STREAM, count + ahead, at)
        draft.add(inherited, bridges, in_turn, _requeue(draft, chosen, at, ahead))
        draft.assume(
            f"Each call of {self.selector!r} needs nothing from the work that it passes, and there "
            "is memory for two results at once."
        )


def _bridges(draft: Draft, waits: Ints) -> Edges:
    """What waited for a collective also waited for what that collective did. This keeps that."""
    edges, count = draft.edges, draft.graph.row_count
    into = pl.DataFrame({"via": edges.target[waits] + count, "source": edges.source[waits]})
    into = into.with_columns(basis=edges.basis[waits]).filter(edges.kind[waits] == Kind.WAIT)
    out = edges[edges.kind == Kind.WAIT]
    pairs = into.join(
        pl.DataFrame({"via": out.source, "target": out.target, "b": out.basis}), on="via"
    )
    basis = np.maximum(pairs["basis"].to_numpy(), pairs["b"].to_numpy())
    return Edges.of(Kind.WAIT, pairs["source"].to_numpy(), pairs["target"].to_numpy(), 0, basis)


def _requeue(draft: Draft, chosen: Mask, at: Ints, ahead: Ints) -> Edges:
    """On a stream for communication a row takes the place of the one ahead. From a stream that
    also computes it goes to one of its own, and the row that followed it waits for it."""
    graph, queues, count = draft.graph, _Queues(draft), draft.graph.row_count
    computes = graph.where((pl.col("kind") == "compute").any().over("owner", "lane"))
    lanes, queued = (
        graph.rows["lane"].to_numpy(),
        graph.where(~pl.col("inline") & ~pl.col("posted")),
    )
    was_before, was_after = queues.previous.copy(), queues.next.copy()
    at, ahead = at[queued[at]], ahead[queued[at]]
    moved, waits = set(at.tolist()), []
    for row in at:
        queues.unlink([row])
    for row, earlier in zip(at, ahead, strict=True):
        place = was_before[earlier]
        if computes[row]:
            follower = was_after[row]
            while follower != NONE and chosen[follower]:
                follower = was_after[follower]
            waits += [(place, row), (row, follower)]
        elif lanes[row] == lanes[earlier]:
            # If the earlier row kept its place, or nothing stood between, it goes just behind that.
            if earlier not in moved or place == NONE or chosen[place]:
                place = earlier
            queues.insert([row], int(place), int(queues.next[place]))
    queues.save()
    sources, targets = np.array(waits, np.int64).reshape(-1, 2).T
    kept = (sources != NONE) & (targets != NONE)
    return Edges.of(Kind.WAIT, count + sources, targets)[kept]
