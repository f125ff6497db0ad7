"""Sound files of other formats are refused by name."""

import gzip
import json
import re
import sqlite3

import pytest

import overlaptrace
from overlaptrace import InputError
from tests.traces import codes, simple


def field(number, content):
    assert len(content) < 128
    return bytes([number << 3 | 2, len(content)]) + content


def database(table):
    connection = sqlite3.connect(":memory:")
    connection.execute(f"CREATE TABLE {table} (id)")
    return connection.serialize()


def as_json(value):
    return json.dumps(value).encode()


def process_named(name):
    return {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": name}}


OP = {"ph": "X", "name": "aten::mm", "pid": 1, "tid": 1, "ts": "5.0", "dur": 4, "cat": "cpu_op"}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 9\n"
SAMPLES = {
    "MTIA": as_json({"deviceProperties": [{"id": 0, "maxGridHeight": 8}], "traceEvents": [OP]}),
    "Ascend": as_json([OP] * 500 + [process_named("Ascend Hardware")]),
    "rocprofv3's JSON": as_json({"rocprofiler-sdk-tool": [{}]}),
    "rocprofv3's CSV": b'"Kind","Agent_Id","Queue_Id"\n"KERNEL_DISPATCH",1,1\n',
    "rocpd.*rocprofv3": database("rocpd_kernel_dispatch_0a"),
    "an XPlane": field(1, b"\x08\x07" + field(2, b"/device:TPU:0")),
    "XPlane.*JAX": as_json({"traceEvents": [process_named("/device:GPU:0"), OP]}),
    "Perfetto": field(1, b"\x40\x05\x50\x01" + field(11, b"\x48\x01")) * 3000,
    "Git LFS": POINTER,
    "LZ4": b"\x04\x22\x4d\x18\x64\x40\xa7",
}
UNRELATED = {
    "another tool's SQLite": database("trials"),
    "execution trace": as_json({"schema": "1.1.1-chakra.0.0.4", "pid": 5, "nodes": []}),
}


def assert_refused_as(name, path):
    with pytest.raises(InputError, match=name) as refusal:
        overlaptrace.analyze(path)
    assert not re.search("(?i)damaged|corrupt|record it again", str(refusal.value))


@pytest.mark.parametrize("name", SAMPLES | UNRELATED)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_alone_and_in_a_folder(tmp_path_factory, name, pack):
    folder = tmp_path_factory.mktemp("case")
    (folder / "output").write_bytes(pack((SAMPLES | UNRELATED)[name]))
    assert_refused_as(f"output: .*{name}", folder / "output")
    assert_refused_as(f"output: .*{name}", folder)


@pytest.mark.parametrize("name", SAMPLES)
def test_beside_a_trace_it_is_named_in_a_warning(tmp_path, name):
    simple().write(tmp_path / "t.json")
    (tmp_path / "output").write_bytes(SAMPLES[name])
    (warning,) = overlaptrace.analyze(tmp_path).warnings
    assert re.search(f"passed over output: .*{name}", warning.message)


def test_a_pointer_in_place_of_a_rank_is_an_error(tmp_path):
    simple(0, 2).write(tmp_path / "rank0.json")
    (tmp_path / "rank1.json.gz").write_bytes(POINTER)
    assert_refused_as(r"rank1\.json\.gz.*git lfs pull", tmp_path)


@pytest.mark.parametrize(("category", "name"), [("mtia_runtime", "MTIA"), ("async_npu", "Ascend")])
def test_where_only_the_events_tell(tmp_path, category, name):
    (tmp_path / "t.json").write_bytes(as_json({"traceEvents": [OP, OP | {"cat": category}]}))
    assert_refused_as(f"of an {name}", tmp_path / "t.json")


def test_lookalikes_are_left_alone(tmp_path):
    trace = simple().range("Ascend Hardware", 0, 1).range("/host:CPU", 0, 1)
    trace.range("mtia_runtime", 0, 1).write(tmp_path / "rocprofv3.xplane.pb")
    (tmp_path / "tokenizer.model").write_bytes(field(1, field(1, b"the") + b"\x15\0\0\0\0") * 99)
    (tmp_path / "notes.txt").write_text("\n" * 300 + "x")
    (tmp_path / "study.db").write_bytes(database("trials"))
    analysis = overlaptrace.analyze(tmp_path)
    assert (analysis.summary.hidden_ns, codes(analysis)) == (40_000, set())


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("mtia.json.gz", "of an MTIA"),
        ("ascend_trace_view.json.gz", "of an Ascend"),
        ("rocprofv3.json.gz", "rocprofv3's"),
        ("jax.xplane.pb", "an XPlane"),
    ],
)
def test_real_files(real_traces, file, name):
    assert_refused_as(name, real_traces / "other" / file)
