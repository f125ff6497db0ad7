"""One rank's work on one device, with the sets of time that every analysis starts from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from overlaptrace.model.spans import Ints, Spans, one_after_another
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE, Trace


@dataclass(frozen=True, eq=False)
class Timeline:
    launch: int
    rank: int
    device: int | None
    rows: pl.DataFrame
    host_steps: pl.DataFrame
    waits: pl.DataFrame
    tasks: pl.DataFrame
    sm_count: int | None

    @cached_property
    def comm_rows(self) -> pl.DataFrame:
        return self.rows.filter(IS_COMM).sort("start_ns", "end_ns", "stream", maintain_order=True)

    @cached_property
    def comm(self) -> Spans:
        return Spans.of_rows(self.comm_rows)

    @cached_property
    def compute(self) -> Spans:
        return Spans.of_rows(self.rows.select("start_ns", "end_ns", "kind").filter(IS_COMPUTE))

    @cached_property
    def exposed(self) -> pl.DataFrame:
        """The exposed stretches in order, each with its `row` in `comm_rows`.

        While several collectives run at once, the time goes to the one that began first, so that
        every exposed nanosecond is counted once.
        """
        rows = self.comm_rows
        turns = one_after_another(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy())
        row, starts, ends = self.compute.complement().clip(*turns)
        return pl.DataFrame({"row": row, "start_ns": starts, "end_ns": ends})

    @cached_property
    def exposed_by_row(self) -> Ints:
        totals = np.zeros(self.comm_rows.height, np.int64)
        lengths = self.exposed["end_ns"] - self.exposed["start_ns"]
        np.add.at(totals, self.exposed["row"].to_numpy(), lengths.to_numpy())
        return totals

    @cached_property
    def steps(self) -> pl.DataFrame:
        """Each step as the device lived it: `start_ns` to `end_ns`, and the range's `host_ns`."""
        last_rows = self.rows.group_by("step").agg(last_ns=pl.col("end_ns").max())
        steps = self.host_steps.join(last_rows, on="step", how="left").sort("start_ns", "step")
        captures = [steps] if steps["capture"].n_unique() == 1 else steps.partition_by("capture")
        return pl.concat(map(self._lived, captures))

    def _lived(self, steps: pl.DataFrame) -> pl.DataFrame:
        earlier_work = self._end_of_work_before(steps)
        ends = pl.max_horizontal("end_ns", "last_ns", pl.lit(earlier_work, pl.Int64)).cum_max()
        return steps.select(
            "step",
            start_ns=pl.max_horizontal("start_ns", ends.shift(fill_value=earlier_work)),
            end_ns=ends,
            host_ns=pl.when("marked").then(pl.col("end_ns") - pl.col("start_ns")),
        )

    def _end_of_work_before(self, steps: pl.DataFrame) -> int:
        first_start: int = steps["start_ns"][0]
        if not self.rows["step"].has_nulls():
            return first_start
        outside = self.rows.filter(pl.col("step").is_null())
        is_theirs = pl.col("step").is_in(steps["step"].implode())
        stepped = self.rows.select(pl.col("correlation").filter(is_theirs).min())
        # Work launched before the capture has no launch time, but its id still shows its order.
        earlier = pl.coalesce(
            pl.col("launch_ns") < first_start,
            pl.col("correlation") < pl.lit(stepped.item(), pl.Int64),
            pl.col("start_ns") < first_start,
        )
        return int(np.max(outside.filter(earlier)["end_ns"].to_numpy(), initial=first_start))


def timelines(trace: Trace) -> Iterator[Timeline]:
    """One for each device of a trace that holds a single rank of a single launch."""
    launch, rank = trace.steps["launch"][0], trace.steps["rank"][0]
    every = trace.intervals["device"]
    # A stray copy to another GPU does not make that GPU one of the rank's.
    working = every.filter(trace.intervals["kind"] != "copy")
    devices = (every if working.is_empty() else working).unique().sort().to_list() or [None]
    for device in devices:
        on_device = pl.col("device").eq_missing(device)
        yield Timeline(
            launch,
            rank,
            device,
            trace.intervals.filter(on_device) if every.n_unique() > 1 else trace.intervals,
            trace.steps,
            trace.waits.filter(on_device),
            trace.tasks,
            trace.devices.filter(on_device)["sm_count"].first(),  # type: ignore[arg-type]
        )
