"""Replaces parts of torch and of other libraries in the job's process."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of a function of torch.distributed go to `wrapper(original, ...)`, by any name."""
    if (original := getattr(module, name, None)) is None:
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for own, other in list(sys.modules.items()):
        if own.startswith("torch.distributed") and vars(other).get(name) is original:
            setattr(other, name, wrapped)


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Applies `change` to a module now, or once the job has imported it."""
    if (module := sys.modules.get(name)) is not None:
        change(module)
        return
    _finder.changes[name] = change
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """An import finder that finds nothing itself."""

    def __init__(self) -> None:
        self.changes: dict[str, Callable[[ModuleType], None]] = {}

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
            self.changes[name](module)

        loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


_finder = _Finder()
