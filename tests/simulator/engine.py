"""The event loop. Each host and each stream is a process that waits for signals, or for a time."""

from collections import defaultdict
from functools import cache
from heapq import heappop, heappush
from itertools import count

OPEN, CLOSE, CALL, HAND_OVER, JOIN = range(5)
# How much of the slowdown each kind of kernel suffers. The ratios are those seen on an A100 beside
# an all-gather (https://github.com/NVIDIA/nccl/issues/1428).
_SENSITIVITIES = (("gemm", 0.9), ("flash", 1.0))
_MEMORY_BOUND_SENSITIVITY = 1.7


class Signal:
    """Something that happens once. Its `time` is None until that is known."""

    __slots__ = ("time", "waiters")

    def __init__(self):
        self.time = self.waiters = None


class Span:
    """A host range, an operator or a CUDA call."""

    __slots__ = ("args", "category", "end", "external_id", "name", "start", "thread")

    def __init__(self, category, name, thread, external_id, args=None):
        self.category, self.name, self.thread = category, name, thread
        self.external_id, self.args = external_id, args


class Call(Span):
    """Blocks on `before`, issues its `commands`, and then blocks on `after`."""

    __slots__ = ("after", "before", "commands", "correlation", "cost", "event", "stream", "wake")


class HostCollective(Span):
    """A collective on a worker thread of the host. It ends `duration` after the last rank came."""

    __slots__ = ("done", "duration", "key", "members")


class Command:
    """An entry in a stream's queue: an event's record, or with `event` a wait for one."""

    __slots__ = ("call", "done", "event", "issued", "latency", "stream", "turn")

    def __init__(self, stream, event=None, latency=0):
        self.stream, self.event, self.latency = stream, event, latency
        self.issued, self.done, self.turn = Signal(), Signal(), None


class Row(Command):
    """A kernel or a copy. One with `transfers` lasts until they have all ended.

    `behind` is the kernel before it on its communicator, if that is on another stream.
    """

    __slots__ = (
        "args",
        "behind",
        "category",
        "duration",
        "follows",
        "gap",
        "grid",
        "name",
        "number",
        "ready",
        "start",
        "started",
        "transfers",
    )


class _Communication:
    """The communication kernels that run on one GPU, and for how long any has run."""

    def __init__(self):
        self.running = []
        """For each kernel, the ends of its transfers."""
        self._total = self._since = 0

    def begin(self, now, ends):
        self._total, self._since = self.total(now), now
        self.running.append(ends)

    def finish(self, now, ends):
        self._total, self._since = self.total(now), now
        self.running.remove(ends)

    def total(self, now):
        return self._total + (now - self._since if self.running else 0)

    def known_to_last(self, now):
        return max([0, *(end.time - now for ends in self.running for end in ends if end.time)])


