"""Starts a command in an Nsight Systems session that collects nothing until it is told to."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from overlaptrace.parsers.nsight.binary import has_option
from overlaptrace.profiling import in_job
from overlaptrace.profiling.in_job.plan import NSYS_SESSION_VARIABLE, SCRATCH_VARIABLE, CapturePlan
from overlaptrace.profiling.launch.processes import PID_FILE, is_running
from overlaptrace.support.errors import InputError

_WRAPPER = Path(in_job.__file__).parent / "startup" / "under_nsys.py"
# nsys clears up its helper processes itself, if it is given the time.
_GRACE_S = 10


class NsysSession:
    """`streams` are the descriptors of the command's standard input, output and error."""

    def __init__(
        self,
        plan: CapturePlan,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path | None,
        streams: Sequence[int],
        scratch: Path,
    ) -> None:
        self._folder = scratch / f"overlaptrace-{os.urandom(6).hex()}"
        self._folder.mkdir()
        self._looks_without_job = 0
        # Without `node`, a CUDA graph is one opaque span in which overlap cannot be seen.
        options = ["--trace=cuda,nvtx", "--cuda-graph-trace=node", "--wait=primary"]
        if plan.sync_events and has_option(str(plan.nsys), "launch", "--cuda-event-trace"):
            options.append("--cuda-event-trace=true")
        # Whatever has this variable is ended with the job, and nsys must end by itself.
        wrapper = [sys.executable, "-I", "-S", _WRAPPER, self._folder]
        wrapper.append(f"{SCRATCH_VARIABLE}={scratch}")
        with ExitStack() as stack:
            log = stack.enter_context((self._folder / "log").open("wb"))
            copies = [os.dup(stream) for stream in streams]
            for copy in copies:
                stack.callback(os.close, copy)
                os.set_inheritable(copy, True)
            self._process = subprocess.Popen(
                [
                    *(str(plan.nsys), "launch", f"--session-new={self._folder.name}", *options),
                    *map(str, (*wrapper, *copies)),
                    *command,
                ],
                env={**environment, NSYS_SESSION_VARIABLE: str(self._folder)},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=False,  # MPI launchers talk to a job through inherited descriptors.
                start_new_session=True,
                preexec_fn=_ignore_checkpoint_signals,
            )

    @property
    def pid(self) -> int | None:
        """The command's process and process group; None until nsys has started it."""
        return self._number(PID_FILE)

    def poll(self) -> int | None:
        """As `Popen.poll`, for the command. Raises if nsys could not start it."""
        nsys_has_ended = self._process.poll() is not None
        if (code := self._number("exit")) is not None or not nsys_has_ended:
            return code
        if (pid := self.pid) is None:
            said = " ".join((self._folder / "log").read_text(errors="replace").split())[-400:]
            raise InputError(
                f"nsys could not start the job: {said or f'exit code {self._process.returncode}'}",
                code="nothing_captured",
            )
        # The wrapper writes the code just after the job's end, unless it was killed as well.
        self._looks_without_job += not is_running(pid)
        return -signal.SIGKILL if self._looks_without_job > 20 else None

    def wait(self) -> None:
        """Waits for the command, and then lets nsys end."""
        with suppress(InputError):
            while self.poll() is None:
                time.sleep(0.05)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses for zombies.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _number(self, name: str) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self._folder / name).read_text())
        return None


def _ignore_checkpoint_signals() -> None:
    """Slurm sends them to every process of a step, and they would end nsys."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
