"""Switches the guard on in one process, before its script begins."""

from pathlib import Path

from .calls import guard_calls
from .distributed import guard_distributed_checkpoints
from .files import Files
from .savers import guard_savers


def guard(scratch: str) -> None:
    files = Files(Path(scratch))
    guard_calls(files)
    guard_savers(files)
    guard_distributed_checkpoints(files)
