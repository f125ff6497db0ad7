"""What `run` and `record` do around a GPU, with the answers of torch and the driver patched."""

import ctypes
import json
import os
from types import SimpleNamespace

import pytest
import torch

from overlaptrace import InputError
from overlaptrace.profiling.in_job.identity import RankInfo
from overlaptrace.profiling.in_job.plan import CaptureError, CapturePlan
from overlaptrace.profiling.in_job.profilers import torch_profiler
from overlaptrace.profiling.workloads import gpus
from overlaptrace.profiling.workloads.cluster import OneNode
from overlaptrace.profiling.workloads.device import choose_device

NO_DEVICE, MISMATCH = 100, 803


class Driver:
    """Answers as libcuda does: with a status, and through the pointers that it is given."""

    def __init__(self, count, version=13_000, status=0):
        def put(pointer, value):
            pointer.contents.value = value
            return 0

        self.cuInit = lambda flags: status or (0 if count else NO_DEVICE)
        self.cuDeviceGetCount = lambda out: put(out, count)
        self.cuDriverGetVersion = lambda out: put(out, version)
        self.cuGetErrorString = lambda error, out: put(out, b"unsupported driver")
        self.cuDeviceGet = put
        self.cuDeviceGetUuid_v2 = lambda out, device: ctypes.memset(out, device.value, 16)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Gives the machine a driver, and a build of torch."""

    def install(driver, cuda="13.2", hip=None):
        def load(name):
            if driver is None or name != "libcuda.so.1":
                raise OSError(name)
            return driver

        (tmp_path / "version.py").write_text(f"cuda = {cuda!r}\nhip = {hip!r}")
        spec = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(gpus, "find_spec", lambda name: spec)
        monkeypatch.setattr(ctypes, "CDLL", load)

    return install


@pytest.mark.parametrize(
    ("driver", "cuda", "kind", "reason"),
    [
        (Driver(2), "13.2", "cuda", "a GPU for each of 2 ranks"),
        (Driver(2), "12.8", "cuda", "a GPU for each of 2 ranks"),
        (Driver(1), "13.2", "cpu", "PyTorch can use 1 GPU"),
        (Driver(0), "13.2", "cpu", "PyTorch sees no GPU"),
        (Driver(8), None, "cpu", "this PyTorch has no CUDA"),
        (None, "13.2", "cpu", "there is no NVIDIA driver"),
        (Driver(8, version=12_090), "13.0", "cpu", "it runs CUDA 12, and this PyTorch needs 13.0"),
        (Driver(8, status=MISMATCH), "13.2", "cpu", "does not start here (unsupported driver)"),
    ],
)
def test_auto_says_which_device_it_chose_and_why(install, driver, cuda, kind, reason):
    install(driver, cuda)
    chosen = choose_device("auto", OneNode(2))
    assert chosen.kind == kind
    assert reason in chosen.reason


@pytest.mark.parametrize(("count", "kind"), [(2, "cuda"), (0, "cpu")])
def test_a_rocm_build_is_asked_itself(install, monkeypatch, count, kind):
    install(None, cuda=None, hip="7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid=n))
    assert choose_device("auto", OneNode(2)).kind == kind


def test_a_task_whose_node_has_too_few_gpus_is_named(install):
    install(Driver(2))
    cluster = OneNode(3)
    cluster.rank_variables = {"LOCAL_RANK": "2"}
    cluster.gather = lambda key, own: [[None, "a"], [None, "b"], own]
    assert "on rank 2 PyTorch can use only 2 GPUs" in choose_device("auto", cluster).reason


def test_cuda_that_does_not_start_is_refused(install):
    install(Driver(8, version=12_090))
    with pytest.raises(InputError, match="driver is too old"):
        choose_device("cuda", OneNode(2))


@pytest.mark.parametrize(
    ("count", "peer", "kind", "gpu"),
    [
        (1, [None, "another"], "cuda", 0),  # Each task sees only its own.
        (2, [None, "00" * 16], "cuda", 1),
        (1, [None, "00" * 16], "cpu", None),  # Both see the node's only one.
        (2, ["PyTorch sees no GPU", None], "cpu", None),
    ],
)
def test_ranks_that_a_launcher_started_agree_on_the_device(install, count, peer, kind, gpu):
    install(Driver(count))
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
    nsys.write_text('#!/bin/sh\necho "$@" > "$0.arguments"\necho --cuda-event-trace=\n')
    nsys.chmod(0o755)
    monkeypatch.setenv("OVERLAPTRACE_NSYS", str(nsys))
    code, _, err = cli("record", "--profiler", "nsight", *flags, "--", "true")
    assert (code, "nsys could not start the job" in err) == (2, True)
    assert ("--cuda-event-trace=true" in (tmp_path / "nsys.arguments").read_text()) == bool(flags)
