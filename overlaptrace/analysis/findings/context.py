"""What the search reads: the graph, each call with its surroundings, and the idle time."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from overlaptrace.analysis.changes.link import AxisLinks
from overlaptrace.analysis.findings.calls import bursts_of, calls_of
from overlaptrace.analysis.findings.payloads import with_payloads
from overlaptrace.analysis.graph.devices import Devices
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.analysis.overlap.exposure import Owners
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.analysis.ranks.pipelines import Pipeline
from overlaptrace.model.warnings import Code

DEVICE = ("launch", "rank", "device")
# Of the step. A smaller gain is lost in the noise between launches.
_LEAST_GAIN = 0.01
# What holds this share tempts someone to work on it, even if no known change gains there.
_TEMPTING = 0.05
_LOST_WORK = {Code.OPAQUE_GRAPHS, Code.KERNELS_MISSING}


@dataclass(frozen=True, eq=False)
class Context:
    simulation: Simulation
    devices: Devices
    step_ns: int
    stretches: pl.DataFrame
    """The exposed stretches that lie in steps, as `with_causes` gives them."""
    idle_times: pl.DataFrame
    """Each device's `IdleTime`s."""
    owners: Owners
    sm_counts: Mapping[tuple[int, int, int | None], int | None]
    pipeline: Pipeline | None
    links: AxisLinks
    """Those that the job is said to have."""

    @property
    def graph(self) -> Graph:
        return self.devices.graph

    @property
    def least_gain_ns(self) -> float:
        return _LEAST_GAIN * self.step_ns

    @cached_property
    def rank_steps(self) -> int:
        return sum(len(each.steps[working(each)]) for each in self.owners.values())

    @cached_property
    def calls(self) -> pl.DataFrame:
        """The table of `calls_of`, with each call's `payload`."""
        return with_payloads(calls_of(self.devices, self.stretches), self.devices)

    @cached_property
    def bursts(self) -> pl.DataFrame:
        return bursts_of(self.calls)

    @cached_property
    def synchronisations(self) -> pl.DataFrame:
        return self.graph.synchronisations()

    @cached_property
    def idle(self) -> pl.DataFrame:
        """The idle time, each entry with its `line` in the ledger."""
        return self.idle_times.with_columns(line=2 * self.calls.height + pl.int_range(pl.len()))

    @property
    def hosts_idle(self) -> pl.DataFrame:
        """The same, unless kernels are missing: the gaps that they leave are not the host's."""
        is_whole = not {each.code for each in self.graph.warnings} & _LOST_WORK
        return self.idle if is_whole else self.idle.clear()

    @cached_property
    def ledger(self) -> pl.DataFrame:
        """All exposed and idle time in lines that do not overlap, so that none is counted twice.

        A call has a `line` for its transfer, and a `wait_line` for its waiting.
        """
        waiting = pl.col("exposed_ns") - pl.col("stall_ns")
        parts = [
            self.calls.select(*DEVICE, time_ns="stall_ns"),
            self.calls.select(*DEVICE, time_ns=waiting),
            self.idle.select(*DEVICE, "time_ns"),
        ]
        return pl.concat(parts, how="vertical_relaxed")

    def most_on_a_device(self, times: pl.DataFrame) -> int:
        """The sum of `time_ns` if all devices had as much as the one that the others wait for."""
        sums = times.group_by(DEVICE).agg(pl.sum("time_ns"))["time_ns"].to_numpy()
        return int(sums.max(initial=0)) * len(self.owners)

    def matters(self, time_ns: float) -> bool:
        """Whether removing this much time, summed over all steps and ranks, could be noticed."""
        return time_ns > self.least_gain_ns * self.rank_steps

    def is_tempting(self, time_ns: float) -> bool:
        return time_ns > _TEMPTING * self.step_ns * self.rank_steps
