"""The validation pass against a single-process reference."""

import copy

import pytest
import torch
import torch.nn.functional as F

from reference_workloads.layernorm_sm_margin.norm import LayerNorm, RMSNorm
from reference_workloads.layernorm_sm_margin.validation import Block, ValidationPass
from reference_workloads.layernorm_sm_margin.workload import WORKLOAD
from reference_workloads.runtime import Runtime, random_delays
from tests.workloads.ranks import run_on_ranks

HIDDEN = 10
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
@pytest.mark.parametrize("ranks", [2, 4])
def test_each_pass_sees_the_updated_parameters_whatever_the_margin(device, ranks, seed):
    without, with_margin = (
        run_on_ranks(validate_after_updates, ranks, margin, seed, device=device)
        for margin in (0, 16)
    )
    torch.testing.assert_close(with_margin, without, rtol=0, atol=0)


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
