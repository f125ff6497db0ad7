"""Which files a job has made, and what it was kept from doing. All its processes share it."""

import json
import os
import re
import threading
from pathlib import Path
from typing import Literal

# In the scratch folder. The guard is on if it is there.
HELD_BACK_FOLDER = "held-back"
_LEDGER_FILE = "ledger"
_CHECKPOINT_NAME = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|metadata)([._-]?(tmp|temp))?$")

Event = Literal["made", "saved", "moved", "deleted", "diverted", "hidden", "restored", "remote"]
Origin = Literal["early", "late", "saver"]
"""A file was made before the job first saved tensors, as a download is; or after; or by a saver."""


def has_checkpoint_name(path: str) -> bool:
    return _CHECKPOINT_NAME.search(path) is not None


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


class Ledger:
    """Paths are absolute, and lead through no symbolic link."""

    def __init__(self, scratch: Path) -> None:
        self.folder = os.path.realpath(scratch / HELD_BACK_FOLDER)
        self.has_saved = False
        self.made: dict[str, Origin] = {}
        self.diverted: dict[str, str] = {}
        """For each file that the job believes it has overwritten, where its own version is."""
        self.hidden: set[str] = set()
        """What the job believes it has deleted or moved away."""
        self.remote: set[str] = set()
        """The distributed checkpoints that were meant for other storage."""
        path = f"{self.folder}{os.sep}{_LEDGER_FILE}"
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._offset = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def add(self, event: Event, path: str, other: str = "") -> None:
        os.write(self._descriptor, f"{json.dumps([event, path, other])}\n".encode())
        self.refresh()

    def refresh(self) -> None:
        """Takes in what any process has added."""
        with self._lock:
            size = os.fstat(self._descriptor).st_size - self._offset
            new = os.pread(self._descriptor, size, self._offset)
            whole = new[: new.rfind(b"\n") + 1]
            self._offset += len(whole)
            for line in whole.splitlines():
                self._apply(*json.loads(line))

    def close(self) -> None:
        os.close(self._descriptor)

    def _renew_lock(self) -> None:
        # A signal handler or a finaliser may write a file in the middle of `refresh`.
        self._lock = threading.RLock()

    def _apply(self, event: Event, path: str, other: str) -> None:
        if event == "made":
            self.made[path] = "late" if self.has_saved else "early"
        elif event == "saved":
            self.has_saved = True
            if path in self.made:
                self.made[path] = "saver"
        elif event == "moved":
            self.made.setdefault(path, "early")
            is_folder = other.endswith(os.sep)
            for each in [p for p in self.made if is_inside(p, path)] if is_folder else [path]:
                self.made[other.rstrip(os.sep) + each[len(path) :]] = self.made.pop(each)
        elif event == "deleted":
            self.made.pop(path, None)
        elif event == "diverted":
            self.diverted[path] = other
            self.hidden.discard(path)
        elif event == "hidden":
            self.hidden.add(path)
        elif event == "restored":
            self.hidden.discard(path)
        else:
            self.remote.add(path)
