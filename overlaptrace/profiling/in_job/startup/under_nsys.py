"""`under_nsys.py FOLDER NAME=VALUE STDIN STDOUT STDERR COMMAND...` runs COMMAND for nsys.

nsys would relay the job's output through pipes, mixed with its own messages, and a signal that is
meant for the job can end nsys first. So the job gets the given descriptors, and its process id and
exit code are written to FOLDER. The variable is set for the job alone.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    folder, (name, _, value) = Path(sys.argv[1]), sys.argv[2].partition("=")
    for standard, inherited in enumerate(map(int, sys.argv[3:6])):
        os.dup2(inherited, standard)
        os.close(inherited)
    for each in ("SIGINT", "SIGTERM", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGHUP"):
        if each != "SIGHUP" or signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            # A handler, unlike SIG_IGN, is not handed on to the job.
            signal.signal(getattr(signal, each), lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        job = subprocess.Popen(
            sys.argv[6:], env={**os.environ, name: value}, close_fds=False, start_new_session=True
        )
    except OSError as error:
        print(f"{sys.argv[6]}: {error.strerror}", file=sys.stderr)
        code = 126
    else:
        (folder / "pid").write_text(f"{job.pid}\n")
        code = job.wait()
    if folder.exists():
        (folder / "exit").write_text(f"{code}\n")
