"""The column `axis`, of rows and of groups."""

import pytest

import overlaptrace
from overlaptrace.model.settings import Settings
from overlaptrace.settings import load_settings
from overlaptrace.support.errors import InputError
from overlaptrace.tables.job import open_job
from overlaptrace.tables.training.axes import axis_of_description
from tests.simulator import DDP, FSDP, Pipeline, TensorParallel, simulate
from tests.traces import GEMM, SEND_RECV, Builder, message, nccl

pytestmark = pytest.mark.slow

HOOK = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"
KERNELS = {
    "allreduce": nccl("AllReduce"),
    "_allgather_base": nccl("AllGather"),
    "_reduce_scatter_base": nccl("ReduceScatter"),
}


def job(descriptions, *calls):
    """Groups are named by their position. A call is a collective, its group and a range or op."""
    builder = Builder(0, 4).step(1, 0, 1000).kernel(GEMM, 1, 2, launch=0)
    builder.metadata["distributedInfo"]["pg_config"] = [
        {"pg_name": str(name), "pg_desc": description, "pg_size": 2, "ranks": [0, 1]}
        for name, description in enumerate(descriptions)
    ]
    for number, (collective, group, around) in enumerate(calls, start=1):
        time = 10 * number
        if around:
            is_op = around.startswith(("autograd::", "_", "Linear"))
            (builder.op if is_op else builder.range)(around, time - 1, time + 1)
        args = message(collective, 64, **{"Process Group Name": str(group)})
        builder.kernel(KERNELS.get(collective, SEND_RECV), time, time + 5, launch=time, args=args)
    return builder


def axes(builder, tmp_path, **options):
    trace = overlaptrace.load(builder.write(tmp_path / "trace.json"), **options)
    compute, *comm = trace.intervals.sort("start_ns")["axis"]
    assert compute is None
    return comm, trace.groups.sort("name")["axis"].to_list()


@pytest.mark.parametrize(
    ("axis", "descriptions"),
    [
        ("dp", "mesh_dp mesh_dp_replicate DATA_PARALLEL_GROUP_WITH_CP EXPERT_DATA_PARALLEL_GROUP"),
        ("fsdp", "mesh_dp_shard mesh_fsdp mesh_dp_shard_cp mesh_efsdp"),
        ("tp", "mesh_tp mesh_TP tp:0 TENSOR_MODEL_PARALLEL_GROUP EXPERT_TENSOR_PARALLEL_GROUP"),
        ("cp", "mesh_cp CONTEXT_PARALLEL_GROUP"),
        ("pp", "mesh_pp mesh_pipeline PIPELINE_MODEL_PARALLEL_GROUP"),
        ("ep", "mesh_ep EXPERT_MODEL_PARALLEL_GROUP"),
        ("tp", "tp:device attention_tp:device moe_tp:device shared_experts_tp:device"),
        ("cp", "attn_cp:device dcp:device pcp:device"),
        ("ep", "ep:device moe_ep:device"),
        ("pp", "pp:device"),
        ("dp", "dp:device moe_dp:device"),
        (None, "tp:cpu world:device eplb:device self_pp:device"),
        (None, "default_pg mesh_dim_0 mesh_loss mesh_dp_tp MODEL_PARALLEL_GROUP step"),
        (None, "TENSOR_AND_DATA_PARALLEL_GROUP EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP"),
    ],
)
def test_descriptions(axis, descriptions):
    assert {axis_of_description(each) for each in descriptions.split()} == {axis}


@pytest.mark.parametrize(
    ("gather", "reduce"),
    [
        ("FSDP::all_gather (layers.0)", "FSDP::post_backward_reduce (layers.0)"),
        ("FullyShardedDataParallel._pre_forward", "FullyShardedDataParallel._post_backward_hook"),
    ],
)
def test_hsdp_shards_on_one_group_and_replicates_on_another(tmp_path, gather, reduce):
    builder = job(
        ["mesh_dp", "mesh_dim_0", "mesh_tp"],
        ("_allgather_base", 0, gather),
        ("_allgather_base", 2, "FullyShardedDataParallel.forward"),
        ("_reduce_scatter_base", 0, reduce),
        ("allreduce", 1, reduce),
        ("allreduce", 0, None),
    )
    assert axes(builder, tmp_path) == (["fsdp", "tp", "fsdp", "dp", "fsdp"], ["fsdp", "dp", "tp"])


def test_ddps_group_lends_its_axis_only_to_what_fits(tmp_path):
    calls = ("allreduce", 0, HOOK), ("allreduce", 0, None), ("all_to_all", 0, None)
    assert axes(job(["default_pg"], *calls), tmp_path) == (["dp", "dp", None], ["dp"])


