"""Keeps torchrun to the one process that is emulated, whatever its command asks for."""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from ..import_hook import after_import
from .patches import wrap


def start_one_process(notice: Callable[[str], None]) -> None:
    def launch(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        if (count := config.max_nodes * config.nproc_per_node) > 1:
            notice(f"torchrun starts the emulated rank alone, in place of {count} processes.")
        alone = replace(
            config,
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=1,
            rdzv_backend="c10d",
            rdzv_endpoint="localhost:0",
            rdzv_configs={},
        )
        return original(alone, *args, **kwargs)

    def change(module: ModuleType) -> None:
        wrap(module, "launch_agent", launch)

    after_import("torch.distributed.launcher.api", change)
