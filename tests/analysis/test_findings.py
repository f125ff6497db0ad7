"""Each rule on a small GPU timeline with real kernel names, and on near misses."""

import pytest

import overlaptrace
from tests.traces import (
    ADAM,
    ADD,
    ALL_GATHER,
    ALL_REDUCE,
    COMM,
    COMPUTE,
    GEMM,
    NORM,
    REDUCE_SCATTER,
    SEND_RECV,
    Builder,
    message,
)

pytestmark = pytest.mark.slow

CAST = "void transformer_engine::cast_mxfp8_2D_kernel<false, true>(CUtensorMap)"
ATTENTION = "void flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<cutlass::bfloat16_t>(Params)"
PEER_COPY = "Memcpy PtoP (Device -> Device)"
MB = 1_000_000


@pytest.fixture
def stake(tmp_path):
    """Microseconds at stake in a finding; 0 if it is absent."""

    def find(builder, code):
        findings = overlaptrace.explain(builder.write(tmp_path / "t.json")).findings
        return sum(each.at_stake_ns for each in findings if each.code == code) // 1000

    return find


def test_blocking_collective_next_to_a_gemm(stake):
    code = "blocking_tp_collective"
    gather = Builder().kernel(ALL_GATHER, 0, 200).kernel(GEMM, 202, 700)
    scatter = Builder().kernel(GEMM, 0, 150).kernel(REDUCE_SCATTER, 152, 352)
    assert stake(gather, code) == 200
    assert stake(scatter, code) == 200


@pytest.mark.parametrize(
    "builder",
    [
        Builder().kernel(ALL_GATHER, 0, 200).kernel(GEMM, 50, 700),
        Builder().kernel(ALL_GATHER, 0, 200).kernel(ATTENTION, 202, 700),
        Builder().kernel(ALL_GATHER, 0, 200).kernel(GEMM, 900, 1400),
        Builder().kernel(REDUCE_SCATTER, 0, 200).kernel(GEMM, 202, 700),
        Builder()
        .kernel(GEMM, 0, 100)
        .kernel(GEMM, 100, 200)
        .kernel(REDUCE_SCATTER, 100, 190)
        .kernel(REDUCE_SCATTER, 200, 290),
    ],
    ids=["overlapped", "no gemm", "far away", "wrong side", "last chunk of a pipeline"],
)
def test_not_a_blocking_collective(stake, builder):
    assert stake(builder, "blocking_tp_collective") == 0


def ring_dgrad_then_wgrad(gather_start, size=4 * MB):
    builder = Builder()
    for chunk in range(4):
        builder.kernel(GEMM, 100 * chunk, 100 * chunk + 100)
    for hop in range(3):
        builder.kernel(
            PEER_COPY, 60 * hop, 60 * hop + 60, stream=21, cat="gpu_memcpy", args={"bytes": MB}
        )
    builder.kernel(CAST, gather_start - 10, gather_start, stream=21)
    builder.kernel(ALL_GATHER, gather_start, gather_start + 180, args=message("allgather", size, 4))
    wgrad_start = max(400, gather_start + 180)
    return builder.kernel(GEMM, wgrad_start, wgrad_start + 400)


