"""The columns `module` and `source`, and the table `stacks`."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import overlaptrace
from tests.stacks import AUTOGRAD, Stacked
from tests.traces import ALL_REDUCE, GEMM, START


def code(builder, tmp_path):
    """The module and source of each row, in order of launch."""
    rows = overlaptrace.load(builder.write(tmp_path / "trace.json")).intervals
    return rows.sort("launch_ns").select("module", "source").rows()


def test_a_row_has_the_innermost_module_and_frame_of_the_user(tmp_path):
    trace = Stacked().frame("train.py(10): main", 0, 100).module("Block_3", 10, 60)
    trace.frame("torch/nn/modules/module.py(1782): _call_impl", 11, 59)
    trace.frame("model/gpt.py(40): forward", 12, 58).module("Linear_17", 20, 30)
    trace.frame("torch/nn/modules/linear.py(130): forward", 21, 29)
    trace.frame("<built-in function linear>", 22, 28)
    for time in (5, 25, 40, 70, 150):
        trace.launch(time)
    trace.launch(26, thread=99)
    assert code(trace, tmp_path) == [
        (None, "train.py:10"),
        ("Linear", "model/gpt.py:40"),
        (None, None),
        ("Block", "model/gpt.py:40"),
        (None, "train.py:10"),
        (None, None),
    ]


@pytest.mark.parametrize(
    ("file", "with_user", "alone"),
    [
        ("torch/distributed/distributed_c10d.py", "train.py:1", None),
        ("/opt/conda/lib/python3.12/site-packages/torch/_ops.py", "train.py:1", None),
        ("C:\\env\\Lib\\site-packages\\torch\\_ops.py", "train.py:1", None),
        ("contextlib.py", "train.py:1", None),
        ("concurrent/futures/thread.py", "train.py:1", None),
        ("/usr/lib/python3.10/runpy.py", "train.py:1", None),
        ("<string>", "train.py:1", None),
        ("<eval_with_key>.3", "train.py:1", None),
        ("/usr/local/bin/vllm", "train.py:1", None),
        ("/tmp/torchinductor_me/ab/cabc.py", "train.py:1", None),
        ("overlaptrace/profiling/in_job/step_hooks.py", "train.py:1", None),
        ("transformers/trainer.py", "train.py:1", "transformers/trainer.py:7"),
        ("/usr/lib/python3/dist-packages/rare/ops.py", "train.py:1", "rare/ops.py:7"),
        ("megatron/core/mappings.py", "megatron/core/mappings.py:7", "megatron/core/mappings.py:7"),
        ("torchtitan/train.py", "torchtitan/train.py:7", "torchtitan/train.py:7"),
        ("/home/me/torch/model.py", "/home/me/torch/model.py:7", "/home/me/torch/model.py:7"),
        ("code/my (1).py", "code/my (1).py:7", "code/my (1).py:7"),
    ],
)
def test_whose_frame_it_is(tmp_path, file, with_user, alone):
    trace = Stacked().frame("train.py(1): <module>", 0, 20)
    trace.frame(f"{file}(7): run", 5, 15).frame(f"{file}(7): run", 25, 35).launch(10).launch(30)
    assert [source for _, source in code(trace, tmp_path)] == [with_user, alone]


def test_what_record_added_replaces_torchs_frames(tmp_path):
    trace = Stacked().frame("train.py(90): main", 0, 100).module("Mlp_0", 10, 50)
    trace.line("train.py:80", 0, 100).path("layers.3.mlp", 10, 50).line("train.py:26", 20, 30)
    # Here the job itself has said what is installed, whatever its name.
    trace.line("site-packages/rare/ops.py:5", 21, 29).line("vllm/mine.py:9", 60, 70)
    assert code(trace.launch(25).launch(40).launch(65), tmp_path) == [
        ("layers.3.mlp", "train.py:26"),
        ("layers.3.mlp", "train.py:80"),
        (None, "vllm/mine.py:9"),
    ]


def test_wrappers_and_compiled_graphs_take_the_name_of_a_real_module(tmp_path):
    trace = Stacked().module("DistributedDataParallel_0", 0, 100).module("Gpt_0", 10, 90)
    trace.module("FullyShardedDataParallel_1", 20, 50).module("CheckpointWrapper_0", 30, 48)
    trace.module("Block_0", 32, 46).module("GraphModule_0", 60, 70)
    trace.module("OptimizedModule_0", 110, 120).module("Loss_0", 130, 140)
    for time in (5, 25, 65, 115):
        trace.launch(time)
    assert [row[0] for row in code(trace, tmp_path)] == ["Gpt", "Block", "Gpt", "OptimizedModule"]


def two_layers():
    """A forward pass whose nodes are 7 and 8, and the call of the backward pass."""
    trace = Stacked().line("train.py:1", 0, 1000).line("train.py:63", 100, 900)
    trace.path("first", 10, 20).line("train.py:21", 10, 20).forward(7, 15)
    # The number of the next node is also on an operator that makes none.
    trace.forward(8, 18)
    return trace.path("second", 30, 40).line("train.py:22", 30, 40).forward(8, 35)


@pytest.mark.parametrize("says_stacks", [True, False])
def test_backward_work_belongs_to_the_forward_that_made_it(tmp_path, says_stacks):
    trace = two_layers().node(8, 110, 130).node(7, 140, 160).node(3, 170, 190)
    trace.metadata |= {"with_stack": 1} if says_stacks else {}
    for time in (120, 150, 180, 200):
        trace.launch(time, AUTOGRAD)
    assert code(trace, tmp_path) == [
        ("second", "train.py:22"),
        ("first", "train.py:21"),
        (None, "train.py:63"),  # Its forward ran before the capture.
        (None, "train.py:63"),
    ]


def test_a_hook_belongs_to_its_node_or_to_the_one_that_made_the_gradient(tmp_path):
    trace = two_layers().node(8, 110, 130).accumulate(131, 140).accumulate(141, 150)
    trace.node(7, 160, 190, after_a_hook=True)
    for time in (145, 170):
        trace.launch(time, AUTOGRAD)
    assert code(trace, tmp_path) == [("second", "train.py:22"), ("first", "train.py:21")]


def test_the_users_own_backward_keeps_its_line_and_a_librarys_does_not(tmp_path):
    trace = two_layers().node(8, 110, 130).line("ops.py:13", 115, 125, AUTOGRAD)
    trace.node(7, 140, 160).line("site-packages/apex/norm.py:5", 145, 155, AUTOGRAD)
    trace.launch(120, AUTOGRAD).launch(150, AUTOGRAD)
    assert code(trace, tmp_path) == [("second", "ops.py:13"), ("first", "train.py:21")]


def test_a_checkpoint_makes_nodes_on_autograds_thread_with_the_same_numbers(tmp_path):
    trace = two_layers().node(8, 110, 300, name="CheckpointFunctionBackward")
    trace.path("second.mlp", 120, 130, AUTOGRAD).forward(6, 122, AUTOGRAD).forward(7, 125, AUTOGRAD)
    trace.forward(8, 140, AUTOGRAD)
    trace.node(8, 200, 210, made_by=2).node(7, 220, 230, made_by=2).node(6, 240, 250, made_by=2)
    trace.node(7, 400, 420)
    for time in (127, 205, 225, 410):
        trace.launch(time, AUTOGRAD)
    assert [row[0] for row in code(trace, tmp_path)] == [
        *("second.mlp", "second", "second.mlp", "first")
    ]


def fsdp(trace):
    trace.range("FSDP::root_pre_forward", 0, 1).range("FSDP::pre_forward", 1, 10)
    trace.range("FSDP::all_gather", 1, 9).launch(5)
    for start, name in ((20, "layers.0"), (60, "layers.1._checkpoint_wrapped_module")):
        trace.range(f"FSDP::pre_forward ({name})", start, start + 10)
        trace.range(f"FSDP::all_gather ({name}) [pg=8]", start + 1, start + 9).launch(start + 5)
        trace.launch(start + 15).range(f"FSDP::post_forward ({name})", start + 20, start + 25)
    trace.launch(90).range("FSDP::post_forward", 95, 99).launch(105)
    trace.range("FSDP::pre_backward (layers.1)", 110, 130, AUTOGRAD)
    trace.range("FSDP::backward_prefetch for layers.0", 115, 128, AUTOGRAD)
    trace.range("FSDP::all_gather (layers.0)", 116, 127, AUTOGRAD).launch(120, AUTOGRAD)
    trace.launch(135, AUTOGRAD)
    trace.range("FSDP::post_backward_accumulate (layers.1)", 140, 141, AUTOGRAD)
    trace.range("FSDP::post_backward_reduce (layers.1)", 142, 150, AUTOGRAD)
    return trace.launch(145, AUTOGRAD).launch(160, AUTOGRAD)


def test_fsdps_ranges_give_modules_without_stacks(tmp_path):
    modules, sources = zip(*code(fsdp(Stacked()), tmp_path), strict=True)
    assert modules == (
        *("(root)", "layers.0", "layers.0", "layers.1", "layers.1", "(root)", None),
        *("layers.0", "layers.1", "layers.1", None),
    )
    assert set(sources) == {None}


def test_fsdps_backward_work_is_on_the_line_that_called_its_module(tmp_path):
    trace = fsdp(Stacked()).line("train.py:60", 0, 100).path("Gpt", 0, 100)
    trace.line("gpt.py:5", 20, 45).line("gpt.py:6", 60, 85).line("train.py:63", 108, 200)
    trace.path("layers.1.mlp", 72, 78).forward(4, 74).node(4, 109, 138, after_a_hook=True)
    rows = code(trace, tmp_path)
    assert rows[0] == ("Gpt", "train.py:60")
    assert rows[7:10] == [
        ("layers.0", "gpt.py:5"),
        ("layers.1.mlp", "gpt.py:6"),
        ("layers.1", "gpt.py:6"),
    ]


def test_fsdps_bare_index_gets_the_name_of_the_root(tmp_path):
    trace = Stacked().range("FSDP::root_pre_forward", 1, 2).range("FSDP::all_gather (5)", 10, 20)
    assert code(trace.launch(15), tmp_path) == [("(root).5", None)]
    assert code(trace.module("Sequential_0", 0, 30), tmp_path) == [("Sequential.5", None)]


def test_a_gloo_call_belongs_to_the_line_that_posted_it(tmp_path):
    trace = Stacked(backend="gloo").path("mlp", 0, 50).line("train.py:26", 10, 20)
    trace.op("c10d::allreduce_", 12, 14).range("gloo:all_reduce", 25, 80, thread=77)
    trace.line("train.py:27", 22, 40).op("aten::mm", 23, 39)
    assert code(trace, tmp_path) == [("mlp", "train.py:26"), ("mlp", "train.py:27")]


def test_the_table_of_stacks_follows_the_host_to_autograds_thread(tmp_path):
    trace = two_layers().node(8, 110, 130).launch(120, AUTOGRAD).line("other.py:1", 50, 60, 99)
    stacks = overlaptrace.load(trace.write(tmp_path / "trace.json")).stacks
    times = pl.col("start_ns", "end_ns") // 1000 - START
    assert stacks.select(times, "module", "source").rows() == [
        (0, 10, None, "train.py:1"),
        (10, 20, "first", "train.py:21"),
        (20, 30, None, "train.py:1"),
        (30, 40, "second", "train.py:22"),
        (40, 100, None, "train.py:1"),
        (100, 110, None, "train.py:63"),
        (110, 130, "second", "train.py:22"),
        (130, 900, None, "train.py:63"),
        (900, 1000, None, "train.py:1"),
    ]


def test_stacks_change_nothing_else_and_only_torchs_frames_count_as_events(tmp_path):
    def job():
        trace = Stacked().step(1, 0, 100).range("forward", 5, 50).op("aten::mm", 9, 12)
        return trace.kernel(GEMM, 20, 60, launch=10).kernel(ALL_REDUCE, 60, 90, launch=30)

    stacked = job().frame("train.py(3): backward", 1, 99).module("Optimizer_0", 20, 40)
    stacked.line("train.py:3", 1, 99).line("train.py:4", 21, 39).path("optim", 20, 40)
    plain = overlaptrace.load(job().write(tmp_path / "plain.json"))
    rich = overlaptrace.load(stacked.write(tmp_path / "rich.json"))
    assert plain.intervals.select("module", "source").rows() == [(None, None)] * 2
    assert plain.stacks.is_empty()
    assert_frame_equal(*(each.intervals.drop("module", "source") for each in (plain, rich)))
    assert_frame_equal(plain.steps, rich.steps)
    assert_frame_equal(plain.ranges, rich.ranges)
    assert (rich.calls["events"] - plain.calls["events"]).to_list() == [1, 1]


def test_a_real_trace_with_stacks(real_traces):
    rows = overlaptrace.load(real_traces / "kineto/rocm_resnet_ddp.json.gz").intervals
    launched = rows.drop_nulls("launch_ns")
    # A kernel's name says whose it is, on whichever thread and in whichever pass it was launched.
    for kernels, module in (("(?i)batch_?norm", "BatchNorm2d"), ("max_pool", "MaxPool2d")):
        own = launched.filter(pl.col("name").str.contains(kernels))
        assert set(own["phase"]) == {"forward", "backward"}
        assert set(own["module"]) == {module}
    assert set(launched.filter(kind="comm")["source"]) == {"train_ddp.py:82"}
