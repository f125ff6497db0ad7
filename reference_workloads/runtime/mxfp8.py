"""MXFP8: E4M3 elements that share one power-of-two (E8M0) scale per block of 32.

The format is real, byte for byte. The GEMMs are emulated: they dequantise and multiply in float32.
A hardware GEMM needs its blocks to lie along the dimension that it sums over, so the three GEMMs
of a linear layer insist on the same layouts here.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from reference_workloads.definition import MXFP8_BLOCK

BLOCK = MXFP8_BLOCK
E4M3_MAX = 448.0

_SCALE_MAX = 254
_SCALE_NAN = 255
_SMALLEST_SCALE = 2.0**-127
_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()

Layout = Literal["row", "column"]
"""Where a block lies in a matrix: along a row (1 x 32) or down a column (32 x 1)."""


@dataclass(frozen=True, slots=True)
class MXTensor:
    """A quantised [R, C] matrix. Both parts are uint8, which every backend can send.

    `data` is [R, C] in either layout. `scales` is [R, C/32] row-wise and [R/32, C] column-wise.
    """

    data: Tensor
    scales: Tensor
    layout: Layout

    def dequantize(self) -> Tensor:
        """The values that the bytes stand for, in float32."""
        values = _decode_data(self.data)
        blocks, axis = _blocks(values, self.layout)
        blocks.mul_(_decode_scales(self.scales).unsqueeze(axis))
        return blocks.reshape(values.shape)


def scales_shape(rows: int, columns: int, layout: Layout) -> tuple[int, int]:
    """The shape of the scales of a [rows, columns] matrix."""
    return (rows, columns // BLOCK) if layout == "row" else (rows // BLOCK, columns)


def quantize(matrix: Tensor, layout: Layout) -> MXTensor:
    """Quantise a matrix. Scales round up, so that no element overflows."""
    if layout not in ("row", "column"):
        raise ValueError(f"an MXFP8 layout is 'row' or 'column', not {layout!r}")
    if matrix.dim() != 2 or matrix.shape[1 if layout == "row" else 0] % BLOCK:
        counted = "columns" if layout == "row" else "rows"
        raise ValueError(
            f"{layout}-wise MXFP8 needs a matrix with a multiple of {BLOCK} {counted}, "
            f"not shape {list(matrix.shape)}"
        )
    blocks, axis = _blocks(matrix.detach().float(), layout)
    scales = _encode_scales(blocks.abs().amax(axis))
    # The smallest scale marks a block too small to represent: unscaled, it rounds to zeros.
    inverse = _decode_scales(_SCALE_MAX - scales).masked_fill_(scales == 0, 1.0)
    scaled = (blocks * inverse.unsqueeze(axis)).clamp_(-E4M3_MAX, E4M3_MAX)
    data = scaled.to(torch.float8_e4m3fn).view(torch.uint8).reshape(matrix.shape)
    return MXTensor(data.contiguous(), scales.contiguous(), layout)


def fprop(inputs: MXTensor, weight: MXTensor) -> Tensor:
    """Y = X W^T in float32. It sums over input features, so both operands are row-wise."""
    return _operand(inputs, "row") @ _operand(weight, "row").T


def dgrad(grad_output: MXTensor, weight: MXTensor) -> Tensor:
    """dX = dY W in float32. It sums over output features: dY is row-wise, W column-wise."""
    return _operand(grad_output, "row") @ _operand(weight, "column")


def wgrad(grad_output: MXTensor, inputs: MXTensor) -> Tensor:
    """dW = dY^T X in float32. It sums over tokens, so both operands are column-wise."""
    return _operand(grad_output, "column").T @ _operand(inputs, "column")


def _operand(tensor: MXTensor, layout: Layout) -> Tensor:
    if tensor.layout != layout:
        raise ValueError(
            f"this GEMM needs a {layout}-wise operand and got a {tensor.layout}-wise one; "
            "quantise it again from the high-precision tensor"
        )
    return tensor.dequantize()


def _blocks(matrix: Tensor, layout: Layout) -> tuple[Tensor, int]:
    """The matrix with one more axis, of length 32, and the index of that axis."""
    rows, columns = matrix.shape
    if layout == "row":
        return matrix.reshape(rows, columns // BLOCK, BLOCK), 2
    return matrix.reshape(rows // BLOCK, BLOCK, columns), 1


def _encode_scales(largest: Tensor) -> Tensor:
    """127 + ceil(log2(largest / 448)), from the float's bits: a floating log2 rounds wrongly."""
    ratio = largest * (1 / E4M3_MAX)
    # Any mantissa bit carries into the exponent field, whose bias is 127 too.
    biased = (ratio.view(torch.int32) + _MANTISSA_MASK) >> _MANTISSA_BITS
    biased.clamp_(max=_SCALE_MAX)
    biased.masked_fill_(ratio <= _SMALLEST_SCALE, 0)
    biased.masked_fill_(ratio.isnan(), _SCALE_NAN)
    return biased.to(torch.uint8)


def _decode_data(data: Tensor) -> Tensor:
    if data.is_cuda:
        return data.view(torch.float8_e4m3fn).float()
    # A CPU converts one element at a time; looking the 256 values up is several times faster.
    return _E4M3_VALUES.index_select(0, data.flatten().int()).view(data.shape)


def _decode_scales(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()
