"""Changes to the order of work. A trace cannot prove that the moved work is independent."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.selection import select_communication, select_rows
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import NONE, Mask
from overlaptrace.analysis.graph.program import IS_QUEUED
from overlaptrace.model.trace import IS_COMPUTE
from overlaptrace.support.arrays import Ints
from overlaptrace.support.errors import InputError

_STEP = ("owner", "step")
_ON_A_LANE = (*_STEP, "lane", "order")
_WEIGHT_BUCKETS = 8


@dataclass(frozen=True)
class Hide:
    """Collectives run on a stream of their own, and only the end of their step waits for them."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--hide", self.selector]

    def apply(self, draft: Draft) -> None:
        chosen = select_communication(draft, self.selector) & ~draft.where(pl.col("fixed"))
        draft.move_to_own_stream(chosen)
        draft.detach(np.zeros_like(chosen), chosen)
        rows = draft.with_at(*_ON_A_LANE, chosen=chosen).drop_nulls("step").sort("order")
        lasts = rows.filter("chosen").group_by(*_STEP, "lane").agg(source=pl.last("at"))
        firsts = rows.group_by("owner", "lane", next="step").agg(pl.first("at"))
        following = draft.steps.select(*_STEP, next=pl.col("step").shift(-1).over("owner"))
        pairs = lasts.join(following, on=_STEP).join(firsts, on=["owner", "next"])
        draft.add_waits(*pairs.select("source", "at").sort("source", "at"))
        draft.bounds_gain = True
        draft.assume(f"Nothing in the step needs the result of {self.selector!r}.")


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
        moved = select_rows(draft, self.selector)
        anchors = select_rows(draft, self.anchor) & ~moved
        if not anchors.any():
            raise InputError(f"{self.selector!r} holds all of {self.anchor!r}. Name two things.")
        if not draft.where(IS_QUEUED)[moved].all():
            raise InputError(
                f"the host runs {self.selector!r} itself, and only work on a stream can be moved. "
                "For a collective, try --prefetch or --hide."
            )
        edge = pl.col("at").list.get(-1 if self.after else 0)
        pairs = _runs(draft, moved).join_asof(
            _runs(draft, anchors).select(*_STEP, "order", anchor=edge),
            on="order",
            by=_STEP,
            strategy="forward" if self.after else "backward",
            check_sortedness=False,
        )
        # Of several runs that face one anchor, the others are of iterations that have none.
        pairs = pairs.drop_nulls("anchor").unique(
            "anchor", keep="last" if self.after else "first", maintain_order=True
        )
        if pairs.is_empty():
            side = "followed" if self.after else "preceded"
            raise InputError(f"{self.selector!r} is in no step {side} by {self.anchor!r}.")
        at, anchor = pairs.select("at", "anchor").explode("at").to_numpy().T
        lanes, ahead = draft.numbers("lane"), draft.previous("lane", draft.where(IS_QUEUED))
        draft.move(at, anchor, after=self.after)
        # Rows of another stream stay on it, and wait for the anchor's stream at the new place.
        across = lanes[at] != lanes[anchor]
        awaited_lane = np.full(draft.row_count, NONE)
        awaited_lane[at[across]] = lanes[anchor[across]]
        draft.drop_waits(awaited_lane[draft.waits["row"]] == lanes[draft.waits["source"]])
        draft.add_waits((anchor if self.after else ahead[anchor])[across], at[across])
        draft.assume(f"{self.selector!r} and the work that it passes do not need each other.")


def _runs(draft: Draft, chosen: Mask) -> pl.DataFrame:
    """The chosen rows that follow one another on a stream in one step, as lists `at`."""
    rows = draft.with_at(*_ON_A_LANE, chosen=chosen).sort("owner", "lane", "order")
    rows = rows.with_columns(run=pl.struct(*_STEP, "lane", "chosen").rle_id())
    runs = rows.filter("chosen").drop_nulls("step").group_by("run")
    return runs.agg(pl.col(*_STEP, "order").first(), "at").sort("order")


