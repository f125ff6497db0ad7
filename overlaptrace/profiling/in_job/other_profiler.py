"""Notices a script's own use of torch.profiler, in time to get out of its way.

PyTorch runs one profiler at a time, and a second one crashes the first. It offers no hook, so
the three functions through which all its profilers pass are wrapped.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_STARTS = {"_prepare_profiler": True, "_enable_profiler": True, "_disable_profiler": False}


class OtherProfiler:
    def __init__(self, on_start: Callable[[], None]) -> None:
        self._on_start = on_start
        self._started = False
        self._thread = threading.local()
        self._wrapped: dict[str, Callable[..., Any]] = {}

    @property
    def active(self) -> bool:
        return self._started or torch.autograd.profiler._is_profiler_enabled

    def watch(self) -> None:
        module = torch.autograd.profiler
        for name, starts in _STARTS.items():
            if hasattr(module, name):
                self._wrapped[name] = getattr(module, name)
                setattr(module, name, self._wrap(self._wrapped[name], starts))

    def stop_watching(self) -> None:
        while self._wrapped:
            setattr(torch.autograd.profiler, *self._wrapped.popitem())

    @contextmanager
    def own_calls(self) -> Iterator[None]:
        """What this thread does inside is the recorder's own doing."""
        before = getattr(self._thread, "ours", False)
        self._thread.ours = True
        try:
            yield
        finally:
            self._thread.ours = before

    def _wrap(self, function: Callable[..., Any], starts: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not getattr(self._thread, "ours", False):
                self._started = starts
                if starts:
                    self._on_start()
            return function(*args, **kwargs)

        return watched
