"""Changes to how long rows and the host take, and to what holds them up."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.changes.draft import Draft
from overlaptrace.analysis.graph.changes.selection import (
    launched_in_ranges,
    matching_names,
    nothing_matches,
    range_names,
    select_rows,
    time_in_ranges,
)
from overlaptrace.analysis.graph.edges import NONE, Kind
from overlaptrace.support.errors import InputError


@dataclass(frozen=True)
class Scale:
    """Rows take `factor` times as long. Of a matched collective that is the transfer alone."""

    selector: str
    factor: float

    @property
    def arguments(self) -> list[str]:
        return ["--scale", f"{self.selector}={self.factor:g}"]

    def apply(self, draft: Draft) -> None:
        rows = select_rows(draft.graph, self.selector)
        draft.scale_work(rows, self.factor)
        if (rows & draft.graph.where(pl.col("unmatched"))).any():
            draft.assume(
                "Collectives that were not matched across ranks are scaled whole, with any "
                "waiting in them."
            )


@dataclass(frozen=True)
class FasterHost:
    speed: float

    @property
    def arguments(self) -> list[str]:
        return ["--host", f"{self.speed:g}x"]

    def apply(self, draft: Draft) -> None:
        own = draft.host.kind == Kind.HOST
        draft.host.length[own] = draft.host.length[own] / self.speed
        if draft.graph.on_cpu:
            draft.assume("The host's time is the time between ops. The ops take as long as before.")


@dataclass(frozen=True)
class ScaleHost:
    """The host takes `factor` times as long inside the ranges of one name, on all ranks."""

    range: str
    factor: float

    @property
    def arguments(self) -> list[str]:
        return ["--scale-host", f"{self.range}={self.factor:g}"]

    def apply(self, draft: Draft) -> None:
        graph, known = draft.graph, range_names(draft.graph)
        names = matching_names(self.range, known) or matching_names(f"*{self.range}*", known)
        if not names or not self.range:
            raise nothing_matches("host range", self.range, known)
        first = 3 * graph.row_count
        lengths = graph.edges.length[first : first + graph.moments.height]
        own = np.flatnonzero((draft.host.kind == Kind.HOST) & (lengths > 0))
        owners, ends = (graph.moments[key].to_numpy()[own] for key in ("owner", "time_ns"))
        inside = time_in_ranges(graph, names, owners, ends - lengths[own], ends) / lengths[own]
        draft.host.length[own] = draft.host.length[own] * (1 + inside * (self.factor - 1))
        if graph.on_cpu:
            is_op = graph.where(pl.col("inline") & (pl.col("kind") != "comm"))
            draft.scale_work(is_op & launched_in_ranges(graph, names), self.factor)


@dataclass(frozen=True)
class RemoveSync:
    """The host no longer waits in the calls of this name, or inside this operator or range."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--remove-sync", self.selector]

    def apply(self, draft: Draft) -> None:
        graph, waits = draft.graph, draft.graph.host_waits
        if waits.is_empty():
            raise InputError("the host waits for nothing in this trace, so no wait can be removed.")
        pattern = self.selector.removeprefix("range:")
        calls = pl.concat([waits["name"], waits["op"]]).drop_nulls().unique().to_list()
        named = matching_names(pattern, calls) if pattern == self.selector else []
        times = waits["end_ns"].to_numpy()
        ranges = matching_names(pattern, range_names(graph))
        is_inside = time_in_ranges(graph, ranges, waits["owner"].to_numpy(), times - 1, times) > 0
        is_named = pl.any_horizontal(pl.col("name", "op").is_in(named)).fill_null(False)
        chosen = waits.filter(is_named | pl.Series(is_inside))
        if chosen.is_empty():
            raise nothing_matches("call, operator or range in which the host waits", pattern, calls)
        draft.remove(chosen["edge"].to_numpy())
        draft.assume("The host does not need the results that it waited for.")


@dataclass(frozen=True)
class FreeSms:
    """These kernels leave enough SMs free for other streams' kernels to start beside them."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--free-sms", self.selector]

    def apply(self, draft: Draft) -> None:
        rows = select_rows(draft.graph, self.selector)
        held = draft.leaves(rows) & (draft.edges.kind == Kind.SMS) & (draft.edges.source != NONE)
        if not held.any():
            raise InputError(
                f"nothing waited for SMs behind {self.selector!r}: no row of another stream "
                "started late as one of them ended."
            )
        draft.remove(held)
        draft.is_bound = True
        draft.assume("The kernels take no longer on fewer SMs.")
