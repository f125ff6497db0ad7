"""A capture with Nsight Systems, from inside a process that `nsys launch` started.

A capture range would end for every process as soon as one of them left it. So the processes
of a session count themselves in and out: the first starts collection and the last stops it.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..identity import RankInfo
from ..plan import NSYS_SESSION_VARIABLE, CaptureError, CapturePlan
from .base import Profiler

_REPORT = "report.nsys-rep"


@dataclass
class _Collection:
    pids: list[int] = field(default_factory=list)
    """The processes that are still being captured."""
    ranks: list[int] = field(default_factory=list)
    """The ranks whose capture is complete."""


class NsightProfiler(Profiler):
    # Writing a whole node's report can outlast the timeout of the collective that its peers are in.
    saves_in_background = True

    def __init__(self, plan: CapturePlan, info: RankInfo, folder: Path) -> None:
        super().__init__()
        self._info, self._folder = info, folder
        self._nsys = plan.nsys or "nsys"
        self._session, self._shared = _find_session()
        self._begin, self._end = nvtx_functions()
        self._window: object = None

    def prepare(self) -> None:
        with self._collection_state() as collection:
            if not collection.pids:
                output = str(self._shared / _REPORT).replace("%", "%%")
                options = ("--sample=none", "--cpuctxsw=none", "--force-overwrite=true")
                self._tell_nsys("start", *options, f"--output={output}")
            collection.pids.append(os.getpid())

    def start(self) -> None:
        info = self._info
        backend = f" backend={info.backend}" if info.backend else ""
        self._window = self.begin_range(
            f"overlaptrace:capture rank={info.rank} world_size={info.world_size}{backend}"
        )
        super().start()

    def stop(self) -> None:
        super().stop()
        if self._info.cuda:
            torch.cuda.synchronize()
        window, self._window = self._window, None
        if window is not None:
            self.end_range(window)

    def save(self) -> list[Path]:
        return self._leave([self._info.rank])

    def discard(self) -> None:
        self.close_step()
        self.stop()
        self._leave([])

    def begin_range(self, name: str) -> object:
        return self._begin(name)

    def end_range(self, handle: Any) -> None:
        self._end(handle)

    def _leave(self, completed: list[int]) -> list[Path]:
        with self._collection_state() as collection:
            if os.getpid() not in collection.pids:
                return []
            collection.ranks += completed
            collection.pids = list(filter(_is_another_process, collection.pids))
            if collection.pids:
                return []
            ranks, collection.ranks = sorted(collection.ranks), []
            self._tell_nsys("stop")
            kept = [self._keep_report(ranks)] if ranks else []
        if NSYS_SESSION_VARIABLE not in os.environ:
            shutil.rmtree(self._shared, ignore_errors=True)
        return kept

    def _keep_report(self, ranks: list[int]) -> Path:
        written = self._shared / _REPORT
        if not written.exists():  # nsys reports success all the same.
            raise CaptureError(f"nsys wrote no report in {self._shared}; is that disk full?")
        name = f"rank-{ranks[0]}" if len(ranks) == 1 else f"ranks-{ranks[0]}-to-{ranks[-1]}"
        return Path(shutil.move(written, self._folder / f"{name}{written.suffix}"))

    @contextmanager
    def _collection_state(self) -> Iterator[_Collection]:
        self._shared.mkdir(mode=0o700, exist_ok=True)
        with (self._shared / "collection").open("a+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            collection = _Collection(**json.loads(file.read() or b"{}"))
            try:
                yield collection
            finally:
                file.truncate(0)
                file.write(json.dumps(asdict(collection)).encode())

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
            raise CaptureError(f"`nsys {verb}` failed: {said or f'exit code {done.returncode}'}")


def nvtx_functions() -> tuple[Callable[[str], object], Callable[[Any], None]]:
    """Those that start and end a range, which unlike a pushed one may close on another thread."""
    if torch.version.cuda is not None:
        return torch.cuda.nvtx.range_start, torch.cuda.nvtx.range_end
    try:
        import nvtx
    except ImportError:
        raise CaptureError(
            "this build of torch has no CUDA, so Nsight Systems needs the package nvtx in the "
            f"job's environment. Run `{sys.executable} -m pip install nvtx`, or use the torch "
            "profiler."
        ) from None
    _enable_domains(nvtx)
    return nvtx.start_range, nvtx.end_range


def _enable_domains(nvtx: Any) -> None:
    """The package drops every range unless nsys says that it listens, which 2024.3 cannot say."""

    def enabled(kind: type, name: str | None = None) -> object:
        domain: Any = object.__new__(kind)
        domain.handle = nvtx._lib.lib.DomainHandle(name)
        return domain

    with suppress(AttributeError):  # Earlier releases of the package do not ask.
        if nvtx.get_domain() is nvtx._lib.dummy_domain:
            nvtx.nvtx._get_domain_cached.cache_clear()
            nvtx.Domain.__new__ = enabled


def _is_another_process(pid: int) -> bool:
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return pid != os.getpid()
    return False


def _find_session() -> tuple[str, Path]:
    """The session's name, and a folder that its processes share."""
    if ours := os.environ.get(NSYS_SESSION_VARIABLE):
        return Path(ours).name, Path(ours)
    if session := os.environ.get("NSYS_PROFILING_SESSION_ID"):
        parent = os.environ.get("NSYS_SESSION_TEMP_DIR") or tempfile.gettempdir()
        return session, Path(parent, f"overlaptrace-{os.getuid()}-{session}")
    raise CaptureError(
        "the nsight profiler needs a job that runs under nsys. Start it with "
        "`nsys launch --trace=cuda,nvtx --cuda-graph-trace=node COMMAND`."
    )
