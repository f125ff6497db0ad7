"""Links from the output of nccl-tests."""

import gzip
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overlaptrace.links.forms import parse_link
from overlaptrace.support.errors import InputError
from tests.links.samples import MIB, TIMES_US, log, report
from tests.links.test_presets import collectives, groups, sizes

INFO = "host0:900:912 [0] NCCL INFO Connected all rings\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="out.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse_link(str(tmp_path / name))

    return read


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


FORMATS = {
    "text": log(),
    "old": log("", columns="sum", wrong=("2e-07", "2e-07")).replace("Group  0 ", ""),
    "MPI": prefixed("[1,0]<stdout>:", log()),
    "a tag in a number": log().replace("160.00", "1[1,0]<stdout>:60.00"),
    "Slurm": prefixed(" 0: ", log()),
    "timestamps": prefixed("2025-03-01T10:00:00.25Z ", log()),
    "extra columns": log(extra="  98.10  104.20  103.90  1.20"),
    "unchecked": log(wrong=("N/A", "N/A")),
    "interleaved": prefixed("0: ", log().replace("sum -1", "sum -1" + INFO + INFO)),
    "a wrong row": log().replace("# Avg", "8388608 2097152 float sum -1 1.50 33.00 61.00 0\n# Avg"),
    "lost Rank lines": re.sub(r".*Rank +(9|1[0-4]) .*\n", "", log()),
    "after a failed run": log(nodes=4, times={}) + log(),
    "three repeats": log(times={MIB: 90.0}) + log() + log(times={MIB: 150.0}),
    "beside another test": log("hypercube_perf", times={MIB: 5.0}) + log(),
    "Windows": log().replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": log().replace("\n", "\r\n").encode("utf-16"),
    "JSON": report(),
    "JSON with 8 GPUs a process": report(processes=2, gpus=8),
    "JSON from PowerShell": report().encode("utf-16"),
    "JSON joined": report(processes=8, times={MIB: 5.0}) + "\n" + report(),
    "JSON list": f"[{report('alltoall_perf', times={MIB: 5.0})}, {report()}]",
}


@pytest.mark.parametrize("content", FORMATS.values(), ids=FORMATS)
def test_formats(read, content):
    link = read(content)
    for size, us in (TIMES_US | {10 * MIB: 280.0}).items():
        assert link.time_ns("all_reduce", size, range(16)) == pytest.approx(us * 1e3)
    assert link.doubt("all_reduce", MIB, range(16)) == 0.05


def test_a_cold_first_size_is_not_the_latency(read):
    link = read(log(times={1024: 1242.0, 2048: 90.0, MIB: 200.0}))
    assert link.time_ns("all_reduce", 1024, range(16)) == pytest.approx(90e3)
    assert 80e3 < link.time_ns("all_reduce", 0, range(16)) <= 90e3


def test_each_run_answers_for_its_own_collective_and_ranks(read):
    link = read(
        log(times={MIB: 100.0})
        + log(nodes=4, times={MIB: 700.0})
        + log(nodes=1, times={MIB: 30.0})
        + log("sendrecv_perf", times={MIB: 55.0})
    )
    calls = [("all_reduce", range(ranks)) for ranks in (16, 32, 8)] + [("recv", range(0, 9, 8))]
    times_us = [link.time_ns(collective, MIB, members) / 1e3 for collective, members in calls]
    assert times_us == pytest.approx([100, 700, 30, 55])


def test_split_groups_are_measured_one_by_one(read):
    text = re.sub(r"Group  0 (.* device  (\d))", r"Group  \2 \1", log(factor=1))
    assert read(text).time_ns("all_reduce", MIB, range(3, 16, 8)) == pytest.approx(100e3)


@pytest.mark.parametrize(
    ("collective", "name", "factor", "columns", "wrong"),
    [
        ("all_reduce", "all_gather.log", 1.875, "sum -1", ("0", "0")),
        ("reduce_scatter", "out", 0.9375, "sum -1", ("N/A", "N/A")),
        ("all_gather", "out", 0.9375, "none -1", ("0", "0")),
        ("all_to_all", "out", 0.9375, "none -1", ("0", "N/A")),
        ("all_gather", "AllGather-16.log", 0.9375, "", ("N/A", "N/A")),
        ("broadcast", "out", 1, "none 0", ("0", "0")),
        ("reduce", "out", 1, "sum 0", ("0", "0")),
        ("scatter", "scatter.log", 0.9375, "none 0", ("0", "0")),
    ],
)
def test_a_collective_without_a_name(read, collective, name, factor, columns, wrong):
    link = read(log("", factor=factor, columns=columns, wrong=wrong), name)
    assert link.doubt(collective, MIB, range(16)) == 0.05
    assert link.time_ns(collective, 64 * MIB, range(16)) == pytest.approx(1.5e6)


