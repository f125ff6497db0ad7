"""Gives a trace the process group and peer of each gloo call, which only NCCL records itself.

Every collective passes through a `c10d::` operator, whether Python, DDP's reducer or a functional
collective issued it. While the capture lasts, a kernel ahead of each operator's own adds a range.
"""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .base import Profiler, never_compiled

_KEY = "BackendSelect"
_PEER_ARGUMENTS = {"c10d::send": "dst", "c10d::recv_": "src"}
# Another thread can be inside a kernel as it is removed, so none is ever freed.
_retired_kernels: list[object] = []


def can_mark_calls() -> bool:
    return hasattr(torch.library, "get_kernel") and hasattr(dist.ProcessGroup, "unbox")


class CallRanges:
    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._library = torch.library.Library("c10d", "IMPL")
        for name in torch._C._dispatch_get_all_op_names():
            namespace, _, short = name.partition("::")
            if namespace == "c10d" and "." not in short:
                self._register(name, getattr(torch.ops.c10d, short).default)

    def remove(self) -> None:
        self._library._destroy()

    def _register(self, name: str, operator: Any) -> None:
        arguments = [argument.name for argument in operator._schema.arguments]
        if "process_group" in arguments and not operator.has_kernel_for_dispatch_key(_KEY):
            peer = arguments.index(_PEER_ARGUMENTS[name]) if name in _PEER_ARGUMENTS else None
            kernel = self._kernel(operator, arguments.index("process_group"), peer)
            self._library.impl(operator, never_compiled(kernel), _KEY, with_keyset=True)
            _retired_kernels.append(torch.library.get_kernel(operator, _KEY))

    def _kernel(self, operator: Any, group_at: int, peer_at: int | None) -> Callable[..., Any]:
        below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            group = dist.ProcessGroup.unbox(args[group_at])
            handle = self._profiler.begin_range(
                _range_name(group, None if peer_at is None else args[peer_at])
            )
            try:
                return operator.redispatch(keys & below, *args, **kwargs)
            finally:
                self._profiler.end_range(handle)

        return kernel


def _range_name(group: dist.ProcessGroup, peer: int | None) -> str:
    try:
        name = f"overlaptrace:call group={group.group_name} group_size={group.size()}"
        return name if peer is None else f"{name} peer={dist.get_global_rank(group, peer)}"
    except (RuntimeError, ValueError):  # A group that torch.distributed did not make.
        return f"overlaptrace:call group_size={group.size()}"


def describe_default_group() -> str | None:
    """`mesh_<name>` if exactly one DeviceMesh dimension has taken the default group.

    A dimension that spans the job gets no group of its own, and so leaves no trace of its name.
    """
    kind = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    default = getattr(dist.group.WORLD, "group_name", None)
    meshes: list[Any] = (
        [each for each in gc.get_referrers(kind) if type(each) is kind] if kind else []
    )
    names = {
        dimension
        for mesh in meshes
        for dimension, group in zip(
            getattr(mesh, "mesh_dim_names", None) or (),
            getattr(mesh, "_dim_group_names", ()),
            strict=False,
        )
        if group == default
    }
    return f"mesh_{names.pop()}" if len(names) == 1 else None
