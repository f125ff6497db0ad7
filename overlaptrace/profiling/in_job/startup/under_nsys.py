"""`under_nsys.py PID_FILE STDIN STDOUT STDERR COMMAND...` becomes COMMAND, on those descriptors.

nsys would otherwise relay the job's output through pipes, mixed with its own messages.
"""

import os
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    for standard, inherited in enumerate(map(int, sys.argv[2:5])):
        os.dup2(inherited, standard)
        os.close(inherited)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    Path(sys.argv[1]).write_text(str(os.getpid()))
    try:
        os.execvp(sys.argv[5], sys.argv[5:])
    except OSError as error:
        print(f"{sys.argv[5]}: {error.strerror}", file=sys.stderr)
        sys.exit(126)
