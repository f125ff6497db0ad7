"""Fills gradient buckets again at another size, as DDP's reducer would."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.durations import charge_host
from overlaptrace.analysis.changes.link import transfers
from overlaptrace.analysis.changes.order import leave_compute_stream
from overlaptrace.analysis.changes.overlap import is_main_compute, issue_after
from overlaptrace.analysis.costs.transfers import GROUP, USUAL, at_other_sizes
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.analysis.graph.draft import Draft
from overlaptrace.analysis.graph.program import Program
from overlaptrace.model.trace import IS_COMPUTE
from overlaptrace.support.arrays import Ints
from overlaptrace.support.errors import InputError

MIB = 1 << 20
# A smaller reduction outside a gradient's hook carries a loss, a flag or statistics.
SMALLEST_BUCKET_BYTES = 128 << 10
_CALL, _PHASE = pl.col("call_at"), pl.col("phase")
_SERIES = ("owner", "device", "step", "pass", "group", "collective")
# How far the time of a message at a size that was not recorded may be off.
_DOUBT = 0.05
_EMPTY_KERNEL_NS = 2_000
_IS_BUCKET = (
    pl.col("collective").is_in(["all_reduce", "reduce_scatter"])
    & (pl.col("axis").fill_null("dp") == "dp")
    & _PHASE.ne_missing("forward")
    & (pl.col("accumulates") | (pl.col("bytes") >= SMALLEST_BUCKET_BYTES))
)


@dataclass(frozen=True)
class Rebucket:
    """A bucket is sent once it holds this many MiB of whole gradients, or the pass has ended."""

    size_mb: float

    @property
    def arguments(self) -> list[str]:
        return ["--bucket-mb", f"{self.size_mb:g}"]

    def apply(self, draft: Draft) -> None:
        old = transfers(draft, draft.where(_IS_BUCKET)).drop_nulls(["step", "bytes"])
        if old.is_empty():
            raise InputError(
                "--bucket-mb found no gradient buckets: no all-reduce or reduce-scatter on the dp "
                "axis has a recorded size. FSDP has none, as it reduces each wrapped module whole."
            )
        new = self._filled(_gradients(draft, old)).sort("call_at", maintain_order=True)
        counts, calls = np.bincount(new["call_at"], minlength=draft.row_count), old["at"].to_numpy()
        charge_host(draft, calls, counts[calls] - 1)
        draft.drop(draft.mask(calls[counts[calls] == 0]))
        # Each new bucket is a piece of the old one that held its last gradient.
        new = new.with_columns(at=draft.split(np.flatnonzero(counts), counts[counts > 0]))
        for _, own in old.group_by(*GROUP, "collective"):
            _price(draft, own, new)
        at, producers = (
            new.filter(~pl.col("ends_call")).select("at", "producer").drop_nulls().to_numpy().T
        )
        draft.drop_waits(leave_compute_stream(draft, at)[draft.waits["row"]])
        issue_after(draft, at, producers)

    def _filled(self, gradients: pl.DataFrame) -> pl.DataFrame:
        """The gradients that close a bucket, each with that bucket's `bytes`."""
        is_last = pl.struct(_SERIES).is_last_distinct()
        filled, totals = 0.0, []
        for size, ends in gradients.select("bytes", is_last).iter_rows():
            filled += size
            closes = ends or round(filled) >= self.size_mb * MIB
            totals.append(round(filled) if closes else None)
            filled *= not closes
        return gradients.with_columns(bytes=pl.Series(totals, dtype=pl.Int64)).drop_nulls("bytes")


def largest_bucket_bytes(program: Program) -> int:
    """No size makes a larger one, since a bucket holds the gradients of one step at most."""
    steps = program.rows.filter(_IS_BUCKET).group_by("owner", "step").agg(pl.sum("bytes"))
    return int(steps["bytes"].to_numpy().max(initial=0))


