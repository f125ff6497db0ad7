"""Starts a command in an Nsight Systems session that collects nothing until it is told to."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

# The session's scratch folder, which also gives the session its name.
SESSION_VARIABLE = "OVERLAPTRACE_NSYS_SESSION"
_SHELL_SIGNAL_BASE = 128


class NsysLaunch:
    """`streams` are the descriptors of the command's standard input, output and error."""

    def __init__(
        self,
        nsys: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        streams: Sequence[int],
        scratch: Path,
    ) -> None:
        self._folder = scratch / f"overlaptrace-{os.urandom(6).hex()}"
        self._folder.mkdir()
        # Without `node`, a CUDA graph is one opaque span in which overlap cannot be seen.
        options = ["--trace=cuda,nvtx", "--cuda-graph-trace=node", "--wait=primary"]
        wrapper = [
            sys.executable,
            "-I",
            "-S",
            Path(__file__).parent / "in_job" / "startup" / "under_nsys.py",
        ]
        with ExitStack() as stack:
            log = stack.enter_context((self._folder / "log").open("wb"))
            copies = [os.dup(stream) for stream in streams]
            for copy in copies:
                stack.callback(os.close, copy)
                os.set_inheritable(copy, True)
            self.process = subprocess.Popen(
                [
                    *(nsys, "launch", f"--session-new={self._folder.name}", *options),
                    *map(str, (*wrapper, self._folder / "pid", *copies)),
                    *command,
                ],
                env={**environment, SESSION_VARIABLE: str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=False,  # MPI launchers talk to a job through inherited descriptors.
                start_new_session=True,
            )

    @property
    def job_pid(self) -> int | None:
        """The command's process and process group; None until nsys has started it."""
        with suppress(FileNotFoundError, ValueError):
            return int((self._folder / "pid").read_text())
        return None

    def poll(self) -> int | None:
        """As `Popen.poll`: negative for a signal, which nsys reports as a shell would."""
        code = self.process.poll()
        signalled = code is not None and code - _SHELL_SIGNAL_BASE in set(signal.Signals)
        return _SHELL_SIGNAL_BASE - code if code is not None and signalled else code

    def failure_to_start(self) -> str | None:
        if self.process.poll() is None or self.job_pid is not None:
            return None
        said = " ".join((self._folder / "log").read_text(errors="replace").split())[-400:]
        return f"nsys could not start the job: {said or f'exit code {self.process.returncode}'}"
