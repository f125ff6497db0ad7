"""Margins, grids and the maths of the norms, in one process."""

import itertools
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F

from reference_workloads.layernorm_sm_margin.backend import NormSpec
from reference_workloads.layernorm_sm_margin.grid import Capacity, resident_blocks
from reference_workloads.layernorm_sm_margin.margins import VARIABLES, Margins, resolve_margins
from reference_workloads.layernorm_sm_margin.norm import LayerNorm, RMSNorm
from reference_workloads.layernorm_sm_margin.slots import Slots
from tests.conftest import ROOT, missing

KINDS = list(itertools.product([LayerNorm, RMSNorm], [False, True]))
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for variable in [*VARIABLES.values(), "TRITON_INTERPRET"]:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def triton():
    try:
        import triton
    except ImportError:
        missing("triton is not installed")
    return triton


def run_against_reference(kind, zero_centered, shape, dtype, margin, device="cpu"):
    """Check y and all gradients against PyTorch's own norm in float64, and return them."""
    torch.manual_seed(0)
    norm = kind(shape[-1], 1e-3, zero_centered_gamma=zero_centered, sm_margin=margin, dtype=dtype)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    norm.to(device)
    x = (torch.randn(shape) * 2 + 3).to(device, dtype).requires_grad_()
    dy = torch.randn(shape).to(device, dtype)
    inputs = [x, *norm.parameters()]
    y = norm(x)
    actual = [y, *torch.autograd.grad(y, inputs, dy)]
    assert torch.equal(norm.infer(x, torch.empty_like(x)), y)

    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    plain = F.layer_norm if kind is LayerNorm else F.rms_norm
    y = plain(wide[0], shape[-1:], wide[1] + zero_centered, *wide[2:], eps=1e-3)
    for got, expected in zip(actual, [y, *torch.autograd.grad(y, wide, dy.double())], strict=True):
        assert got.dtype == dtype
        assert (got - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max()
    return actual


def check_kernels(device):
    """Cover a ragged last pass, padded columns, both row counts and several passes a block."""
    for kind, zero_centered in KINDS:
        # A margin of 131 leaves 4 blocks of the modelled device for 10 passes.
        few = 131 if device == "cpu" else 16
        narrow = run_against_reference(kind, zero_centered, (37, 50), torch.float32, few, device)
        full = run_against_reference(kind, zero_centered, (37, 50), torch.float32, 0, device)
        assert torch.equal(narrow[0], full[0])
        assert torch.equal(narrow[1], full[1])
    run_against_reference(LayerNorm, False, (150, 8), torch.float16, 0, device)
    run_against_reference(RMSNorm, True, (2, 3, 2100), torch.bfloat16, few, device)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("kind", "zero_centered"), KINDS)
def test_outputs_and_gradients_match_pytorch(kind, zero_centered, dtype):
    full = run_against_reference(kind, zero_centered, (3, 23, 50), dtype, 0)
    narrow = run_against_reference(kind, zero_centered, (3, 23, 50), dtype, 131)
    assert torch.equal(full[0], narrow[0])
    assert torch.equal(full[1], narrow[1])


@pytest.mark.parametrize(("kind", "zero_centered"), KINDS)
def test_a_new_norm_has_a_scale_of_one(kind, zero_centered):
    x = torch.tensor([[3.0, -3.0]])
    torch.testing.assert_close(kind(2, 0.0, zero_centered_gamma=zero_centered)(x), x / 3)


def test_one_is_added_to_gamma_in_float32():
    norm = RMSNorm(2, 0.0, zero_centered_gamma=True, dtype=torch.bfloat16)
    torch.nn.init.constant_(norm.weight, 2**-10)
    assert norm(torch.ones(2)).tolist() == pytest.approx([1 + 2**-10] * 2)


def test_an_empty_batch_gives_zero_gradients():
    norm = LayerNorm(4)
    norm(torch.empty(0, 4)).sum().backward()
    assert norm.weight.grad.tolist() == [0.0] * 4


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(4, 2), "last dimension must be 4"), (torch.ones(4).double(), "float64")],
)
def test_a_wrong_input_is_refused(x, message):
    with pytest.raises(ValueError, match=message):
        LayerNorm(4)(x)


@pytest.mark.parametrize("out", [torch.empty(3, 4), torch.empty(4, 4).half(), torch.empty(4, 4).T])
def test_a_wrong_output_tensor_is_refused(out):
    with pytest.raises(ValueError, match="out must be contiguous"):
        LayerNorm(4).infer(torch.ones(4, 4), out)


