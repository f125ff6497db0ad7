"""Which sizes the layers can take on so many ranks. None of it needs a process group."""

from reference_workloads.definition import MXFP8_BLOCK
from reference_workloads.overlapped_linear.config import COLUMN_LAYERS, ParallelConfig


def check_linear(
    name: str, in_features: int, out_features: int, config: ParallelConfig, ranks: int
) -> None:
    """Raise ValueError if the linear layer of that name cannot be built."""
    shape, split_dim = [out_features, in_features], 0 if name in COLUMN_LAYERS else 1
    if shape[split_dim] % ranks:
        side = ("output", "input")[split_dim]
        raise ValueError(
            f"{name}: its {shape[split_dim]} {side} features do not divide among {ranks} ranks"
        )
    shape[split_dim] //= ranks
    if config.mxfp8 and any(size % MXFP8_BLOCK for size in shape):
        raise ValueError(
            f"{name}: MXFP8 needs both sides of each rank's weight to be multiples of "
            f"{MXFP8_BLOCK}, and on {ranks} ranks it is {shape[0]} x {shape[1]}"
        )
    config.check_layer(name, ranks, scattered_features=shape[1 - split_dim])


def check_attention(hidden: int, heads: int, config: ParallelConfig, ranks: int) -> None:
    """Raise ValueError if self-attention cannot be built."""
    if hidden % heads:
        raise ValueError(f"hidden ({hidden}) must be a multiple of heads ({heads})")
    if heads % ranks:
        raise ValueError(f"{heads} heads do not divide among {ranks} ranks")
    check_linear("qkv", hidden, 3 * hidden, config, ranks)
    check_linear("proj", hidden, hidden, config, ranks)


def check_tokens(sequence: int, batch: int, config: ParallelConfig, ranks: int) -> None:
    """Raise ValueError if `sequence` x `batch` tokens cannot be sharded and quantised."""
    shards = ranks if config.sequence_parallel else 1
    if sequence % shards:
        raise ValueError(
            f"sequence parallelism needs a sequence length that divides among {ranks} ranks, "
            f"not {sequence}"
        )
    tokens = sequence // shards * batch
    if config.mxfp8 and tokens % MXFP8_BLOCK:
        raise ValueError(
            f"MXFP8 needs a multiple of {MXFP8_BLOCK} tokens on each rank, and a sequence of "
            f"{sequence} with a batch of {batch} on {ranks} ranks gives {tokens}"
        )
