"""Turns an analysis into samples: for each launch, one value a step."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from overlaptrace.analysis.overlap.sampling import Sample, samples_of, step_count
from overlaptrace.model.comparison import Side
from overlaptrace.model.results import Analysis, RankFigures, StepFigures
from overlaptrace.regression.inference import Samples, typical

Launch = Sequence[RankFigures]


class RankKey(NamedTuple):
    rank: int
    device: int | None
    """None unless the process drives several GPUs: a lone GPU's index may differ by machine."""

    def __str__(self) -> str:
        return f"rank {self.rank}" + ("" if self.device is None else f", GPU {self.device}")


class OperationKey(NamedTuple):
    collective: str | None
    label: str | None


@dataclass(frozen=True)
class Series:
    """The figures of one rank, or of the mean rank. A figure that is unknown has no launches."""

    overlap_pct: Samples
    exposed_ns: Samples
    duration_ns: Samples
    comm_ns: Samples
    comm_bytes: Samples


class Measured:
    """One side of a comparison, less its warm-up steps."""

    def __init__(self, analysis: Analysis, skip_steps: int, name: str) -> None:
        self.analysis = analysis
        self.name = name
        self.launches: dict[int, dict[RankKey, RankFigures]] = defaultdict(dict)
        devices = Counter((entry.launch, entry.rank) for entry in analysis.ranks)
        for entry in analysis.ranks:
            if len(entry.steps) > skip_steps:
                several = devices[entry.launch, entry.rank] > 1
                key = RankKey(entry.rank, entry.device if several else None)
                self.launches[entry.launch][key] = _without_first(entry, skip_steps)

    @cached_property
    def overall(self) -> Series:
        return _series([list(launch.values()) for launch in self.launches.values()])

    @cached_property
    def entries(self) -> dict[RankKey, list[RankFigures]]:
        """Each rank's entry in every launch that recorded it."""
        entries = defaultdict(list)
        for launch in self.launches.values():
            for key, entry in launch.items():
                entries[key].append(entry)
        return dict(entries)

    @cached_property
    def by_rank(self) -> dict[RankKey, Series]:
        return {key: _series([[each] for each in found]) for key, found in self.entries.items()}

    @cached_property
    def least_overlapped(self) -> Series:
        return self._worst(lambda sample: -_overlap_or_full(sample))

    @cached_property
    def most_exposed(self) -> Series:
        return self._worst(lambda sample: fmean(step.exposed_ns for step in sample))

    @cached_property
    def operations(self) -> dict[OperationKey, Samples]:
        """Exposed time per step. Every operation has a value for each step of `overall`."""
        launches = [_operation_steps(list(launch.values())) for launch in self.launches.values()]
        nothing = [[0.0] * len(steps) for steps in self.overall.exposed_ns]
        return {
            key: [found.get(key, zeros) for found, zeros in zip(launches, nothing, strict=True)]
            for key in dict.fromkeys(key for found in launches for key in found)
        }

    @cached_property
    def side(self) -> Side:
        return Side(
            name=self.name,
            source=self.analysis.source,
            launches=len(self.launches),
            ranks=len({key.rank for key in self.entries}),
            steps=sum(step_count(sample) for samples in self._samples for sample in samples),
            overlap_pct=typical(self.overall.overlap_pct),
            exposed_ns=typical(self.overall.exposed_ns),
            duration_ns=typical(self.overall.duration_ns),
            comm_ns=typical(self.overall.comm_ns),
            comm_bytes=typical(self.overall.comm_bytes),
        )

    @cached_property
    def silent_steps(self) -> int:
        """How many steps were left out because no rank communicated in them."""
        return sum(
            len({step.step for entry in launch.values() for step in entry.steps}) - len(samples)
            for launch, samples in zip(self.launches.values(), self._samples, strict=True)
            if step_count(samples[0]) == 1
        )

    @cached_property
    def _samples(self) -> list[list[Sample]]:
        return [samples_of(list(launch.values())) for launch in self.launches.values()]

    def _worst(self, badness: Callable[[Sample], float]) -> Series:
        """Follows whichever rank is worst in each launch, since a straggler can move."""

        def score(entry: RankFigures) -> float:
            return median(map(badness, samples_of([entry])))

        return _series([[max(launch.values(), key=score)] for launch in self.launches.values()])


def _overlap_or_full(sample: Sample) -> float:
    comm_ns = sum(step.comm_ns for step in sample)
    return sum(step.hidden_ns for step in sample) / comm_ns if comm_ns else 1.0


def _without_first(entry: RankFigures, count: int) -> RankFigures:
    if not count:
        return entry
    operations = [
        replace(each, step_exposed_ns=each.step_exposed_ns[count:]) for each in entry.operations
    ]
    return replace(entry, steps=entry.steps[count:], operations=operations)


def _series(launches: Iterable[Launch]) -> Series:
    grouped = list(map(samples_of, launches))

    def mean_rank(figure: Callable[[StepFigures], int]) -> Samples:
        return [[sum(map(figure, ranks)) / len(ranks) for ranks in steps] for steps in grouped]

    comm, hidden = mean_rank(lambda step: step.comm_ns), mean_rank(lambda step: step.hidden_ns)
    sizes_known = all(
        step.comm_bytes is not None or not step.comm_ns
        for steps in grouped
        for ranks in steps
        for step in ranks
    )
    return Series(
        overlap_pct=[
            [100 * part / whole for part, whole in zip(parts, wholes, strict=True)]
            for parts, wholes in zip(hidden, comm, strict=True)
            if any(wholes)
        ],
        exposed_ns=mean_rank(lambda step: step.exposed_ns),
        duration_ns=mean_rank(lambda step: step.duration_ns),
        comm_ns=comm,
        comm_bytes=mean_rank(lambda step: step.comm_bytes or 0) if sizes_known else [],
    )


def _operation_steps(launch: Launch) -> dict[OperationKey, list[float]]:
    totals: dict[OperationKey, Counter[int]] = defaultdict(Counter)
    for entry in launch:
        for operation in entry.operations:
            total = totals[OperationKey(operation.collective, operation.label)]
            for step, exposed_ns in zip(entry.steps, operation.step_exposed_ns, strict=True):
                total[step.step] += exposed_ns
    samples = [({step.step for step in sample}, len(sample)) for sample in samples_of(launch)]
    return {
        key: [sum(total[number] for number in numbers) / count for numbers, count in samples]
        for key, total in totals.items()
    }
