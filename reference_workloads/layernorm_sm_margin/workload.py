"""The workload `layernorm-sm-margin`."""

import importlib.util
from dataclasses import dataclass

from reference_workloads.definition import Workload, check_dtype, imported_on_call, setting
from reference_workloads.layernorm_sm_margin.grid import MODELLED, check_row_fits


@dataclass(frozen=True)
class Settings:
    tokens: int = setting(3072, "tokens on each rank", cuda=16384)
    hidden: int = setting(1024, "features of a token", cuda=4096)
    ffn: int = setting(16, "inner width of a block's MLP", cuda=2048)
    layers: int = setting(10, "blocks, each with one bucket of parameters", cuda=24)
    norm: str = setting("layernorm", "layernorm or rmsnorm")
    zero_centered_gamma: bool = setting(False, "store gamma - 1 instead of gamma")
    margin: int = setting(16, "SMs that a norm leaves free", cuda=32)
    comm_sms: int = setting(16, "SMs that a gather takes in the CPU model; unused on CUDA")
    dtype: str = setting("float32", "float32 or bfloat16", cuda="bfloat16")


def _validate(variant: str, settings: Settings, ranks: int, device: str) -> None:
    if ranks < 2:
        raise ValueError(f"this workload needs at least 2 ranks, not {ranks}")
    for name in ("tokens", "hidden", "ffn", "layers"):
        if getattr(settings, name) < 1:
            raise ValueError(f"{name} must be at least 1, not {getattr(settings, name)}")
    if settings.norm not in ("layernorm", "rmsnorm"):
        raise ValueError(f"norm must be layernorm or rmsnorm, not {settings.norm!r}")
    check_dtype(settings.dtype)
    if not 1 <= settings.comm_sms <= MODELLED.sms:
        raise ValueError(f"comm_sms must be 1 to {MODELLED.sms}, not {settings.comm_sms}")
    sms = MODELLED.sms
    if device == "cuda":
        check_row_fits(settings.hidden)
        if importlib.util.find_spec("triton") is None:
            raise ValueError("the norm kernels need Triton on CUDA; run `pip install triton`")
        import torch  # Only the device knows how many SMs there are to spare.

        if torch.cuda.is_available():
            sms = torch.cuda.get_device_properties().multi_processor_count
    if not 0 <= settings.margin < sms:
        raise ValueError(f"margin must be 0 to {sms - 1} with {sms} SMs, not {settings.margin}")


def _notes(device: str) -> list[str]:
    if device != "cpu":
        return []
    return [
        f"SM occupancy is modelled: {MODELLED.sms} SMs decide when a norm or a gather may start. "
        "The maths is real, and the slower norm that a margin causes on a GPU is not modelled."
    ]


WORKLOAD = Workload(
    summary="A validation pass whose norms leave SMs free for the parameter all-gather",
    variants={
        "baseline": "the margin applies to training only, so these norms fill the device",
        "margin": "the margin also applies without gradients",
    },
    settings=Settings,
    make_step=imported_on_call("reference_workloads.layernorm_sm_margin.step:make_step"),
    validate=_validate,
    link_rate=5e6,
    notes=_notes,
)
