"""Names each of the job's modules as `named_modules` does, such as `layers.3.mlp`."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# The attributes in which torch.compile, FSDP and activation checkpointing keep what they wrap.
_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def module_paths(called: Mapping[int, str]) -> dict[int, str]:
    """`called` has the class of each module by its `id`, which is the name of one with no path."""
    modules: list[Any] = [o for o in gc.get_objects() if issubclass(type(o), torch.nn.Module)]
    held = {id(child) for module in modules for _, child in _children(module)}
    models = [list(_walk(module, (), set())) for module in modules if id(module) not in held]
    found: dict[int, tuple[str, str]] = {}
    for model in sorted(models, key=len, reverse=True):
        # Wrappers come first, so the last module without a path is the model itself.
        name = type([module for module, path in model if not path][-1]).__name__
        for module, path in model:
            # The class tells a module from a later one at the same address.
            if called.get(id(module)) == type(module).__name__:
                found.setdefault(id(module), (name, path))
    models_with = Counter(path for _, path in set(found.values()))

    def shown(model: str, path: str) -> str:
        """With its model's class where the path is empty, a bare index, or another model's too."""
        if not path:
            return model
        return f"{model}.{path}" if models_with[path] > 1 or path[0].isdigit() else path

    return dict(called) | {key: shown(*names) for key, names in found.items()}


def _walk(module: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[Any, str]]:
    seen.add(id(module))
    yield module, ".".join(path)
    children = _children(module)
    for name, child in children:
        # DDP, and the engines of DeepSpeed and Megatron, keep their model in `module`.
        is_wrapped = name in _WRAPPED or (name == "module" and len(children) == 1)
        if id(child) not in seen:
            yield from _walk(child, path if is_wrapped else (*path, name), seen)


def _children(module: Any) -> list[tuple[str, Any]]:
    """Runs none of the job's own code, and copes with a module that is half built."""
    children = vars(module).get("_modules", {})
    return [(name, child) for name, child in children.items() if child is not None]