def _price(draft: Draft, old: pl.DataFrame, new: pl.DataFrame) -> None:
    """Gives one group's new buckets the times that its old ones suggest."""
    # An unmatched call holds waiting, which comes once. The best rate shows what is transfer.
    latency = old["latency_ns"].to_numpy().min()
    byte_ns = old.select(((USUAL - latency) / pl.col("bytes").clip(1)).min()).item()
    at_best = latency + byte_ns * pl.col("bytes")
    waited = (pl.col("cost_ns") - at_best).clip(0)
    kept = pl.when(pl.col("at").is_in(new["call_at"].implode())).then("at")
    merged = old.with_columns(call_at=kept.backward_fill().over("owner", order_by="order"))
    merged = merged.group_by(_CALL).agg(pl.col("unmatched").any(), waited=waited.max())
    new = new.join(merged, on="call_at")
    new = new.with_columns(between=at_other_sizes(old, new["bytes"]))
    usual = pl.when("unmatched").then(at_best).otherwise("between")
    cost = usual + pl.col("waited") * (pl.col("unmatched") & (pl.col("at") == _CALL))
    doubt = _DOUBT * ~pl.col("bytes").is_in(old["bytes"].implode())
    above = doubt * (1 + (pl.col("between") - usual).clip(0) / cost.clip(1) / _DOUBT)
    draft.set_cost(new["at"], *new.select(a=cost, b=doubt, c=above).to_numpy().T)
    draft.update(new["at"], bytes=new["bytes"])
    draft.update_transfers(new.select("at", usual_ns=usual))


def _gradients(draft: Draft, buckets: pl.DataFrame) -> pl.DataFrame:
    """In order: each gradient's `bytes`, the row that is its `producer`, and its bucket `call_at`.

    A trace does not give a gradient's size, so each takes a share of its bucket.
    """
    passes = _passes(draft)
    calls = buckets.with_columns(**{"pass": passes[buckets["at"]]}).sort("owner", "device", "order")
    # With no phases, nothing shows where the backward pass begins, before the first bucket.
    in_pass = (_PHASE == "backward").fill_null(~pl.struct(_SERIES).is_first_distinct())
    calls = calls.select(*_SERIES, "order", "bytes", call_at="at", in_pass=in_pass)
    made = _producers(draft, passes).join_asof(
        calls.select("owner", "pass", "order", "call_at", "in_pass"),
        on="order",
        by=["owner", "pass"],
        strategy="forward",
        check_sortedness=False,
    )
    made = made.filter("in_pass").select("call_at", "producer", "weight")
    found = calls.join(made, on="call_at", how="left", maintain_order="left_right")
    if found["producer"].has_nulls():
        draft.assume("A bucket whose gradients the trace does not show can be cut at any MiB.")
    cuts = np.where(found["producer"].is_null(), -(-found["bytes"].to_numpy() // MIB), 1)
    found = found[np.repeat(np.arange(found.height), cuts.clip(1))]
    nth, weight = pl.int_range(pl.len()).over(_CALL), pl.col("weight").fill_null(1)
    found = found.with_columns(nth=nth, left=pl.len().over(_CALL) - nth - 1)
    # Every rank and step must cut alike.
    found = found.with_columns(weight.median().over("bytes", "nth", "left"))
    size = pl.col("bytes") * weight / weight.sum().over(_CALL)
    found = found.with_columns(bytes=size, ends_call=pl.col("left") == 0)
    return found.sort(_SERIES, maintain_order=True)


def _passes(draft: Draft) -> Ints:
    """For each row, a number that stays the same through a backward pass."""
    order = np.lexsort([draft.numbers(key) for key in ("order", "device", "owner")])
    passes = np.empty(draft.row_count, np.int64)
    passes[order] = np.cumsum(draft.where((_PHASE == "forward") & IS_COMPUTE & IS_GEMM)[order])
    return passes


def _producers(draft: Draft, passes: Ints) -> pl.DataFrame:
    """The kernels that make a gradient ready, each with a `weight` that goes with its size."""
    may_be = is_main_compute(draft) & draft.where(_PHASE.fill_null("backward") == "backward")
    if (in_hooks := may_be & draft.where(pl.col("accumulates"))).any():
        # A hook's kernel has a block for each piece of its gradient.
        compute, grid = draft.chosen(in_hooks), pl.col("grid")
        time = pl.col("cost_ns") - _EMPTY_KERNEL_NS
        weight = pl.when(grid.n_unique() > 1).then(grid).otherwise(time)
    else:
        compute, weight = draft.chosen(may_be & draft.where(IS_GEMM)), pl.col("cost_ns")
        draft.assume(
            "The trace does not show gradients' hooks, so each backward GEMM is taken to make a "
            "share of its bucket in proportion to its time."
        )
    compute = compute.with_columns(**{"pass": passes[compute["at"]]}, weight=weight.clip(1))
    compute = compute.sort("owner", "device", "order")
    return compute.select("owner", "pass", "order", "weight", producer="at")
