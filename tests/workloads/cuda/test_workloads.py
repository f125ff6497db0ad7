"""The CUDA branch of every workload, under the race checker."""

import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from reference_workloads.runtime import Stream
from reference_workloads.runtime.cuda_stream import CudaStream
from tests.workloads.cases import CASES
from tests.workloads.cuda import simulation
from tests.workloads.cuda.simulation import DEVICE, simulated_cuda
from tests.workloads.outcomes import build, largest_error, run_steps
from tests.workloads.ranks import run_on_ranks
from tests.workloads.variants import VARIANTS

pytestmark = pytest.mark.slow


def _against_the_cpu(cpu, case, variant):
    with simulated_cuda() as checker:
        outcome = run_steps(case, variant, DEVICE)
    error, _ = largest_error(outcome, run_steps(case, variant, cpu))
    return checker.races, checker.reuses, error


def assert_sound(case, variant, ranks):
    for races, reuses, error in run_on_ranks(_against_the_cpu, ranks, case, variant):
        assert races == set()
        assert reuses == set()
        assert error <= case.tolerance


@pytest.mark.parametrize(("case", "variant"), VARIANTS)
def test_no_race_no_early_reuse_and_the_results_of_the_cpu(case, variant):
    assert_sound(case, variant, 2)


@pytest.mark.parametrize(
    ("name", "number", "variant"),
    [
        ("pipeline", 0, "serial"),
        ("pipeline", 0, "reordered"),
        ("overlapped-linear", 0, "overlapped"),
        ("overlapped-linear", 1, "overlapped"),
        ("mxfp8-linear", 0, "overlapped"),
    ],
)
def test_pipelines_and_rings_of_four_ranks(name, number, variant):
    assert_sound(CASES[name][number], variant, 4)


def _without_calls_from(caller, owner, method):
    """Make `owner.method` do nothing when the function with the qualified name `caller` asks."""
    real = getattr(owner, method)

    def replacement(*args):
        frame = sys._getframe(1)
        if frame.f_code is Stream.wait_stream.__code__:
            frame = frame.f_back
        if frame.f_code.co_qualname != caller:
            real(*args)

    return mock.patch.object(owner, method, replacement)


def _one_step_without(_, case, variant, method, caller):
    owner = {"wait": CudaStream, "synchronize": simulation.Event, "record_stream": torch.Tensor}
    with ExitStack() as stack:
        checker = stack.enter_context(simulated_cuda())
        stack.enter_context(_without_calls_from(caller, owner[method], method))
        stack.enter_context(build(case, variant, DEVICE))()
    return checker.races, checker.reuses


def findings_without(name, variant, method, caller):
    ranks = 4 if name == "pipeline" else 2
    found = run_on_ranks(_one_step_without, ranks, CASES[name][0], variant, method, caller)
    races, reuses = (set().union(*of_one_kind) for of_one_kind in zip(*found, strict=True))
    return races, reuses


@pytest.mark.parametrize(
    ("name", "variant", "caller"),
    [
        ("mtp-1f1b", "reordered", "Node._in_turn"),
        ("mtp-1f1b", "reordered", "SplitSizes.exchange"),
        ("pipeline", "reordered", "Channel._send"),
        ("pipeline", "reordered", "Trainer._start_backward"),
        ("overlapped-linear", "overlapped", "TensorParallelGroup.fork"),
        ("overlapped-linear", "overlapped", "TensorParallelGroup.join"),
        ("overlapped-linear", "overlapped", "_ring_gather"),
        ("overlapped-linear", "overlapped", "_pipeline_scatter"),
        ("overlapped-linear", "baseline", "ColumnPasses._start_sum"),
        ("mxfp8-linear", "overlapped", "RowPasses._dgrad_and_second_gather"),
        ("layernorm-sm-margin", "margin", "ValidationPass.__call__"),
        ("layernorm-sm-margin", "margin", "ValidationPass._gather"),
    ],
)
def test_a_wait_taken_out_is_a_race(name, variant, caller):
    races, _ = findings_without(name, variant, "wait", caller)
    assert races


def test_the_hosts_wait_for_the_token_counts_taken_out_is_a_race():
    races, _ = findings_without("mtp-1f1b", "reordered", "synchronize", "SplitSizes.read")
    assert races == {"a read on the host reads what stream 1 may still be writing"}


def test_record_stream_taken_out_is_an_early_reuse():
    caller = "CudaStream._keep_alive"
    races, reuses = findings_without("mtp-1f1b", "reordered", "record_stream", caller)
    assert reuses
    assert not races
