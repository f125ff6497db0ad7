"""Changes that put a collective beside the compute that it depends on, or that came before it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.changes.draft import Draft
from overlaptrace.analysis.graph.changes.selection import select_communication
from overlaptrace.analysis.graph.devices import Devices
from overlaptrace.analysis.graph.edges import NONE, Kind
from overlaptrace.model.spans import Ints
from overlaptrace.model.trace import IS_COMM
from overlaptrace.support.errors import InputError

_CHUNKS_OF_AN_UNKNOWN_GROUP = 4
# The last piece of what is reduced is ready only when the compute ends.
_PIECES = 8


@dataclass(frozen=True)
class Overlap:
    """Each collective and its GEMM are cut into a chunk for each rank, and the chunks overlap.

    A gather goes with the GEMM after it, and a reduction with the one before. One chunk of the
    GEMM has nothing to run beside.
    """

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--overlap", self.selector]

    def apply(self, draft: Draft) -> None:
        graph, devices = draft.graph, Devices(draft.graph)
        at = np.flatnonzero(select_communication(graph, self.selector))
        gathers = graph.where(pl.col("collective") == "all_gather")[at]
        middle = (devices.start[at] + devices.end[at]) // 2
        gemms = np.where(gathers, devices.gemms.following(middle), devices.gemms.preceding(middle))
        if (gemms == NONE).all():
            raise InputError(f"{self.selector!r} has no GEMM beside it to overlap with.")
        chunks = graph.rows["group_size"].fill_null(_CHUNKS_OF_AN_UNKNOWN_GROUP).to_numpy()[at]
        room = devices.free_time(gemms) * (chunks - 1) // np.maximum(chunks, 1)
        shift = np.minimum(_time_of_all(draft, at, gemms), room)
        _release_earlier(draft, at[gathers], shift[gathers])
        _start_earlier(draft, at[~gathers], shift[~gathers])
        draft.assume("The chunks take no longer together than the whole GEMM and transfer did.")
        draft.is_bound |= bool(graph.where(pl.col("unmatched"))[at].any())


@dataclass(frozen=True)
class IssueEarly:
    """Each collective starts beside the compute of its step since the collective before it.

    A reduction is sent in pieces, as its input becomes ready. A gather needs none of that compute.
    """

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--issue-early", self.selector]

    def apply(self, draft: Draft) -> None:
        graph, devices = draft.graph, Devices(draft.graph)
        at = np.flatnonzero(select_communication(graph, self.selector))
        # Calls with no compute between them move together.
        before = devices.compute.preceding(devices.start[at])
        until = np.where(before == NONE, devices.start[at], devices.start[before] + 1)
        # The step before may still change the weights, or the buffer that the call fills.
        step_began = graph.rows.select(pl.min("start_ns").over("owner", "device", "step"))
        since = step_began.to_series().to_numpy()[at] + devices.offset[at]
        since = np.maximum(since, devices.previous_call_end(until))
        room = devices.free_compute.covered(since, devices.start[at])
        gathers = graph.where(pl.col("collective") == "all_gather")[at]
        time = _time_of_all(draft, at, before)
        shift = np.minimum(np.where(gathers, time, time * (_PIECES - 1) // _PIECES), room)
        _start_earlier(draft, at, shift)
        if not gathers.all():
            draft.is_bound = True
            draft.assume("What is reduced becomes ready evenly, and is not one large tensor.")
        if gathers.any():
            draft.assume("The gather does not need the compute that it now runs beside.")
        draft.is_bound |= bool(graph.where(pl.col("unmatched"))[at].any())


def _time_of_all(draft: Draft, rows: Ints, partners: Ints) -> Ints:
    """For each row, the transfer time of all the rows that have the same partner."""
    _, which = np.unique(partners, return_inverse=True)
    return np.bincount(which, draft.work.length[rows]).astype(np.int64)[which]


def _start_earlier(draft: Draft, rows: Ints, shifts: Ints) -> None:
    """Lets the rows start so long before what they waited for, but after other communication."""
    by_node = np.zeros(draft.node_count, np.int64)
    by_node[rows] = shifts
    edges = draft.edges
    moved = ~draft.leaves(draft.graph.where(IS_COMM)) & (edges.source != NONE)
    edges.length[moved] -= by_node[edges.target[moved]]


def _release_earlier(draft: Draft, rows: Ints, shifts: Ints) -> None:
    """Lets whatever waited for the rows go on so long before they end, but for communication."""
    by_node = np.zeros(draft.node_count + 1, np.int64)
    by_node[draft.graph.row_count + rows] = shifts
    edges = draft.edges
    is_next_call = draft.enters(draft.graph.where(IS_COMM)) & (edges.kind == Kind.STREAM)
    edges.length[~is_next_call] -= by_node[edges.source[~is_next_call]]
