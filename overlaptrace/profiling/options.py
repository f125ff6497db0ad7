"""Checks the options that `record` and `capture` share, and makes a plan of them."""

import math
import re
from collections.abc import Iterable
from typing import Any, get_args

from overlaptrace.profiling.in_job.emulation.plan import EmulationPlan
from overlaptrace.profiling.in_job.plan import MAX_TIMED_STEPS, CapturePlan, ProfilerName
from overlaptrace.support.errors import InputError, unknown_name

DEFAULT_SKIP = 5
DEFAULT_STEPS = 8
_MIN_TIMED_STEPS = 5
_MAX_SECONDS = 365 * 86_400
_MAX_RANK = 1 << 20


def capture_plan(
    *,
    profiler: ProfilerName,
    nsys: str | None,
    sync_events: bool | None,
    ranks: Iterable[int] | None,
    skip: int | None,
    steps: int | None,
    delay: float | None,
    duration: float | None,
    step_range: str | None = None,
    step_module: str | None = None,
    stacks: bool = False,
    stop: bool = False,
    emulation: EmulationPlan | None = None,
) -> CapturePlan:
    if profiler not in get_args(ProfilerName):
        raise InputError(unknown_name("profiler", str(profiler), get_args(ProfilerName)))
    if stacks and profiler != "torch":
        raise InputError(
            "stacks are recorded only by the torch profiler, since Nsight Systems sees no modules. "
            "Leave out --stacks, or use --profiler torch."
        )
    _check_step_source(step_range, step_module)
    span = _span(skip, steps, delay, duration)
    if emulation is not None:
        if ranks is not None:
            raise InputError("--emulate runs one rank. Choose it with --emulate-rank, not --ranks.")
        ranks, stop = [emulation.rank], True  # Its weights are wrong, so it must not train on.
    # A job that runs on can be timed for longer at no cost.
    timed_steps = max(span.get("steps", 0), _MIN_TIMED_STEPS) if stop else MAX_TIMED_STEPS
    return CapturePlan(
        profiler=profiler,
        nsys=nsys,
        sync_events=records_sync_events(profiler, sync_events),
        stacks=bool(stacks),
        ranks=_ranks(ranks),
        timed_steps=min(timed_steps, MAX_TIMED_STEPS),
        step_range=step_range,
        step_module=step_module,
        stop=stop,
        marks_transfers=emulation is not None,
        emulation=emulation,
        **span,
    )


def records_sync_events(profiler: ProfilerName, asked: bool | None) -> bool:
    """Off by default under Nsight, whose event trace can add dependencies between streams."""
    return profiler == "torch" if asked is None else bool(asked)


def manifest_settings(plan: CapturePlan) -> dict[str, Any]:
    """The options that decide what a capture holds, less those at their defaults."""
    settings: dict[str, Any] = {"skip": plan.skip, "steps": plan.steps}
    if plan.duration_s is not None:
        settings = {"duration": plan.duration_s}
    if plan.sync_events != records_sync_events(plan.profiler, None):
        settings["sync_events"] = plan.sync_events
    if plan.stacks:
        settings["stacks"] = True
    named = {"step_range": plan.step_range, "step_module": plan.step_module}
    return settings | {key: value for key, value in named.items() if value is not None}


def read_ranks(text: str) -> list[int] | None:
    """Ranks from text such as `0,4-7`; None for `all`."""
    if text == "all":
        return None
    ranks: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", part.strip())
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last < _MAX_RANK:
            raise InputError(f"--ranks {text}: expected all, or rank numbers such as 0,4-7.")
        ranks.update(range(first, last + 1))
    return sorted(ranks)


def _span(
    skip: int | None, steps: int | None, delay: float | None, duration: float | None
) -> dict[str, Any]:
    if duration is None:
        if delay is not None:
            raise InputError("delay needs duration: together they are a time window.")
        return {
            "skip": DEFAULT_SKIP if skip is None else _whole("skip", skip, least=0),
            "steps": DEFAULT_STEPS if steps is None else _whole("steps", steps, least=1),
        }
    if skip is not None or steps is not None:
        raise InputError("give skip and steps, or a time window (delay and duration), not both.")
    if _seconds("duration", duration) == 0:
        raise InputError("duration must be above 0.")
    return {"delay_s": _seconds("delay", delay or 0), "duration_s": duration}


def _check_step_source(step_range: str | None, step_module: str | None) -> None:
    if step_range is not None and step_module is not None:
        raise InputError("give --step-range or --step-module, not both.")
    if step_module is not None and not step_module.isidentifier():
        raise InputError(f"--step-module {step_module}: expected the name of a class, such as GPT.")
    if step_range == "":
        raise InputError("--step-range is empty. Give the name of a range, or a pattern.")
    try:
        re.compile(step_range or "")
    except re.error as error:
        raise InputError(f"--step-range {step_range}: not a regular expression: {error}.") from None


def _ranks(ranks: Iterable[int] | None) -> list[int] | None:
    if ranks is None:
        return None
    chosen = list(ranks) if isinstance(ranks, Iterable) else []
    if not chosen:
        raise InputError(f"ranks must list at least one rank, or be None for all, not {ranks!r}.")
    return sorted({_whole("a rank", rank, least=0) for rank in chosen})


def _whole(what: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return value


def _seconds(what: str, value: object) -> float:
    if not (isinstance(value, int | float) and math.isfinite(value) and 0 <= value < _MAX_SECONDS):
        raise InputError(f"{what} must be a number of seconds, from 0 to a year, not {value!r}.")
    return value
