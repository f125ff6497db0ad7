"""`python -m ...node RANKS` starts a workload's ranks on this node, and prints how each ended.

torchrun would do the same, but only after importing torch, which adds seconds to every launch.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

RANK_COMMAND = (sys.executable, "-u", "-m", f"{__package__}.rank")
EXIT_LINE = "process {pid} ended with {code}"
_GRACE_S = 10


def run_ranks(count: int) -> int:
    """Returns 0 if every rank does. The first that fails ends the others."""
    running: dict[int, subprocess.Popen[bytes]] = {}
    for rank in range(count):
        own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        variables = os.environ | {name: str(value) for name, value in own.items()}
        process = subprocess.Popen(RANK_COMMAND, env=variables)
        running[process.pid] = process

    def send(number: int) -> None:
        for process in running.values():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
    failed = False
    while running:
        pid, status = os.wait()
        if pid not in running:  # A profiler may have started a helper from this process.
            continue
        code = running.pop(pid).returncode = os.waitstatus_to_exitcode(status)
        if code:
            print(EXIT_LINE.format(pid=pid, code=code), flush=True)
        if code and not failed:
            failed = True
            send(signal.SIGTERM)
            signal.alarm(_GRACE_S)
    return int(failed)


if __name__ == "__main__":
    sys.exit(run_ranks(int(sys.argv[1])))
