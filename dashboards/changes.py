"""Which operations changed between the base and each candidate, and on which rank."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from overlaptrace.model.comparison import Comparison, OperationShift
from overlaptrace.model.results import Analysis, RankFigures
from overlaptrace.support.grouping import grouped

ByRank = Mapping[int, list[RankFigures]]


@dataclass(frozen=True)
class Change:
    """One operation's shift, or those of the collectives that replaced each other under a label.

    Taken alone, an all-gather that became a ring would look like exposed time that vanished.
    """

    side: int
    shifts: list[OperationShift]
    before: list[str | None]
    after: list[str | None]

    @property
    def label(self) -> str | None:
        return self.shifts[0].label

    @property
    def collectives(self) -> list[str | None]:
        return [shift.collective for shift in self.shifts]

    @property
    def base_ns(self) -> float:
        return sum(shift.base_ns for shift in self.shifts)

    @property
    def candidate_ns(self) -> float:
        return sum(shift.candidate_ns for shift in self.shifts)

    @property
    def change_ns(self) -> float:
        return sum(shift.change_ns for shift in self.shifts)

    @property
    def direction(self) -> int:
        return 1 if self.change_ns > 0 else -1

    def clearest_rank(self, base: ByRank, candidate: ByRank, among: Collection[int]) -> int:
        """The rank on which it changed most, of those in `among` that both sides recorded."""

        def clarity(rank: int) -> float:
            return self.direction * (self._exposed(candidate[rank]) - self._exposed(base[rank]))

        shared = [rank for rank in among if rank in base and rank in candidate]
        return max(shared, key=clarity, default=min(among))

    def _exposed(self, entries: list[RankFigures]) -> float:
        keys = {(self.label, collective) for collective in self.collectives}
        return fmean(
            sum(op.exposed_ns for op in entry.operations if (op.label, op.collective) in keys)
            / len(entry.steps)
            for entry in entries
        )


def ranked_changes(analyses: Sequence[Analysis], comparison: Comparison) -> list[Change]:
    """Largest first, but led by the one that does most to explain the least exposed candidate."""
    results = dict(enumerate(comparison.candidates, 1))
    changes = [
        change
        for side, result in results.items()
        for change in _changes(side, result.by_operation, analyses[0], analyses[side])
    ]
    judged = [side for side, result in results.items() if result.verdict]
    best = min(judged or results, key=lambda side: results[side].candidate.exposed_ns or 0)
    worse = (results[best].candidate.exposed_ns or 0) > (comparison.base.exposed_ns or 0)
    worse |= results[best].verdict == "regression" and len(results) == 1
    own = [change for change in changes if change.side == best]
    lead = (max if worse else min)(own, key=lambda change: change.change_ns, default=None)
    return sorted(changes, key=lambda change: (change is not lead, -abs(change.change_ns)))


def _changes(
    side: int, shifts: list[OperationShift], base: Analysis, candidate: Analysis
) -> Iterator[Change]:
    before, after = (
        {(op.label, op.collective) for entry in analysis.ranks for op in entry.operations}
        for analysis in (base, candidate)
    )
    for label, own in grouped(shifts, lambda shift: shift.label).items():
        gone = [shift.collective for shift in own if (label, shift.collective) not in after]
        new = [shift.collective for shift in own if (label, shift.collective) not in before]
        replaced = [shift for shift in own if gone and new and shift.collective in gone + new]
        if replaced:
            yield Change(side, replaced, gone, new)
        for shift in own:
            if shift not in replaced:
                yield Change(side, [shift], [shift.collective], [shift.collective])