@pytest.mark.parametrize(
    ("argument", "environment", "expected"),
    [
        (0, {}, (0, 0, 0)),
        (8, {}, (8, 8, 8)),
        (0, {"FWD": "16", "BWD": "12"}, (16, 12, 0)),
        (8, {"INF": "0"}, (8, 8, 0)),
        ({"forward": 2}, {"FWD": "16", "INF": "4"}, (2, 0, 4)),
    ],
)
def test_margins_come_from_arguments_and_variables(monkeypatch, argument, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(f"NVTE_{name}_LAYERNORM_SM_MARGIN", value)
    assert resolve_margins(argument) == Margins(*expected)


@pytest.mark.parametrize("argument", [-1, 1.5, True, {"fwd": 1}, {"forward": -1}])
def test_a_bad_margin_is_refused(argument):
    with pytest.raises(ValueError, match="sm_margin"):
        resolve_margins(argument)


@pytest.mark.parametrize("text", ["-1", "many", ""])
def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("NVTE_BWD_LAYERNORM_SM_MARGIN", text)
    with pytest.raises(ValueError, match="NVTE_BWD_LAYERNORM_SM_MARGIN"):
        RMSNorm(4)


def test_grad_mode_chooses_the_margin_and_variables_are_read_once(monkeypatch):
    monkeypatch.setenv("NVTE_INF_LAYERNORM_SM_MARGIN", "30")
    norm = LayerNorm(8, sm_margin={"forward": 10, "backward": 20}).eval()
    monkeypatch.setenv("NVTE_INF_LAYERNORM_SM_MARGIN", "1")
    assert norm.grid(10_000, torch.float32) == 122 * 4
    with torch.no_grad():
        assert norm.train().grid(10_000, torch.float32) == 102 * 4
        assert norm.grid(10_000, torch.float32, backward=True) == 112 * 4


def test_the_grid_follows_the_margin_until_rows_run_out():
    device = Capacity(sms=132, blocks_per_sm=7)
    assert [device.grid(margin, 8192, 4096) for margin in (0, 16, 131)] == [924, 812, 7]
    assert [device.grid(16, 9, hidden) for hidden in (4096, 1024)] == [9, 3]
    with pytest.raises(ValueError, match="use 0 to 131"):
        device.grid(132, 8192, 4096)


@pytest.mark.parametrize(
    ("warps", "registers", "shared_bytes", "blocks"),
    [(4, 16, 0, 16), (4, 72, 0, 7), (4, 65, 0, 7), (8, 128, 0, 2), (4, 32, 57 * 1024, 3)],
)
def test_occupancy_is_the_tightest_of_an_h100s_limits(warps, registers, shared_bytes, blocks):
    h100 = {"sm_threads": 2048, "sm_shared_bytes": 228 * 1024}
    kernel = {"warps": warps, "registers": registers, "shared_bytes": shared_bytes}
    assert resident_blocks(**kernel, **h100) == blocks


def test_slots_are_shared_only_when_both_tasks_fit():
    slots = Slots(Capacity(sms=10, blocks_per_sm=2), timeout_s=0.01)
    with slots.claim(16), slots.claim(4), pytest.raises(TimeoutError), slots.claim(1):
        pass


def test_slots_go_to_the_earlier_claim_even_if_it_arrives_later():
    slots = Slots(Capacity(sms=1, blocks_per_sm=1))
    order = []

    def run(name, claim):
        with claim:
            order.append(name)

    first, second = slots.claim(1), slots.claim(1)
    eager = threading.Thread(target=run, args=("second", second))
    eager.start()
    eager.join(0.05)
    run("first", first)
    eager.join()
    assert order == ["first", "second"]


@pytest.mark.slow
def test_the_triton_kernels_in_the_interpreter(triton):
    # Triton reads the variable when it is imported, so this needs a process of its own.
    code = (
        f"import sys, {__name__} as tests; tests.check_kernels('cpu');"
        "assert 'reference_workloads.layernorm_sm_margin.kernels' in sys.modules"
    )
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("centered", [True, False])
def test_the_triton_kernels_compile_for_sm_90(triton, centered, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from reference_workloads.layernorm_sm_margin import kernels, triton_backend

    class DriverWithoutDevice:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", DriverWithoutDevice())
    finalize = kernels.norm_backward_finalize
    for kernel in (kernels.persistent_norm_forward, kernels.persistent_norm_backward, finalize):
        # What is compiled here must not be launched later on a real device of another kind.
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    spec = NormSpec(4096 if centered else 1000, centered, True, 1e-5, *[torch.bfloat16] * 2)
    compiled = [
        triton_backend.compile_kernel(spec, backward=False),
        triton_backend.compile_kernel(spec, backward=True),
        finalize.warmup(torch.float32, torch.bfloat16, 116, spec.hidden, 32, grid=(1,)),
    ]
    for kernel in compiled:
        assert re.search(r"\.target sm_90", kernel.asm["ptx"])
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert all("%nctaid.x" in kernel.asm["ptx"] for kernel in compiled[:2])
