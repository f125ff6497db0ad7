"""The other end of `processes`: runs pickled calls from standard input until that closes."""

import os
import pickle
import signal
import sys


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        try:
            function, item = pickle.load(requests)
            reply = pickle.dumps((True, function(item)), pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # noqa: BLE001 - raised again in the parent
            reply = pickle.dumps((False, error))
        try:
            replies.write(reply)
            replies.flush()
        except BrokenPipeError:
            break
    os._exit(0)
