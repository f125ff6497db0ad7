"""Losses and every gradient of mtp-1f1b, against a plain model in one process."""

from dataclasses import astuple, replace

import pytest
import torch

from reference_workloads.mtp_1f1b.settings import Settings, validate
from reference_workloads.mtp_1f1b.trainer import Trainer
from reference_workloads.runtime import Runtime, random_delays
from tests.workloads.mtp_reference import Reference
from tests.workloads.ranks import run_on_ranks

VARIANTS = ["serial", "baseline", "reordered"]
SMALL = Settings(
    layers=2,
    micro_batches=3,
    batch=2,
    sequence=16,
    hidden=32,
    heads=2,
    experts=8,
    top_k=2,
    expert_hidden=64,
    shared_hidden=32,
    vocabulary=23,
    mtp_loss_scale=0.3,
    learning_rate=0.1,
)
PIPELINED = replace(SMALL, pipeline_stages=2, virtual_stages=2, micro_batches=4, layers=3)


def train(device, variant, settings, seed, steps, link_rate):
    def snapshot(pick):
        return {name: pick(p).float().cpu().clone() for name, p in trainer.model.named_parameters()}

    with random_delays(seed), Runtime(device, link_rate) as runtime:
        validate(variant, settings, runtime.world_size, device.type)
        trainer = Trainer(variant, settings, runtime)
        batches = [[part.cpu() for part in astuple(batch)] for batch in trainer.batches]
        record = {"weights": snapshot(lambda p: p.data), "batches": batches, "steps": []}
        for _ in range(steps):
            losses = trainer.step()
            runtime.join()
            losses = [loss.result().tolist() for loss in losses]
            record["steps"].append((losses, snapshot(lambda p: p.grad)))
        return record


def check(variant, settings, device, ranks, *, seed=None, steps=2, link_rate=None, error=1e-4):
    """From the second step on, this also checks the optimiser."""
    records = run_on_ranks(train, ranks, variant, settings, seed, steps, link_rate, device=device)
    weights = {name: w for record in records for name, w in record["weights"].items()}
    reference = Reference(settings, weights)
    last_stage = records[-ranks // settings.pipeline_stages :]
    for step in range(steps):
        losses, gradients = reference.step([record["batches"] for record in last_stage])
        got = torch.tensor([record["steps"][step][0] for record in last_stage])
        torch.testing.assert_close(got, losses, rtol=error, atol=0)
        for record in records:
            for name, gradient in record["steps"][step][1].items():
                assert (gradient - gradients[name]).norm() <= error * gradients[name].norm(), name
    return gradients


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_one_stage(device, ranks, variant, seed):
    gradients = check(variant, SMALL, device, ranks, seed=seed)
    assert all(gradient.any() for gradient in gradients.values())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("ranks", [4])
def test_two_stages_of_two_chunks(device, ranks, variant, seed):
    check(variant, PIPELINED, device, ranks, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"layers": 5},  # Chunks of 1, 2, 1 and 2 layers.
        {"layers": 6, "micro_batches": 2},
        {"layers": 2, "virtual_stages": 1, "micro_batches": 5},
        {"early_attn_memory_release": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("ranks", [4])
def test_other_pipelines(device, ranks, changes):
    check("reordered", replace(PIPELINED, **changes), device, ranks, seed=3, steps=1, link_rate=1e8)


@pytest.mark.slow
def test_three_stages():
    settings = replace(PIPELINED, pipeline_stages=3, micro_batches=6, layers=5)
    check("reordered", settings, "cpu", 6, seed=4, steps=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"delay_wgrad": False},
        {"early_attn_memory_release": True},
        {"micro_batches": 1, "layers": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("ranks", [2])
def test_options(device, ranks, changes):
    check("reordered", replace(SMALL, **changes), device, ranks, seed=5)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [4])
def test_a_rank_that_gets_no_tokens(device, ranks):
    settings = replace(SMALL, batch=1, sequence=2, micro_batches=1, experts=4, top_k=1, layers=3)
    gradients = check("reordered", settings, device, ranks, steps=1, link_rate=1e8)
    assert not all(gradient.any() for name, gradient in gradients.items() if "fc1" in name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "experts"), [("serial", 4), ("baseline", 8), ("reordered", 64)]
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_mxfp8(device, ranks, variant, experts):
    # Another order of summation can tip an element to the next FP8 value, hence the tolerance.
    # Without quantisation the gradients are several times further off.
    settings = replace(SMALL, mxfp8=True, layers=1, micro_batches=2, experts=experts)
    check(variant, settings, device, ranks, seed=7, steps=1, error=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2])
def test_bfloat16(device, ranks):
    # Every token takes every expert, since bfloat16 would tip some of the router's close calls.
    settings = replace(SMALL, dtype="bfloat16", experts=4, top_k=4, layers=1)
    check("reordered", settings, device, ranks, steps=1, error=0.05)
