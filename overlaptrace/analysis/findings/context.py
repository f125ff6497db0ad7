"""What every finding's test reads: the graph, and each collective call with its surroundings."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.link import AxisLinks
from overlaptrace.analysis.graph.devices import IS_GEMM, Devices, Sequence
from overlaptrace.analysis.graph.edges import CPU, GPU
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.analysis.overlap.exposure import Owners
from overlaptrace.analysis.overlap.idle import IdleKey
from overlaptrace.analysis.ranks.pipelines import Pipeline
from overlaptrace.model.spans import Ints
from overlaptrace.model.trace import DURATION, IS_COMM, IS_COMPUTE
from overlaptrace.support.lookup import take

SHARDS_DATA = pl.col("axis").is_in(["dp", "fsdp"]).fill_null(False)
IS_UPDATE = ((pl.col("category") == "optimizer") | (pl.col("phase") == "optimizer")).fill_null(
    False
)
_CALL = ("launch", "rank", "device", "call")
_BLOCKING_SHARE = 0.7
_EXPOSED = pl.col("exposed_ns")
_IS_BLOCKING = (_EXPOSED > 0) & _EXPOSED.ge(_BLOCKING_SHARE * pl.col("comm_ns"))


@dataclass(frozen=True)
class DeviceTimes:
    """One device's sums over its working steps."""

    steps: int
    kernels: Counter[str]
    idle: Counter[IdleKey]
    idle_by_range: Counter[str]
    """By where the host was. `idle` instead blames the synchronisation that a gap follows."""
    sm_count: int | None


@dataclass(frozen=True, eq=False)
class Context:
    simulation: Simulation
    devices: Devices
    stretches: pl.DataFrame
    """The exposed stretches that lie in steps, as `with_causes` gives them."""
    owners: Owners
    times: Mapping[tuple[int, int, int | None], DeviceTimes]
    pipeline: Pipeline | None
    links: AxisLinks
    """Those that the job is said to have."""

    @property
    def graph(self) -> Graph:
        return self.devices.graph

    @property
    def latency_ns(self) -> int:
        """How long a row may take to start once it can: a GPU's queue, or a thread's waking."""
        return 2 * (CPU if self.graph.on_cpu else GPU).late_ns

    @cached_property
    def rank_steps(self) -> int:
        return sum(each.steps for each in self.times.values())

    @cached_property
    def step_time_ns(self) -> int:
        """Summed over all steps and ranks."""
        return int(self.graph.steps.select(DURATION.sum()).item())

    @cached_property
    def calls(self) -> pl.DataFrame:
        """The calls that move data within steps, in order of start on each device.

        It has the columns of `Matching.calls`, and:

        row, start, end     its first row in the graph, and its times on the devices' axis
        exposed_ns          as `stretches` assign it
        stall_ns            that, less its waiting for other ranks, which no reordering removes
        is_blocking         whether nearly all of it is exposed
        position            how many kernels began before it, so equal where none runs between two
        before_*, after_*   the GEMM right before and right after it: `name`, `start_ns`, `end_ns`,
                            and `free_ns`, its time with no communication beside it. Null if none.
        """
        graph, devices = self.graph, self.devices
        firsts = graph.rows.filter(IS_COMM).group_by(_CALL).agg(pl.col("row").min())
        exposed = self.stretches.group_by(_CALL).agg(exposed_ns=DURATION.sum())
        calls = (
            graph.matching.calls.filter(pl.col("step").is_not_null() & (pl.col("role") != "wait"))
            .drop("exposed_ns")
            .join(firsts, on=_CALL, nulls_equal=True)
            .join(exposed, on=_CALL, how="left", nulls_equal=True)
            .with_columns(pl.col("exposed_ns").fill_null(0))
        )
        offset = devices.offset[calls["row"].to_numpy()]
        calls = calls.with_columns(start=calls["start_ns"] + offset, end=calls["end_ns"] + offset)
        calls = calls.sort("start", "row")
        start, end = calls["start"].to_numpy(), calls["end"].to_numpy()
        own_time = pl.col("comm_ns") - pl.col("wait_ns").fill_null(0)
        return calls.with_columns(
            *self._gemm_beside("before", devices.gemms.preceding((start + end) // 2), start, end),
            *self._gemm_beside("after", devices.gemms.following((start + end) // 2), start, end),
            stall_ns=pl.min_horizontal("exposed_ns", own_time),
            is_blocking=_IS_BLOCKING,
            position=devices.compute.count_before(start),
        )

    def _gemm_beside(self, side: str, gemms: Ints, start: Ints, end: Ints) -> pl.DataFrame:
        """Casts, norms and memsets may stand between a collective and its GEMM."""
        devices = self.devices
        gap = np.maximum(devices.start[gemms] - end, start - devices.end[gemms])
        length = devices.end[gemms] - devices.start[gemms]
        near = np.maximum(np.maximum(end - start, length) // 2, 3 * self.latency_ns)
        gemms = np.where(gap <= near, gemms, -1)
        found = take(self.graph.rows.select("name", "start_ns", "end_ns"), gemms)
        found = found.with_columns(free_ns=devices.free_time(gemms))
        return found.rename(lambda name: f"{side}_{name}")

    @cached_property
    def bursts(self) -> pl.DataFrame:
        """Like `calls`, but one row for calls of one kind with no compute between them, such as
        data and its scales. `rows` lists the first row of each."""
        key = pl.struct("launch", "rank", "device", "stream", "collective", "group", "position")
        summed = ("exposed_ns", "stall_ns", "comm_ns")
        last = ("end_ns", "end", "after_name", "after_start_ns", "after_end_ns", "after_free_ns")
        return (
            self.calls.group_by(key.rle_id().alias("burst"), maintain_order=True)
            .agg(
                pl.exclude(*summed, *last, "bytes", "is_blocking").first(),
                pl.col(summed).sum(),
                pl.col(last).last(),
                bytes=pl.when(pl.col("bytes").null_count() == 0).then(pl.col("bytes").sum()),
                rows=pl.col("row"),
            )
            .with_columns(is_blocking=_IS_BLOCKING)
        )

    @cached_property
    def gemms_and_updates(self) -> Sequence:
        """What shows where in a step a call stands: GEMMs, and the optimiser's work."""
        return self.devices.sequence(IS_COMPUTE & (IS_GEMM | IS_UPDATE))

    def carries_gradients(self, calls: pl.DataFrame) -> pl.Series:
        """For each call: is the next GEMM or update an update, and the last one before it none?"""
        marks, rows = self.gemms_and_updates, self.graph.rows
        is_update = rows.select(IS_UPDATE)
        at = calls["end"].to_numpy() - self.latency_ns
        at = np.maximum(at, calls["start"].to_numpy())
        after, before = (
            take(is_update, each).to_series() for each in (marks.following(at), marks.preceding(at))
        )
        return (after & ~before).fill_null(False)
