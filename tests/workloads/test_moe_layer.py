"""The MoE layer against a single-process reference, and the workload's traces."""

import pytest
import torch
import torch.nn.functional as F

import overlaptrace
from reference_workloads.moe_reduce_scatter.layer import MoELayer, MoEShape
from reference_workloads.moe_reduce_scatter.workload import WORKLOAD
from reference_workloads.runtime import Runtime, random_delays
from tests.workloads.ranks import run_on_ranks, trace_workload
from tests.workloads.test_moe_collectives import open_sums

TOKENS, HIDDEN = 12, 16
NAMES = ("x", "router", "projection", "up", "down")


def run_layer(sums, device, reduce_scatter, split_last_dim, top_k, dtype):
    """This rank's tensors and their gradients. With 12 tokens, some of 16 experts get none."""
    layer = MoELayer(
        MoEShape(HIDDEN, 6, 16, top_k),
        sums,
        reduce_scatter=reduce_scatter,
        split_last_dim=split_last_dim,
        device=device,
        dtype=dtype,
    )
    generator = torch.Generator().manual_seed(100 + sums.communicator.rank)
    x = torch.randn(TOKENS, HIDDEN // sums.communicator.size, generator=generator)
    tensors = {"x": x.to(device, dtype).requires_grad_(), **dict(layer.named_parameters())}
    y = layer(tensors["x"])
    y.sin().sum().backward()
    with torch.inference_mode():
        assert torch.equal(layer(tensors["x"]), y)
    gradients = {f"d{name}": tensor.grad for name, tensor in tensors.items()}
    return {key: value.detach().cpu() for key, value in (tensors | gradients | {"y": y}).items()}


def run_both_variants(device, split_last_dim, top_k, seed):
    """Check that the variants and the fallback agree bit for bit; return the float32 results."""
    with random_delays(seed), Runtime(device) as runtime:
        buffered, fallback = open_sums(runtime), open_sums(runtime, buffer_bytes=0)
        for dtype in (torch.bfloat16, torch.float32):
            first, *others = (
                run_layer(sums, device, reduce_scatter, split_last_dim, top_k, dtype)
                for sums, reduce_scatter in [(buffered, False), (buffered, True), (fallback, True)]
            )
            for other in others:
                torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first


def reference(top_k, x, router, projection, up, down):
    outputs = []
    for token in x @ projection.T:
        gates, experts = (router @ token).softmax(0).topk(top_k)
        visits = zip(gates, experts, strict=True)
        outputs.append(token + sum(gate * down[e] @ F.gelu(up[e] @ token) for gate, e in visits))
    return torch.stack(outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split_last_dim", "top_k", "seed"),
    [(False, 1, None), (False, 3, 1), (True, 1, 2), (True, 2, None)],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_outputs_and_gradients_match_one_process(device, ranks, split_last_dim, top_k, seed):
    results = run_on_ranks(run_both_variants, ranks, split_last_dim, top_k, seed, device=device)

    def whole(key):
        parts = [result[key].double() for result in results]
        if key.endswith("router") and not split_last_dim:
            assert all(torch.equal(part, parts[0]) for part in parts)
            return parts[0]
        by_rows = key.endswith(("up", "down")) or (key == "y" and not split_last_dim)
        return torch.cat(parts, dim=0 if by_rows else 1)

    inputs = {name: whole(name).requires_grad_() for name in NAMES}
    y = reference(top_k, **inputs)
    y.sin().sum().backward()
    torch.testing.assert_close(whole("y"), y, rtol=1e-4, atol=1e-5)
    for name, tensor in inputs.items():
        torch.testing.assert_close(whole(f"d{name}"), tensor.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "split_last_dim"), [(2, False), (4, False), (4, True)])
def test_the_trace_loses_the_all_gather_half_and_overlaps_nothing(tmp_path, ranks, split_last_dim):
    settings = {"tokens": 64, "hidden": 32, "ffn": 8, "split_last_dim": split_last_dim}
    size = 64 * 32 * 4
    for variant, collective in [("baseline", "all_reduce"), ("reduce-scatter", "reduce_scatter")]:
        name = "reference_workloads.moe_reduce_scatter.workload:WORKLOAD"
        folder = trace_workload(name, variant, tmp_path / variant, settings, ranks=ranks)
        rows = overlaptrace.load(folder).intervals.filter(rank=0, step=0).sort("start_ns")
        rows = rows.drop_nulls("correlation")  # Keep the stream's own tasks.
        total, routing, dispatch, combine = rows.filter(kind="comm").to_dicts()
        assert (total["collective"], total["bytes"], total["group_size"]) == (
            collective,
            size,
            ranks,
        )
        assert routing["label"] == ("router_sum forward" if split_last_dim else "token_counts")
        assert (dispatch["collective"], dispatch["bytes"]) == ("all_to_all", size // ranks)
        assert combine["collective"] == "all_to_all"
        assert (rows["start_ns"][1:] >= rows["end_ns"][:-1]).all()


def backward_step(device):
    settings = {"tokens": 8, "hidden": 8, "ffn": 4, "backward": True}
    outputs = []
    for variant in WORKLOAD.variants:
        with WORKLOAD.build(variant, settings, device, None) as step:
            outputs.append(step().detach())
    assert torch.equal(*outputs)


@pytest.mark.slow
def test_the_workload_trains_alike_in_both_variants():
    run_on_ranks(backward_step, 2)


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"tokens": 1023}, 2, "tokens=1023 must be a positive multiple of the 2 ranks"),
        ({"hidden": 510}, 4, "hidden=510"),
        ({"experts": 6}, 4, "experts=6"),
        ({"top_k": 9}, 2, "top_k=9"),
        ({"ffn": 0}, 2, "ffn must be at least 1"),
        ({"buffer_bytes": -1}, 2, "buffer_bytes"),
        ({"timeout_s": float("nan")}, 2, "timeout_s"),
        ({"dtype": "int8"}, 2, "float32 or bfloat16"),
        ({}, 1, "at least 2 ranks"),
    ],
)
def test_bad_settings_are_refused_before_any_rank_starts(settings, ranks, message):
    with pytest.raises(ValueError, match=message):
        WORKLOAD.check("baseline", settings, ranks, "cpu")


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_defaults_divide_and_fit_the_peer_buffer(device, ranks):
    WORKLOAD.check("reduce-scatter", {}, ranks, device)
    defaults = WORKLOAD.defaults(device)
    element = getattr(torch, defaults["dtype"]).itemsize
    assert defaults["tokens"] * defaults["hidden"] * element <= defaults["buffer_bytes"]
