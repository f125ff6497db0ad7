"""The kernel that stands for a collective: its values, duration, stream order and footprint."""

import subprocess
import sys
from statistics import median

import pytest
import torch
import torch.distributed as dist

import overlaptrace
from tests.conftest import ROOT
from tests.emulation import calls
from tests.emulation.ranks import LATENCY_NS, plan_at, run_emulated
from tests.gpu.capture import stall

RATE = 50e9
PLAN = plan_at(RATE, calls.RANKS, calls.RANK)
MIB = 1 << 20
_STALL_S = 0.2


def all_reduce_ms(size):
    return LATENCY_NS / 1e6 + 1e3 * 1.5 * size / RATE


def _timed_ms(device, work):
    """On the GPU's clock. A stall ahead lets the host launch it all before any of it runs."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(6):
        stall(device, 0.01)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return median(times[1:])


@pytest.mark.parametrize("check", calls.CHECKS)
def test_values(device, check):
    run_emulated(check, PLAN, device=device)


def _duration(device, size):
    tensor = torch.zeros(size // 2, dtype=torch.bfloat16, device=device)
    return _timed_ms(device, lambda: dist.all_reduce(tensor))


@pytest.mark.parametrize("size", [2, MIB + 2, 16 * MIB, 512 * MIB])
def test_it_takes_the_links_time(on_gpu, size, note):
    found = run_emulated(_duration, PLAN, size, device="cuda")
    note(f"{1e3 * found:.0f} µs for {1e3 * all_reduce_ms(size):.0f}")
    assert found == pytest.approx(all_reduce_ms(size), rel=0.02, abs=0.01)


def _gather_at(device, size):
    whole = torch.zeros(size // 2, dtype=torch.bfloat16, device=device)
    shard = whole[: len(whole) // 8].clone()
    return _timed_ms(device, lambda: dist.all_gather_into_tensor(whole, shard))


def test_it_keeps_up_with_nvlink(on_gpu, note):
    if "H100" not in (name := torch.cuda.get_device_name()) and "H200" not in name:
        pytest.skip("the rate is an H100's")
    expected = LATENCY_NS / 1e6 + 1e3 * 7 / 8 * 512 * MIB / 340e9
    found = run_emulated(_gather_at, plan_at(340e9, 8), 512 * MIB, device="cuda")
    note(f"{found:.2f} ms for {expected:.2f}")
    assert found == pytest.approx(expected, rel=0.05)


def _order(device):
    seen = {}
    for _ in range(2):  # Loading a kernel for the first time can wait for the whole device.
        long, short = torch.zeros(64 * MIB, device=device), torch.zeros(8, device=device)
        stall(device, _STALL_S)
        long.fill_(1)
        work = dist.all_reduce(long, async_op=True)
        seen["the host goes on"] = not work.is_completed()
        early = long[-1].clone()
        work.wait()
        seen["it follows the stream, which follows it after a wait"] = long[-1].item() == 4
        seen["and not before"] = early.item() == 1

        first = dist.all_reduce(long, async_op=True)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            dist.all_reduce(short)
        side.synchronize()
        seen["a communicator's calls keep their order"] = first.is_completed()
        first.wait()

        whole = torch.zeros(64 * MIB, device=device)
        work = dist.all_gather_into_tensor(
            whole, torch.ones(16 * MIB, device=device), async_op=True
        )
        _ = [torch.zeros(16 * MIB, device=device) for _ in range(4)]
        work.wait()
        seen["an input is not reused early"] = whole.min().item() > 0.5
    return seen


def test_it_has_nccls_stream_order(on_gpu):
    assert [
        name for name, holds in run_emulated(_order, PLAN, device="cuda").items() if not holds
    ] == []


def _graph(device):
    tensor, graph = torch.ones(16 * MIB, device=device), torch.cuda.CUDAGraph()

    def step():
        dist.all_reduce(tensor, async_op=True).wait()
        dist.all_reduce(tensor)
        tensor.div_(8)

    step()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    step()
    return tensor[-1].item(), _timed_ms(device, graph.replay)


def test_it_survives_a_cuda_graph(on_gpu):
    value, time_ms = run_emulated(_graph, PLAN, device="cuda")
    assert value == 8, "two steps and one replay each double it"
    assert time_ms == pytest.approx(2 * all_reduce_ms(64 * MIB), rel=0.15)


def _gemm_times(device):
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    tensor, beside = torch.zeros(128 * MIB, device=device), []
    alone = _timed_ms(device, lambda: matrix @ matrix)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(6):
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(4)]
        stall(device, 0.001)  # The collective takes its SMs first.
        start.record()
        matrix @ matrix
        end.record()
        works[-1].wait()
        torch.cuda.synchronize()
        beside.append(start.elapsed_time(end))
    return alone, median(beside[1:]), torch.cuda.get_device_properties(device).multi_processor_count


def test_a_gemm_beside_it_slows_as_it_does_beside_nccl(on_gpu, note):
    """By at least the share of SMs that is held. A second wave of blocks can double it."""
    alone, beside, sms = run_emulated(_gemm_times, PLAN, device="cuda")
    note(f"{alone:.2f} ms alone, and {beside:.2f} beside 24 blocks on {sms} SMs")
    assert 1 + 0.5 * 24 / sms < beside / alone < 2.5


def test_record_and_the_commands(request, capture_once, installed):
    def make(folder):
        flags = ["--cuda"] * (request.getfixturevalue("device") == "cuda")
        options = ["--out", folder, "--steps=2", "--emulate=512", "--link=h100+ib400"]
        job = [sys.executable, ROOT / "examples/fsdp_train.py", *flags]
        subprocess.run(
            [sys.executable, "-m", "overlaptrace", "record", *options, "--", *job], check=True
        )

    folder = capture_once("emulated/record", make)
    rows = overlaptrace.load(folder).intervals.filter(kind="comm")
    assert set(rows.select("collective", "group_size", "axis").rows()) == {
        ("all_gather", 512, "fsdp"),
        ("reduce_scatter", 512, "fsdp"),
    }
    assert set(rows["bytes"]) == {4 * 513 * 512}
    assert overlaptrace.predict(folder, link="0.1x").gain_ns < 0
