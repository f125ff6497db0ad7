"""One rank's training step: the slots of the pipeline, gradient reduction and the update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from reference_workloads.mtp_1f1b import schedule
from reference_workloads.mtp_1f1b.model import MicroBatch, Model
from reference_workloads.mtp_1f1b.nodes import Value
from reference_workloads.mtp_1f1b.optimizer import FlatSgd
from reference_workloads.mtp_1f1b.pipeline import Arrival, Channel, Piece, Slot, slots
from reference_workloads.mtp_1f1b.plan import ChunkPlan, ExpertGroup
from reference_workloads.mtp_1f1b.settings import Placement, Settings
from reference_workloads.runtime import Communicator, Handle, Runtime, label

_MASKED_SHARE = 0.1


def synthetic_batches(placement: Placement, device: torch.device) -> list[MicroBatch]:
    """Random text: different on each rank of a stage, and the same along a pipeline."""
    settings = placement.settings
    generator = torch.Generator().manual_seed(placement.expert_rank)
    shape = (settings.micro_batches, settings.batch, settings.sequence + 1)
    text = torch.randint(settings.vocabulary, shape, generator=generator).to(device)
    masks = (torch.rand(shape, generator=generator) >= _MASKED_SHARE).float().to(device)
    return [
        MicroBatch(tokens[:, :-1], tokens[:, 1:], mask[:, 1:])
        for tokens, mask in zip(text, masks, strict=True)
    ]


@dataclass
class _InFlight:
    """A piece between the start of its forward and the end of its backward."""

    plan: ChunkPlan
    input_gradients: list[Handle[Tensor]] = field(default_factory=list)
    output_gradients: list[Handle[Tensor]] = field(default_factory=list)


class Trainer:
    """Trains this rank's part of the model under one variant of the schedule."""

    def __init__(self, variant: str, settings: Settings, runtime: Runtime) -> None:
        self._placement = placement = Placement(settings, runtime.rank, runtime.world_size)
        self._main = runtime.main
        self._interleave = variant != "serial"
        self._order = schedule.REORDERED if variant == "reordered" else schedule.BASELINE
        if settings.early_attn_memory_release:
            self._order = schedule.release_attention_early(self._order)
        stages = settings.pipeline_stages
        self._slots = slots(
            placement.stage, stages, settings.virtual_stages, settings.micro_batches
        )

        with runtime.device:
            self.model = Model(placement)
        self.batches = synthetic_batches(placement, runtime.device)
        self._optimizer = FlatSgd(self.model, settings.learning_rate)
        # The objective is the mean of main + scale * MTP over micro-batches and ranks.
        weights = torch.tensor([1, settings.mtp_loss_scale], device=runtime.device)
        shares = settings.micro_batches * placement.expert_ranks
        self._loss_gradient = self._main.compute("elementwise", torch.div, weights, shares)

        self._group = ExpertGroup(runtime, placement)
        self._replicas = runtime.communicator(self._main, placement.expert_groups)
        self._embedding_copies: Communicator | None = None
        if stages > 1:
            self._activations = Channel(runtime, placement, "forward")
            self._gradients = Channel(runtime, placement, "backward")
            self._embedding_copies = runtime.communicator(self._main, _embedding_groups(placement))
        self._in_flight: dict[Piece, _InFlight] = {}
        self._next_activation: Arrival | None = None
        self._next_gradient: Arrival | None = None
        self._losses: list[Handle[Tensor]] = []

    def step(self) -> list[Handle[Tensor]]:
        """Enqueue a step. The last stage gets each micro-batch's main and MTP loss."""
        self._losses = []
        with label("zero_grad"):
            self._main.compute("fill", self._optimizer.zero_grad)
        self._start_transfers(None, None, self._slots[0])
        for slot, following in zip(self._slots, [*self._slots[1:], Slot(None, None)], strict=True):
            if self._interleave:
                self._run(slot, following)
            else:
                self._run(Slot(slot.forward, None), Slot(following.forward, None))
                self._run(Slot(None, slot.backward), Slot(None, following.backward))
        self._update()
        return self._losses

    def _run(self, slot: Slot, following: Slot) -> None:
        forward = self._start_forward(slot.forward) if slot.forward else None
        backward = self._start_backward(slot.backward) if slot.backward else None
        schedule.run_chunks(
            self._order,
            forward.plan if forward else None,
            backward.plan if backward else None,
            partial(self._start_transfers, forward, backward, following),
        )
        if forward:
            values = forward.plan.chain.values
            output = values["losses" if forward.plan.is_last else "hidden"]
            forward.output_gradients = output.gradients
            values.clear()  # From here on, each value lives only until its nodes' backward.
            if forward.plan.is_last:
                self._losses.append(self._main.compute("copy", Tensor.detach, output.data))

    def _start_forward(self, piece: Piece) -> _InFlight:
        arrival, self._next_activation = self._next_activation, None
        if arrival:
            self._main.wait(arrival.event)
        layers, batch = self._placement.layers(piece.chunk), self.batches[piece.micro_batch]
        flight = self._in_flight[piece] = _InFlight(
            ChunkPlan(self.model, layers, batch, self._group)
        )
        if arrival:
            flight.plan.chain.values["hidden"] = Value(arrival.data, flight.input_gradients)
        return flight

    def _start_backward(self, piece: Piece) -> _InFlight:
        arrival, self._next_gradient = self._next_gradient, None
        if arrival:
            self._main.wait(arrival.event)
        flight = self._in_flight.pop(piece)
        flight.output_gradients.append(arrival.data if arrival else self._loss_gradient)
        return flight

    def _start_transfers(
        self, forward: _InFlight | None, backward: _InFlight | None, following: Slot
    ) -> None:
        """Pass on what this slot made, and ask for what the following one needs.

        All stages launch activations before gradients, as part of NCCL's one order of launches.
        """
        after_forward, after_backward = (
            flight.plan.chain.event if flight else self._main.record()
            for flight in (forward, backward)
        )
        layers, mtp_layer = self._placement.layers, self._placement.settings.layers
        made = (
            []
            if not forward or forward.plan.is_last
            else [forward.plan.chain.values["hidden"].data]
        )
        needed = following.forward is not None and 0 not in layers(following.forward.chunk)
        if made or needed:
            self._next_activation = self._activations.exchange(made, needed, after_forward)

        made = [] if not backward or backward.plan.is_first else backward.input_gradients
        needed = following.backward is not None and mtp_layer not in layers(
            following.backward.chunk
        )
        if made or needed:
            self._next_gradient = self._gradients.exchange(made, needed, after_backward)

    def _update(self) -> None:
        with label("gradient_sync"):
            self._replicas.all_reduce(self._optimizer.dense_gradients)
            if self._embedding_copies and self.model.has_embedding:
                gradient = self.model.embedding.weight.grad
                assert gradient is not None
                self._embedding_copies.all_reduce(gradient)
        with label("optimizer"):
            self._main.compute("elementwise", self._optimizer.step)


def make_step(variant: str, settings: Settings, runtime: Runtime) -> Callable[[], object]:
    return Trainer(variant, settings, runtime).step


def _embedding_groups(placement: Placement) -> list[list[int]]:
    """The first and last rank of each pipeline. The ranks between them stand alone."""
    pipelines = placement.pipeline_groups
    ends = [[ranks[0], ranks[-1]] for ranks in pipelines]
    return ends + [[rank] for ranks in pipelines for rank in ranks[1:-1]]
