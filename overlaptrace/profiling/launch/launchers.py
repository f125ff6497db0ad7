"""How to interrupt each kind of program that starts a job, so that it goes no further."""

import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "csh", "tcsh"}
_MAKES = {"make", "gmake", "ninja"}
_NO_SIGNAL = 0


def interrupting_signal(launcher: psutil.Process) -> int:
    names = set()
    with suppress(psutil.Error):  # A script's process has the script's name.
        names = {launcher.name(), Path(launcher.exe()).name}
    if "timeout" in names:
        return _NO_SIGNAL  # It ends with its child, and would signal all that the job left running.
    if names & _MAKES:
        return signal.SIGKILL  # On any other it deletes its target, which may be the checkpoint.
    # A shell goes on after SIGINT if its child has handled that signal.
    return signal.SIGTERM if names & _SHELLS or _ignores_sigint(launcher) else signal.SIGINT


def _ignores_sigint(process: psutil.Process) -> bool:
    """As one does inside os.system, or when a script has started it with `&`."""
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        if mask := re.search(rb"SigIgn:\s*(\w+)", status):
            return bool(int(mask[1], 16) >> (signal.SIGINT - 1) & 1)
    return False
