"""The validation pass against a single-process reference, and the workload's traces."""

import copy

import polars as pl
import pytest
import torch
import torch.nn.functional as F

import overlaptrace
from reference_workloads.layernorm_sm_margin.norm import LayerNorm, RMSNorm
from reference_workloads.layernorm_sm_margin.validation import Block, ValidationPass
from reference_workloads.layernorm_sm_margin.workload import WORKLOAD
from reference_workloads.runtime import Runtime, random_delays
from tests.workloads.ranks import WORLDS, run_on_ranks, trace_workload

LAYERS, HIDDEN = 4, 10
# Enough rows for a norm to fill the modelled device.
TOKENS = 2200


def reference(blocks, x, factor):
    """The model with every parameter multiplied by `factor`."""
    x = x.double()
    for block in blocks:
        gamma, *beta, up, down = (factor * parameter.double() for parameter in block.parameters())
        plain = F.layer_norm if beta else F.rms_norm
        normed = plain(x, [HIDDEN], gamma + block.norm.zero_centered_gamma, *beta, eps=1e-5)
        x = x + F.gelu(normed @ up.T) @ down.T
    return x.float()


def validate_after_updates(device, margin, seed):
    torch.manual_seed(0)
    blocks = [
        Block(kind(HIDDEN, zero_centered_gamma=zero, sm_margin=margin, device=device), 7)
        for kind in (LayerNorm, RMSNorm)
        for zero in (False, True)
    ]
    for block in blocks:
        for parameter in block.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
    original = copy.deepcopy(blocks)
    with random_delays(seed), Runtime(device) as runtime:
        validation = ValidationPass(blocks, runtime)
        torch.manual_seed(1 + runtime.rank)
        x = torch.randn(TOKENS, HIDDEN, device=device)
        shards = [bucket.shard for bucket in validation.buckets]
        outputs = []
        # No join between the passes: a gather that is early or late leaves wrong parameters.
        for _ in range(4):
            runtime.main.compute("optimizer", torch._foreach_mul_, shards, -1.125)
            outputs.append(validation(x))
    for updates, output in enumerate(outputs, start=1):
        expected = reference(original, x, (-1.125) ** updates)
        torch.testing.assert_close(output.result(), expected, rtol=1e-4, atol=1e-4)
    return outputs[-1].result().cpu()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(("device", "ranks"), WORLDS)
def test_each_pass_sees_the_updated_parameters_whatever_the_margin(device, ranks, seed):
    without, with_margin = (
        run_on_ranks(validate_after_updates, ranks, margin, seed, device=device)
        for margin in (0, 16)
    )
    torch.testing.assert_close(with_margin, without, rtol=0, atol=0)


def norms_and_next_gathers(folder, variant, **settings):
    """Pair each block's norm with the gather for the block after it."""
    settings |= {"tokens": TOKENS, "hidden": 1024, "ffn": 4, "layers": LAYERS}
    name = "reference_workloads.layernorm_sm_margin.workload:WORKLOAD"
    trace_workload(name, variant, folder, settings, steps=3, link_rate=4e6)
    pairs = []
    tasks = overlaptrace.load(folder).intervals.drop_nulls("correlation").sort("start_ns")
    for step in tasks.partition_by("rank", "step"):
        norms = (
            step.filter(label="norm")
            .group_by("correlation", maintain_order=True)
            .agg(pl.min("start_ns"), pl.max("end_ns"), pl.first("grid"))
        )
        gathers = step.filter(collective="all_gather")
        pairs += zip(norms.to_dicts()[:-1], gathers.to_dicts()[1:], strict=True)
    assert len(pairs) == 2 * 3 * (LAYERS - 1)
    return pairs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "margin", "grid"), [("baseline", 16, 132 * 4), ("margin", 15, 117 * 4)]
)
def test_without_enough_margin_a_gather_waits_for_the_norm(tmp_path, variant, margin, grid):
    for norm, gather in norms_and_next_gathers(tmp_path, variant, margin=margin):
        assert norm["grid"] == grid
        assert gather["start_ns"] >= norm["end_ns"]


@pytest.mark.slow
def test_with_the_margin_a_gather_runs_beside_the_norm(tmp_path):
    pairs = norms_and_next_gathers(tmp_path, "margin")
    assert {norm["grid"] for norm, _ in pairs} == {116 * 4}
    # On a loaded machine a thread can wake late, so not every pair has to meet.
    assert any(
        gather["start_ns"] < norm["end_ns"] and norm["start_ns"] < gather["end_ns"]
        for norm, gather in pairs
    )


@pytest.mark.parametrize(
    ("settings", "device", "message"),
    [
        ({"margin": 132}, "cpu", "margin must be 0 to 131"),
        ({"margin": -1}, "cpu", "margin must be 0 to 131"),
        ({"comm_sms": 0}, "cpu", "comm_sms must be 1 to 132"),
        ({"layers": 0}, "cpu", "layers must be at least 1"),
        ({"norm": "batch"}, "cpu", "layernorm or rmsnorm"),
        ({"hidden": 20000}, "cuda", "too wide for the Triton kernels"),
    ],
)
def test_bad_settings_are_refused_before_any_rank_starts(settings, device, message):
    with pytest.raises(ValueError, match=message):
        WORKLOAD.check("margin", settings, 2, device)


def test_only_a_cpu_run_is_labelled_as_modelled():
    assert "modelled" in WORKLOAD.notes("cpu")[0]
    assert not WORKLOAD.notes("cuda")
