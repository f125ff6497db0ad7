"""Which training and serving frameworks a process has imported."""

import sys
from contextlib import suppress

# Each one's module, and the name under which it is installed.
_FRAMEWORKS = {
    "accelerate": "accelerate",
    "colossalai": "colossalai",
    "deep_ep": "deep_ep",
    "deepspeed": "deepspeed",
    "lightning": "lightning",
    "megatron.bridge": "megatron-bridge",
    "megatron.core": "megatron-core",
    "nemo": "nemo-toolkit",
    "pytorch_lightning": "pytorch-lightning",
    "sglang": "sglang",
    "tensorrt_llm": "tensorrt-llm",
    "torchrec": "torchrec",
    "torchtitan": "torchtitan",
    "transformer_engine": "transformer-engine",
    "transformers": "transformers",
    "vllm": "vllm",
}


def imported_frameworks() -> dict[str, str | None]:
    """Their modules, each with its version where that is known. Nothing more is imported."""
    return {name: _version(name) for name in _FRAMEWORKS if sys.modules.get(name) is not None}


def _version(name: str) -> str | None:
    # The module's own comes first: a clone on PYTHONPATH can hide an installed release.
    if isinstance(own := getattr(sys.modules[name], "__dict__", {}).get("__version__"), str):
        return str(own)
    from importlib.metadata import PackageNotFoundError, version

    with suppress(PackageNotFoundError):
        return version(_FRAMEWORKS[name])
    return None
