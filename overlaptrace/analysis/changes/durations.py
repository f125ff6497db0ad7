"""Changes to how long rows and the host take, and to what holds them up."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.selection import (
    enqueued_in_ranges,
    matching_names,
    narrowest_first,
    nothing_matches,
    range_names,
    select_rows,
    time_in_ranges,
)
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import NONE, Basis, Kind
from overlaptrace.analysis.graph.program import IS_QUEUED
from overlaptrace.model.trace import IS_COMPUTE
from overlaptrace.support.arrays import Ints
from overlaptrace.support.errors import InputError

Factors = tuple[tuple[str, float], ...]
# A longer gap before a launch holds other work too.
_LONGEST_CALL_NS = 100_000


def _each(flag: str, factors: Factors) -> list[str]:
    return [word for name, factor in factors for word in (flag, f"{name}={factor:g}")]


@dataclass(frozen=True)
class Scale:
    """Rows take so many times as long. Of a matched collective that is the transfer alone."""

    factors: Factors

    @property
    def arguments(self) -> list[str]:
        return _each("--scale", self.factors)

    def apply(self, draft: Draft) -> None:
        asked = [(f"{a}={b:g}", select_rows(draft, a), b) for a, b in self.factors]
        for rows, factor in narrowest_first("--scale", asked):
            draft.scale_cost(rows, factor)
            if (rows & draft.where(pl.col("unmatched"))).any():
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
        draft.scale_gaps(1 / self.speed)
        if draft.on_cpu:
            draft.assume("The host's time is the time between ops. The ops take as long as before.")


@dataclass(frozen=True)
class ScaleHost:
    """The host takes so many times as long inside ranges of these names, on all ranks."""

    factors: Factors

    @property
    def arguments(self) -> list[str]:
        return _each("--scale-host", self.factors)

    def apply(self, draft: Draft) -> None:
        known, asked = range_names(draft), []
        for pattern, factor in self.factors:
            names = matching_names(pattern, known) or matching_names(f"*{pattern}*", known)
            if not names or not pattern:
                raise nothing_matches("host range", pattern, known)
            asked.append((f"{pattern}={factor:g}", np.isin(known, names), factor))
        owners, ends, gaps = (
            draft.graph.moments[key].to_numpy() for key in ("owner", "time_ns", "gap_ns")
        )

        def inside(names: list[str]) -> Ints:
            return time_in_ranges(draft, names, owners, ends - gaps, ends)

        chosen = [
            (np.array(known)[own].tolist(), f) for own, f in narrowest_first("--scale-host", asked)
        ]
        factors, done = np.ones(len(gaps)), list[str]()
        # Of ranges that lie in each other, the inner one decides.
        for names, factor in sorted(chosen, key=lambda each: inside(each[0]).sum()):
            factors += (inside(done + names) - inside(done)) / gaps.clip(1) * (factor - 1)
            if draft.on_cpu:
                ops = enqueued_in_ranges(draft, names) & ~enqueued_in_ranges(draft, done)
                draft.scale_cost(ops & draft.where(pl.col("inline") & IS_COMPUTE), factor)
            done += names
        draft.scale_gaps(factors)


@dataclass(frozen=True)
class RemoveSync:
    """The host no longer waits in the calls of this name, or inside this operator or range."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--remove-sync", self.selector]

    def apply(self, draft: Draft) -> None:
        waits = draft.graph.synchronisations()
        if waits.is_empty():
            raise InputError("the host waits for nothing in this trace, so no wait can be removed.")
        pattern = self.selector.removeprefix("range:")
        calls = pl.concat([waits["name"], waits["op"]]).drop_nulls().unique().to_list()
        named = matching_names(pattern, calls) if pattern == self.selector else []
        times = waits["end_ns"].to_numpy()
        ranges = matching_names(pattern, range_names(draft))
        is_inside = time_in_ranges(draft, ranges, waits["owner"].to_numpy(), times - 1, times) > 0
        is_named = pl.any_horizontal(pl.col("name", "op").is_in(named)).fill_null(False)
        chosen = waits.filter(is_named | pl.Series(is_inside))
        if chosen.is_empty():
            raise nothing_matches("call, operator or range in which the host waits", pattern, calls)
        is_chosen = draft.host_waits["moment"].is_in(chosen["moment"].implode())
        draft.drop_host_waits(is_chosen & (draft.host_waits["kind"] == Kind.SYNC.value))
        draft.assume("The host does not need the results that it waited for.")


@dataclass(frozen=True)
class FreeSms:
    """These kernels leave enough SMs free for other streams' kernels to start beside them."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--free-sms", self.selector]

    def apply(self, draft: Draft) -> None:
        rows, waits = select_rows(draft, self.selector), draft.waits
        if not (rows[draft.graph.waits.filter(kind=Kind.SMS.value)["source"]]).any():
            raise InputError(
                f"nothing waited for SMs behind {self.selector!r}: no row of another stream "
                "started late as one of them ended."
            )
        draft.drop_waits(rows[waits["source"]] & (waits["kind"].to_numpy() == Kind.SMS))
        draft.bounds_gain = True
        draft.assume("The kernels take no longer on fewer SMs.")


@dataclass(frozen=True)
class Drop:
    """These calls do not happen, and nor does the host's work to make them."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--drop", self.selector]

    def apply(self, draft: Draft) -> None:
        chosen = select_rows(draft, self.selector)
        operations = draft.numbers("collective_id")
        if (np.isin(operations, operations[chosen & (operations != NONE)]) & ~chosen).any():
            chosen |= np.isin(operations, operations[chosen & (operations != NONE)])
            draft.assume("A call that one rank drops is dropped on every rank of its group.")
        if (chosen & draft.where(pl.col("unmatched"))).any():
            draft.bounds_gain = True
            draft.assume("What these calls waited for other ranks does not move to later calls.")
        charge_host(draft, np.flatnonzero(chosen), -1)
        draft.drop(chosen)
        # A wait for a dropped call may also stand for those ahead of it that have no other.
        is_awaited = np.append(draft.where(pl.col("kind").is_null()), True)
        is_awaited[draft.waits.filter(pl.col("basis") <= Basis.POOLED.value)["source"]] = True
        ahead = draft.previous("lane", draft.where(IS_QUEUED))
        computes = draft.where(IS_COMPUTE.any().over("owner", "lane"))
        draft.detach(np.zeros_like(chosen), chosen & ~computes & is_awaited[ahead])
        draft.assume(f"The job does without {self.selector!r}, and nothing takes its place.")


def charge_host(draft: Draft, at: Ints, calls: Ints | int) -> None:
    """Gives the host so many more calls like these rows to make, at each one's launch."""
    gaps, moments = draft.moments["gap_ns"].to_numpy(), draft.numbers("moment")
    # The kernels of a CUDA graph share one launch.
    own = (moments[at] != NONE) & (np.bincount(moments + 1)[moments[at] + 1] == 1)
    if own.any():
        enqueues = moments[at[own]]
        call_ns = min(float(np.median(gaps[enqueues])), _LONGEST_CALL_NS)
        draft.set_gaps(enqueues, gaps[enqueues] + call_ns * np.full(len(at), calls)[own])
