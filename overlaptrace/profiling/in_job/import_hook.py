"""Calls a function once the job has imported a module.

Every Python process of a job loads this as it starts, so it imports next to nothing.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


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
        # Those before it have been asked, and one that is a hook too would ask this one again.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            for change in self.changes.pop(module.__name__, ()):
                change(module)

        loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


_finder = _Finder()
