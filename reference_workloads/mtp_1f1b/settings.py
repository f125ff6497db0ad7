"""Sizes and options, and where they put each rank."""

import math
from dataclasses import dataclass, fields

from reference_workloads.definition import MXFP8_BLOCK, check_dtype, setting


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The model, the batch and the schedule's options."""

    layers: int = setting(1, "decoder layers; the MTP layer comes on top")
    micro_batches: int = setting(6, "micro-batches per step", cuda=8)
    batch: int = setting(1, "sequences per micro-batch on each rank", cuda=2)
    sequence: int = setting(1024, "tokens per sequence", cuda=4096)
    hidden: int = setting(64, "hidden size", cuda=4096)
    heads: int = setting(4, "attention heads", cuda=32)
    experts: int = setting(4, "routed experts per layer, over all ranks", cuda=16)
    top_k: int = setting(2, "experts per token", cuda=4)
    expert_hidden: int = setting(896, "inner size of a routed expert", cuda=2048)
    shared_hidden: int = setting(128, "inner size of the shared expert", cuda=2048)
    vocabulary: int = setting(64, "vocabulary size", cuda=16384)
    dtype: str = setting("float32", "float32 or bfloat16", cuda="bfloat16")
    mxfp8: bool = setting(False, "run the layers' GEMMs in emulated MXFP8")
    delay_wgrad: bool = setting(True, "compute weight gradients later, under communication")
    early_attn_memory_release: bool = setting(
        False, "run attention backward before the forward experts; undoes the reorder's gain"
    )
    pipeline_stages: int = setting(1, "pipeline stages; each gets an equal share of the ranks")
    virtual_stages: int = setting(1, "model chunks on each pipeline stage")
    mtp_loss_scale: float = setting(0.1, "weight of the MTP loss")
    learning_rate: float = setting(0.001, "step size of SGD with momentum")


@dataclass(frozen=True)
class Placement:
    """One rank's part of the model. The ranks of a stage are neighbours and share its experts."""

    settings: Settings
    rank: int
    world_size: int

    @property
    def expert_ranks(self) -> int:
        return self.world_size // self.settings.pipeline_stages

    @property
    def stage(self) -> int:
        return self.rank // self.expert_ranks

    @property
    def expert_rank(self) -> int:
        return self.rank % self.expert_ranks

    @property
    def experts(self) -> range:
        count = self.settings.experts // self.expert_ranks
        return range(self.expert_rank * count, (self.expert_rank + 1) * count)

    @property
    def expert_groups(self) -> list[range]:
        size = self.expert_ranks
        return [range(first, first + size) for first in range(0, self.world_size, size)]

    @property
    def pipeline_groups(self) -> list[range]:
        size = self.expert_ranks
        return [range(first, self.world_size, size) for first in range(size)]

    def layers(self, chunk: int) -> range:
        """A chunk's layers. The MTP layer counts as one, and its number is `settings.layers`."""
        stages, total = self.settings.pipeline_stages, self.settings.layers + 1
        position, chunks = chunk * stages + self.stage, stages * self.settings.virtual_stages
        return range(position * total // chunks, (position + 1) * total // chunks)


def validate(variant: str, settings: Settings, ranks: int, device: str) -> None:
    """Raise ValueError unless `settings` can run on `ranks` ranks."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.type is int and value < 1:
            raise ValueError(f"{field.name} must be at least 1, not {value}")
        if field.type is float and not 0 <= value < math.inf:
            raise ValueError(f"{field.name} must be a finite number of at least 0, not {value}")
    _validate_model(settings)
    _validate_placement(settings, ranks)


def _validate_model(settings: Settings) -> None:
    check_dtype(settings.dtype)
    _require_multiple("hidden", settings.hidden, 2 * settings.heads, "rotary pairs in each head")
    if settings.top_k > settings.experts:
        raise ValueError(f"top_k ({settings.top_k}) must be at most experts ({settings.experts})")
    if settings.mxfp8:
        for name in ("hidden", "expert_hidden", "shared_hidden"):
            _require_multiple(name, getattr(settings, name), MXFP8_BLOCK, "the MXFP8 block")


def _validate_placement(settings: Settings, ranks: int) -> None:
    stages = settings.pipeline_stages
    _require_multiple("the number of ranks", ranks, stages, "pipeline_stages")
    if ranks < 2 * stages:
        raise ValueError(
            f"expert parallelism needs 2 ranks on each pipeline stage: use at least {2 * stages} "
            f"ranks, not {ranks}"
        )
    _require_multiple("experts", settings.experts, ranks // stages, "the ranks on a stage")
    if settings.virtual_stages > 1:
        _require_multiple("micro_batches", settings.micro_batches, stages, "pipeline_stages")
    if stages == 1 and settings.virtual_stages > 1:
        raise ValueError("virtual_stages above 1 needs pipeline_stages above 1")
    chunks = stages * settings.virtual_stages
    if settings.layers + 1 < chunks:
        raise ValueError(
            f"each of the {chunks} model chunks needs a layer: with the MTP layer counted, "
            f"layers must be at least {chunks - 1}, not {settings.layers}"
        )


def _require_multiple(name: str, value: int, factor: int, reason: str) -> None:
    if value % factor:
        raise ValueError(f"{name} must be a multiple of {factor} ({reason}), not {value}")
