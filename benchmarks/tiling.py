"""Makes large inputs: any small trace repeated in time or across ranks, or a made-up job."""

import gzip
import json
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from random import Random

_LIST_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[')
_LIST_CLOSING = re.compile(rb"\}\s*\](?=\s*[,}])")
_SHIFTED = re.compile(
    rb'("ts"\s*:\s*|"(?:correlation|[Ee]xternal id|id|wait_on_cuda_event_record_corr_id)"\s*:\s*'
    rb"|ProfilerStep#)(\d+)"
)
_DURATION = re.compile(rb'"dur"\s*:\s*(\d+)')
_EVENT_NAME = re.compile(rb'"name"\s*:\s*"')
_GAP_MICROSECONDS = 1000
COLLECTIVE_NS = 30_000
_RANKS, _LAYERS, _LAYER_MICROSECONDS = 4, 125, 200
_COLLECTIVES = (
    ("_allgather_base", "AllGather"),
    ("allreduce", "AllReduce"),
    ("_reduce_scatter_base", "ReduceScatter"),
    ("allreduce", "AllReduce"),
)


def _content(path: Path) -> bytes:
    raw = path.read_bytes()
    return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw


def tile_kineto(source: Path, target: Path, times: int, damage_every: int | None = None) -> int:
    """Repeats the events, keeping the file's text layout. Returns the number of events.

    With `damage_every`, one name in so many gets the unescaped quote that torch itself writes.
    """
    text = _content(source)
    opening = _LIST_OPENING.search(text)
    if opening is None:
        raise ValueError(f"{source} has no traceEvents list")
    closing = [*_LIST_CLOSING.finditer(text, opening.end())][-1].start() + 1
    events = text[opening.end() : closing]
    pieces = _SHIFTED.split(events)
    kinds = [b"ts" if b'"ts"' in key else b"step" if b"#" in key else b"id" for key in pieces[1::3]]
    numbers = [int(number) for number in pieces[2::3]]
    strides = {}
    for kind in set(kinds):
        own = [
            number
            for each, number in zip(kinds, numbers, strict=True)
            if each == kind and (number or kind == b"step")
        ]
        strides[kind] = max(own, default=0) - min(own, default=0) + 1
    strides[b"ts"] += max(map(int, _DURATION.findall(events))) + _GAP_MICROSECONDS
    # A time or an id of 0 means "none", in every tile.
    steps = [
        strides[kind] if number or kind == b"step" else 0
        for kind, number in zip(kinds, numbers, strict=True)
    ]
    with target.open("wb") as file:
        file.write(text[: opening.end()])
        for tile in range(times):
            pieces[2::3] = [b"%d" % (n + tile * s) for n, s in zip(numbers, steps, strict=True)]
            tiled = b"".join(pieces)
            file.write(
                b"," * bool(tile) + (_damaged(tiled, damage_every) if damage_every else tiled)
            )
        file.write(text[closing:])
    return times * events.count(b'"ph"')


def _damaged(events: bytes, every: int) -> bytes:
    places = [match.end() for match in _EVENT_NAME.finditer(events)][every // 2 :: every]
    # At the end of the name, where it does not change what kind of work the event is.
    ends = [events.index(b'"', place) for place in places]
    return b'"x'.join(events[a:b] for a, b in zip([0, *ends], [*ends, len(events)], strict=True))


def compress(source: Path, target: Path) -> None:
    with source.open("rb") as plain, gzip.open(target, "wb", compresslevel=6) as packed:
        shutil.copyfileobj(plain, packed)


def tiles_for(source: Path, kernels: int) -> int:
    """How many copies of an Nsight export hold this many kernels."""
    address = f"{source.absolute().as_uri()}?mode=ro&immutable=1"
    with closing(sqlite3.connect(address, uri=True)) as database:
        (have,) = database.execute("SELECT count(*) FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()
    return -(-kernels // int(have))


def tile_sqlite(source: Path, target: Path, kernels: int) -> None:
    times = tiles_for(source, kernels)
    shutil.copyfile(source, target)
    with closing(sqlite3.connect(target)) as database, database:
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        tables = [name for (name,) in names if name.startswith(("CUPTI_ACTIVITY", "NVTX_EVENTS"))]
        (last_end,) = database.execute(
            'SELECT max("end") FROM CUPTI_ACTIVITY_KIND_KERNEL'
        ).fetchone()
        (last_id,) = database.execute(
            "SELECT max(correlationId) FROM CUPTI_ACTIVITY_KIND_RUNTIME"
        ).fetchone()
        strides = {"start": 2 * last_end, "end": 2 * last_end, "correlationId": last_id + 1}
        for table in tables:
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            (last_row,) = database.execute(f"SELECT max(rowid) FROM {table}").fetchone()
            for tile in range(1, times if last_row else 0):
                values = ", ".join(
                    f'"{name}" + {tile * strides[name]}' if name in strides else f'"{name}"'
                    for name in columns
                )
                database.execute(
                    f"INSERT INTO {table} SELECT {values} FROM {table} WHERE rowid <= {last_row}"
                )


def repeat_ranks(source: Path, target: Path, ranks: int) -> None:
    """A launch of `ranks` ranks, in which rank r is a copy of rank r modulo those in `source`."""
    identity = re.compile(rb'"rank"\s*:\s*(\d+)\s*,\s*"world_size"\s*:\s*\d+')
    originals = {}
    for path in source.iterdir():
        text = _content(path)
        if found := identity.search(text):
            # Members of a gzip file join up, so the events need compressing only once.
            originals[int(found[1])] = text[: found.start()], gzip.compress(text[found.end() :], 6)
    target.mkdir()
    for rank in range(ranks):
        head, rest = originals[rank % len(originals)]
        own = head + b'"rank": %d, "world_size": %d' % (rank, ranks)
        (target / f"rank{rank}.json.gz").write_bytes(gzip.compress(own) + rest)


def many_collectives(target: Path, collectives: int) -> None:
    """A made-up job in which four kernels in five are collectives, a multiple of 2,000 in all."""
    steps = collectives // (_RANKS * _LAYERS * len(_COLLECTIVES))
    target.mkdir()
    for rank in range(_RANKS):
        info = {"backend": "nccl", "rank": rank, "world_size": _RANKS, "pg_count": 1}
        head = {"deviceProperties": [{"id": 0, "name": "GPU"}], "distributedInfo": info}
        with (target / f"rank{rank}.json").open("w") as file:
            file.write(json.dumps(head)[:-1] + ', "traceEvents": [')
            for step in range(steps):
                events = map(json.dumps, _step_events(step, Random(step * _RANKS + rank)))
                file.write("," * bool(step) + ",\n".join(events))
            file.write("]}")


def _step_events(step: int, random: Random) -> Iterator[dict[str, object]]:
    """Each layer is a GEMM and then four collectives. The next GEMM hides a part of the last."""

    def event(cat: str, name: str, ts: float, dur: float, **args: object) -> dict[str, object]:
        pid, tid = (0, args["stream"]) if "stream" in args else (1, 1)
        times = {"ts": 10**9 + ts, "dur": dur}
        return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": args}

    length = (_LAYERS + 1) * _LAYER_MICROSECONDS
    yield event("user_annotation", f"ProfilerStep#{step}", step * length, length)
    for layer in range(_LAYERS):
        start = step * length + layer * _LAYER_MICROSECONDS
        first = (step * _LAYERS + layer) * (1 + len(_COLLECTIVES)) + 1
        yield event("user_annotation", f"layer {layer}", start, 40)
        kernels = [("gemm", start + 50, random.randint(90, 100), {"stream": 7})]
        for place, (collective, kernel) in enumerate(_COLLECTIVES):
            message = {"Collective name": collective, "dtype": "Float", "Group size": _RANKS}
            message |= {"In msg nelems": 1 << 18, "Out msg nelems": 1 << 18}
            message |= {"Process Group Name": "0", "stream": 20}
            name, duration = f"ncclDevKernel_{kernel}_RING_LL()", COLLECTIVE_NS // 1000
            kernels.append((name, start + 151 + place * (duration + 1), duration, message))
        for place, (name, ts, dur, args) in enumerate(kernels):
            tied = {"correlation": first + place}
            yield event("cuda_runtime", "cudaLaunchKernel", start + 1 + 7 * place, 5, **tied)
            yield event("kernel", name, ts, dur, device=0, grid=[16, 1, 1], **tied, **args)
