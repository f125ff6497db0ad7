"""No wait orders a norm and the next gather, so the SMs alone decide if they run side by side."""

from unittest import mock

import pytest

from reference_workloads.layernorm_sm_margin.slots import Slots
from reference_workloads.layernorm_sm_margin.workload import WORKLOAD
from tests.workloads.dependencies import side_by_side
from tests.workloads.ranks import run_on_ranks, trace_workload

TARGET = "reference_workloads.layernorm_sm_margin.workload:WORKLOAD"
# Enough rows for a norm to fill the modelled device, which has 132 SMs of 4 blocks each.
SIZES = {"tokens": 2200, "hidden": 16, "ffn": 4, "layers": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "margin", "norm_sms"),
    [("baseline", 16, 132), ("margin", 15, 117), ("margin", 16, 116)],
)
def test_a_gather_of_16_sms_waits_for_the_norm_unless_both_fit(tmp_path, variant, margin, norm_sms):
    folder = trace_workload(TARGET, variant, tmp_path, SIZES | {"margin": margin})
    pairs = side_by_side(folder).filter(label_compute="norm")
    # On 2 ranks, each norm but the last is free to run beside one gather.
    assert pairs.n_unique(["rank", "correlation", "correlation_compute"]) == 2 * 3
    assert set(pairs.select("grid", "grid_compute").iter_rows()) == {(16, 4 * norm_sms)}
    if norm_sms + 16 > 132:
        assert (pairs["start_ns"] >= pairs["end_ns_compute"]).all()


def _claims(device, variant):
    with (
        mock.patch.object(Slots, "claim", autospec=True, side_effect=Slots.claim) as claim,
        WORKLOAD.build(variant, SIZES, device, None) as step,
    ):
        step()
    return [call.args[1] for call in claim.call_args_list]


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "norm"), [("baseline", 528), ("margin", 528 - 64)])
def test_with_the_margin_a_norm_and_a_gather_claim_exactly_the_whole_device(variant, norm):
    assert run_on_ranks(_claims, 2, variant) == [[64, norm] * 4] * 2
