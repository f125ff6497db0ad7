"""Which frameworks a trace shows, and whose knobs a remedy names."""

import tomllib

import pytest

import overlaptrace
from overlaptrace.analysis.findings.frameworks import KNOBS_FILE, frameworks_in, remedy_for
from tests.analysis.knobs import foreign_knobs
from tests.traces import GEMM, NORM, Builder

KNOBS = tomllib.loads(KNOBS_FILE.read_text())
AXES = ["dp", "fsdp", "tp", "cp", "pp", "ep", None]


@pytest.mark.parametrize("framework", [None, *KNOBS["frameworks"]])
def test_a_remedy_is_short_and_names_no_other_frameworks_knob(framework):
    for code in KNOBS["remedies"]:
        for axis in AXES:
            remedy = remedy_for(code, {framework} - {None}, axis)
            assert len(remedy) <= 220, remedy
            assert foreign_knobs(remedy, {framework}) == []


def test_every_knob_belongs_to_a_framework_that_can_be_found():
    used = {
        knob["framework"] for each in KNOBS["remedies"].values() for knob in each.get("knobs", ())
    }
    assert used == set(KNOBS["frameworks"])


@pytest.mark.parametrize(
    ("code", "frameworks", "axis", "knob"),
    [
        ("blocking_tp_collective", "megatron transformer_engine", "tp", "tp_comm_overlap"),
        ("blocking_tp_collective", "fsdp2 dtensor", "tp", "_micro_pipeline_tp"),
        ("blocking_tp_collective", "dtensor async_tp", "tp", "did not fuse"),
        ("late_gradient_all_reduce", "megatron", "dp", "overlap_grad_reduce"),
        ("late_gradient_all_reduce", "megatron deepspeed", "dp", "reduce_bucket_size"),
        ("missing_prefetch", "megatron fsdp2", "fsdp", "set_modules_to_forward_prefetch"),
        ("one_hardware_queue", "fsdp2", "fsdp", "CUDA_DEVICE_MAX_CONNECTIONS"),
        ("one_hardware_queue", "megatron fsdp2", "fsdp", "needs 1 for TP"),
    ],
)
def test_the_framework_that_owns_the_axis_gives_the_knob(code, frameworks, axis, knob):
    assert knob in remedy_for(code, frameworks.split(), axis)


@pytest.mark.parametrize("axis", ["dp", "ep", None])
def test_a_knob_of_one_axis_is_not_given_for_another(axis):
    everything = set(KNOBS["frameworks"])
    for code in ("blocking_tp_collective", "blocking_all_reduce"):
        assert remedy_for(code, everything, axis) == remedy_for(code, (), axis)


@pytest.mark.parametrize(
    ("ranges", "description", "kernel", "expected"),
    [
        (["FullyShardedDataParallel.forward"], "default_pg", GEMM, {"fsdp1"}),
        (["PP:0F1", "RedistributeBackward"], "mesh_pp", GEMM, {"pipelining", "dtensor"}),
        ([], "TENSOR_MODEL_PARALLEL_GROUP", NORM, {"megatron", "transformer_engine"}),
        (["DeepSpeedEngine.backward"], "undefined", GEMM, {"deepspeed"}),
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kineto/ddp_collective_args.json.gz", {"ddp"}),
        ("kineto/vllm_graph_no_comm.json.gz", {"vllm"}),
        ("kineto/deepseek_dualpipe.json.gz", set()),
        ("kineto/nanogpt_hooks.json.gz", set()),
        ("nsight/sendrecv_on_compute_stream.sqlite", {"fsdp2"}),
        ("nsight/ddp_2_ranks.sqlite", set()),
    ],
)
def test_real_traces(real_traces, name, expected):
    assert frameworks_in(overlaptrace.load(real_traces / name)) == expected
