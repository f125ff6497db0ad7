"""Changes to the time of transfers. Waiting for other ranks stays as the replay makes it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.selection import (
    narrowest_first,
    select_communication,
    select_rows,
)
from overlaptrace.analysis.costs.emulated import with_known_latencies
from overlaptrace.analysis.costs.transfers import (
    ASSUMED_LATENCY_NS,
    BUS_BYTES,
    LATENCY,
    MOVES_DATA,
    SIZE_UNKNOWN,
    SPANS_NODES,
    USUAL,
    on_link,
    transfers_of,
)
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import Mask
from overlaptrace.links.link import Link, Rate
from overlaptrace.links.measured import Measured
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration

_MAY_BE_IDLE = pl.col("unmatched") | pl.col("bytes").is_null() | (pl.col("role") == "fused")
AxisLinks = tuple[tuple[str | None, Link | float], ...]


@dataclass(frozen=True)
class OtherLinks:
    """Each axis, or with None the whole job, gets that link, or one that many times as fast."""

    links: AxisLinks

    @property
    def arguments(self) -> list[str]:
        return [word for each in self.links for word in ("--link", _typed(*each))]

    def apply(self, draft: Draft) -> None:
        moving = draft.where(MOVES_DATA)
        if not draft.graph.where(MOVES_DATA).any():
            raise InputError("the trace has no communication, so a link changes nothing.")
        asked = [
            (_typed(axis, link), select_rows(draft, f"axis:{axis}") & moving, link)
            for axis, link in self.links
            if axis
        ]
        chosen = narrowest_first("--link", asked)
        rest = moving & ~np.any([rows for rows, _ in chosen], axis=0)
        for rows, link in [*chosen, *((rest, link) for axis, link in self.links if not axis)]:
            if isinstance(link, Rate) and draft.graph.source.link is not None:
                link = link.bytes_per_s / draft.graph.source.link.bytes_per_s
            if isinstance(link, float):
                _speed_up(draft, transfers(draft, rows), link)
            else:
                _put_on(draft, transfers(draft, rows), link)


def _typed(axis: str | None, link: Link | float) -> str:
    return f"{axis}=" * bool(axis) + (f"{link:g}x" if isinstance(link, float) else link.name)


@dataclass(frozen=True)
class AsReduceScatter:
    """All-reduces become reduce-scatters, which put half the bytes on the link."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--as-reduce-scatter", self.selector]

    def apply(self, draft: Draft) -> None:
        rows = select_communication(draft, self.selector)
        rows &= draft.where(MOVES_DATA & (pl.col("collective") == "all_reduce"))
        if not rows.any():
            raise InputError(f"{self.selector!r} selects no all-reduce. Try 'all_reduce'.")
        own = transfers(draft, rows).filter(~pl.col("halved"))
        _speed_up(draft, own, 2)
        draft.update_transfers(own.select("at", halved=True))
        draft.assume("Each rank needs only its own share of the sum.")


def transfers(draft: Draft, chosen: Mask) -> pl.DataFrame:
    """Those of these rows that move data, with what `transfers_of` says, as changes left it."""
    if draft.transfers is None:
        moving, source = draft.chosen(draft.where(MOVES_DATA)), draft.graph.source
        found = transfers_of(moving, source)
        if source.emulation is not None:
            found = with_known_latencies(moving, found, source)
        draft.transfers = found.with_columns(USUAL.cast(float), LATENCY.cast(float), halved=False)
    own = draft.chosen(chosen & draft.where(MOVES_DATA & ~pl.col("fixed")))
    return own.drop("stride").join(draft.transfers, on="at", maintain_order="left")


def retime(draft: Draft, own: pl.DataFrame, *, scaled: bool = False) -> None:
    """Gives `transfers` a new usual `time`, between `least` and `most`, and a new `latency`.

    A call changes in proportion, but what it took beyond twice the usual was a stall, and stays.
    So does all that an unmatched call took beyond the usual, unless it is `scaled` for a bound.
    """
    time, keeps_its_excess = pl.col("time"), pl.col("unmatched") & (not scaled)
    moved = pl.min_horizontal("cost_ns", pl.when(keeps_its_excess).then(USUAL).otherwise(2 * USUAL))
    share = (moved / USUAL).fill_nan(1)
    cost = pl.col("cost_ns") + share * (time - USUAL)
    below, above = (share * (pl.col(end) - time).abs() / cost.clip(1) for end in ("least", "most"))
    draft.set_cost(own["at"], *own.select(a=cost, b=below, c=above).to_numpy().T)
    draft.update_transfers(own.select("at", usual_ns="time", latency_ns="latency"))


