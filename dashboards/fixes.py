"""A change to the job, and the one step of its replay that is most like the predicted gain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from dashboards.ranks import Ranks
from dashboards.runs import Owner, Scene
from dashboards.tracks import Drawing
from overlaptrace.analysis import assumptions
from overlaptrace.analysis.graph.draft import Change, Draft
from overlaptrace.analysis.graph.gains import steady_weights
from overlaptrace.analysis.graph.replay import Timing
from overlaptrace.model.explanation import Finding
from overlaptrace.model.prediction import Prediction, describe_gain
from overlaptrace.model.trace import DURATION
from overlaptrace.support.lookup import as_text
from overlaptrace.support.text import count_of, duration

_ID = "collective_id"
# A rank's gain agrees with the headline if it is within this share of it.
_AGREES = 0.25
# Gains this close, as a share of the headline, are as good as each other.
_ALIKE = 0.03


@dataclass(frozen=True)
class Fix:
    """A finding's remedy, or the changes that were given to `predict`."""

    about: Finding | Prediction
    ranks: Ranks
    after: Timing | None
    """None if the change could not be replayed."""

    @property
    def gain_ns(self) -> int:
        about = self.about
        return about.predicted_gain_ns if isinstance(about, Finding) else about.gain_ns

    @property
    def assumptions(self) -> list[str]:
        """A finding's own, and those that `predict` gives for any change to this trace."""
        if isinstance(self.about, Prediction) or self.after is None:
            return self.about.assumptions
        return [*self.about.assumptions, *assumptions.of_trace(self.ranks.simulation, changed=True)]

    @cached_property
    def scene(self) -> Scene:
        """The evidence, if what is replayed lies in it. Otherwise the replayed ranks alone."""
        evidence = self._evidence
        if self.after is None:
            return evidence
        step = self._gains["step"][0]
        is_inside = step == evidence.step and {*self.replayed} <= {*evidence.owners}
        return evidence if is_inside else Scene(self.replayed, step)

    @cached_property
    def replayed(self) -> tuple[Owner, ...]:
        """The evidence's ranks that gain about what the headline says, or else the nearest."""
        if self.after is None:
            return ()
        launch = self._gains["launch"][0]
        misses = dict(self._gains.select("rank", self._miss).iter_rows())
        size = abs(self.gain_ns)
        near = max(_AGREES * size, min(misses.values()) + _ALIKE * size)
        agreeing = [rank for rank, miss in misses.items() if miss <= near]
        own = tuple(owner for owner in self._evidence_in(launch) if owner.rank in agreeing)
        return own or self.ranks.of_ranks(launch, [min(agreeing, key=misses.__getitem__)])

    @property
    def step_text(self) -> str:
        """How the step that is drawn stands to the typical one."""
        mean = self._means["gain"][0]
        text = f"Step {self.scene.step} comes nearest to this, and is drawn"
        if abs(mean - self.gain_ns) > _AGREES * abs(self.gain_ns):
            text += _spread_text("step", self._means["gain"], self.gain_ns)
        text += f". It {_change_text(mean)}"
        if self._gains.height > 1:
            text += f" in the mean of {count_of(self._gains.height, 'rank')}"
            text += _spread_text("rank", self._gains["gain"], mean)
        draft = self._replay.program
        if isinstance(draft, Draft) and draft.spares_the_profiler and not self._is_unprofiled:
            return f"{text}. That includes all that the change saves of the profiler's own cost."
        return f"{text}."

    @property
    def _is_unprofiled(self) -> bool:
        return self.ranks.simulation.profiler.unprofiled_step_ns is not None

    @property
    def _replay(self) -> Timing:
        assert self.after is not None
        return self.after

    @property
    def _miss(self) -> pl.Expr:
        return (pl.col("gain") - self.gain_ns).abs()

    def _shrunk(self, times: pl.Expr) -> pl.Expr:
        return (times * self.ranks.simulation.shrinkage).round().cast(pl.Int64)

    @cached_property
    def _evidence(self) -> Scene:
        if isinstance(self.about, Finding) and self.about.evidence[0].step is not None:
            return self.ranks.scene(self.about.evidence[0], self.about)
        return self.ranks.opening_pair

    def _evidence_in(self, launch: int) -> tuple[Owner, ...]:
        owners = self._evidence.owners
        if owners[0].launch == launch:
            return owners
        return self.ranks.of_ranks(launch, (owner.rank for owner in owners))

    @cached_property
    def _steps(self) -> pl.DataFrame:
        """The predicted steps of every rank, with their `length`, `gain` and `weight`."""
        base, after = self.ranks.simulation.base, self._replay
        old, new = (each.steps.select(self._shrunk(DURATION)).to_series() for each in (base, after))
        weights = steady_weights(base.program.steps, base.step_durations, after.step_durations)[0]
        return after.steps.with_columns(length=new, gain=old - new, weight=weights)

    @cached_property
    def _means(self) -> pl.DataFrame:
        """The mean `gain` of each step that counts, the nearest to the headline first."""
        is_evidence = (pl.col("launch") == self._evidence.owners[0].launch) & (
            pl.col("step").eq_missing(self._evidence.step)
        )
        return (
            self._steps.group_by("launch", "step")
            .agg(pl.mean("gain").round().cast(pl.Int64), pl.sum("weight"))
            .filter(pl.col("weight") > 0)
            .sort(self._miss - _ALIKE * abs(self.gain_ns) * is_evidence, "launch", "step")
        )

    @cached_property
    def _gains(self) -> pl.DataFrame:
        """Each rank's part in the step that is drawn."""
        return self._steps.filter(**self._means.select("launch", "step").row(0, named=True))

    def rows(self, owner: Owner) -> pl.DataFrame:
        """The owner's rows in the scene's step, at their predicted times."""
        start, end = self._gains.filter(rank=owner.rank).select("start_ns", "end_ns").row(0)
        rows = self._replay.rows.filter(
            pl.col("device").eq_missing(owner.device),
            pl.col("replayed_end_ns") > start,
            pl.col("replayed_start_ns") < end,
            launch=owner.launch,
            rank=owner.rank,
        )
        return as_text(rows).with_columns(start_ns="replayed_start_ns", end_ns="replayed_end_ns")

    def drawing(self, measured: Drawing) -> Drawing:
        """The predicted step, which begins where the measured one does."""
        owner = Owner.of(measured.timeline)
        rows, step = self.rows(owner), self._gains.filter(rank=owner.rank)
        number, length, gain = step.select("step", "length", "gain").row(0)
        about = {
            "zero": measured.about_step(number)["zero"],
            "gain": gain,
            "figures": f"Step {number}{' without the profiler' * self._is_unprofiled}: "
            f"{duration(length + gain)} → {duration(length)}. It {_change_text(gain)}.",
        }
        edges = self._placed(owner, pl.col("start_ns", "end_ns"))
        lengths = self._shrunk(pl.col("peer_wait_ns", "comm_ns"))
        return Drawing(
            replace(measured.timeline, rows=rows.with_columns(edges)),
            measured.stream_names,
            measured.shift_ns,
            step.with_columns(edges),
            lambda _: about,
            [],
            self._calls(owner, rows).with_columns(edges, lengths),
        )

    def _placed(self, owner: Owner, times: pl.Expr) -> pl.Expr:
        """Moves a replay's times under the measured step, and scales them as its gain was."""
        # One rank sets the distance for all that share its clock, so that they stay on one.
        first = next(o for o in self.replayed if self.ranks.clock(o) == self.ranks.clock(owner))
        apart = self.ranks.shift(first) - self.ranks.shift(owner)
        recorded, predicted = (
            apart
            + steps.filter(launch=first.launch, rank=first.rank, step=self.scene.step)["start_ns"][
                0
            ]
            for steps in (self.ranks.simulation.measured.steps, self._gains)
        )
        placed: pl.Expr = self._shrunk(times - predicted) + recorded
        return placed

    def _calls(self, owner: Owner, rows: pl.DataFrame) -> pl.DataFrame:
        """In a replay a call waits until its last member has begun."""
        graph = self.ranks.graph
        arrival = pl.col("start_ns") + pl.col("shift_ns")
        stay = pl.col("comm_ns")
        return (
            self._replay.rows.join(rows.select(_ID).drop_nulls(), on=_ID, how="semi")
            .group_by(_ID, "launch", "rank", "device", "call")
            .agg(start_ns=pl.min("replayed_start_ns"), end_ns=pl.max("replayed_end_ns"))
            .join(graph.ranks.select("launch", "rank", "shift_ns"), on=["launch", "rank"])
            .sort(_ID, "rank")
            .with_columns(comm_ns=DURATION)
            .with_columns(
                peer_wait_ns=pl.min_horizontal(arrival.max().over(_ID) - arrival, stay),
                last_rank=pl.col("rank").get(arrival.arg_max()).over(_ID),
            )
            .filter(pl.col("device").eq_missing(owner.device), rank=owner.rank)
        )


def _change_text(gain_ns: int) -> str:
    return describe_gain(gain_ns, (gain_ns, gain_ns), is_bound=False)


def _spread_text(noun: str, gains: pl.Series, mean_ns: int) -> str:
    """The extremes, if they are far apart."""
    least, most = gains.sort().gather([0, -1])
    if most - least <= _AGREES * abs(mean_ns):
        return ""
    return f" (one {noun} {_change_text(most)}, and another {_change_text(least)})"


def finding_fixes(ranks: Ranks, changes: Sequence[Change | None]) -> list[Fix]:
    return [
        Fix(finding, ranks, None if change is None else ranks.simulation.timing_after([change]))
        for finding, change in zip(ranks.explanation.findings, changes, strict=True)
    ]
