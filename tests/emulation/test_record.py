"""`record --emulate` on unchanged scripts."""

import sys

import pytest

import overlaptrace
from tests.conftest import ROOT
from tests.recordings.catalogue import FROZEN
from tests.traces import cli_process, codes

pytestmark = pytest.mark.slow

# It reads the launcher's variables before it imports torch, and would never end.
SHARDED = """
import os
ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
import torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("nccl", rank=rank, world_size=ranks)
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(8)))
for module in (*model, model):
    fully_shard(module)
for weight in model.to_empty(device="cpu").parameters():
    torch.nn.init.constant_(weight, 1e-3)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
"""


def record(folder, options, *command):
    options = f"--out {folder} --skip 3 --steps 1 --link h100+ib400 {options}".split()
    done = cli_process("record", *options, "--", sys.executable, *command)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_job_is_stopped_and_its_memory_falls_with_more_ranks(tmp_path):
    results = []
    for ranks in (2, 512):
        printed = record(tmp_path / str(ranks), f"--emulate {ranks}", "-c", SHARDED)
        assert f"emulated rank 0 of {ranks} on h100+ib400, 1 step, cpu, peak memory" in printed
        results.append(overlaptrace.analyze(tmp_path / str(ranks)))
        assert codes(results[-1]) == {"emulated_ranks", "cpu_run"}
        # Each layer is gathered twice and scattered once.
        assert results[-1].summary.step_comm_bytes == 3 * 8 * 4 * 1024**2 * (ranks - 1) // ranks
    few, many = (result.source.peak_memory_bytes for result in results)
    # Half of the weights, their gradients and Adam's two moments.
    assert few - many == pytest.approx(4 * 8 * 4 * 1024**2 / 2, rel=0.25)


def test_a_later_stage_under_torchrun_makes_the_calls_of_the_real_one(tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=8")
    script = ROOT / "examples/pipeline_train.py"
    printed = record(tmp_path / "run", "--emulate 2 --emulate-rank 1", *torchrun, script)
    assert "torchrun starts the emulated rank alone, in place of 16 processes" in printed
    assert "Starting the script again as rank 0" in printed
    assert "a pipeline's bubble is not in its step" in printed

    def calls(folder):
        rows = overlaptrace.load(folder).intervals.filter(kind="comm", rank=1)
        rows = rows.filter(rows["bytes"] > 0, step=rows["step"].max()).sort("launch_ns")
        return rows.select("collective", "bytes", "peer", "axis").rows()

    assert len(real := calls(FROZEN / "pipeline")) == 16
    assert calls(tmp_path / "run") == real
