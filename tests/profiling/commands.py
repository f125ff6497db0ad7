"""Starts overlaptrace and torchrun as a user would, and finds what they leave running."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.conftest import ROOT

TOY = "tests.profiling.toy:WORKLOAD"
STAND_IN = ROOT / "tests/profiling/stand_in"
OVERLAPTRACE = [sys.executable, "-m", "overlaptrace"]
# Generous: it only ever runs out when a test is about to fail.
PATIENCE_S = 240
# Each of pytest's workers begins at a place of its own, and uses no port twice.
_FIRST_PORT = 10_000 + os.getpid() % 100 * 100
_PORTS = iter(range(_FIRST_PORT, 20_100))
_LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def job_path(*, real_torch=False):
    """A value for PYTHONPATH under which a job finds the tests, and one torch or the other."""
    return os.pathsep.join(map(str, [ROOT] if real_torch else [STAND_IN, ROOT]))


def torchrun(port, *, nodes=1, node=0, per_node=1):
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"),
        *(f"--master-port={port}", f"--nnodes={nodes}", f"--node-rank={node}"),
        f"--nproc-per-node={per_node}",
    ]


def both_ranks(script):
    """Starts two ranks without torchrun, which would import torch a third time."""
    job = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    shell = f'export {job} GLOO_SOCKET_IFNAME={_LOOPBACK}; RANK=0 "$@" & RANK=1 "$@" && wait $!'
    return "sh", "-c", shell, "sh", sys.executable, script


def free_port():
    """One below those that the system hands out, so that none is taken before the job binds it."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


@contextmanager
def started(*command, env=None, cwd=ROOT):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": _LOOPBACK, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment | (env or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in family(process):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def finish(process, stdin=""):
    out, err = process.communicate(stdin, timeout=PATIENCE_S)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def overlaptrace(*arguments, stdin="", **options):
    with started(*OVERLAPTRACE, *arguments, **options) as process:
        return finish(process, stdin)


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def manifest(run):
    return json.loads((run / "manifest.json").read_text())


def trace_names(run, launch=0):
    return sorted(path.name for path in (run / f"launch-{launch}").iterdir())


def nsight_report(run, name, printed):
    """Where `record` left this report of the first launch, beside whose export nothing else lies.

    nsys stores the environment of every process on the machine. So the report is kept private
    whenever any of them, such as another test's browser, has a variable named like a secret.
    """
    private = re.search(r"kept\s+out\s+of\s+the\s+run\s+folder,\s+in\s+(\S+)", printed)
    assert trace_names(run) == [f"{name}.nsys-rep"] * (not private) + [f"{name}.sqlite"]
    return Path(private[1]) if private else run / "launch-0" / f"{name}.nsys-rep"


def events_in(trace):
    """The events of a torch.profiler trace that have a duration, in order of time."""
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if "dur" in each]
    return sorted(events, key=lambda event: event["ts"])


def named(trace, prefix):
    """The names that begin with `prefix` in a torch.profiler trace, in order of time."""
    return [event["name"] for event in events_in(trace) if event["name"].startswith(prefix)]


def steps_in(trace):
    return [int(name.partition("#")[2]) for name in named(trace, "ProfilerStep#")]
