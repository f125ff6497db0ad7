"""Sees the end of each NVTX range, whether it is made through torch or the package `nvtx`."""

import functools
import importlib.util
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

_Function = Callable[..., Any]
_Replace = Callable[[object, str, object], None]
_TORCH_FUNCTIONS = ("range_push", "range_pop", "range_start", "range_end")
_PACKAGE_FUNCTIONS = ("push_range", "pop_range", "start_range", "end_range")


def watch_nvtx(on_end: Callable[[str], None], replace: _Replace) -> None:
    """`replace(owner, name, value)` sets an attribute, in a way that the caller can undo."""
    _Ranges(on_end).watch(torch.cuda.nvtx, _TORCH_FUNCTIONS, replace)
    if importlib.util.find_spec("nvtx") is not None:
        package = importlib.import_module("nvtx")
        if hasattr(package, "annotate"):  # Else it is a module of the job's own.
            _watch_package(package, on_end, replace)


class _Ranges:
    """Remembers the name of each open range, since the call that ends one does not give it."""

    def __init__(self, on_end: Callable[[str], None]) -> None:
        self._on_end = on_end
        self._pushed = threading.local()

    def watch(self, owner: object, names: tuple[str, ...], replace: _Replace) -> None:
        wrappers = self._pushing, self._popping, self._starting, self._ending
        for name, wrapper in zip(names, wrappers, strict=True):
            if (original := getattr(owner, name, None)) is not None:
                replace(owner, name, wrapper(original))

    def _pushing(self, original: _Function) -> _Function:
        def push(*args: Any, **kwargs: Any) -> Any:
            vars(self._pushed).setdefault("names", []).append(_name(args, kwargs))
            return original(*args, **kwargs)

        return push

    def _popping(self, original: _Function) -> _Function:
        def pop(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if names := vars(self._pushed).get("names"):
                self._on_end(names.pop())
            return result

        return pop

    def _starting(self, original: _Function) -> _Function:
        def start(*args: Any, **kwargs: Any) -> Any:
            # With no profiler listening every range has the same id, so it gets one of its own.
            handle = original(*args, **kwargs)
            own = _Number(handle) if isinstance(handle, int) else _Pair(handle or ())
            own.name = _name(args, kwargs)
            return own

        return start

    def _ending(self, original: _Function) -> _Function:
        def end(*args: Any, **kwargs: Any) -> Any:
            *owner, handle = *args, *kwargs.values()
            result = original(*owner, None if handle == () else handle)
            if isinstance(handle, _Number | _Pair):
                self._on_end(handle.name)
            return result

        return end


class _Number(int):
    name = ""


class _Pair(tuple[Any, ...]):
    name = ""


def _name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """A function takes the name first, and a domain's method by keyword."""
    given = kwargs.get("message") or kwargs.get("msg") or next(iter(args), None)
    return given if isinstance(given, str) else ""


def _watch_package(nvtx: ModuleType, on_end: Callable[[str], None], replace: _Replace) -> None:
    ranges = _Ranges(on_end)
    ranges.watch(nvtx, _PACKAGE_FUNCTIONS, replace)
    _watch_annotate(nvtx.annotate, on_end, replace)
    # Every domain is the dummy unless a profiler listens.
    kinds = (getattr(getattr(nvtx, "_lib", None), name, None) for name in ("Domain", "DummyDomain"))
    for domain in (kind for kind in kinds if hasattr(kind, "push_range")):
        ranges.watch(domain, _PACKAGE_FUNCTIONS, replace)


def _watch_annotate(annotate: Any, on_end: Callable[[str], None], replace: _Replace) -> None:
    init, leave, decorate = annotate.__init__, annotate.__exit__, annotate.__call__

    def named_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.overlaptrace_name = _name(args, kwargs)

    def watched_exit(self: Any, *error: object) -> Any:
        result = leave(self, *error)
        on_end(getattr(self, "overlaptrace_name", ""))
        return result

    def watched_decorator(self: Any, function: _Function) -> _Function:
        annotated = decorate(self, function)
        name = getattr(self, "overlaptrace_name", "") or getattr(function, "__name__", "")

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = annotated(*args, **kwargs)
            on_end(name)
            return result

        return call

    replace(annotate, "__init__", named_init)
    replace(annotate, "__exit__", watched_exit)
    replace(annotate, "__call__", watched_decorator)
