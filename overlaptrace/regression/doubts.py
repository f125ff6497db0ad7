"""Faults of a capture that can pass for a change, and so leave the verdict inconclusive."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from overlaptrace.model.comparison import Check
from overlaptrace.regression.checks import excess
from overlaptrace.regression.samples import SampledRun
from overlaptrace.support.text import count_of, duration


def doubts_about(base: SampledRun, candidate: SampledRun, checks: Sequence[Check]) -> list[str]:
    """Why a change in `checks` may not be real. With no change, nothing is in doubt."""
    if not any(map(_shows_a_change, checks)):
        return []
    exposed = next(check for check in checks if check.name == "exposed")
    return [
        *_short_capture(base, candidate),
        *_short_capture(candidate, base),
        *_late_start(base, candidate, exposed),
    ]


def in_doubt(check: Check) -> Check:
    if not _shows_a_change(check):
        return check
    return replace(check, outcome="inconclusive", improved=False, launches_needed=None)


def _shows_a_change(check: Check) -> bool:
    if check.name == "budget":
        return check.outcome == "regression" and check.budget == check.base
    return abs(excess(check)) > 1


def _short_capture(short: SampledRun, other: SampledRun) -> Iterator[str]:
    """All of one side's steps may lie between two of the other's periodic ones."""
    count = max(len(launch.steps) for launch in short.launches)
    own = [launch.steps.comm_rows for launch in short.launches]
    others = [launch.steps.comm_rows for launch in other.launches]
    cycle = other.sampling.cycle
    has_long_cycle = (
        cycle == 1
        and not other.sampling.extra_calls_recur
        and len(others) >= 3
        and all(max(each.steps.comm_rows) > each.steps.usual_comm_rows for each in other.launches)
    )
    if (count < cycle or has_long_cycle) and all(_is_part_of(each, others[0]) for each in own):
        needed = 2 * cycle if cycle > 1 else len(others[0])
        what = f"a cycle of {cycle} steps" if cycle > 1 else "a step with extra calls"
        yield (
            f"{other.name} has {what}, which the {count_of(count, 'step')} of {short.name} are too "
            f"few to show. Record at least {needed} on each side."
        )


def _is_part_of(part: list[float], whole: list[float]) -> bool:
    starts = range(len(whole) - len(part) + 1) if len(part) < len(whole) else ()
    return any(all(whole[at + k] == calls for k, calls in enumerate(part)) for at in starts)


def _late_start(base: SampledRun, candidate: SampledRun, exposed: Check) -> Iterator[str]:
    """With one step, the wait for a profiler that started late cannot be left out."""
    before, after = (
        fmean(each.steps.start_wait_ns * (not each.steps.late_start) for each in side.launches)
        for side in (base, candidate)
    )
    if abs(after - before) > max(exposed.tolerance or 0, abs(exposed.change or 0) / 2):
        name = (candidate if after > before else base).name
        yield (
            f"The first collective of {name} waits {duration(max(before, after))} a rank, as it "
            "does when another rank's profiler starts late. Record several steps, so that the "
            "first can be left out."
        )
