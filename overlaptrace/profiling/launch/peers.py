"""Lets the nodes of a job that is being stopped wait for each other, through the run folder.

A node that went first could take the job's rendezvous store with it, and torchrun would then kill
the ranks that are still saving elsewhere. Each node has up to three empty files, named
`RANKS-NODE.STATE`: `joined`, `leaving` until its ranks have left, and `busy` unless they all wait
in a collective.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from overlaptrace.runs.folder import remove_if_empty

# How long a node may take to join, and to touch its files again.
_PATIENCE_S = 60
_TOUCH_S = 5


class Peers:
    """With no folder, or all ranks on this node, there is nobody to wait for."""

    def __init__(self, folder: Path | None = None, ranks_here: int = 0, world_size: int = 0):
        self._folder = folder if ranks_here < world_size else None
        self._name, self._world_size = f"{ranks_here}-{os.urandom(6).hex()}", world_size
        self._joined_at = self._touched_at = time.monotonic()
        self._states: set[str] = set()
        self._nodes: set[str] = set()
        self._last_change: dict[Path, tuple[int, float]] = {}

    def tell(self, *, leaving: bool, busy: bool) -> None:
        flags = {"joined": True, "leaving": leaving, "busy": busy}
        self._write({state for state, is_on in flags.items() if is_on})

    def close(self) -> None:
        self._write(set())
        if self._folder is not None:
            remove_if_empty(self._folder)

    def are_busy(self) -> bool:
        return self._some_are_missing() or self._any_is("busy")

    def are_leaving(self) -> bool:
        return self._some_are_missing() or self._any_is("leaving")

    def some_have_left(self) -> bool:
        return bool(self._nodes - {self._name} - {each.stem for each in self._files("leaving")})

    def _write(self, states: set[str]) -> None:
        is_due = states != self._states or time.monotonic() - self._touched_at > _TOUCH_S
        if self._folder is None or not is_due:
            return
        with suppress(OSError):  # The launch's writer reports a folder that cannot be written.
            self._folder.mkdir(parents=True, exist_ok=True)
            for state in sorted(states, key=lambda state: state == "joined"):
                (self._folder / f"{self._name}.{state}").touch()
            for state in self._states - states:
                (self._folder / f"{self._name}.{state}").unlink()
        self._states, self._touched_at = states, time.monotonic()

    def _files(self, state: str) -> list[Path]:
        return list(self._folder.glob(f"[0-9]*-*.{state}")) if self._folder else []

    def _some_are_missing(self) -> bool:
        self._nodes |= {each.stem for each in self._files("joined")}
        ranks = sum(int(node.partition("-")[0]) for node in self._nodes)
        is_early = time.monotonic() - self._joined_at < _PATIENCE_S
        return self._folder is not None and ranks < self._world_size and is_early

    def _any_is(self, state: str) -> bool:
        return any(each.stem != self._name and self._is_fresh(each) for each in self._files(state))

    def _is_fresh(self, file: Path) -> bool:
        """By this node's clock, since the file system's may differ."""
        with suppress(OSError):
            touched = file.stat().st_mtime_ns
            if self._last_change.get(file, (None,))[0] != touched:
                self._last_change[file] = touched, time.monotonic()
            return time.monotonic() - self._last_change[file][1] < _PATIENCE_S
        return False
