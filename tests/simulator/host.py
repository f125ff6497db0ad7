"""The CUDA and NCCL calls that a rank's program makes. They are noted here, and timed later."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from random import Random

from tests.simulator.engine import (
    CALL,
    CLOSE,
    HAND_OVER,
    JOIN,
    OPEN,
    Call,
    Command,
    HostCollective,
    Row,
    Signal,
    Span,
)
from tests.simulator.links import collective_us, transfer_us

DEFAULT_STREAM = 7
MAIN_THREAD, AUTOGRAD_THREAD, GLOO_THREAD = range(3)
_HOST_JITTER = 5
_SHORT_CALL = 0.3
# The profiler's cost for a call and for a launch, where an operator's is 1.
_PROFILED_CALL, _PROFILED_LAUNCH = 2, 3
_COPY_GB_S = 20
_NCCL_GRID = 16
_NCCL_KERNELS = {
    "all_reduce": "AllReduce_Sum_bf16_RING_LL",
    "all_gather": "AllGather_RING_LL",
    "reduce_scatter": "ReduceScatter_Sum_bf16_RING_LL",
    "send_recv": "SendRecv",
}


@dataclass(frozen=True)
class Group:
    name: str
    description: str
    ranks: range
    link_factor: float = 1.0
    """How much faster its link is than the machine's."""
    backend: str = "cuda:nccl"


