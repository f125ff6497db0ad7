"""A capture with Nsight Systems, from inside a process that `nsys launch` started.

A capture range would end for every process as soon as one of them left it. So the processes
of a session count themselves in and out: the first starts collection and the last stops it.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import nvtx
import torch

from overlaptrace.parsers.nsight.binary import find_nsys
from overlaptrace.profiling.in_job.profilers.base import RankInfo, step_name
from overlaptrace.profiling.nsight_session import SESSION_VARIABLE
from overlaptrace.profiling.signals import is_another_process
from overlaptrace.runs.folder import move_into_place
from overlaptrace.support.errors import InputError

_REPORT = "report"


class _Collection(msgspec.Struct):
    pids: list[int] = []
    """The processes that are still being captured."""
    ranks: list[int] = []
    """The ranks whose capture is complete."""


class NsightProfiler:
    def __init__(self, subject: RankInfo, folder: Path, nsys: str | None) -> None:
        self._subject = subject
        self._folder = folder
        self._nsys = find_nsys(nsys, "the nsight profiler")
        self._session, self._scratch = _find_session()
        # Start and end ranges, unlike pushed ones, may close on another thread.
        self._window: Any = None
        self._step: Any = None

    def prepare(self) -> None:
        with self._collection() as collection:
            if not collection.pids:
                output = str(self._scratch / _REPORT).replace("%", "%%")
                options = ("--sample=none", "--cpuctxsw=none", "--force-overwrite=true")
                self._tell_nsys("start", *options, "--export=sqlite", f"--output={output}")
            collection.pids.append(os.getpid())

    def start(self) -> None:
        subject = self._subject
        backend = f" backend={subject.backend}" if subject.backend else ""
        self._window = nvtx.start_range(
            f"overlaptrace:capture rank={subject.rank} world_size={subject.world_size}{backend}"
        )

    def open_step(self, number: int) -> None:
        self._step = nvtx.start_range(step_name(number))

    def close_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            nvtx.end_range(step)

    def stop(self) -> None:
        if self._subject.cuda:
            torch.cuda.synchronize()
        window, self._window = self._window, None
        if window is not None:
            nvtx.end_range(window)

    def save(self) -> None:
        self._leave([self._subject.rank])

    def discard(self) -> None:
        self.close_step()
        self.stop()
        self._leave([])

    def _leave(self, completed: list[int]) -> None:
        with self._collection() as collection:
            if os.getpid() not in collection.pids:
                return
            collection.ranks += completed
            collection.pids = [pid for pid in collection.pids if is_another_process(pid)]
            if not collection.pids:
                ranks, collection.ranks = sorted(collection.ranks), []
                self._tell_nsys("stop")
                self._keep_report(ranks)

    def _keep_report(self, ranks: list[int]) -> None:
        for suffix in (".sqlite", ".nsys-rep"):
            written = self._scratch / f"{_REPORT}{suffix}"
            if not ranks:
                written.unlink(missing_ok=True)
            elif not written.exists():  # nsys reports success all the same.
                raise OSError(f"nsys wrote no {suffix} file in {self._scratch}; is that disk full?")
            else:
                name = f"rank-{ranks[0]}" if len(ranks) == 1 else f"ranks-{ranks[0]}-to-{ranks[-1]}"
                move_into_place(written, self._folder / f"{name}{suffix}")
        if SESSION_VARIABLE not in os.environ:
            shutil.rmtree(self._scratch, ignore_errors=True)

    @contextmanager
    def _collection(self) -> Iterator[_Collection]:
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        with (self._scratch / "collection").open("a+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            collection = msgspec.json.decode(file.read() or b"{}", type=_Collection)
            try:
                yield collection
            finally:
                file.truncate(0)
                file.write(msgspec.json.encode(collection))

    def _tell_nsys(self, verb: str, *options: str) -> None:
        done = subprocess.run(
            [self._nsys, verb, f"--session={self._session}", *options],
            # nsys must not trace itself.
            env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode != 0:
            said = " ".join((done.stdout + done.stderr).split())[-400:]
            raise OSError(f"`nsys {verb}` failed: {said or f'exit code {done.returncode}'}")


def _find_session() -> tuple[str, Path]:
    if ours := os.environ.get(SESSION_VARIABLE):
        return Path(ours).name, Path(ours)
    if session := os.environ.get("NSYS_PROFILING_SESSION_ID"):
        parent = os.environ.get("NSYS_SESSION_TEMP_DIR") or tempfile.gettempdir()
        return session, Path(parent, f"overlaptrace-{os.getuid()}-{session}")
    raise InputError(
        "the nsight profiler needs a job that runs under nsys. Start it with "
        "`nsys launch --trace=cuda,nvtx --cuda-graph-trace=node COMMAND`."
    )
