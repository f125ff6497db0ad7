"""A copy of a job's program, and the four edits of which every change is made."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from overlaptrace.analysis.graph.edges import NONE, Basis, Floats, Kind, Mask
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.program import IS_QUEUED, Program
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import as_text

_LANE = ("owner", "lane")


class Change(Protocol):
    @property
    def arguments(self) -> list[str]:
        """The words that ask `overlaptrace predict` for this change."""

    def apply(self, draft: "Draft") -> None:
        """Raises InputError if the change cannot be made to this job."""


@dataclass(frozen=True)
class Together:
    """Several changes as one, in the order in which `predict` makes them."""

    changes: tuple[Change, ...]

    @property
    def arguments(self) -> list[str]:
        return [word for change in self.changes for word in change.arguments]

    def apply(self, draft: "Draft") -> None:
        for change in self.changes:
            change.apply(draft)


@dataclass(eq=False, repr=False)
class Draft(Program):
    """Here a kernel's cost is its time alone. Rows keep their positions, and new ones are added.

    A row or a gap may take the share `below` less than its time, or `above` more.
    """

    graph: Graph
    is_reordered: bool = False
    bounds_gain: bool = False
    """The gain is at most what the replay shows."""
    bounds_loss: bool = False
    """The loss from this one change is."""
    spares_the_profiler: bool = False
    """The host's time that is removed holds the profiler's, which no real job would gain."""
    assumptions: list[str] = field(default_factory=list)
    transfers: pl.DataFrame | None = None
    """More columns for the few rows that move data, by `at`, once a change has needed them."""

    def assume(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)

    def update(self, at: ArrayLike, **columns: Any) -> None:
        """Gives the rows at these positions new values."""
        self.rows = _updated(self.rows, np.asarray(at), columns)

    def update_transfers(self, new: pl.DataFrame) -> None:
        assert self.transfers is not None
        self.transfers = self.transfers.update(new, on="at", include_nulls=True)

    # Set a cost. What precedes the first step keeps its own, since that step begins when it ends.

    def set_cost(self, at: ArrayLike, cost_ns: Any, below: Any = 0.0, above: Any = 0.0) -> None:
        self.rows = _with_times(self.rows, np.asarray(at), "cost_ns", cost_ns, below, above)

    def scale_cost(self, chosen: Mask, factors: Any) -> None:
        self.set_cost(np.flatnonzero(chosen), (self.numbers("cost_ns") * factors)[chosen])

    def set_gaps(self, at: ArrayLike, gaps_ns: Any, below: Any = 0.0, above: Any = 0.0) -> None:
        self.moments = _with_times(self.moments, np.asarray(at), "gap_ns", gaps_ns, below, above)

    def scale_gaps(self, factors: Any) -> None:
        self.set_gaps(np.arange(self.moments.height), self.moments["gap_ns"].to_numpy() * factors)

    def begin_earlier(self, owners: pl.Series, times_ns: pl.Series) -> None:
        """Moves these ranks' first moments, which count from the start of the job's clock."""
        earlier = pl.col("owner").replace_strict(owners, times_ns, default=0)
        gap = pl.col("gap_ns") - earlier * (pl.col("before") == NONE)
        self.moments = self.moments.with_columns(gap.clip(0))

    # Move.

    def move(self, at: Ints, anchors: Ints, *, after: bool) -> None:
        """Issues each row just after or before its anchor, and no later than the host does that."""
        old, moments, order = self.rows, self.numbers("moment"), self.numbers("order")
        places = order.astype(float)
        places[at] = order[anchors] + (0.25 if after else -0.25)
        self.update(at, moment=np.minimum(moments[at], moments[anchors]))
        self._keep_synchronising(old, places)
        self._renumber(order, places)

    def move_to_own_stream(self, chosen: Mask) -> None:
        """The order that their stream gave these rows becomes waits, which can then be dropped."""
        chosen, self.is_reordered = chosen & self.where(IS_QUEUED), True
        if not chosen.any():
            return
        stays = pl.when(~pl.col("chosen")).then("at")
        before, after = (
            fill.over(_LANE, order_by="order").fill_null(NONE)
            for fill in (stays.forward_fill(), stays.backward_fill())
        )
        at, before, after = (
            self.with_at(*_LANE, "order", chosen=chosen)
            .select("at", a=before, b=after)
            .filter(chosen)
            .to_numpy()
            .T
        )
        old, lanes = self.rows, self.numbers("lane")
        self.update(at, lane=lanes[at] + lanes.max() + 1)
        self.add_waits(np.append(before, at), np.append(at, after))
        self._keep_synchronising(old, self.numbers("order").astype(float))

    def add_waits(self, sources: ArrayLike, at: ArrayLike, basis: Any = Basis.RECORDED) -> None:
        """Leaves out a wait with NONE, and one that a stream's order implies."""
        source, row = np.asarray(sources, np.int64), np.asarray(at, np.int64)
        lanes, order, queued = self.numbers("lane"), self.numbers("order"), self.where(IS_QUEUED)
        implied = (lanes[source] == lanes[row]) & queued[row] & (order[source] <= order[row])
        kinds, bases = np.full(len(row), Kind.WAIT), np.full(len(row), basis)
        new = pl.DataFrame([source, row, kinds, bases], self.waits.columns).cast(self.waits.schema)
        self.waits = pl.concat(
            [self.waits, new.filter((source != NONE) & (row != NONE) & ~implied)]
        )
        self.is_reordered = True

    # Split. To merge calls, give one the bytes of all and drop the others.

    def split(self, at: Ints, counts: Ints) -> Ints:
        """Cuts each row into equal pieces, and returns them all in order.

        The last keeps the row's position and its waiters. The first gets its waits too.
        """
        whole, stops = np.repeat(at, counts), np.cumsum(counts)
        to_come = np.repeat(stops, counts) - np.arange(len(whole)) - 1
        is_new = to_come > 0
        pieces = np.where(is_new, self.row_count + np.cumsum(is_new) - 1, whole)
        self.update(at, cost_ns=self.numbers("cost_ns")[at] / counts)
        firsts = np.arange(self.row_count)
        firsts[at] = pieces[stops - counts]
        # The same piece on every rank is one collective.
        nth, new = pl.Series("nth", to_come[is_new]), self.rows[whole[is_new]]
        new = new.with_columns(
            pl.when(pl.col(key).is_not_null())
            .then(pl.struct(key, nth).rank("dense") + int(self.numbers(key).max(initial=0)))
            .cast(new[key].dtype)
            for key in ("collective_id", "call")
        )
        self.rows = pl.concat([self.rows, new], rechunk=False)
        if (known := self.transfers) is not None:
            heirs = pl.DataFrame({"at": whole[is_new], "piece": pieces[is_new]})
            copied = known.join(heirs, on="at").with_columns(at="piece")[known.columns]
            self.transfers = pl.concat([known, copied.cast(known.schema)])
        self._renumber(np.append(np.zeros(len(firsts)), -to_come[is_new]), self.numbers("order"))
        inputs = self.waits.filter(firsts[self.waits["row"]] != self.waits["row"].to_numpy())
        copies = inputs.with_columns(row=pl.Series(firsts[inputs["row"]], dtype=pl.Int32))
        self.waits = pl.concat([self.waits, copies])
        self.add_waits(pieces[is_new], pieces[np.flatnonzero(is_new) + 1])
        return pieces

    # Drop.

    def drop(self, chosen: Mask) -> None:
        """The rows stay as empty places on their streams, so that what is around them holds."""
        nothing = dict.fromkeys(("kind", "collective_id", "communicator"))
        at = np.flatnonzero(chosen & ~self.where(pl.col("fixed")))
        self.update(at, **nothing, cost_ns=0, prompt=True)
        self.is_reordered = True

    def drop_waits(self, chosen: Mask | pl.Series) -> None:
        self.waits, self.is_reordered = self.waits.filter(~chosen), True

    def drop_host_waits(self, chosen: Mask | pl.Series) -> None:
        self.host_waits, self.is_reordered = self.host_waits.filter(~chosen), True

    def detach(self, from_inputs: Mask, from_waiters: Mask) -> None:
        """Drops these rows' waits, and the waits for those. A waiter still needs their inputs."""
        either = pl.Series(np.flatnonzero(from_inputs | from_waiters), dtype=pl.Int32).implode()
        waits = self.waits.filter(kind=Kind.WAIT.value)
        through = waits.filter(pl.col("row").is_in(either)).join(
            waits, left_on="row", right_on="source"
        )
        basis = np.maximum(through["basis"], through["basis_right"])
        self.add_waits(through["source"], through["row_right"], basis)
        self.drop_waits(from_inputs[self.waits["row"]] | from_waiters[self.waits["source"]])
        self.drop_host_waits(from_waiters[self.host_waits["row"]])

    def _renumber(self, ties: ArrayLike, places: ArrayLike) -> None:
        order = np.empty(self.row_count, np.int32)
        order[np.lexsort((np.asarray(ties), np.asarray(places)))] = np.arange(self.row_count)
        self.rows, self.is_reordered = _with_columns(self.rows, [pl.Series("order", order)]), True

    def _keep_synchronising(self, old: pl.DataFrame, places: ArrayLike) -> None:
        """A host that synchronised a stream also waits for the row that is now at that place."""
        waits = self.host_waits.filter(kind=Kind.SYNC.value)
        calls = as_text(self.moments.select("name", "is_sync")[waits["moment"]])
        waits = waits.filter(calls["is_sync"] & ~calls["name"].str.contains("Event|Work.wait"))
        asked = old.select(*_LANE, queued=IS_QUEUED, place=pl.col("order") + 0.3)[waits["row"]]
        found = waits.hstack(asked).filter("queued").sort("place")
        now = self.with_at(*_LANE, place=np.asarray(places)).sort("place")
        found = found.join_asof(now, on="place", by=_LANE, check_sortedness=False)
        heirs = found.filter(pl.col("at") != pl.col("row")).with_columns(row="at")
        self.host_waits = pl.concat([self.host_waits, heirs[waits.columns].cast(waits.schema)])


