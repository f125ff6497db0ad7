"""Works out which rank is to blame for a failed launch, and says what happened to it."""

import re
import signal
import textwrap
from collections.abc import Sequence

from overlaptrace.profiling.workloads.processes import RankProcess
from overlaptrace.support.errors import JobError

# What a rank is told when it is another that failed.
_LOST_PEER = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Broken pipe|Socket closed|ncclRemoteError"
    r"|remote process exited|NCCL communicator was aborted"
)
_PLUMBING = re.compile(r"/threading\.py|<frozen |/overlaptrace/profiling/workloads/rank\.py")
_FRAMES_SHOWN = 6
_STACKS_SHOWN = 4


class LostPeerError(JobError):
    """A rank failed only because another, on another node or launcher, had gone."""


def crash(ranks: Sequence[RankProcess]) -> JobError:
    culprit = min((rank for rank in ranks if rank.failed), key=_blame_order)
    who = f"rank {culprit.rank}"
    if culprit.failure_to_start is not None:
        return JobError(f"{who}: {culprit.failure_to_start}")
    if culprit.error is None:
        what = f"{who} {describe_exit(culprit.exit_code or 0)} ({culprit.phase})."
        return JobError(f"{what}\n{_shorten(culprit.stacks())}".strip())
    kind = LostPeerError if _lost_peer(culprit) else JobError
    return kind(f"{who} failed ({culprit.error.phase}):\n{culprit.error.error}".strip())


def culprit_is_unknown(ranks: Sequence[RankProcess]) -> bool:
    """Whether every failure so far is a lost peer, and some rank has yet to say anything."""
    failed = [rank for rank in ranks if rank.failed]
    is_running = any(rank.exit_code is None and not rank.failed for rank in ranks)
    return is_running and all(map(_lost_peer, failed))


def _lost_peer(rank: RankProcess) -> bool:
    return rank.error is not None and _LOST_PEER.search(rank.error.error or "") is not None


def _blame_order(rank: RankProcess) -> tuple[bool, int]:
    """A rank that died without a word comes first, then the earliest error of a rank's own."""
    return _lost_peer(rank), rank.error.time_ns if rank.error else 0


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
    return f"was ended by {name}{hint}"


def hang(ranks: Sequence[RankProcess], timeout_s: float) -> JobError:
    """Ranks that stand at the same place are shown once; the odd ones out come first."""
    places: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        if rank.exit_code is None:
            places.setdefault((rank.phase, _shorten(rank.stacks())), []).append(rank.rank)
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


def _shorten(dump: str) -> str:
    """The innermost frames of each thread in faulthandler's output, less the runner's own."""
    threads = []
    for block in dump.split("\n\n"):
        frames = [line for line in block.splitlines() if line.startswith("  File ")]
        if frames and not frames[0].endswith(" in watch"):
            theirs = [line for line in frames if not _PLUMBING.search(line)]
            shown = (theirs or frames)[:_FRAMES_SHOWN]
            threads.append("\n".join(["Thread, innermost call first:", *shown]))
    return "\n".join(threads)
