"""Weighs the steps of a launch, so that what recurs counts and what happens once does not.

Every place in a cycle of steps gets the same weight, however often it was captured. A step that is
far from the others at its place is an outlier. Outliers recur if they are in three launches, or
three times in one. Then they count, though none for much more than the others. Otherwise they get
no weight.

A server's steps have no cycle, and differ by their batch. There a place is a size of batch, and has
the weight of its share of the steps.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median, median_low
from typing import NamedTuple

from overlaptrace.analysis.overlap.cycles import (
    DEVIATIONS,
    STEP_TIME_SHARE,
    Signal,
    Signals,
    cycle_length,
    signals_of,
    step_times,
)
from overlaptrace.analysis.overlap.steps import LaunchSteps
from overlaptrace.model.results import READS_PROMPTS
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration

_RECURS_AT = 3
_CAP_FACTOR = 1.5
# An outlier this many times the third largest is of another kind, and no sign that those recur.
_UNLIKE = 3
# One stall often spills into the next step.
_STEPS_OF_ONE_STALL = 2
DEVIATION_OVER_MAD = 1.48
# Batches count as one size within this factor, which lies well inside the gate's tolerances.
_LIKE_BATCHES = 1.03


@dataclass(frozen=True)
class Sampling:
    """How the launches of a run are sampled. The two sides of a comparison agree on it."""

    cycle: int = 1
    gaps: bool = True
    """Whether the time between steps counts."""
    extra_calls_recur: bool = False
    """A step with extra calls is in every launch, so it is part of a cycle too long to be seen."""
    longest_capture: int | None = None
    """What comes once in each capture is spread over this many steps, on both sides."""
    mix: Mapping[int | None, int] | None = None
    """For servers: the weight of each size of batch that every launch of both sides ran."""


class Outlier(NamedTuple):
    """One or two steps in a row that are far from their like in one figure."""

    launch: int
    """Its position among the launches."""
    positions: list[int]
    figure: str
    excess: float


@dataclass(frozen=True)
class WeightedSteps:
    steps: LaunchSteps
    sampling: Sampling
    weights: list[float]
    """One for each step. They sum to 1."""
    stalls: list[Outlier] = field(default_factory=list)
    """The outliers that were left out, or that count for less than half."""
    silent_steps: int = 0
    """How many steps were left out for having no communication."""

    @property
    def step_ns(self) -> list[float]:
        if not self.sampling.gaps:
            return self.steps.duration_ns
        return step_times(self.steps, self.sampling.cycle)

    def mean(self, values: Sequence[float]) -> float:
        return _weighted_mean(self.weights, values)

    def samples(self, values: Sequence[float]) -> list[float]:
        """A value for each step that counts: their mean is `mean`, and their scatter is noise.

        The differences between the places of a cycle are not noise, so they are taken out.
        """
        mean = self.mean(values)
        count = sum(weight > 0 for weight in self.weights)
        samples = []
        for place, _ in _places(self.steps, self.sampling):
            weights, own = [self.weights[at] for at in place], [values[at] for at in place]
            centre = _weighted_mean(weights, own)
            samples += [
                mean + count * w * (v - centre) for w, v in zip(weights, own, strict=True) if w
            ]
        return samples


def _weighted_mean(weights: Sequence[float], values: Sequence[float]) -> float:
    # Summed from a value that counts, so that equal values give exactly that value.
    origin = values[weights.index(max(weights))]
    offsets = (weight * (value - origin) for weight, value in zip(weights, values, strict=True))
    return origin + sum(offsets) / sum(weights)


def batch_sizes(steps: LaunchSteps) -> list[int | None]:
    """For each step, a number that batches of about one size share; None if it is unknown."""
    return [batch and round(math.log(batch, _LIKE_BATCHES)) for batch in steps.batches]


def _shared_mix(sides: Sequence[Sequence[LaunchSteps]]) -> dict[int | None, int] | None:
    """How many steps of the first side have each size that every launch ran, if there is any."""
    launches = [steps for side in sides for steps in side]
    if not all(sides) or not all(steps.kind for steps in launches):
        return None
    counts = [Counter(batch_sizes(steps)) for steps in launches]
    common = set(counts[0]).intersection(*counts)
    if launches[0].kind in READS_PROMPTS:
        common.discard(None)
    return {size: sum(own[size] for own in counts[: len(sides[0])]) for size in common} or None


def _places(steps: LaunchSteps, sampling: Sampling) -> list[tuple[Sequence[int], int]]:
    """The groups of like steps that count, each with its weight."""
    count, cycle, mix = len(steps), sampling.cycle, sampling.mix
    if steps.kind is None:
        return [(range(place, count, cycle), 1) for place in range(min(cycle, count))]
    by_size = grouped(range(count), batch_sizes(steps).__getitem__)
    shared = [(own, mix[size]) for size, own in by_size.items() if mix and size in mix]
    return list(shared or ((own, len(own)) for own in by_size.values()))


def own_sampling(launches: Sequence[LaunchSteps]) -> Sampling:
    return Sampling(cycle=cycle_length(launches))


def shared_sampling(sides: Sequence[Sequence[LaunchSteps]]) -> list[Sampling]:
    """A sampling for each side of a comparison, such that captures of unlike length agree."""
    cycles = [cycle_length(launches) for launches in sides]
    launches = [steps for side in sides for steps in side]
    shared = Sampling(
        gaps=all(any(gap is not None for steps in side for gap in steps.gap_ns) for side in sides),
        extra_calls_recur=all(max(each.comm_rows) > each.usual_comm_rows for each in launches),
        mix=_shared_mix(sides),
    )
    if not all(sides):
        return [shared] * len(sides)
    cycles = [cycle if cycle > 1 else max(cycles) for cycle in cycles]
    if len(set(map(len, launches))) > 1 and not launches[0].kind:
        counts = set(map(_outliers_in_a_launch, sides, cycles))
        if len(counts) == 1 and counts != {0}:
            shared = replace(shared, longest_capture=max(map(len, launches)))
    return [replace(shared, cycle=cycle) for cycle in cycles]


def _outliers_in_a_launch(launches: Sequence[LaunchSteps], cycle: int) -> int:
    found: list[set[int]] = [set() for _ in launches]
    for outlier in _outliers(launches, cycle):
        found[outlier.launch].update(outlier.positions)
    return median_low(map(len, found))


def weigh(launches: Sequence[LaunchSteps], sampling: Sampling) -> list[WeightedSteps]:
    outliers = list(_outliers(launches, sampling.cycle))
    caps = {
        kind: _cap(own, len(launches))
        for kind, own in grouped(outliers, lambda each: (each.figure, each.excess > 0)).items()
    }
    shares: list[dict[int, float]] = [{} for _ in launches]
    stalls: list[list[Outlier]] = [[] for _ in launches]
    # A step that stands out in several figures goes by the one in which it does so most.
    for outlier in sorted(outliers, key=lambda each: -abs(each.excess)):
        steps, own = launches[outlier.launch], shares[outlier.launch]
        if not (positions := [at for at in outlier.positions if at not in own]):
            continue
        share = min(1.0, caps[outlier.figure, outlier.excess > 0] / abs(outlier.excess))
        if _is_part_of_a_long_cycle(steps, outlier, sampling):
            share = 1.0
        if share < 0.5:
            stalls[outlier.launch].append(outlier)
        share *= len(steps) / (sampling.longest_capture or len(steps))
        own |= dict.fromkeys(positions, share)
    weighted = []
    for steps, own, stalled in zip(launches, shares, stalls, strict=True):
        silent = _silent_steps(steps) if sampling.cycle == 1 else []
        weights = _weights(len(steps), _places(steps, sampling), own | dict.fromkeys(silent, 0.0))
        stalled = [each for each in stalled if not set(each.positions) <= set(silent)]
        weighted.append(WeightedSteps(steps, sampling, weights, stalled, len(silent)))
    return weighted


def _outliers(launches: Sequence[LaunchSteps], cycle: int) -> Iterator[Outlier]:
    signals = [signals_of(steps, cycle) for steps in launches]
    peers = [_peers(steps, cycle) for steps in launches]
    for figure in Signals._fields:
        of_launches: list[Signal] = [getattr(each, figure) for each in signals]
        if all(max(each.values) - min(each.values) <= each.floor for each in of_launches):
            continue
        found = [_residuals(*pair) for pair in zip(of_launches, peers, strict=True)]
        sizes = [abs(residual) for own in found for residual in own.values()]
        limit = DEVIATIONS * DEVIATION_OVER_MAD * median_low(sizes or [0])
        for launch, (signal, residuals) in enumerate(zip(of_launches, found, strict=True)):
            far = {at: r for at, r in residuals.items() if abs(r) > max(limit, signal.floor)}
            if (steps := launches[launch]).kind and figure != "comm_rows":
                # The floor is that of the median step, and a large batch has more noise.
                lengths = steps.duration_ns
                far = {at: r for at, r in far.items() if abs(r) > STEP_TIME_SHARE * lengths[at]}
            for run in _runs(far):
                yield Outlier(launch, run, figure, sum(far[at] for at in run))


def _peers(steps: LaunchSteps, cycle: int) -> list[tuple[Sequence[int], Sequence[int]]]:
    """Groups of steps, each with the steps that show what is usual for it."""
    calls, count = steps.comm_rows, len(steps)
    groups: list[tuple[Sequence[int], Sequence[int]]] = []
    if steps.kind:
        by_size = grouped(range(count), batch_sizes(steps).__getitem__)
        if steps.kind in READS_PROMPTS:
            by_size.pop(None, None)
        return [(own, own) for own in by_size.values()]
    for place in range(min(cycle, count)):
        own = range(place, count, cycle)
        if len(own) > 1:
            groups.append((own, own))
        elif len(set(calls)) > 1:
            # A place that was seen once is like the steps that make the same calls.
            alike = [at for at in range(count) if calls[at] == calls[place]]
            if len(alike) >= _RECURS_AT:
                groups.append((own, alike))
    return groups


def _residuals(
    signal: Signal, peers: list[tuple[Sequence[int], Sequence[int]]]
) -> dict[int, float]:
    """How far each step is from the median of its peers. That median itself tells nothing."""
    residuals: dict[int, float] = {}
    for own, alike in peers:
        middle = sorted(alike, key=signal.values.__getitem__)[(len(alike) - 1) // 2]
        residuals |= {at: signal.values[at] - signal.values[middle] for at in own if at != middle}
    return residuals


def _runs(residuals: dict[int, float]) -> list[list[int]]:
    runs: list[list[int]] = []
    for at in sorted(residuals):
        follows = runs and runs[-1][-1] == at - 1 and residuals[at] * residuals[at - 1] > 0
        if follows and len(runs[-1]) < _STEPS_OF_ONE_STALL:
            runs[-1].append(at)
        else:
            runs.append([at])
    return runs


def _cap(outliers: Sequence[Outlier], launches: int) -> float:
    """The most that one of these outliers counts for; 0 if they do not recur."""
    by_launch = grouped(outliers, lambda each: each.launch).values()
    sizes = [sorted(abs(each.excess) for each in own) for own in by_launch]
    largest = sorted(own[-1] for own in sizes)
    if len(largest) == launches >= _RECURS_AT:
        return _CAP_FACTOR * largest[(launches - 1) // 2]
    return _CAP_FACTOR * max(map(_third_largest_alike, [largest, *sizes]))


def _third_largest_alike(sizes: list[float]) -> float:
    """Of sizes in rising order: the least of the largest three that are alike, or 0."""
    triples = zip(sizes, sizes[_RECURS_AT - 1 :], strict=False)
    return max((least for least, most in triples if most <= _UNLIKE * least), default=0)


def _is_part_of_a_long_cycle(steps: LaunchSteps, outlier: Outlier, sampling: Sampling) -> bool:
    usual = steps.usual_comm_rows
    has_extra_calls = all(steps.comm_rows[at] > usual for at in outlier.positions)
    return sampling.cycle == 1 and has_extra_calls and (sampling.extra_calls_recur or not usual)


def _silent_steps(steps: LaunchSteps) -> list[int]:
    """The few steps without communication, such as the stub at a capture's end, unless slow."""
    if min(steps.comm_rows) or not steps.usual_comm_rows:
        return []
    times = signals_of(steps).step_ns
    slow = median(times.values) + times.floor
    return [at for at, calls in enumerate(steps.comm_rows) if not calls and times.values[at] < slow]


