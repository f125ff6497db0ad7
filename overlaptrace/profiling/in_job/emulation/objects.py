"""Objects that only a peer could have sent. Those that are gathered need no help."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .patches import after_import, wrap
from .refusals import NotEmulatedError

_KEPT = (
    "Objects were broadcast or scattered from a rank that is not there, so this rank kept its "
    "own. If the script fails on one, choose the sender with --emulate-rank."
)


def stand_in_for_senders(note: Callable[[str], None]) -> None:
    wrap(c10d, "broadcast_object_list", partial(_as_the_source, note))
    wrap(c10d, "scatter_object_list", partial(_as_the_source, note))
    sent: dict[int, list[Any]] = {}
    wrap(c10d, "send_object_list", partial(_send, sent))
    wrap(c10d, "recv_object_list", partial(_receive, sent))
    after_import("torch.distributed.pipelining.stage", _answer_for_neighbours)


def _as_the_source(
    note: Callable[[str], None], original: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Makes the same calls as the source would, with this rank's own objects."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    group, rank = given.get("group"), dist.get_rank()
    if dist.get_rank(group) >= 0:
        source, in_group = given.pop("src", None), given.pop("group_src", None)
        if not ((source or 0) == rank if in_group is None else in_group == dist.get_rank(group)):
            note(_KEPT)
            if outputs := given.get("scatter_object_output_list"):
                inputs = given.get("scatter_object_input_list") or []
                size = dist.get_world_size(group)
                given["scatter_object_input_list"] = (
                    inputs if len(inputs) == size else outputs[:1] * size
                )
        given["src"] = rank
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
    """The peer is taken to send what this rank last did."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    objects, group = given["object_list"], given.get("group") or c10d._get_default_group()
    if len(objects) not in sent:
        raise (
            _unknown_input()
            if _in_a_pipeline_stage()
            else NotEmulatedError(
                "an object from recv_object_list, before this rank has sent one like it",
                "Choose the first sender with --emulate-rank.",
            )
        )
    objects[:] = sent[len(objects)]
    source = given.get("src")
    return int(
        dist.get_global_rank(group, given.get("group_src") or 0) if source is None else source
    )


def _in_a_pipeline_stage() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_globals.get("__name__") == "torch.distributed.pipelining.stage":
            return True
    return False


def _unknown_input() -> NotEmulatedError:
    return NotEmulatedError(
        "the stage before this one, which would send the shapes of its outputs",
        "Give PipelineStage its input_args, or emulate a rank of the first stage.",
    )


def _answer_for_neighbours(module: ModuleType) -> None:
    """Since torch 2.13 a stage asks both its neighbours for the shapes of what they will send."""

    def receive(stage: Any, sender: int) -> Any:
        if sender < stage.stage_index:
            if stage._user_meta.inputs is None:
                raise _unknown_input()
            return module._StageForwardMeta(forward_metas=stage._user_meta.inputs)
        # A gradient looks like its output.
        outputs = stage._stage_meta.outputs
        return module._StageBackwardMeta(
            backward_metas=tuple(
                replace(each, requires_grad=False) if each.requires_grad else None
                for each in outputs
            )
        )

    if hasattr(module.PipelineStage, "_recv_meta"):
        module.PipelineStage._recv_meta = receive