def _within(own: pl.DataFrame, time: pl.Expr, doubt: pl.Expr, if_idle: pl.Expr) -> pl.DataFrame:
    """`if_idle` is the time of a call that may have spent its own on anything but the link."""
    other = pl.when(_MAY_BE_IDLE).then(if_idle)
    least, most = pl.min_horizontal(time - doubt, other), pl.max_horizontal(time + doubt, other)
    return own.with_columns(time=time, least=least, most=most)


def matter(own: pl.DataFrame, condition: pl.Expr, share: float = 0.01) -> bool:
    """Whether those of the transfers that meet the condition hold a notable part of their time."""
    return bool(own.filter(condition)["cost_ns"].sum() > share * float(own["cost_ns"].sum()))


def _speed_up(draft: Draft, own: pl.DataFrame, speed: float) -> None:
    wire, own = USUAL - LATENCY, own.with_columns(latency=LATENCY)
    unsure = pl.min_horizontal(LATENCY, wire) * pl.col("is_assumed")
    own = _within(own, LATENCY + wire / speed, unsure * abs(1 - 1 / speed), if_idle=USUAL)
    retime(draft, own, scaled=True)
    if own.select(unsure.sum() > 0.05 * USUAL.sum()).item():
        draft.assume(
            "A group's messages all have one size, which does not show their latency. "
            f"{duration(ASSUMED_LATENCY_NS)} of each is taken to be latency, and stays."
        )
    if matter(own, pl.col("bytes").is_null()):
        draft.assume(
            "Transfers without a recorded size are scaled whole, with their latency. Record "
            "shapes (torch.profiler) or NCCL's ranges (Nsight Systems) to have sizes."
        )
    if _hold_more_than_transfer(draft, own):
        draft.bounds_gain |= speed > 1
        draft.bounds_loss |= speed < 1


def _put_on(draft: Draft, own: pl.DataFrame, link: Link) -> None:
    if matter(own, SIZE_UNKNOWN):
        raise InputError(
            f"the trace lacks the sizes of its messages or groups, so their time on {link.name} "
            "is unknown. Give a factor, such as --link 2x, or record shapes (torch.profiler) or "
            "NCCL's ranges (Nsight Systems)."
        )
    own, time = own.filter(~SIZE_UNKNOWN), pl.col("time")
    if isinstance(link, Rate):
        draft.assume("The rate is bus bandwidth, as nccl-tests counts it. Latency stays.")
        own = own.with_columns(time=LATENCY + 1e9 * BUS_BYTES / link.bytes_per_s, latency=LATENCY)
        doubt = LATENCY * pl.col("is_assumed")
    else:
        draft.assume(f"Transfers on {link.name} take what they do on idle GPUs, which is a floor.")
        own, doubt = own.hstack(on_link(own, link)), time * pl.col("doubt")
    if isinstance(link, Measured) and not link.spans_nodes and matter(own, SPANS_NODES):
        draft.assume(
            f"{link.name} measured one node, so the network between nodes is taken to be that of "
            f"{link.shape.name}. Run nccl-tests across nodes."
        )
    retime(draft, _within(own, time, doubt, if_idle=USUAL - LATENCY + time))
    # If a call held waiting, the old link was faster than it looks, so only a gain is bounded.
    is_faster = own.select(time.sum() < USUAL.sum()).item()
    draft.bounds_gain |= _hold_more_than_transfer(draft, own) and is_faster


def _hold_more_than_transfer(draft: Draft, own: pl.DataFrame) -> bool:
    if matter(own, pl.col("unmatched")):
        draft.assume(
            "Collectives that were not matched across ranks may hold waiting for other ranks, "
            "which is taken for transfer."
        )
    if matter(own, pl.col("role") == "fused"):
        draft.assume("Kernels that also compute are changed as if they only moved data.")
    return matter(own, _MAY_BE_IDLE)