@dataclass(frozen=True)
class Prefetch:
    """Each selected collective but a step's first starts where the one before it did.

    Weights that are gathered all at once, between two steps, arrive during the forward pass.
    """

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--prefetch", self.selector]

    def apply(self, draft: Draft) -> None:
        rows = draft.with_at(
            *(*_ON_A_LANE, "device", "fixed", "kind", "category", "phase", "group", "cost_ns"),
            chosen=select_communication(draft, self.selector),
        )
        rows = rows.filter(~pl.col("fixed")).drop_nulls("step").sort("order")
        gemms = (IS_COMPUTE & IS_GEMM).fill_null(False)
        rows = rows.with_columns(done=(gemms.cum_sum() / gemms.sum()).over(_STEP))
        chosen = rows.filter("chosen")
        if chosen.height and chosen.select(pl.col("done").is_in([0.0, 1.0]).all()).item():
            _beside_the_forward_pass(draft, chosen, rows.filter(gemms))
            return
        earlier = pl.col("at").shift().over(*_STEP, "device", "group")
        pairs = chosen.select("at", ahead=earlier).drop_nulls()
        if pairs.is_empty():
            raise InputError(f"no step has two calls of {self.selector!r}, so none can go earlier.")
        at, ahead = pairs.to_numpy().T
        issue_with(draft, at, ahead, after=True)
        draft.add_waits(ahead, at)
        draft.assume(
            f"Each call of {self.selector!r} needs nothing from the work that it passes, and there "
            "is memory for two results at once."
        )


def _beside_the_forward_pass(draft: Draft, calls: pl.DataFrame, gemms: pl.DataFrame) -> None:
    """Cuts each step's calls into buckets, and has each GEMM wait only for its share of them.

    In a steady job, one step's last calls may as well be the same step's first.
    """
    counts = calls.select(-(-_WEIGHT_BUCKETS // pl.len().cast(pl.Int64).over(_STEP))).to_series()
    chosen = leave_compute_stream(draft, calls["at"].to_numpy())
    draft.detach(chosen, chosen)
    at = draft.split(calls["at"].to_numpy(), counts.to_numpy())
    buckets = calls.select(_STEP)[np.repeat(np.arange(calls.height), counts)].with_columns(at=at)
    buckets = buckets.with_columns(share=(pl.int_range(pl.len()) / pl.len()).over(_STEP))
    # A backward pass takes about twice as long as the forward pass.
    cost = pl.col("cost_ns")
    is_forward = pl.col("phase").eq("forward").fill_null(3 * cost.cum_sum() <= cost.sum())
    forward = gemms.filter((is_forward | (pl.int_range(pl.len()) == 0)).over(_STEP)).select(
        *_STEP, user="at", first=pl.first("at").over(_STEP), share=cost.cum_sum().over(_STEP)
    )
    forward = forward.with_columns((pl.col("share") / pl.last("share")).over(_STEP))
    buckets = buckets.join_asof(
        forward,
        on="share",
        by=_STEP,
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    at, first, user = buckets.select("at", "first", "user").to_numpy().T
    ahead = draft.previous("lane", np.ones(draft.row_count, bool))
    draft.move(at, first, after=False)
    draft.add_waits(np.append(ahead[first], at), np.append(at, user))
    draft.assume(
        f"The weights are gathered in {_WEIGHT_BUCKETS} or more buckets, in the order in which the "
        "forward pass needs them."
    )


def leave_compute_stream(draft: Draft, at: Ints) -> Mask:
    """Moves those of these calls that share a stream with compute. Returns all as a mask."""
    chosen = draft.mask(at)
    draft.move_to_own_stream(chosen & draft.where(IS_COMPUTE.any().over("owner", "lane")))
    return chosen


def issue_with(draft: Draft, at: Ints, anchors: Ints, *, after: bool) -> None:
    """Each call can start as soon as its anchor could, whatever it waited for before."""
    chosen = leave_compute_stream(draft, at)
    heirs = pl.DataFrame({"row": anchors, "at": at}).cast(pl.Int32)
    inherited = draft.waits.join(heirs, on="row", maintain_order="left")
    ahead = draft.previous("lane", np.ones_like(chosen))
    draft.detach(chosen, np.zeros_like(chosen))
    draft.move(at, anchors, after=after)
    draft.add_waits(inherited["source"], inherited["at"], inherited["basis"].to_numpy())
    draft.add_waits(ahead[anchors], at)
