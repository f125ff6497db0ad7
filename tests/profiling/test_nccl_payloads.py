import json
import os
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.conftest import missing

pytestmark = pytest.mark.slow

# NCCL opens its range, with the payload, before it finds that there is no communicator.
JOB = """
import ctypes, sys, torch
nccl = ctypes.CDLL(sys.argv[1])
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0)
FLOAT32 = 7
while True:
    nccl.ncclAllReduce(None, None, ctypes.c_size_t(1000), FLOAT32, 0, None, None)
    optimizer.step()
"""


def test_an_nsight_capture_keeps_nccls_message_sizes(cli, tmp_path, nsys):
    library = os.environ.get("OVERLAPTRACE_TESTS_NCCL")
    if not library:
        missing("OVERLAPTRACE_TESTS_NCCL does not name a libnccl.so")
    options = ("--profiler", "nsight", "--skip", 2, "--steps", 3, "--stop", "--out", "run")
    _, _, err = cli("record", *options, "--", sys.executable, "-c", JOB, library)
    export = tmp_path / "run/launch-0/rank-0.sqlite"
    assert export.exists(), err
    with closing(sqlite3.connect(export)) as database:
        payloads = database.execute(
            "SELECT jsonText FROM NVTX_EVENTS JOIN StringIds ON id = textId "
            "WHERE value = 'ncclAllReduce'"
        ).fetchall()
    assert len(payloads) >= 3
    assert {json.loads(text)["Message size [bytes]"] for (text,) in payloads} == {4000}
