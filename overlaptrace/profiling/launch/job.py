"""The processes of one launch, with or without nsys around them."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from overlaptrace.profiling.in_job.plan import PROFILER_VARIABLE, SCRATCH_VARIABLE, CapturePlan
from overlaptrace.profiling.launch.nsight_session import NsysSession
from overlaptrace.profiling.launch.processes import PID_FILE, JobProcesses, outermost, send
from overlaptrace.support.errors import InputError

_NSYS_START_S = 10


class Job:
    """With `log`, the job has no terminal and its output goes there. Else it has our streams."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        plan: CapturePlan,
        scratch: Path,
        *,
        folder: Path | None = None,
        log: Path | None = None,
    ) -> None:
        self.scratch = scratch
        self.processes = JobProcesses(scratch, psutil.Process().create_time())
        environment = {**environment, PROFILER_VARIABLE: plan.profiler}
        streams = [0, 1, 2]
        if log is not None:
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            streams = [os.open(os.devnull, os.O_RDONLY), output, output]
        self._process: subprocess.Popen[bytes] | NsysSession
        try:
            if plan.nsys is not None:
                self._process = NsysSession(plan, command, environment, folder, streams, scratch)
            else:
                with (scratch / PID_FILE).open("wb", buffering=0) as pid_file:
                    self._process = subprocess.Popen(
                        command,
                        env=environment | {SCRATCH_VARIABLE: str(scratch)},
                        cwd=folder,
                        stdin=streams[0],
                        stdout=streams[1],
                        stderr=streams[2],
                        close_fds=False,  # MPI launchers talk to a job through inherited ones.
                        start_new_session=log is not None,
                        # The watchdog needs it even if this process is killed as the job starts.
                        preexec_fn=lambda: pid_file.write(b"%d" % os.getpid()),
                    )
                self.processes.add(self._process.pid)
        except OSError as error:
            raise InputError.about(
                command[0], "job_failed", f"it cannot be started: {error.strerror}."
            ) from None
        finally:
            for descriptor in set(streams) if log is not None else ():
                os.close(descriptor)

    def poll(self) -> int | None:
        """The exit code, negative for a signal."""
        return self._process.poll()

    def send_signal(self, number: int) -> None:
        """To the job's first process, or once that has ended to those that it left running."""
        if self.poll() is not None:
            send(outermost(self.processes.running()), number)
        elif (pid := self._pid()) is not None:
            # Under nsys the job is out of the terminal's reach, which signals a whole group.
            from_keyboard = number in (signal.SIGINT, signal.SIGQUIT)
            to_group = from_keyboard and isinstance(self._process, NsysSession)
            with suppress(ProcessLookupError):
                (os.killpg if to_group else os.kill)(pid, number)

    def end(self, grace_s: float = 0) -> None:
        """Ends whatever is left of the job."""
        if (pid := self._pid()) is not None and self.poll() is None:
            self.processes.add(pid)
        self.processes.end(grace_s)

    def wait(self) -> None:
        self._process.wait()

    def _pid(self) -> int | None:
        deadline = time.monotonic() + _NSYS_START_S
        with suppress(InputError):
            while self._process.pid is None and self.poll() is None:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        return self._process.pid
