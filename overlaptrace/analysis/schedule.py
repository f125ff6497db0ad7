"""A timeline as an expert reads it: kernels and collective calls, and what each waited for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.analysis.ranks.calls import collective_calls
from overlaptrace.model.spans import Ints
from overlaptrace.model.trace import DURATION, IS_COMPUTE

# A side stream that only packs and casts for its collectives is not a compute stream.
_COMPUTE_STREAM_SHARE = 0.3
# How long after it could start a kernel may take to do so: a GPU's queue, or a thread's wake-up.
_GPU_LATENCY_NS = 15_000
_CPU_LATENCY_NS = 1_000_000


@dataclass(frozen=True, eq=False)
class Schedule:
    timeline: Timeline

    @property
    def on_cpu(self) -> bool:
        return self.timeline.device is None

    @property
    def latency_ns(self) -> int:
        return _CPU_LATENCY_NS if self.on_cpu else _GPU_LATENCY_NS

    @cached_property
    def kernels(self) -> pl.DataFrame:
        """Compute by start time. On a CPU, the ops of one enqueued task are one kernel."""
        kept = ("start_ns", "end_ns", "name", "stream", "step", "label", "launch_ns", "correlation")
        rows = self.timeline.rows.filter(IS_COMPUTE).select(
            *kept,
            "grid",
            "block",
            "category",
            is_gemm=pl.col("category").is_in(["gemm", "convolution"]),
            is_optimiser=pl.col("category") == "optimizer",
            ops=pl.lit(1, pl.UInt32),
        )
        if self.on_cpu:
            rows = _tasks(rows, self.timeline.tasks)
        return rows.sort("start_ns", "stream")

    @cached_property
    def kernel_starts(self) -> Ints:
        return self.kernels["start_ns"].to_numpy()

    @cached_property
    def compute_streams(self) -> set[int]:
        busy = self.kernels.group_by("stream").agg(time=DURATION.sum())
        main = busy.filter(pl.col("time") >= _COMPUTE_STREAM_SHARE * pl.col("time").max())
        return set(main["stream"])

    @cached_property
    def calls(self) -> pl.DataFrame:
        """Communication by start time, with `exposed_ns`. Rows of one operation are one call."""
        return collective_calls(self.timeline)

    @cached_property
    def waits(self) -> pl.DataFrame:
        """Recorded stream waits, with `ready_ns`: when the awaited stream's work had ended."""
        awaited = (
            self.timeline.rows.select(
                on_stream="stream", on_correlation="correlation", end="end_ns"
            )
            .drop_nulls()
            .sort("on_correlation", "end")
        )
        waits = self.timeline.waits
        if waits.is_empty():
            return waits.with_columns(ready_ns=pl.lit(None, pl.Int64))
        return (
            waits.sort("on_correlation")
            .join_asof(awaited, on="on_correlation", by="on_stream", check_sortedness=False)
            .rename({"end": "ready_ns"})
            .sort("correlation")
        )

    @cached_property
    def follows_a_wait(self) -> pl.Series:
        """For each kernel: whether its stream may have been told to wait just before it."""
        kernels = self.kernels
        result = np.zeros(kernels.height, bool)
        streams, ids = kernels["stream"].to_numpy(), kernels["correlation"].fill_null(-1).to_numpy()
        for (stream,), waits in self.waits.partition_by("stream", as_dict=True).items():
            own = np.flatnonzero(streams == stream)
            waits_so_far = np.searchsorted(waits["correlation"].to_numpy(), ids[own])
            result[own] = np.diff(np.maximum.accumulate(waits_so_far), prepend=0) > 0
        if self.on_cpu or self.waits.is_empty():
            return pl.Series(result)
        # The nodes of a CUDA graph share one launch, and their edges are not recorded as waits.
        every_id = self.timeline.rows["correlation"]
        in_graphs = every_id.filter(every_id.is_duplicated()).unique()
        return pl.Series(result) | kernels["correlation"].is_in(in_graphs.implode()).fill_null(True)


def _tasks(ops: pl.DataFrame, names: pl.DataFrame) -> pl.DataFrame:
    """A task without a name takes that of its longest op."""
    own = ("end_ns", "name", "is_gemm", "is_optimiser", "ops")
    tasks = (
        ops.filter(pl.col("correlation").is_not_null())
        .sort("start_ns")
        .group_by("stream", "correlation")
        .agg(
            pl.exclude(*own).first(),
            pl.col("end_ns").max(),
            pl.col("name").get(DURATION.arg_max()),
            pl.col("is_gemm", "is_optimiser").any(),
            pl.col("ops").sum(),
        )
        .join(
            names.select("correlation", task="name").unique("correlation"),
            on="correlation",
            how="left",
        )
        .with_columns(name=pl.coalesce("task", "name"))
    )
    return pl.concat([tasks.select(ops.columns), ops.filter(pl.col("correlation").is_null())])
