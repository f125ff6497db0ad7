"""One side of a comparison as samples: for each launch, values whose mean is its typical step."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from overlaptrace.analysis.overlap.sampling import Sampling, WeightedSteps, weigh
from overlaptrace.analysis.overlap.steps import LaunchSteps, steps_by_launch
from overlaptrace.analysis.overlap.typical import Samples, Series, series_of, typical_step
from overlaptrace.model.comparison import RunFigures
from overlaptrace.model.results import Analysis, Operation, RankFigures
from overlaptrace.support.grouping import grouped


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
class OperationFigures:
    """One operation in the typical step. None is unknown."""

    exposed_ns: float = 0
    calls: float | None = 0
    bytes: float | None = 0
    mean_exposed_ns: float = 0
    """This and `hidden_by` are plain means over all steps."""
    hidden_by: Mapping[str, float] = field(default_factory=dict)


def launches_of(analysis: Analysis, skip_steps: int) -> list[LaunchSteps]:
    """The steps of each launch, less its warm-up."""
    kept = [entry for entry in analysis.ranks if len(entry.steps) > skip_steps]
    return steps_by_launch([_without_first(entry, skip_steps) for entry in kept])


class SampledRun:
    """One side of a comparison, with its steps weighed."""

    def __init__(
        self,
        analysis: Analysis,
        name: str,
        launches: Sequence[LaunchSteps],
        sampling: Sampling,
        measured: "SampledRun | None" = None,
    ) -> None:
        self.measured = measured or self
        """The side as it was recorded, where this one has had its drift taken out."""
        self.analysis = analysis
        self.name = name
        self.sampling = sampling
        self.launches = weigh(launches, self.sampling)
        self._devices = Counter((entry.launch, entry.rank) for entry in analysis.ranks)

    def rank_key(self, entry: RankFigures) -> RankKey:
        several = self._devices[entry.launch, entry.rank] > 1
        return RankKey(entry.rank, entry.device if several else None)

    @cached_property
    def overall(self) -> Series:
        return series_of(self.launches)

    @cached_property
    def entries(self) -> dict[RankKey, list[RankFigures]]:
        """Each rank's entry in every launch that recorded it."""
        every = (entry for launch in self.launches for entry in launch.steps.entries)
        return grouped(every, self.rank_key)

    @cached_property
    def ranks(self) -> dict[RankKey, list[WeightedSteps]]:
        """Each rank is weighed alone, since its stall may vanish in the mean of all ranks."""
        if len(self.entries) == 1:
            return dict.fromkeys(self.entries, self.launches)
        of_launch = {launch.steps.launch: launch.steps for launch in self.launches}
        return {
            key: weigh([of_launch[each.launch].of_rank(each) for each in own], self.sampling)
            for key, own in self.entries.items()
        }

    @cached_property
    def by_rank(self) -> dict[RankKey, Series]:
        return {key: series_of(launches) for key, launches in self.ranks.items()}

    @cached_property
    def least_overlapped(self) -> Series:
        def exposed_share(launch: WeightedSteps) -> float:
            return launch.mean(launch.steps.exposed_ns) / (launch.mean(launch.steps.comm_ns) or 1)

        return self._worst(exposed_share)

    @cached_property
    def most_exposed(self) -> Series:
        return self._worst(lambda launch: launch.mean(launch.steps.exposed_ns))

    def _worst(self, badness: Callable[[WeightedSteps], float]) -> Series:
        """Follows whichever rank is worst in each launch, since a straggler can move."""
        every = (launch for own in self.ranks.values() for launch in own)
        by_launch = grouped(every, lambda launch: launch.steps.launch)
        return series_of([max(ranks, key=badness) for ranks in by_launch.values()])

    @cached_property
    def operations(self) -> dict[OperationKey, OperationFigures]:
        found = [operations_of(launch) for launch in self.launches]
        absent = OperationFigures()
        return {
            key: _mean_operation([own.get(key, absent) for own in found])
            for key in dict.fromkeys(key for own in found for key in own)
        }

    def byte_samples(self, selected: Callable[[OperationKey], bool]) -> Samples:
        """The bytes of some operations, whose sizes must be known."""
        samples = []
        for launch in self.launches:
            totals = defaultdict[int, float](float)
            for entry in launch.steps.entries:
                for each in entry.operations:
                    if selected(OperationKey(each.collective, each.label)):
                        for step, size in zip(entry.steps, each.step_bytes or (), strict=False):
                            totals[step.step] += size
            samples.append(launch.samples(launch.steps.totals_as_column(totals)))
        return samples

    @cached_property
    def comm_rows(self) -> float | None:
        """The rows of communication in a step, or None if they are unknown."""
        if not all(
            each.steps.all_have(lambda s: s.comm_rows is not None) for each in self.launches
        ):
            return None
        return fmean([each.mean(each.steps.comm_rows) for each in self.launches] or [0])

    @cached_property
    def has_budget(self) -> bool:
        """Whether the parts of its steps are known."""
        return all(entry.steps[0].budget is not None for entry in self.analysis.ranks)

    @cached_property
    def figures(self) -> RunFigures:
        typical = typical_step(self.overall, self.sampling)
        has_steps = bool(self.launches)
        return RunFigures(
            name=self.name,
            source=self.analysis.source,
            launches=len(self.launches),
            ranks=len({key.rank for key in self.entries}),
            steps=sum(map(len, self.overall.step_ns)),
            typical=typical,
            overlap_pct=typical.overlap_pct,
            exposed_ns=typical.exposed_ns if has_steps else None,
            duration_ns=typical.step_ns if has_steps else None,
            comm_ns=typical.comm_ns if has_steps else None,
            comm_bytes=typical.comm_bytes,
        )


