"""The parallel linears against ordinary ones in a single process."""

import pytest
import torch
from torch import nn

from reference_workloads.overlapped_linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    sum_replicated_gradients,
)
from tests.workloads.linear_reference import (
    CONFIGS,
    PlainBlock,
    block_like,
    own_part,
    parallel_group,
    share,
    tokens_of,
)
from tests.workloads.ranks import run_on_ranks

SEQUENCE, BATCH, HIDDEN, HEADS, FFN = 8, 3, 24, 4, 40


def compare_block(group, device, data_seed=0, frozen=(), micro_batches=2):
    torch.manual_seed(data_seed)
    plain = PlainBlock(HIDDEN, HEADS, FFN).to(device, torch.float64)
    block = block_like(plain, group)
    for model in plain, block:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(word in name for word in frozen))

    for _ in range(micro_batches):
        x, grad = torch.randn(2, SEQUENCE, BATCH, HIDDEN, dtype=torch.float64, device=device)
        shard = tokens_of(x, group).clone().requires_grad_("input" not in frozen)
        expected, actual = plain(x.requires_grad_()), block(shard)
        expected.backward(grad)
        actual.backward(tokens_of(grad, group))
        torch.testing.assert_close(actual, tokens_of(expected, group))
        if shard.requires_grad:
            torch.testing.assert_close(shard.grad, tokens_of(x.grad, group))

    sum_replicated_gradients(block, group)
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in block.named_parameters()},
        {
            name: own_part(name, parameter.grad, group) if parameter.requires_grad else None
            for name, parameter in plain.named_parameters()
        },
    )


def check_block(device, config, seed, **options):
    with parallel_group(device, config, seed) as group:
        compare_block(group, device, **options)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("seed", [None, 1], ids=["prompt", "delayed"])
@pytest.mark.parametrize("config", CONFIGS)
def test_outputs_and_gradients_match_a_plain_block(device, ranks, config, seed):
    run_on_ranks(check_block, ranks, CONFIGS[config], seed, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["knob off", "ring scatter"])
@pytest.mark.parametrize("frozen", [("weight",), ("input", "norm", "qkv")], ids="+".join)
def test_frozen_tensors_get_no_gradient_and_the_others_are_right(config, frozen):
    run_on_ranks(check_block, 2, CONFIGS[config], 2, frozen=frozen, micro_batches=1)


def check_subgroups(device, groups, config):
    with parallel_group(device, config, 3, groups=groups) as group:
        members = next(ranks for ranks in groups if group.runtime.rank in ranks)
        if HEADS % group.size == 0:
            compare_block(group, device, data_seed=members[0], micro_batches=1)
        compare_layers(group, device)


def compare_layers(group, device, bias=False, autocast=False):
    """A column and a row layer on 2-D input, with sizes that suit 1 to 4 ranks."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(12, 24, bias), nn.Linear(24, 12, bias)).to(device)
    layers = nn.Sequential(
        ColumnParallelLinear(12, 24, group, "fc1", bias=bias),
        RowParallelLinear(24, 12, group, "fc2", bias=bias),
    )
    for layer, source in zip(layers, plain, strict=True):
        layer.load_unsharded(source.weight, source.bias)
    x = torch.randn(12, 12, device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        expected, actual = plain(x), layers(share(x, group))
    expected.sum().backward()
    actual.sum().backward()
    tolerance = {"atol": 0.03, "rtol": 0.03} if autocast else {}
    torch.testing.assert_close(actual, share(expected, group), **tolerance)
    for dim, (layer, source) in enumerate(zip(layers, plain, strict=True)):
        expected_grad = share(source.weight.grad, group, dim)
        torch.testing.assert_close(layer.weight.grad, expected_grad, **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [[[0, 2], [1, 3]], [[0, 1, 3], [2]]], ids=["2+2", "3+1"])
def test_groups_of_any_size_work_side_by_side(groups):
    run_on_ranks(check_subgroups, 4, groups, CONFIGS["ring scatter"])


def check_modes(device):
    with parallel_group(device, CONFIGS["knob on"]) as group:
        compare_layers(group, device, bias=True, autocast=True)
        torch.manual_seed(0)
        plain = PlainBlock(HIDDEN, HEADS, FFN).double()
        block = block_like(plain, group)
        x = torch.randn(SEQUENCE, BATCH, HIDDEN, dtype=torch.float64)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                torch.testing.assert_close(block(share(x, group)), share(plain(x), group))

        loss = block(share(x, group)).square().sum()
        loss.backward(retain_graph=True)
        once = block.attention.qkv.weight.grad.clone()
        loss.backward()
        torch.testing.assert_close(block.attention.qkv.weight.grad, 2 * once)


@pytest.mark.slow
def test_autocast_inference_and_a_retained_graph():
    run_on_ranks(check_modes, 2)


def check_refusals(device):
    with parallel_group(device, CONFIGS["knob on"]) as group:
        column = ColumnParallelLinear(8, 8, group, "qkv")
        row = RowParallelLinear(8, 8, group, "proj")
        for misuse, message in [
            (lambda: ColumnParallelLinear(8, 8, group, "fc2"), "named qkv or fc1"),
            (lambda: RowParallelLinear(7, 8, group, "fc2"), "7 input features do not divide"),
            (lambda: column(torch.zeros(4, 6)), r"\[sequence, ..., 8\], not \[4, 6\]"),
            (lambda: column(torch.zeros(4, 8).double()), "float64 on cpu, but the weight"),
            (lambda: row(torch.zeros(3, 2, 4)), "divides among 2 ranks, not 3"),
            (lambda: row.load_unsharded(torch.zeros(8, 8)), "expected parameters of shapes"),
        ]:
            with pytest.raises(ValueError, match=message):
                misuse()
        compare_layers(group, device)


@pytest.mark.slow
def test_misuse_is_refused_and_leaves_the_group_usable():
    run_on_ranks(check_refusals, 2)
