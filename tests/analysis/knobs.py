"""Which framework each knob belongs to, written apart from the product's own list."""

import re

_OWNERS = {
    "bucket_cap_mb|register_comm_hook": "ddp",
    "auto_wrap_policy|limit_all_gathers|ShardingStrategy|use_orig_params": "fsdp1",
    "fully_shard|set_modules_to|set_requires_|set_separate_": "fsdp2",
    "_micro_pipeline_tp|`SequenceParallel": "dtensor",
    "`n_microbatches|PipelineStage": "pipelining",
    "--tp-comm-overlap|--overlap-|--ddp-|--manual-gc|Megatron": "megatron",
    "NVTE_|ub_overlap": "transformer_engine",
    "zero_optimization|PipelineModule|`engine\\.|gradient_accumulation_steps": "deepspeed",
    "`parallelism\\.|`training\\.|apply_transforms": "torchtitan",
    "VLLM_|--enable-dbo|--enforce-eager|--max-cudagraph": "vllm",
    "SGLANG_|--cuda-graph-max-bs|--tp-size|--flashinfer": "sglang",
}


def foreign_knobs(remedy, frameworks):
    """The knobs in a remedy that none of these frameworks has."""
    return [
        knob
        for pattern, owner in _OWNERS.items()
        if owner not in frameworks
        for knob in re.findall(pattern, remedy)
    ]
