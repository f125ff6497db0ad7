"""The size and members of each NCCL communicator, as far as an export shows them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from overlaptrace.parsers.identity import Group

Rank = tuple[int, int | None]
"""A process's rank in the job and, if known, the world size."""


@dataclass
class Usage:
    """What one process's ranges say about one communicator."""

    size: int | None = None
    own_ranks: set[int] = field(default_factory=set)
    """Its ranks in the communicator, one for each GPU. Only set-up ranges give these and `size`."""
    peers: set[int] = field(default_factory=set)
    """The communicator's ranks that it sent to or received from."""
    has_collective: bool = False


@dataclass(frozen=True)
class Communicator:
    name: str
    size: int | None
    job_ranks: Mapping[int, int]
    """The job's rank for each rank of the communicator, where it is known."""

    def group(self) -> Group:
        members = tuple(rank for _, rank in sorted(self.job_ranks.items()))
        is_complete = len(members) == len(set(members)) == self.size
        return Group(name=self.name, size=self.size, ranks=members if is_complete else None)


def resolve(
    usages: Mapping[int, Mapping[str, Usage]], ranks: Mapping[int, Rank], *, whole_job: bool
) -> dict[str, Communicator]:
    """Every communicator of an export, given its use and the rank of each process id."""
    users: dict[str, dict[int, Usage]] = {}
    for pid, own in usages.items():
        for name, usage in own.items():
            users.setdefault(name, {})[pid] = usage
    found = {}
    for name, used in users.items():
        size = max((usage.size or 0 for usage in used.values()), default=0)
        if size:
            found[name] = Communicator(name, size, _from_set_up(size, used, ranks))
        elif whole_job:
            found[name] = _from_users(name, {ranks[pid][0]: each for pid, each in used.items()})
        else:
            found[name] = Communicator(name, None, {})
    return found


def _from_set_up(
    size: int, users: Mapping[int, Usage], ranks: Mapping[int, Rank]
) -> dict[int, int]:
    placed = {pid: usage for pid, usage in users.items() if pid in ranks}
    known = {own: ranks[pid][0] for pid, usage in placed.items() for own in usage.own_ranks}
    spans_the_job = all(ranks[pid][1] == size for pid in placed)
    if known and spans_the_job and all(own == rank for own, rank in known.items()):
        return {rank: rank for rank in range(size)}
    return known


def _from_users(name: str, users: Mapping[int, Usage]) -> Communicator:
    """A communicator whose set-up was not captured, from its users by job rank.

    Every member joins a collective, but a member need not send or receive. PyTorch numbers a
    group's members in the order of their job ranks.
    """
    in_order = dict(enumerate(sorted(users)))
    named = set().union(*(usage.peers for usage in users.values()))
    if len(users) > 1 and named <= set(in_order):
        if all(usage.has_collective for usage in users.values()):
            return Communicator(name, len(users), in_order)
        if named == set(in_order) and len(users) > 2:
            return Communicator(name, None, in_order)
    if len(users) == len(named) == 2 and all(len(usage.peers) == 1 for usage in users.values()):
        first, second = users
        peers = {min(users[first].peers): second, min(users[second].peers): first}
        return Communicator(name, None, peers)
    return Communicator(name, None, {})
