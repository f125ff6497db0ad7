"""What the templates and scripts need to show one run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

from dashboards.detail import Detail, keep_detail
from dashboards.fixes import Fix
from dashboards.packing import shown
from dashboards.ranks import Ranks
from dashboards.runs import Owner, Run, Scene
from dashboards.steps import StepGrid, step_grid
from overlaptrace.analysis.overlap.exposure import GROUPINGS, exposed_by
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.model.explanation import Finding, Location
from overlaptrace.model.prediction import PathItem, Prediction
from overlaptrace.model.results import Figures, TypicalStep, add_figures
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.analysis.explanation import when_text
from overlaptrace.output.analysis.prediction import first_rows, path_rows
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, number_ranges

# Rounding aside, the rows of exposed time sum to the budget's unless some of it lies in no step.
_ROUNDING = 0.001


class Cause(NamedTuple):
    """Exposed time of one operation for one reason, over all ranks."""

    label: str | None
    collective: str | None
    cause: str | None
    exposed_ns: int
    location: Location | None = None
    next_kernel: str | None = None


class RankRow(NamedTuple):
    name: str
    rank: int
    notes: list[str]
    figures: Figures
    link: dict[str, Any] | None


@dataclass(frozen=True)
class RunView:
    name: str
    typical: TypicalStep
    run: Run
    ranks: Ranks | None
    fixes: Sequence[Fix]
    compared: Sequence[Scene]
    """This side's part of a comparison's examples."""
    opens_comparison: bool
    """Whether the page opens on the first of them."""
    most_bytes: int
    most_rows: int
    most_cells: int

    @cached_property
    def detail(self) -> Detail:
        if self.ranks is None:
            return Detail()
        explanation = self.ranks.explanation
        lists: list[list[tuple[Location, Finding | None]]] = [
            [(location, each) for each in explanation.findings for location in each.evidence[:2]],
            [(each.example, None) for each in self.ranks.waits],
            [(each.location, None) for each in self.causes if each.location],
            [(each.longest, None) for each in first_rows(self.path_rows)],
            [(each.example, None) for each in explanation.collectives],
        ]
        # The top of every list comes first.
        in_turn = zip_longest(*(each[: self.most_rows] for each in lists))
        linked = [self.ranks.scene(*each) for own in in_turn for each in own if each]
        asked = [fix.scene for fix in self.fixes if isinstance(fix.about, Prediction)]
        openings = [*self.compared[: self.opens_comparison], *asked, self.ranks.opening]
        scenes = [*self.compared, *(fix.scene for fix in self.fixes), *linked]
        return keep_detail(self.run, self.ranks, openings, scenes, self.fixes, self.most_bytes)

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
        if self.run.explanation is not None:
            return self.run.explanation.rank_steps
        return sum(len(each.steps[working(each)]) for each in self.run.analysis.ranks)

    @cached_property
    def causes(self) -> list[Cause]:
        """Largest first. A saved result knows its operations, but not why they were exposed."""
        if self.run.explanation is None:
            totals = Counter[tuple[str | None, str | None]]()
            for entry in self.run.analysis.ranks:
                for each in entry.operations:
                    totals[each.label, each.collective] += sum(each.step_exposed_ns)
            return [Cause(*key, None, time) for key, time in (+totals).most_common()]
        fields = [name for name in GROUPINGS["label"] if name not in ("axis", "phase")]
        return [
            Cause(
                **each.key,
                exposed_ns=each.exposed_ns,
                location=each.rows[0].longest,
                next_kernel=each.rows[0].next_kernel,
            )
            for each in exposed_by(self.run.explanation.exposed, fields)
        ]

    @cached_property
    def exposed_ns(self) -> int:
        return sum(cause.exposed_ns for cause in self.causes)

    @property
    def causes_fit_the_budget(self) -> bool:
        """If not, they are shown as shares, since their times would sum to more than the budget."""
        budget, exposed_ns = self.run.analysis.summary.budget, self.exposed_ns / self.rank_steps
        return budget is None or exposed_ns <= (1 + _ROUNDING) * budget.exposed_ns + 1

    @cached_property
    def by_axis(self) -> dict[str | None, Counter[str | None]]:
        """Exposed time by axis, then by phase; empty if the trace shows neither."""
        exposed = self.run.explanation.exposed if self.run.explanation else []
        table: dict[str | None, Counter[str | None]] = {}
        if any(row.axis or row.phase for row in exposed):
            for each in exposed_by(exposed, ("axis", "phase")):
                table.setdefault(each.key["axis"], Counter())[each.key["phase"]] = each.exposed_ns
        return dict(sorted(table.items(), key=lambda pair: -pair[1].total()))

    @cached_property
    def path_rows(self) -> list[PathItem]:
        return path_rows(self.ranks.path_items) if self.ranks else []

    def _rank_notes(self, rank: int) -> list[str]:
        if self.ranks is None:
            return []
        stage, blame = self.ranks.stage_of.get(rank), self.ranks.blamed.get(rank)
        return [f"stage {stage}"] * (stage is not None) + ([blame] if blame else [])

    @cached_property
    def rank_rows(self) -> list[RankRow]:
        """Each rank over all launches: those at fault, then the most exposed."""
        kept = {(o.rank, o.device): at for at, o in reversed(list(enumerate(self.detail.tracks)))}
        by_rank = grouped(self.run.analysis.ranks, lambda entry: (entry.rank, entry.device))
        rows = [
            RankRow(
                f"{rank} (GPU {device})" if self._several_devices else str(rank),
                rank,
                self._rank_notes(rank),
                Figures(**add_figures(entries)),
                {"tracks": [kept[rank, device]]} if (rank, device) in kept else None,
            )
            for (rank, device), entries in by_rank.items()
        ]
        blamed = self.ranks.blamed if self.ranks else {}
        return sorted(rows, key=lambda row: (row.rank not in blamed, -row.figures.exposed_ns))

    @cached_property
    def _several_devices(self) -> bool:
        return any(device is not None for _, device in self.grid.rows)

    def link(self, location: Location, finding: Finding | None = None) -> dict[str, Any] | None:
        """It sets the axis to count from where `where` does."""
        if self.ranks is None or not (
            link := self.detail.link(self.ranks.scene(location, finding))
        ):
            return None
        mark, offset = link["mark"], self.ranks.located(location).offset_ns
        return link | {"origin": {"track": mark["track"], "time": mark["start"] - offset}}

    def where(self, location: Location) -> str:
        location = self.ranks.located(location) if self.ranks else location
        launch = f"launch {location.launch}, " * (self.run.analysis.summary.launches > 1)
        return f"{launch}{self._rank_name(Owner.of(location))}, {when_text(location)}"

    def _rank_name(self, owner: Owner) -> str:
        named = self._several_devices and owner.device is not None
        return f"rank {owner.rank}" + f", GPU {owner.device}" * named

    def replayed(self, position: int) -> list[int]:
        """The tracks for which the page holds that fix's predicted step."""
        kept = (o for o in self.fixes[position].replayed if (position, o) in self.detail.replays)
        return list(map(self.detail.index, kept))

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
                f"{ranks}: the late, the worst and those that the tables point at come first."
            )
        if kept < rows:
            sentences.append(
                f"Timelines keep {kept:,} of their {rows:,} kernels and ops: the median step, the "
                "linked moments, the most exposed step, then what fits. Hatched grey was left out."
            )
        if not sentences:
            return None
        remedy = (
            "Figures cover everything. For all detail use overlaptrace export --format perfetto."
        )
        return " ".join([*sentences, remedy])

    def _link_or_step(self, scene: Scene) -> dict[str, Any] | None:
        return self.detail.link(scene) or self.detail.link(Scene(scene.owners, scene.step))

    def _fix_link(self, fix: Fix) -> dict[str, Any] | None:
        link = self._link_or_step(fix.scene)
        evidence = isinstance(fix.about, Finding) and self.link(fix.about.evidence[0], fix.about)
        if link and evidence and link.get("mark") == evidence["mark"]:
            return link | {"origin": evidence["origin"]}
        return link

    def _steps_left_out(self, owner: Owner) -> list[int]:
        assert self.ranks is not None
        recorded = {step.step for step in self.ranks.entries[owner].steps}
        return sorted(recorded.difference(self.detail.tracks[owner].steps))

    def data(self) -> dict[str, Any]:
        ranks, roles = self.ranks, self.detail.roles
        return {
            "name": shown(self.name),
            "grid": self.grid.data(),
            "opening": ranks and self._link_or_step(ranks.opening),
            "fixes": [
                {"link": self._fix_link(fix), "replayed": self.replayed(at)}
                for at, fix in enumerate(self.fixes)
            ],
            "tracks": [
                owner._asdict()
                | {
                    "name": self._rank_name(owner),
                    "notes": self._rank_notes(owner.rank) or [roles.get(owner, "")],
                    "clock": ranks.clock(owner) if ranks else None,
                    "steps": track.steps,
                    "leftOut": self._steps_left_out(owner),
                }
                for owner, track in self.detail.tracks.items()
            ],
        }
