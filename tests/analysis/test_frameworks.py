"""Which frameworks a trace shows, and whose knobs a remedy names."""

import re
from pathlib import Path
from string import Template

import pytest

import overlaptrace
from overlaptrace.analysis.findings import frameworks as module
from overlaptrace.analysis.findings.frameworks import evidence, frameworks_in, remedies, remedy_for
from overlaptrace.profiling.in_job.frameworks import _SIGNS_OF_USE
from tests.analysis.knobs import foreign_knobs
from tests.traces import GEMM, NORM, Builder, nccl

AXES = ["dp", "fsdp", "tp", "cp", "pp", "ep", None]
VALUES = {
    "bucket_mb": "50",
    "bucket_elements": "13107200",
    "micro_batches": "4",
    "ranks": "ranks 0-2",
}
# What is always found together with a framework.
BUILT_ON = {"zero3": {"deepspeed"}, "torchtitan": {"fsdp2"}}


def every_remedy(framework):
    frameworks = {framework, *BUILT_ON.get(framework, ())} - {None}
    return frameworks, {
        remedy_for(key, frameworks, axis, values)
        for key in remedies()
        for axis in AXES
        for values in ({}, VALUES)
    }


@pytest.mark.parametrize("framework", [None, *evidence()])
def test_a_remedy_is_short_and_whole_and_names_no_other_frameworks_knob(framework):
    frameworks, texts = every_remedy(framework)
    for text in texts:
        assert len(text) <= 220, text
        assert "$" not in text
        assert foreign_knobs(text, frameworks) == []


def test_every_remedy_is_asked_for_by_some_finding():
    folder = Path(module.__file__).parent
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    assert [key for key in remedies() if f'"{key}"' not in source] == []
    assert set(re.findall(r'(?:code|remedy)="(\w+)"', source)) <= remedies().keys()


def test_every_text_can_be_reached():
    given = set().union(*(every_remedy(framework)[1] for framework in [None, *evidence()]))
    written = {
        Template(each.text).substitute(VALUES) for own in remedies().values() for each in own
    }
    assert written == given


def test_every_framework_has_knobs_and_can_be_found():
    used = {each.framework for own in remedies().values() for each in own} - {None}
    shown = {key for key, own in evidence().items() if own.ranges or own.groups or own.kernels}
    assert used == set(evidence()) == shown | set(_SIGNS_OF_USE)


@pytest.mark.parametrize(
    ("key", "frameworks", "axis", "knob"),
    [
        ("blocking_tp_collective", "megatron transformer_engine", "tp", "--tp-comm-overlap"),
        ("blocking_tp_collective", "fsdp2 dtensor", "tp", "_micro_pipeline_tp"),
        ("blocking_all_reduce", "vllm", None, "--enable-dbo"),
        ("late_gradient_all_reduce", "megatron", "dp", "--overlap-grad-reduce"),
        ("late_gradient_all_reduce", "megatron deepspeed", "dp", "`overlap_comm` to true"),
        ("late_gradient_all_reduce", "deepspeed", None, "`overlap_comm` to true"),
        ("missing_prefetch", "megatron fsdp2", "fsdp", "set_modules_to_forward_prefetch"),
        ("one_hardware_queue", "fsdp2", "fsdp", "CUDA_DEVICE_MAX_CONNECTIONS"),
        ("one_hardware_queue", "megatron fsdp2", "fsdp", "needs 1 for TP"),
        ("redundant_reductions", "", None, "no_sync"),
        ("redundant_reductions", "ddp", "dp", "4 micro-batches under `model.no_sync()`"),
        ("redundant_reductions", "fsdp2", "fsdp", "whole gradients in memory"),
        ("smaller_buckets", "ddp", "dp", "`bucket_cap_mb=50`"),
        ("larger_buckets", "megatron", "dp", "`--ddp-bucket-size 13107200`"),
    ],
)
def test_the_framework_that_owns_the_axis_gives_the_knob(key, frameworks, axis, knob):
    assert knob in remedy_for(key, frameworks.split(), axis, VALUES)


def test_a_text_is_passed_over_if_one_of_its_values_is_missing():
    assert "about 50 MiB" in remedy_for("smaller_buckets", ["megatron"], "dp", {"bucket_mb": "50"})
    assert "MiB" not in remedy_for("smaller_buckets", ["megatron"], "dp")


def test_a_value_is_not_read_as_a_placeholder():
    assert "on $bucket_mb," in remedy_for("slow_gpu", [], None, VALUES | {"ranks": "$bucket_mb"})


@pytest.mark.parametrize(
    ("key", "frameworks", "axis", "feature", "knob"),
    [
        ("blocking_tp_collective", "megatron", "tp", "userbuffers", "--tp-comm-overlap"),
        ("blocking_tp_collective", "dtensor", "tp", "async_tp", "_micro_pipeline_tp"),
        ("all_reduce_of_a_small_batch", "sglang", "tp", "fused_all_reduce", "fusion-backend"),
        ("late_gradient_all_reduce", "deepspeed", "fsdp", "zero3", "`overlap_comm` to true"),
    ],
)
def test_what_is_on_already_is_not_advised(key, frameworks, axis, feature, knob):
    assert knob in remedy_for(key, [frameworks], axis)
    assert knob not in remedy_for(key, [frameworks, feature], axis)