class Host:
    """One rank's host. Times are microseconds, sizes are bytes, and streams are their ids."""

    def __init__(self, machine, rank):
        self.machine, self.rank = machine, rank
        self.groups = [Group("0", "default_pg", range(machine.ranks))]
        self.stream = DEFAULT_STREAM
        """The current stream."""
        self.program, self.queues = [], defaultdict(list)
        self.first_recorded = 0
        """Where in `program` the profiler starts."""
        self.steps, self.dependencies = [], []
        self.last_rows = []
        """For each step, the last kernel or copy that was launched by its end."""
        # Separate generators, so that a change to the host's work leaves the kernels' jitter alone.
        self._host_random, self._device_random, self._profiler_random, self._step_random = (
            Random(f"{machine.seed} {rank} {part}")
            for part in ("host", "device", "profiler", "step")
        )
        self._host_speed = machine.host_speed / machine.slow_host.get(rank, 1)
        self._gpu_factor = machine.slow_gpu.get(rank, 1)
        self._last_row, self._last_on_communicator = None, {}
        self._thread, self._delay, self._graph, self._turn = MAIN_THREAD, 0, None, None
        self._external_ids, self._correlations, self._row_numbers = count(1), count(1), count()
        self._open, self._launches, self._streams = [], [], count(13, 4)
        self._sequence = Counter()
        self._frontiers, self._event_frontiers = defaultdict(tuple), {}

    @property
    def world(self):
        return self.groups[0]

    def new_stream(self):
        return next(self._streams)

    def start_profiler(self):
        self.synchronize()
        self.first_recorded = len(self.program)

    def work(self, us):
        """Host time that makes no call."""
        self._delay += self._host_ns(us)

    @contextmanager
    def range(self, name, args=None, category="user_annotation"):
        span = Span(category, name, self._thread, next(self._external_ids), args)
        # The profiler takes its timestamps in the middle of its own work.
        overhead = 0 if name is None else self._profiler_ns(0.5)
        speed = self._host_speed
        self._delay += overhead
        self._append(OPEN, span)
        self._open.append(span)
        for start, factor in self.machine.range_time.items():
            if name is not None and name.startswith(start):
                self._host_speed /= factor
        yield span
        self._host_speed = speed
        self._open.pop()
        self._delay += overhead
        self._append(CLOSE, span)

    def op(self, name, args=None):
        return self.range(name, args, "cpu_op")

    @contextmanager
    def step(self, name):
        """One iteration. With no name, the trace does not mark it."""
        pace = self._step_random.gauss(1, self.machine.rank_jitter)
        self._gpu_factor = pace * self.machine.slow_gpu.get(self.rank, 1)
        with self.range(name) as span:
            yield
        self.steps.append(span)
        self.last_rows.append(self._last_row)

    @contextmanager
    def on_stream(self, stream):
        previous, self.stream = self.stream, stream
        yield
        self.stream = previous

    @contextmanager
    def on_autograd_thread(self):
        """The main thread sleeps meanwhile, as it does in `backward()`."""
        self.work(40)
        self._thread = AUTOGRAD_THREAD
        yield
        self._thread = MAIN_THREAD
        self.work(40)

    @contextmanager
    def graph(self):
        """The kernels inside are launched by one cudaGraphLaunch."""
        self._graph = rows = []
        yield
        self._graph = None
        self._launch("cudaGraphLaunch", rows, cost=3 + len(rows) / 50)

    def launch(self, name, us, grid=1024):
        for part, factor in self.machine.kernel_time.items():
            if part in name:
                us *= factor
        duration = self._device_ns(us * self._gpu_factor)
        self._launch("cudaLaunchKernel", [self._row("kernel", name, duration, grid)])

    def copy(self, direction, size, blocking=False):
        """A copy "HtoD" or "DtoH". One that involves pageable memory is `blocking`."""
        memory = "Pageable" if blocking else "Pinned"
        ends = f"{memory} -> Device" if direction == "HtoD" else f"Device -> {memory}"
        duration = self._device_ns(2 + size / _COPY_GB_S / 1000)
        row = self._row(
            "gpu_memcpy", f"Memcpy {direction} ({ends})", duration, args={"bytes": size}
        )
        self._launch("cudaMemcpyAsync", [row], after=(row.done,) if blocking else ())

    def collective(self, kind, group, size, args=None):
        """`size` is the whole buffer's, as nccl-tests counts it."""
        duration = self._device_ns(collective_us(self.machine, group, kind, size))
        own = duration if self.rank == group.ranks[0] else 0
        self._nccl(kind, group.name, [(self._next_key(group.name), len(group.ranks), own)], args)

    def send_recv(self, group, sends=(), receives=(), args=None, batched=True):
        """One kernel for all the transfers, each given as a job rank and a size.

        A transfer that is not `batched` uses the communicator of its pair of ranks.
        """
        transfers = []
        for peer, size in sends:
            duration = self._device_ns(transfer_us(self.machine, group, (self.rank, peer), size))
            transfers.append((self._next_key(f"{group.name}:{self.rank}>{peer}"), 2, duration))
        for peer, _ in receives:
            transfers.append((self._next_key(f"{group.name}:{peer}>{self.rank}"), 2, 0))
        communicator = group.name if batched else (group.name, (*sends, *receives)[0][0])
        self._nccl("send_recv", communicator, transfers, args)

    def hand_over(self, name, group, us, args=None):
        """Starts a collective on gloo's thread, and returns it for `join`."""
        work = HostCollective("user_annotation", name, GLOO_THREAD, next(self._external_ids), args)
        work.key, work.members = self._next_key(group.name), len(group.ranks)
        work.duration, work.done = self._device_ns(us), Signal()
        self._append(HAND_OVER, work)
        return work

    def join(self, work):
        """Sleeps until that collective has ended. The profiler records nothing for this."""
        self._append(JOIN, work)
        self.work(30)

    def malloc(self, us):
        self._call("cudaMalloc", cost=us / self.machine.call_us)

    def free(self, us):
        """Waits for all the device's work, and then takes `us` to unmap the memory."""
        after = [queue[-1].done for queue in self.queues.values()]
        call = self._call("cudaFree", after=after, cost=us / self.machine.call_us)
        call.wake += call.cost

    def record(self):
        """Records a new event on the current stream, and returns it."""
        event = Command(self.stream)
        self._event_frontiers[event] = self._frontiers[self.stream]
        self._call("cudaEventRecord", [event])
        return event

    def wait(self, event):
        """Makes the current stream wait."""
        wait = Command(self.stream, event, self._latency_ns(self.machine.event_latency_us))
        self._take_turn(wait, wait.done)
        self._frontiers[self.stream] += self._event_frontiers[event]
        self._call("cudaStreamWaitEvent", [wait], stream=self.stream, event=event)

    def synchronize(self):
        after = [queue[-1].done for queue in self.queues.values()]
        self._call("cudaDeviceSynchronize", after=after)

    def synchronize_stream(self):
        after = [command.done for command in self.queues.get(self.stream, ())[-1:]]
        self._call("cudaStreamSynchronize", after=after, stream=self.stream)

    def synchronize_event(self, event):
        self._call("cudaEventSynchronize", after=[event.done], event=event)

    def _nccl(self, kind, communicator, transfers, args):
        name = f"ncclDevKernel_{_NCCL_KERNELS[kind]}(ncclDevKernelArgsStorage<4096ul>)"
        row = self._row("kernel", name, 0, _NCCL_GRID, args)
        row.transfers = transfers
        earlier = self._last_on_communicator.get(communicator)
        if earlier is not None and earlier.stream != row.stream:
            row.behind = earlier
        self._last_on_communicator[communicator] = row
        self._launch("cuLaunchKernelEx", [row])

    def _row(self, category, name, duration, grid=None, args=None):
        machine = self.machine
        row = Row(self.stream, latency=self._latency_ns(machine.launch_latency_us))
        row.category, row.name, row.duration, row.grid, row.args = (
            category,
            name,
            duration,
            grid,
            args,
        )
        row.gap, row.transfers = self._latency_ns(machine.kernel_gap_us), ()
        row.number, row.started, row.behind = next(self._row_numbers), Signal(), None
        self._last_row = row
        self._take_turn(row, row.done if machine.queues == "serial" else row.started)
        self._note_dependencies(row)
        return row

    def _take_turn(self, command, passes_on):
        if self.machine.queues != "many":
            command.turn, self._turn = self._turn, passes_on

    def _note_dependencies(self, row):
        """Notes the rows of other streams that `row` waits for, and whether that is implied.

        A stream's frontier is the rows that its next one directly follows. `follows` is a vector
        clock: for each stream, the number of the last row that must have ended.
        """
        frontier = tuple(dict.fromkeys(self._frontiers[row.stream]))
        row.follows = {}
        for earlier in frontier:
            for stream, number in (*earlier.follows.items(), (earlier.stream, earlier.number)):
                row.follows[stream] = max(number, row.follows.get(stream, -1))
            if earlier.stream != row.stream:
                implied = any(
                    other.follows.get(earlier.stream, -1) >= earlier.number for other in frontier
                )
                self.dependencies.append((earlier, row, implied))
        self._frontiers[row.stream] = (row,)

    def _launch(self, name, rows, after=(), cost=1):
        if self._graph is not None:
            self._graph += rows
            return
        call = self._call(name, rows, after=after, cost=cost)
        if len(self._launches) >= self.machine.queue_depth:
            call.before = self._launches[-self.machine.queue_depth]
        self._launches.append(rows[-1].done)

    def _call(self, name, commands=(), after=(), stream=None, event=None, cost=_SHORT_CALL):
        category = "cuda_runtime" if name.startswith("cuda") else "cuda_driver"
        call = Call(category, name, self._thread, self._open[-1].external_id if self._open else 0)
        call.correlation, call.stream, call.event = next(self._correlations), stream, event
        call.before, call.commands, call.after = None, commands, after
        call.cost = self._host_ns(cost * self.machine.call_us)
        if self.machine.profiler_us:
            is_launch = commands and type(commands[0]) is Row
            overhead = self._profiler_ns((_PROFILED_LAUNCH if is_launch else _PROFILED_CALL) / 2)
            self._delay += overhead
            call.cost += overhead
        call.wake = self._latency_ns(self.machine.wake_latency_us)
        for command in commands:
            command.call = call
            self.queues[command.stream].append(command)
        self._append(CALL, call)
        return call

    def _append(self, action, span):
        self.program.append((self._delay, action, span))
        self._delay = 0

    def _next_key(self, channel):
        self._sequence[channel] += 1
        return channel, self._sequence[channel]

    def _host_ns(self, us):
        return self._latency_ns(us / self._host_speed)

    def _profiler_ns(self, events):
        us = events * self.machine.profiler_us
        return _jittered(us, _HOST_JITTER * self.machine.jitter, self._profiler_random) if us else 0

    def _latency_ns(self, us):
        return _jittered(us, _HOST_JITTER * self.machine.jitter, self._host_random)

    def _device_ns(self, us):
        return _jittered(us, self.machine.jitter, self._device_random)


def _jittered(us, spread, random):
    """Nanoseconds, from a triangular distribution whose standard deviation is `spread` of them."""
    noise = (random.random() - random.random()) * 6**0.5
    return max(0, round(1000 * us * (1 + spread * noise)))
