"""Changes that put a collective beside the compute that it depends on, or that came before it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.order import issue_with, leave_compute_stream
from overlaptrace.analysis.changes.selection import select_communication
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import Basis
from overlaptrace.analysis.graph.program import DELAYS
from overlaptrace.model.spans import Ints
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE
from overlaptrace.support.errors import InputError

_CHUNKS_OF_AN_UNKNOWN_GROUP, _MOST_CHUNKS = 4, 16
# The last piece of what is reduced is ready only when the compute ends.
_PIECES = 16
_STEP = ("owner", "device", "step")
_GATHERS = (pl.col("collective") == "all_gather").fill_null(False)
_COST = pl.col("cost_ns")
IS_MAIN_COMPUTE = IS_COMPUTE & (pl.col("lane") == pl.col("main_lane"))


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
        each = pl.when(IS_COMPUTE & IS_GEMM).then("at")
        gemm = pl.when(_GATHERS).then(each.backward_fill()).otherwise(each.forward_fill())
        chunks = pl.col("group_size").fill_null(_CHUNKS_OF_AN_UNKNOWN_GROUP).clip(2, _MOST_CHUNKS)
        calls = (
            _in_order(draft, self.selector)
            .with_columns(gemm=gemm.over(_STEP), gathers=_GATHERS)
            .filter("chosen", pl.col("gemm").is_not_null())
            .with_columns(chunks=chunks.max().over("gemm"))
        )
        if calls.is_empty():
            raise InputError(f"{self.selector!r} has no GEMM beside it to overlap with.")
        chosen = leave_compute_stream(draft, calls["at"].to_numpy())
        gathers = draft.where(_GATHERS)
        draft.detach(chosen & ~gathers, chosen & gathers)
        gemms, counts = calls.select("gemm", "chunks").unique().sort("gemm").to_numpy().T
        chunk_rows = draft.split(gemms, counts)
        pieces = _pieces(draft, calls, calls["chunks"].to_numpy() - 1, "gemm", "gathers")
        middle = (pl.col("done") - pl.col("part") / 2) * (pl.col("chunks") - 1)
        nth = (
            pieces.select(middle.floor().cast(pl.Int64) + pl.col("gathers")).to_series().to_numpy()
        )
        chunk = chunk_rows[
            (np.cumsum(counts) - counts)[np.searchsorted(gemms, pieces["gemm"])] + nth
        ]
        at, gathers = pieces["at"].to_numpy(), pieces["gathers"].to_numpy()
        draft.add_waits(at[gathers], chunk[gathers])
        issue_after(draft, at[~gathers], chunk[~gathers])
        draft.assume("The chunks take no longer together than the whole GEMM and transfer did.")
        draft.bounds_gain |= bool(calls["unmatched"].any())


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
        rows = _in_order(draft, self.selector).filter(IS_MAIN_COMPUTE | IS_COMM)
        resumes = IS_COMPUTE & IS_COMM.shift(fill_value=True).over(_STEP)
        rows = rows.with_columns(resumes=resumes, stretch=resumes.cum_sum())
        # Chosen calls with no more than casts and copies between them move together. Among other
        # calls their pieces could fall differently on each rank, which would hang.
        is_heavy = IS_GEMM.any().over("stretch") | ~IS_GEMM.any().over(_STEP)
        others = (IS_COMM & ~pl.col("chosen")).any().over("stretch").shift(fill_value=False)
        opens = (pl.col("resumes") & (is_heavy | others)) | pl.struct(_STEP).is_first_distinct()
        rows = rows.with_columns(window=opens.cum_sum())
        compute = rows.filter(IS_COMPUTE)
        firsts = compute.group_by("window").agg(anchor=pl.first("at"), begins=pl.first("order"))
        calls = rows.filter("chosen").join(firsts, on="window", maintain_order="left")
        calls = calls.filter(pl.col("begins") < pl.col("order"))
        if not (gathers := calls.filter(_GATHERS)).is_empty():
            issue_with(draft, gathers["at"].to_numpy(), gathers["anchor"].to_numpy(), after=False)
            draft.assume("The gather does not need the compute that it now runs beside.")
        if not (reductions := calls.filter(~_GATHERS)).is_empty():
            _send_as_it_is_made(draft, reductions, compute)
            draft.assume("What is reduced becomes ready evenly, and is not one large tensor.")
        draft.bounds_gain |= not reductions.is_empty() or bool(calls["unmatched"].any())


def _send_as_it_is_made(draft: Draft, calls: pl.DataFrame, compute: pl.DataFrame) -> None:
    # A call needs no compute that came after the row that it waited for.
    waits = draft.waits.filter(pl.col("basis") <= Basis.POOLED.value).cast(pl.Int64)
    awaited = waits.join(compute.select("order", source="at"), on="source").group_by(at="row")
    calls = calls.join(
        awaited.agg(until=pl.max("order")), on="at", how="left", maintain_order="left"
    )
    as_the_one_ahead = pl.col("until").forward_fill().over("window", "lane")
    calls = calls.with_columns(pl.coalesce(as_the_one_ahead, "order"))
    compute = compute.join(
        calls.group_by("window").agg(pl.max("until")), on="window", maintain_order="left"
    )
    is_backward = pl.col("phase") == "backward"
    compute = compute.filter(pl.col("order") <= pl.col("until")).filter(
        is_backward.fill_null(False) | ~is_backward.any().over("window")
    )
    firsts = compute.group_by("window").agg(first=pl.min("order"))
    calls = calls.join(firsts, on="window", maintain_order="left")
    calls = calls.filter(pl.col("first") <= pl.col("until"))
    chosen = leave_compute_stream(draft, calls["at"].to_numpy())
    draft.detach(chosen, np.zeros_like(chosen))
    # A long kernel is cut too, so that no piece is much later than its share.
    cuts = (2 * _PIECES * _COST / _COST.sum().over("window")).fill_nan(1).ceil().clip(1)
    made = _pieces(
        draft, compute, compute.select(cuts.cast(pl.Int64)).to_series().to_numpy(), "window"
    )
    sent = _pieces(draft, calls, np.full(calls.height, _PIECES), "window").join_asof(
        made.select("window", "done", producer="at"),
        on="done",
        by="window",
        strategy="nearest",
        check_sortedness=False,
    )
    lasts = made.select("window", until="order", last="at")
    sent = sent.join_asof(lasts, on="until", by="window", check_sortedness=False)
    at, producers, last = sent.select("at", "producer", "last").to_numpy().T
    order = draft.numbers("order")
    issue_after(draft, at, np.asarray(np.where(order[producers] > order[last], last, producers)))


def with_main_lane(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds `main_lane`: the stream on which each row's device computes most."""
    busy = rows.filter(IS_COMPUTE).group_by("owner", "device", main_lane="lane").agg(_COST.sum())
    main = (
        busy.sort("cost_ns", "main_lane").unique(["owner", "device"], keep="last").drop("cost_ns")
    )
    return rows.join(
        main, on=["owner", "device"], how="left", nulls_equal=True, maintain_order="left"
    )


def issue_after(draft: Draft, at: Ints, producers: Ints) -> None:
    draft.move(at, producers, after=True)
    draft.add_waits(producers, at)


def _in_order(draft: Draft, selector: str) -> pl.DataFrame:
    rows = draft.numbered.with_columns(chosen=select_communication(draft, selector))
    return with_main_lane(rows.filter(~pl.col("fixed")).sort("owner", "device", "order"))


def _pieces(draft: Draft, rows: pl.DataFrame, counts: Ints, *together: str) -> pl.DataFrame:
    """Splits the rows. Each piece has its `part` of the rows that go `together`, and how much of
    them is `done` with it."""
    at = draft.split(rows["at"].to_numpy(), counts)
    later = np.delete(at, np.cumsum(counts) - counts)
    draft.update(later, **dict.fromkeys(DELAYS, 0))
    pieces = rows[np.repeat(np.arange(rows.height), counts)]
    pieces = pieces.with_columns(at=at, part=draft.numbers("cost_ns")[at] + 1)
    pieces = pieces.with_columns(pl.col("part") / pl.col("part").sum().over(together))
    return pieces.with_columns(done=pl.col("part").cum_sum().over(together))
