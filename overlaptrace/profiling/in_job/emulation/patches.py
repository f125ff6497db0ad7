"""Replaces parts of torch and of other libraries in the job's process."""

import sys
from collections.abc import Callable
from functools import wraps
from types import FunctionType, ModuleType
from typing import Any

from ..import_hook import after_import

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