def _with_times(
    frame: pl.DataFrame, at: Ints, column: str, times: Any, below: Any, above: Any
) -> pl.DataFrame:
    is_free = ~frame["fixed"].to_numpy()[at]

    def of_free(values: Any) -> Floats:
        return np.asarray(np.broadcast_to(values, len(is_free))[is_free])

    at = at[is_free]
    frame = _updated(frame, at, {column: np.maximum(of_free(times), 0)})
    for key, more in (("below", below), ("above", above)):
        if np.any(np.asarray(more)):
            frame = _updated(frame, at, {key: frame[key].to_numpy()[at] + of_free(more)})
    return frame


def _updated(frame: pl.DataFrame, at: Ints, columns: dict[str, Any]) -> pl.DataFrame:
    if not len(at):
        return frame
    new = (
        frame[name].scatter(at, None if values is None else np.broadcast_to(values, len(at)))
        for name, values in columns.items()
    )
    return _with_columns(frame, new)


def _with_columns(frame: pl.DataFrame, columns: Iterable[pl.Series]) -> pl.DataFrame:
    """The other columns stay shared with the graph.

    New rows lie in chunks of their own. If one column were cut otherwise, polars would copy all.
    """
    bounds = list(pairwise(accumulate(frame["owner"].chunk_lengths(), initial=0)))
    return frame.with_columns(
        pl.concat([own[first:stop] for first, stop in bounds], rechunk=False)
        for own in map(pl.Series.rechunk, columns)
    )
