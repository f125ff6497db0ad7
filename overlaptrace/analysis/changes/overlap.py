"""Changes that put a collective beside the compute that it depends on, or that came before it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.order import issue_with, leave_compute_stream
from overlaptrace.analysis.changes.selection import select_communication
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.edges import Basis, Mask
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE
from overlaptrace.support.arrays import Ints
from overlaptrace.support.errors import InputError

_CHUNKS_OF_AN_UNKNOWN_GROUP, _MOST_CHUNKS = 4, 16
# The last piece of what is reduced is ready only when the compute ends.
_PIECES = 16
_STEP = ("owner", "device", "step")
_COLUMNS = (
    *(*_STEP, "lane", "order", "fixed", "kind", "category", "phase", "cost_ns"),
    *("collective", "group_size", "unmatched"),
)
_GATHERS = (pl.col("collective") == "all_gather").fill_null(False)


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
        chunk_rows, cuts = _chunks(draft, gemms, counts), calls["chunks"].to_numpy() - 1
        at = _chunks(draft, calls["at"].to_numpy(), cuts)
        pieces = calls[np.repeat(np.arange(calls.height), cuts)]
        # The pieces of all calls on one side of a GEMM are spread evenly over its chunks.
        time = pl.col("time")
        middle = ((time.cum_sum() - time / 2) / time.sum()).over("gemm", "gathers")
        nth = (middle * (pl.col("chunks") - 1)).floor().cast(pl.Int64) + pl.col("gathers")
        pieces = pieces.with_columns(time=draft.numbers("cost_ns")[at] + 1).with_columns(nth=nth)
        firsts = (np.cumsum(counts) - counts)[np.searchsorted(gemms, pieces["gemm"])]
        chunk, gathers = chunk_rows[firsts + pieces["nth"].to_numpy()], pieces["gathers"].to_numpy()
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
        rows = _in_order(draft, self.selector).filter(pl.col("is_main") | IS_COMM)
        resumes = IS_COMPUTE & IS_COMM.shift(fill_value=True).over(_STEP)
        rows = rows.with_columns(resumes=resumes, stretch=resumes.cum_sum())
        # Chosen calls with no more than casts and copies between them move together. Among other
        # calls their pieces could fall differently on each rank, which would hang.
        is_heavy = IS_GEMM.any().over("stretch") | ~IS_GEMM.any().over(_STEP)
        others = (IS_COMM & ~pl.col("chosen")).any().over("stretch").shift(fill_value=False)
        opens = (pl.col("resumes") & (is_heavy | others)) | pl.struct(_STEP).is_first_distinct()
        rows = rows.with_columns(window=opens.cum_sum())
        calls = _with_anchors(draft, rows)
        gathers, reductions = calls.filter(_GATHERS), calls.filter(~_GATHERS)
        # With even readiness only the first piece and the last decide when a reduction ends.
        at, cost = reductions["at"].to_numpy(), reductions["cost_ns"].to_numpy()
        early, last = draft.split(at, np.full(len(at), 2)).reshape(-1, 2).T
        draft.set_cost(np.append(early, last), np.append(cost - cost / _PIECES, cost / _PIECES))
        draft.update(early, prompt=True)
        anchors = np.append(gathers["anchor"], reductions["anchor"])
        issue_with(draft, np.append(gathers["at"], early), anchors, after=False)
        if not gathers.is_empty():
            draft.assume("The gather does not need the compute that it now runs beside.")
        if not reductions.is_empty():
            draft.assume("What is reduced becomes ready evenly, and is not one large tensor.")
        draft.bounds_gain |= not reductions.is_empty() or bool(calls["unmatched"].any())


def _with_anchors(draft: Draft, rows: pl.DataFrame) -> pl.DataFrame:
    """The chosen calls that can go earlier, each with the compute row that opens its `window`.

    Gradients come only from the backward pass, so for a reduction that opens it, if it has one.
    """
    compute, at = rows.filter(IS_COMPUTE), pl.col("at")
    firsts = compute.group_by("window").agg(
        first=at.first(), backward=at.filter(pl.col("phase") == "backward").first()
    )
    waits = draft.waits.filter(pl.col("basis") <= Basis.POOLED.value).cast(pl.Int64)
    awaited = waits.join(compute.select("order", source="at"), on="source").group_by(at="row")
    calls = rows.filter("chosen").join(firsts, on="window", maintain_order="left")
    calls = calls.join(
        awaited.agg(until=pl.max("order")), on="at", how="left", maintain_order="left"
    )
    calls = calls.with_columns(anchor=pl.coalesce(pl.when(~_GATHERS).then("backward"), "first"))
    # A call that waits only for earlier compute, as the one ahead of it does, is early already.
    until = pl.coalesce(pl.col("until").forward_fill().over("window", "lane"), "order")
    return calls.filter(until >= pl.Series(draft.numbers("order")[calls["anchor"]]))


def is_main_compute(draft: Draft) -> Mask:
    """Compute on the stream on which its device computes most."""
    return np.asarray(draft.where(IS_COMPUTE) & (draft.compute_shares() == 1))


def issue_after(draft: Draft, at: Ints, producers: Ints) -> None:
    draft.move(at, producers, after=True)
    draft.add_waits(producers, at)


def _in_order(draft: Draft, selector: str) -> pl.DataFrame:
    chosen = select_communication(draft, selector)
    rows = draft.with_at(*_COLUMNS, chosen=chosen, is_main=is_main_compute(draft))
    return rows.filter(~pl.col("fixed")).sort("owner", "device", "order")


def _chunks(draft: Draft, at: Ints, counts: Ints) -> Ints:
    """Splits the rows into pieces that take no longer together than each did whole."""
    pieces = draft.split(at, counts)
    draft.update(np.delete(pieces, np.cumsum(counts) - counts), prompt=True)
    return pieces
