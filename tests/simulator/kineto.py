"""Writes one rank of a run as torch.profiler would, one event to a line."""

import gzip
import json
from functools import lru_cache

from tests.simulator.engine import CALL, CLOSE, HAND_OVER, Row
from tests.simulator.host import AUTOGRAD_THREAD, GLOO_THREAD, MAIN_THREAD
from tests.simulator.links import GPUS_PER_NODE

_BASE_NS = 1_767_189_312_000_000_000
_START_NS = 4_000_000_000_000_000
_SMS = 132
_SYNC_KINDS = {
    "cudaStreamWaitEvent": "Stream Wait Event",
    "cudaEventSynchronize": "Event Sync",
    "cudaStreamSynchronize": "Stream Sync",
    "cudaDeviceSynchronize": "Context Sync",
}
_CALLBACK_IDS = {
    "cudaMalloc": 20,
    "cudaFree": 22,
    "cudaMemcpyAsync": 41,
    "cudaStreamSynchronize": 131,
    "cudaEventRecord": 135,
    "cudaEventSynchronize": 137,
    "cudaStreamWaitEvent": 147,
    "cudaDeviceSynchronize": 165,
    "cudaLaunchKernel": 211,
    "cudaGraphLaunch": 311,
    "cuLaunchKernelEx": 652,
}
_THREAD_NAMES = ((MAIN_THREAD, "python"), (AUTOGRAD_THREAD, "pt_autograd_0"))
_quoted = lru_cache(maxsize=4096)(json.dumps)


def write_trace(path, host, clock_offset_ns, waits, seq):
    header = json.dumps(_header(host), indent=1).removesuffix("\n}")
    events = ",\n".join(_Writer(host, clock_offset_ns, waits, seq).events())
    content = f'{header},\n "traceEvents": [\n{events}\n],\n "traceName": "{path.name}"\n}}\n'
    packed = path.suffix == ".gz"
    path.write_bytes(gzip.compress(content.encode(), 1, mtime=0) if packed else content.encode())


def _header(host):
    device = {
        "id": host.rank % GPUS_PER_NODE,
        "name": "Simulated H100",
        "totalGlobalMem": 80 << 30,
        "computeMajor": 9,
        "computeMinor": 0,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerMultiprocessor": 2048,
        "warpSize": 32,
        "numSms": _SMS,
    }
    groups = [
        {
            "pg_name": group.name,
            "pg_desc": group.description,
            "backend_config": group.backend,
            "pg_size": len(group.ranks),
            "ranks": list(group.ranks),
        }
        for group in host.groups
    ]
    return {
        "schemaVersion": 1,
        "deviceProperties": [device],
        "distributedInfo": {
            "backend": "nccl",
            "rank": host.rank,
            "world_size": host.machine.ranks,
            "pg_count": len(groups),
            "pg_config": groups,
            "nccl_version": "2.28.9",
        },
        "host_name": f"node{host.rank // GPUS_PER_NODE}",
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": _BASE_NS,
    }


def _us(ns):
    return f"{ns // 1000}.{ns % 1000:03}"


class _Writer:
    def __init__(self, host, clock_offset_ns, waits, seq):
        self._program = host.program[host.first_recorded :]
        self._waits, self._seq = waits, seq
        self._zero = _START_NS + clock_offset_ns
        self._device = host.rank % GPUS_PER_NODE
        self._pid = 41_000 + 100 * self._device
        self._first_call = next(span for _, action, span in self._program if action == CALL)
        self._streams = sorted(
            stream for stream, queue in host.queues.items() if Row in map(type, queue)
        )

    def events(self):
        for _, action, span in self._program:
            if action == CALL:
                yield from self._call(span)
            elif action in (CLOSE, HAND_OVER) and span.name is not None:
                args = f'"External id": {span.external_id}{self._more(span.args)}'
                yield self._on_host(span, args)
        yield from self._names()

    def _call(self, call):
        ids = f'"External id": {call.external_id}, "correlation": {call.correlation}'
        yield self._on_host(call, f'{ids}, "cbid": {_CALLBACK_IDS[call.name]}')
        rows = [command for command in call.commands if type(command) is Row]
        if rows:
            yield self._flow('"s"', call, self._pid, self._pid + call.thread, call.start)
        for node, row in enumerate(rows):
            args = f'{ids}, "device": {self._device}, "context": 1, "stream": {row.stream}'
            if row.grid is not None:
                block = 640 if row.transfers else 256
                args += (
                    f', "registers per thread": 96, "blocks per SM": {row.grid / _SMS:.6f}'
                    f', "grid": [{row.grid}, 1, 1], "block": [{block}, 1, 1]'
                )
            if call.name == "cudaGraphLaunch":
                args += f', "graph id": 2, "graph node id": {node}'
            place = (self._device, row.stream, row.start, row.done.time)
            yield self._complete(row.category, row.name, *place, args + self._more(row.args))
            yield self._flow('"f", "bp": "e"', call, *place[:3])
        if self._waits != "none" and call.name in _SYNC_KINDS:
            yield from self._sync(call, ids)

    def _sync(self, call, ids):
        kind, stream = _SYNC_KINDS[call.name], -1 if call.stream is None else call.stream
        if kind == "Stream Wait Event" and stream not in self._streams:
            return
        args = {"cuda_sync_kind": kind, "stream": stream, "device": self._device, "context": 1}
        if call.event is not None:
            record = call.event.call.correlation
            is_known = self._waits == "recorded" and record >= self._first_call.correlation
            args["wait_on_stream"] = call.event.stream if is_known else -1
            args["wait_on_cuda_event_record_corr_id"] = record if is_known else -1
            args["wait_on_cuda_event_id"] = record
        row = stream + 1_000_000 * (kind == "Stream Sync")
        place = (self._device, row, call.start, call.end)
        yield self._complete("cuda_sync", kind, *place, ids + self._more(args))

    def _names(self):
        threads = [(self._pid, self._pid + number, name) for number, name in _THREAD_NAMES]
        if any(action == HAND_OVER for _, action, _ in self._program):
            threads.append((self._pid, self._pid + GLOO_THREAD, "pt_gloo_runloop"))
        threads += [(self._device, stream, f"stream {stream} ") for stream in self._streams]
        named = [("process_name", self._pid, 0, "python")]
        named += [("thread_name", *thread) for thread in threads]
        for kind, pid, tid, name in named:
            yield json.dumps(
                {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
            )

    def _more(self, args):
        if not args:
            return ""
        kept = args if self._seq else {key: args[key] for key in args if key != "Seq"}
        return ", " + json.dumps(kept)[1:-1]

    def _on_host(self, span, args):
        place = (self._pid, self._pid + span.thread, span.start, span.end)
        return self._complete(span.category, span.name, *place, args)

    def _complete(self, category, name, pid, tid, start, end, args):
        return (
            f'{{"ph": "X", "cat": "{category}", "name": {_quoted(name)}, "pid": {pid}, '
            f'"tid": {tid}, "ts": {_us(self._zero + start)}, "dur": {_us(end - start)}, '
            f'"args": {{{args}}}}}'
        )

    def _flow(self, phase, call, pid, tid, time):
        return (
            f'{{"ph": {phase}, "id": {call.correlation}, "pid": {pid}, "tid": {tid}, '
            f'"ts": {_us(self._zero + time)}, "cat": "ac2g", "name": "ac2g"}}'
        )
