"""The checks fail when they should, and their CUDA code runs under the race checker."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gpu_check import commands
from gpu_check.cases import CASES
from gpu_check.jobs import collectives, numerics, sm_margin, streams
from gpu_check.jobs.job import Job, network_variables
from gpu_check.recorder import saved_traces
from gpu_check.results import CheckError
from overlaptrace.profiling.in_job.report import Report, append_report
from reference_workloads.layernorm_sm_margin import torch_backend
from reference_workloads.layernorm_sm_margin.norm import LayerNorm, RMSNorm
from reference_workloads.runtime import Communicator, Stream
from tests.workloads.cuda.simulation import DEVICE, simulated_cuda
from tests.workloads.ranks import run_on_ranks

pytestmark = pytest.mark.slow

MS = 1_000_000


def test_a_driver_that_is_too_old_is_the_reason_given(monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("driver\ntoo old")))
    with pytest.raises(CheckError, match="driver too old"):
        Job("cuda", tmp_path, tmp_path)


def test_only_ranks_that_share_a_gpu_pose_as_different_hosts():
    assert len({network_variables(rank, True)["NCCL_HOSTID"] for rank in range(4)}) == 4
    assert "NCCL_HOSTID" not in network_variables(0, False)


def _collectives_on_cuda(device):
    with simulated_cuda() as checker:
        count = collectives.check_collectives(DEVICE)
    return count, checker.races, checker.reuses


def test_the_collectives_check_passes_on_the_cuda_branch():
    assert run_on_ranks(_collectives_on_cuda, 2) == [(8, set(), set()), (7, set(), set())]


def _collectives_that_do_not_sum(device):
    with (
        mock.patch.object(Communicator, "_sum_own_rows", side_effect=lambda full: full[:1]),
        pytest.raises(CheckError) as caught,
    ):
        collectives.check_collectives(device)
    return str(caught.value)


def test_the_collectives_check_names_a_wrong_result():
    assert run_on_ranks(_collectives_that_do_not_sum, 2) == [
        "reduce_scatter gave rank 0 wrong values",
        "reduce_scatter gave rank 1 wrong values",
    ]


def test_the_streams_check_finds_a_wait_that_does_nothing(monkeypatch):
    def stall(seconds):
        """Long enough on any machine: until the other stream has read."""
        assert has_read.wait(60)

    def mean(tensor):
        result = tensor.mean()
        has_read.set()
        return result

    has_read = threading.Event()
    monkeypatch.setattr(torch, "mean", mean)
    monkeypatch.setattr(Stream, "wait_stream", lambda stream, other: None)
    with pytest.raises(CheckError, match="ran ahead of the event"):
        streams.main(SimpleNamespace(device=torch.device("cpu"), stall=stall))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"y": torch.tensor([3.0, 4.05])}, r"second: 'y' differs from the CPU's by 0\.01 of"),
        ({"y": torch.tensor([3.0, torch.nan])}, "second: 'y' differs from the CPU's by inf"),
        ({}, "second: 'y' differs from the CPU's by inf"),
    ],
)
def test_numerics_name_the_variant_and_tensor_that_differ(wrong, message):
    (case,) = CASES["mtp-1f1b"]
    expected = {"y": torch.tensor([3.0, 4.0])}
    close = {"y": torch.tensor([3.0, 4.001])}
    assert "within 0.0002" in numerics.compare(case, {"first": close}, expected)
    with pytest.raises(CheckError, match=message):
        numerics.compare(case, {"first": close, "second": wrong}, expected)


@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm])
def test_the_norm_check_finds_a_block_whose_sum_is_lost(kind, monkeypatch):
    sm_margin.check_values(kind(40))
    monkeypatch.setattr(torch_backend, "_sum_by_block", lambda values, grid: values[4:].sum(0))
    with pytest.raises(CheckError, match="dgamma is off"):
        sm_margin.check_values(kind(40))


def test_the_timing_of_the_margin_has_no_race_of_its_own(monkeypatch):
    monkeypatch.setattr(sm_margin, "_HIDDEN", 8)
    job = SimpleNamespace(device=DEVICE, stall=lambda seconds: None)
    with simulated_cuda() as checker:
        # The simulation runs one kernel after the other, so the second ends later.
        assert sm_margin.second_kernel_end(job, 33, 33, rows=16) > 1
    assert (checker.races, checker.reuses) == (set(), set())


def test_a_margin_must_make_the_difference():
    assert "95 % of a norm with no margin, and at 12 %" in sm_margin.judge_margin(0.95, 0.12, 33)
    with pytest.raises(CheckError, match="does not fill the device"):
        sm_margin.judge_margin(0.12, 0.12, 33)
    with pytest.raises(CheckError, match="leaves no room"):
        sm_margin.judge_margin(0.95, 0.95, 33)


def judge(replayed_ms, predicted_ms):
    prediction = {
        "replayed_step_ns": replayed_ms * MS,
        "predicted_step_ns": predicted_ms * MS,
        "gain_ns": (replayed_ms - predicted_ms) * MS,
        "gain_range_ns": [-6 * MS, 0],
    }
    return commands.judge_prediction(prediction, before_ns=18 * MS, after_ns=22 * MS)


def test_a_prediction_close_to_the_rerun_passes():
    assert judge(18.1, 22.4) == (
        "step 18.00 to 22.00 ms; predicted 18.10 to 22.40, with a gain between -6.00 and +0.00"
    )


@pytest.mark.parametrize(
    ("replayed_ms", "predicted_ms", "message"),
    [(18, 24, "the gain"), (18, 18, "the gain"), (18, 14, "the gain"), (16, 20, "the replay")],
)
def test_a_prediction_that_misses_the_rerun_fails(replayed_ms, predicted_ms, message):
    with pytest.raises(CheckError, match=message):
        judge(replayed_ms, predicted_ms)


def test_the_recorders_own_reason_is_passed_on(tmp_path):
    append_report(tmp_path, Report(pid=1, rank=0, files=("rank-0.json",)))
    with pytest.raises(CheckError, match="1 of 2 ranks saved a trace"):
        saved_traces(tmp_path, 2)
    append_report(tmp_path, Report(pid=2, rank=1))
    append_report(tmp_path, Report(pid=2, rank=1, problem="CUPTI did not start"))
    with pytest.raises(CheckError, match="rank 1: CUPTI did not start"):
        saved_traces(tmp_path, 2)
