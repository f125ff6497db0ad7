"""No output replaces a trace, whether or not that is an input."""

import gzip

import msgspec
import polars as pl
import pytest

import overlaptrace
from overlaptrace import InputError
from overlaptrace.output.files import write_text
from tests.parsers.test_csv import table
from tests.parsers.test_foreign import SAMPLES, UNRELATED, database
from tests.runs.test_archives import RANKS, tar, zip_
from tests.traces import cli, simple

pytestmark = pytest.mark.slow

TRACE = simple().text().encode()
PRECIOUS = {
    "trace": TRACE,
    "UTF-16": TRACE.decode().encode("utf-16"),
    "cut": TRACE[:300],
    "cut early": TRACE[:9],
    "zeros": bytes(99),
    "gzip": gzip.compress(TRACE),
    "cut gzip": gzip.compress(TRACE)[:15],
    "csv": table().encode(),
    "report": b"NVIDIA Tegra Profiler Report 1",
    "export": database("NVTX_EVENTS"),
    "cut export": database("NVTX_EVENTS")[:200],
    "manifest": b'{"format_version": 1}',
    **SAMPLES,
    **UNRELATED,
}


def assert_kept(path):
    before = path.read_bytes()
    with pytest.raises(InputError, match="never written over"):
        write_text(path, "page")
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", PRECIOUS)
def test_content_decides(tmp_path, kind):
    (tmp_path / "out.html").write_bytes(PRECIOUS[kind])
    assert_kept(tmp_path / "out.html")


def test_archives_links_and_saved_results(tmp_path):
    trace = simple().write(tmp_path / "t.json")
    (tmp_path / "link").symlink_to(trace)
    (tmp_path / "saved").write_bytes(msgspec.json.encode(overlaptrace.analyze(trace)))
    tar(tmp_path / "a", RANKS)
    zip_(tmp_path / "b", RANKS)
    for name in ("link", "saved", "a", "b"):
        assert_kept(tmp_path / name)


@pytest.mark.parametrize(
    "command",
    ["report in -o", *(f"gate in in --{flag}" for flag in ("markdown", "json", "junit", "html"))],
)
def test_every_flag_is_checked_before_the_input_is_read(tmp_path, command):
    trace = simple().write(tmp_path / "other.json")
    done = cli(*command.split(), trace, cwd=tmp_path)
    assert (done.returncode, trace.read_bytes()) == (2, TRACE)
    assert "this is a trace" in done.stderr


def test_our_own_outputs_can_be_written_again(tmp_path):
    simple().write(tmp_path / "t.json")
    for command in (
        "gate t.json t.json --markdown o/m --json o/j.json --junit o/x --html o/h",
        *(f"export t.json -o o --format {each}" for each in ("csv", "parquet", "perfetto")),
    ):
        cli(*command.split(), cwd=tmp_path)
    (tmp_path / "o" / "empty.json").touch()
    outputs = list((tmp_path / "o").iterdir())
    assert {"h", "j.json", "intervals.csv", "intervals.parquet", "perfetto.json"} < {
        path.name for path in outputs
    }
    for path in outputs:
        write_text(path, "again")
        assert path.read_text() == "again"


@pytest.mark.parametrize(
    ("form", "name"),
    [("csv", "steps.csv"), ("parquet", "groups.parquet"), ("perfetto", "perfetto.json")],
)
def test_an_export_replaces_only_an_earlier_one(tmp_path, form, name):
    simple().write(tmp_path / "t.json")
    command = ("export", "t.json", "-o", "o", "--format", form)
    assert [cli(*command, cwd=tmp_path).returncode for _ in range(2)] == [0, 0]
    mine, path = pl.DataFrame({"step": [1], "loss": [2.5]}), tmp_path / "o" / name
    {"csv": mine.write_csv, "parquet": mine.write_parquet, "perfetto": mine.write_json}[form](path)
    before = path.read_bytes()
    assert (cli(*command, cwd=tmp_path).returncode, path.read_bytes()) == (2, before)
