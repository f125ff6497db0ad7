"""The race checker itself, on programs small enough to judge by eye."""

import pytest
import torch

from tests.workloads.cuda.simulation import DEVICE, simulated_cuda


@pytest.fixture
def checker():
    with simulated_cuda() as checker:
        yield checker


def side_stream():
    side = torch.cuda.Stream()
    side.wait_event(torch.cuda.current_stream().record_event())
    return side


@pytest.mark.slow
def test_a_wait_covers_only_what_came_before_its_event(checker):
    early = torch.ones(4, device=DEVICE)
    side = side_stream()
    late = torch.ones(4, device=DEVICE)
    with torch.cuda.stream(side):
        early.sum()
        assert not checker.races
        late.sum()
    assert checker.races == {"sum on stream 1 reads what stream 0 may still be writing"}


def test_two_reads_do_not_race_but_a_write_after_a_read_does(checker):
    tensor = torch.ones(4, device=DEVICE)
    with torch.cuda.stream(side_stream()):
        tensor.sum()
    tensor.sum()
    assert not checker.races
    tensor.zero_()
    assert checker.races == {"zero_ on stream 0 writes what stream 1 may still be reading"}


def test_interleaved_columns_do_not_race_but_a_row_across_them_does(checker):
    matrix = torch.empty(4, 4, device=DEVICE)
    with torch.cuda.stream(side_stream()):
        matrix[:, ::2].fill_(1)
    matrix[:, 1::2].fill_(2)
    assert not checker.races
    matrix[3].fill_(3)
    assert checker.races


def test_order_carries_through_a_third_stream_and_through_the_host(checker):
    tensor, second, third = torch.ones(4, device=DEVICE), side_stream(), torch.cuda.Stream()
    third.wait_event(second.record_event())
    with torch.cuda.stream(third):
        tensor.add_(1)
    third.synchronize()
    tensor.add_(1)
    assert not checker.races


def test_new_memory_may_still_be_in_use_on_the_stream_that_allocated_it(checker):
    side = side_stream()
    torch.ones(4, device=DEVICE).sum()
    buffer = torch.empty(4, device=DEVICE)
    with torch.cuda.stream(side):
        buffer.zero_()
    assert checker.races


@pytest.mark.parametrize("waits", [False, True])
def test_the_host_must_wait_for_a_copy_that_does_not_block(checker, waits):
    copy = torch.ones(4, device=DEVICE).to("cpu", non_blocking=True)
    if waits:
        torch.cuda.current_stream().synchronize()
    copy.tolist()
    assert bool(checker.races) != waits


@pytest.mark.parametrize("protection", ["none", "record_stream", "join"])
def test_a_tensor_that_is_freed_under_another_stream_needs_protection(checker, protection):
    tensor, side = torch.ones(4, device=DEVICE), side_stream()
    with torch.cuda.stream(side):
        tensor.sum()
    if protection == "record_stream":
        tensor.record_stream(side)
    if protection == "join":
        torch.cuda.current_stream().wait_event(side.record_event())
    del tensor
    assert bool(checker.reuses) == (protection == "none")