class Engine:
    def __init__(self, machine):
        self._machine = machine
        self._heap, self._order = [], count()
        self._meetings, self._host_meetings = {}, defaultdict(list)
        self._communication = defaultdict(_Communication)
        self._event_latency = round(1000 * machine.event_latency_us)

    def run(self, hosts):
        processes = [self._host(host.program) for host in hosts]
        processes += [
            self._stream(host.rank, queue) for host in hosts for queue in host.queues.values()
        ]
        for process in processes:
            self._resume_at(0, process)
        unfinished = len(processes)
        while self._heap:
            _, _, process = heappop(self._heap)
            awaited = next(process, None)
            if awaited is None:
                unfinished -= 1
            elif type(awaited) is int:
                self._resume_at(awaited, process)
            elif awaited.time is not None:
                self._resume_at(awaited.time, process)
            elif awaited.waiters is None:
                awaited.waiters = [process]
            else:
                awaited.waiters.append(process)
        if unfinished:
            raise RuntimeError(f"deadlock: no peer came to {sorted(self._meetings)[:4]}")

    def _resume_at(self, time, process):
        heappush(self._heap, (time, next(self._order), process))

    def _fire(self, signal, time):
        signal.time = time
        for process in signal.waiters or ():
            self._resume_at(time, process)
        signal.waiters = None

    def _host(self, program):
        now = 0
        for delay, action, span in program:
            now += delay
            if action == CLOSE:
                span.end = now
                continue
            if action == JOIN:
                yield from _known(span.done)
                now = max(now, span.done.time)
                continue
            span.start = now
            if action == HAND_OVER:
                self._hand_over(span)
            if action != CALL:
                continue
            if span.before is not None:
                yield from _known(span.before)
                now = max(now, span.before.time + span.wake)
            now += span.cost
            for command in span.commands:
                self._fire(command.issued, now)
            for signal in span.after:
                yield from _known(signal)
                now = max(now, signal.time + span.wake)
            span.end = now

    def _hand_over(self, collective):
        arrived = self._host_meetings[collective.key]
        arrived.append(collective)
        if len(arrived) == collective.members:
            last = max(arrived, key=lambda each: each.start)
            for each in arrived:
                each.end = last.start + last.duration
                self._fire(each.done, each.end)

    def _stream(self, rank, queue):
        # `reached` is when all that is ahead in the queue was done, and `released` when the waits
        # among that let work start.
        reached = released = last_end = 0
        for command in queue:
            yield from _known(command.issued)
            allowed = command.issued.time
            if command.turn is not None:
                yield from _known(command.turn)
                released = max(released, command.turn.time)
            if type(command) is Row:
                if command.behind is not None:
                    yield from _known(command.behind.done)
                    released = max(released, command.behind.done.time + self._event_latency)
                command.ready = max(allowed + command.latency, last_end + command.gap)
                command.start = max(command.ready, released)
                yield command.start
                reached = last_end = yield from self._execute(rank, command)
            elif command.event is not None:
                yield from _known(command.event.done)
                reached = max(reached, allowed, command.event.done.time)
                released = max(released, command.event.done.time + command.latency)
                if command.turn is not None:
                    reached = max(reached, command.turn.time)
            else:
                reached = max(reached, allowed)
            self._fire(command.done, reached)

    def _execute(self, rank, row):
        """Runs a row from its start, which is now, and returns its end."""
        if row.started is not None:
            self._fire(row.started, row.start)
        communication, factor = self._communication[rank], self._machine.overlap_slowdown
        if not row.transfers:
            if factor == 1 or row.category != "kernel":
                return row.start + row.duration
            if self._machine.slowdown_mode == "while_covered":
                return (yield from _progress(row, communication, factor))
            return row.start + round(row.duration * (factor if communication.running else 1))
        ends = [self._arrive(row.start, *transfer) for transfer in row.transfers]
        communication.begin(row.start, ends)
        for end in ends:
            yield from _known(end)
        yield (last := max(end.time for end in ends))
        communication.finish(last, ends)
        return last

    def _arrive(self, now, key, members, duration):
        """A transfer starts when its last member arrives. One of them brings its duration."""
        meeting = self._meetings.setdefault(key, [Signal(), 0, 0])
        meeting[1] += 1
        meeting[2] += duration
        end, arrived, duration = meeting
        if arrived == members:
            del self._meetings[key]
            self._fire(end, now + duration)
        return end


def _progress(row, communication, slowdown):
    """Runs a kernel that is slower while communication runs beside it, and returns its end.

    It sleeps until the earliest time at which it could end, and then sees what is left.
    """
    factor = 1 + (slowdown - 1) * _sensitivity(row.name)
    now, left, lost_share = row.start, row.duration, 1 - 1 / factor
    while left >= 1:
        covered = communication.total(now)
        sleep = round(left + lost_share * min(communication.known_to_last(now), left * factor))
        yield (now := now + sleep)
        left -= sleep - lost_share * (communication.total(now) - covered)
    return now


@cache
def _sensitivity(name):
    return next((own for part, own in _SENSITIVITIES if part in name), _MEMORY_BOUND_SENSITIVITY)


def _known(signal):
    """What to wait for until the signal's time is known."""
    return (signal,) if signal.time is None else ()
