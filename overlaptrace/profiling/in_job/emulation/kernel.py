"""Builds `kernel.cu` with NVRTC, which comes with torch, and launches it through the driver."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .refusals import not_emulated
from .values import Fill

COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce"),
    *("gather", "scatter", "barrier", "send", "recv", "send_recv"),
)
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
_CAPTURE_ACTIVE = 1


class _Fill(ctypes.Structure):
    _fields_ = (
        ("target", ctypes.c_void_p),
        ("source", ctypes.c_void_p),
        ("target_bytes", ctypes.c_uint64),
        ("source_bytes", ctypes.c_uint64),
        ("factor", ctypes.c_double),
        ("kind", ctypes.c_int),
        ("clean", ctypes.c_int),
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
            job.fills[place] = _Fill(
                None if target is None else target.data_ptr(),
                source.data_ptr(),
                size,
                source.nbytes,
                fill.factor,
                _BYTES if _only_copies(fill) else _KINDS[source.dtype],
                fill.clean,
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
    return fill.factor == 1 and not fill.clean


def _is_flat(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_contiguous()


def source_code() -> str:
    kernels = "".join(f"COLLECTIVE({name})\n" for name in COLLECTIVES)
    return Path(__file__).with_suffix(".cu").read_text() + kernels


def compile_for(nvrtc: ctypes.CDLL, architecture: str) -> bytes:
    """The binary for a GPU such as `sm_90`."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source_code().encode(), b"kernel.cu", 0, None, None
    )

    def fetch(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    options = (f"--gpu-architecture={architecture}".encode(), b"--std=c++17")
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 2)(*options)):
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
    """The kernels of `binary`, in the current context of `driver`."""

    def __init__(self, driver: ctypes.CDLL, binary: bytes, device: int) -> None:
        self._driver = driver
        module, handle, most = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        self._call("cuModuleLoadData", ctypes.byref(module), binary)
        self._call("cuDeviceGet", ctypes.byref(handle), device)
        self._call(
            "cuDeviceGetAttribute", ctypes.byref(most), _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle
        )
        # With half of an SM's, a block has no room for another or for a large GEMM's beside it.
        self._shared_bytes = most.value // 2 + 1024
        self._functions = {name: ctypes.c_void_p() for name in COLLECTIVES}
        for name, function in self._functions.items():
            symbol = f"emulated_collective_{name}".encode()
            self._call("cuModuleGetFunction", ctypes.byref(function), module, symbol)
            self._call(
                "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, self._shared_bytes
            )

    def launch(
        self, collective: str, fills: Sequence[Fill], time_ns: float, blocks: int, stream: int
    ) -> None:
        """The job is passed by value, so a CUDA graph keeps it."""
        job = Job.of(fills, time_ns)
        self._call(
            "cuLaunchKernel",
            self._functions[collective],
            *(blocks, 1, 1, _THREADS, 1, 1, self._shared_bytes),
            ctypes.c_void_p(stream),
            (ctypes.c_void_p * 1)(ctypes.addressof(job)),
            None,
        )

    def capture_id(self, stream: int) -> int | None:
        """The number of the CUDA graph that the stream is being captured in, if any."""
        status, number = ctypes.c_int(), ctypes.c_uint64()
        self._call(
            "cuStreamGetCaptureInfo_v2",
            *(ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number)),
            *(None, None, None),
        )
        return number.value if status.value == _CAPTURE_ACTIVE else None

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._driver, name)(*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorName(code, ctypes.byref(text))
            cause = (text.value or b"").decode() or code
            raise RuntimeError(f"{name} failed with {cause} for an emulated collective")


@cache
def kernel_for(device: int) -> Kernel:
    major, minor = torch.cuda.get_device_capability(device)
    binary = compile_for(_load_nvrtc(), f"sm_{major}{minor}")
    with torch.cuda.device(device):
        torch.cuda.Event().record()  # The driver's calls need a context on this thread.
        return Kernel(ctypes.CDLL("libcuda.so.1"), binary, device)
