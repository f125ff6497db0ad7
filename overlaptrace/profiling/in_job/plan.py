"""What `record` or `capture` was asked for, and what each process says of its attempt."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import get_args

from msgspec import Struct

from overlaptrace.profiling.in_job.profilers.base import ProfilerName
from overlaptrace.support.errors import InputError, unknown_name
from overlaptrace.support.text import count_of

DEFAULT_SKIP = 5
DEFAULT_STEPS = 8

# Holds the scratch folder through which `record` and the processes of its job talk.
RECORD_VARIABLE = "OVERLAPTRACE_RECORD"
PLAN_FILE = "plan"
REPORT_SUFFIX = ".report"

_MAX_SECONDS = 365 * 86_400


class Steps(Struct, frozen=True, tag=True):
    skip: int
    count: int


class Window(Struct, frozen=True, tag=True):
    opens_at: float
    """Seconds since the epoch."""
    duration_s: float


class CapturePlan(Struct, frozen=True, kw_only=True):
    folder: str
    profiler: ProfilerName
    ranks: list[int] | None
    span: Steps | Window
    nsys: str | None = None
    owner: str | None = None
    """Tells the processes under one `record` command from those of any other."""

    def first_rank(self, report: "Report") -> int | None:
        """The lowest chosen rank of the job that `report` comes from."""
        return next((rank for rank in self.ranks or [0] if rank < (report.world_size or 0)), None)

    def absent_ranks(self, report: "Report") -> str | None:
        """A message if ranks were chosen that the job does not have."""
        if self.ranks is None or report.world_size is None or self.ranks[-1] < report.world_size:
            return None
        return (
            f"Rank {self.ranks[-1]} was chosen, but the job has only "
            f"{count_of(report.world_size, 'rank')}, numbered from 0."
        )


class Outcome(StrEnum):
    WAITING = "waiting"
    NOT_CHOSEN = "not_chosen"
    CAPTURING = "capturing"
    SAVED = "saved"
    FAILED = "failed"


class Report(Struct, frozen=True, kw_only=True):
    outcome: Outcome = Outcome.WAITING
    rank: int | None = None
    world_size: int | None = None
    steps_seen: int = 0
    problem: str | None = None
    notices: tuple[str, ...] = ()


def choose_span(
    skip: int | None, steps: int | None, delay: float | None, duration: float | None, now: float
) -> Steps | Window:
    if duration is None:
        if delay is not None:
            raise InputError("delay needs duration: together they are a time window.")
        return Steps(
            DEFAULT_SKIP if skip is None else _whole("skip", skip, least=0),
            DEFAULT_STEPS if steps is None else _whole("steps", steps, least=1),
        )
    if skip is not None or steps is not None:
        raise InputError("give skip and steps, or a time window (delay and duration), not both.")
    if _seconds("duration", duration) == 0:
        raise InputError("duration must be above 0.")
    return Window(now + _seconds("delay", delay or 0), duration)


def why_nothing_came(span: Steps | Window, steps_seen: int, what: str = "the job") -> str | None:
    """For something that ended before its capture began; None if it never stepped."""
    if isinstance(span, Window):
        return f"{what} ended before the time window opened. Shorten the delay."
    if not steps_seen:
        return None
    return (
        f"{what} ended after {count_of(steps_seen, 'step')}, and the first {span.skip} are "
        "skipped. Skip fewer, or run it for longer."
    )


def choose_ranks(ranks: Iterable[int] | None) -> list[int] | None:
    if ranks is None:
        return None
    chosen = list(ranks) if isinstance(ranks, Iterable) else []
    if not chosen:
        raise InputError(f"ranks must list at least one rank, or be None for all, not {ranks!r}.")
    return sorted({_whole("a rank", rank, least=0) for rank in chosen})


def check_profiler(name: str) -> None:
    if name not in get_args(ProfilerName):
        raise InputError(unknown_name("profiler", str(name), get_args(ProfilerName)))


def _whole(what: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return value


def _seconds(what: str, value: object) -> float:
    if not (isinstance(value, int | float) and math.isfinite(value) and 0 <= value < _MAX_SECONDS):
        raise InputError(f"{what} must be a number of seconds, from 0 to a year, not {value!r}.")
    return value
