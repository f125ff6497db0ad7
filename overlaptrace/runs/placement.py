"""Decides which launch and rank each recorded process belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.parsers.identity import Identity, rank_in_name
from overlaptrace.runs.discovery import Inputs
from overlaptrace.support.errors import InputError
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import shorten


@dataclass(eq=False)
class Capture:
    """One process in one file. `place_files` fills in where it belongs."""

    file: TraceFile
    identity: Identity
    position: int = 0
    """Which of the file's processes it is."""
    shares_file: bool = False
    is_idle: bool = False
    """It has neither work nor steps."""
    notes: list[str] = field(default_factory=list)
    """For one without work: what went wrong in reading it."""
    communicates: bool = True
    """Looked into only where it decides whether the process is a rank."""
    launch: int = 0
    rank: int = 0
    rank_guessed: bool = False

    @property
    def path(self) -> Path:
        return self.file.shown

    @property
    def is_merged(self) -> bool:
        """SGLang writes its merged file even for one rank."""
        return self.shares_file or self.path.name.startswith("merged-")

    @property
    def is_named_by_sglang(self) -> bool:
        return bool(re.search(r"(^merged-|\bTP-\d).*\.trace\.json", self.path.name))

    @property
    def claimed_rank(self) -> int | None:
        if self.identity.rank is not None:
            return self.identity.rank
        return None if self.shares_file else rank_in_name(self.path)


Launch = dict[int, list[Capture]]
"""Each rank's captures, in order."""


def place_files(
    inputs: Inputs, captures: Mapping[TraceFile, list[Capture]]
) -> tuple[list[Launch], list[TraceWarning]]:
    """The launches that the files make up, and what was passed over or pooled on the way."""
    launches: list[Launch] = []
    warnings: list[TraceWarning] = []
    captures = _each_once(captures)
    for folder, own in grouped(inputs.folders, lambda folder: folder.launch).items():
        found = [[one for file in each.files for one in captures.get(file, ())] for each in own]
        _require_work(found, is_needed=folder is not None or len(own) == len(inputs.folders))
        ranks = filter(None, map(_without_helpers, found))
        placed = _joined(launch for each in ranks for launch in _launches_in(each))
        warnings += _pooled(placed)
        launches += placed
    for number, launch in enumerate(launches):
        for rank, own_captures in launch.items():
            for capture in own_captures:
                capture.launch, capture.rank = number, rank
    _refuse_mixed_jobs(every_capture(launches))
    warnings += _passed_over(captures, set(every_capture(launches)))
    return [dict(sorted(launch.items())) for launch in launches], warnings


def every_capture(launches: Sequence[Launch]) -> list[Capture]:
    return [capture for launch in launches for own in launch.values() for capture in own]


def _each_once(captures: Mapping[TraceFile, list[Capture]]) -> dict[TraceFile, list[Capture]]:
    """Leaves out what a merged file repeats of the ranks' own files beside it.

    Where it holds more of a rank than they do, they are left out instead.
    """
    working = [each for own in captures.values() for each in own if each.identity.has_work]
    alone = grouped((each for each in working if not each.is_merged), _claim)
    repeats: set[Capture] = set()
    for merged in (each for each in working if each.is_merged):
        whole = merged.identity
        parts = [each for each in alone.get(_claim(merged), ()) if _overlap(each, merged)]
        begins = any(_start(each) == whole.start_ns for each in parts)
        ends = any(each.identity.end_ns == whole.end_ns for each in parts)
        if begins or ends:
            repeats.update([merged] if begins and ends else parts)
    kept = {file: [each for each in own if each not in repeats] for file, own in captures.items()}
    return {file: own for file, own in kept.items() if own or not captures[file]}


def _claim(capture: Capture) -> tuple[int | None, int | None]:
    """Its rank, or else its process."""
    rank = capture.claimed_rank
    return rank, capture.identity.pid if rank is None else None


def _require_work(folders: list[list[Capture]], is_needed: bool) -> None:
    """An idle process is an error if it is a rank or is damaged, or if all beside it are idle."""
    captures = [capture for folder in folders for capture in folder]
    idle = [capture for capture in captures if capture.is_idle]
    faulty = [
        each
        for each in idle
        if each.claimed_rank is not None or (each.notes and not each.shares_file)
    ]
    if faulty or (is_needed and len(idle) == len(captures)):
        first = (faulty or idle)[0]
        raise InputError.about(
            first.path,
            "incomplete",
            "it holds no kernels, ops or comm:* and compute:* ranges.",
            "Check that "
            "the capture covered the work, and record it again."
            + "".join(f" Note: {note}" for note in first.notes),
        )


