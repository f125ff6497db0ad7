"""What the profiler cost the host: a time for each event that it recorded."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.model.results import Source
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration

# Published costs are 2 to 4 µs an event, and up to half of a host-bound step.
_USUAL_MOST_NS, _USUAL_MOST_SHARE = 4_000, 0.5
_LARGEST_SHARE = 0.9
# Two measurements of one step differ by about this share, and past the second they are not of one.
_NOISE, _ANOTHER_STEP = 0.01, 0.15
_ROUNDS = 7
# A cost that the step does not limit is taken to be at most this many times the least.
_WIDEST = 1.5
# Of the first slope. Below it the step has levelled off.
_LEVEL = 0.5


@dataclass(frozen=True)
class ProfilerCost:
    event_ns: float
    """The estimate: none, where the step without the profiler is unknown."""
    range_ns: tuple[float, float]
    unprofiled_step_ns: int | None


def without_overhead(moments: pl.DataFrame, event_ns: float) -> NDArray[np.floating]:
    """The host's gaps, less that cost for each event in them."""
    share = np.minimum(event_ns * moments["events_per_ns"].to_numpy().astype(float), _LARGEST_SHARE)
    return np.asarray(moments["gap_ns"].to_numpy() * (1 - share))


def recorded_unprofiled_step(source: Source, step_ns: int) -> int | None:
    """What `record` measured, if it timed this step.

    It times the host, so it did not if the host runs steps ahead, or if a marker cuts other steps.
    Steps that were much longer without the profiler were still warming up, or were disturbed.
    """
    if source.overhead is None or not (unprofiled := source.overhead.unprofiled_step_ns):
        return None
    timed = source.overhead.profiled_step_ns or step_ns
    is_this_step = max(abs(timed - step_ns), unprofiled - step_ns) <= _ANOTHER_STEP * step_ns
    return unprofiled if is_this_step else None


def profiler_cost(
    moments: pl.DataFrame, step_at: Callable[[float], int], unprofiled_ns: int | None
) -> ProfilerCost:
    """Solves for the cost at which the replay, `step_at`, gives the step without the profiler."""
    density = moments["events_per_ns"].to_numpy()
    between_events = 1 / float(np.median(density[density > 0])) if density.any() else 0.0
    usual_most = min(_USUAL_MOST_NS, _USUAL_MOST_SHARE * between_events)
    if unprofiled_ns is None:
        return ProfilerCost(0.0, (0.0, usual_most), None)
    noise, largest = _NOISE * unprofiled_ns, _LARGEST_SHARE * between_events
    costs, steps = [0.0, usual_most / 2], [step_at(0.0), step_at(usual_most / 2)]

    def slope(at: int = -1) -> float:
        return max((steps[at - 1] - steps[at]) / max(costs[at] - costs[at - 1], 1), 1e-9)

    # The step falls ever more slowly as the device takes over, so a secant never overshoots.
    while True:
        host_shows, is_level = slope() * usual_most > noise, slope() < _LEVEL * slope(1)
        # Where the host hardly shows, an unusual cost would only be fitted to noise.
        most = largest if host_shows else max(usual_most, costs[-1])
        cost = min(max(costs[-1] + (steps[-1] - unprofiled_ns) / slope(), 0), most)
        if is_level and cost == largest:  # Something else makes the rest of the difference.
            cost = costs[-1]
        if len(costs) == _ROUNDS or slope() * (cost - costs[-1]) < noise / 4:
            break
        costs.append(cost)
        steps.append(step_at(cost))
    least = min(cost, float(np.interp(unprofiled_ns + noise, steps[::-1], costs[::-1])))
    most = min(max(usual_most, _WIDEST * cost), largest)
    if (step := step_at(most)) < unprofiled_ns - noise:
        most = cost + (most - cost) * noise / (unprofiled_ns - step)
    elif host_shows and not is_level:  # The device is the limit from here on, so any greater fits.
        cost = (cost + most) / 2
    return ProfilerCost(cost, (least, max(most, cost)), unprofiled_ns)


def own_work_factor(step_at: Callable[[float], int], unprofiled_ns: int) -> float:
    """Solves for the factor on compute and the host at which `step_at` gives that step.

    On a CPU the profiler's cost lies mostly inside the ops, where `event_ns` does not reach.
    """
    if step_at(1.0) <= (1 + _NOISE) * unprofiled_ns:
        return 1.0
    factors = np.linspace(1 - _USUAL_MOST_SHARE, 1, _ROUNDS).tolist()
    return float(np.interp(unprofiled_ns, list(map(step_at, factors)), factors))


def check_unprofiled_step(given_ns: int, replayed_ns: int, profiled_ns: int) -> None:
    """Raises InputError for a time that the replay, with the cost solved for it, is not near."""
    if given_ns > (1 + _ANOTHER_STEP) * profiled_ns:
        cause = "the profiler never makes a step shorter"
    elif given_ns < (1 - _ANOTHER_STEP) * replayed_ns:
        cause = f"no cost of the profiler brings it below {duration(replayed_ns)}"
    else:
        return
    raise InputError(
        f"--unprofiled-step {duration(given_ns)} cannot be this job's step, which takes "
        f"{duration(profiled_ns)} in the trace: {cause}.",
        "Check its unit, and that `analyze` finds the steps that you timed.",
        code="usage",
    )
