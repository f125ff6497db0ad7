"""The reading of dependencies itself, on schedules small enough to judge by eye."""

import pytest

from tests.workloads.dependencies import are_unordered, vector_clocks


def program(*entries):
    """The ranges of a transfer with id 1 on `side`, then `entries`, then a GEMM with id 9."""
    queued = ["comm:all_gather id=1 stream=side", *entries, "compute:gemm id=9 stream=main"]
    host = [name if "sync" in name else f"stream:launch {name.split()[1]}" for name in queued]
    return host + [name for name in queued if "sync" not in name]


@pytest.mark.parametrize(
    ("entries", "unordered"),
    [
        ([], True),
        (["stream:wait id=2 stream=main on=1"], False),
        (["stream:sync on=1"], False),
        (["stream:wait id=2 stream=third on=1"], True),
        (["stream:wait id=2 stream=third on=1", "stream:wait id=3 stream=main on=2"], False),
        (["compute:norm id=2 stream=main", "stream:wait id=3 stream=side on=2"], True),
        (["compute:cast id=2 stream=side", "stream:wait id=3 stream=main on=2"], False),
    ],
)
def test_a_gemm_may_run_beside_a_transfer_unless_a_chain_of_waits_orders_them(entries, unordered):
    clocks = vector_clocks(program(*entries))
    assert are_unordered(clocks, 1, 9) == are_unordered(clocks, 9, 1) == unordered
