"""Puts the guard in front of the savers that do not write through Python's `open`."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from ..import_hook import after_import
from .files import Files


def guard_savers(files: Files) -> None:
    """Each is guarded as its module is imported, before anything else can take hold of it."""
    after_import("torch.serialization", partial(_guard_torch, files=files))
    after_import("safetensors", partial(_guard_safetensors, files=files))


def _guard_torch(serialization: Any, files: Files) -> None:
    def target(file: Any) -> Any:
        if _is_path(file):
            return files.for_saving(file)
        files.note_saving(_path_behind(file))
        return file

    def source(file: Any) -> Any:
        return files.for_reading(file) if _is_path(file) else file

    _map_argument(serialization, "save", 1, "f", target)
    _map_argument(serialization, "load", 0, "f", source)  # With mmap, it opens the file natively.
    # torch.export and TorchScript.
    native = sys.modules["torch._C"]
    _map_argument(native.PyTorchFileWriter, "__init__", 1, "", target)
    _map_argument(native.ScriptModule, "save", 1, "filename", target)


def _guard_safetensors(safetensors: Any, files: Files) -> None:
    def in_memory(tensors: Any) -> Any:
        files.note_saving()
        return tensors

    _map_argument(safetensors, "serialize_file", 1, "filename", files.for_saving)
    _map_argument(safetensors, "serialize", 0, "tensor_dict", in_memory)


def _is_path(file: Any) -> bool:
    return isinstance(file, str | os.PathLike)


def _path_behind(stream: Any) -> str:
    """The file that an open stream writes; nothing for a buffer."""
    with suppress(AttributeError, OSError, ValueError):
        return os.path.realpath(f"/proc/self/fd/{stream.fileno()}")
    return ""


def _map_argument(
    owner: Any, function: str, position: int, keyword: str, change: Callable[[Any], Any]
) -> None:
    original = getattr(owner, function)

    @wraps(original)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if position < len(arguments):
            arguments = (
                *arguments[:position],
                change(arguments[position]),
                *arguments[position + 1 :],
            )
        elif keyword in options:
            options[keyword] = change(options[keyword])
        return original(*arguments, **options)

    setattr(owner, function, guarded)