def _weights(
    count: int, places: Sequence[tuple[Sequence[int], int]], shares: dict[int, float]
) -> list[float]:
    """An outlier keeps its share of a step's weight. The rest goes to the others at its place."""
    weights, total = [0.0] * count, sum(weight for _, weight in places)
    for own, weight in places:
        usual = [at for at in own if at not in shares]
        odd = {at: shares[at] / len(own) for at in own if at in shares} if usual else {}
        rest = (1 - sum(odd.values())) / len(usual or own)
        for at in own:
            weights[at] = odd.get(at, rest) * weight / total
    return weights


def stall_text(launches: Sequence[WeightedSteps]) -> str | None:
    """Says which steps were set aside for being slow or for making extra calls, if any were."""
    late = sum(each.steps.late_start for each in launches)
    stalls = [(each, stall) for each in launches for stall in each.stalls if stall.excess > 0]
    sentences = []
    if stalls:
        launch, stall = max(stalls, key=lambda pair: pair[1].excess)
        number = launch.steps.numbers[stall.positions[0]]
        where = f" of launch {launch.steps.launch}" if len(launches) > 1 else ""
        what = {
            "step_ns": f"stalled for {duration(stall.excess)}",
            "exposed_ns": f"stalled, with {duration(stall.excess)} more exposed than usual",
            "comm_rows": f"made {stall.excess:.3g} more communication calls than usual",
        }[stall.figure]
        others = len({(each.launch, each.positions[0]) for _, each in stalls}) - 1
        more = f", like {count_of(others, 'other step')}" if others else ""
        sentences.append(f"Step {number}{where} {what}. It is set aside as a one-off{more}.")
    if late:
        where = f" of {count_of(late, 'launch')}" if len(launches) > 1 else ""
        sentences.append(
            f"The first step{where} is set aside: it waits for a rank whose profiler started late."
        )
    return " ".join(sentences) or None
