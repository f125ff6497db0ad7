"""Which training and serving frameworks a process has imported, and which it uses."""

import gc
import sys
import traceback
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
# By their names in `explain`: a package of each, and a class in it that a job which uses it holds.
_SIGNS_OF_USE = {
    "ddp": ("torch.nn.parallel.distributed", "DistributedDataParallel"),
    "deepspeed": ("deepspeed.runtime", "DeepSpeedEngine"),
    "fsdp1": ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    "fsdp2": ("torch.distributed.fsdp", "FSDPModule"),
    "megatron": ("megatron.core", "MegatronModule"),
    "pipelining": ("torch.distributed.pipelining", "_PipelineSchedule"),
    "sglang": ("sglang.srt", "GroupCoordinator"),
    "torchtitan": ("torchtitan.trainer", "Trainer"),
    "transformer_engine": ("transformer_engine.pytorch", "TransformerEngineBaseModule"),
    "vllm": ("vllm", "GroupCoordinator"),
    "zero3": ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"),
}


def imported_frameworks() -> dict[str, str | None]:
    """Their modules, each with its version where that is known. Nothing more is imported."""
    return {name: _version(name) for name in _FRAMEWORKS if sys.modules.get(name) is not None}


def frameworks_in_use() -> tuple[str, ...]:
    """Those whose model wrapper or engine exists, or whose code is running on this thread.

    An import shows nothing: transformers and accelerate import DeepSpeed wherever it is installed.
    The stack is for jobs that call gc.freeze(), which hides their objects.
    """
    classes = _classes_with_instances()
    stack = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__") for frame, _ in stack)
    running = {each for each in modules if not _is_in(each, "torch")}  # Both FSDPs share a package.
    return tuple(
        framework
        for framework, (package, sign) in _SIGNS_OF_USE.items()
        if any(_is_in(module, package) for module in running)
        or any(each.__name__ == sign and _is_in(each.__module__, package) for each in classes)
    )


def _classes_with_instances() -> list[type]:
    # No other thread can run inside this line, so none finds its half-built tuples held by us.
    types = list(map(type, gc.get_objects()))
    distinct = dict(zip(map(id, types), types, strict=True))  # Not every class can be hashed.
    return [base for each in distinct.values() for base in each.__mro__]


def _is_in(module: object, package: str) -> bool:
    return isinstance(module, str) and f"{module}.".startswith(f"{package}.")


def _version(name: str) -> str | None:
    # The module's own comes first: a clone on PYTHONPATH can hide an installed release.
    if isinstance(own := getattr(sys.modules[name], "__dict__", {}).get("__version__"), str):
        return str(own)
    from importlib.metadata import PackageNotFoundError, version

    with suppress(PackageNotFoundError):
        return version(_FRAMEWORKS[name])
    return None
