"""The tables of an SQLite export as frames, each with the `pid` that a row belongs to."""

import polars as pl

from overlaptrace.parsers.nsight.database import Database, damaged
from overlaptrace.parsers.nsight.pages import Condition
from overlaptrace.parsers.runtime_calls import call_kind
from overlaptrace.support.lookup import look_up

_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_STREAM_WAITS_ON_EVENT = 2
_RANGE_TYPES = (59, 60, 70, 71)
THREAD_NAME_TYPE = 39
_DOMAIN_TYPE = 75
_LIBRARY_DOMAINS = r"(?i)^(nccl|cublas|cudnn|cccl|mpi|nvshmem|ucx|opengl|tensorrt$)"
_DEVICE_COPY, _PEER_COPY = 8, 10
_COPY_NAMES = {
    1: "Memcpy HtoD",
    2: "Memcpy DtoH",
    _DEVICE_COPY: "Memcpy DtoD",
    9: "Memcpy HtoH",
    _PEER_COPY: "Memcpy PtoP",
}
_TIMES = {"start": "start_ns", "end": "end_ns"}
_PLACE = {"deviceId": "device", "streamId": "stream", "correlationId": "correlation"}
_ID_RANGE = 1 << 24


def _pid(column: str) -> pl.Expr:
    return pl.col(column) // _ID_RANGE % _ID_RANGE


