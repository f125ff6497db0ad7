"""`overlaptrace run` on the device."""

import json

import torch

from overlaptrace.profiling.workloads.gpus import usable_gpus
from tests.conftest import ROOT
from tests.traces import cli_process


def test_the_driver_shows_the_gpus_that_torch_does(on_gpu):
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found = [uuid.replace("-", "") for uuid in usable_gpus().uuids]
    assert found == [str(each.uuid).replace("-", "") for each in devices]


def test_run_chooses_the_device_and_records_it(device, installed, tmp_path):
    """At full size. `run` shares no GPU, so on a single one it is a toy with one rank."""
    ranks = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    workload = ["mtp-1f1b", "--variant=reordered"]
    if ranks == 1:
        workload = ["tests.profiling.toy:WORKLOAD", "--variant=once"]
    options = [f"--ranks={ranks}", "--steps=2", f"--out={tmp_path}", "--format=json"]
    options += ["--device=cpu"] if device == "cpu" else []
    done = cli_process("run", *workload, *options, cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["source"]["device"], result["summary"]["ranks"]) == (device, ranks)
    assert result["summary"]["comm_ns" if ranks > 1 else "compute_ns"] > 0
    assert (tmp_path / "report.html").is_file()
