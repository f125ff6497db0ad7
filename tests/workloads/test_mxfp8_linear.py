"""The MXFP8 linears against the same quantised products in a single process."""

import pytest
import torch
from torch import nn

from reference_workloads.overlapped_linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    sum_replicated_gradients,
)
from reference_workloads.overlapped_linear.mxfp8_workload import WORKLOAD
from reference_workloads.runtime import mxfp8, random_delays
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

TOKENS, NARROW, WIDE = 128, 96, 128
BASELINE = {**CONFIGS["knob on"], "overlap_wgrad_gather": False}
MXFP8_CONFIGS = {**CONFIGS, "gather after dgrad": BASELINE}


def rounded(matrix, layout):
    return mxfp8.quantize(matrix, layout).dequantize().double()


def products(x, weight, grad):
    """Y, dX and dW, each from operands whose blocks lie along the dimension that it sums over."""
    return (
        rounded(x, "row") @ rounded(weight, "row").T,
        rounded(grad, "row") @ rounded(weight, "column"),
        rounded(grad, "column").T @ rounded(x, "column"),
    )


def with_outliers(rows, columns, device):
    """On Gaussian data the two layouts hold equal values, and using the wrong one would pass."""
    matrix = torch.randn(rows, columns, device=device)
    matrix[:, ::32] *= 2.0**20
    return matrix


def worst_error(actual, expected, dim):
    """By row or by column, because the outliers would swamp one overall norm."""
    return ((actual - expected).norm(dim=dim) / expected.norm(dim=dim)).max().item()


def run_layer(group, device, name, wanted=("input", "weight")):
    """This rank's Y, dX and dW, and the same parts of the single-process results."""
    torch.manual_seed(0)
    is_column = name == "fc1"
    features = (NARROW, WIDE) if is_column else (WIDE, NARROW)
    x, grad = (with_outliers(TOKENS, width, device) for width in features)
    weight = with_outliers(features[1], features[0], device)
    layer_type = ColumnParallelLinear if is_column else RowParallelLinear
    layer = layer_type(*features, group, name, bias=False).requires_grad_("weight" in wanted)
    layer.load_unsharded(weight)

    sides = [lambda tensor: tokens_of(tensor, group), lambda tensor: share(tensor, group, 1)]
    input_part, output_part = sides if is_column else reversed(sides)
    shard = input_part(x).clone().requires_grad_("input" in wanted)
    out = layer(shard)
    out.backward(output_part(grad))
    y, dx, dw = products(x, weight, grad)
    expected = output_part(y), input_part(dx), share(dw, group, 0 if is_column else 1)
    return (out.detach(), shard.grad, layer.weight.grad), expected


def check_layers(device, config, seed, wanted=("input", "weight"), rounds=1):
    with parallel_group(device, {**config, "mxfp8": True}, seed) as group:
        for name in ["fc1", "fc2"] * rounds:
            (y, *gradients), (expected_y, *expected) = run_layer(group, device, name, wanted)
            assert worst_error(y, expected_y, 1) < 1e-4
            for kind, actual, reference in zip(
                ("input", "weight"), gradients, expected, strict=True
            ):
                if kind in wanted:
                    assert max(worst_error(actual, reference, dim) for dim in (0, 1)) < 1e-3
                else:
                    assert actual is None


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("config", MXFP8_CONFIGS)
def test_layers_match_the_single_process_products(device, ranks, config):
    for seed in None, 1:
        run_on_ranks(check_layers, ranks, MXFP8_CONFIGS[config], seed, device=device)


@pytest.mark.slow
def test_layers_survive_many_patterns_of_delay(device):
    """A missing wait shows only if the stream that it skips stalls and the waiting one does not."""
    run_on_ranks(check_layers, 2, CONFIGS["knob on"], 6, rounds=20, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", ["input", "weight"])
def test_one_gradient_alone(wanted):
    run_on_ranks(check_layers, 2, CONFIGS["knob on"], 2, (wanted,))


def test_this_data_would_expose_a_wgrad_that_reused_the_row_wise_gather():
    torch.manual_seed(0)
    x, grad = with_outliers(TOKENS, WIDE, "cpu"), with_outliers(TOKENS, NARROW, "cpu")
    right, wrong = (rounded(grad, way).T @ rounded(x, "column") for way in ("column", "row"))
    assert worst_error(wrong, right, 1) > 0.5


def layer_results(device, config, seed):
    with parallel_group(device, {**config, "mxfp8": True}, seed) as group:
        return [tensor.cpu() for tensor in run_layer(group, device, "fc2")[0]]


def step_results(device, variant, seed):
    # Attention's backward pass is not reproducible on CUDA, whatever the linears do.
    settings = {"sequence": 64, "batch": 2, "hidden": 128, "ffn": 256, "heads": 4}
    settings["model"] = "block" if device.type == "cpu" else "mlp"
    with random_delays(seed), WORKLOAD.build(variant, settings, device, None) as step:
        return {name: tensor.cpu() for name, tensor in step().items()}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_variants_agree_bit_for_bit(device, ranks):
    for function, baseline, overlapped in [
        (layer_results, BASELINE, CONFIGS["knob on"]),
        (step_results, "baseline", "overlapped"),
    ]:
        before = run_on_ranks(function, ranks, baseline, None, device=device)
        after = run_on_ranks(function, ranks, overlapped, 4, device=device)
        torch.testing.assert_close(after, before, rtol=0, atol=0)


class QuantizedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return rounded(x, "row") @ rounded(weight, "row").T

    @staticmethod
    def backward(ctx, grad):
        return products(*ctx.saved_tensors, grad)[1:]


class QuantizedLinear(nn.Linear):
    def forward(self, x):
        product = QuantizedProduct.apply(x.flatten(0, 1), self.weight)
        return product.unflatten(0, x.shape[:2]) + self.bias


def check_block(device, config):
    torch.manual_seed(0)
    plain = PlainBlock(128, 4, 128, QuantizedLinear).to(device, torch.float64)
    x, grad = torch.randn(2, 64, 2, 128, dtype=torch.float64, device=device)
    expected = plain(x.requires_grad_())
    expected.backward(grad)
    with parallel_group(device, {**config, "mxfp8": True}, 5) as group:
        block = block_like(plain, group)
        shard = share(x.detach(), group).requires_grad_()
        actual = block(shard)
        actual.backward(share(grad, group))
        sum_replicated_gradients(block, group)
    pairs = {"output": (actual, share(expected, group)), "x": (shard.grad, share(x.grad, group))}
    for name, parameter in plain.named_parameters():
        pairs[name] = block.get_parameter(name).grad, own_part(name, parameter.grad, group)
    return max(((got - right).norm() / right.norm()).item() for got, right in pairs.values())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("config", ["gather after dgrad", "knob on"])
def test_a_block_matches_a_plain_one_with_quantised_products(device, ranks, config):
    errors = run_on_ranks(check_block, ranks, MXFP8_CONFIGS[config], device=device)
    # Another order of summation can tip an element into the next E4M3 value, 6 to 12 % away.
    assert max(errors) < 0.02
