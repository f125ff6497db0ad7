"""Every format, under every compression, whole and cut off."""

import bz2
import gzip
import lzma
import random
import sqlite3
import subprocess
import sys
import zlib

import msgspec
import pytest
from xopen import xopen

import overlaptrace
from overlaptrace import InputError
from overlaptrace.model.settings import Limits, Settings
from overlaptrace.parsers.content import ByteStream
from overlaptrace.runs.discovery import discover
from tests.parsers.test_csv import table
from tests.traces import ALL_REDUCE, GEMM, Builder, codes, simple

every_compression = pytest.mark.parametrize("suffix", ["gz", "zst", "xz", "bz2"])


def pack(path, content, suffix):
    with xopen(path, "wb", compresslevel=1, threads=0, format=suffix) as file:
        file.write(content)
    return path


@every_compression
@pytest.mark.parametrize("name", ["rank1.json.{}", "rank1.json", "rank1.xz", "rank1"])
def test_a_compressed_rank_is_read_whatever_its_name(tmp_path, suffix, name):
    simple(0, 2, hidden=10).write(tmp_path / "rank0.json.gz")
    pack(tmp_path / name.format(suffix), simple(1, 2, hidden=70).text().encode("utf-16"), suffix)
    analysis = overlaptrace.analyze(tmp_path)
    assert ([rank.hidden_ns for rank in analysis.ranks], codes(analysis)) == (
        [10_000, 70_000],
        set(),
    )
    files = discover([tmp_path], Limits(), tmp_path).files
    assert [file.compressed for file in files] == [False, True]


def test_parallel_zstd(tmp_path):
    packed = pack(tmp_path / "t", simple().text().encode(), "zst").read_bytes()
    skippable_frame = b"P*M\x18\4\0\0\0" + len(packed).to_bytes(4, "little")
    (tmp_path / "t").write_bytes(skippable_frame + packed)
    assert overlaptrace.analyze(tmp_path / "t").summary.hidden_ns == 40_000


@every_compression
def test_a_csv_and_a_saved_result(tmp_path, suffix):
    analysis = overlaptrace.analyze(pack(tmp_path / "gpu", table().encode(), suffix))
    assert analysis.summary.hidden_ns == 40_500
    saved = pack(tmp_path / f"result.json.{suffix}", msgspec.json.encode(analysis), suffix)
    assert overlaptrace.analyze(saved).summary == analysis.summary


@pytest.mark.slow
@every_compression
def test_an_sqlite_export(tmp_path, real_traces, suffix):
    export = real_traces / "nsight" / "no_memcpy_table.sqlite"
    packed = pack(tmp_path / f"job.sqlite.{suffix}", export.read_bytes(), suffix)
    (tmp_path / "job_cuda_gpu_trace.csv").write_text(table())
    assert overlaptrace.analyze(tmp_path).ranks == overlaptrace.analyze(export).ranks
    packed.write_bytes(packed.read_bytes()[:-100])
    with pytest.raises(InputError, match=rf"job\.sqlite\.{suffix}: .*(ends early|cut off)"):
        overlaptrace.analyze(tmp_path)


def test_a_compressed_database_of_another_tool(tmp_path):
    database = sqlite3.connect(tmp_path / "study")
    database.execute("CREATE TABLE trials (x)")
    database.close()
    with pytest.raises(InputError, match="another tool's SQLite"):
        overlaptrace.analyze(pack(tmp_path / "s.gz", (tmp_path / "study").read_bytes(), "gz"))


@pytest.mark.parametrize(
    ("compress", "decompressor"),
    [
        (gzip.compress, lambda: zlib.decompressobj(31)),
        (lzma.compress, lzma.LZMADecompressor),
        (lambda content: bz2.compress(content, 1), bz2.BZ2Decompressor),
    ],
    ids=["gzip", "xz", "bz2"],
)
def test_a_cut_stream_keeps_all_that_can_be_decompressed(tmp_path, compress, decompressor):
    packed = compress(random.Random(1).randbytes(150_000).hex().encode())[:-30_000]
    (tmp_path / "t").write_bytes(packed)
    stream = ByteStream(tmp_path / "t", 10**9, 70_000)
    kept, possible = b"".join(stream), decompressor().decompress(packed)
    assert possible.startswith(kept)
    assert len(kept) > len(possible) - 300 > 0
    assert "ends early" in stream.damage


@pytest.mark.slow
@every_compression
def test_a_cut_trace_gives_figures_and_a_warning(tmp_path, suffix):
    trace = Builder()
    for start in range(0, 400_000, 200):
        trace.kernel(GEMM, start, start + 100).kernel(ALL_REDUCE, start + 60, start + 160)
    path = pack(tmp_path / "t", trace.text().encode(), suffix)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    analysis = overlaptrace.analyze(path)
    assert (analysis.summary.overlap_pct, "cut_off" in codes(analysis)) == (40, True)
    assert 1000 < analysis.summary.comm_ns / 100_000 < 2000


@every_compression
def test_a_rank_of_which_nothing_is_left_is_not_passed_over(tmp_path, suffix):
    simple(0, 2).write(tmp_path / "rank0.json")
    path = pack(tmp_path / f"rank1.json.{suffix}", simple(1, 2).text().encode(), suffix)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match=r"rank1\.json.*cut off"):
        overlaptrace.analyze(tmp_path)


@every_compression
def test_the_size_limit_counts_decompressed_bytes(tmp_path, suffix):
    path = pack(tmp_path / "t", simple().text().encode() + b" " * 200_000, suffix)
    with pytest.raises(InputError, match="max_trace_bytes"):
        overlaptrace.analyze(path, settings=Settings(limits=Limits(max_trace_bytes=100_000)))


@pytest.mark.slow
def test_telling_formats_imports_no_polars(tmp_path):
    simple().write(tmp_path / "t.json")
    (tmp_path / "gpu.csv").write_text(table())
    program = (
        "import sys, pathlib; from overlaptrace.runs.discovery import *; here = pathlib.Path();"
        "assert len(discover([here], Limits(), here).files) == 2;"
        "assert 'polars' not in sys.modules"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == 0
    )
