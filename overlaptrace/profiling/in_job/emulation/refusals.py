"""Refuses, by name, the ways to reach a peer that do not go through a process group."""

import ctypes
import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from ..import_hook import after_import

_SYMMETRIC = "symmetric memory"
_NCCL = "NCCL called outside torch"
# What is refused, its module, and what in that module would first need a peer. An import alone is
# let through, since frameworks import whatever is installed.
_REFUSED = (
    ("DeepEP", "deep_ep", ("Buffer", "ElasticBuffer", "HybridEPBuffer")),
    (_SYMMETRIC, "torch.distributed._symmetric_memory", ("rendezvous", "get_symm_mem_workspace")),
    ("NVSHMEM", "nvshmem.core", ("init",)),
    ("NVSHMEM", "pplx_kernels.nvshmem", ("nvshmem_init",)),
    (
        "TransformerEngine's userbuffers",
        "transformer_engine.pytorch.module.base",
        ("initialize_ub",),
    ),
    (_NCCL, "torch.cuda.nccl", ("init_rank",)),
    (_NCCL, "cupy.cuda.nccl", ("NcclCommunicator",)),
    (_NCCL, "nccl.core", ("Communicator",)),
    ("torchcomms", "torchcomms", ("new_comm",)),
    ("Horovod", "horovod.torch", ("init",)),
    ("torch.distributed.rpc", "torch.distributed.rpc", ("init_rpc",)),
)
# NCCL looks for this network before it looks for its peers, so native code fails and does not hang.
_NO_NETWORK = "overlaptrace-cannot-emulate-NCCL-called-outside-torch"
_IMMUTABLE_TYPE = 1 << 8


def not_emulated(what: str, remedy: str = "Turn it off, or record the real job.") -> RuntimeError:
    return RuntimeError(f"--emulate cannot stand for {what}. {remedy}")


def refuse_other_transports() -> None:
    os.environ["NCCL_NET"] = _NO_NETWORK
    for what, module, names in _REFUSED:
        after_import(module, partial(_refuse_in, what, names))
    _refuse_nccl_through_ctypes()
    for name in ("ProcessGroupGloo", "ProcessGroupNCCL"):
        if hasattr(dist, name):
            _refuse_with_peers(getattr(dist, name), "size", 2, f"a {name} that the script makes")
    _refuse_with_peers(TCPStore, "world_size", 2, "a TCPStore that waits for other ranks")


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_emulated(what)

    return refuse


def _refuse_in(what: str, names: tuple[str, ...], module: ModuleType) -> None:
    for name in filter(partial(hasattr, module), names):
        found = getattr(module, name)
        # A class stays one where it can, for annotations and for `isinstance`.
        if isinstance(found, type) and not found.__flags__ & _IMMUTABLE_TYPE:
            found.__init__ = _refusal(what)  # type: ignore[misc]
        else:
            setattr(module, name, _refusal(what))


def _refuse_nccl_through_ctypes() -> None:
    look_up = ctypes.CDLL.__getitem__

    def checked(library: ctypes.CDLL, name: str) -> Any:
        return _refusal(_NCCL) if str(name).startswith("ncclCommInit") else look_up(library, name)

    ctypes.CDLL.__getitem__ = checked  # type: ignore[method-assign]


def _refuse_with_peers(kind: Any, keyword: str, position: int, what: str) -> None:
    construct = kind.__init__

    def checked(self: object, *args: Any, **kwargs: Any) -> None:
        size = args[position] if len(args) > position else kwargs.get(keyword)
        if isinstance(size, int) and size > 1:
            raise not_emulated(what, "Leave that to init_process_group and new_group.")
        construct(self, *args, **kwargs)

    kind.__init__ = checked
