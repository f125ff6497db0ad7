"""A process group with no peers. Each call takes the link's time, and fills its own outputs."""

# torch also has short forms of these methods, which torch.distributed does not use.
# mypy: disable-error-code="override, assignment"

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from . import values
from .calls import Call
from .cpu import CpuCommunicator
from .gpu import GpuCommunicator, Options
from .objects import KEPT_OWN
from .plan import GroupTimes, LinkTimes
from .refusals import not_emulated
from .values import Fill
from .work import Work, Works

BACKEND = "emulated"
Tensors = list[Tensor]

_NO_BUBBLE = (
    "Whatever this rank receives is ready at once, so a pipeline's bubble is not in its step."
)
_LONGEST_ECHO = 64


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """What a group is made with."""

    members: list[int]
    """Its ranks in the job."""
    backend: str
    """The one that the script takes it for."""
    link: LinkTimes
    store: Store
    options: Any
    """Those that the script gave for NCCL, or None."""
    note: Callable[[str], None]


@dataclass
class _Batch:
    transfers: list[tuple[Call, int]] = field(default_factory=list)
    """A GPU's sends and receives with their peers, which become one kernel."""
    works: list[Work] = field(default_factory=list)
    directions: set[str] = field(default_factory=set)


class StandInGroup(dist.ProcessGroup):
    """The names and arguments of its methods are torch's. Some changed in 2.13, and have both."""

    def __init__(self, rank: int, config: GroupConfig) -> None:
        super().__init__(rank, len(config.members))  # type: ignore[call-arg]
        self.config = config
        self._rank, self._size = rank, len(config.members)
        self._name = self._description = ""
        self._calls = 0
        self._times: dict[int | None, GroupTimes] = {}
        self._communicators: dict[object, CpuCommunicator | GpuCommunicator] = {}
        self._lock = threading.Lock()
        self._batch: _Batch | None = None
        self._echoes: dict[tuple[torch.dtype, torch.Size], Tensor] = {}

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> Work:
        tensors = _listed(tensors)
        fills = [self._reduced(each, each, op or opts) for each in tensors]
        return self._collective("all_reduce", _bytes(tensors), fills, tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_root = opts.rootRank == self._rank
        fills = [self._reduced(t, t, opts) if is_root else Fill(None, t) for t in tensors]
        return self._collective("reduce", _bytes(tensors), fills, tensors, opts)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None, root: int = 0) -> Work:
        tensors = _listed(tensors)
        root = opts if isinstance(opts, int) else getattr(opts, "rootRank", root)
        fills = [
            Fill(each, each) if root == self._rank else values.received(each) for each in tensors
        ]
        if root != self._rank and not tensors[0].is_floating_point():
            self.config.note(KEPT_OWN)
        return self._collective("broadcast", _bytes(tensors), fills, tensors, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        pairs = [(part, own) for parts, own in zip(outputs, inputs, strict=True) for part in parts]
        return self._gather("all_gather", pairs, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        pairs = [pair for of_rank in outputs for pair in zip(of_rank, inputs, strict=True)]
        return self._gather("all_gather", pairs, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        fills = []
        for output, own in zip(outputs, inputs, strict=True):
            self._check_shard("all-gather", own, output)
            fills.append(values.gathered(output, own, self._rank))
        return self._collective("all_gather", _bytes(outputs), fills, outputs, opts)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [own], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        if outputs and outputs[0]:
            return self._gather("gather", [(part, inputs[0]) for part in outputs[0]], opts)
        size = _bytes(inputs) * self._size
        return self._collective("gather", size, [Fill(None, inputs[0])], [], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        output, is_root = outputs[0], bool(inputs and inputs[0])
        fill = _copied(output, inputs[0][self._rank]) if is_root else values.unknown(output)
        return self._collective("scatter", output.nbytes * self._size, [fill], outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        parts = [part for own in inputs for part in own]
        fills = [
            self._reduced(output, own[self._rank], opts)
            for output, own in zip(outputs, inputs, strict=True)
        ]
        fills += [Fill(None, part) for part in parts]
        return self._collective("reduce_scatter", _bytes(parts), fills, outputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        fills = []
        for output, whole in zip(outputs, inputs, strict=True):
            self._check_shard("reduce-scatter", output, whole)
            own = whole.detach().reshape(self._size, output.numel())[self._rank]
            fills += [self._reduced(output, own, opts), Fill(None, whole)]
        return self._collective("reduce_scatter", _bytes(inputs), fills, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        whole: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        """Every peer sends what this rank keeps, so that counts and indices fit their tokens."""
        rows = list(input_rows) or [len(whole) // self._size] * self._size
        if len(rows) != self._size or sum(rows) != len(whole):
            raise ValueError(
                f"all-to-all cannot split {len(whole)} rows over {self._size} ranks so"
            )
        own = whole.detach().narrow(0, sum(rows[: self._rank]), rows[self._rank])
        fills = [_copied(output, own if own.numel() else whole), Fill(None, whole)]
        return self._collective("all_to_all", whole.nbytes, fills, [output], opts, output.nbytes)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        fills = [_copied(output, inputs[self._rank]) for output in outputs]
        return self._collective("all_to_all", _bytes(inputs), fills, outputs, opts, _bytes(outputs))

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        device = getattr(opts, "device", None) or self._device_types[0]
        if device.type != "cuda" or self.config.backend == "gloo":
            device = torch.device("cpu")
        elif device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return self._collective("barrier", 0, [], [], opts, device=device)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self._collective("barrier", 0, [], [], None, device=torch.device("cpu")).wait()

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        tensor = tensors[0]
        if not tensor.is_floating_point() and tensor.numel() <= _LONGEST_ECHO:
            self._echoes[tensor.dtype, tensor.shape] = tensor.detach().clone()
        return self._transfer("send", Fill(None, tensor), tensor, peer)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        """A few integers, such as a shape or a vote, are answered with the last that were sent."""
        tensor = tensors[0]
        echo = self._echoes.get((tensor.dtype, tensor.shape))
        fill = values.unknown(tensor) if echo is None else Fill(tensor, echo.to(tensor.device))
        return self._transfer("recv", fill, tensor, peer)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise not_emulated("a receive from any source", "Give `recv` its `src`.")

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = _Batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or _Batch(), None
        if batch.directions == {"recv"}:  # A ring always sends too.
            self.config.note(_NO_BUBBLE)
        if batch.transfers:
            batch.works.append(self._issue(self._merged(batch.transfers), None, blocking=False))
        return Works(batch.works)

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    def _reduced(self, target: Tensor, source: Tensor, opts: Any) -> Fill:
        if source.layout != torch.strided:
            raise not_emulated("a sparse reduction", "Make the gradients dense.")
        reduction = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
        return values.reduced(target, source, reduction, self._size)

    def _check_shard(self, what: str, shard: Tensor, whole: Tensor) -> None:
        """As a real backend does, or a script that is wrong for this size would seem to work."""
        if shard.nbytes * self._size != whole.nbytes:
            raise ValueError(
                f"{what} on {self._size} ranks needs a buffer of {self._size} times the shard's "
                f"{shard.numel()} elements, not {whole.numel()}"
            )

    def _gather(self, collective: str, pairs: list[tuple[Tensor, Tensor]], opts: Any) -> Work:
        outputs = [output for output, _ in pairs]
        fills = [_copied(output, own) for output, own in pairs]
        return self._collective(collective, _bytes(outputs), fills, outputs, opts)

    def _collective(
        self,
        collective: str,
        size: int,
        fills: list[Fill],
        result: Tensors,
        opts: Any,
        received: int = 0,
        device: torch.device | None = None,
    ) -> Work:
        if self._size == 1:
            values.apply(fills)
            return Work(result)
        self._calls += 1
        times = self._times_with(None)
        call = Call(
            collective=collective,
            size_bytes=size,
            time_ns=times.time_ns(collective, max(size, received)),
            channels=times.channels,
            fields=f"{self._fields} seq={self._calls}",
            device=device or fills[0].source.device,
            fills=fills,
            result=result,
        )
        return self._issue(call, None, blocking=not getattr(opts, "asyncOp", True))

    def _transfer(self, collective: str, fill: Fill, tensor: Tensor, peer: int) -> Work:
        if self._batch is not None:
            self._batch.directions.add(collective)
        elif collective == "recv":
            self.config.note(_NO_BUBBLE)
        times = self._times_with(peer)
        call = Call(
            collective=collective,
            size_bytes=tensor.nbytes,
            time_ns=times.time_ns("send_recv", tensor.nbytes),
            channels=times.channels,
            fields=f"{self._fields} peer={self.config.members[peer]}",
            device=tensor.device,
            fills=[fill],
            result=[tensor],
        )
        if tensor.is_cuda and self._batch is not None:
            self._batch.transfers.append((call, peer))
            return Work([tensor])
        # NCCL has a stream for each peer. On a CPU the two directions of a batch need one each.
        return self._issue(call, (peer, tensor.is_cuda or collective), blocking=False)

    def _merged(self, transfers: list[tuple[Call, int]]) -> Call:
        """One kernel for a batch. Sends share one direction of the link, and receives the other."""
        sizes = {call.collective: 0 for call, _ in transfers}
        for call, _ in transfers:
            sizes[call.collective] += call.size_bytes
        first = transfers[0][0]
        return replace(
            first,
            collective=first.collective if len(sizes) == 1 else "send_recv",
            size_bytes=max(sizes.values()),
            time_ns=max(
                self._times_with(peer).time_ns("send_recv", sizes[call.collective])
                for call, peer in transfers
            ),
            fields=first.fields if len({peer for _, peer in transfers}) == 1 else self._fields,
            fills=[call.fills[0] for call, _ in transfers],
            result=[call.result[0] for call, _ in transfers],
        )

    def _issue(self, call: Call, pair: object, *, blocking: bool) -> Work:
        if call.device.type not in ("cpu", "cuda") or torch.version.hip:
            raise not_emulated(f"a collective on {call.device}", "Use an NVIDIA GPU or a CPU.")
        with self._lock:
            if (communicator := self._communicators.get((call.device, pair))) is None:
                communicator = self._communicators[call.device, pair] = (
                    GpuCommunicator(call.device, Options.of(self.config.options))
                    if call.device.type == "cuda"
                    else CpuCommunicator()
                )
        work = communicator.issue(call, blocking=blocking)
        if self._batch is not None:
            self._batch.works.append(work)
        return work

    def _times_with(self, peer: int | None) -> GroupTimes:
        """The table of the whole group, or of this rank and one peer."""
        if peer not in self._times:
            link, members = self.config.link, self.config.members
            members = members if peer is None else [members[self._rank], members[peer]]
            times = self._times[peer] = link.nearest(members)
            if times.nodes > 1 and link.network_note:
                self.config.note(link.network_note)
            if (layout := link.layout(members)) != (times.ranks, times.nodes):
                self.config.note(
                    f"A group of {layout[0]} ranks on {layout[1]} nodes is timed as one of "
                    f"{times.ranks} on {times.nodes}, the nearest that a device mesh could make."
                )
        return self._times[peer]

    @property
    def _fields(self) -> str:
        return f" group={self._name} group_size={self._size}"

    @property
    def _device_types(self) -> list[torch.device]:
        backend = self.config.backend
        on_cpu, on_gpu = backend != "nccl", "nccl" in backend
        return [torch.device("cpu")] * on_cpu + [torch.device("cuda")] * on_gpu

    def _get_backend(self, device: torch.device) -> Any:
        return _Backend(self.config.backend, self.config.options)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def get_group_store(self) -> Store:
        return self.config.store

    def name(self) -> str:
        return self.config.backend

    _get_backend_name = name

    # torch's C++ calls these. Were the backend called gloo, DDP would take it for gloo's class.
    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc


@dataclass(frozen=True)
class _Backend:
    """What frameworks ask of the backend behind a group."""

    backend: str
    options: Any
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def name(self) -> str:
        return self.backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        pass

    def _comm_ptr(self) -> int:
        raise not_emulated("NCCL called outside torch, with a process group's communicator")


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _copied(target: Tensor, source: Tensor) -> Fill:
    return Fill(target, source) if source.numel() else values.unknown(target)
