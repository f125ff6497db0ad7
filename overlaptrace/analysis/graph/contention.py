"""Replays a program until each kernel takes as long as the communication beside it makes it."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import polars as pl

from overlaptrace.analysis.costs.profiler import without_overhead
from overlaptrace.analysis.costs.slowdown import LARGEST_LOSS, Slowdown
from overlaptrace.analysis.graph.program import Program
from overlaptrace.analysis.graph.replay import Floats, Replay
from overlaptrace.model.trace import IS_COMPUTE

_MOST_ROUNDS = 24
# Covered shares have settled once they move compute by less than this share of it.
_SETTLED = 5e-4
_CONVERGES = 0.7
_IS_SLOWED = IS_COMPUTE & ~pl.col("fixed")


@dataclass(frozen=True, eq=False)
class Contention:
    """A replay of a program whose costs are times alone, and what it was made with."""

    replay: Replay
    covered: Floats
    event_ns: float = 0.0

    @classmethod
    def of(cls, recorded: Replay, slowdown: Slowdown) -> Self:
        """Takes from each kernel what it lost in that replay, which so stays as it is."""
        program, covered = recorded.program, recorded.covered()
        category = pl.col("category").cast(pl.String)
        loss = category.replace_strict(slowdown.by_category, default=slowdown.loss) * _IS_SLOWED
        rows = program.rows.with_columns(loss=loss, covered=covered, below=0.0, above=0.0)
        rows = rows.with_columns(pl.col("cost_ns") * (1 - pl.col("loss") * pl.col("covered")))
        moments = program.moments.with_columns(
            pl.col("gap_ns").cast(pl.Float64), below=0.0, above=0.0
        )
        frames = {each.name: getattr(program, each.name) for each in fields(Program)}
        return cls(
            replace(recorded, program=Program(**frames | {"rows": rows, "moments": moments})),
            covered,
        )

    def again(self, *, event_ns: float | None = None, loss: float = 0.0, side: int = 0) -> Replay:
        """One replay: with another cost of the profiler, more loss, or costs at one extreme."""
        program = self.replay.program
        own, was = program.numbers("loss"), program.numbers("covered")
        other = (own + loss * program.where(_IS_SLOWED)).clip(0, LARGEST_LOSS) if loss else own
        alone = program.numbers("cost_ns") * (1 - other * was) / (1 - own * was)
        gaps = without_overhead(program.moments, self.event_ns if event_ns is None else event_ns)
        if side:
            doubt = "above" if side > 0 else "below"
            alone = alone * (1 + side * program.numbers(doubt)).clip(0)
            gaps = gaps * (1 + side * program.moments[doubt].to_numpy()).clip(0)
        return self.replay.costing(alone / (1 - other * self.covered), gaps)

    def step_at(self, event_ns: float) -> int:
        return self.again(event_ns=event_ns).step_ns

    def settled(self) -> Self:
        now, program = replace(self, replay=self.again()), self.replay.program
        costs, steps = program.numbers("cost_ns"), program.numbers("bound") + 1
        weights, setbacks, last = costs * program.numbers("loss"), 0, np.inf
        for _ in range(_MOST_ROUNDS if weights.any() else 0):
            change = now.replay.covered() - now.covered
            # Within a rank's step, time that only moves from one kernel to the next is no change.
            off = np.abs(np.bincount(steps, weights * change)).sum()
            if off <= _SETTLED * costs.sum():
                break
            # Ranks can take turns at being late, as the early one's wait slows it. Go part way.
            setbacks, last = setbacks + (off >= _CONVERGES * last), off
            now = replace(now, covered=now.covered + change / (1 + setbacks))
            now = replace(now, replay=now.again())
        return now
