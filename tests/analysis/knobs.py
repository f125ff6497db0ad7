"""Which framework each knob belongs to, written apart from the product's own list."""

import re

_OWNERS = {
    "bucket_cap_mb|no_sync": "ddp",
    "auto_wrap_policy|BACKWARD_PRE": "fsdp1",
    "fully_shard|set_modules_to": "fsdp2",
    "_micro_pipeline_tp|RowwiseParallel": "dtensor",
    "n_microbatches|PipelineStage|Schedule[A-Z1]": "pipelining",
    "tp_comm_overlap|overlap_grad_reduce|overlap_param_gather|Megatron": "megatron",
    "NVTE_|ub_overlap": "transformer_engine",
    "zero_optimization|PipelineModule": "deepspeed",
    "VLLM_|pass_config|enforce-eager": "vllm",
    "SGLANG_|--disable-cuda-graph|--tp-size": "sglang",
}


def foreign_knobs(remedy, frameworks):
    """The knobs in a remedy that none of these frameworks has."""
    return [
        knob
        for pattern, owner in _OWNERS.items()
        if owner not in frameworks
        for knob in re.findall(pattern, remedy)
    ]
