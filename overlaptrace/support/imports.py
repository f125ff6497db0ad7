"""Lets late imports be made while this process would otherwise wait for its workers."""

from importlib import import_module

_needed_soon: dict[str, None] = {}


def needed_soon(*modules: str) -> None:
    """Notes modules that the caller will import after it has read its traces."""
    _needed_soon.update(dict.fromkeys(modules))


def import_needed() -> None:
    for module in list(_needed_soon):
        import_module(module)
