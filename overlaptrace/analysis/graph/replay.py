"""Replays a program: every node happens as early as its edges allow."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.chains import Chains
from overlaptrace.analysis.graph.edges import NONE, Basis, Floats, Mask
from overlaptrace.analysis.graph.program import Program
from overlaptrace.model.spans import Spans, one_after_another
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE
from overlaptrace.support.arrays import Ints


@dataclass(frozen=True, eq=False)
class Timing:
    """A time for each node of a program, on the job's clock: the trace's, or a replay's."""

    program: Program
    times: Ints

    def bounds(self, column: str) -> Ints:
        """For each step, the time of the bound that a column of `steps` names."""
        return np.asarray(self.times[self.program.first_bound + self.program.steps[column]])

    @cached_property
    def step_durations(self) -> Ints:
        lender = self.program.steps["lender"].to_numpy()
        lent = self.bounds("lender") - self.times[self.program.first_bound + lender - 1]
        return np.where(lender == NONE, 0, lent) + np.subtract(
            self.bounds("last"), self.bounds("first"), dtype=np.int64
        )

    @property
    def step_ns(self) -> int:
        """The typical step of one rank."""
        return self.program.typical_ns(self.step_durations)

    @cached_property
    def steps(self) -> pl.DataFrame:
        """`launch`, `rank`, `step`, and `start_ns` and `end_ns` on the rank's own clock."""
        program, owners = self.program, self.program.steps["owner"].to_numpy()
        return program.ranks.select("launch", "rank")[owners].with_columns(
            program.steps["step"],
            start_ns=self.bounds("first") - program.shifts[owners],
            end_ns=self.bounds("last") - program.shifts[owners],
        )

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The rows that run, with `replayed_start_ns` and `replayed_end_ns` on the rank's clock."""
        count, shifts = self.program.row_count, self.program.shifts[self.program.numbers("owner")]
        return self.program.rows.with_columns(
            replayed_start_ns=self.times[:count] - shifts,
            replayed_end_ns=self.times[count : 2 * count] - shifts,
        ).drop_nulls("kind")

    def _end_to_end(self) -> tuple[Ints, Ints]:
        """The rows' starts and ends, with the devices laid end to end for one search."""
        count = self.program.row_count
        offsets = self.program.devices * (self.times.max() + 1)
        return self.times[:count] + offsets, self.times[count : 2 * count] + offsets

    def covered(self, among: Mask | bool = True) -> Floats:
        """For each compute row, the share of its time with such communication beside it."""
        (starts, ends), is_comm = self._end_to_end(), self.program.where(IS_COMM) & among
        comm = Spans.union_of(starts[is_comm], ends[is_comm])
        # Most rows meet no communication, which one search shows.
        meets = np.append(comm.starts, ends.max(initial=0))[comm.ends.searchsorted(starts)] < ends
        at, shares = np.flatnonzero(meets & self.program.where(IS_COMPUTE)), np.zeros(len(starts))
        starts, ends = starts[at], ends[at]
        shares[at] = comm.covered(starts, ends) / (ends - starts).clip(1)
        return shares

    def comm_by_row(self) -> tuple[Ints, Ints]:
        """Each row's time in communication, and the exposed part. Shared time goes to the first."""
        (starts, ends), is_compute = self._end_to_end(), self.program.where(IS_COMPUTE)
        at = np.flatnonzero(self.program.where(IS_COMM))
        at = at[np.lexsort((ends[at], starts[at]))]
        begins, stops = one_after_another(starts[at], ends[at])
        comm, hidden = np.zeros((2, len(starts)), np.int64)
        comm[at] = stops - begins
        hidden[at] = Spans.union_of(starts[is_compute], ends[is_compute]).covered(begins, stops)
        return comm, comm - hidden

    @property
    def exposed_ns(self) -> int:
        """Summed over all steps and ranks."""
        starts, ends = self._end_to_end()
        chosen = map(self.program.where, (IS_COMM & pl.col("step").is_not_null(), IS_COMPUTE))
        comm, compute = (Spans.union_of(starts[own], ends[own]) for own in chosen)
        return (comm - compute).length


@dataclass(frozen=True, eq=False)
class Replay(Timing):
    chains: Chains
    lengths: Ints
    basis: Basis

    @classmethod
    def of(cls, program: Program, chains: Chains, costs: Ints, basis: Basis = Basis.POOLED) -> Self:
        """With these `costs` in place of the program's."""
        costs = chains.lengths(costs)  # Under one name, a large job's are not held twice.
        return cls(program, chains.longest_paths(costs, basis), chains, costs, basis)

    @property
    def costs(self) -> Ints:
        return self.lengths[: -len(self.chains.constants)]

    def under(self, basis: Basis) -> Self:
        """The replay of another basis: this one, if the edges that differ decide nothing."""
        slack = self.chains.slack(self.times, self.lengths, *sorted((self.basis, basis)))
        if (slack >= 0 if basis > self.basis else slack > 0).all():
            return replace(self, basis=basis)
        return replace(self, times=self.chains.longest_paths(self.lengths, basis), basis=basis)

    def costing(self, costs: Ints) -> Self:
        if np.array_equal(costs, self.costs):
            return self
        costs = self.chains.lengths(costs)
        return replace(self, times=self.chains.longest_paths(costs, self.basis), lengths=costs)
