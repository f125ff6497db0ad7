"""What the templates and scripts need to show one run."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dashboards.detail import Detail
from dashboards.packing import shown
from dashboards.runs import Owner, Place, Run
from dashboards.steps import StepGrid, step_grid
from overlaptrace.model.explanation import Exposure, Location
from overlaptrace.model.results import Figures, TypicalStep, add_figures, working_steps
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration, number_ranges


class Cause(NamedTuple):
    """Exposed time of one operation for one reason, over all ranks."""

    label: str | None
    collective: str | None
    cause: str | None
    step_ns: float
    moment: Location | None
    bound_ns: float = math.inf
    next_kernel: str | None = None


class RankRow(NamedTuple):
    name: str
    rank: int
    figures: Figures
    link: dict[str, int] | None


@dataclass(frozen=True)
class RunView:
    name: str
    typical: TypicalStep
    run: Run
    detail: Detail
    most_rows: int
    most_cells: int

    @property
    def warnings(self) -> list[TraceWarning]:
        explained = self.run.explanation.warnings if self.run.explanation else []
        return list(dict.fromkeys([*self.run.analysis.warnings, *explained]))

    @cached_property
    def grid(self) -> StepGrid:
        return step_grid(self.run.analysis.ranks, self.most_cells)

    @cached_property
    def rank_steps(self) -> int:
        """Divide a total by this for one step of one rank."""
        return sum(len(working_steps(entry)) for entry in self.run.analysis.ranks)

    @cached_property
    def causes(self) -> list[Cause]:
        """Largest first. A saved result knows its operations, but not why they were exposed."""
        if self.run.explanation is None:
            operations = (each for entry in self.run.analysis.ranks for each in entry.operations)
            causes = [
                Cause(*key, None, sum(each.exposed_ns for each in own) / self.rank_steps, None)
                for key, own in grouped(operations, lambda o: (o.label, o.collective)).items()
            ]
        else:
            rows = self.run.explanation.exposed
            by_cause = grouped(rows, lambda each: (each.label, each.collective, each.cause))
            causes = [self._cause(own) for own in by_cause.values()]
        return sorted((each for each in causes if each.step_ns), key=lambda each: -each.step_ns)

    def _cause(self, rows: list[Exposure]) -> Cause:
        first = rows[0]
        moment = next((each.longest for each in rows if self.link(each.longest)), first.longest)
        return Cause(
            first.label,
            first.collective,
            first.cause,
            sum(each.exposed_ns for each in rows) / self.rank_steps,
            moment,
            sum(each.gain_bound_ns for each in rows) / self.rank_steps,
            first.next_kernel,
        )

    @cached_property
    def ranks(self) -> list[RankRow]:
        """Each rank over all launches, the most exposed first."""
        tracks = {(o.rank, o.device): at for at, o in reversed(list(enumerate(self.detail.tracks)))}
        by_rank = grouped(self.run.analysis.ranks, lambda entry: (entry.rank, entry.device))
        rows = [
            RankRow(
                f"{rank} (GPU {device})" if self._several_devices else str(rank),
                rank,
                Figures(**add_figures(entries)),
                {"track": tracks[rank, device]} if (rank, device) in tracks else None,
            )
            for (rank, device), entries in by_rank.items()
        ]
        return sorted(rows, key=lambda row: -row.figures.exposed_ns)

    @cached_property
    def _several_devices(self) -> bool:
        return any(device is not None for _, device in self.grid.rows)

    def link(self, moment: Location) -> dict[str, int | None] | None:
        return self.detail.link(Place.of(moment))

    def where(self, moment: Location) -> str:
        step = "outside the steps" if moment.step is None else f"step {moment.step}"
        return f"{self._owner_name(Owner.of(moment))}, {step}, at {duration(moment.offset_ns)}"

    def _owner_name(self, owner: Owner) -> str:
        parts = [
            f"launch {owner.launch}" if self.run.analysis.summary.launches > 1 else None,
            f"rank {owner.rank}",
            f"GPU {owner.device}" if self._several_devices else None,
        ]
        return ", ".join(filter(None, parts))

    @property
    def left_out(self) -> str | None:
        """What the timeline lacks, and how to get it."""
        tracks, entries = self.detail.tracks, self.run.analysis.ranks
        rows = sum(track.rows for track in tracks.values())
        kept = sum(track.kept_rows for track in tracks.values())
        sentences = []
        if tracks and len(tracks) < len(entries):
            ranks = number_ranges({owner.rank for owner in tracks}, most=len(tracks))
            sentences.append(
                f"The page holds {len(tracks)} of {count_of(len(entries), 'timeline')}, from ranks "
                f"{ranks}: the worst, a typical one and those that the tables point at come first."
            )
        if kept < rows:
            sentences.append(
                f"Timelines keep {kept:,} of their {rows:,} kernels and ops: the linked moments, "
                "the typical and the most exposed step, then what fits. Hatched grey was left out."
            )
        if not sentences:
            return None
        remedy = (
            "Figures cover everything. For all detail use overlaptrace export --format perfetto."
        )
        return " ".join([*sentences, remedy])

    def data(self) -> dict[str, Any]:
        owners, roles = list(self.detail.tracks), self.detail.roles
        return {
            "name": shown(self.name),
            "grid": self.grid.data(),
            "opening": owners.index(self.detail.opening) if self.detail.opening else None,
            "tracks": [
                owner._asdict()
                | {"name": self._owner_name(owner), "note": roles.get(owner), "steps": track.steps}
                for owner, track in self.detail.tracks.items()
            ],
        }
