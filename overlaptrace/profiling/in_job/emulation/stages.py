"""Tells a stage of torch.distributed.pipelining the shapes that its neighbours would send.

Only the stage before it knows what a stage's inputs look like. So the process starts its script
again as the first stage's rank, and then as each rank that those shapes are sent on to, until they
have reached the emulated one.
"""

import inspect
import multiprocessing
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from torch.distributed import distributed_c10d as c10d

from ..import_hook import after_import
from ..plan import EMULATION_VARIABLE
from .objects import global_peer
from .patches import wrap
from .refusals import not_emulated

_STAGE = "torch.distributed.pipelining.stage"
_RANK_VARIABLE = "OVERLAPTRACE_EARLIER_RANK"


class StageShapes:
    def __init__(self, emulated_rank: int, scratch: Path) -> None:
        self.rank = int(os.environ.get(_RANK_VARIABLE, emulated_rank))
        """The rank that this start of the script is."""
        self._emulated_rank, self._scratch = emulated_rank, scratch
        self._environment, self._folder = dict(os.environ), Path.cwd()
        self._counts: Counter[tuple[int, int]] = Counter()
        self._next_rank: int | None = None

    def install(self) -> None:
        wrap(c10d, "send_object_list", self._send)
        wrap(c10d, "recv_object_list", self._receive)
        after_import(_STAGE, _answer_from_own_shapes)

    def _send(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not _is_called_by_a_stage():
            return
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        receiver = global_peer(given, "dst")
        if not (message := self._next_message(self.rank, receiver)).exists():
            message.write_bytes(pickle.dumps(given["object_list"]))
            self._next_rank = receiver
            if self.rank != self._emulated_rank:
                self._start_again(receiver)

    def _receive(self, original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        if not _is_called_by_a_stage():
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        sender = global_peer(given, "src")
        if (message := self._next_message(sender, self.rank)).exists():
            given["object_list"][:] = pickle.loads(message.read_bytes())
            return sender
        first = global_peer({"group": given.get("group")}, "src")
        rank = first if self._next_rank is None else self._next_rank
        # No rank is tried twice with the same messages, so this cannot go round for ever.
        tried = self._scratch / f"stage-start-{rank}-{len(list(self._scratch.glob('*.shapes')))}"
        if self.rank != self._emulated_rank or tried.exists() or multiprocessing.parent_process():
            raise not_emulated(
                "the stage before this one, which would send the shapes of its outputs",
                "Give PipelineStage its input_args, or emulate a rank of the first stage.",
            )
        tried.touch()
        return self._start_again(rank)

    def _next_message(self, sender: int, receiver: int) -> Path:
        self._counts[sender, receiver] += 1
        return self._scratch / f"{sender}-{receiver}-{self._counts[sender, receiver]}.shapes"

    def _start_again(self, rank: int) -> NoReturn:
        """In the same process, so that the launcher sees nothing and the GPU's memory is freed."""
        why = "with" if rank == self._emulated_rank else "to learn"
        print(
            f"overlaptrace: Starting the script again as rank {rank}, {why} the shapes of the "
            "stage's inputs. PipelineStage's input_args would save this.",
            file=sys.stderr,
        )
        for worker in multiprocessing.active_children():
            worker.terminate()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        # The later of two words for one variable wins.
        words = f"{self._environment[EMULATION_VARIABLE]} RANK={rank}"
        environment = self._environment | {_RANK_VARIABLE: str(rank), EMULATION_VARIABLE: words}
        os.chdir(self._folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _is_called_by_a_stage() -> bool:
    """Between it and us lie only our own wrappers, and those that keep the compiler out of them."""
    frame, wrappers = sys._getframe(), (__package__, "torch._dynamo")
    while frame.f_back is not None and frame.f_globals.get("__package__") in wrappers:
        frame = frame.f_back
    return frame.f_globals.get("__name__") == _STAGE


def _answer_from_own_shapes(module: ModuleType) -> None:
    """Since torch 2.13 a stage also asks the next one, and asks even if it was given its inputs."""
    if (ask := getattr(module.PipelineStage, "_recv_meta", None)) is None:
        return

    def receive(stage: Any, sender: int) -> Any:
        if sender > stage.stage_index:  # A gradient looks like its output.
            gradients = (
                replace(each, requires_grad=False) if each.requires_grad else None
                for each in stage._stage_meta.outputs
            )
            return module._StageBackwardMeta(backward_metas=tuple(gradients))
        if stage._user_meta.inputs is not None:
            return module._StageForwardMeta(forward_metas=stage._user_meta.inputs)
        return ask(stage, sender)

    module.PipelineStage._recv_meta = receive
