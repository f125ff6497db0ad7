"""Finds the end of each training iteration from the steps of torch's optimisers."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

# An optimiser that stays away for this many updates of another has been retired.
_PATIENCE = 16
# More calls of step() than this are not one update: the backward passes have gone out of sight.
_MAX_CALLS = 64


@dataclass
class _History:
    """What one optimiser has done."""

    reference: "weakref.ref[object]"
    backward: int = 0
    """The backward pass that its latest calls of step() followed."""
    calls: int = 0
    calls_per_update: int = 1
    iteration: int = -1
    """The iteration of its latest update."""
    updates: int = 0


class IterationEnds:
    """Calls `on_end` once for each iteration.

    An optimiser's calls of step() with no backward pass between them are one update: DeepSpeed
    makes one for each parameter group. With several optimisers, an iteration ends with the update
    of the one that was the last to appear.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.backward_ran = False
        """To be set at each backward pass."""
        self.calls = 0
        self._on_end = on_end
        self._last_optimizer: Callable[[], object | None] = lambda: None
        self._iterations = self._backwards = 0
        self._stepping: set[int] = set()
        self._histories: dict[int, _History] = {}

    def before_step(self, optimizer: object, *_: object) -> None:
        self._stepping.add(id(optimizer))

    def after_step(self, optimizer: object, *_: object) -> None:
        if id(optimizer) in self._stepping:  # Else a subclass has called its parent's step.
            self._stepping.discard(id(optimizer))
            self.count_step(optimizer)

    def count_step(self, optimizer: object) -> None:
        self.calls += 1
        self._backwards += self.backward_ran
        self.backward_ran = False
        history = self._history(optimizer)
        if history.backward != self._backwards:
            if history.backward and history.calls <= _MAX_CALLS:
                if history.calls < history.calls_per_update:
                    self._count_update(history)  # The last one ended sooner than was expected.
                history.calls_per_update = history.calls
            history.backward, history.calls = self._backwards, 0
        history.calls += 1
        updates, remainder = divmod(history.calls, history.calls_per_update)
        if not remainder and (updates == 1 or history.calls > _MAX_CALLS or not self._backwards):
            self._count_update(history)

    def _count_update(self, history: _History) -> None:
        is_new = history.iteration < 0
        history.updates = history.updates + 1 if history.iteration == self._iterations else 1
        history.iteration = self._iterations
        last = self._last_optimizer()
        if last is history.reference() or last is None or history.updates > _PATIENCE:
            self._last_optimizer = history.reference
            self._iterations += 1
            self._on_end()
        elif is_new:
            self._last_optimizer = history.reference

    def _history(self, optimizer: object) -> _History:
        key = id(optimizer)
        if key not in self._histories:
            reference = weakref.ref(optimizer, lambda _: self._histories.pop(key, None))
            self._histories[key] = _History(reference)
        return self._histories[key]
