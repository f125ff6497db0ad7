"""Tells along which axis of parallelism each collective and each process group communicates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from overlaptrace.model.trace import IS_COMM, IS_POINT_TO_POINT
from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.tables.batch import PROCESS, processes_in
from overlaptrace.tables.training.marks import AUTOGRAD_NODE, by_name, inside, named

_COLLECTIVE, _PHASE = pl.col("collective"), pl.col("phase")
_REDUCES = _COLLECTIVE.is_in(["all_reduce", "reduce_scatter", "reduce"])
_GATHERS_OR_REDUCES = _REDUCES | (_COLLECTIVE == "all_gather")
_SHARDS = _COLLECTIVE.is_in(["all_gather", "reduce_scatter"])
_IS_ALL_TO_ALL = _COLLECTIVE == "all_to_all"
_FEW = 0.1
_GROUP = ("process", "group")


@dataclass(frozen=True)
class _Sign:
    """The `collectives` that are launched inside a range which matches `pattern` are on `axis`."""

    axis: str
    pattern: str
    collectives: pl.Expr


_FSDP = (
    r"^FSDP::(all_gather|(pre|post)_(for|back)ward|\w+_prefetch)"
    r"|^FullyShardedDataParallel\._(pre|post)_(for|back)ward"
)
_FSDP_REDUCTION = r"^FSDP::post_backward_reduce|^FullyShardedDataParallel\._post_backward_hook"
# These ranges hold no collective but their framework's own. The first that fits wins.
_SURE_SIGNS = (
    _Sign("dp", _FSDP_REDUCTION, _COLLECTIVE == "all_reduce"),
    _Sign("fsdp", _FSDP, _SHARDS),
    _Sign("pp", r"^PP:\d+(SEND|RECV)_", IS_POINT_TO_POINT),
    _Sign("tp", r"^fused_(all_gather_(scaled_)?matmul|(scaled_)?matmul_reduce_scatter)", IS_COMM),
    # DeepSpeed's ZeRO stage 3.
    _Sign(
        "fsdp",
        r"^(PartitionedParameterCoordinator\.|DeepSpeedZeroOptimizer_Stage3\.\w*ipg_grads)"
        r"|^PreBackwardFunctionForModule",
        _GATHERS_OR_REDUCES,
    ),
)
# These also serve other groups, or hold other collectives, so a group's description comes first.
_LIKELY_SIGNS = (
    _Sign("cp", r"^(AttnFuncWithCP|_SeqAllToAll)", IS_COMM),
    _Sign("ep", r"^(_AllToAll|FusedDispatch|FusedCombine)(Backward)?(,|$)", _IS_ALL_TO_ALL),
    # The autograd functions of Megatron's and TransformerEngine's parallel layers.
    _Sign(
        "tp",
        r"^(_\w+(To|From)(Model|Sequence)ParallelRegion|_VocabParallelCrossEntropy"
        r"|LinearWithGradAccumulationAndAsyncCommunication|_(LayerNorm)?Linear|_LayerNormMLP)"
        r"(Backward)?(,|$)",
        _GATHERS_OR_REDUCES,
    ),
    # vLLM calls NCCL itself, so its collectives name no group.
    _Sign("tp", r"^(vllm::|sglang::(in|out)place_)all_reduce", _COLLECTIVE == "all_reduce"),
    # A gradient's hook, from which DDP, Megatron and ZeRO launch their buckets.
    _Sign("dp", rf"^{AUTOGRAD_NODE}torch::autograd::AccumulateGrad", _REDUCES),
    _Sign("dp", r"^DeepSpeedEngine\.allreduce_gradients", _REDUCES),
    # A sharded optimiser exchanges gradients and weights in its step.
    _Sign("dp", r"^Optimizer\.step#", _SHARDS),
    _Sign("dp", r"^DistributedDataParallel\.forward", _COLLECTIVE == "broadcast"),
    _Sign("pp", r"^(Forward|Backward) \d+(,|$)", IS_POINT_TO_POINT),
)
_ZERO_3 = r"^PreBackwardFunctionForModule"
_KERNELS = {"ep": r"deep_ep::|dpsk::ep::", "tp": r"userbuffers_|cross_device_reduce_"}

# A group of several axes, such as TENSOR_AND_DATA_PARALLEL_GROUP, fits none of these.
_DESCRIPTIONS = {
    "fsdp": r"e?fsdp|(dp_)?shard(_cp|_mod_ep)?",
    "dp": r"[de]?dp(_cp)?|moe_dp|(dp_)?replicate|batch|(int(er|ra)_partial_)?(expert_)?data",
    "tp": r"e?tp|(attention|moe|shared_experts)_tp|(expert_)?tensor(_model)?",
    "cp": r"([dp]|attn_)?cp|(hierarchical_)?context",
    "pp": r"pp|pipe(line)?(_model)?",
    "ep": r"(moe_)?ep|experts?(_model|_tensor_and_model)?",
}
# SGLang and vLLM have a `tp:device` for tensors. Their `tp:cpu` carries only the scheduler's data.
DESCRIPTION = re.compile(
    "(?:mesh_)?(?:{})(?:_parallel)?(?:_group.*|[_:]?[0-9]+)?(?::device)?".format(
        "|".join(f"(?P<{axis}>{words})" for axis, words in _DESCRIPTIONS.items())
    )
)


def axis_of_description(description: str) -> str | None:
    """The axis of a DeviceMesh's `mesh_tp`, of Megatron's `DATA_PARALLEL_GROUP`, and the like."""
    found = DESCRIPTION.fullmatch(re.sub("[ -]", "_", description.lower()))
    return found.lastgroup if found else None


def axes(
    rows: pl.DataFrame, ranges: pl.DataFrame, groups: pl.DataFrame, chosen: Mapping[str, str]
) -> tuple[pl.Series, pl.Series]:
    """The axis of each row and of each group. `rows` have the columns that `phases` gives.

    `chosen` is the user's axis for a group's name or description.
    """
    names, descriptions = groups["name"], groups["description"]
    groups = groups.select(
        "process",
        group="name",
        chosen=by_name(names, chosen.get).fill_null(by_name(descriptions, chosen.get)),
        described=by_name(descriptions, axis_of_description).fill_null(
            by_name(names, axis_of_description)
        ),
    )
    comm = rows.with_row_index("row").filter(IS_COMM)
    comm = comm.join(groups, on=_GROUP, how="left", maintain_order="left")
    # gloo runs a reduce-scatter as an all-reduce, which must not pass for HSDP's.
    scatters = inside(named(ranges, r"^c10d::_?reduce_scatter"), comm)
    comm = comm.with_columns(
        collective=pl.when(scatters).then(pl.lit("reduce_scatter")).otherwise(_COLLECTIVE)
    )
    comm = comm.with_columns(
        sure=_first_sign(_SURE_SIGNS, ranges, comm),
        likely=pl.coalesce(
            *(pl.when(pl.col("name").str.contains(p)).then(pl.lit(a)) for a, p in _KERNELS.items()),
            _first_sign(_LIKELY_SIGNS, ranges, comm),
            _by_place_in_step(rows, ranges),
        ),
    )
    if sharded := processes_in(named(ranges, _ZERO_3)):
        # torch.profiler records none of the ranges around ZeRO-3's own collectives.
        is_zero = PROCESS.is_in(sharded) & _SHARDS & (pl.col("likely").fill_null("dp") == "dp")
        comm = comm.with_columns(likely=pl.when(is_zero).then(pl.lit("fsdp")).otherwise("likely"))
    shown = comm.group_by(_GROUP).agg(sure=_only("sure"), likely=_only("likely"))
    groups = groups.join(shown, on=_GROUP, how="left", maintain_order="left").with_columns(
        of_group=pl.coalesce("chosen", "sure", "described", "likely")
    )
    comm = comm.join(groups.select(*_GROUP, "of_group"), on=_GROUP, how="left")
    # One group can serve two axes. The default group often does.
    of_group = pl.col("of_group")
    fits = (
        pl.when(of_group.is_in(["dp", "fsdp"]))
        .then(~(IS_POINT_TO_POINT | _IS_ALL_TO_ALL))
        .when(of_group == "pp")
        .then(IS_POINT_TO_POINT)
        .otherwise((of_group == "tp") & _GATHERS_OR_REDUCES)
    )
    is_sharded = (pl.col("described") == "dp") & (of_group == "fsdp")
    described = pl.when(is_sharded).then(of_group).otherwise("described")
    axis = pl.coalesce("chosen", "sure", described, "likely", pl.when(fits).then(of_group))
    of_rows = pl.Series("axis", dtype=pl.String).clear(rows.height)
    of_rows.scatter(comm["row"], comm.select(axis).to_series())
    return of_rows, groups["of_group"].alias("axis")


def _first_sign(signs: Sequence[_Sign], ranges: pl.DataFrame, comm: pl.DataFrame) -> pl.Expr:
    ranges = named(ranges, "|".join(sign.pattern for sign in signs))
    # Few names are left, and polars keeps too few patterns compiled to be given each sign's.
    names = ranges["name"].unique().to_list()
    shown = [
        pl.when(sign.collectives & inside(ranges.filter(NAME.is_in(own)), comm)).then(
            pl.lit(sign.axis)
        )
        for sign in signs
        if (own := [name for name in names if re.search(sign.pattern, name)])
    ]
    return pl.coalesce(*shown, pl.lit(None, pl.String))


def _by_place_in_step(rows: pl.DataFrame, ranges: pl.DataFrame) -> pl.Expr:
    """Two axes show in when their collectives are launched, if the trace has both passes."""
    in_autograd = pl.col("in_autograd")
    passes = rows.group_by(PROCESS).agg(has_both=in_autograd.any() & (_PHASE == "forward").any())
    has_both = PROCESS.is_in(processes_in(passes.filter("has_both")))
    # Ring attention sends from inside the backward pass, and a pipeline between two passes.
    between_passes = (
        IS_POINT_TO_POINT
        & _PHASE.ne_missing("optimizer")
        & pl.col("launch_ns").is_not_null()
        & ~(IS_POINT_TO_POINT & in_autograd).any().over(_GROUP)
    )
    # A model that is split communicates as often in the forward pass, where a replica reduces at
    # most its loss. If the trace names autograd's nodes, they say more.
    in_backward = (_COLLECTIVE == "all_reduce") & in_autograd
    in_forward = _GATHERS_OR_REDUCES & (_PHASE == "forward")
    of_gradients = (
        in_backward
        & (in_forward.sum() < _FEW * in_backward.sum()).over(_GROUP)
        & ~PROCESS.is_in(processes_in(named(ranges, f"^{AUTOGRAD_NODE}")))
    )
    axis = pl.when(between_passes).then(pl.lit("pp")).when(of_gradients).then(pl.lit("dp"))
    return pl.when(has_both).then(axis)


def _only(column: str) -> pl.Expr:
    """The column's one value in a group, or null if there are several."""
    values = pl.col(column).drop_nulls()
    return pl.when(values.n_unique() == 1).then(values.first())
