"""Replays a program until each kernel takes as long as the communication beside it makes it."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import polars as pl

from overlaptrace.analysis.costs.profiler import without_overhead
from overlaptrace.analysis.costs.slowdown import LARGEST_LOSS, Slowdown
from overlaptrace.analysis.graph.edges import Floats
from overlaptrace.analysis.graph.program import Program
from overlaptrace.analysis.graph.replay import Replay, Timing
from overlaptrace.model.trace import IS_COMM, IS_COMPUTE
from overlaptrace.support.arrays import Ints

_MOST_ROUNDS = 24
# Covered shares have settled once they move compute by less than this share of it.
_SETTLED = 5e-4
_CONVERGES = 0.7
_IS_SLOWED = IS_COMPUTE & ~pl.col("fixed")


@dataclass(frozen=True, eq=False)
class Contention:
    """A program whose costs are times alone, and what makes them the times of a replay."""

    program: Program
    covered: Floats
    event_ns: float = 0.0
    own_work_factor: float = 1.0
    """On all but transfers, for a cost of the profiler that its events do not explain."""

    @classmethod
    def of(cls, recorded: Timing, slowdown: Slowdown) -> Self:
        """Takes from each kernel what it lost in that replay, which so stays as it is."""
        program, covered = recorded.program, recorded.covered()
        losses = pl.col("category").replace_strict(slowdown.by_category, default=slowdown.loss)
        loss = losses * _IS_SLOWED
        rows = program.rows.with_columns(loss=loss, covered=covered)
        rows = rows.with_columns(pl.col("cost_ns") * (1 - pl.col("loss") * pl.col("covered")))
        moments = program.moments.with_columns(pl.col("gap_ns").cast(pl.Float64))
        frames = {each.name: getattr(program, each.name) for each in fields(Program)}
        nothing = pl.Series(np.zeros(max(rows.height, moments.height)))
        for name, own in (("rows", rows), ("moments", moments)):
            frames[name] = own.with_columns(
                below=nothing[: own.height], above=nothing[: own.height]
            )
        return cls(Program(**frames), covered)

    def costs(self, *, event_ns: float | None = None, loss: float = 0.0, side: int = 0) -> Ints:
        """For a replay: also with another cost of the profiler, more loss, or at one extreme."""
        program = self.program
        own, was = program.numbers("loss"), program.numbers("covered")
        other = (own + loss * program.where(_IS_SLOWED)).clip(0, LARGEST_LOSS) if loss else own
        alone = program.numbers("cost_ns") * (1 - other * was) / (1 - own * was)
        gaps = without_overhead(program.moments, self.event_ns if event_ns is None else event_ns)
        if side:
            doubt = "above" if side > 0 else "below"
            alone = alone * (1 + side * program.numbers(doubt)).clip(0)
            gaps = gaps * (1 + side * program.moments[doubt].to_numpy()).clip(0)
        costs = np.append(alone / (1 - other * self.covered), gaps)
        if self.own_work_factor != 1:
            kept = np.append(program.where(IS_COMM | pl.col("fixed")), program.moments["fixed"])
            costs[~kept] *= self.own_work_factor
        return np.rint(costs, out=costs).astype(np.int64)

    def step_ns(self, replay: Replay, event_ns: float) -> int:
        return replay.costing(self.costs(event_ns=event_ns)).step_ns

    def step_with_own_work_ns(self, replay: Replay, factor: float) -> int:
        return replay.costing(replace(self, own_work_factor=factor).costs()).step_ns

    def settled(self, replay: Replay) -> tuple[Self, Replay]:
        """Goes on from the replay of its `costs`."""
        now, program, chains = self, self.program, replay.chains
        costs, losses = program.numbers("cost_ns"), program.numbers("loss")
        setbacks, last = 0, np.inf
        for _ in range(_MOST_ROUNDS if losses.any() else 0):
            change = replay.covered() - now.covered
            # Within a rank's step, time that only moves from one kernel to the next is no change.
            off = np.abs(np.bincount(program.numbers("bound") + 1, costs * losses * change)).sum()
            if off <= _SETTLED * costs.sum():
                break
            # Ranks can take turns at being late, as the early one's wait slows it. Go part way.
            setbacks, last = setbacks + (off >= _CONVERGES * last), off
            now = replace(now, covered=now.covered + change / (1 + setbacks))
            del replay, change  # The next needs the room.
            replay = Replay.of(program, chains, now.costs())
        return now, replay
