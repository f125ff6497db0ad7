"""What the recorder needs from a profiler, and the ranges that both profilers add."""

import gc
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


class Profiler(ABC):
    """One capture: `prepare`, `start`, the two step methods repeatedly, `stop`, `save`."""

    saves_in_background = False
    """Whether `save` can run on another thread while the job goes on."""

    def __init__(self) -> None:
        self._step: object = None
        self._collection: object = None
        self._on_gc = never_compiled(self._mark_collection)

    @abstractmethod
    def prepare(self) -> None:
        """The slow part of starting, best done one step ahead."""

    def start(self) -> None:
        gc.callbacks.append(self._on_gc)

    def open_step(self, number: int) -> None:
        self._step = self.begin_range(f"ProfilerStep#{number}")

    def close_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            self.end_range(step)

    def stop(self) -> None:
        if self._on_gc in gc.callbacks:
            gc.callbacks.remove(self._on_gc)

    @abstractmethod
    def save(self) -> list[Path]:
        """Writes the trace. There is no file if another process will write it."""

    @abstractmethod
    def discard(self) -> None:
        """Ends the capture, at any point, without a file."""

    @abstractmethod
    def begin_range(self, name: str) -> object: ...

    @abstractmethod
    def end_range(self, handle: Any) -> None: ...

    def _mark_collection(self, phase: str, details: object) -> None:
        begun, self._collection = self._collection, None
        if phase == "start":
            self._collection = self.begin_range("python:gc")
        elif begun is not None:
            self.end_range(begun)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from torch.compile, which traces callbacks that run within its reach."""
    if sys.modules.get("torch._dynamo") is None:  # Importing it would take seconds.
        return function
    # This waits if the job is importing it on another thread, as when a time window opens.
    hidden: Callable[..., Any] = import_module("torch._dynamo").disable(function)
    return hidden
