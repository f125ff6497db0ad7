"""Sizes at which the workloads take a moment, and settings that use their other paths too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """`settings` go over the workload's CPU defaults, on either device."""

    module: str
    settings: Mapping[str, Any]
    tolerance: float = 1e-3
    """Of a tensor's norm. Another order of summation tips some FP8 and bfloat16 values."""


_MTP = {
    "micro_batches": 3,
    "sequence": 32,
    "hidden": 64,
    "expert_hidden": 64,
    "shared_hidden": 32,
    "learning_rate": 0.1,
}
_PIPELINE = {"pipeline_stages": 2, "virtual_stages": 2, "layers": 3, "micro_batches": 2}
_BLOCK = {"model": "block", "sequence": 64, "batch": 2, "hidden": 128, "ffn": 128, "heads": 4}
_OTHER_METHODS = {
    "fc1_fprop": {"aggregate": True},
    "fc2_fprop": {"method": "ring_exchange"},
    "fc1_dgrad": {"method": "pipeline", "num_splits": 2},
}
_MOE = {"tokens": 64, "hidden": 64, "ffn": 32, "top_k": 2, "backward": True}

TWO_RANKS = {
    "mtp-1f1b": [Case("mtp_1f1b.workload", _MTP)],
    "overlapped-linear": [
        Case("overlapped_linear.workload", _BLOCK),
        Case(
            "overlapped_linear.workload",
            _BLOCK | {"dtype": "bfloat16", "ub_tp_comm_overlap_cfg": _OTHER_METHODS},
            tolerance=0.05,
        ),
    ],
    "mxfp8-linear": [
        Case("overlapped_linear.mxfp8_workload", _BLOCK | {"dtype": "float32"}, tolerance=0.05)
    ],
    "moe-reduce-scatter": [
        Case("moe_reduce_scatter.workload", _MOE),
        Case("moe_reduce_scatter.workload", _MOE | {"split_last_dim": True, "buffer_bytes": 0}),
    ],
    "layernorm-sm-margin": [
        Case("layernorm_sm_margin.workload", {"tokens": 64, "hidden": 256, "layers": 3})
    ],
}
FOUR_RANKS = {"pipeline": [Case("mtp_1f1b.workload", _MTP | _PIPELINE)]}
CASES = TWO_RANKS | FOUR_RANKS
