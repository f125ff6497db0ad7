"""A job as the analyzers see it: placed ranks, each reduced to a small result where it is read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from overlaptrace.model.results import Source
from overlaptrace.model.warnings import TraceWarning

if TYPE_CHECKING:
    from overlaptrace.model.trace import Trace

R = TypeVar("R")


@dataclass(frozen=True)
class Reduced(Generic[R]):
    source: Source
    warnings: list[TraceWarning]
    results: list[R]
    """One for each rank of each launch, in that order."""


class Job(Protocol):
    """With `host`, a rank's trace also has `calls`, `waits`, and operators among its `ranges`."""

    @property
    def may_serve(self) -> bool:
        """False if it is known, without building any table, that no step has a kind."""

    def reduce(
        self,
        function: Callable[[Trace], R],
        *,
        host: bool = False,
        keep: Callable[[R], None] | None = None,
    ) -> Reduced[R]:
        """Applies `function` to each rank's trace, perhaps in other processes.

        `keep` takes each result as it arrives, in order, and `results` then stays empty.
        """

    def ranks(
        self, chosen: Collection[tuple[int, int]] | None = None, *, host: bool = False
    ) -> Iterator[Trace]:
        """The trace of each chosen (launch, rank), or of all, a few in memory at a time."""


@dataclass(frozen=True)
class LoadedJob:
    """A job whose tables are all in memory."""

    trace: Trace

    @property
    def may_serve(self) -> bool:
        return self.trace.steps["kind"].null_count() < self.trace.steps.height

    def reduce(
        self,
        function: Callable[[Trace], R],
        *,
        host: bool = False,
        keep: Callable[[R], None] | None = None,
    ) -> Reduced[R]:
        results: list[R] = []
        for trace in self.ranks():
            (keep or results.append)(function(trace))
        return Reduced(self.trace.source, list(self.trace.warnings), results)

    def ranks(
        self, chosen: Collection[tuple[int, int]] | None = None, *, host: bool = False
    ) -> Iterator[Trace]:
        from overlaptrace.model.trace import split_ranks

        for trace in split_ranks(self.trace):
            if chosen is None or trace.steps.select("launch", "rank").row(0) in chosen:
                yield trace
