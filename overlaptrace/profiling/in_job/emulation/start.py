"""Makes every process group that this process asks for a stand-in."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d as c10d

from .group import BACKEND, GroupConfig, StandInGroup
from .objects import stand_in_for_senders
from .patches import hide_from_the_compiler, wrap
from .plan import EmulationPlan
from .refusals import not_emulated, refuse_other_transports
from .store import LoneStore
from .work import Work

_KEY = "BackendSelect"


class Emulator:
    """From its making on, `init_process_group` joins the emulated job, whatever its backend.

    `note` gets each limit of the emulation that the job runs into, once.
    """

    def __init__(self, plan: EmulationPlan, note: Callable[[str], None]) -> None:
        self._plan, self._say = plan, note
        self._noted: set[str] = set()
        self._axes_seen: set[str | None] = set()
        # torch's C++ holds a store without its Python half.
        self._stores: list[LoneStore] = []
        self._next: StandInGroup | None = None
        os.environ["TORCH_DIST_INIT_BARRIER"] = "0"  # It counts the ranks in the store.
        dist.Backend.register_backend(BACKEND, lambda *_: self._next, devices=["cpu", "cuda"])
        wrap(c10d, "init_process_group", self._init)
        wrap(c10d, "_new_process_group_helper", self._new_group)
        wrap(c10d, "split_group", _split)
        wrap(c10d, "batch_isend_irecv", _batch)
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        handlers.update(dict.fromkeys(handlers, self._rendezvous))
        self._library = _forward_operators()
        hide_from_the_compiler(StandInGroup, Work, *Work.__subclasses__())
        stand_in_for_senders(self._note)
        refuse_other_transports()

    def problem(self) -> str | None:
        """Why a capture of the job as it now is would not be what was asked for."""
        if not dist.is_initialized():
            return (
                "the script has not called torch.distributed.init_process_group, so there is "
                "nothing to emulate. Give it the options with which it runs on many ranks."
            )
        if unused := sorted(self._plan.axis_links.keys() - self._axes_seen):
            seen = ", ".join(sorted(filter(None, self._axes_seen))) or "none"
            return (
                f"--link {unused[0]}=...: no process group is described as that axis (this job "
                f"has {seen}). A group of all ranks, as DDP's is, takes the link without an axis."
            )
        return None

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._say(text)

    def _rendezvous(self, url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
        self._stores.append(LoneStore())
        yield self._stores[-1], self._plan.rank, self._plan.world_size

    def _init(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given, plan = inspect.signature(original).bind(*args, **kwargs).arguments, self._plan
        for name, own in (("world_size", plan.world_size), ("rank", plan.rank)):
            if (asked := given.get(name, -1)) == -1:
                asked = os.environ.get(name.upper(), own)
            if str(asked) != str(own):
                raise not_emulated(
                    f"a process that joins with {name} {asked}, in place of {own}",
                    "Take both from WORLD_SIZE and RANK, and start one process.",
                )
        store, rank, world_size = next(self._rendezvous(""))
        joined = {"store": store, "rank": rank, "world_size": world_size, "init_method": None}
        if given.get("backend"):
            given["backend"] = _as_it_runs(str(given["backend"]))
        original(**given | joined)

    def _new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, plan = inspect.signature(original).bind(*args, **kwargs).arguments, self._plan
        members = list(given["global_ranks_in_group"] or range(plan.world_size))
        backend, self._next = _as_it_runs(str(given["backend"])), None
        if plan.rank in members:
            axis = plan.axis_of(given.get("group_desc") or "")
            self._axes_seen.add(axis)
            config = GroupConfig(
                members=members,
                backend=backend,
                link=plan.axis_links.get(axis or "", plan.link),
                store=PrefixStore(f"{given['group_name']}/", given["store"]),
                options=given.get("backend_options"),
                note=self._note,
            )
            self._next = StandInGroup(members.index(plan.rank), config)
        group, store = original(**given | {"backend": dist.Backend(BACKEND), "device_id": None})
        if isinstance(group, StandInGroup):  # Scripts choose their device by the backend's name.
            c10d._world.pg_map[group] = dist.Backend(backend), store
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(backend)))
        return group, store


def _as_it_runs(backend: str) -> str:
    """The backend that the script asked for, or the one that would serve its devices."""
    if not torch.cuda.is_available():
        return "gloo"
    return backend if "gloo" in backend or "nccl" in backend else "cpu:gloo,cuda:nccl"


def _split(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    parent = given.get("parent_pg") or c10d._get_default_group()
    for ranks in given["split_ranks"]:
        if parent.rank() in ranks:
            return dist.new_group(
                [dist.get_global_rank(parent, rank) for rank in ranks],
                backend=dist.get_backend(parent),
                pg_options=given.get("pg_options"),
                group_desc=given.get("group_desc"),
            )
    return None


def _batch(original: Callable[..., list[dist.Work]], p2p_op_list: list[Any]) -> list[dist.Work]:
    """On a GPU a batch is one kernel. torch makes it one only for its own class of group."""
    c10d._check_p2p_op_list(p2p_op_list)
    group, device = p2p_op_list[0].group or c10d._get_default_group(), p2p_op_list[0].tensor.device
    group._start_coalescing(device)
    try:
        each = original(p2p_op_list)
    finally:
        whole = group._end_coalescing(device)
    return [whole] if device.type == "cuda" else each


def _forward_operators() -> torch.library.Library:
    """Compiled code reaches two collectives through methods that Python cannot override."""

    def group_of(boxed: Any) -> Any:
        return dist.ProcessGroup.unbox(boxed)

    def boxed(work: dist.Work) -> Any:
        native: Any = torch._C._distributed_c10d
        return native._create_work_from_future(work.get_future()).boxed()

    def gather(output: Any, own: Any, group: Any, *_: Any) -> Any:
        return output, boxed(group_of(group).all_gather_single(output, own))

    def scatter(output: Any, whole: Any, group: Any, reduction: Any, *_: Any) -> Any:
        kind = dist.ReduceOp.RedOpType(reduction.op())
        return output, boxed(group_of(group).reduce_scatter_single(output, whole, kind))

    library = torch.library.Library("c10d", "IMPL")
    library.impl("_allgather_base_", gather, _KEY)
    library.impl("_reduce_scatter_base_", scatter, _KEY)
    return library
