"""Decides which launch and rank each recorded process belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from overlaptrace.support.errors import InputError
from overlaptrace.support.grouping import grouped
from overlaptrace.parsers.identity import Identity, rank_in_name

@dataclass(eq=False)
class Capture:
    """One process in one file. `place` fills in where it belongs."""

    path: Path
    identity: Identity
    position: int = 0
    """Which of the file's processes it is."""
    shares_file: bool = False
    launch: int = 0
    rank: int = 0
    step_shift: int = 0
    """Added to its step numbers, where they would repeat those of an earlier capture."""
    rank_guessed: bool = False


Launch = dict[int, list[Capture]]


def place(folders: Sequence[tuple[Path | None, list[Capture]]]) -> list[Launch]:
    """Each folder comes with the `launch-N` folder that it lies in, if any."""
    launches: list[Launch] = []
    for own in grouped(folders, lambda folder: folder[0]).values():
        launches += _joined(launch for _, captures in own for launch in _launches_in(captures))
    for number, launch in enumerate(launches):
        for rank, captures in launch.items():
            _number_steps(captures)
            for capture in captures:
                capture.launch, capture.rank = number, rank
    return [dict(sorted(launch.items())) for launch in launches]


def _joined(found: Iterable[Launch]) -> list[Launch]:
    launches: list[Launch] = []
    for launch in found:
        earlier = next((each for each in launches if _continues(each, launch)), None)
        if earlier is None:
            launches.append(launch)
        else:
            for rank, captures in launch.items():
                earlier[rank] = sorted(earlier.get(rank, []) + captures, key=_start)
    return launches


def without_helpers(captures: list[Capture]) -> list[Capture]:
    """A process with no rank and no communication may be a front end, a loader or a helper.

    It is one if it has no GPU beside ranks that do, or lies in one file with all ranks of its job.
    """
    has_gpus = any(capture.identity.device != "cpu" for capture in captures)
    ranks = {_claimed_rank(capture) for capture in captures} - {None}
    is_complete = any(capture.identity.world_size == len(ranks) for capture in captures)

    def is_bystander(capture: Capture) -> bool:
        if capture.identity.has_communication or _claimed_rank(capture) is not None:
            return False
        on_host = has_gpus and capture.identity.device == "cpu"
        return on_host or (is_complete and capture.shares_file)

    return [capture for capture in captures if not is_bystander(capture)]


def _start(capture: Capture) -> int:
    return capture.identity.start_ns


def _overlap(first: Capture, second: Capture) -> bool:
    one, other = first.identity, second.identity
    return one.start_ns == other.start_ns or (
        one.start_ns < other.end_ns and other.start_ns < one.end_ns
    )


def _process(capture: Capture) -> tuple[str | None, int] | None:
    identity = capture.identity
    return None if identity.pid is None else (identity.host, identity.pid)


def _claimed_rank(capture: Capture) -> int | None:
    if capture.identity.rank is not None:
        return capture.identity.rank
    return None if capture.shares_file else rank_in_name(capture.path)


def _launches_in(captures: list[Capture]) -> list[Launch]:
    """One launch, unless a job was run again into the same folder."""
    by_rank: defaultdict[int, list[Capture]] = defaultdict(list)
    unranked = []
    for capture in captures:
        rank = _claimed_rank(capture)
        if rank is None:
            unranked.append(capture)
        else:
            by_rank[rank].append(capture)
    _rank_by_order(unranked, by_rank)
    runs = {rank: _split_by_process(rank, own) for rank, own in by_rank.items()}
    fullest = max(runs.values(), key=len)
    launches: list[Launch] = [{} for _ in fullest]
    for rank, own_runs in runs.items():
        free = list(range(len(fullest)))
        for position, run in enumerate(own_runs):
            # A rank that is absent from some launches joins those nearest in time.
            choices = free[: len(free) - len(own_runs) + position + 1]
            chosen = min(choices, key=lambda at: abs(_start(fullest[at][0]) - _start(run[0])))
            launches[chosen][rank] = run
            free = free[free.index(chosen) + 1 :]
    return launches


def _rank_by_order(unranked: list[Capture], by_rank: defaultdict[int, list[Capture]]) -> None:
    claimed = set(by_rank)
    free_ranks = (rank for rank in count() if rank not in claimed)
    rank_of: dict[tuple[str | None, int] | None, int] = {}
    world_size = max(
        (each.identity.world_size or 0 for own in by_rank.values() for each in own), default=0
    )
    _refuse_copies(unranked)
    for capture in unranked:
        rank = rank_of.get(_process(capture)) if _process(capture) else None
        if rank is None or any(_overlap(capture, other) for other in by_rank[rank]):
            rank = rank_of[_process(capture)] = next(free_ranks)
        if 0 < world_size <= rank:
            raise InputError(
                f"{capture.path}: it names no rank, and all {world_size} ranks of the job beside "
                "it are taken. If it is a copy or from another job, move it away."
            )
        capture.rank_guessed = True
        by_rank[rank].append(capture)


def _refuse_copies(unranked: list[Capture]) -> None:
    def origin(capture: Capture) -> object:
        stem = capture.path.name.lower().removesuffix(".gz")
        source = _process(capture) if capture.identity.host else (stem, capture.position)
        return source, capture.identity.start_ns

    for first, *copies in grouped(unranked, origin).values():
        if copies and first.path.parent == copies[0].path.parent:
            raise InputError(f"{first.path} and {copies[0].path} are one capture. Remove the copy.")


def _split_by_process(rank: int, captures: list[Capture]) -> list[list[Capture]]:
    runs: list[list[Capture]] = []
    for capture in sorted(captures, key=_start):
        previous = runs[-1][-1] if runs else None
        if previous is not None and _overlap(previous, capture):
            raise InputError(
                f"{previous.path} and {capture.path} both claim rank {rank} at the same time. "
                "Remove the copy, or keep each job's traces in a folder of its own."
            )
        if previous is not None and _process(previous) == _process(capture):
            runs[-1].append(capture)
        else:
            runs.append([capture])
    return runs


def _continues(earlier: Launch, later: Launch) -> bool:
    shared = earlier.keys() & later.keys()
    if not shared:
        return _same_job(earlier, later)
    return all(
        _process(one) is not None and _process(one) == _process(other) and not _overlap(one, other)
        for rank in shared
        for one in earlier[rank]
        for other in later[rank]
    )


def _same_job(one: Launch, other: Launch) -> bool:
    """Other ranks of as large a job at the same time: a folder for each node, or each rank."""
    first, second = (list(chain.from_iterable(launch.values())) for launch in (one, other))
    sizes = {capture.identity.world_size for capture in (first[0], second[0])}
    at_once = any(_overlap(capture, second[0]) for capture in first)
    return len(sizes) == 1 and at_once


def _number_steps(captures: list[Capture]) -> None:
    used: int | None = None
    for capture in captures:
        if used is not None and capture.identity.first_step <= used:
            capture.step_shift = used + 1 - capture.identity.first_step
        used = capture.identity.last_step + capture.step_shift
