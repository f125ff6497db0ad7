"""A job as the analyzers see it: placed ranks, reduced to small results where they are read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from overlaptrace.model.results import Source
from overlaptrace.model.warnings import TraceWarning

if TYPE_CHECKING:
    from overlaptrace.model.trace import Trace

R = TypeVar("R")
Reducer = Callable[["Trace"], Iterable[R]]
"""Takes a batch, which is a trace of several whole ranks in order, and gives results for it."""


@dataclass(frozen=True)
class Reduced(Generic[R]):
    source: Source
    warnings: list[TraceWarning]
    results: list[R]
    """In order of launch and rank."""


class Job(Protocol):
    """With `host`, a rank's trace also has `calls`, `waits`, and operators among its `ranges`."""

    @property
    def may_serve(self) -> bool:
        """False if it is known, without building any table, that no step has a kind."""

    def reduce(
        self,
        function: Reducer[R],
        *,
        host: bool = False,
        keep: Callable[[R], None] | None = None,
    ) -> Reduced[R]:
        """Applies `function` to each batch of ranks, perhaps in other processes.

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
        function: Reducer[R],
        *,
        host: bool = False,
        keep: Callable[[R], None] | None = None,
    ) -> Reduced[R]:
        from overlaptrace.model.trace import as_batch

        results: list[R] = []
        for result in function(as_batch(self.trace)):
            (keep or results.append)(result)
        return Reduced(self.trace.source, list(self.trace.warnings), results)

    def ranks(
        self, chosen: Collection[tuple[int, int]] | None = None, *, host: bool = False
    ) -> Iterator[Trace]:
        from overlaptrace.model.trace import split_ranks

        for trace in split_ranks(self.trace):
            if chosen is None or trace.steps.select("launch", "rank").row(0) in chosen:
                yield trace
