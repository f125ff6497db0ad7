"""Changes to what a row queues behind."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.overlap import is_main_compute
from overlaptrace.analysis.changes.selection import select_communication, select_rows
from overlaptrace.analysis.costs.slowdown import times_alone
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import NONE, Basis
from overlaptrace.analysis.graph.program import IS_QUEUED
from overlaptrace.analysis.graph.replay import Timing
from overlaptrace.model.trace import IS_COMM, IS_UPLOAD
from overlaptrace.support.errors import InputError


@dataclass(frozen=True)
class OwnQueue:
    """These collectives or copies get a stream of their own, and collectives a communicator too.

    They no longer take turns with other transfers. What follows a copy to the device still waits
    for it, and a copy from the device still waits for what came before it.
    """

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--own-queue", self.selector]

    def apply(self, draft: Draft) -> None:
        is_comm, is_copy = draft.where(IS_COMM), draft.where(pl.col("kind") == "copy")
        chosen = select_rows(draft, self.selector) & (is_comm | is_copy) & draft.where(IS_QUEUED)
        if not chosen.any():
            raise InputError(f"{self.selector!r} selects no collective or copy on a stream.")
        known = draft.waits.height
        draft.move_to_own_stream(chosen)
        source, row = (draft.waits[key].to_numpy() for key in ("source", "row"))
        is_upload = draft.named(IS_UPLOAD)
        goes_first = is_comm[source] & (is_comm | is_upload)[row]
        goes_first |= (is_copy & ~is_upload)[source] & is_comm[row]
        is_turn = goes_first & (np.arange(len(row)) >= known)
        # Behind a copy, timing cannot tell what else a row would have waited for.
        behind_a_copy = (chosen & is_copy) | draft.mask(row[known:][is_copy[source[known:]]])
        is_presumed = (draft.waits["basis"] > Basis.LOOSE.value).to_numpy()
        draft.drop_waits(is_turn | (is_presumed & behind_a_copy[row] & (is_comm | is_upload)[row]))
        communicators = draft.numbers("communicator")
        at = np.flatnonzero(chosen & (communicators != NONE))
        draft.update(at, communicator=communicators[at] + communicators.max() + 1)
        if (chosen & is_comm).any():
            draft.bounds_gain = True
            draft.assume("Transfers that now run at once do not slow each other on the link.")
        if (chosen & is_copy).any():
            draft.assume("The copies and their collectives may run as far ahead as they like.")


@dataclass(frozen=True)
class Serialize:
    """Compute waits for each of these collectives, and so no longer runs beside it."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--serialize", self.selector]

    def apply(self, draft: Draft) -> None:
        chosen, graph = select_communication(draft, self.selector), draft.graph
        rows = draft.with_at(
            "owner", "device", "order", "fixed", chosen=chosen, is_main=is_main_compute(draft)
        ).sort("order")
        following = pl.when("is_main").then("at").backward_fill().over("owner", "device")
        pairs = rows.with_columns(following=following).filter("chosen", ~pl.col("fixed"))
        draft.add_waits(*pairs.select("at", "following").drop_nulls())
        # The replay's own slowdown is pooled and limited, and these kernels may lose far more.
        measured = Timing(graph, graph.recorded)
        beside = np.zeros(graph.row_count, bool)
        beside[draft.numbers("row")[chosen]] = True
        alone = times_alone(graph.rows, measured.covered())
        slowed = (measured.covered(beside) > 0) & alone.is_not_null().to_numpy()
        at = np.flatnonzero(slowed[: draft.row_count])
        was = (
            graph.numbers("cost_ns")[at]
            * (1 - draft.numbers("loss") * draft.numbers("covered"))[at]
        )
        draft.set_cost(at, draft.numbers("cost_ns")[at] * alone.to_numpy()[at] / was.clip(1))
        draft.assume("Kernels that ran beside them take as long as like kernels did alone.")