def _without_first(entry: RankFigures, count: int) -> RankFigures:
    if not count:
        return entry
    kept = 1 - count / len(entry.steps)
    operations = [
        replace(
            each,
            step_exposed_ns=each.step_exposed_ns[count:],
            step_calls=each.step_calls and each.step_calls[count:],
            step_bytes=each.step_bytes and each.step_bytes[count:],
            hidden_by={name: round(kept * time) for name, time in each.hidden_by.items()},
        )
        for each in entry.operations
    ]
    steps = entry.steps[count:]
    orders = entry.call_orders and {
        calls: last for calls, last in entry.call_orders.items() if last >= steps[0].step
    }
    return replace(entry, steps=steps, operations=operations, call_orders=orders, start_wait_ns=0)


def operations_of(launch: WeightedSteps) -> dict[OperationKey, OperationFigures]:
    entries = launch.steps.entries
    by_key = defaultdict[OperationKey, list[tuple[RankFigures, Operation]]](list)
    for entry in entries:
        for operation in entry.operations:
            by_key[OperationKey(operation.collective, operation.label)].append((entry, operation))
    rank_steps = sum(len(entry.steps) for entry in entries)

    def typical(own: list[tuple[RankFigures, Operation]], figure: str) -> float | None:
        totals = defaultdict[int, float](float)
        for entry, operation in own:
            if (values := getattr(operation, figure)) is None:
                return None
            for step, value in zip(entry.steps, values, strict=True):
                totals[step.step] += value
        return launch.mean(launch.steps.totals_as_column(totals))

    return {
        key: OperationFigures(
            exposed_ns=typical(own, "step_exposed_ns") or 0,
            calls=typical(own, "step_calls"),
            bytes=typical(own, "step_bytes"),
            mean_exposed_ns=sum(sum(each.step_exposed_ns) for _, each in own) / rank_steps,
            hidden_by=summed([each.hidden_by for _, each in own], rank_steps),
        )
        for key, own in by_key.items()
    }


def _mean_operation(launches: Sequence[OperationFigures]) -> OperationFigures:
    calls, size = (total([getattr(each, name) for each in launches]) for name in ("calls", "bytes"))
    return OperationFigures(
        exposed_ns=fmean(each.exposed_ns for each in launches),
        calls=calls and calls / len(launches),
        bytes=size and size / len(launches),
        mean_exposed_ns=fmean(each.mean_exposed_ns for each in launches),
        hidden_by=summed([each.hidden_by for each in launches], len(launches)),
    )


def total(values: Sequence[float | None]) -> float | None:
    """The sum, which is unknown if any of the values is."""
    return None if None in values else sum(filter(None, values))


def summed(tables: Sequence[Mapping[str, float]], divisor: int = 1) -> dict[str, float]:
    sums = defaultdict[str, float](float)
    for table in tables:
        for name, time in table.items():
            sums[name] += time / divisor
    return dict(sums)
