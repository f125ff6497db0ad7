"""NCCL needs one order of launches on all ranks, whatever the streams and communicators.

A job has that order if it finishes when each transfer holds the host until its peers take part.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reference_workloads.layernorm_sm_margin.slots import Slots
from reference_workloads.mtp_1f1b import pipeline
from reference_workloads.runtime import Runtime
from reference_workloads.runtime.cpu_stream import CpuStream
from tests.workloads.cases import FOUR_RANKS, TWO_RANKS
from tests.workloads.outcomes import build, workload_of
from tests.workloads.ranks import RankError, run_on_ranks

pytestmark = pytest.mark.slow

(PIPELINE,) = FOUR_RANKS["pipeline"]


@contextmanager
def in_host_order():
    real = CpuStream.enqueue

    def enqueue(stream, task):
        handle = real(stream, task)
        handle.result()
        return handle

    # The CPU's model of SMs grants them in an order of its own, and CUDA runs do not use it.
    with (
        mock.patch.object(CpuStream, "enqueue", enqueue),
        mock.patch.object(Slots, "claim", return_value=nullcontext()),
    ):
        yield


def _two_steps_in_host_order(device, case):
    finished = []
    for variant in workload_of(case).variants:
        with in_host_order(), build(case, variant, device) as step:
            step()
            step()
        finished.append(variant)
    return finished


def assert_finishes(case, ranks):
    finished = run_on_ranks(_two_steps_in_host_order, ranks, case)
    assert finished == [list(workload_of(case).variants)] * ranks


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", TWO_RANKS)
def test_every_workload_finishes(name, ranks):
    for case in TWO_RANKS[name]:
        assert_finishes(case, ranks)


@pytest.mark.parametrize(
    ("stages", "chunks", "micro_batches"), [(2, 1, 5), (2, 2, 4), (4, 1, 5), (4, 2, 4)]
)
def test_every_pipeline_finishes(stages, chunks, micro_batches):
    settings = {
        **PIPELINE.settings,
        "pipeline_stages": stages,
        "virtual_stages": chunks,
        "layers": stages * chunks - 1,
        "micro_batches": micro_batches,
    }
    assert_finishes(replace(PIPELINE, settings=settings), 2 * stages)


def _both_send_first(device):
    with in_host_order(), Runtime(device) as runtime:
        edges = [runtime.communicator(runtime.stream(name)) for name in ("there", "back")]
        peer = 1 - runtime.rank
        edges[runtime.rank].send(torch.ones(1), peer)
        edges[peer].recv(torch.empty(1), peer)


def test_neighbours_that_both_send_first_do_not_finish():
    run_on_ranks(str, 2)  # So that the time limit does not count the start of the ranks.
    with pytest.raises(RankError, match=r"ranks \[0, 1\] took over"):
        run_on_ranks(_both_send_first, 2, timeout=2)


@given(st.integers(2, 33), st.sampled_from([1, -1]))
def test_a_ring_of_any_size_completes_its_exchange_in_three_rounds(stages, way):
    """Each queue holds the senders of a stage's two transfers, in its order of launches."""
    queues = []
    for stage in range(stages):
        source = (stage - way) % stages
        queues.append([stage, source] if pipeline.sends_first(stage, source) else [source, stage])
    for _ in range(3):
        ends = {
            sender: (queues[sender], queues[(sender + way) % stages]) for sender in range(stages)
        }
        ready = [pair for sender, pair in ends.items() if all(end[:1] == [sender] for end in pair)]
        for pair in ready:
            for end in pair:
                end.pop(0)
    assert not any(queues)