def _thread_and_pid(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(thread=pl.col("globalTid") % _ID_RANGE, pid=_pid("globalTid")).drop(
        "globalTid"
    )


class Export:
    def __init__(self, database: Database) -> None:
        self.database = database

    def work(self) -> pl.DataFrame:
        return pl.concat([self._kernels(), self._copies(), self._memsets()], how="diagonal")

    def graphs(self) -> pl.DataFrame:
        """CUDA graphs that were recorded whole, without the work inside."""
        return self._activity("GRAPH_TRACE")

    def calls(self) -> pl.DataFrame:
        """Those that may start work. Most only poll, and are left in the file."""
        api_names = self.database.rows(
            "StringIds", "id", "value", where="value GLOB 'cu*' AND length(value) < 80"
        )
        idle = [
            key
            for key, name in api_names
            if type(key) is int and call_kind(str(name)) not in ("launch", "other")
        ]
        calls = self.database.integers(
            _ACTIVITY + "RUNTIME",
            ["start", "correlationId", "nameId", "globalTid"],
            Condition("nameId", idle, negated=True),
        ).rename({"start": "launch_ns", "correlationId": "correlation", "nameId": "name"})
        return _thread_and_pid(calls).with_columns(name=self._strings(calls["name"]))

    def nvtx(self) -> pl.DataFrame:
        """Ranges and thread names. `payload` is the JSON that NCCL attaches to its ranges."""
        numbers = ["start", "end", "eventType", "globalTid", "domainId", "textId"]
        kinds = Condition("eventType", (*_RANGE_TYPES, THREAD_NAME_TYPE, _DOMAIN_TYPE))
        events = self.database.frame("NVTX_EVENTS", numbers, ["text", "jsonText"], kinds).rename(
            {**_TIMES, "eventType": "type", "text": "name", "jsonText": "payload"}
        )
        events = _thread_and_pid(events).with_columns(
            name=pl.coalesce("name", self._strings(events["textId"]))
        )
        domains = events.filter(
            (pl.col("type") == _DOMAIN_TYPE) & pl.col("name").str.contains(_LIBRARY_DOMAINS)
        ).select("pid", "domainId", library=True)
        return (
            events.filter(pl.col("type") != _DOMAIN_TYPE)
            .join(domains.unique(), on=["pid", "domainId"], how="left", maintain_order="left")
            .with_columns(pl.col("library").fill_null(False))
            .drop_nulls(["pid", "start_ns", "name"])
        )

    def waits(self) -> pl.DataFrame:
        """A wait refers to the latest record of its event, and ids rise in the order of calls."""
        tables = (_ACTIVITY + "SYNCHRONIZATION", _ACTIVITY + "CUDA_EVENT")
        needed = {"globalPid", "eventId", "streamId", "correlationId"}
        found = [self.database.columns(table) for table in tables]
        if not (needed | {"syncType", "deviceId"} <= found[0] and needed <= found[1]):
            return pl.DataFrame(schema={"pid": pl.Int64})
        is_wait = Condition("syncType", [_STREAM_WAITS_ON_EVENT])
        waits = self.database.integers(tables[0], [*needed, "deviceId"], is_wait).rename(_PLACE)
        records = self.database.integers(tables[1], [*needed]).rename(
            {"streamId": "on_stream", "correlationId": "on_correlation"}
        )
        waits, records = (
            each.with_columns(pid=_pid("globalPid")).drop("globalPid") for each in (waits, records)
        )
        return (
            waits.drop_nulls()
            .sort("correlation")
            .join_asof(
                records.drop_nulls().sort("on_correlation"),
                left_on="correlation",
                right_on="on_correlation",
                by=["pid", "eventId"],
                check_sortedness=False,
                coalesce=False,
            )
        )

    def devices(self, pid: int) -> pl.DataFrame:
        """A process numbers its GPUs in its own way, which newer exports record."""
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
        sound = [
            row
            for row in rows
            if tuple(map(type, row)) in ((int, str, int), (int, str, type(None)))
        ]
        return pl.DataFrame(
            sound, {"device": pl.Int64, "name": pl.String, "sm_count": pl.Int64}, orient="row"
        )

    def session_start_ns(self) -> int:
        """What to add to every time for wall-clock time, unless the exporter already did."""
        for table in ("META_DATA_EXPORT", "EXPORT_META_DATA"):
            values = dict(self.database.rows(table, "name", "value"))
            if str(values.get("EXPORT_PARAM_TIME_NORMALIZE")).lower() == "true":
                return 0
        starts = self.database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")
        start = starts[0][0] if starts else 0
        return start if isinstance(start, int) and 0 <= start < 2**62 else 0

    def _activity(self, kind: str, *own: str) -> pl.DataFrame:
        rows = self.database.integers(
            _ACTIVITY + kind, ["start", "end", *_PLACE, "globalPid", *own]
        ).rename({**_TIMES, "globalPid": "pid", **_PLACE})
        return rows.with_columns(_pid("pid").fill_null(0), pl.col("device", "stream").fill_null(0))

    def _kernels(self) -> pl.DataFrame:
        shapes = {shape: [shape + axis for axis in "XYZ"] for shape in ("grid", "block")}
        own = ["demangledName", "shortName", *shapes["grid"], *shapes["block"]]
        kernels = self._activity("KERNEL", *own)
        # The short name will not do: every CUTLASS GEMM has the same one.
        names = self._strings(kernels["demangledName"].fill_null(kernels["shortName"]))
        if names.null_count():
            raise damaged(self.database.shown, "some kernels have no name in StringIds")
        return kernels.with_columns(
            name=names,
            activity=pl.lit("kernel"),
            **{shape: pl.col(x) * pl.col(y) * pl.col(z) for shape, (x, y, z) in shapes.items()},
        ).drop(own)

    def _copies(self) -> pl.DataFrame:
        own, kind = ["copyKind"], pl.col("copyKind")
        if "dstDeviceId" in self.database.columns(_ACTIVITY + "MEMCPY"):
            # A copy into a peer's mapped memory can be reported as an ordinary device copy.
            own += ["srcDeviceId", "dstDeviceId"]
            to_peer = (kind == _DEVICE_COPY) & (pl.col("srcDeviceId") != pl.col("dstDeviceId"))
            kind = pl.when(to_peer).then(_PEER_COPY).otherwise(kind)
        name = kind.replace_strict(_COPY_NAMES, default="Memcpy", return_dtype=pl.String)
        copies = self._activity("MEMCPY", "bytes", *own)
        return copies.with_columns(name=name, activity=pl.lit("memcpy")).drop(own)

    def _memsets(self) -> pl.DataFrame:
        return self._activity("MEMSET").with_columns(
            name=pl.lit("Memset"), activity=pl.lit("memset")
        )

    def _strings(self, ids: pl.Series) -> pl.Series:
        """Only the strings asked for: the table also holds the job's environment."""
        wanted = ids.drop_nulls().unique()
        found = []
        if len(wanted) and "StringIds" in self.database.tables:
            listed = ",".join(map(str, wanted))
            found = self.database.query(
                f"SELECT id, CAST(value AS TEXT) FROM StringIds WHERE id IN ({listed})"
            )
        strings = pl.DataFrame(found, {"id": pl.Int64, "text": pl.String}, orient="row")
        return look_up(strings, ids.alias("id"))["text"]