def test_second_gather_between_dgrad_and_wgrad(stake):
    code = "gather_between_dgrad_and_wgrad"
    assert stake(ring_dgrad_then_wgrad(410), code) == 180
    assert stake(ring_dgrad_then_wgrad(410), "blocking_tp_collective") == 0
    assert stake(ring_dgrad_then_wgrad(240), code) == 0
    assert stake(ring_dgrad_then_wgrad(410, size=MB // 8), code) == 0


def test_a_second_gather_in_step_after_step(stake):
    builder = Builder()
    for step in range(3):
        builder.step(step, 1200 * step, 1200 * step + 1200)
        for start in (1200 * step, 1200 * step + 600):
            builder.kernel(ALL_GATHER, start, start + 200).kernel(GEMM, start + 200, start + 600)
    assert stake(builder, "gather_between_dgrad_and_wgrad") == 600


def test_one_late_gather_among_prefetched_ones_is_not_a_second_gather(stake):
    builder = Builder().kernel(GEMM, 0, 400).kernel(ALL_GATHER, 200, 400).kernel(GEMM, 400, 800)
    builder.kernel(ALL_GATHER, 800, 1000).kernel(GEMM, 1000, 1400)
    builder.kernel(ALL_GATHER, 1200, 1400).kernel(GEMM, 1400, 1800)
    assert stake(builder, "gather_between_dgrad_and_wgrad") == 0


def test_weights_fetched_layer_by_layer_are_not_a_second_gather(stake):
    builder = Builder()
    for start in range(0, 2400, 600):
        builder.kernel(ALL_GATHER, start, start + 200).kernel(GEMM, start + 200, start + 600)
    assert stake(builder, "gather_between_dgrad_and_wgrad") == 0
    assert stake(builder, "blocking_tp_collective") == 800


@pytest.mark.parametrize(("sent", "expected"), [(2 * MB, 300), (8 * MB, 0), (MB, 0)])
def test_all_reduce_then_all_to_all_of_one_share(stake, sent, expected):
    builder = Builder().kernel(ALL_REDUCE, 0, 300, args=message("allreduce", 8 * MB, 4))
    builder.kernel(ALL_GATHER, 305, 310, args=message("allgather", 64, 4))
    builder.kernel(SEND_RECV, 320, 400, args=message("all_to_all", sent, 4))
    assert stake(builder, "all_reduce_then_all_to_all") == expected


@pytest.mark.parametrize(
    ("grid", "gather_launch", "gather_start", "expected"),
    [
        (924, -20, 301, 200),
        (812, -20, 301, 0),
        (924, -20, 30, 0),
        (924, -5, 301, 0),
        (924, 295, 301, 0),
    ],
    ids=["held back", "with a margin", "ran beside it", "may read its output", "launched late"],
)
def test_kernel_that_fills_the_device(stake, grid, gather_launch, gather_start, expected):
    builder = Builder().kernel(NORM, 0, 300, grid=grid, launch=-10)
    builder.kernel(ALL_GATHER, gather_start, gather_start + 200, launch=gather_launch)
    assert stake(builder.kernel(GEMM, 505, 900, launch=0), "kernel_fills_device") == expected


@pytest.mark.parametrize(
    ("producer_end", "grid", "expected"),
    [(-50, 924, 200), (-50, 8192, 200), (-50, 812, 0), (300, 924, 0)],
    ids=["persistent", "many blocks", "with a margin", "waited for another stream"],
)
def test_recorded_waits_say_when_the_collective_was_ready(stake, producer_end, grid, expected):
    builder = Builder().kernel(SEND_RECV, -90, producer_end, stream=21, launch=-99)
    builder.kernel(NORM, 0, 300, grid=grid, launch=-10).wait(COMM, on=21)
    builder.kernel(ALL_GATHER, 301, 501, launch=-5).kernel(GEMM, 505, 900, launch=0)
    assert stake(builder, "kernel_fills_device") == expected


def combine_then(*, interrupts=True, small=10, large=500, launch=-5):
    """A backward GEMM, a norm that waits for a token exchange, and backward attention."""
    builder = Builder().kernel(GEMM, -20, 0, launch=-25).range("backward", -26, -24)
    builder.kernel(SEND_RECV, 0, 300, launch=-20, args=message("all_to_all", MB))
    builder.kernel(NORM, 301, 301 + small, launch=-10)
    builder.range("forward" if interrupts else "backward", -11, -9).range(
        "attention backward", launch - 1, launch + 1
    )
    return builder.kernel(ATTENTION, 302 + small, 302 + small + large, launch=launch)


def test_small_kernel_of_one_pass_that_holds_up_the_other(stake):
    code = "small_kernel_blocks_queue"
    assert stake(combine_then(), code) == 300
    assert stake(combine_then(small=280), code) == 0
    assert stake(combine_then(large=30), code) == 0
    assert stake(combine_then(launch=305), code) == 0
    # Exchange, norm, large kernel is any pipeline stage or expert layer, where each needs the last.
    assert stake(combine_then(interrupts=False), code) == 0


@pytest.mark.parametrize(("ready", "expected"), [(-50, 300), (290, 0)])
def test_recorded_waits_show_whether_a_second_chain_was_ready(stake, ready, expected):
    builder = Builder().kernel(SEND_RECV, ready - 5, ready, stream=21, launch=-99)
    builder.kernel(ALL_REDUCE, 0, 300, launch=-20).wait(COMPUTE, on=COMM)
    builder.kernel(NORM, 301, 311, launch=-10).wait(COMPUTE, on=21)
    builder.kernel(ATTENTION, 312, 812, launch=-5)
    assert stake(builder, "small_kernel_blocks_queue") == expected


def test_all_reduces_between_the_gemms_of_every_layer_are_not_gradients(stake):
    builder = Builder().step(1, -10, 0)
    for start in range(0, 2000, 500):
        builder.kernel(GEMM, start, start + 300, launch=-5)
        builder.kernel(
            ALL_REDUCE, start + 300, start + 500, launch=-5, args=message("allreduce", MB)
        )
    assert stake(builder, "blocking_all_reduce") == 600
    assert stake(builder, "late_gradient_all_reduce") == 0


def test_one_all_reduce_after_each_backward_pass_is_no_layers(stake):
    builder = Builder().step(1, -100, 0)
    for batch in range(4):
        start, host = 800 * batch, 20 * batch - 95
        builder.range("forward", host, host + 3).kernel(GEMM, start, start + 300, launch=host + 1)
        builder.range("backward", host + 4, host + 7)
        builder.kernel(GEMM, start + 300, start + 600, launch=host + 5)
        gradients = message("allreduce", MB)
        builder.kernel(ALL_REDUCE, start + 600, start + 800, launch=host + 9, args=gradients)
    builder.kernel(ADAM, 3200, 3250, launch=-5)
    assert stake(builder, "blocking_all_reduce") == 0
    assert stake(builder, "redundant_reductions") == 600


def test_a_reduce_scatter_before_the_optimiser_carries_gradients(stake):
    builder = Builder().kernel(GEMM, 0, 500).kernel(REDUCE_SCATTER, 500, 900).kernel(ADAM, 900, 950)
    assert stake(builder, "late_gradient_all_reduce") == 400
    assert stake(builder, "blocking_tp_collective") == 0


@pytest.mark.parametrize(("count", "sizes", "expected"), [(60, 3, 600), (60, 1, 0), (20, 3, 0)])
def test_an_all_reduce_for_each_parameter(stake, count, sizes, expected):
    builder = Builder()
    for call in range(count):
        arguments = message("allreduce", 1000 * (1 + call % sizes))
        builder.kernel(ALL_REDUCE, 20 * call, 20 * call + 10, args=arguments)
    assert stake(builder, "unbucketed_gradients") == expected


@pytest.mark.parametrize(
    ("size", "following", "expected"), [(25 * MB, ADAM, 400), (4, ADAM, 0), (25 * MB, GEMM, 0)]
)
def test_gradients_reduced_after_the_backward_pass(stake, size, following, expected):
    builder = Builder().step(1, -10, 0).kernel(GEMM, 0, 500, launch=-9)
    builder.kernel(ALL_REDUCE, 400, 900, launch=-8, args=message("allreduce", size))
    builder.kernel(ADD, 900, 905, launch=-7).kernel(following, 905, 1000, launch=-6)
    assert stake(builder, "late_gradient_all_reduce") == expected


def test_host_that_falls_behind(stake):
    def timeline(every):
        builder = Builder()
        for launch in range(0, 20 * every, every):
            start = max(launch, 30 * launch // every)
            builder.kernel(ADD, start + 5, start + 34, launch=launch)
        return builder

    assert stake(timeline(100), "host_bound") == 19 * 71
    assert stake(timeline(10), "host_bound") == 0


def test_a_finding_that_gains_nothing_comes_last_and_names_the_limit(tmp_path):
    builder = Builder().step(1, -10, 0).kernel(SEND_RECV, 0, 5000, stream=21, launch=-9)
    for start in range(0, 2000, 500):
        builder.kernel(GEMM, start, start + 300, launch=-5)
        builder.kernel(
            ALL_REDUCE, start + 300, start + 500, launch=-5, args=message("allreduce", MB)
        )
    last = overlaptrace.explain(builder.write(tmp_path / "t.json")).findings[-1]
    assert (last.code, last.predicted_gain_ns) == ("blocking_all_reduce", 0)
    assert last.limit.startswith("send_recv transfers")


@pytest.mark.parametrize(
    ("launches_meanwhile", "codes"), [(False, ["host_collective"]), (True, [])]
)
def test_a_gloo_call_is_a_stall_only_if_the_host_waits(tmp_path, launches_meanwhile, codes):
    builder = Builder()
    for step, start in enumerate(range(0, 30_000, 10_000)):
        builder.step(step, start, start + 10_000)
        builder.range("gloo:all_reduce", start + 10, start + 6000, thread=60)
        first = start + (20 if launches_meanwhile else 6020)
        for at in range(first, start + 9900, 50):
            builder.kernel(GEMM, at + 5, at + 45, launch=at)
    findings = overlaptrace.explain(builder.write(tmp_path / "t.json")).findings
    assert [each.code for each in findings if each.code != "host_bound"] == codes


def test_gaps_between_queued_kernels(stake):
    def timeline(gap):
        builder = Builder().kernel(ALL_REDUCE, 0, 5 * (20 + gap) - gap, launch=-9)
        for start in range(0, 5 * (20 + gap), 20 + gap):
            builder.kernel(ADD, start, start + 20, launch=-5)
        return builder

    assert stake(timeline(5), "kernel_gaps") == 4 * 5
    assert stake(timeline(50), "kernel_gaps") == 0


def test_a_finding_carries_its_evidence_and_says_that_it_is_a_candidate(tmp_path):
    builder = Builder(3, 8).step(9, -10, 0).kernel(ALL_GATHER, 0, 200, launch=-9)
    path = builder.kernel(GEMM, 202, 700, launch=-8).write(tmp_path / "t.json")
    (finding,) = overlaptrace.explain(path).findings
    assert finding.message.startswith("Candidate")
    (place,) = finding.evidence
    assert (place.rank, place.step, place.offset_ns) == (3, 9, 10_000)
    assert place.kernels == [ALL_GATHER, GEMM]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "slow_data_loading"),
        ("python:gc", "garbage_collection"),
        ("save_checkpoint", "checkpoint_stall"),
    ],
)
def test_a_device_that_idles_while_the_host_is_in_a_known_range(tmp_path, name, code):
    builder = Builder()
    for step, start in enumerate(range(0, 30_000, 10_000)):
        builder.step(step, start, start + 10_000).range(name, start + 10, start + 6000)
        builder.kernel(GEMM, start + 6020, start + 9990, launch=start + 6010)
    explanation = overlaptrace.explain(builder.write(tmp_path / "t.json"))
    (finding,) = explanation.findings
    assert (finding.code, finding.at_stake_per_step_ns) == (code, 5_990_000)
    assert explanation.idle[0].per_step_ns == 5_990_000


