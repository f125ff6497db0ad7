"""Tells apart the ranks that a script has merged into one file, as is done for viewers."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from overlaptrace.parsers.chrome.events import ABSENT
from overlaptrace.parsers.kineto.columns import Columns, Origin, id_number
from overlaptrace.parsers.kineto.tables import ACTIVITIES, Frames
from overlaptrace.parsers.sizes import natural
from overlaptrace.support.errors import InputError
from overlaptrace.support.grouping import grouped

_ORIGIN = pl.col("origin")
_RANK_IN_PID = re.compile(r"(?i)rank\W?_?([0-9]{1,7})")
# SGLang puts a rank's place before each pid, as in "[TP01-PP00] 83".
_PLACE_IN_PID = re.compile(r"\[TP(?P<tp>\d{1,7})(-DP(?P<dp>\d+))?(-PP(?P<pp>\d+))?(-EP\d+)?\] ")


def is_merged(columns: Columns) -> bool:
    kernels = columns.kernel_sources
    hosts = columns.call_sources if kernels else columns.op_sources
    ranks = {natural(source[1]) for source in (*kernels, *hosts)} - {None}
    pids = {str(pid) for pid, _ in hosts if pid != ABSENT}
    return len(ranks) > 1 or len(pids) > 1 or _share_a_device(columns)


def _share_a_device(columns: Columns) -> bool:
    """Whether several pids claim one device. In one rank's own trace, a device has one pid."""
    claims = {(str(pid), device) for pid, _, device in columns.kernel_sources}
    devices = [device for _, device in claims if device != ABSENT]
    return len(set(devices)) < len(devices)


def split_ranks(
    path: Path, columns: Columns, frames: Frames
) -> Iterator[tuple[Frames, int | None, int | None]]:
    """Each rank's frames, with its rank and pid where known. `columns` has their origins."""
    origins = _with_ranks_from_places(list(columns.origins))
    working = _present(frames, ACTIVITIES if "kernel" in frames else ["ops"])
    members = _members(path, frames, origins, working, columns)
    for own in members:
        kept = {name: frame.filter(_ORIGIN.is_in(own)) for name, frame in frames.items()}
        kept = {name: frame for name, frame in kept.items() if frame.height}
        hosts = _present(kept, ["calls", "ops", "annotations"])
        pid = id_number(_PLACE_IN_PID.sub("", str(origins[hosts[0]].pid))) if hosts else None
        yield kept, _rank(origins[own[0]]), pid


def _with_ranks_from_places(origins: list[Origin]) -> list[Origin]:
    """Gives ranks to pids that SGLang has labelled: tensor-parallel first, then by stage."""
    matches = {each: _PLACE_IN_PID.match(str(each.pid)) for each in origins}
    places = {
        each: (int(match["dp"] or 0), int(match["pp"] or 0), int(match["tp"]))
        for each, match in matches.items()
        if match
    }
    if not places:
        return origins
    _, stages, width = (1 + max(numbers) for numbers in zip(*places.values(), strict=True))
    # Under data-parallel attention, the tensor-parallel rank already counts across replicas.
    has_replicas = len({place[1:] for place in places.values()}) < len(set(places.values()))
    ranks = {
        each: (dp * has_replicas * stages + pp) * width + tp
        for each, (dp, pp, tp) in places.items()
    }
    return [each._replace(rank=ranks.get(each, each.rank)) for each in origins]


def _present(frames: Frames, tables: Sequence[str]) -> list[int]:
    return sorted(
        {each for name in tables if name in frames for each in frames[name]["origin"].unique()}
    )


def _rank(origin: Origin) -> int | None:
    named = _RANK_IN_PID.search(str(origin.pid))
    return int(named[1]) if named and origin.rank is None else natural(origin.rank)


def _members(
    path: Path, frames: Frames, origins: list[Origin], working: list[int], columns: Columns
) -> list[list[int]]:
    """For each rank, the origins that belong to it; one that did work comes first."""
    ranks = {_rank(origins[number]) for number in working}
    key = _rank if len(ranks) > 1 and None not in ranks else lambda origin: str(origin.pid)
    if key is not _rank and "kernel" in frames and not _share_a_device(columns):
        processes = len({origins[number].pid for number in _present(frames, ["calls"])})
        raise InputError.about(
            path,
            "mixed_inputs",
            f"it holds the work of {max(processes, 2)} processes, as when ranks' traces "
            "are merged for a viewer, and its kernels do not say whose they are.",
            "Give each rank's own trace.",
        )
    members = grouped(working, lambda number: key(origins[number]))
    by_pid = grouped(working, lambda number: origins[number].pid)
    unplaced = []
    for number in sorted(set(range(len(origins))) - set(working)):
        owners = {key(origins[each]) for each in by_pid.get(origins[number].pid, [])}
        owner = key(origins[number])
        if owner in members or len(owners) == 1:
            members[owner if owner in members else owners.pop()].append(number)
        else:
            unplaced.append(number)
    found = [members[owner] for owner in sorted(members, key=lambda each: id_number(each or 0))]
    _join_hosts(frames, origins, unplaced, found)
    return found


def _join_hosts(
    frames: Frames, origins: list[Origin], hosts: list[int], members: list[list[int]]
) -> None:
    """Adds each host process to the rank whose kernels it launched.

    Ranks that run one program use the same correlation ids. Those are paired in order of pid.
    """
    if not {"calls", "kernel"} <= frames.keys():
        return
    free = list(members)
    for number in sorted(hosts, key=lambda each: id_number(origins[each].pid)):
        enqueues = frames["calls"].filter(origin=number).select("correlation", launch_ns="start_ns")
        enqueued = frames["kernel"].join(enqueues, on="correlation")
        counts = enqueued.filter(pl.col("launch_ns") <= pl.col("start_ns"))["origin"].value_counts()
        by_origin = dict(counts.iter_rows())
        scores = [sum(by_origin.get(each, 0) for each in own) for own in free]
        if any(scores):
            free.pop(scores.index(max(scores))).append(number)
