"""Queues, CUDA graphs, gathers between steps and rings, on jobs that are worked out by hand."""

import pytest

import overlaptrace
from overlaptrace import InputError
from tests.graph.programs import MB, gain, kernel, ms, reducing
from tests.simulator.training import GEMM

pytestmark = pytest.mark.slow
COPIED_IN_A_MS = 20 * MB


def offloading(host, world):
    """17 ms: three times a copy of 3 and a gather of 2 on one stream, each before a layer of 2."""
    for _ in range(3):
        with host.on_stream(20):
            host.copy("HtoD", 3 * COPIED_IN_A_MS)
            world.collective("all_gather", 4 * MB)
            gathered = host.record()
        host.wait(gathered)
        kernel(host, "layer", 2)


def downloading(host, world):
    """15 ms: three times a reduction of 2 and its copy to the host of 3, on one stream."""
    with host.on_stream(20):
        for _ in range(3):
            world.collective("reduce_scatter", 4 * MB)
            host.copy("DtoH", 3 * COPIED_IN_A_MS)


def sharing(host, world):
    """12 ms: a gather of 2 queues behind another stream's reduction of 6, before a layer of 4."""
    with host.on_stream(20):
        world.collective("reduce_scatter", 12 * MB)
    with host.on_stream(24):
        world.collective("all_gather", 4 * MB)
        gathered = host.record()
    host.wait(gathered)
    kernel(host, "layer", 4)


class TestOwnQueue:
    @pytest.mark.parametrize("waits", ["recorded", "none"])
    def test_a_gather_still_waits_for_its_own_copy(self, traced, waits):
        # The last copy ends at 9, its gather at 11 and its layer at 13.
        assert gain(traced(offloading, waits=waits), own_queue="HtoD") == ms(17 - 13)

    def test_a_copy_to_the_host_still_waits_for_its_reduction(self, traced):
        assert gain(traced(downloading), own_queue="DtoH") == ms(15 - (2 + 9))

    def test_a_second_communicator_is_a_bound(self, traced):
        result = overlaptrace.predict(traced(sharing), own_queue="reduce_scatter")
        assert (result.gain_ns, result.gain_is_bound) == (ms(12 - 6), True)

    def test_kernels_are_refused(self, traced):
        with pytest.raises(InputError, match="no collective or copy"):
            gain(traced(sharing), own_queue="layer")


def test_serializing_loses_what_was_hidden(traced):
    assert gain(traced(reducing), serialize="all_reduce") == ms(-3)


def dispatching(host, _):
    """12 ms: 2 in a loader, 4 of other work, and 6 to dispatch 30 kernels that take 0.02 each."""
    with host.range("DataLoader"):
        host.work(2000)
    for number in range(31):
        host.work(4000 if number == 0 else 200)
        kernel(host, "small", 0.02)


def replaying(host, _):
    host.work(200)
    with host.graph():
        for _ in range(30):
            kernel(host, "small", 0.02)


class TestCudaGraphs:
    def test_only_dispatch_goes(self, traced):
        graph = traced(dispatching)
        result = overlaptrace.predict(graph, cuda_graphs=True, unprofiled_step=graph.base_step_ns)
        assert result.gain_ns == ms(6 - 30 * 0.021, within=0.2)

    def test_an_unknown_profiler_is_given_some_of_the_time(self, traced):
        result = overlaptrace.predict(traced(dispatching), cuda_graphs=True)
        # Each launch is three events of 0 to 4 µs.
        assert result.gain_ns == ms(6 - 30 * 0.021 - 30 * 3 * 0.002, within=0.08)
        assert "leaves out half" in " ".join(result.assumptions)

    def test_graphs_are_not_made_twice(self, traced):
        with pytest.raises(InputError, match="in graphs already"):
            gain(traced(replaying), cuda_graphs=True)


def gathering_last(host, world):
    """28 ms: 8 forward GEMMs of 1, 8 backward ones of 2, and a gather of 4 for the next step."""
    for name, time_ms in (("forward", 1), ("backward", 2)):
        with host.range(name):
            for _ in range(8):
                kernel(host, GEMM, time_ms)
    world.collective("all_gather", 8 * MB)


@pytest.mark.parametrize(("link_gb_s", "gain_ms"), [(1, 4 - 0.5), (0.25, 16 - (16 + 1 - 8))])
def test_weights_gathered_between_steps_arrive_during_the_forward_pass(traced, link_gb_s, gain_ms):
    """The first eighth stays exposed. On a slow link, only the last GEMM follows the last one."""
    graph = traced(gathering_last, link_gb_s=link_gb_s)
    assert gain(graph, prefetch="all_gather") == ms(gain_ms)


def causal_ring(host, world):
    """Rank r has r + 1 blocks of 4 ms, one beside each exchange of 1 ms and one after them."""
    after, before = (host.rank + 1) % 4, (host.rank - 1) % 4
    for hop in range(4):
        done = hop < 3 and world.batch([("send", after, MB), ("recv", before, MB)])
        if hop <= host.rank:
            kernel(host, "flash_fwd_kernel", 4)
        if done:
            host.wait(done)
    world.collective("all_reduce", 4)


def test_a_ring_is_matched_and_its_blocks_are_shared_out(traced):
    graph = traced(causal_ring, ranks=4)
    assert graph.graph.matching.calls["unmatched"].null_count() == graph.graph.matching.calls.height
    # The mean rank has two and a half blocks.
    assert gain(graph, fix_straggler=3) == ms(16 - 10, within=0.2)
