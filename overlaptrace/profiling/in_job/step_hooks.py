"""Hooks into torch that see where an unmodified script's steps end."""

import functools
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .identity import in_graph_capture
from .iterations import IterationEnds
from .nvtx_ranges import watch_nvtx
from .plan import CapturePlan

_OWN_RANGES = ("ProfilerStep#", "overlaptrace:", "python:gc")
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or getattr(
    torch._utils, "is_compiling", lambda: False
)


class StepHooks:
    """Calls `on_step` at the end of each step, until `remove`."""

    def __init__(self, plan: CapturePlan, on_step: Callable[[], None]) -> None:
        self._on_step = on_step
        self._undo = ExitStack()
        self._graph_holds_a_step = False
        self._iterations = IterationEnds(self._step_ended)
        self._watch_graphs()
        if plan.step_range is not None:
            self._watch_ranges(re.compile(plan.step_range))
        elif plan.step_module is not None:
            self._watch_module(plan.step_module)
        else:
            self._watch_optimizers()

    def remove(self) -> None:
        self._undo.close()

    def _step_ended(self) -> None:
        if in_graph_capture():
            self._graph_holds_a_step = True
        else:
            self._on_step()

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Puts `wrapper(original, ...)` in the place of a function or method."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self._replace(owner, name, wrapped)

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _watch_optimizers(self) -> None:
        iterations, engine = self._iterations, torch.autograd.Variable._execution_engine

        class Engine(torch._C._ImperativeEngine):  # Megatron calls it, past torch.autograd.
            def run_backward(self, *args: Any, **kwargs: Any) -> Any:
                iterations.backward_ran = True
                return engine.run_backward(*args, **kwargs)

        def scaler_step(
            original: Callable[..., Any], scaler: object, optimizer: object, *args: Any, **kw: Any
        ) -> Any:
            if _is_compiling():
                return original(scaler, optimizer, *args, **kw)
            calls = iterations.calls
            result = original(scaler, optimizer, *args, **kw)
            if iterations.calls == calls:  # The gradients overflowed, and step() was left out.
                iterations.count_step(optimizer)
            return result

        pre = register_optimizer_step_pre_hook(_uncompiled(iterations.before_step))
        post = register_optimizer_step_post_hook(_uncompiled(iterations.after_step))
        self._undo.callback(pre.remove)
        self._undo.callback(post.remove)
        self._replace(torch.autograd.Variable, "_execution_engine", Engine())
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        self._wrap(scaler, "step", scaler_step)

    def _watch_graphs(self) -> None:
        """No hook runs in a replay, so a graph that holds the end of a step ends one each time."""
        stepping: WeakSet[object] = WeakSet()

        def capture_end(original: Callable[..., Any], graph: object) -> None:
            original(graph)
            if self._graph_holds_a_step:
                stepping.add(graph)
            self._graph_holds_a_step = False

        def replay(original: Callable[..., Any], graph: object) -> None:
            original(graph)
            self._iterations.backward_ran = True  # For all that can be seen.
            if graph in stepping:
                self._step_ended()

        self._wrap(torch.cuda.CUDAGraph, "capture_end", capture_end)
        self._wrap(torch.cuda.CUDAGraph, "replay", replay)

    def _watch_ranges(self, pattern: re.Pattern[str]) -> None:
        @_uncompiled
        def range_ended(name: str) -> None:
            if pattern.search(name) and not name.startswith(_OWN_RANGES):
                self._step_ended()

        def leave(original: Callable[..., Any], record: Any, *args: Any) -> Any:
            result = original(record, *args)
            range_ended(record.name)
            return result

        self._wrap(torch.profiler.record_function, "__exit__", leave)
        watch_nvtx(range_ended, self._replace)

    def _watch_module(self, class_name: str) -> None:
        """The first module of that class to be called, or the DDP or compile wrapper around it."""

        def find(module: torch.nn.Module, *_: object) -> None:
            inner: torch.nn.Module | None = module
            while inner is not None and class_name not in (c.__name__ for c in type(inner).mro()):
                inner = inner._modules.get("_orig_mod", inner._modules.get("module"))
            if inner is not None:
                finder.remove()
                hook = module.register_forward_hook(_uncompiled(lambda *_: self._step_ended()))
                self._undo.callback(hook.remove)

        finder = register_module_forward_pre_hook(_uncompiled(find))
        self._undo.callback(finder.remove)


def _uncompiled(hook: Callable[..., None]) -> Callable[..., None]:
    """`hook`, except inside torch.compile, where tracing it could break the compilation."""

    def unless_compiling(*arguments: object) -> None:
        if not _is_compiling():
            hook(*arguments)

    return unless_compiling