@pytest.mark.parametrize(
    ("knob", "needs"),
    [
        ("_micro_pipeline_tp", "enable_symm_mem_for_group"),
        ("--async-save", "--use-persistent-ckpt-worker"),
        ("checkpoint.async_save", "cpu:gloo,cuda:nccl"),
        ("ub_overlap_", "ub_name"),
        ("ub_overlap_", "initialize_ub"),
        ("--ddp-bucket-size $", "counts elements"),
        ("--ddp-bucket-size $", "first pipeline stage"),
        ("--tp-comm-overlap", "--sequence-parallel"),
        ("--overlap-param-gather", "--overlap-grad-reduce"),
        ("coalesce_grad_reduction", "set_gradient_accumulation_boundary(True)"),
        ("--cuda-graph-impl", "NCCL_GRAPH_REGISTER=0"),
    ],
)
def test_a_knob_comes_with_what_it_needs(knob, needs):
    texts = [each.text for own in remedies().values() for each in own if knob in each.text]
    assert texts
    assert [text for text in texts if needs not in text] == []


@pytest.mark.parametrize("axis", ["dp", "ep", None])
def test_a_knob_of_one_axis_is_not_given_for_another(axis):
    # In a server, a collective between the GEMMs of every layer can only be tensor-parallel.
    frameworks = set(evidence()) - (set() if axis else {"vllm", "sglang", "fused_all_reduce"})
    for key in ("blocking_tp_collective", "blocking_all_reduce"):
        assert remedy_for(key, frameworks, axis) == remedy_for(key, (), axis)


@pytest.mark.parametrize(
    ("ranges", "description", "kernel", "expected"),
    [
        (["FullyShardedDataParallel.forward"], "default_pg", GEMM, {"fsdp1"}),
        (["PP:0F1", "RedistributeBackward"], "mesh_pp", GEMM, {"pipelining", "dtensor"}),
        ([], "TENSOR_MODEL_PARALLEL_GROUP", NORM, {"megatron", "transformer_engine"}),
        (["DeepSpeedEngine.backward"], "undefined", GEMM, {"deepspeed"}),
        (["PreBackwardFunctionForModuleBackward"], "undefined", GEMM, {"deepspeed", "zero3"}),
        ([], "undefined", "flashinfer::allreduce_fusion_kernel_twoshot_sync", {"fused_all_reduce"}),
        (["sgl_kernel::rmsnorm"], "undefined", "void vllm::act_kernel<half>(int)", {"sglang"}),
        (["_CopyToModelParallelRegion", "my FSDP step", "Forward pass"], "mesh_tp", GEMM, set()),
    ],
)
def test_evidence(tmp_path, ranges, description, kernel, expected):
    builder = Builder(0, 2).step(1, 0, 10).kernel(kernel, 2, 3, launch=1)
    group = {"pg_name": "0", "pg_desc": description, "pg_size": 2, "ranks": [0, 1]}
    builder.metadata["distributedInfo"]["pg_config"] = [group]
    for name in ranges:
        builder.range(name, 0, 5)
    assert frameworks_in(overlaptrace.load(builder.write(tmp_path / "trace.json"))) == expected


SCALE = "void vectorized_elementwise_kernel<4, AUnaryFunctor<float, MulFunctor<float> > >(int)"
DIVIDE = SCALE.replace("AUnary", "BUnary")
REDUCE, COPY = nccl("AllReduce"), "Memcpy DtoD (Device -> Device)"


@pytest.mark.parametrize(
    ("launches", "expected"),
    [
        ([SCALE, SCALE, REDUCE, GEMM, SCALE, REDUCE, COPY, COPY, COPY], {"ddp"}),
        ([SCALE, REDUCE, GEMM, SCALE, REDUCE], set()),
        ([DIVIDE, REDUCE, GEMM, DIVIDE, REDUCE, COPY], set()),
        ([REDUCE, GEMM, SCALE, REDUCE, COPY], set()),
        ([SCALE, COPY], set()),
    ],
    ids=["ddp", "in place", "own buckets", "not every bucket", "no reduction"],
)
def test_ddp_is_known_by_its_kernels_where_it_wrote_no_range(tmp_path, launches, expected):
    builder = Builder(0, 2).step(1, 0, 200).range("forward", 0, 5).range("backward", 6, 190)
    builder.kernel(GEMM, 2, 3, launch=1)
    for number, name in enumerate([GEMM, *launches], start=1):
        start, cat = 10 * number, "gpu_memcpy" if name == COPY else "kernel"
        builder.kernel(name, start + 1, start + 2, launch=start, thread=77, cat=cat)
    assert frameworks_in(overlaptrace.load(builder.write(tmp_path / "trace.json"))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kineto/ddp_collective_args.json.gz", {"ddp"}),
        ("kineto/vllm_graph_no_comm.json.gz", {"vllm"}),
        ("kineto/deepseek_dualpipe.json.gz", set()),
        ("kineto/nanogpt_hooks.json.gz", set()),
        ("nsight/sendrecv_on_compute_stream.sqlite", {"fsdp2"}),
        ("nsight/ddp_h100_before.sqlite", {"ddp"}),
        ("nsight/ddp_2_ranks.sqlite", set()),  # Its author wrote the hooks.
    ],
)
def test_real_traces(real_traces, name, expected):
    assert frameworks_in(overlaptrace.load(real_traces / name)) == expected
