"""The tables of an SQLite export as frames, shared out among the processes that they record."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

import polars as pl

from overlaptrace.parsers.identity import Device
from overlaptrace.parsers.nsight.database import Database, damaged
from overlaptrace.parsers.nsight.scans import Scan, batches
from overlaptrace.parsers.runtime_calls import call_kind

THREAD_NAME_TYPE = 39
DOMAIN_TYPE = 75
_RANGE_TYPES = (59, 60, 70, 71)
_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_DEVICE_COPY, _PEER_COPY = 8, 10
_COPY_NAMES = {
    1: "Memcpy HtoD",
    2: "Memcpy DtoH",
    _DEVICE_COPY: "Memcpy DtoD",
    9: "Memcpy HtoH",
    _PEER_COPY: "Memcpy PtoP",
}
_SAMPLED_CALLS, _LIKELIEST_CALLS = 20_000, 12
_FARTHEST_NS = 4 * 10**18
# A global id holds a thread's id in its low 24 bits, and its process's id in the next 24.
_ID_RANGE = 1 << 24
_PID = "([globalPid] >> 24) & 0xFFFFFF"
_THREAD = (pl.col("global_id") & (_ID_RANGE - 1)).alias("thread")
_THREAD_PID = ((pl.col("global_id") // _ID_RANGE) & (_ID_RANGE - 1)).alias("pid")
_TIMES = {"start_ns": "[start]", "end_ns": "[end]"}
_WORK = {
    **_TIMES,
    "pid": _PID,
    "device": "[deviceId]",
    "stream": "[streamId]",
    "correlation": "[correlationId]",
}
_EVENT = {
    "pid": _PID,
    "stream": "[streamId]",
    "correlation": "[correlationId]",
    "event": "[eventId]",
}
_NVTX_COLUMNS = ("start", "end", "eventType", "globalTid", "domainId", "textId", "text", "jsonText")
_EVENT_COLUMNS = ("start", "end", "globalPid", "streamId", "correlationId", "eventId")

Finish = Callable[[pl.DataFrame], pl.DataFrame]


@dataclass
class ProcessTables:
    """One process's rows, on the wall clock. A time that cannot be right is null."""

    kernels: pl.DataFrame
    copies: pl.DataFrame
    memsets: pl.DataFrame
    graphs: pl.DataFrame
    """CUDA graphs that were recorded whole, without the work inside."""
    calls: pl.DataFrame
    nvtx: pl.DataFrame
    """Ranges, domains and thread names. `payload` is the JSON that NCCL attaches to its ranges."""
    syncs: pl.DataFrame
    records: pl.DataFrame
    """Each time that an event was recorded on a stream."""

    def take_work(self) -> pl.DataFrame:
        """Kernels, copies and memsets in one table. They are let go here, to free their memory."""
        parts = [self.kernels, self.copies, self.memsets]
        self.kernels, self.copies, self.memsets = (part.clear() for part in parts)
        return pl.concat(parts, how="diagonal")


