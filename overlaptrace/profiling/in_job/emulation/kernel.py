"""Builds `kernel.cu` with NVRTC, which comes with torch, and launches it through the driver."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .refusals import not_emulated
from .values import Fill

SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 544  # As NCCL's kernels have.
_MOST_FILLS = 64
_BYTES = 0
_KINDS = {
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float32: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
}
# From cuda.h.
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class _Fill(ctypes.Structure):
    _fields_ = (
        ("target", ctypes.c_void_p),
        ("source", ctypes.c_void_p),
        ("target_bytes", ctypes.c_uint64),
        ("source_bytes", ctypes.c_uint64),
        ("factor", ctypes.c_float),
        ("kind", ctypes.c_short),
        ("clean", ctypes.c_short),
        ("own_copy", ctypes.c_int),
    )


class Job(ctypes.Structure):
    _fields_ = (
        ("time_ns", ctypes.c_uint64),
        ("total_bytes", ctypes.c_uint64),
        ("count", ctypes.c_uint64),
        ("fills", _Fill * _MOST_FILLS),
    )

    @classmethod
    def of(cls, fills: Sequence[Fill], time_ns: float) -> "Job":
        job = cls(round(time_ns), 0, len(fills))
        for place, fill in enumerate(fills):
            source, target = fill.source, fill.target
            size = (source if target is None else target).nbytes
            job.total_bytes += size
            is_alike = target is None or target.dtype == source.dtype
            job.fills[place] = _Fill(
                None if target is None else target.data_ptr(),
                source.data_ptr(),
                size,
                source.nbytes,
                fill.factor,
                _KINDS.get(source.dtype, _BYTES) if is_alike else _BYTES,
                fill.clean,
                -1 if fill.own_copy is None else fill.own_copy,
            )
        return job


def split_fills(fills: Sequence[Fill]) -> tuple[list[Fill], list[Fill]]:
    """Those that the kernel carries out, and those that are left to torch's operators."""
    own: list[Fill] = []
    others: list[Fill] = []
    for fill in fills:
        target = fill.source if fill.target is None else fill.target
        if target.numel():
            fits = _is_flat(target) and _is_flat(fill.source) and len(own) < _MOST_FILLS
            fits &= _only_copies(fill) or fill.source.dtype in _KINDS
            (own if fits else others).append(fill)
    return own, others


def _only_copies(fill: Fill) -> bool:
    return fill.factor == 1 and not fill.clean and fill.own_copy is None


def _is_flat(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_contiguous()


def compile_for(nvrtc: ctypes.CDLL, architecture: str, name: str) -> bytes:
    """The binary of a kernel of that name, for a GPU such as `sm_90`."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), SOURCE.read_bytes(), b"kernel.cu", 0, None, None
    )

    def fetch(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    options = f"--gpu-architecture={architecture} --std=c++17 -DNAME={name}".encode().split()
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 3)(*options)):
            log = fetch("ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            raise not_emulated(f"{architecture}, for which NVRTC said: {log}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _load_nvrtc() -> ctypes.CDLL:
    """torch has usually loaded it. Otherwise it is in one of NVIDIA's wheels."""
    name = f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}"
    in_wheels = (found for path in sys.path for found in Path(path).glob(f"nvidia/*/lib/{name}"))
    for candidate in (name, *map(str, in_wheels)):
        try:
            return ctypes.CDLL(candidate)
        except OSError:
            continue
    raise not_emulated(
        f"a GPU without {name}", "Install the package nvidia-cuda-nvrtc for torch's CUDA."
    )


class Kernel:
    """Each collective's kernel, made by `build(name)` in about a second when first needed."""

    def __init__(self, driver: ctypes.CDLL, build: Callable[[str], bytes], device: int) -> None:
        self._driver, self._build = driver, build
        self._functions: dict[str, ctypes.c_void_p] = {}
        handle, most = ctypes.c_int(), ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(handle), device)
        self._call(
            "cuDeviceGetAttribute", ctypes.byref(most), _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle
        )
        # With half of an SM's, a block has no room for another or for a large GEMM's beside it.
        self._shared_bytes = most.value // 2 + 1024

    def launch(
        self, collective: str, fills: Sequence[Fill], time_ns: float, blocks: int, stream: int
    ) -> None:
        """The job is passed by value, so a CUDA graph keeps it."""
        job = Job.of(fills, time_ns)
        self._call(
            "cuLaunchKernel",
            self._function(collective),
            *(blocks, 1, 1, _THREADS, 1, 1, self._shared_bytes),
            ctypes.c_void_p(stream),
            (ctypes.c_void_p * 1)(ctypes.addressof(job)),
            None,
        )

    def capture_id(self, stream: int) -> int:
        """The number of the CUDA graph that the stream is being captured in."""
        status, number = ctypes.c_int(), ctypes.c_uint64()
        self._call(
            "cuStreamGetCaptureInfo_v2",
            *(ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number)),
            *(None, None, None),
        )
        return number.value

    def _function(self, collective: str) -> ctypes.c_void_p:
        if collective not in self._functions:
            name = f"emulated_collective_{collective}"
            module, function = ctypes.c_void_p(), ctypes.c_void_p()
            self._call("cuModuleLoadData", ctypes.byref(module), self._build(name))
            self._call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
            self._call(
                "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, self._shared_bytes
            )
            self._functions[collective] = function
        return self._functions[collective]

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._driver, name)(*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorName(code, ctypes.byref(text))
            cause = (text.value or b"").decode() or code
            raise RuntimeError(f"{name} failed with {cause} for an emulated collective")


@cache
def kernel_for(device: int) -> Kernel:
    major, minor = torch.cuda.get_device_capability(device)
    build = partial(compile_for, _load_nvrtc(), f"sm_{major}{minor}")
    return Kernel(ctypes.CDLL("libcuda.so.1"), build, device)
