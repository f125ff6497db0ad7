"""Every variant of every workload, at sizes that take a moment."""

from pkgutil import resolve_name

import pytest

BLOCK = {"sequence": 128, "batch": 1, "hidden": 128, "ffn": 128, "heads": 4}
MTP = {"micro_batches": 2, "sequence": 16, "hidden": 32, "expert_hidden": 32, "shared_hidden": 32}
WORKLOADS = {
    "mtp_1f1b.workload": MTP,
    "overlapped_linear.workload": BLOCK,
    "overlapped_linear.mxfp8_workload": BLOCK | {"model": "block"},
    "moe_reduce_scatter.workload": {"tokens": 32, "hidden": 32, "ffn": 16, "backward": True},
    "layernorm_sm_margin.workload": {"tokens": 16, "hidden": 32, "layers": 3},
}


def find(workload):
    return resolve_name(f"reference_workloads.{workload}:WORKLOAD")


def build(workload, variant, settings, device):
    return find(workload).build(variant, settings, device, None)


VARIANTS = [
    pytest.param(workload, variant, settings, id=f"{workload}-{variant}")
    for workload, settings in WORKLOADS.items()
    for variant in find(workload).variants
]
