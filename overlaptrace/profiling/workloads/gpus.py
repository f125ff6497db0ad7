"""Finds the GPUs that PyTorch can use. It asks their driver, as torch takes seconds to import."""

import ctypes
import runpy
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_NONE_SEEN = "PyTorch sees no GPU"


@dataclass(frozen=True)
class Gpus:
    uuids: list[str] = field(default_factory=list)
    """In CUDA's order, and only those that CUDA_VISIBLE_DEVICES leaves."""
    obstacle: str | None = None
    """Why there are none."""


def usable_gpus() -> Gpus:
    cuda, hip = _torch_build()
    if hip is not None:
        return _ask_torch()
    if cuda is None:
        return Gpus(obstacle="this PyTorch has no CUDA")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus(obstacle="there is no NVIDIA driver")
    return _ask_driver(driver, cuda)


def _torch_build() -> tuple[str | None, str | None]:
    """The versions of CUDA and of ROCm's HIP that the installed torch was built for."""
    spec = find_spec("torch")
    assert spec is not None
    assert spec.origin is not None
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return build["cuda"], build["hip"]


def _ask_driver(driver: ctypes.CDLL, cuda: str) -> Gpus:
    """None of these calls makes a context, so this process takes no memory on any GPU."""
    count, version = ctypes.c_int(), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    if status not in (0, _NO_DEVICE):
        cause = ctypes.c_char_p(b"")
        driver.cuGetErrorString(status, ctypes.pointer(cause))
        said = (cause.value or b"").decode() or f"error {status}"
        return Gpus(obstacle=f"CUDA does not start here ({said})")
    if not count.value:
        return Gpus(obstacle=_NONE_SEEN)
    driver.cuDriverGetVersion(ctypes.pointer(version))
    # A driver runs every release of CUDA up to the last one of its own major version.
    if (major := version.value // 1000) < int(cuda.partition(".")[0]):
        return Gpus(
            obstacle=f"the driver is too old: it runs CUDA {major}, and this PyTorch needs {cuda}"
        )
    return Gpus([_uuid(driver, ordinal) for ordinal in range(count.value)])


def _uuid(driver: ctypes.CDLL, ordinal: int) -> str:
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.pointer(device), ordinal)
    driver.cuDeviceGetUuid_v2(uuid, device)
    return uuid.raw.hex()


def _ask_torch() -> Gpus:
    """Only a ROCm build itself knows where its runtime lies."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    return Gpus(uuids, None if uuids else _NONE_SEEN)
