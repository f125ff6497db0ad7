"""The steps of one launch as columns of numbers, each the mean over ranks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from statistics import median_low

from overlaptrace.model.results import RankFigures, StepFigures
from overlaptrace.support.grouping import grouped

_EARLY_START_FACTOR = 3


def working(entry: RankFigures) -> slice:
    """A rank's steps less the empty ones at either end: a loop that ends on `step()` leaves one."""
    busy = [at for at, step in enumerate(entry.steps) if step.comm_ns or step.compute_ns]
    return slice(busy[0], busy[-1] + 1) if busy else slice(None)


def step_time_ns(step: StepFigures) -> int:
    """One step with the gap before it, where that is known."""
    return step.duration_ns + (step.gap_ns or 0) if step.budget is None else step.budget.step_ns


class LaunchSteps:
    """A launch's working steps, less those that only some of its ranks recorded."""

    def __init__(self, entries: Sequence[RankFigures], among: Collection[int] = ()) -> None:
        """`among` limits the steps to those numbers, if the entries have any of them."""
        self.entries = entries
        self.launch = entries[0].launch
        recorded = grouped((step for entry in entries for step in entry.steps), lambda s: s.step)
        worked = sorted({step.step for entry in entries for step in entry.steps[working(entry)]})
        shared = [number for number in worked if len(recorded[number]) == len(entries)]
        self.numbers = shared if 2 * len(shared) >= len(worked) else worked
        self.start_wait_ns = _start_wait_ns(entries, self.numbers[0])
        self.late_start = self.start_wait_ns > 0 and len(self.numbers) > 1
        """Whether the first step is left out, as it holds the wait for another rank's profiler."""
        chosen = [number for number in sorted(among) if number in recorded]
        self.numbers = chosen or self.numbers[self.late_start :]
        self._steps = [recorded[number] for number in self.numbers]

    def of_rank(self, entry: RankFigures) -> "LaunchSteps":
        return LaunchSteps([entry], self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, figure: Callable[[StepFigures], float]) -> list[float]:
        return [sum(map(figure, ranks)) / len(ranks) for ranks in self._steps]

    def totals_as_column(self, totals: Mapping[int, float]) -> list[float]:
        """A column from sums over the ranks, given by step number."""
        pairs = zip(self.numbers, self._steps, strict=True)
        return [totals.get(number, 0) / len(ranks) for number, ranks in pairs]

    def all_have(self, test: Callable[[StepFigures], bool]) -> bool:
        return all(test(step) for ranks in self._steps for step in ranks)

    @cached_property
    def kind(self) -> str | None:
        """For a server, the kind of these steps."""
        return self._steps[0][0].kind

    @cached_property
    def batches(self) -> list[int | None]:
        return [max((step.batch or 0) for step in ranks) or None for ranks in self._steps]

    @cached_property
    def duration_ns(self) -> list[float]:
        return self.column(lambda step: step.duration_ns)

    @cached_property
    def exposed_ns(self) -> list[float]:
        return self.column(lambda step: step.exposed_ns)

    @cached_property
    def comm_ns(self) -> list[float]:
        return self.column(lambda step: step.comm_ns)

    @cached_property
    def comm_rows(self) -> list[float]:
        return self.column(
            lambda step: step.comm_ns > 0 if step.comm_rows is None else step.comm_rows
        )

    @cached_property
    def usual_comm_rows(self) -> float:
        return median_low(self.comm_rows)

    @cached_property
    def gap_ns(self) -> list[float | None]:
        """The time between the step before and each step; None where it was not recorded."""
        known = ([s.gap_ns for s in ranks if s.gap_ns is not None] for ranks in self._steps)
        return [sum(gaps) / len(gaps) if gaps else None for gaps in known]


def _start_wait_ns(entries: Sequence[RankFigures], first: int) -> float:
    """The mean time that ranks spend in step `first` waiting for a profiler that started late."""
    steps = [step for entry in entries for step in entry.steps if step.step == first]
    shortest = min(step.duration_ns for step in steps)
    # Ranks that keep in step have steps of one length, so a far longer one began early.
    by_length = sum(
        step.duration_ns - shortest
        for step in steps
        if step.duration_ns - shortest > _EARLY_START_FACTOR * shortest
        and 2 * step.exposed_ns > step.duration_ns
    )
    by_call = sum(entry.start_wait_ns for entry in entries if entry.steps[0].step == first)
    return max(by_length, by_call) / len(entries)


def steps_by_launch(entries: Sequence[RankFigures]) -> list[LaunchSteps]:
    return [LaunchSteps(own) for own in grouped(entries, lambda entry: entry.launch).values()]