def _pooled(launches: list[Launch]) -> list[TraceWarning]:
    """Outside a run folder, nothing shows that two launches ran the same code."""
    rank = (
        next((rank for rank in launches[0] if rank in launches[1]), None) if launches[1:] else None
    )
    if rank is None:
        return []
    message = (
        f"{launches[0][rank][0].path} and {launches[1][rank][0].path} both claim rank {rank}, so "
        f"the files are pooled as {len(launches)} launches of one job. If they are from different "
        "commits or settings, use `overlaptrace compare`."
    )
    return [TraceWarning(Code.FILES_POOLED, message)]


def _passed_over(
    captures: Mapping[TraceFile, list[Capture]], placed: set[Capture]
) -> list[TraceWarning]:
    names = []
    for file, own in captures.items():
        left = [capture for capture in own if capture not in placed]
        if len(left) == len(own):
            names.append(file.shown.name)
        else:
            names += [
                f"process {each.identity.pid} of {file.shown.name}"
                for each in left
                if not each.is_idle
            ]
    message = f"passed over {shorten(', '.join(names), 200)}: no rank and no communication."
    return [TraceWarning(Code.FILE_PASSED_OVER, message)] if names else []


def _refuse_mixed_jobs(captures: list[Capture]) -> None:
    sized = [capture for capture in captures if capture.identity.world_size]
    for capture in sized:
        if capture.identity.world_size != sized[0].identity.world_size:
            raise InputError(
                f"{sized[0].path} is from a job of {sized[0].identity.world_size} ranks, and "
                f"{capture.path} from one of {capture.identity.world_size}.",
                "Different jobs are never pooled: give one of them, or use `overlaptrace compare`.",
                code="mixed_inputs",
                file=capture.path,
            )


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


def _without_helpers(captures: list[Capture]) -> list[Capture]:
    """A process with no rank and no communication may be a front end, a loader or a helper.

    It is one if it has no GPU beside ranks that do, or lies in one file with all ranks of its job.
    """
    captures = [capture for capture in captures if not capture.is_idle]
    has_gpus = any(capture.identity.device != "cpu" for capture in captures)
    ranks = {capture.claimed_rank for capture in captures} - {None}
    is_complete = any(capture.identity.world_size == len(ranks) for capture in captures)

    def is_helper(capture: Capture) -> bool:
        if capture.communicates or capture.claimed_rank is not None:
            return False
        on_host = has_gpus and capture.identity.device == "cpu"
        return on_host or (is_complete and capture.shares_file)

    return [capture for capture in captures if not is_helper(capture)]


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


def _launches_in(captures: list[Capture]) -> list[Launch]:
    """One launch, unless a job was run again into the same folder."""
    by_rank: defaultdict[int, list[Capture]] = defaultdict(list)
    unranked = []
    for capture in captures:
        rank = capture.claimed_rank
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
            raise InputError.about(
                capture.path,
                "mixed_inputs",
                f"it names no rank, and all {world_size} ranks of the job beside it are taken.",
                "If it is a copy or from another job, move it away.",
            )
        capture.rank_guessed = True
        by_rank[rank].append(capture)


def _refuse_copies(unranked: list[Capture]) -> None:
    def origin(capture: Capture) -> object:
        stem = re.sub(r"\.(gz|zst|xz|bz2)$", "", capture.path.name.lower())
        source = _process(capture) if capture.identity.host else (stem, capture.position)
        return source, capture.identity.start_ns

    for first, *copies in grouped(unranked, origin).values():
        if copies and first.path.parent == copies[0].path.parent:
            raise InputError(
                f"{first.path} and {copies[0].path} are one capture.",
                "Remove the copy.",
                code="mixed_inputs",
                file=copies[0].path,
            )


def _split_by_process(rank: int, captures: list[Capture]) -> list[list[Capture]]:
    runs: list[list[Capture]] = []
    for capture in sorted(captures, key=_start):
        previous = runs[-1][-1] if runs else None
        if previous is not None and _overlap(previous, capture):
            raise InputError(
                f"{previous.path} and {capture.path} both claim rank {rank} at the same time.",
                "Remove the copy, or keep each job's traces in a folder of its own.",
                code="mixed_inputs",
                file=capture.path,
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
