"""Finds the period at which unlike steps repeat, as they do under gradient accumulation."""

from collections.abc import Iterator, Sequence
from operator import sub
from statistics import median, median_low
from typing import NamedTuple

from overlaptrace.analysis.overlap.steps import LaunchSteps
from overlaptrace.model.results import READS_PROMPTS

# A step stands out if it is this many standard deviations, and these shares, from its peers.
DEVIATIONS = 5
STEP_TIME_SHARE = 0.1
_EXPOSED_SHARE = 0.15
_SMALLEST_TIME_NS = 10_000

_LONGEST_CYCLE = 128
_MOST_STEPS_SEARCHED = 4 * _LONGEST_CYCLE
_MOST_CANDIDATES = 8


class Signal(NamedTuple):
    """One figure for each step of a launch, and the smallest difference in it that matters."""

    values: list[float]
    floor: float


class Signals(NamedTuple):
    step_ns: Signal
    exposed_ns: Signal
    comm_rows: Signal


def step_times(steps: LaunchSteps, cycle: int = 1) -> list[float]:
    """Each step with the gap before it. An unknown gap is the median of those at its place."""
    gaps = steps.gap_ns
    known = [[gap for gap in gaps[place::cycle] if gap is not None] for place in range(cycle)]
    usual = median_low([gap for own in known for gap in own] or [0])
    filler = [median_low(own) if own else usual for own in known]
    return [
        duration + (filler[at % cycle] if gap is None else gap)
        for at, (duration, gap) in enumerate(zip(steps.duration_ns, gaps, strict=True))
    ]


def signals_of(steps: LaunchSteps, cycle: int = 1) -> Signals:
    def of_time(values: list[float], share: float) -> Signal:
        return Signal(values, max(share * median_low(values), _SMALLEST_TIME_NS))

    times = of_time(step_times(steps, cycle), STEP_TIME_SHARE)
    if steps.kind in READS_PROMPTS:
        # Attention takes longer behind a longer prefix, which no range tells. That is no stall.
        compute = steps.column(lambda step: step.compute_ns)
        times = times._replace(values=list(map(sub, times.values, compute)))
    return Signals(
        times,
        of_time(steps.exposed_ns, _EXPOSED_SHARE),
        Signal(steps.comm_rows, 0),
    )


def cycle_length(launches: Sequence[LaunchSteps]) -> int:
    """The number of steps in a cycle that at least half of the launches show; else 1."""
    if any(steps.kind for steps in launches):
        return 1  # A server's steps follow its requests.
    signals = [signals_of(steps) for steps in launches]
    shown = [
        set(_periods(steps, own, len(launches)))
        for steps, own in zip(launches, signals, strict=True)
    ]
    common = [
        period
        for period in sorted(set().union(*shown))
        if 2 * sum(period in own for own in shown) >= len(launches)
    ]
    longest = max(map(len, launches), default=0)
    # A multiple that was seen only once would explain a stall as a part of the cycle.
    candidates = [
        period
        for period in common
        if 2 * period <= longest or not any(period % less == 0 for less in common if less < period)
    ]
    return min(
        candidates[:_MOST_CANDIDATES],
        key=lambda period: sum(_misfits(signal, period) for own in signals for signal in own),
        default=1,
    )


def _periods(steps: LaunchSteps, signals: Signals, launches: int) -> Iterator[int]:
    # Gaps are searched alone as well, since the first step's is only a guess.
    gaps = Signal([gap or 0 for gap in steps.gap_ns[1:]], signals.step_ns.floor)
    for signal in (*signals, gaps):
        values = signal.values[:_MOST_STEPS_SEARCHED]
        if not values or max(values) - min(values) <= signal.floor:
            continue
        # Times can agree by chance, so they must show two whole cycles, or agree in many launches.
        is_sure = signal is signals.comm_rows or launches >= 3
        longest = len(values) - 2 if is_sure else len(values) // 2
        for period in range(2, min(longest, _LONGEST_CYCLE) + 1):
            if _repeats(values, period, signal.floor):
                yield period


def _repeats(values: list[float], period: int, floor: float) -> bool:
    """Whether one place in the cycle is high each time, and another is low each time."""
    places = [sorted(own) for at in range(period) if len(own := values[at::period]) > 1]
    # A place that was seen often enough may be out of line now and then.
    high = max(places, key=lambda own: own[len(own) // 4])
    low = min(own[-1 - (len(own) + 1) // 4] for own in places)
    height = high[len(high) // 4] - low
    if height <= floor or (len(high) == 2 and high[1] - high[0] > height):
        return False
    noise = median(
        abs(after - before) for before, after in zip(values, values[period:], strict=False)
    )
    return height > DEVIATIONS * noise


def _misfits(signal: Signal, period: int) -> int:
    """How many steps are far from the others at their place, or if alone, from every place."""
    places = [signal.values[at::period] for at in range(min(period, len(signal.values)))]
    levels = [median_low(own) for own in places if len(own) > 1]

    def misfits(own: list[float]) -> int:
        usual = [median_low(own)] if len(own) > 1 else levels
        return sum(all(abs(value - level) > signal.floor for level in usual) for value in own)

    return sum(map(misfits, places))
