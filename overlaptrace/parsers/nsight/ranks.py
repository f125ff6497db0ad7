"""The rank of a process in an export, which has no column for it."""

import re
from collections.abc import Mapping

import polars as pl

from overlaptrace.parsers.host_ranges import CAPTURE_RANGE, NAME, number_field
from overlaptrace.parsers.identity import rank_in_name
from overlaptrace.parsers.nsight.communicators import Rank, Usage
from overlaptrace.parsers.nsight.database import Database
from overlaptrace.parsers.nsight.nccl import MOST_RANKS

_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def recorded_ranks(
    database: Database,
    nvtx: Mapping[int, pl.DataFrame],
    usages: Mapping[int, Mapping[str, Usage]],
) -> tuple[dict[int, Rank], bool]:
    """The rank of each working process that has one, and whether they are the whole job."""
    alone = len(nvtx) == 1
    stated = {
        pid: _from_capture_range(ranges)
        or (_from_environment(database) if alone else None)
        or _from_mpi(database, pid, ranges)
        for pid, ranges in nvtx.items()
    }
    # A communicator may be a subgroup, so a rank in the file's name is safer.
    trust_nccl = not alone or rank_in_name(database.shown) is None
    ranks = {}
    for pid, rank in stated.items():
        found = rank or (_from_nccl(usages[pid]) if trust_nccl else None)
        if found and max(found[0], found[1] or 0) < MOST_RANKS:
            ranks[pid] = found
    if len({rank for rank, _ in ranks.values()}) < len(ranks):
        return {}, False
    return ranks, set(stated.values()) == {(rank, len(nvtx)) for rank in range(len(nvtx))}


def host_name(database: Database) -> str | None:
    rows = database.rows("TARGET_INFO_SYSTEM_ENV", "value", where="name = 'Hostname'")
    return str(rows[0][0]) if rows else None


def _from_capture_range(nvtx: pl.DataFrame) -> Rank | None:
    marks = nvtx.filter(NAME.str.starts_with(CAPTURE_RANGE)).select(
        rank=number_field("rank"), size=number_field("world_size")
    )
    return next(marks.drop_nulls("rank").iter_rows(), None)


def _from_environment(database: Database) -> Rank | None:
    """nsys records the environment only of the process that it started."""
    rows = database.rows(
        "META_DATA_CAPTURE", "value", where="name = 'PROCESS_0:ENVIRONMENT_VARIABLE'"
    )
    matches = (re.fullmatch(r'(\w+)="?([0-9]{1,8})"?', str(value)) for (value,) in rows)
    numbers = {match[1]: int(match[2]) for match in matches if match}
    return next(
        (
            (numbers[rank], numbers.get(size))
            for rank, size in _LAUNCHER_VARIABLES
            if rank in numbers
        ),
        None,
    )


def _from_mpi(database: Database, pid: int, nvtx: pl.DataFrame) -> Rank | None:
    own = f"(globalTid >> 24) & 0xFFFFFF = {pid} AND typeof(rank) = 'integer' AND rank >= 0"
    ranks = [rank for (rank,) in database.rows("MPI_RANKS", "rank", where=own)]
    ranks += map(int, nvtx["name"].str.extract(r"^MPI Rank ([0-9]{1,8})$").drop_nulls())
    return (ranks[0], None) if ranks else None


def _from_nccl(usages: Mapping[str, Usage]) -> Rank | None:
    """The rank in the largest communicator whose set-up was captured."""
    size = max((usage.size or 0 for usage in usages.values()), default=0)
    ranks = {rank for usage in usages.values() if usage.size == size for rank in usage.own_ranks}
    return (ranks.pop(), size) if len(ranks) == 1 else None
