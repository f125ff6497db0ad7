"""What each rank does, in order, with its own costs and with no times."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.edges import NONE, Basis, Floats, Kind, Mask, Positions
from overlaptrace.model.trace import IS_COMPUTE
from overlaptrace.support.arrays import Ints, changes
from overlaptrace.support.lookup import as_text, numbers_of

IS_QUEUED = ~pl.col("inline") & ~pl.col("posted")
"""On a CPU the host runs some ops itself, and posts sends. Neither stands in a stream's queue."""
DELAYS = ("after_stream_ns", "after_enqueue_ns", "after_wait_ns", "after_sms_ns")


@dataclass(eq=False, repr=False)
class Program:
    """The programs of all ranks. Frames refer to each other's lines by position.

    They also keep what the trace said, on each rank's own clock, for selectors and for showing
    results. To save memory their text is categorical, which `as_text` undoes.
    """

    ranks: pl.DataFrame
    """`launch`, `rank`, `shift_ns` to the job's clock, `waits_recorded`, and how many `bounds` its
    steps have. With no marks, `first_row` begins them. Other frames call its lines `owner`."""
    rows: pl.DataFrame
    """Kernels, copies and transfers. Beside the intervals' columns:

    row                 its line in the trace's program, which a row's pieces share
    cost_ns             its own time. A matched collective's is the transfer, without waiting.
    recorded_ns         the same as it was in the trace, which moments have too
    done_ns             its `end_ns`, unless it was posted and the host looked only later
    order, lane         its place among all that was issued, and its stream
    moment, pinned      its launch; or whether it keeps its start, being from before the capture
    after_*_ns          its rank's usual delay after each cause of a start, unless it is `prompt`
    communicator        calls that share one run one at a time
    turn, needs         its place among a collective's arrivals, and the last that it waits for
    bound, fixed        the bound of a step that waits for it; whether that begins the first step
    stride              the distance between the ranks of its group, if they are listed
    sized, accumulates  whether its grid gives its size; whether a gradient's hook launched it
    """
    waits: pl.DataFrame
    """`row` waits for the end of `source`, with a `kind` and a `basis`."""
    moments: pl.DataFrame
    """The host's launches, synchronising calls and marks. Each comes `gap_ns` after the one
    `before` it, and in that gap the profiler recorded `events_per_ns`. Also `bound` and `fixed`."""
    host_waits: pl.DataFrame
    """`moment` waits until `lead_ns` before the end of `row`, or before its start if `to_start`."""
    steps: pl.DataFrame
    """Each lasts from bound `first` to `last`, and has a `weight` in the typical step. One whose
    gap was not recorded takes the gap before the bound `lender`."""
    ranges: pl.DataFrame
    """What the host was in: `name`, `library`, and the `activity` of a known stall."""

    @property
    def row_count(self) -> int:
        return self.rows.height

    @property
    def first_bound(self) -> int:
        """The first node after those of the rows' starts, the rows' ends and the moments."""
        return 2 * self.row_count + self.moments.height

    @property
    def costs(self) -> Ints:
        """The time of each row's work, and then of each of the host's gaps."""
        return np.append(self.rows["cost_ns"], self.moments["gap_ns"]).astype(np.int64, copy=False)

    @property
    def on_cpu(self) -> bool:
        return self.rows["device"].null_count() == self.row_count

    @property
    def shifts(self) -> Ints:
        return self.ranks["shift_ns"].to_numpy()

    def with_at(self, *columns: str | pl.Expr, **named: Any) -> pl.DataFrame:
        """These columns of the rows, and each one's position `at`.

        To sort or filter all columns would copy the whole job.
        """
        return self.rows.select(*columns, at=pl.int_range(pl.len(), dtype=pl.Int32), **named)

    def chosen(self, mask: Mask) -> pl.DataFrame:
        """These rows, each with its position as `at`."""
        at = np.flatnonzero(mask)
        return self.rows[at].with_columns(at=at)

    def typical_ns(self, step_durations: Ints) -> int:
        return round(float(step_durations @ self.steps["weight"].to_numpy()))

    def numbers(self, column: str) -> Ints:
        return numbers_of(self.rows[column])

    def where(self, condition: pl.Expr) -> Mask:
        """For each row, whether it meets a condition."""
        return self.rows.select(condition.fill_null(False)).to_series().to_numpy()

    def named(self, condition: pl.Expr, column: str = "name") -> Mask:
        """As `where`, for a condition on one column's text, which is tried once on each value."""
        values = self.rows.select(pl.col(column).unique().cast(pl.String)).filter(condition)
        return self.where(pl.col(column).is_in(values[column].to_list()))

    def mask(self, at: Positions) -> Mask:
        return np.bincount(at, minlength=self.row_count) > 0

    def runs(self, column: str) -> Positions:
        """For each row, a number that rises wherever its rank or its value in `column` changes."""
        return np.cumsum(changes(self.numbers("owner"), self.numbers(column)), dtype=np.int32) - 1

    @property
    def devices(self) -> Positions:
        """For each row, a number for its device that no other rank's has."""
        return self.runs("device")[self.numbers("row")]

    def compute_shares(self) -> Floats:
        """For each row, the compute on its stream as a share of that on its device's busiest."""
        lanes, devices = self.numbers("lane"), self.devices
        lanes = self.numbers("owner") * np.int64(lanes.max(initial=0) + 1) + lanes
        times = np.bincount(lanes, self.numbers("cost_ns") * self.where(IS_COMPUTE))[lanes]
        busiest = np.zeros(devices.max(initial=0) + 1)
        np.maximum.at(busiest, devices, times)
        return np.divide(
            times, busiest[devices], out=np.ones(len(times)), where=busiest[devices] > 0
        )

    def previous(self, column: str, among: Mask) -> Positions:
        """For each of these rows, the one issued before it with its rank and value, or NONE."""
        at = np.flatnonzero(among)
        owners, values, order = (self.numbers(key)[at] for key in ("owner", column, "order"))
        by_order = np.lexsort((order, values, owners))
        at, follows = at[by_order], ~changes(owners[by_order], values[by_order])[1:]
        found = np.full(self.row_count, NONE, np.int32)
        found[at[1:][follows]] = at[:-1][follows]
        return found

    def row_of(self, nodes: Positions) -> pl.Series:
        """The row that each node starts or ends, or null."""
        is_row = (nodes != NONE) & (nodes < 2 * self.row_count)
        return pl.Series(np.where(is_row, nodes % max(self.row_count, 1), NONE)).replace(NONE, None)

    def synchronisations(self) -> pl.DataFrame:
        """Where a host waits for a row, whether or not that blocked it.

        The wait lies between `start_ns` and `end_ns`. `name` and `op` are those of the call that
        returned then or, for a wait that left no call (`is_sync` is false), of the next launch.
        """
        waits = self.host_waits.filter(kind=Kind.SYNC.value)
        waits = waits.filter(~self.rows["inline"].gather(waits["row"]))
        moments = as_text(self.moments[waits["moment"]])
        is_shown = (waits["basis"] <= Basis.LOOSE.value) & (moments["before"] != NONE)
        began = self.moments["time_ns"].gather(
            moments["before"].zip_with(is_shown, waits["moment"])
        )
        return (
            self.ranks.select("launch", "rank")[moments["owner"]]
            .hstack(moments.select("owner", "step", "name", "op", "is_sync", end_ns="time_ns"))
            .with_columns(*waits.select("moment", "row", "blocked_ns"), start_ns=began)
        )
