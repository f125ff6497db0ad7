"""A user's DDP script that never ends: `endless.py LOG BUCKET_MB`."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def note(event):
    with Path(sys.argv[1]).open("a") as log:
        log.write(f"{event} {os.environ.get('BUCKET')} {dist.get_rank()} {os.getpid()}\n")


if sys.argv[2] == "oom":
    raise torch.OutOfMemoryError("tried to allocate 80 GiB")
dist.init_process_group("gloo")
layers = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(4)))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=float(sys.argv[2]))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
# A daemon that leaves both its parent and its session.
subprocess.run(
    ["sh", "-c", 'sleep 600 <&- >&- 2>&- & echo "daemon - - $!" >> "$0"', sys.argv[1]],
    start_new_session=True,
    check=True,
)
note("began")
try:
    for _ in itertools.count():
        model(torch.ones(8, 128)).sum().backward()
        optimizer.step()
finally:
    note("finally")
