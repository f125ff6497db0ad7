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

    def medians(self, *, cuda: bool) -> dict[str, int | None]:
        """The step with the profiler and without, under the names that a report gives them."""
        before, after = _median(self.before), _median(self.after)
        if cuda:
            # Each can only be too long: by warming up, or because CUPTI stays attached.
            unprofiled = min(filter(None, (before, after)), default=None)
        elif len(self.after) >= _ENOUGH:
            unprofiled = after
        else:
            unprofiled = _median([*self.before, *self.after])
        return {
            "profiled_step_ns": _median(self.during),
            "unprofiled_step_ns": unprofiled,
            "step_before_capture_ns": before,
            "step_after_capture_ns": after,
        }


def _median(values: Sequence[int]) -> int | None:
    return round(statistics.median(values)) if values else None
