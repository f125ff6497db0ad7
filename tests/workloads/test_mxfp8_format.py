"""The MXFP8 format against a scalar definition that shares no code with it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reference_workloads.runtime import mxfp8


def e4m3_value(code):
    exponent, mantissa = code >> 3, code & 7
    return mantissa * 2.0**-9 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)


def encode_block(values):
    """The scale byte and data bytes of one block, by search."""
    largest = max(abs(value) for value in values)
    scale = next(byte for byte in range(255) if largest <= 448 * 2.0 ** (byte - 127))
    data = []
    for value in values:
        target = abs(value) * 2.0 ** (127 - scale) if scale else 0.0
        code = min(range(127), key=lambda code: (abs(e4m3_value(code) - target), code % 2))
        data.append(code | (0x80 if math.copysign(1, value) < 0 else 0))
    return scale, data


def gaussian(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def with_outlier_columns(matrix):
    matrix[:, ::32] *= 2.0**20
    return matrix


@pytest.mark.slow
@given(
    st.lists(st.floats(-1024, 1024, width=16), min_size=32, max_size=32),
    st.integers(-125, 110),
)
def test_a_block_has_the_bytes_of_the_definition(values, exponent):
    block = torch.tensor([values]) * 2.0**exponent
    scale, data = encode_block(block[0].tolist())
    for quantized in mxfp8.quantize(block, "row"), mxfp8.quantize(block.T, "column"):
        assert quantized.scales.item() == scale
        assert quantized.data.flatten().tolist() == data


@pytest.mark.parametrize(
    ("largest", "scale", "represented"),
    [
        (448.0, 127, 448.0),
        (449.0, 128, 448.0),
        (500.0, 128, 512.0),
        (1.0, 119, 1.0),
        (-1.75, 119, -1.75),
        (0.0, 0, 0.0),
        (2.0**-120, 0, 0.0),
        (math.inf, 254, math.inf),
        (math.nan, 255, math.nan),
    ],
)
def test_scales_round_up_and_special_values_survive(largest, scale, represented):
    block = torch.zeros(1, 32)
    block[0, 5] = largest
    quantized = mxfp8.quantize(block, "row")
    assert quantized.scales.item() == scale
    assert quantized.dequantize()[0, 5].item() == pytest.approx(represented, abs=0, nan_ok=True)


@pytest.mark.parametrize(("layout", "shape"), [("row", (64, 3)), ("column", (2, 96))])
def test_shards_quantise_to_the_rows_of_the_whole(layout, shape):
    matrix = with_outlier_columns(gaussian(64, 96))
    whole = mxfp8.quantize(matrix, layout)
    shards = [mxfp8.quantize(shard, layout) for shard in matrix.chunk(2)]
    assert whole.scales.shape == shape == mxfp8.scales_shape(64, 96, layout)
    assert torch.equal(whole.data, torch.cat([shard.data for shard in shards]))
    assert torch.equal(whole.scales, torch.cat([shard.scales for shard in shards]))


def test_an_outlier_column_wipes_out_its_row_blocks_but_no_column_block():
    matrix = with_outlier_columns(gaussian(128, 128))

    def error_in_ordinary_column(layout):
        restored = mxfp8.quantize(matrix, layout).dequantize()
        return ((restored - matrix)[:, 1].norm() / matrix[:, 1].norm()).item()

    assert error_in_ordinary_column("column") < 0.04
    assert error_in_ordinary_column("row") > 0.5


def test_gemms_are_exact_on_values_that_the_format_holds():
    x, w, dy = (
        gaussian(*shape, seed).mul(3).round().clamp(-8, 8)
        for seed, shape in enumerate([(32, 64), (96, 64), (32, 96)])
    )
    q = mxfp8.quantize
    assert torch.equal(mxfp8.fprop(q(x, "row"), q(w, "row")), x @ w.T)
    assert torch.equal(mxfp8.dgrad(q(dy, "row"), q(w, "column")), dy @ w)
    assert torch.equal(mxfp8.wgrad(q(dy, "column"), q(x, "column")), dy.T @ x)


def test_a_gemm_refuses_blocks_that_lie_across_its_sum():
    by_row, by_column = (mxfp8.quantize(gaussian(32, 32), way) for way in ("row", "column"))
    with pytest.raises(ValueError, match="needs a column-wise operand"):
        mxfp8.wgrad(by_row, by_column)


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ((32, 48), "row", "multiple of 32 columns"),
        ((48, 32), "column", "multiple of 32 rows"),
        ((32, 32, 32), "row", "needs a matrix"),
        ((32, 32), "diagonal", "'row' or 'column'"),
    ],
)
def test_unusable_input_is_refused(shape, layout, message):
    with pytest.raises(ValueError, match=message):
        mxfp8.quantize(torch.zeros(shape), layout)
