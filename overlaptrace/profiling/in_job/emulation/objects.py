"""Objects that only a peer could have sent. Those that are gathered need no help."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .patches import wrap
from .refusals import not_emulated

KEPT_OWN = (
    "Integers or objects were broadcast from a rank that is not there, so this rank kept its own. "
    "If the script fails on them, choose the sender with --emulate-rank."
)


def stand_in_for_senders(note: Callable[[str], None]) -> None:
    wrap(c10d, "broadcast_object_list", partial(_as_the_source, note))
    wrap(c10d, "scatter_object_list", partial(_as_the_source, note))
    sent: dict[int, list[Any]] = {}
    wrap(c10d, "send_object_list", partial(_send, sent))
    wrap(c10d, "recv_object_list", partial(_receive, sent))


def global_peer(given: Mapping[str, Any], side: str) -> int:
    """The rank that a call's `src` or `dst`, or its `group_src` or `group_dst`, names."""
    if given.get(side) is not None:
        return int(given[side])
    group = given.get("group") or c10d._get_default_group()
    return dist.get_global_rank(group, given.get(f"group_{side}") or 0)


def _as_the_source(
    note: Callable[[str], None], original: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Makes the same calls as the source would, with this rank's own objects."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    size = dist.get_world_size(given.get("group"))
    if size > 0 and global_peer(given, "src") != dist.get_rank():
        note(KEPT_OWN)
        given.pop("group_src", None)
        given["src"] = dist.get_rank()
        outputs = given.get("scatter_object_output_list")
        if outputs and len(given.get("scatter_object_input_list") or ()) != size:
            given["scatter_object_input_list"] = outputs[:1] * size
    original(**given)


def _send(
    sent: dict[int, list[Any]],
    original: Callable[..., None],
    object_list: list[Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    sent[len(object_list)] = list(object_list)
    original(object_list, *args, **kwargs)


def _receive(
    sent: dict[int, list[Any]], original: Callable[..., int], *args: Any, **kwargs: Any
) -> int:
    """The peer is taken to send what this rank last did, and that takes as long to come."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    objects, group = given["object_list"], given.get("group")
    if len(objects) not in sent:
        raise not_emulated(
            "an object from recv_object_list, before this rank has sent one like it",
            "Choose the first sender with --emulate-rank.",
        )
    objects[:] = sent[len(objects)]
    device, sender = (
        given.get("device") or c10d._get_object_coll_device(group),
        global_peer(given, "src"),
    )
    tensors, sizes = zip(
        *(c10d._object_to_tensor(each, device, group) for each in objects), strict=True
    )
    for message in (sizes, tensors):
        dist.recv(torch.cat(message), sender, group)
    return sender
