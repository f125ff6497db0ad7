"""Step times with and without the profiler."""

import time
from collections import deque
from collections.abc import MutableSequence

from overlaptrace.model.results import Overhead
from overlaptrace.profiling.shared_folder import median_ns

# Unprofiled steps to time, on either side of a capture.
_SAMPLE = 20
_ENOUGH = 3


class StepTimer:
    def __init__(self) -> None:
        self._began: int | None = None
        self.before: deque[int] = deque(maxlen=_SAMPLE)
        self.during: list[int] = []
        self.after: list[int] = []
        self.last_ns: int | None = None

    def restart(self) -> None:
        self._began = time.perf_counter_ns()

    def discard_step(self) -> None:
        """The step under way says nothing about the job, such as one that waits for an export."""
        self._began = None

    def lap(self, into: MutableSequence[int] | None) -> None:
        if self._began is not None:
            self.last_ns = time.perf_counter_ns() - self._began
            if into is not None:
                into.append(self.last_ns)

    @property
    def full(self) -> bool:
        return len(self.after) >= _SAMPLE

    def overhead(self) -> Overhead:
        """Steps after the capture are the better guide: those before it may be warming up."""
        unprofiled = self.after if len(self.after) >= _ENOUGH else [*self.before, *self.after]
        return Overhead(
            profiled_step_ns=median_ns(self.during), unprofiled_step_ns=median_ns(unprofiled)
        )
