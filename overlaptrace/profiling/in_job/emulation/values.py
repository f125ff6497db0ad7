"""What a call leaves in its outputs, if every peer holds the same tensors as this rank.

The values are not those of the real job. They only have to be finite and of the right size.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LARGEST_HALF = 65504.0
# A prime number of 16-byte words, so that the rows of no usual matrix come out alike.
_NOISE_ITEMS = 16 * 4093
_NOISE_DEVIATION = 0.1
# Fewer elements are figures, such as losses or norms, which a script may expect to be equal.
_VARIED_FROM = 256


@dataclass(frozen=True)
class Fill:
    """`target` gets `source` times `factor`, repeated as often as it takes."""

    target: Tensor | None
    """None if the source is only read, as by a send."""
    source: Tensor
    factor: float = 1.0
    clean: bool = False
    """Whether to zero what can only be uninitialised memory: NaN, and what no half can hold."""
    own_copy: int | None = None
    """If given, every other copy of the source varies from it by about a tenth."""


def gathered(target: Tensor, shard: Tensor, rank: int) -> Fill:
    """Were all shards alike, a sharded router would score its experts alike, and use only one."""
    varies = _is_wide_float(shard) and shard.dtype == target.dtype
    return Fill(target, shard, own_copy=rank if varies and shard.numel() >= _VARIED_FROM else None)


def received(target: Tensor) -> Fill:
    """For a broadcast from a peer. The tensor may be this rank's copy, or uninitialised."""
    return Fill(target, target, clean=_is_wide_float(target))


def _is_wide_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def reduced(target: Tensor, source: Tensor, reduction: Any, ranks: int) -> Fill:
    """The reduction of `ranks` copies of `source`. Only a sum differs from one copy."""
    kind, factor = getattr(reduction, "op", reduction), 1.0
    if kind == dist.ReduceOp.SUM:
        factor = ranks
    elif kind == dist.ReduceOp.PREMUL_SUM:
        _, given = reduction.__getstate__()
        # To read a tensor would wait for the GPU. Its usual purpose is a mean.
        factor = 1.0 if isinstance(given, Tensor) else ranks * given
    is_byte_float = source.is_floating_point() and source.element_size() == 1
    return Fill(target, source, 1.0 if source.dtype == torch.bool or is_byte_float else factor)


def unknown(target: Tensor) -> Fill:
    """For data that only a peer has. Zeros would send every token to one expert."""
    return Fill(target, _noise(target.dtype, target.device))


@cache
def _noise(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made without torch's generator, whose state is the job's and is locked in a CUDA graph."""
    with torch.inference_mode(False):
        if not (dtype.is_floating_point or dtype.is_complex):
            return torch.ones(16, dtype=dtype, device=device)
        places = torch.arange(_NOISE_ITEMS, dtype=torch.float64, device=device)
        noise = (places.square().sin() * _NOISE_DEVIATION * 2**0.5).to(dtype)
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).synchronize()  # Any stream may read it from now on.
    return noise


@cache
def _factors(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (1 + _noise(dtype, device)).repeat(count // _NOISE_ITEMS + 1)


def apply(fills: Iterable[Fill]) -> None:
    """Carries them out with torch's own operators, unseen by autograd as a collective is."""
    with torch.inference_mode():
        for fill in fills:
            if fill.target is not None and fill.target.numel():
                _apply(fill.target.data, fill.source.data, fill)


def _apply(target: Tensor, source: Tensor, fill: Fill) -> None:
    if target.numel() != source.numel() or not target.is_set_to(source):
        _repeat_into(target, source, fill.own_copy)
    if fill.factor != 1:
        is_whole = not (target.is_floating_point() or target.is_complex())
        target.mul_(round(fill.factor) if is_whole else fill.factor)
    if target.dtype == torch.float16 and (fill.factor != 1 or fill.own_copy is not None):
        target.clamp_(-LARGEST_HALF, LARGEST_HALF)
    if fill.clean:
        target.masked_fill_(~(target.abs() <= LARGEST_HALF), 0)


def _repeat_into(target: Tensor, source: Tensor, own_copy: int | None) -> None:
    own, source = target.contiguous(), source.reshape(-1)
    if source.untyped_storage().data_ptr() == own.untyped_storage().data_ptr():
        source = source.clone()  # An all-gather in place.
    flat = own.view(-1)
    if flat.dtype != source.dtype:
        flat, source = flat.view(torch.uint8), source.contiguous().view(torch.uint8)
    copies, rest = divmod(len(flat), len(source))
    rows = flat[: len(flat) - rest].view(copies, len(source))
    if own_copy is None:
        rows.copy_(source)
    else:
        factors = _factors(1 << (copies + len(source)).bit_length(), flat.dtype, flat.device)
        torch.mul(source, factors.as_strided(rows.shape, (1, 1)), out=rows)
        rows[own_copy] = source
    if rest:
        flat[-rest:].copy_(source[:rest])
    if not target.is_contiguous():
        target.copy_(own)
