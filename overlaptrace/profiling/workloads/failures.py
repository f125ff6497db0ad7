"""Works out which rank is to blame for a failed launch, and says what happened to it."""

import re
import signal
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.reports import LOST_PEER, describe_exit
from overlaptrace.profiling.launch.writer import LostPeerError
from overlaptrace.support.errors import JobError

DONE = "exiting"
_PLUMBING = re.compile(r"/threading\.py|<frozen |/overlaptrace/profiling/")
_FRAMES_SHOWN = 6
_STACKS_SHOWN = 4


def stacks_file(scratch: Path, rank: int | None) -> Path:
    return scratch / f"{rank}.stacks"


def crash(ranks: Sequence[Report], exit_codes: Mapping[int, int], scratch: Path) -> JobError:
    """`exit_codes` has those that are not 0, by process id."""

    def blame_order(rank: Report) -> tuple[int, int]:
        code = exit_codes.get(rank.pid, 0)
        if rank.error is not None:
            return 3 if LOST_PEER.search(rank.error) else 1, rank.time_ns
        if code == -signal.SIGTERM:  # That is how the others are ended.
            return 4, rank.time_ns
        return 0 if code else 5 if rank.phase == DONE else 2, rank.time_ns

    culprit = min(ranks, key=blame_order)
    who = f"rank {culprit.rank}"
    if culprit.error is None:
        what = f"{who} {describe_exit(exit_codes.get(culprit.pid, 0))} ({culprit.phase})."
        return JobError(f"{what}\n{_stacks(scratch, culprit)}".strip())
    kind = LostPeerError if LOST_PEER.search(culprit.error) else JobError
    return kind(f"{who} failed ({culprit.phase}):\n{culprit.error}".strip())


def hang(ranks: Sequence[Report], timeout_s: float, scratch: Path) -> JobError:
    """Ranks that stand at the same place are shown once; the odd ones out come first."""
    places: dict[tuple[str | None, str], list[int]] = {}
    for rank in sorted(ranks, key=lambda each: each.rank or 0):
        places.setdefault((rank.phase, _stacks(scratch, rank)), []).append(rank.rank or 0)
    lines = [f"no rank made progress for {timeout_s:g} s. If it is only slow, raise --timeout."]
    ordered = sorted(places.items(), key=lambda item: (len(item[1]), "distributed" in item[0][1]))
    for (phase, stacks), numbers in ordered[:_STACKS_SHOWN]:
        who = f"Rank {numbers[0]} is" if len(numbers) == 1 else f"Ranks {_listed(numbers)} are"
        lines += [f"{who} stuck ({phase}):", textwrap.indent(stacks or "It did not answer.", "  ")]
    if others := [number for _, numbers in ordered[_STACKS_SHOWN:] for number in numbers]:
        lines.append(f"Not shown: ranks {_listed(others)}.")
    return JobError("\n".join(lines))


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))


def _stacks(scratch: Path, rank: Report) -> str:
    """The innermost frames of each thread in faulthandler's output, less the runner's own."""
    threads = []
    for block in stacks_file(scratch, rank.rank).read_text(errors="replace").split("\n\n"):
        frames = [line for line in block.splitlines() if line.startswith("  File ")]
        if frames:
            theirs = [line for line in frames if not _PLUMBING.search(line)]
            shown = (theirs or frames)[:_FRAMES_SHOWN]
            threads.append("\n".join(["Thread, innermost call first:", *shown]))
    return "\n".join(threads)
