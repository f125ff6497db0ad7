"""How many files, processes or ranks are taken at a time."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")

# Past these a batch is no cheaper for each rank, and only takes memory and parallelism.
BATCH_SIZE = 64
BATCH_BYTES = 64 << 20
BATCH_EVENTS = 250_000


def packed(
    items: Iterable[_T],
    weight: Callable[[_T], int],
    limit: int,
    count: Callable[[_T], int] = lambda item: 1,
) -> list[list[_T]]:
    """Consecutive items in batches that weigh at most `limit`. A heavier item is alone."""
    batches: list[list[_T]] = []
    room = places = 0
    for item in items:
        if weight(item) > room or count(item) > places:
            batches.append([])
            room, places = limit, BATCH_SIZE
        batches[-1].append(item)
        room, places = room - weight(item), places - count(item)
    return batches
