"""Times a whole command, and finds the peak memory of it and its workers together."""

import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.02
_SAMPLES = 100


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    own_bytes: int
    """The peak of the command's own process."""
    output: str
    errors: str


def measure(
    command: Sequence[str | Path], environment: Mapping[str, str], *, memory: bool
) -> Measurement:
    """With `memory`, samples the sum over all processes, ever less often as the command goes on.

    That takes a little processor time, so a short command's time should come from another run.
    """
    peak = own = 0
    finished = threading.Event()

    def sample(parent: psutil.Process) -> None:
        nonlocal peak, own
        due = 0.0
        while not finished.wait(_SAMPLE_SECONDS):
            with suppress(psutil.Error, OSError):  # A process ended before it was read.
                own = max(own, _peak_so_far(parent.pid))
                if (now := time.perf_counter()) >= due:  # Finding the workers is what takes time.
                    due = now + (now - start) / _SAMPLES
                    family = [parent, *parent.children(recursive=True)]
                    peak = max(peak, sum(process.memory_info().rss for process in family))

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, stdout=output, stderr=errors, env={**os.environ, **environment}
        )
        sampler = threading.Thread(target=sample, args=(psutil.Process(child.pid),))
        if memory:
            sampler.start()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        finished.set()
        if memory:
            sampler.join()
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            raise RuntimeError(f"{command} exited {child.returncode}:\n{errors.read()[-2000:]}")
        # ru_maxrss starts at this process's own peak, so it serves only where nothing was sampled.
        own = own or usage.ru_maxrss * 1024
        return Measurement(seconds, max(peak, own), own, output.read(), errors.read())


def _peak_so_far(pid: int) -> int:
    """Linux's own record, which cannot miss a peak between two samples."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0
