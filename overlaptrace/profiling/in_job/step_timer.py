"""Step times with and without the profiler."""

import statistics
import time
from collections import deque
from collections.abc import MutableSequence, Sequence

from .plan import MAX_TIMED_STEPS

_ENOUGH = 3


class StepTimer:
    def __init__(self) -> None:
        self._began: int | None = None
        self.before: deque[int] = deque(maxlen=MAX_TIMED_STEPS)
        self.during: list[int] = []
        self.after: list[int] = []
        self.last_ns: int | None = None

    def restart(self) -> None:
        self._began = time.perf_counter_ns()

    def discard_step(self) -> None:
        """Leaves out the step under way, such as one that waits for a peer's export."""
        self._began = None

    def lap(self, into: MutableSequence[int] | None) -> None:
        if self._began is not None:
            self.last_ns = time.perf_counter_ns() - self._began
            if into is not None:
                into.append(self.last_ns)

    def profiled_ns(self) -> int | None:
        return _median(self.during)

    def unprofiled_ns(self) -> int | None:
        """The median of the steps after the capture; those before it may be warming up."""
        return _median(self.after if len(self.after) >= _ENOUGH else [*self.before, *self.after])


def _median(values: Sequence[int]) -> int | None:
    return round(statistics.median(values)) if values else None