class Export:
    def __init__(self, database: Database, host: bool = True) -> None:
        self.database = database
        self.host = host
        """Whether to read what only the graph needs: block sizes, and the calls that order work."""
        self._session_start_ns = _session_start_ns(database)

    def read(self, threads: Executor) -> dict[int, ProcessTables]:
        """The tables of each process, by its id.

        A batch is finished by the thread that read it, so no table is ever held twice.
        """
        scans = dict(self._scans())
        reading = [
            (name, threads.submit(_by_process, batch, finish))
            for name, (scan, finish) in scans.items()
            if self.host or name not in ("syncs", "records")
            for batch in batches(self.database, scan)
        ]
        parts: dict[int, dict[str, list[pl.DataFrame]]] = defaultdict(lambda: defaultdict(list))
        for name, batch in reading:
            for pid, rows in batch.result().items():
                parts[pid][name].append(rows)
        empty = {name: finish(scan.empty()).drop("pid") for name, (scan, finish) in scans.items()}
        return {
            pid: ProcessTables(**{name: pl.concat(own[name] or [empty[name]]) for name in scans})
            for pid, own in parts.items()
        }

    def devices(self, pid: int) -> tuple[Device, ...]:
        """The GPUs as this process numbers them, which newer exports record."""
        database = self.database
        gpus = {
            row[0]: row[1:]
            for row in database.rows("TARGET_INFO_GPU", "id", "name", "smCount", "cuDevice")
        }
        numbering = database.rows("TARGET_INFO_CUDA_DEVICE", "pid", "cudaId", "gpuId")
        own = {cuda_id: gpu_id for owner, cuda_id, gpu_id in numbering if owner == pid} or {
            gpu_id if cuda_id is None else cuda_id: gpu_id
            for gpu_id, (_, _, cuda_id) in gpus.items()
        }
        rows = [(device, *gpus[gpu_id][:2]) for device, gpu_id in own.items() if gpu_id in gpus]
        return tuple(
            Device(*row)
            for row in rows
            if tuple(map(type, row)) in ((int, str, int), (int, str, type(None)))
        )

    def _scans(self) -> Iterator[tuple[str, tuple[Scan, Finish]]]:
        kernels = {
            **_WORK,
            # The short name is a last resort: every CUTLASS GEMM has the same one.
            "name": "ifnull([demangledName], [shortName])",
            "grid": "[gridX] * [gridY] * [gridZ]",
        }
        if self.host:
            kernels["block"] = "[blockX] * [blockY] * [blockZ]"
        yield "kernels", (Scan(_ACTIVITY + "KERNEL", kernels), self._kernels)

        # A copy into a peer's mapped memory can be reported as an ordinary device copy.
        to_peer = f"[copyKind] = {_DEVICE_COPY} AND [srcDeviceId] != [dstDeviceId]"
        kind = f"CASE WHEN {to_peer} THEN {_PEER_COPY} ELSE [copyKind] END"
        copies = {**_WORK, "name": kind, "bytes": "[bytes]"}
        scan = Scan(_ACTIVITY + "MEMCPY", copies, optional=("srcDeviceId", "dstDeviceId"))
        yield "copies", (scan, self._copies)
        yield "memsets", (Scan(_ACTIVITY + "MEMSET", _WORK), self._memsets)
        yield "graphs", (Scan(_ACTIVITY + "GRAPH_TRACE", _WORK), self._work)

        calls = {
            **_TIMES,
            "name": "[nameId]",
            "global_id": "[globalTid]",
            "correlation": "[correlationId]",
        }
        scan = Scan(_ACTIVITY + "RUNTIME", calls, where=self._kept_calls(), optional=["end"])
        yield "calls", (scan, self._calls)

        nvtx = {
            **_TIMES,
            "type": "[eventType]",
            "global_id": "[globalTid]",
            "domain": "[domainId]",
            "text_id": "[textId]",
        }
        scan = Scan(
            "NVTX_EVENTS",
            nvtx,
            texts={"name": "[text]", "payload": "[jsonText]"},
            where=f"[eventType] IN {(*_RANGE_TYPES, THREAD_NAME_TYPE, DOMAIN_TYPE)}",
            optional=_NVTX_COLUMNS,
        )
        yield "nvtx", (scan, self._nvtx)

        scan = Scan(_ACTIVITY + "SYNCHRONIZATION", _TIMES | _EVENT, optional=_EVENT_COLUMNS)
        yield "syncs", (scan, self._on_wall_clock)
        scan = Scan(_ACTIVITY + "CUDA_EVENT", _EVENT, optional=_EVENT_COLUMNS)
        yield "records", (scan, lambda rows: rows)

    def _kept_calls(self) -> str:
        """The SQL condition for a call to keep. Over half only poll, and are left in the file."""
        names = self.database.rows(
            "StringIds", "id", "value", where="value GLOB 'cu*' AND length(value) < 80"
        )
        kept = {key: self._keeps(str(name)) for key, name in names if type(key) is int}
        first_rows = f"rowid <= {_SAMPLED_CALLS}"
        sample = Counter(self.database.rows(_ACTIVITY + "RUNTIME", "nameId", where=first_rows))
        # A few comparisons, the likeliest first, are quicker than IN, which searches a B-tree.
        likeliest = [key for (key,), _ in sample.most_common(_LIKELIEST_CALLS) if key in kept]
        keys = dict.fromkeys([*likeliest, *(key for key in kept if not kept[key])])
        cases = " ".join(f"WHEN {key} THEN {kept[key]:d}" for key in keys)
        return f"CASE [nameId] {cases} ELSE 1 END" if keys else "1"

    def _keeps(self, call: str) -> bool:
        kind = call_kind(call)
        return kind is not None if self.host else kind in ("launch", "other")

    def _on_wall_clock(self, rows: pl.DataFrame) -> pl.DataFrame:
        times = pl.col("start_ns", "end_ns")
        is_sound = times.is_between(-_FARTHEST_NS, _FARTHEST_NS)
        return rows.with_columns(pl.when(is_sound).then(times + self._session_start_ns))

    def _work(self, rows: pl.DataFrame) -> pl.DataFrame:
        return self._on_wall_clock(rows).with_columns(
            pl.col("pid", "device", "stream").fill_null(0)
        )

    def _kernels(self, rows: pl.DataFrame) -> pl.DataFrame:
        names = self._strings(rows["name"])
        if names.null_count():
            raise damaged(self.database.shown, "some kernels have no name in StringIds")
        return self._work(rows).with_columns(name=names, activity=pl.lit("kernel"))

    def _copies(self, rows: pl.DataFrame) -> pl.DataFrame:
        name = pl.col("name").replace_strict(_COPY_NAMES, default="Memcpy", return_dtype=pl.String)
        return self._work(rows).with_columns(name, activity=pl.lit("memcpy"))

    def _memsets(self, rows: pl.DataFrame) -> pl.DataFrame:
        return self._work(rows).with_columns(name=pl.lit("Memset"), activity=pl.lit("memset"))

    def _calls(self, rows: pl.DataFrame) -> pl.DataFrame:
        return (
            self._on_wall_clock(rows)
            .select(
                "start_ns",
                pl.max_horizontal("end_ns", "start_ns"),
                self._strings(rows["name"]).fill_null(""),
                _THREAD,
                "correlation",
                _THREAD_PID,
            )
            .drop_nulls("start_ns")
        )

    def _nvtx(self, rows: pl.DataFrame) -> pl.DataFrame:
        return (
            self._on_wall_clock(rows)
            .with_columns(
                _THREAD,
                _THREAD_PID,
                name=pl.coalesce("name", self._strings(rows["text_id"])),
                unfinished=rows["end_ns"].is_null(),
            )
            .drop("global_id", "text_id")
            .drop_nulls("name")
        )

    def _strings(self, ids: pl.Series) -> pl.Series:
        """The text of each id. Only those are read: the table also holds the job's environment."""
        wanted = ",".join(map(str, ids.unique().drop_nulls()))
        found = {}
        if wanted and "StringIds" in self.database.tables:
            sql = f"SELECT id, CAST(value AS TEXT) FROM StringIds WHERE id IN ({wanted})"
            found = {key: text for key, text in self.database.query(sql) if type(key) is int}
        keys = pl.Series(list(found), dtype=pl.Int64)
        texts = pl.Series(list(found.values()), dtype=pl.String)
        return ids.replace_strict(keys, texts, default=None, return_dtype=pl.String)


def _by_process(read: Callable[[], pl.DataFrame], finish: Finish) -> dict[int, pl.DataFrame]:
    parts = finish(read()).partition_by("pid", as_dict=True, include_key=False)
    return {pid: rows for (pid,), rows in parts.items() if pid is not None}


def _session_start_ns(database: Database) -> int:
    """What to add to every time for wall-clock time, unless the exporter already did."""
    for table in ("META_DATA_EXPORT", "EXPORT_META_DATA"):
        values = dict(database.rows(table, "name", "value"))
        if str(values.get("EXPORT_PARAM_TIME_NORMALIZE")).lower() == "true":
            return 0
    starts = database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")
    start = starts[0][0] if starts else 0
    return start if isinstance(start, int) and 0 <= start < 2**62 else 0
