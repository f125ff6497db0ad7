"""Finds the end of each training iteration from the steps of torch's optimisers."""

import weakref
from collections.abc import Callable

# An optimiser that stays away for this many steps of another has been retired.
_PATIENCE = 16


class IterationEnds:
    """With several optimisers, an iteration ends with the one that was the last to appear."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._closer: Callable[[], object | None] = lambda: None
        self._iterations = 0
        self._stepping: set[int] = set()
        # For each optimiser: the iteration in which it last stepped, and how often it did.
        self._seen: dict[int, tuple[weakref.ref[object], int, int]] = {}

    def before_step(self, optimizer: object, *_: object) -> None:
        self._stepping.add(id(optimizer))

    def after_step(self, optimizer: object, *_: object) -> None:
        key = id(optimizer)
        if key not in self._stepping:  # A subclass has called its parent's step.
            return
        self._stepping.discard(key)
        is_new = key not in self._seen
        reference, iteration, count = self._seen.get(key) or (self._watch(optimizer), -1, 0)
        count = count + 1 if iteration == self._iterations else 1
        self._seen[key] = (reference, self._iterations, count)
        closer = self._closer()
        if closer is optimizer or closer is None or count > _PATIENCE:
            self._closer = reference
            self._iterations += 1
            self._on_end()
        elif is_new:
            self._closer = reference

    def _watch(self, optimizer: object) -> weakref.ref[object]:
        key = id(optimizer)
        return weakref.ref(optimizer, lambda _: self._seen.pop(key, None))
