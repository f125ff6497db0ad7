"""Adds to a trace the line of each call in the job's code, and the path of each module.

torch.profiler writes only the line at which a function begins, and a module's class. It keeps the
line of the call and the module's address in memory, so they cost nothing more during the capture.
"""

import json
import mmap
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .module_paths import module_paths

_INSTALLED = "site-packages/"
# These wait for the GPU, as in `if loss > 0`, but Python tells a tracer nothing of them.
_CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__")
_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_BASE = re.compile(rb'"baseTimeNanoseconds"\s*:\s*(\d+)')

_Range = tuple[str, int, int, int]
"""A name, the profiler's number for the thread, the start and the end."""


class Stacks:
    """Call `start` just after the profiler's, `stop` before its own, and `add_to` on its trace."""

    def __init__(self) -> None:
        self._first_lines: dict[tuple[str, int], int] = {}
        self._wrapped: list[str] = []

    def start(self) -> None:
        # A function that is already running is named by the line that it has reached.
        for innermost in sys._current_frames().values():
            frame: Any = innermost
            while frame is not None:
                code = frame.f_code
                self._first_lines[code.co_name, frame.f_lineno] = code.co_firstlineno
                frame = frame.f_back
        self._wrapped = [name for name in _CONVERSIONS if name not in vars(torch.Tensor)]
        for name in self._wrapped:
            setattr(torch.Tensor, name, _in_python(getattr(torch.Tensor, name)))
        _running.add(self)

    def stop(self) -> None:
        _running.discard(self)
        while self._wrapped:
            delattr(torch.Tensor, self._wrapped.pop())

    def add_to(self, trace: Path, profile: Any) -> None:
        results = profile.profiler.kineto_results
        threads = {
            event.start_thread_id(): event.device_resource_id()
            for event in results.events()
            if event.is_python_function()
        }
        ranges = self._ranges(results.experimental_event_tree())
        _insert(trace, ((name, threads[own], start, end) for name, own, start, end in ranges))

    def _ranges(self, roots: list[Any]) -> Iterator[_Range]:
        kinds = torch._C._profiler._EventType
        classes: dict[int, str] = {}
        calls_of_modules = []
        pending = list(roots)
        while pending:
            event = pending.pop()
            pending += event.children
            if event.tag not in (kinds.PyCall, kinds.PyCCall):
                continue
            fields = event.extra_fields
            span = event.start_tid, event.start_time_ns, event.end_time_ns
            is_python = event.tag == kinds.PyCall
            for source in self._sources(fields.caller, fields.callsite if is_python else None):
                yield f"overlaptrace:source {source}", *span
            if is_python and (module := fields.module) is not None:
                classes[module.self_ptr] = module.cls_name
                calls_of_modules.append((module.self_ptr, span))
        paths = module_paths(classes)
        for address, span in calls_of_modules:
            yield f"overlaptrace:module {paths[address]}", *span

    def _sources(self, caller: Any, function: Any) -> Iterator[str]:
        """The line of a call, and the first line of the function that it calls."""
        outer, inner = _file(caller.file_name), function and _file(function.file_name)
        if inner:
            line = function.line_number
            yield f"{inner}:{self._first_lines.get((function.function_name, line), line)}"
        if outer and not (inner and inner.startswith(_INSTALLED) == outer.startswith(_INSTALLED)):
            yield f"{outer}:{caller.line_number}"


def _after_fork() -> None:
    """A data loader's worker would go on tracing its calls, and growing, for all its life."""
    for stacks in list(_running):
        stacks.stop()
        sys.setprofile(None)


_running = set[Stacks]()
os.register_at_fork(after_in_child=_after_fork)


def _in_python(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def convert(tensor: Any) -> Any:
        return method(tensor)

    return convert


@cache
def _file(name: str) -> str | None:
    """None for a file of torch's, Python's or ours. The tracer cuts `sys.path` from names."""
    if name.startswith(("<", "torch/", "overlaptrace/")):
        return None
    found = (path for entry in sys.path if os.access(path := Path(entry, name), os.F_OK))
    path = next(found, Path(name)).resolve()
    if path.is_relative_to(Path(__file__).resolve().parents[1]):
        return None
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _INSTALLED + re.split("(?:site|dist)-packages/", path.as_posix())[-1]
    return None if path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) else name


def _insert(trace: Path, ranges: Iterable[_Range]) -> None:
    with trace.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        head = next(_EVENTS.finditer(content)).end()
        base = next((int(found[1]) for found in _BASE.finditer(content)), 0)
    longer = trace.with_suffix(".stacks")
    with trace.open("rb") as old, longer.open("wb") as new:
        new.write(old.read(head))
        for name, thread, start, end in ranges:
            new.write(
                f'\n  {{\n    "ph": "X", "cat": "python_function", "name": {json.dumps(name)}, '
                f'"pid": {os.getpid()}, "tid": {thread},\n'
                f'    "ts": {_us(start - base)}, "dur": {_us(end - start)}\n  }},'.encode()
            )
        shutil.copyfileobj(old, new)
    longer.replace(trace)


def _us(ns: int) -> str:
    return "{}.{:03}".format(*divmod(max(ns, 0), 1000))
