"""The workload `moe-reduce-scatter`."""

from dataclasses import dataclass

from reference_workloads.definition import Workload, check_dtype, imported_on_call, setting
from reference_workloads.moe_reduce_scatter.sizes import MoEShape, check_buffers, check_divides


@dataclass(frozen=True)
class Settings:
    tokens: int = setting(1024, "tokens in a step, over all ranks", cuda=4096)
    hidden: int = setting(512, "features of a token", cuda=4096)
    ffn: int = setting(128, "inner width of an expert", cuda=4096)
    experts: int = setting(8, "experts, over all ranks", cuda=16)
    top_k: int = setting(1, "experts that each token visits")
    split_last_dim: bool = setting(False, "give each rank a block of features, not of tokens")
    backward: bool = setting(False, "also run the backward pass, the same in both variants")
    buffer_bytes: int = setting(64 << 20, "peer buffer; larger messages go through all-to-all")
    timeout_s: float = setting(60.0, "seconds to wait at a peer-buffer barrier")
    dtype: str = setting("float32", "float32 or bfloat16", cuda="bfloat16")

    @property
    def shape(self) -> MoEShape:
        return MoEShape(self.hidden, self.ffn, self.experts, self.top_k)


def _validate(variant: str, settings: Settings, ranks: int, device: str) -> None:
    if ranks < 2:
        raise ValueError(f"this workload needs at least 2 ranks, not {ranks}")
    settings.shape.check(ranks)
    check_divides("tokens", settings.tokens, ranks)
    check_buffers(settings.buffer_bytes, settings.timeout_s)
    check_dtype(settings.dtype)


WORKLOAD = Workload(
    summary="An MoE layer that reduce-scatters its input: less traffic, no overlap",
    variants={
        "baseline": "all-reduce, split, all-to-all",
        "reduce-scatter": "reduce-scatter over peer buffers, all-to-all",
    },
    settings=Settings,
    make_step=imported_on_call("reference_workloads.moe_reduce_scatter.step:make_step"),
    validate=_validate,
    link_rate=40e6,
    notes=lambda device: [
        "This change removes traffic and overlaps nothing: overlap is 0 % in both variants, "
        "so compare exposed time. A reduce-scatter moves half of what an all-reduce does, although "
        "both count the same message size."
    ],
)
