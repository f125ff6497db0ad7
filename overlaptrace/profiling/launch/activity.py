"""Whether processes are doing anything, as far as that can be seen from outside them."""

import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_S = 1
_BUSY_SHARE = 0.05
_RECENTLY_S = 30
# A job can go on writing these for ever.
_NO_CHECKPOINT = re.compile(
    r"^/(dev|proc|sys)/(?!shm/)|\.(log|out|err|txt|csv|jsonl|wandb)$|tfevents"
)


class Activity:
    """How long it is since any of a job's processes computed, read, wrote or started another."""

    def __init__(self) -> None:
        self._busy_at = self._sampled_at = time.monotonic()
        self._samples: dict[psutil.Process, tuple[float, int]] = {}

    def idle_s(self, processes: Iterable[psutil.Process], reporting: Collection[int] = ()) -> float:
        """The `reporting` process ids write to `record` all the time, which is not work."""
        now = time.monotonic()
        if (elapsed_s := now - self._sampled_at) >= _SAMPLE_S:
            before, self._samples, self._sampled_at = self._samples, {}, now
            for process in processes:
                with suppress(psutil.Error):
                    cpu_s, moved = self._samples[process] = _sample(process)
                    if (
                        process not in before
                        or cpu_s - before[process][0] > _BUSY_SHARE * elapsed_s
                        or (moved != before[process][1] and process.pid not in reporting)
                        or process.status() == psutil.STATUS_DISK_SLEEP
                    ):
                        self._busy_at = now
        return self._sampled_at - self._busy_at


def _sample(process: psutil.Process) -> tuple[float, int]:
    counters = process.io_counters() if psutil.LINUX else None
    moved = counters.read_chars + counters.write_chars if counters else 0
    return sum(process.cpu_times()[:2]), moved


def file_being_saved(process: psutil.Process, scratch: Path) -> str | None:
    """A file other than a log that the process has open, and has written to lately."""
    with suppress(psutil.Error):
        for file in process.open_files():
            path = Path(file.path)
            if file.fd <= 2 or getattr(file, "mode", "w") == "r" or path.is_relative_to(scratch):
                continue
            with suppress(OSError):
                is_recent = time.time() - path.stat().st_mtime < _RECENTLY_S
                if is_recent and not _NO_CHECKPOINT.search(file.path):
                    return file.path
    return None


def is_connected(process: psutil.Process) -> bool:
    """What it sends over a network is counted nowhere, so it may be uploading."""
    with suppress(psutil.Error):
        return any(each.status == psutil.CONN_ESTABLISHED for each in process.net_connections())
    return False
