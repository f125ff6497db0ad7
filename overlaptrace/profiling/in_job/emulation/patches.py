"""Replaces parts of torch and of other libraries in the job's process."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

_COMPILER = "torch._dynamo"  # Importing it would take seconds.


def wrap(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of a function of torch.distributed go to `wrapper(original, ...)`, by any name."""
    if (original := getattr(module, name, None)) is None:
        return

    def hide(dynamo: ModuleType) -> None:
        nonlocal wrapper
        wrapper = dynamo.disable(wrapper)

    after_import(_COMPILER, hide)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for own, other in list(sys.modules.items()):
        if own.startswith("torch.distributed") and vars(other).get(name) is original:
            setattr(other, name, wrapped)


def hide_from_the_compiler(*classes: type) -> None:
    """torch.compile would trace their methods, even those that torch's own C++ calls."""

    def hide(dynamo: ModuleType) -> None:
        for kind in classes:
            for name, member in list(vars(kind).items()):
                is_entry = not name.startswith("_") or hasattr(kind.__mro__[1], name)
                if isinstance(member, FunctionType) and is_entry:
                    setattr(kind, name, dynamo.disable(member))

    after_import(_COMPILER, hide)


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Applies `change` to a module now, or once the job has imported it."""
    if (module := sys.modules.get(name)) is not None:
        change(module)
        return
    _finder.changes.setdefault(name, []).append(change)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """An import finder that finds nothing itself."""

    def __init__(self) -> None:
        self.changes: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.changes:
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            for change in self.changes[name]:
                change(module)

        loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


_finder = _Finder()
