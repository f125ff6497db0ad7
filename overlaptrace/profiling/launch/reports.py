"""Reads what the processes of a job report, and says what it means."""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import REPORT_SUFFIX, Report
from overlaptrace.support.text import count_of

# What a rank is told when it is another that failed.
LOST_PEER = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Broken pipe|Socket closed|ncclRemoteError"
    r"|remote process exited|NCCL communicator was aborted"
)


class Tail:
    """The whole lines that a file has gained."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def lines(self, *, to_the_end: bool = False) -> list[bytes]:
        data = b""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        if not to_the_end:
            data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.splitlines()


class ReportReader:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._tails: dict[Path, Tail] = {}
        self._latest: dict[Path, Report] = {}

    def read(self) -> list[Report]:
        """The latest report of each process, the oldest first."""
        for path in self._scratch.glob(f"*{REPORT_SUFFIX}"):
            if lines := self._tails.setdefault(path, Tail(path)).lines():
                with suppress(msgspec.DecodeError):  # A full disk has cut a line short.
                    self._latest[path] = msgspec.json.decode(lines[-1], type=Report)
        return sorted(self._latest.values(), key=lambda report: report.time_ns)


def by_rank(reports: Sequence[Report]) -> dict[int, Report]:
    """For each rank that is being captured, the process that saved it, or else its latest."""
    ranks: dict[int, Report] = {}
    for outcome in ("capturing", "saved"):
        ranks |= {r.rank: r for r in reports if r.outcome == outcome and r.rank is not None}
    return ranks


def absent_ranks(plan: CapturePlan, report: Report) -> str | None:
    """A message if ranks were chosen that the job does not have."""
    if plan.ranks is None or report.world_size is None or plan.ranks[-1] < report.world_size:
        return None
    return (
        f"Rank {plan.ranks[-1]} was chosen, but the job has only "
        f"{count_of(report.world_size, 'rank')}, numbered from 0."
    )


def why_too_short(plan: CapturePlan, steps_seen: int, what: str = "the job") -> str | None:
    """For something that ended before its capture began; None if it never stepped."""
    if plan.duration_s is not None:
        return f"{what} ended before the time window opened. Shorten the delay."
    if not steps_seen:
        return None
    return (
        f"{what} ended after {count_of(steps_seen, 'step')}, and the first {plan.skip} are "
        "skipped. Skip fewer, or run it for longer."
    )


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
    return f"was ended by {name}{hint}"
