"""What the two linear workloads share: their settings, and the checks of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from reference_workloads.definition import Workload, check_dtype, imported_on_call, setting
from reference_workloads.overlapped_linear.config import ParallelConfig
from reference_workloads.overlapped_linear.sizes import check_attention, check_linear, check_tokens

T = TypeVar("T")
S = TypeVar("S", bound="BlockSettings")

_make_step = imported_on_call("reference_workloads.overlapped_linear.step:make_step")
_LAYERS = {"block": ("qkv", "proj", "fc1", "fc2"), "mlp": ("fc1", "fc2"), "fc2": ("fc2",)}


@dataclass(frozen=True)
class BlockSettings:
    sequence: int = setting(192, "tokens in a sequence", cuda=4096)
    batch: int = setting(2, "sequences in a step")
    hidden: int = setting(1024, "hidden size", cuda=8192)
    ffn: int = setting(4096, "width of the MLP", cuda=32768)
    heads: int = setting(8, "attention heads", cuda=64)
    model: str = setting("block", "block (a transformer block), mlp (its second half) or fc2 alone")
    dtype: str = setting("float32", "float32 or bfloat16", cuda="bfloat16")
    ub_tp_comm_overlap_cfg: dict[str, Any] = setting(  # noqa: RUF009 (it returns a field)
        {}, "method, num_splits and aggregate by GEMM, as in fc2_fprop.num_splits=2"
    )


def other_default(name: str, default: T, *, cuda: T) -> T:
    """A field of `BlockSettings` with other defaults."""
    return setting(default, BlockSettings.__dataclass_fields__[name].metadata["help"], cuda=cuda)


def block_workload(
    *,
    summary: str,
    variants: Mapping[str, str],
    settings: type[S],
    configure: Callable[[str, S], ParallelConfig],
    link_rate: float,
    notes: Sequence[str] = (),
) -> Workload[S]:
    """A workload whose variants differ only in what `configure(variant, settings)` returns."""
    return Workload(
        summary=summary,
        variants=variants,
        settings=settings,
        make_step=lambda variant, own, runtime: _make_step(own, configure(variant, own), runtime),
        validate=lambda variant, own, ranks, device: _check(own, configure(variant, own), ranks),
        link_rate=link_rate,
        notes=lambda device: notes,
    )


def _check(settings: BlockSettings, config: ParallelConfig, ranks: int) -> None:
    """Raise ValueError if this model cannot run on `ranks` ranks."""
    for name in ("sequence", "batch", "hidden", "ffn", "heads"):
        if getattr(settings, name) < 1:
            raise ValueError(f"{name} must be at least 1, not {getattr(settings, name)}")
    check_dtype(settings.dtype)
    if settings.model not in _LAYERS:
        raise ValueError(f"model must be one of {', '.join(_LAYERS)}, not {settings.model!r}")
    layers = _LAYERS[settings.model]
    for gemm in settings.ub_tp_comm_overlap_cfg:
        if not gemm.startswith(layers):
            raise ValueError(
                f"ub_tp_comm_overlap_cfg.{gemm} has no effect with model={settings.model}; "
                "set model=block, or remove it"
            )
    check_tokens(settings.sequence, settings.batch, config, ranks)
    if "qkv" in layers:
        check_attention(settings.hidden, settings.heads, config, ranks)
    if "fc1" in layers:
        check_linear("fc1", settings.hidden, settings.ffn, config, ranks)
    check_linear("fc2", settings.ffn, settings.hidden, config, ranks)
