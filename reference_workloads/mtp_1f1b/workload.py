"""The `mtp-1f1b` workload."""

from reference_workloads.definition import Workload, imported_on_call
from reference_workloads.mtp_1f1b.settings import Settings, validate

WORKLOAD = Workload(
    summary="An MoE transformer with an MTP layer, trained with 1F1B all-to-all overlap",
    variants={
        "serial": "forward and backward passes take turns, with no interleaving",
        "baseline": "interleaved; mtp_post_process forward stands before the attention backward",
        "reordered": "interleaved; mtp_post_process forward stands after the attention backward",
    },
    settings=Settings,
    make_step=imported_on_call("reference_workloads.mtp_1f1b.trainer:make_step"),
    validate=validate,
    link_rate=30e6,
)
