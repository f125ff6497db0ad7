"""A user's script that never ends: `endless.py LOG BUCKETS`. Each bucket is one all-reduce."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def note(event):
    with Path(sys.argv[1]).open("a") as log:
        log.write(f"{event} {os.environ.get('BUCKETS')} {dist.get_rank()} {os.getpid()}\n")


if sys.argv[2] == "oom":
    raise torch.OutOfMemoryError("tried to allocate 80 GiB")
dist.init_process_group("gloo")
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
resident = b"x" * 100_000_000
# A daemon that leaves both its parent and its session.
subprocess.run(
    ["sh", "-c", 'sleep 600 <&- >&- 2>&- & echo "daemon - - $!" >> "$0"', sys.argv[1]],
    start_new_session=True,
    check=True,
)
note("began")
try:
    for _ in itertools.count():
        (weight @ weight).backward()
        for _ in range(int(sys.argv[2])):
            dist.all_reduce(weight.grad)
        optimizer.step()
finally:
    note("finally")
