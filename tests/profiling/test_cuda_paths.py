"""What `run` and `record` do around a GPU, with torch's answers about it patched."""

import json
import os
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from overlaptrace import InputError
from overlaptrace.profiling.in_job.identity import RankInfo
from overlaptrace.profiling.in_job.plan import CaptureError, CapturePlan
from overlaptrace.profiling.in_job.profilers import torch_profiler
from overlaptrace.profiling.workloads.cluster import OneNode
from overlaptrace.profiling.workloads.device import choose_device


@pytest.fixture
def gpus(monkeypatch):
    def install(count, *, starts=True):
        def is_available():
            if not starts:
                warnings.warn("The NVIDIA driver is too old. Please update it.", stacklevel=1)
            return starts and count > 0

        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
        properties = [SimpleNamespace(uuid=f"gpu-{number}") for number in range(count)]
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)

    return install


@pytest.mark.parametrize(
    ("count", "starts", "kind", "reason"),
    [
        (2, True, "cuda", "a GPU for each of 2 ranks"),
        (1, True, "cpu", "PyTorch can use 1 GPU"),
        (8, False, "cpu", "does not start on the 8 GPUs here (The NVIDIA driver is too old)"),
    ],
)
def test_auto_says_which_device_it_chose_and_why(gpus, count, starts, kind, reason):
    gpus(count, starts=starts)
    chosen = choose_device("auto", OneNode(2))
    assert chosen.kind == kind
    assert reason in chosen.reason


def test_cuda_that_does_not_start_is_refused(gpus):
    gpus(8, starts=False)
    with pytest.raises(InputError, match="driver is too old"):
        choose_device("cuda", OneNode(2))


@pytest.mark.parametrize(
    ("count", "peer", "kind", "gpu"),
    [
        (1, [None, "another"], "cuda", 0),  # Each task sees only its own.
        (2, [None, "gpu-0"], "cuda", 1),
        (1, [None, "gpu-0"], "cpu", None),  # Both see the node's only one.
        (2, ["PyTorch sees no GPU", None], "cpu", None),
    ],
)
def test_ranks_that_a_launcher_started_agree_on_the_device(gpus, count, peer, kind, gpu):
    gpus(count)
    cluster = OneNode(2)
    cluster.rank_variables = {"LOCAL_RANK": "1"}
    cluster.gather = lambda key, own: [peer, own]
    chosen = choose_device("auto", cluster)
    assert (chosen.kind, chosen.gpu) == (kind, gpu)


class FakeProfile:
    events = ()

    def __init__(self, **options):
        self.options = options

    def prepare_trace(self):
        self.log_level = os.environ["KINETO_LOG_LEVEL"]

    def export_chrome_trace(self, path):
        with open(path, "w") as file:  # noqa: PTH123
            json.dump({"traceEvents": self.events}, file)


@pytest.fixture
def cuda_profiler(monkeypatch, tmp_path):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    monkeypatch.setattr(torch_profiler, "_Profile", FakeProfile)
    monkeypatch.setattr(torch._C._profiler, "_ExperimentalConfig", dict)
    rank = RankInfo(0, 2, "nccl", cuda=True)
    return lambda **plan: torch_profiler.TorchProfiler(CapturePlan(**plan), rank, tmp_path)


def test_a_cuda_capture_without_kernels_blames_cupti_and_leaves_kinetos_log_on(cuda_profiler):
    profiler = cuda_profiler()
    profiler.prepare()
    assert profiler._profile.log_level == "2"  # Warnings and errors.
    profiler._profile.events = [{"cat": "user_annotation", "name": "nccl:all_reduce"}]
    with pytest.raises(CaptureError, match="CUPTI did not start"):
        profiler.save()
    profiler._profile.events.append({"cat": "kernel", "name": "gemm"})
    assert [path.name for path in profiler.save()] == ["rank-0.json"]


@pytest.mark.parametrize("wanted", [True, False])
def test_sync_events_can_be_turned_off(cuda_profiler, wanted):
    config = cuda_profiler(sync_events=wanted)._profile.options["experimental_config"]
    assert config["enable_cuda_sync_events"] is wanted


@pytest.mark.parametrize("flags", [(), ("--sync-events",)])
def test_nsight_traces_cuda_events_only_when_asked(cli, tmp_path, monkeypatch, flags):
    nsys = tmp_path / "nsys"
    nsys.write_text('#!/bin/sh\necho "$@" > "$0.arguments"\n')
    nsys.chmod(0o755)
    monkeypatch.setenv("OVERLAPTRACE_NSYS", str(nsys))
    code, _, err = cli("record", "--profiler", "nsight", *flags, "--", "true")
    assert (code, "nsys could not start the job" in err) == (2, True)
    assert ("--cuda-event-trace=true" in (tmp_path / "nsys.arguments").read_text()) == bool(flags)
