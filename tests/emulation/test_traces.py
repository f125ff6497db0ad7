"""What the commands make of an emulated rank's trace."""

import json

import pytest

import overlaptrace
from overlaptrace.links.forms import parse_link
from tests.traces import COMM, COMPUTE, GEMM, Builder, cli, codes

SIZE = 40_000_000
WORKER = 51
FIELDS = f"bytes={SIZE} group=0 group_size=8"


def saved(builder, folder, links):
    builder.metadata["distributedInfo"]["pg_config"] = [
        {"pg_name": "0", "pg_desc": "mesh_dp", "pg_size": 8, "ranks": list(range(8))}
    ]
    builder.write(folder / "launch-0/rank-3.json")
    manifest = {
        "format_version": 1,
        "profiler": "torch",
        "emulation": {"world_size": 8, "rank": 3, "links": links, "link_digest": "0"},
        "launches": [{"launch": 0, "peak_memory_bytes": {"3": 5_000_000_000}}],
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def on_a_gpu(folder, link="10GB/s", time_us=7_050):
    """A GEMM of 10 ms, then an all-reduce that the next step waits for. At 10 GB/s it is 7 ms."""
    builder, step_us = Builder(3, 8), 10_000 + time_us
    for step in range(4):
        at = step * step_us
        host = 10 * step - 5  # The host runs ahead.
        builder.step(step, host, host + 9).kernel(GEMM, at, at + 10_000, launch=host + 1)
        builder.wait(COMM, COMPUTE)
        builder.range(f"emulated:all_reduce {FIELDS} seq={step}", host + 3, host + 6)
        name = "emulated_collective_all_reduce"
        builder.kernel(name, at + 10_000, at + step_us, stream=COMM, launch=host + 4)
        builder.wait(COMPUTE, COMM)
    return saved(builder, folder, [link])


def test_every_result_says_that_it_is_emulated_and_nothing_false(tmp_path):
    folder = on_a_gpu(tmp_path)
    for command in ("analyze", "explain", "predict"):
        result = json.loads(cli(command, folder, "--format", "json").stdout)
        assert result["source"]["emulation"]["world_size"] == 8
        assert result["source"]["peak_memory_bytes"] == 5_000_000_000
        [warning] = result["warnings"]
        assert warning["code"] == "emulated_ranks"
        assert "no rank is ever late" in warning["message"]
        assert "GPU path of --emulate is untried" in warning["message"]
        text = cli(command, folder).stdout
        assert "emulated rank 3 of 8 on 10GB/s" in text
        assert "peak memory 5.00 GB" in text
        assert "not recorded" not in text
        assert "emulated link" in cli(command, folder, "--format", "csv").stdout


def test_a_kernel_has_its_collective_bytes_group_and_axis(tmp_path):
    rows = overlaptrace.load(on_a_gpu(tmp_path)).intervals.filter(kind="comm")
    found = rows.select("collective", "bytes", "group", "group_size", "axis", "label").unique()
    assert found.rows() == [("all_reduce", SIZE, "0", 8, "dp", None)]


def test_in_a_cuda_graph_the_kernels_name_gives_the_collective(tmp_path):
    builder = Builder().kernel("emulated_collective_reduce_scatter", 0, 10, launch=-5)
    rows = overlaptrace.load(builder.write(tmp_path / "trace.json")).intervals
    assert rows.select("kind", "collective").rows() == [("comm", "reduce_scatter")]


def test_predict_knows_the_emulated_link(tmp_path):
    """Of 7,050 µs, 50 are the stand-in's own, and stay."""
    folder = on_a_gpu(tmp_path)
    faster = overlaptrace.predict(folder, link="2x")
    assert (faster.gain_ns, faster.gain_is_bound) == (pytest.approx(3_500_000, abs=2), False)
    # 2 (n - 1) / n goes from 7/4 to 511/256, with none of a preset's latency.
    larger = overlaptrace.predict(folder, world_size=512)
    assert larger.gain_ns == pytest.approx(7_000_000 - 7_984_375, abs=2)
    assert "unmatched_collectives" not in codes(larger)


def test_more_ranks_get_the_emulated_network_and_not_the_gpus_usual_one(tmp_path):
    link = parse_link("h100+ib25")
    before, after = (link.time_ns("all_reduce", SIZE, range(ranks)) for ranks in (8, 64))
    folder = on_a_gpu(tmp_path, link.name, round(before / 1000))
    assert overlaptrace.predict(folder, world_size=64).gain_ns == pytest.approx(
        before - after, abs=2
    )


@pytest.mark.parametrize("link", ["h100", "file nccl.txt"])
def test_a_link_that_cannot_say_is_treated_as_a_recorded_one(tmp_path, link):
    prediction = overlaptrace.predict(on_a_gpu(tmp_path, link), world_size=64)
    assert any("does not show the link between nodes" in each for each in prediction.assumptions)


def on_a_cpu(folder, mark):
    """Each step posts a call of 7 ms, computes for 5 and waits."""
    builder = Builder(3, 8, backend="gloo")
    for step in range(4):
        at = step * 8_000
        builder.step(step, at, at + 8_000).range(f"overlaptrace:post id={step}", at + 1, at + 2)
        builder.range(f"emulated:all_reduce {FIELDS} id={step}", at + 10, at + 7_010, WORKER)
        ends = (at + 5_020, at + 7_020) if mark == "wait" else (at + 3, at + 4)
        builder.range(f"overlaptrace:{mark} on={step}", *ends)
        builder.op("aten::mm", at + 10, at + 5_010).op("aten::add_", at + 7_030, at + 7_990)
    return saved(builder, folder, ["10GB/s"])


@pytest.mark.parametrize("mark", ["wait", "future"])
def test_on_a_cpu_the_host_waits_for_a_call_whether_or_not_that_is_marked(tmp_path, mark):
    folder = on_a_cpu(tmp_path, mark)
    assert overlaptrace.analyze(folder).summary.step_exposed_ns == 2_000_000
    assert overlaptrace.predict(folder, link="2x").gain_ns == pytest.approx(2_000_000, rel=0.02)
    assert overlaptrace.predict(folder, link="0.5x").gain_ns == pytest.approx(-7_000_000, rel=0.01)


def test_calls_inside_a_scripts_own_range_are_not_counted_again(tmp_path):
    builder = Builder(3, 8, backend="gloo").step(0, 0, 100).op("aten::mm", 80, 90)
    builder.range("comm:all_to_all bytes=16", 10, 70).range("overlaptrace:post id=1", 11, 12)
    builder.range(f"emulated:all_to_all {FIELDS} id=1", 13, 40, WORKER)
    builder.range("overlaptrace:wait on=1", 12, 41).range(f"emulated:barrier {FIELDS}", 45, 65)
    rows = overlaptrace.load(saved(builder, tmp_path, ["1GB/s"])).intervals.filter(kind="comm")
    assert rows.select("collective", "bytes").rows() == [("all_to_all", 16)]


def gathers_then_gemms(folder, *, blocking):
    """Four times in each step: a gather of 2 ms, which is waited for at once, and a GEMM of 3."""
    builder = Builder(3, 8, backend="gloo")
    for number in range(12):
        at, name = number * 5_050, f"emulated:all_gather {FIELDS}"
        if number % 4 == 0:
            builder.step(number // 4, at, at + 4 * 5_050)
        if blocking:
            builder.range(name, at + 10, at + 2_010)
        else:
            builder.range(f"overlaptrace:post id={number}", at + 1, at + 2)
            builder.range(f"{name} id={number}", at + 10, at + 2_010, WORKER)
            builder.range(f"overlaptrace:wait on={number}", at + 3, at + 2_020)
        builder.op("aten::mm", at + 2_030, at + 5_030)
    return saved(builder, folder, ["17.5GB/s"])


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("change", "gain_ms"), [("prefetch", 6), ("hide", 8), ("drop", 8)])
def test_on_a_cpu_a_wait_is_for_its_own_call_alone(tmp_path, blocking, change, gain_ms):
    folder = gathers_then_gemms(tmp_path, blocking=blocking)
    gain_ns = overlaptrace.predict(folder, **{change: "all_gather"}).gain_ns
    assert gain_ns == pytest.approx(gain_ms * 1e6, rel=0.02)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize(("group", "gain_ms"), [(0, 0), (1, 2)])
def test_calls_of_one_group_still_take_turns_after_a_change(tmp_path, backend, group, gain_ms):
    """Two blocking calls of 2 ms and a GEMM of 3. The second is on the first's group, or not."""
    builder = Builder(3, 8, backend=backend)
    for step in range(4):
        at = step * 7_050
        builder.step(step, at, at + 7_050)
        for start, kind, own in ((at + 10, "all_gather", 0), (at + 2_020, "all_reduce", group)):
            name = f"emulated:{kind} bytes={SIZE} group={own} group_size=8"
            if backend == "gloo":
                builder.range(name, start, start + 2_000)
            else:
                host = at + 1 + 3 * (kind == "all_reduce")
                builder.range(name, host, host + 2)
                builder.kernel(f"emulated_collective_{kind}", start, start + 2_000, launch=host + 1)
        if backend == "gloo":
            builder.op("aten::mm", at + 4_030, at + 7_030)
        else:
            builder.kernel(GEMM, at + 4_030, at + 7_030, launch=at + 8)
    prediction = overlaptrace.predict(saved(builder, tmp_path, ["17.5GB/s"]), hide="all_gather")
    assert prediction.gain_ns == pytest.approx(gain_ms * 1e6, abs=50_000)


def test_there_is_no_straggler_to_fix(tmp_path):
    assert "no rank is ever late" in cli("predict", on_a_gpu(tmp_path), "--fix-straggler").stderr