def test_a_slow_network_carries_over_to_what_the_file_lacks(read):
    # 4 nodes of 4, with 1.25 GB/s for each GPU: a bus bandwidth of 5 GB/s.
    link = read(log(nodes=4, per_node=4, times={10**8: 37_500.0, 10**9: 375_000.0}))
    for collective, members, seconds in [
        ("all_reduce", range(16), 3.75),
        ("all_reduce", range(64), 2 * 63 / 64 * 2),
        ("all_gather", range(16), 15 / 16 * 2),
        ("all_gather", range(0, 16, 4), 3 / 4 * 8),
    ]:
        assert link.time_ns(collective, 1e10, members) == pytest.approx(seconds * 1e9, rel=0.02)
    inside = "all_reduce", 64 * MIB, range(4)
    assert link.time_ns(*inside) == pytest.approx(parse_link("h100").time_ns(*inside))


def test_more_nodes_are_no_faster_than_the_one_that_was_measured(read):
    link = read(log(nodes=1, times={64 * MIB: 90_000.0}))
    assert link.time_ns("all_reduce", 64 * MIB, range(32)) >= 90e6 * 0.999


def test_doubt_grows_away_from_the_table(read):
    link = read(log())
    calls = [(MIB, range(16)), (2 * MIB, range(16)), (2 * MIB, range(128)), (2**30, range(128))]
    doubts = [link.doubt("all_reduce", *call) for call in calls]
    assert doubts == sorted(set(doubts))
    assert link.doubt("all_to_all", MIB, range(16)) > link.doubt("barrier", MIB, range(16))


@settings(max_examples=40)
@given(
    st.dictionaries(st.integers(8, 2**34), st.integers(5, 10**6), min_size=1, max_size=4),
    st.integers(1, 3),
    collectives,
    st.lists(sizes, min_size=2, max_size=5).map(sorted),
    groups,
)
def test_time_never_falls_whatever_the_table(times, nodes, collective, rising, members):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "out")).write_text(log(nodes=nodes, times=times))
        link = parse_link(str(path))
    times_ns = [link.time_ns(collective, size, members) for size in rising]
    assert times_ns == sorted(times_ns)
    assert times_ns[0] > 0
    assert 0 < link.doubt(collective, rising[0], members) < 1


BAD = {
    "empty": ("", "no results"),
    "binary": (bytes(range(256)) * 100, "no results"),
    "compressed": (gzip.compress(log().encode()), "uncompressed"),
    "failed": (log(times={}), "no results"),
    "one GPU": (log(nodes=1, per_node=1), "two or more GPUs"),
    "no Rank lines": (re.sub(r".*Rank.*", "# size count busbw", log()), "no Rank lines"),
    "unnamed": (log("", factor=0.9375, columns="", wrong=("N/A",) * 2), "all_gather or all_to_all"),
    "cut JSON": (report()[:-40], "cut short"),
    "other JSON": ('{"traceEvents": []}', "lacks 'config'"),
    "deep JSON": ('{"a":' * 100_000, "-J"),
    "wrong type": (report().replace('"size": 1048576', '"size": []'), "-J"),
}


@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
def test_files_that_are_refused(read, content, cause):
    with pytest.raises(InputError, match=rf"^--link \S+out.txt: expected .*{cause}"):
        read(content)


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(InputError, match="over 50"):
        parse_link(str(tmp_path / "huge"))


@pytest.mark.parametrize(
    ("name", "ranks", "tables"),
    [
        *((f"a100_{ranks}_all_reduce", ranks, 1) for ranks in (8, 16, 128)),
        *((f"h100_1_node_of_{ranks}", ranks, 5) for ranks in (4, 8)),
        *((f"h100_10_nodes_of_{gpus}", 10 * gpus, 5) for gpus in (1, 2, 8)),
    ],
)
def test_real_logs_give_their_own_rows_back(real_links, read, name, ranks, tables):
    text = (real_links / f"{name}.log").read_text()
    link = parse_link(str(real_links / f"{name}.log"))
    parts = text.replace("[1,0]<stdout>:", "").split("# Out of bounds")[:-1]
    assert len(parts) == tables
    order = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]
    for collective, part in zip(order, parts, strict=False):
        for row in (line.split() for line in part.splitlines()[-8:]):
            time_ns = link.time_ns(collective, int(row[0]), range(ranks))
            assert time_ns == pytest.approx(float(row[-8]) * 1e3)
    assert read(re.sub(".*Collective test.*", "", text)).tables == link.tables


def test_a_table_of_another_kind_is_refused(real_links):
    with pytest.raises(InputError, match="no results of nccl-tests"):
        parse_link(str(real_links / "one_node.csv"))
