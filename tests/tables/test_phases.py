"""The column `phase`."""

import pytest

import overlaptrace
from overlaptrace.tables.training.phases import phase_of_name
from tests.traces import ADAM, ADD, GEMM, SEND_RECV, Builder, message, rows_of

AUTOGRAD, LOADER = 60, 70
NODE = "autograd::engine::evaluate_function: MmBackward0"
F, B, OPT = "forward", "backward", "optimizer"


def launch(builder, *launches):
    """Each is a kernel's name, its time of launch and optionally its thread."""
    for name, time, *thread in launches:
        builder.kernel(name, time + 1, time + 2, launch=time, thread=next(iter(thread), None))
    return builder


def phases(builder, tmp_path):
    return rows_of(builder, tmp_path)["phase"].to_list()


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("## forward ##", F),
        ("DistributedDataParallel.forward", F),
        ("Forward 3", F),
        ("modelFwd", F),
        ("PP:0RECV_F2", F),
        ("PP:1I0", B),
        ("PP:12W3", B),
        ("FSDP::post_backward_reduce (layers.0)", B),
        ("DeepSpeedZeroOptimizer_Stage3.backward", B),
        ("Optimizer.step#ForwardAD.step", OPT),
        ("optimizer_step", OPT),
        ("Optimizer.zero_grad#SGD.zero_grad", None),
        ("forward_backward_pipelining", None),
        ("PP:(0F1;3B0)OVERLAP_F_B", None),
        ("PP:0UNSHARD", None),
        ("FeedForward", None),
        ("feed-forward sublayer", None),
        ("straightforward optimization", None),
    ],
)
def test_a_name_states_a_phase_only_with_a_whole_word(name, phase):
    assert phase_of_name(name) == phase


def test_a_loop_without_ranges_of_its_own(tmp_path):
    builder = Builder().step(1, 0, 100).op(NODE, 40, 55, AUTOGRAD)
    builder.range("Optimizer.step#Adam.step", 80, 90)
    launch(builder, (ADD, 5), (GEMM, 10), (ADD, 20), (GEMM, 45, AUTOGRAD), (ADD, 60, AUTOGRAD))
    launch(builder, (ADD, 70), (ADAM, 85), (GEMM, 95))
    assert phases(builder, tmp_path) == [None, F, F, B, B, None, OPT, None]


def test_inference_has_no_phases(tmp_path):
    builder = launch(Builder().step(1, 0, 100), (GEMM, 10), (ADAM, 20), (GEMM, 30, LOADER))
    assert phases(builder, tmp_path) == [None] * 3


def test_the_main_threads_range_speaks_for_autograd_but_not_for_a_loader(tmp_path):
    builder = Builder().step(1, 0, 100).range("forward", 0, 30).range("backward", 30, 90)
    launch(builder, (GEMM, 10), (ADD, 20, LOADER), (GEMM, 40, AUTOGRAD), (ADD, 50, LOADER))
    assert phases(builder, tmp_path) == [F, None, B, None]


def test_recomputation_is_backward_and_a_step_in_a_hook_is_not(tmp_path):
    builder = Builder().step(1, 0, 100).op(NODE, 30, 90, AUTOGRAD)
    builder.range("forward", 35, 45, AUTOGRAD).range("Optimizer.step#SGD.step", 60, 70, AUTOGRAD)
    launch(builder, (GEMM, 10), (GEMM, 40, AUTOGRAD), (ADD, 65, AUTOGRAD), (GEMM, 80, AUTOGRAD))
    assert phases(builder, tmp_path) == [F, B, OPT, B]


def test_a_closure_is_not_the_optimisers_work(tmp_path):
    builder = Builder().step(1, 0, 100).range("Optimizer.step#Adam.step", 5, 95)
    builder.op(NODE, 30, 60, AUTOGRAD)
    launch(builder, (GEMM, 10), (GEMM, 40, AUTOGRAD), (ADAM, 80))
    assert phases(builder, tmp_path) == [F, B, OPT]


def test_a_stages_transfers_take_the_pass_that_they_serve(tmp_path):
    builder = launch(Builder().step(1, 0, 100), (GEMM, 20), (GEMM, 55, AUTOGRAD))
    builder.op(NODE, 50, 60, AUTOGRAD)
    for kind, time in (("recv", 10), ("send", 30), ("recv", 40), ("send", 70)):
        builder.kernel(SEND_RECV, time + 1, time + 2, launch=time, args=message(kind, 8))
    assert phases(builder, tmp_path) == [F, F, F, B, B, B]


@pytest.mark.parametrize(
    "name", ["kineto/resnet_2021_format.json.gz", "nsight/ddp_h100_before.sqlite"]
)
def test_real_steps_run_through_the_phases_in_order(real_traces, name):
    rows = overlaptrace.load(real_traces / name).intervals.drop_nulls(["step", "phase"])
    for _, step in rows.sort("launch_ns").group_by("step"):
        assert step["phase"].rle().struct.field("value").to_list() == [F, B, OPT]
