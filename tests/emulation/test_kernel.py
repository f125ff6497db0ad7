"""The GPU path as far as a CPU can check it. `tests/gpu/test_emulation.py` has the rest."""

import ctypes
import os
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.profiling.in_job.emulation import gpu, kernel, values
from overlaptrace.profiling.in_job.emulation.calls import Call
from overlaptrace.profiling.in_job.emulation.values import Fill
from tests.conftest import missing

pytestmark = pytest.mark.slow

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_kernel_compiles(architecture):
    if not (library := os.environ.get("OVERLAPTRACE_TESTS_NVRTC")):
        missing("OVERLAPTRACE_TESTS_NVRTC does not name libnvrtc.so")
    binary = kernel.compile_for(ctypes.CDLL(library), architecture, "emulated_collective_send")
    assert binary.startswith(b"\x7fELF")
    assert b".text.emulated_collective_send\0" in binary
    assert f"-arch {architecture} ".encode() in binary


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not (compiler := shutil.which("g++")):
        missing("g++ is not on PATH")
    library, source = tmp_path_factory.mktemp("driver") / "cuda.so", Path(__file__).parent
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{kernel.SOURCE.parent}", "-o", library]
    subprocess.run([compiler, *options, source / "host_driver.cpp"], check=True)
    return ctypes.CDLL(str(library))


def last(driver, name):
    return ctypes.c_uint64.in_dll(driver, f"last_{name}").value


def launch(driver, fills, time_ns=0, blocks=2):
    kernel.Kernel(driver, lambda name: b"", 0).launch("send", fills, time_ns, blocks, 1 << 40)


@given(
    dtype=st.sampled_from([*DTYPES, torch.uint8]),
    sizes=st.tuples(*[st.sampled_from([1, 3, 16, 48, 1000, 20_000, 80_000])] * 2),
    offset=st.integers(0, 1),
    factor=st.sampled_from([1, 4]),
)
def test_it_repeats_and_scales_and_writes_nothing_else(driver, dtype, sizes, offset, factor):
    source = (torch.arange(sizes[0]) % 31).to(dtype)
    whole, expected = torch.full((2, sizes[1] + 16), 99, dtype=dtype)
    expected[offset : offset + sizes[1]] = source[torch.arange(sizes[1]) % sizes[0]] * factor
    launch(driver, [Fill(None, source), Fill(whole[offset : offset + sizes[1]], source, factor)])
    assert whole.equal(expected)


@pytest.mark.parametrize("dtype", DTYPES[:4])
@pytest.mark.parametrize("change", [{"factor": 3}, {"clean": True}])
def test_it_treats_extreme_values_as_the_cpu_does(driver, dtype, change):
    ours = torch.tensor([0.3, -7.1, 30_000, -30_000, 1e30, torch.nan, -torch.inf, 0], dtype=dtype)
    theirs = ours.clone()
    launch(driver, [Fill(ours, ours, **change)])
    values.apply([Fill(theirs, theirs, **change)])
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_gathered_shards_differ_but_for_the_ranks_own(driver):
    whole = torch.zeros(4, 4096, dtype=torch.bfloat16)
    whole[2] = 8
    launch(driver, [values.gathered(whole, whole[2], 2)])
    assert [row.unique().tolist() for row in whole] == [[7, 9], [7, 9], [8], [7, 9]]
    assert len(whole.unique(dim=0)) == 4


@pytest.mark.parametrize("size", [0, 100_000])
def test_it_lasts_its_time_with_no_room_for_a_second_block(driver, size):
    tensor = torch.ones(size)
    launch(driver, kernel.split_fills([Fill(tensor, tensor)])[0], time_ns=50_000, blocks=3)
    assert 50_000 <= last(driver, "duration_ns") <= 50_200
    assert (last(driver, "blocks"), last(driver, "stream")) == (3, 1 << 40)
    assert 2 * last(driver, "shared_bytes") > 228 * 1024


def test_a_failed_launch_is_an_error(driver):
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"):
        launch(driver, [], blocks=0)


def test_what_the_kernel_cannot_write_is_left_to_torch():
    flat, small = torch.ones(8), torch.ones(8, dtype=torch.int8)
    fills = [Fill(flat[::2], flat[:4]), Fill(small, small, 2), *[Fill(small, small)] * 65]
    own, others = kernel.split_fills(fills)
    assert (len(own), len(others)) == (64, 3)


def call_of(size_bytes=1 << 30, channels=24):
    tensor = torch.ones(1)
    return Call(
        collective="all_reduce",
        size_bytes=size_bytes,
        time_ns=0,
        channels=channels,
        fields="",
        device=torch.device("cuda:0"),
        fills=[Fill(tensor, tensor)],
        result=[tensor],
    )


@pytest.mark.parametrize(
    ("size", "variables", "most", "blocks"),
    [
        (1 << 30, {}, -(2**31), 24),
        (1 << 18, {}, -(2**31), 4),
        (4, {}, -(2**31), 1),
        (1 << 30, {}, 8, 8),
        (1 << 30, {"NCCL_MAX_NCHANNELS": "6"}, 8, 6),
        (1 << 30, {"NCCL_MIN_CTAS": "32"}, -(2**31), 32),
    ],
)
def test_blocks_follow_nccls_settings(monkeypatch, size, variables, most, blocks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options = gpu.Options.of(SimpleNamespace(config=SimpleNamespace(max_ctas=most)))
    assert options.blocks(call_of(size)) == blocks


class Stream:
    """Knows which kernels must have ended before its next one starts."""

    def __init__(self, *_, **__):
        self.after, self.cuda_stream = set(), self

    def record_event(self):
        return frozenset(self.after)

    def wait_event(self, event):
        self.after |= event

    def wait_stream(self, other):
        self.after |= other.after


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(current=Stream(), graph=None, after=[])

    def launch(collective, fills, time_ns, blocks, stream):
        state.after.append(set(stream.after))
        stream.after.add(len(state.after) - 1)

    stand_ins = {
        "Stream": Stream,
        "device": lambda device: nullcontext(),
        "current_stream": lambda device=None: state.current,
        "is_current_stream_capturing": lambda: state.graph is not None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    launcher = SimpleNamespace(launch=launch, capture_id=lambda stream: state.graph)
    monkeypatch.setattr(gpu, "kernel_for", lambda index: launcher)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    state.issue = gpu.GpuCommunicator(torch.device("cuda:0"), gpu.Options.of(None)).issue
    return state


def test_a_call_follows_the_current_stream_which_follows_it_only_after_a_wait(cuda):
    cuda.current.after.add("gemm")
    work = cuda.issue(call_of(), blocking=False)
    assert (cuda.after, cuda.current.after) == ([{"gemm"}], {"gemm"})
    work.wait()
    assert cuda.current.after == {"gemm", 0}


def test_calls_from_several_streams_keep_their_order_but_not_across_a_graphs_edge(cuda):
    for graph in (None, None, 7, 7, None):
        cuda.current, cuda.graph = Stream(), graph
        cuda.issue(call_of(), blocking=True)
    assert cuda.after == [set(), {0}, set(), {2}, set()]
