"""A change to the job, and one step of its replay as a timeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from dashboards.ranks import Ranks
from dashboards.runs import Owner, Scene
from dashboards.tracks import Drawing
from overlaptrace.analysis.graph.draft import Change
from overlaptrace.analysis.graph.replay import Timing
from overlaptrace.model.explanation import Finding
from overlaptrace.model.prediction import Prediction
from overlaptrace.model.trace import DURATION
from overlaptrace.support.lookup import as_text
from overlaptrace.support.text import duration

_ID = "collective_id"


@dataclass(frozen=True)
class Fix:
    """A finding's remedy, or the changes that were given to `predict`."""

    about: Finding | Prediction
    scene: Scene
    ranks: Ranks
    after: Timing | None
    """None if the change could not be replayed."""

    @property
    def _replay(self) -> Timing:
        assert self.after is not None
        return self.after

    def _step(self, replay: Timing, owner: Owner) -> tuple[int, int] | None:
        own = replay.steps.filter(launch=owner.launch, rank=owner.rank, step=self.scene.step)
        return own.select("start_ns", "end_ns").row(0) if own.height else None

    def rows(self, owner: Owner) -> pl.DataFrame | None:
        """The owner's rows in the scene's step, at their predicted times."""
        if self.after is None or (step := self._step(self._replay, owner)) is None:
            return None
        rows = self._replay.rows.filter(
            pl.col("device").eq_missing(owner.device),
            pl.col("replayed_end_ns") > step[0],
            pl.col("replayed_start_ns") < step[1],
            launch=owner.launch,
            rank=owner.rank,
        )
        return as_text(rows).with_columns(start_ns="replayed_start_ns", end_ns="replayed_end_ns")

    def drawing(self, measured: Drawing) -> Drawing | None:
        """The predicted step, moved so that it begins where the measured one does."""
        owner, simulation = Owner.of(measured.timeline), self.ranks.simulation
        if (rows := self.rows(owner)) is None or self.scene.step is None:
            return None
        # One rank sets the distance for all that share its clock, so that they stay on one.
        peers = (o for o in self.scene.owners if self.ranks.clock(o) == self.ranks.clock(owner))
        first = next(each for each in peers if self._step(self._replay, each))
        recorded, unchanged, predicted, first_recorded, first_predicted = (
            self._step(replay, whose) or (0, 0)
            for replay, whose in (
                (simulation.measured, owner),
                (simulation.base, owner),
                (self._replay, owner),
                (simulation.measured, first),
                (self._replay, first),
            )
        )
        about = {
            "zero": measured.about_step(self.scene.step)["zero"],
            "measuredEnd": recorded[1] + measured.shift_ns,
            "figures": f"This step: {duration(predicted[1] - predicted[0])} predicted, against "
            f"{duration(unchanged[1] - unchanged[0])} when replayed unchanged",
        }
        return Drawing(
            replace(measured.timeline, rows=rows),
            measured.stream_names,
            measured.shift_ns + first_recorded[0] - first_predicted[0],
            pl.DataFrame(
                [(self.scene.step, *predicted)], ["step", "start_ns", "end_ns"], orient="row"
            ),
            lambda step: about,
            [],
            self._calls(owner, rows),
        )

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
                wait_ns=pl.min_horizontal(arrival.max().over(_ID) - arrival, stay),
                last_rank=pl.col("rank").get(arrival.arg_max()).over(_ID),
            )
            .filter(pl.col("device").eq_missing(owner.device), rank=owner.rank)
        )


def finding_fixes(ranks: Ranks, changes: Sequence[Change | None]) -> list[Fix]:
    """Each is shown in the step of its evidence, or else in the one that the page opens on."""
    fixes = []
    for finding, change in zip(ranks.explanation.findings, changes, strict=True):
        inside = [moment for moment in finding.evidence if moment.step is not None]
        scene = ranks.scene(inside[0], finding) if inside else ranks.opening_pair
        after = None if change is None else ranks.simulation.timing_after([change])
        fixes.append(Fix(finding, scene, ranks, after))
    return fixes
