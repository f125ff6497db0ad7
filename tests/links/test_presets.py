"""The presets, against arithmetic and against measurements that they were not made from."""

import csv
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.links.forms import parse_link
from overlaptrace.links.link import Layout
from overlaptrace.links.presets import GPUS, Preset, preset_for_gpu
from overlaptrace.support.errors import InputError
from tests.links.samples import MIB

CLUSTER = parse_link("h100+ib400")
NAMES = "all_reduce all_gather reduce_scatter all_to_all broadcast reduce gather scatter barrier"
collectives = st.sampled_from([*NAMES.split(), "send", "recv", "send_recv"])
groups = st.builds(
    lambda first, count, step: range(first, first + count * step, step),
    st.integers(0, 20),
    st.integers(2, 20) | st.integers(2, 100_000),
    st.integers(1, 20),
)
sizes = st.floats(0, 1e6) | st.floats(0, 1e12)
presets = st.builds(Preset, st.sampled_from(GPUS), st.floats(1, 3200))


@given(groups, st.integers(1, 16))
def test_a_layout_counts_the_nodes(members, per_node):
    members = members[:200]
    assert Layout.of(members, per_node).nodes == len({rank // per_node for rank in members})


@given(presets, collectives, sizes, sizes, groups)
def test_time_rises_with_size_and_falls_with_the_network(link, collective, size, more, members):
    time_ns = link.time_ns(collective, size, members)
    assert 1e3 < time_ns <= link.time_ns(collective, size + more, members) * (1 + 1e-12)
    assert Preset(link.gpu, link.gbps * 2).time_ns(collective, size, members) <= time_ns
    assert 0 < link.doubt(collective, size, members) < 1
    assert link.time_ns(collective, size, members[:1]) == 0


def test_a_node_is_read_between_its_sizes():
    # The table has 200 µs at 32 MiB and 579 at 128.
    time_ns = parse_link("h100").time_ns("all_reduce", 80 * MIB, range(8, 16))
    assert time_ns == pytest.approx(389_500)


@pytest.mark.parametrize(
    ("link", "collective", "members", "bus_bytes", "gb_per_s"),
    [
        ("h100+ib400", "all_reduce", range(3, 512, 8), 2 * 63 / 64, 50),
        ("h100+ib100", "all_gather", range(0, 64, 4), 15 / 16, 2 * 12.5),
        ("h100+ib100", "broadcast", range(64), 1, 8 * 12.5),
        ("h100+ib3200", "reduce_scatter", range(64), 63 / 64, 320),
        ("h100+ib400", "all_to_all", range(16), 1 / 2, 45),
        ("a100+ib80", "send", range(7, 9), 1, 9),
    ],
)
def test_a_group_gets_a_nic_for_each_gpu_in_a_node(link, collective, members, bus_bytes, gb_per_s):
    time_ns = parse_link(link).time_ns(collective, 1e11, members)
    assert 1e11 * bus_bytes / time_ns == pytest.approx(gb_per_s, rel=0.03)


def test_trees_bound_latency_and_rings_do_not():
    def growth(collective):
        few, many = (CLUSTER.time_ns(collective, 0, range(ranks)) for ranks in (1000, 100_000))
        return many / few

    assert 1 < growth("all_reduce") == growth("barrier") < 2
    assert growth("all_gather") == pytest.approx(100, rel=0.02)


def test_one_node_is_no_cluster():
    node = parse_link("pcie")
    assert node.time_ns("send", MIB, range(6, 8)) > 0
    with pytest.raises(InputError, match=r"spans 2 nodes.*h100\+ib400"):
        node.time_ns("send", MIB, range(7, 9))


def test_doubt_grows_away_from_what_was_measured():
    calls = [("all_gather", 8), ("all_gather", 64), ("all_gather", 8192), ("broadcast", 8192)]
    doubts = [CLUSTER.doubt(collective, 32 * MIB, range(ranks)) for collective, ranks in calls]
    assert doubts == sorted(set(doubts))


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("h100+ib400", ["NVIDIA H100 80GB HBM3", "NVIDIA H800"]),
        ("h200+ib400", ["NVIDIA H200", "NVIDIA GH200 480GB"]),
        ("b200+ib400", ["NVIDIA B200", "NVIDIA GB200 NVL72", "NVIDIA B300 SXM6 AC"]),
        ("pcie+ib100", ["A100-PCIE-40GB", "NVIDIA H100 NVL", "NVIDIA RTX A6000", "NVIDIA L40S"]),
        ("a100+ib200", ["NVIDIA A100-SXM4-80GB", "NVIDIA A800", "Tesla V100-SXM2", "cpu", None]),
    ],
)
def test_the_usual_cluster_of_a_gpu(name, devices):
    assert {preset_for_gpu(device) for device in devices} == {parse_link(name)}


@pytest.mark.parametrize("gpu", GPUS)
def test_groups_of_four_which_the_tables_lack(real_links, gpu):
    link = parse_link(gpu)
    rows = csv.DictReader((real_links / "one_node.csv").read_text().splitlines())
    errors = [
        link.time_ns(row["collective"], int(row["bytes"]), range(4)) / 1e3 / float(row["time_us"])
        for row in rows
        if gpu in row["gpu"] and row["ranks"] == "4" and int(row["bytes"]) >= MIB
    ]
    assert median(abs(ratio - 1) for ratio in errors) < 0.15


@pytest.mark.parametrize(
    ("name", "file", "ranks", "step"),
    [("a100+ib200", "a100_128_all_reduce", 128, 1), ("h100+ib400", "h100_10_nodes_of_2", 20, 4)],
)
def test_logs_that_were_held_out(real_links, name, file, ranks, step):
    link, measured = parse_link(name), parse_link(str(real_links / f"{file}.log"))
    for size in (64 * MIB, 1024 * MIB):
        truth = measured.time_ns("all_reduce", size, range(ranks))
        time_ns = link.time_ns("all_reduce", size, range(0, ranks * step, step))
        assert time_ns == pytest.approx(truth, rel=0.15)