@pytest.mark.parametrize("function", [overlaptrace.analyze, overlaptrace.explain])
def test_a_notebook_shows_tables_in_which_names_stay_text(tmp_path, function):
    builder = Builder().kernel("<b>gemm", 0, 100).kernel(ALL_REDUCE, 100, 200)
    html = function(builder.range("<i>", -1, 300).write(tmp_path / "t.json"))._repr_html_()
    assert "<table" in html
    assert "100000" in html
    assert "<b>" not in html
    assert "<i>" not in html


def test_a_step_that_lies_wholly_under_earlier_work_is_not_host_bound(tmp_path):
    builder = Builder().kernel(ALL_REDUCE, 10, 1000, launch=0).step(1, 100, 300)
    builder.kernel(GEMM, 115, 120, launch=110).kernel(GEMM, 205, 210, launch=200)
    explanation = overlaptrace.explain(builder.write(tmp_path / "trace.json"))
    assert explanation.findings == []


def test_a_straggler_on_a_cpu_is_not_called_a_gpu(tmp_path):
    for rank, op_us in enumerate((10_000, 15_000)):
        trace = Builder(rank, 2, backend="gloo")
        for step in range(4):
            start = step * 31_000
            trace.step(step, start, start + 31_000).op("aten::mm", start, start + op_us)
            trace.op("aten::gelu", start + op_us, start + 2 * op_us)
            trace.range("gloo:all_reduce", start + 2 * op_us, start + 31_000, thread=60)
        trace.write(tmp_path / f"{rank}.json")
    (found,) = (each for each in overlaptrace.explain(tmp_path).findings if each.ranks == [1])
    assert "slower, by 50 %" in found.message
    assert "a slower core" in found.message