def test_a_description_overrules_a_range_that_serves_several_groups(tmp_path):
    builder = job(
        ["undefined", "EXPERT_MODEL_PARALLEL_GROUP", "mesh_tp", "mesh_cp", "undefined"],
        ("_allgather_base", 0, "_GatherFromSequenceParallelRegion"),
        ("allreduce", 0, "LinearWithGradAccumulationAndAsyncCommunicationBackward"),
        ("_allgather_base", 1, "_GatherFromSequenceParallelRegion"),
        ("allreduce", 2, HOOK),
        ("send", 3, "Forward 0"),
        ("allreduce", 4, "PP:0F0"),
    )
    assert axes(builder, tmp_path)[0] == ["tp", "tp", "ep", "tp", "cp", None]


def test_sends_inside_the_backward_pass_are_no_pipelines(tmp_path):
    node = "autograd::engine::evaluate_function: RingAttentionBackward"
    builder = job(["a", "b"], ("send", 0, None), ("send", 1, None), ("send", 1, node))
    builder.op(node, 500, 510).kernel(GEMM, 506, 507, launch=505)
    assert axes(builder, tmp_path)[0][:3] == ["pp", None, None]


def test_settings_come_first_and_a_name_before_a_description(tmp_path):
    config = tmp_path / "axes.toml"
    config.write_text('[axes]\nmesh_model = "tp"\n1 = "cp"\nabsent = "pp"\n')
    calls = ("_allgather_base", 0, "FSDP::all_gather"), ("allreduce", 1, None)
    builder = job(["mesh_model", "mesh_model", "mesh_x"], *calls)
    assert axes(builder, tmp_path, settings=config) == (["tp", "cp"], ["tp", "cp", None])


@pytest.mark.parametrize("line", ['mesh_x = "tensor"', 'tp = "mesh_x"', 'tp = ["a"]', "a.b = 1"])
def test_a_wrong_axis_is_refused_with_the_choices(tmp_path, line):
    (config := tmp_path / "axes.toml").write_text(f"[axes]\n{line}\n")
    with pytest.raises(InputError, match=r"axes\.toml: .*axes\..*cp, dp, ep, fsdp, pp, tp"):
        load_settings(config)


def test_figures_do_not_pay_for_axes(tmp_path):
    path = job(["mesh_tp"], ("allreduce", 0, "forward")).write(tmp_path / "trace.json")
    with open_job([path], Settings()) as opened:
        (plain,), (full,) = opened.ranks(), opened.ranks(host=True)
    assert plain.intervals["axis", "phase"].rows() == [(None, None)] * 2
    assert ("tp", "forward") in full.intervals["axis", "phase"].rows()


@pytest.mark.parametrize(
    ("simulated", "expected"),
    [
        (DDP(), {"dp backward"}),
        (FSDP(), {"fsdp forward", "fsdp backward"}),
        (TensorParallel(), {"tp forward", "tp backward", "dp backward"}),
        (TensorParallel(labels=False), {"tp forward", "tp backward", "dp backward"}),
        (Pipeline(), {"pp forward", "pp backward"}),
        (Pipeline(labels=False, action_ranges=False), {"pp forward", "pp backward"}),
    ],
)
def test_simulated_jobs(tmp_path, simulated, expected):
    rows = overlaptrace.load(simulate(simulated).write(tmp_path)).intervals.filter(kind="comm")
    assert {f"{axis} {phase}" for axis, phase in rows["axis", "phase"].rows()} == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kineto/ddp_collective_args.json.gz", {"all_reduce": "dp", "broadcast": "dp"}),
        ("kineto/two_of_128_ranks", {"all_reduce": "dp", "all_gather": "dp", "all_to_all": None}),
        ("kineto/deepseek_dualpipe.json.gz", {"all_to_all": "ep"}),
        ("nsight/ddp_2_ranks.sqlite", {"all_reduce": "dp", "broadcast": "dp"}),
        ("nsight/sendrecv_on_compute_stream.sqlite", {"all_to_all": None, "send_recv": None}),
    ],
)
def test_real_traces(real_traces, name, expected):
    rows = overlaptrace.load(real_traces / name).intervals.filter(kind="comm")
    assert set(rows["collective", "axis"].rows()) == set(expected.items())


def test_under_zero_3_gathers_and_reduce_scatters_are_sharded_unless_something_says_otherwise(
    tmp_path,
):
    builder = job(
        ["undefined", "undefined", "mesh_tp"],
        ("_allgather_base", 0, None),
        ("_reduce_scatter_base", 0, HOOK),
        ("_allgather_base", 1, "_GatherFromSequenceParallelRegion"),
        ("_allgather_base", 2, None),
    )
    assert axes(builder, tmp_path)[0] == ["dp", "dp", "tp", "tp"]
    builder.op("PreBackwardFunctionForModule", 3, 4)
    assert axes(builder, tmp_path)[0] == ["fsdp", "fsdp", "tp", "tp"]


@pytest.mark.parametrize(
    ("around", "axis"),
    [("vllm::all_reduce", "tp"), ("sglang::outplace_all_reduce", "tp"), ("vllm::moe", None)],
)
def test_a_servers_all_reduce_operator_is_tensor_parallel(tmp_path, around, axis):
    assert axes(job(["undefined"], ("allreduce", 0, around)), tmp_path)[0] == [axis]
