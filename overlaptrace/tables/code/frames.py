"""Sorts a trace's Python frames into modules, the user's code and installed libraries."""

import re
import sys
from dataclasses import dataclass

import polars as pl

from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.tables.batch import PROCESS, RawBatch, merged, processes_in
from overlaptrace.tables.training.marks import by_name

_OWN_SOURCE, _OWN_MODULE = "overlaptrace:source ", "overlaptrace:module "
_FUNCTION = re.compile(r"(.+?)\((\d+)\): .*", re.DOTALL)
_MODULE = re.compile(r"nn\.Module: (.+?)(_\d+)?")
_INSTALLED = re.compile(r"(.*/)?(site|dist)-packages/")
_PYTHONS_OWN = re.compile(r"/lib(64)?/python3[\d.t]*/")
# Inductor names the files that it writes by a hash.
_GENERATED = re.compile(r"torchinductor_|(^|/)[a-z0-9]{2}/c[a-z0-9]{51}\.py$")
_COMPILED_MODULE = re.compile(r"(^|\.)(compiled_)?submod_\d+$|^(Graph|Wrapper)Module$")
_NEVER = {"torch", "functorch", "triton", "overlaptrace"}
# No job runs through Python's modules of these names, and users do give them to their own code.
_STANDARD = sys.stdlib_module_names - {"code", "profile", "trace"}
# torch.profiler cuts `site-packages` from a path, so only the name says what is installed.
# Megatron-LM, torchtitan and the like are left out: their users run, and edit, a checkout.
_USUALLY_INSTALLED = {
    *("accelerate", "apex", "bitsandbytes", "click", "colossalai", "composer", "datasets"),
    *("deep_ep", "deep_gemm", "deepspeed", "diffusers", "einops", "fairscale", "fbgemm_gpu"),
    *("fire", "flash_attn", "flashinfer", "horovod", "hydra", "liger_kernel", "lightning"),
    *("lightning_fabric", "lightning_utilities", "numpy", "nvtx", "peft", "pytorch_lightning"),
    *("ray", "sgl_kernel", "sglang", "tensorrt_llm", "timm", "torchao", "torchaudio"),
    *("torchmetrics", "torchrec", "torchvision", "tqdm", "transformer_engine", "transformers"),
    *("trl", "typer", "typing_extensions", "vllm", "wandb", "wrapt", "xformers"),
}
_WRAPPERS = [
    *("CheckpointWrapper", "DeepSpeedEngine", "DistributedDataParallel"),
    *("FullyShardedDataParallel", "OptimizedModule"),
]


@dataclass(frozen=True)
class Frames:
    """Host ranges, each with the `name` that a row inside it is given."""

    modules: pl.DataFrame
    user: pl.DataFrame
    library: pl.DataFrame


def python_frames(batch: RawBatch) -> pl.DataFrame:
    """Each process's frames. What `record --stacks` added replaces torch's."""
    torchs = batch.ops.filter(pl.col("python") & ~PROCESS.is_in(processes_in(batch.marks)))
    return merged([batch.marks, torchs.select(batch.marks.columns)])


def sorted_frames(frames: pl.DataFrame) -> Frames:
    names = frames["name"]

    def named(name: pl.Series) -> pl.DataFrame:
        return frames.select("thread", "start_ns", "end_ns", name=name).drop_nulls("name")

    return Frames(
        modules=_unwrapped(named(by_name(names, _module))),
        user=named(by_name(names, lambda name: _source(name, installed=False))),
        library=named(by_name(names, lambda name: _source(name, installed=True))),
    )


def _module(name: str) -> str | None:
    if name.startswith(_OWN_MODULE):
        module = name.removeprefix(_OWN_MODULE)
    elif found := _MODULE.fullmatch(name):
        module = found[1]
    else:
        return None
    return None if _COMPILED_MODULE.search(module) else module


def _source(name: str, *, installed: bool) -> str | None:
    """`file:line` of a frame in an installed library, or else of one in the user's code."""
    if is_own := name.startswith(_OWN_SOURCE):
        path, _, line = name.removeprefix(_OWN_SOURCE).rpartition(":")
    elif function := _FUNCTION.fullmatch(name):
        path, line = function[1].replace("\\", "/"), function[2]
    else:
        return None
    file = _INSTALLED.sub("", path)
    package = file.partition("/")[0].removesuffix(".py")
    # The rest are launchers such as `bin/vllm`, and code that was made from a string.
    is_written = file.endswith(".py") and not _GENERATED.search(file)
    is_pythons = not is_own and (package in _STANDARD or _PYTHONS_OWN.search(file))
    if not is_written or is_pythons or package in _NEVER:
        return None
    is_installed = file != path or (not is_own and package in _USUALLY_INSTALLED)
    return f"{file}:{line}" if is_installed == installed else None


def _unwrapped(modules: pl.DataFrame) -> pl.DataFrame:
    """Names a wrapper, which gathers or broadcasts, after the first module that it calls."""
    modules = modules.sort("thread", "start_ns", -pl.col("end_ns"), maintain_order=True)
    is_wrapper = NAME.is_in(_WRAPPERS)

    def of_next(column: str) -> pl.Expr:
        return pl.when(~is_wrapper).then(column).backward_fill().over("thread")

    is_inside = of_next("start_ns") < pl.col("end_ns")
    return modules.with_columns(name=pl.when(is_inside).then(of_next("name")).otherwise(NAME))
