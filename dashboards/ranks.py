"""A job's ranks on one clock: which of them belong side by side, and who waits for whom."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import polars as pl

from dashboards.runs import Owner, Place, Scene
from overlaptrace.analysis.explain import Explained
from overlaptrace.analysis.graph.critical_path import critical_path
from overlaptrace.analysis.overlap.exposure import locate
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.analysis.predict import path_items
from overlaptrace.analysis.ranks.collective_stats import by_label_family
from overlaptrace.model.explanation import CollectiveStats, Finding, Location
from overlaptrace.model.prediction import PathItem
from overlaptrace.model.results import Figures
from overlaptrace.support.grouping import grouped

_F = TypeVar("_F", bound=Figures)

_ID = "collective_id"
_MOST_STAGES = 4
_BLAMES = {"straggler": "straggler", "stage_imbalance": "heavy stage"}
# Waiting below this share of the step is not worth a sentence, nor a second rank.
_NOTABLE_WAITING = 0.005


def median_exposed(figures: Sequence[_F]) -> _F:
    """The one with the median exposed time, of those that communicate."""
    active = [each for each in figures if each.comm_ns] or figures
    return sorted(active, key=lambda each: each.exposed_ns)[(len(active) - 1) // 2]


class Ranks:
    """Looks things up in an explained job. Times are on each rank's own clock unless stated."""

    def __init__(self, explained: Explained) -> None:
        self.simulation, self.explanation = explained.simulation, explained.explanation
        self.graph = explained.simulation.graph
        self.entries = {Owner.of(entry): entry for entry in explained.analysis.ranks}
        self._owners = {(owner.launch, owner.rank): owner for owner in reversed(self.entries)}
        shifts = self.graph.ranks.select("launch", "rank", "shift_ns").iter_rows()
        self._shifts: dict[tuple[int, int], int] = {(a, b): shift for a, b, shift in shifts}
        self._calls = self.graph.matching.calls.drop_nulls(_ID).sort(_ID, "rank")
        self._by_owner = self._calls.partition_by("launch", "rank", "device", as_dict=True)

    def shift(self, owner: Owner) -> int:
        """What puts this rank's times on the job's clock."""
        return self._shifts[owner.launch, owner.rank]

    def clock(self, owner: Owner) -> int:
        """Equal for ranks whose clocks were aligned with each other."""
        return self.graph.matching.clocks[owner.launch, owner.rank].reference

    @property
    def are_aligned(self) -> bool:
        return any(self.clock(owner) != owner.rank for owner in self.entries)

    @cached_property
    def step_starts(self) -> dict[tuple[int, int, int], int]:
        """By launch, clock and step: when the first rank began it, on the job's clock."""
        found: dict[tuple[int, int, int], int] = {}
        for owner, entry in self.entries.items():
            clock, shift = self.clock(owner), self.shift(owner)
            for step in entry.steps:
                key, start = (owner.launch, clock, step.step), (step.start_ns or 0) + shift
                found[key] = min(start, found.get(key, start))
        return found

    def calls(self, owner: Owner) -> pl.DataFrame:
        """Its matched calls."""
        return self._by_owner.get(owner, self._calls.clear())

    @cached_property
    def path(self) -> pl.DataFrame | None:
        """The critical path, with the other rank wherever it comes from one or goes to one."""
        if not self.graph.row_count or self.simulation.refusal is not None:
            return None
        rank = pl.col("rank")
        before, after = (rank.shift(by).over("launch") for by in (1, -1))
        return critical_path(self.simulation.base).with_columns(
            came_from=pl.when(before != rank).then(before),
            goes_to=pl.when(after != rank).then(after),
        )

    @cached_property
    def path_items(self) -> list[PathItem]:
        simulation = self.simulation
        if self.path is None:
            return []
        return path_items(simulation.base, simulation.shrinkage)

    @cached_property
    def waits(self) -> list[CollectiveStats]:
        """The collectives in which ranks wait for each other, the most waiting first."""
        budget = self.explanation.summary.budget
        least = _NOTABLE_WAITING * (budget.step_ns if budget else 0) * self.explanation.rank_steps
        rows = by_label_family(self.explanation.collectives)
        notable = (each for each in rows if min(each.wait_ns or 0, each.exposed_ns) > least)
        named = (each for each in notable if each.straggler is not None)
        return sorted(named, key=lambda each: -min(each.wait_ns or 0, each.exposed_ns))

    @cached_property
    def blamed(self) -> dict[int, str]:
        """The ranks that a finding holds responsible for the others' waiting."""
        findings = (each for each in self.explanation.findings if each.code in _BLAMES)
        return {rank: _BLAMES[each.code] for each in findings for rank in each.ranks}

    @cached_property
    def notable_steps(self) -> dict[int, list[int]]:
        """By launch: the step with the median exposed time and, if it has more, the most."""
        found = {}
        for launch, own in grouped(self.entries.values(), lambda entry: entry.launch).items():
            steps = grouped(
                (s for each in own for s in each.steps[working(each)]), lambda s: s.step
            )
            means = {key: fmean(each.exposed_ns for each in same) for key, same in steps.items()}
            ranked = sorted(sorted(means), key=means.__getitem__)
            median, most = ranked[(len(ranked) - 1) // 2], ranked[-1]
            found[launch] = [median, most] if means[most] > means[median] else [median]
        return found

    @cached_property
    def opening(self) -> Scene:
        """A median step of a pipeline's stages, or of the late rank and one that waits for it."""
        launch = median_exposed(list(self.entries.values())).launch
        step = self.notable_steps[launch][0]
        calls = self._calls.filter(pl.col("peer_wait_ns") > 0, launch=launch, step=step)
        if stages := self._stages(launch):
            shown = [owner.rank for owner in stages]
            calls = calls.filter(pl.col("rank").is_in(shown), pl.col("last_rank").is_in(shown))
        else:
            late = [*self.blamed] if self.blamed else [each.straggler for each in self.waits[:1]]
            calls = calls.filter(
                pl.col("last_rank").is_in(pl.Series(late, dtype=pl.Int64).implode())
            )
        if calls.is_empty():
            own = (owner for owner in self.entries if owner.launch == launch)
            worst = max(own, key=lambda owner: self.entries[owner].exposed_ns)
            return Scene(stages or (worst,), step)
        call = calls.sort(pl.min_horizontal("peer_wait_ns", "exposed_ns"), _ID, "rank").row(
            -1, named=True
        )
        place = Place(_owner(call), call["start_ns"], call["end_ns"])
        return Scene(stages or self._with_partner(place.owner, call[_ID]), step, place, call[_ID])

    def located(self, location: Location) -> Location:
        """The location in the step that its device was running, which need not be the host's."""
        entry = self.entries[self._known(Owner.of(location))]
        return locate(entry, location.start_ns, location.end_ns, location.kernels)

    def scene(self, location: Location, finding: Finding | None = None) -> Scene:
        """The location, beside the rank that it waited for."""
        location = self.located(location)
        owner = Owner.of(location)
        inside = self.calls(owner).filter(
            pl.col("start_ns") <= location.start_ns,
            pl.col("end_ns") >= location.end_ns,
            pl.col("name").is_in(location.kernels[:1]),
        )
        call = inside[_ID][-1] if inside.height else None
        owners = self._with_partner(owner, call)
        at_fault = finding.ranks if finding else []
        if at_fault and not any(each.rank in at_fault for each in owners):
            owners = (*self.of_ranks(owner.launch, at_fault[:1]), owner)
        return Scene(owners, location.step, Place(owner, location.start_ns, location.end_ns), call)

    @property
    def opening_pair(self) -> Scene:
        """The opening with at most two ranks, which leaves room for their predicted steps."""
        scene = self.opening
        pair = self._with_partner(scene.mark.owner, scene.call) if scene.mark else scene.owners[:2]
        return scene._replace(owners=pair)

    def _known(self, owner: Owner) -> Owner:
        """A stretch on the host has no device of its own."""
        return owner if owner in self.entries else self._owners[owner.launch, owner.rank]

    def _with_partner(self, owner: Owner, call: int | None) -> tuple[Owner, ...]:
        """The call's last rank above one that waited for it."""
        if call is None:
            return (owner,)
        first, past = np.searchsorted(self._calls[_ID].to_numpy(), [call, call + 1]).tolist()
        members = self._calls[first:past].sort(
            pl.col("rank") != pl.col("last_rank"), "peer_wait_ns"
        )
        last, longest = (_owner(members.row(at, named=True)) for at in (0, -1))
        return tuple(dict.fromkeys([last, longest if owner == last else owner]))

    def _stages(self, launch: int) -> tuple[Owner, ...]:
        """A rank of each stage; of a long pipeline, those around the busiest."""
        stages = self.explanation.stages
        busiest = max(range(len(stages)), key=lambda at: stages[at].busy_ns, default=0)
        first = max(min(busiest - _MOST_STAGES // 2, len(stages) - _MOST_STAGES), 0)
        return self.of_ranks(launch, (each.ranks[0] for each in stages[first:][:_MOST_STAGES]))

    @cached_property
    def stage_of(self) -> dict[int, int]:
        return {rank: stage.stage for stage in self.explanation.stages for rank in stage.ranks}

    def of_ranks(self, launch: int, ranks: Iterable[int]) -> tuple[Owner, ...]:
        return tuple(self._owners[launch, rank] for rank in ranks if (launch, rank) in self._owners)


def _owner(call: dict[str, Any]) -> Owner:
    return Owner(call["launch"], call["rank"], call["device"])
