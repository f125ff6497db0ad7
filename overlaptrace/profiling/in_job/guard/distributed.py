"""Lets one rank save and load a distributed checkpoint alone, and only to local files."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

from ..emulation.patches import wrap
from ..import_hook import after_import
from .files import Files

_PACKAGE = "torch.distributed.checkpoint"


def guard_distributed_checkpoints(files: Files) -> None:
    wrappers: dict[str, tuple[str, Callable[..., Any]]] = {
        "state_dict_saver": ("_save_state_dict", partial(_save, files)),
        "state_dict_loader": ("_load_state_dict", _alone),
        "default_planner": ("_validate_global_plan", _without_coverage),
    }
    for module, (name, wrapper) in wrappers.items():
        after_import(f"{_PACKAGE}.{module}", partial(wrap, name=name, wrapper=wrapper))


def _alone(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The coordinator, which would hand out the plans, may be a rank that is not there."""
    given = signature(original).bind(*args, **kwargs).arguments
    return original(**given | {"no_dist": True, "coordinator_rank": 0})


def _save(files: Files, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A writer to local files uses `open`, which is guarded. Any other is swapped for one."""
    given = signature(original).bind(*args, **kwargs).arguments
    writer = given["storage_writer"]
    path = getattr(writer, "path", None) or getattr(writer, "checkpoint_dir", None)
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        files.ledger.add("remote", str(path or type(writer).__name__))
        given["storage_writer"] = sys.modules[_PACKAGE].FileSystemWriter(files.aside("checkpoint"))
    return _alone(original, **given)


def _without_coverage(original: Callable[..., Any], plans: Any, metadata: Any) -> Any:
    """torch refuses a checkpoint that lacks some shards, as that of one rank does."""
    return original(plans, replace(metadata, state_dict_metadata={}))
