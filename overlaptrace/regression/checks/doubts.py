"""What in a capture can pass for a change, or hide one, and so leaves the verdict open."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from overlaptrace.analysis.overlap.sampling import WeightedSteps
from overlaptrace.model.comparison import Check, Drift
from overlaptrace.regression.checks.metrics import excess, is_excused
from overlaptrace.regression.statistics.inference import MIN_LAUNCHES
from overlaptrace.regression.statistics.samples import SampledRun
from overlaptrace.support.text import count_of, duration, percent

_STALLED_FIGURES = {"step_time": ("step_ns", "exposed_ns"), "exposed": ("exposed_ns",)}


def doubts_about(base: SampledRun, candidate: SampledRun, checks: Sequence[Check]) -> list[str]:
    """Why a change in `checks` may not be real. With no change, nothing is in doubt."""
    if not any(map(_shows_a_change, checks)):
        return []
    exposed = next(check for check in checks if check.name == "exposed")
    return [
        *_short_capture(base, candidate),
        *_short_capture(candidate, base),
        *(_late_start(base, candidate, exposed) if exposed.change is not None else ()),
    ]


def in_doubt(check: Check) -> Check:
    if not _shows_a_change(check):
        return check
    return replace(check, outcome="inconclusive", improved=False, launches_needed=None)


def doubted_passes(
    base: SampledRun, candidate: SampledRun, checks: Sequence[Check], drift: Drift | None
) -> tuple[list[Check], list[str]]:
    """The checks, less any pass that rests on drift or on a step set aside; and why."""
    judged, doubts = [], []
    for check in checks:
        doubt = _same_stall(base, candidate, check) or _extra_calls(base, candidate, check)
        if drift is not None:
            doubt = doubt or _slower_alike(check, drift)
        if doubt and check.outcome == "pass":
            check = replace(check, outcome="inconclusive", improved=False)
            doubts.append(doubt)
        judged.append(check)
    return judged, list(dict.fromkeys(doubts))


def _slower_alike(check: Check, drift: Drift) -> str | None:
    """What slows all work alike cannot be told from a slower machine."""
    if check.drift is None or check.tolerance is None or not check.base or is_excused(check):
        return None
    rise, limit = (check.change or 0) + check.drift, 100 * check.tolerance / check.base
    # Faster compute exposes more too, and that is no harm.
    is_link = check.name == "exposed" and (drift.link_pct or 0) > limit
    if rise <= check.tolerance or not (is_link or check.name == "step_time"):
        return None
    least, most = drift.compute_range_pct
    causes = {
        "every kernel is": drift.compute_pct,
        "every kernel of one rank is": most if most - least > limit else 0,
        "every collective is": drift.link_pct or 0,
        "all the host's work is": drift.host_pct or 0,
    }
    named = [name for name, pct in causes.items() if pct > limit]
    slower = " and ".join(
        f"{name} {percent(causes[name], decimals=1)} slower"
        for name in named or [max(causes, key=causes.__getitem__)]
    )
    return (
        f"{check.title} rose by {duration(rise)} ({percent(100 * rise / check.base, decimals=1)}), "
        f"and {slower} alike. That may be the machine, or the change itself. To tell, record both "
        f"in turn on the same machine, at least {MIN_LAUNCHES // 2} launches a side."
    )


def _set_aside(side: SampledRun, figures: Sequence[str]) -> float:
    """What the steps that were set aside would add to the mean step, in the launch with least."""
    return min(
        sum(each.excess for each in launch.stalls if each.figure in figures and each.excess > 0)
        / len(launch.steps)
        for launch in side.launches
    )


def _same_stall(base: SampledRun, candidate: SampledRun, check: Check) -> str | None:
    figures = _STALLED_FIGURES.get(check.name)
    if figures is None or check.tolerance is None or len(candidate.launches) < 2:
        return None
    added = _set_aside(candidate, figures) - _set_aside(base, figures)
    if added <= 0 or added + (check.change or 0) <= check.tolerance or is_excused(check):
        return None
    return (
        f"Every launch of {candidate.name} has a stall that {base.name} has not. If it recurs, it "
        f"adds {duration(added)} a step. Record more launches, or more steps, to settle it."
    )


def _extra_calls(base: SampledRun, candidate: SampledRun, check: Check) -> str | None:
    """Calls have no noise, so even one launch shows that the job makes them."""
    if check.name != "budget" or check.metric not in ("calls", "comm_bytes"):
        return None
    extra, known = (min(map(_calls_set_aside, side.launches)) for side in (candidate, base))
    if check.budget != check.base or extra <= max(known, 0):
        return None
    return (
        f"Every launch of {candidate.name} has a step with {extra:,.4g} more calls than usual, "
        f"which {base.name} has not. Record more steps, to show whether it recurs."
    )


def _calls_set_aside(launch: WeightedSteps) -> float:
    steps = launch.steps
    # A step that is slow for its extra calls may have been set aside for its time.
    stalled = [at for stall in launch.stalls for at in stall.positions]
    usual = [calls for at, calls in enumerate(steps.comm_rows) if at not in stalled]
    return max((steps.comm_rows[at] - max(usual, default=0) for at in stalled), default=0)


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
