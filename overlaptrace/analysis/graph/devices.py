"""Says what ran before, after and beside any row, for all devices of a job at once.

The devices' timelines are laid end to end on one axis, so that one search serves them all.
"""

from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import CPU, GPU, NONE, Mask
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE
from overlaptrace.support.arrays import Ints

IS_GEMM = pl.col("category").is_in(["gemm", "convolution"])
IS_UPDATE = ((pl.col("category") == "optimizer") | (pl.col("phase") == "optimizer")).fill_null(
    False
)
# A side stream that only packs and casts for its collectives is not a compute stream.
_COMPUTE_STREAM_SHARE = 0.3


class Sequence:
    """Some of the rows, in order of start."""

    def __init__(self, devices: "Devices", chosen: Mask) -> None:
        rows = np.flatnonzero(chosen)
        self._devices = devices
        self.rows = rows[np.argsort(devices.start[rows], kind="stable")].astype(np.int32)

    @property
    def spans(self) -> Spans:
        return Spans.union_of(self._devices.start[self.rows], self._devices.end[self.rows])

    def count_before(self, times: Ints) -> Ints:
        return np.searchsorted(self._devices.start[self.rows], times)

    def following(self, times: Ints) -> Ints:
        """For each time, the first of these rows to start then or later on that device, or NONE."""
        return self._on_device(self.count_before(times), times)

    def preceding(self, times: Ints) -> Ints:
        """For each time, the last of these rows to have started before it on that device."""
        return self._on_device(self.count_before(times) - 1, times)

    def _on_device(self, positions: Ints, times: Ints) -> Ints:
        rows, devices = np.append(self.rows, NONE)[positions], self._devices
        return np.where(devices.device[rows] == devices.device_at(times), rows, NONE)


class Devices:
    """Its times are on the one axis. Arrays have an entry for each row, and a last one for NONE."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        rows = graph.rows
        device = graph.devices
        starts, ends = rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy()
        firsts = np.flatnonzero(np.diff(device, prepend=NONE))
        earliest = np.minimum.reduceat(starts, firsts)
        lengths = np.maximum.reduceat(ends, firsts) - earliest + 2
        self._begins = np.cumsum(lengths) - lengths
        self.device = np.append(device, np.int32(NONE))
        self._offsets = np.append(self._begins - earliest, 0)

    # These three are quickly made, and would take much of a large job's memory if they were kept.

    @property
    def start(self) -> Ints:
        return self._on_the_axis("start_ns")

    @property
    def end(self) -> Ints:
        return self._on_the_axis("end_ns")

    @property
    def offset(self) -> Ints:
        """What puts a time of the row's own rank on the axis."""
        return np.asarray(self._offsets[self.device])

    def _on_the_axis(self, column: str) -> Ints:
        times = self.offset
        times[:-1] += self.graph.numbers(column)
        return times

    def device_at(self, times: Ints) -> Ints:
        return np.searchsorted(self._begins, times, side="right") - 1

    @property
    def latency_ns(self) -> int:
        """How long a row may take to start once it can: a GPU's queue, or a thread's waking."""
        return 2 * (CPU if self.graph.on_cpu else GPU).late_ns

    def sequence(self, condition: pl.Expr) -> Sequence:
        return Sequence(self, self.graph.where(condition))

    @property
    def compute(self) -> Sequence:
        return self.sequence(IS_COMPUTE)

    @cached_property
    def gemms(self) -> Sequence:
        return self.sequence(IS_COMPUTE & IS_GEMM)

    @cached_property
    def gemms_and_updates(self) -> Sequence:
        """What shows where in a step a call stands: GEMMs, and the optimiser's work."""
        return self.sequence(IS_COMPUTE & (IS_GEMM | IS_UPDATE))

    @cached_property
    def comm(self) -> Sequence:
        return self.sequence(IS_COMM)

    @cached_property
    def on_compute_stream(self) -> Mask:
        computes = self.graph.where(IS_COMPUTE.any().over("owner", "lane"))
        return np.append(computes & (self.graph.compute_shares() >= _COMPUTE_STREAM_SHARE), False)

    @property
    def main_compute(self) -> Sequence:
        """Compute on the compute streams."""
        return Sequence(self, self.graph.where(IS_COMPUTE) & self.on_compute_stream[:-1])

    @cached_property
    def free_gemms(self) -> Spans:
        """When a GEMM runs with no communication beside it, and so could hide some."""
        return self.gemms.spans - self.comm.spans

    def free_time(self, gemms: Ints) -> Ints:
        """How long each of these GEMMs ran with no communication beside it; 0 for NONE."""
        return self.free_gemms.covered(self.start[gemms], self.end[gemms])
