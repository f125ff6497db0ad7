"""Which part of the step budget changed, and under it which kernel, collective, range or rank."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median_low

from msgspec.structs import replace

from overlaptrace.analysis.overlap.sampling import WeightedSteps
from overlaptrace.model.comparison import BudgetPart, Move, PartChange
from overlaptrace.model.results import IdleTime, KernelTime
from overlaptrace.regression.differences.moves import move_name
from overlaptrace.regression.statistics.samples import SampledRun, summed
from overlaptrace.support.grouping import grouped

_BUSY_PARTS: tuple[BudgetPart, ...] = ("compute", "exposed", "copy")
# A rank stands out if a part grew on it by this share of the slowdown more than on the others.
_STANDS_OUT = 0.5
# Nothing is named under a part that changed by less than this share of the largest change.
_WORTH_NAMING = 0.05


def part_changes(
    base: SampledRun, candidate: SampledRun, moves: Sequence[Move], *, slower: bool
) -> list[PartChange]:
    """Their changes sum to that of the typical step. Ranks are named only for a `slower` step."""
    if not (base.has_budget and candidate.has_budget and base.launches and candidate.launches):
        return []
    before, after = typical_parts(base.launches), typical_parts(candidate.launches)
    under: dict[BudgetPart, Mapping[str, float]] = {
        "compute": _changes(kernel_times(base), kernel_times(candidate)),
        "exposed": summed([{move_name(move): move.change_ns} for move in moves]),
        "copy": {},
        "idle": _changes(_idle_times(base), _idle_times(candidate)),
    }
    smallest = _WORTH_NAMING * max(abs(after[part] - before[part]) for part in before)
    changes = [
        _part_change(
            part, old, after[part], under[part] if abs(after[part] - old) > smallest else {}
        )
        for part, old in before.items()
    ]
    return _with_ranks(changes, base, candidate) if slower else changes


def typical_parts(launches: Sequence[WeightedSteps]) -> dict[BudgetPart, float]:
    def typical(part: str) -> float:
        return fmean(
            each.mean(each.steps.column(lambda step: getattr(step.budget, f"{part}_ns")))
            for each in launches
        )

    busy = {part: typical(part) for part in _BUSY_PARTS}
    step_ns = fmean(each.mean(each.step_ns) for each in launches)
    return busy | {"idle": max(step_ns - sum(busy.values()), 0)}


def kernel_times(side: SampledRun) -> dict[str, float]:
    return _typical_times(side, [(each.name, each) for each in side.analysis.kernels])


def _idle_times(side: SampledRun) -> dict[str, float]:
    return _typical_times(side, [(each.range, each) for each in side.analysis.idle])


def _changes(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: after.get(name, 0) - before.get(name, 0) for name in before | after}


def _typical_times(
    side: SampledRun, rows: Sequence[tuple[str, KernelTime | IdleTime]]
) -> dict[str, float]:
    """Each name's time, with the steps weighed as they are for the verdict."""
    by_launch = grouped(side.analysis.ranks, lambda entry: entry.launch)
    position = {launch: at for at, launch in enumerate(by_launch)}
    times = []
    for launch in side.launches:
        entries = by_launch[launch.steps.launch]
        numbers = sorted({step.step for entry in entries for step in entry.steps})
        column_of = {number: at for at, number in enumerate(numbers)}
        columns = [column_of[number] for number in launch.steps.numbers]
        at = position[launch.steps.launch]
        for name, row in rows:
            by_launch_ns = row.step_time_ns
            # Launches or steps that were taken out of a result leave only the plain mean.
            values = by_launch_ns[at] if len(by_launch_ns) == len(by_launch) else []
            fits = len(values) == len(numbers)
            times.append({name: launch.mean([values[c] for c in columns]) if fits else row.time_ns})
    return summed(times, len(side.launches))


def _part_change(
    part: BudgetPart, before: float, after: float, under: Mapping[str, float]
) -> PartChange:
    change = after - before
    alike = [name for name, time in under.items() if time * change > 0]
    name = max(alike, key=lambda name: abs(under[name]), default=None)
    return PartChange(
        part=part,
        base_ns=before,
        candidate_ns=after,
        change_ns=change,
        name=name,
        name_change_ns=None if name is None else under[name],
    )


def _with_ranks(
    changes: list[PartChange], base: SampledRun, candidate: SampledRun
) -> list[PartChange]:
    shared = [key for key in base.ranks if key in candidate.ranks]
    if len(shared) < 2:
        return changes
    parts = {
        key: (typical_parts(base.ranks[key]), typical_parts(candidate.ranks[key])) for key in shared
    }
    slowdown = sum(change.change_ns for change in changes)

    def with_rank(change: PartChange) -> PartChange:
        growth = {key: new[change.part] - old[change.part] for key, (old, new) in parts.items()}
        key = max(growth, key=growth.__getitem__)
        if growth[key] - max(median_low(growth.values()), 0) < _STANDS_OUT * slowdown:
            return change
        return replace(change, rank=key.rank, rank_change_ns=growth[key])

    named = list(map(with_rank, changes))
    # Where one rank got slower, the exposed time of another is only its wait for that one.
    has_culprit = any(each.rank is not None for each in named if each.part != "exposed")
    return [
        plain if has_culprit and plain.part == "exposed" else each
        for plain, each in zip(changes, named, strict=True)
    ]
