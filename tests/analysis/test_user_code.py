"""Exposed time and findings, by module and by line."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from overlaptrace.analysis.user_code import exposed_in
from overlaptrace.model.explanation import Exposure
from tests.simulator import DDP, simulate
from tests.stacks import Stacked
from tests.traces import ALL_GATHER, ALL_REDUCE, COMPUTE, GEMM, cli


def layers(count=2):
    """Each layer exposes 30 µs of all-reduce, and 10 of all-gather. The loss adds 20."""
    trace = Stacked().step(1, 0, 10 * count + 10)
    for layer in range(count):
        host, device = 10 * layer, 1000 + 100 * layer
        trace.module(f"Block_{layer}", host, host + 9).path(f"layers.{layer}", host, host + 9)
        trace.path(f"layers.{layer}.mlp", host + 1, host + 6).line("mlp.py:26", host + 3, host + 5)
        trace.kernel(GEMM, device, device + 60, launch=host + 2)
        trace.kernel(ALL_REDUCE, device + 60, device + 90, launch=host + 4, stream=COMPUTE)
        trace.line("block.py:9", host + 7, host + 9)
        trace.kernel(ALL_GATHER, device + 90, device + 100, launch=host + 8)
    end = 1000 + 100 * count
    trace.line("train.py:65", 10 * count, 10 * count + 5)
    return trace.kernel(ALL_REDUCE, end, end + 20, launch=10 * count + 1)


def table(output):
    """The cells of the last table."""
    return [line.split() for line in output.rpartition("─\n")[2].splitlines()]


def test_exposed_time_by_module_and_by_line(tmp_path):
    result = overlaptrace.explain(layers().write(tmp_path / "trace.json"))
    columns = ("module", "source", "collective", "exposed_ns", "share_pct")
    assert set(result.to_polars("by_module").select(columns).rows()) == {
        ("layers.0.mlp", "mlp.py:26", "all_reduce", 30_000, 30),
        ("layers.1.mlp", "mlp.py:26", "all_reduce", 30_000, 30),
        (None, "train.py:65", "all_reduce", 20_000, 20),
        ("layers.0", "block.py:9", "all_gather", 10_000, 10),
        ("layers.1", "block.py:9", "all_gather", 10_000, 10),
    }
    assert {each.source: each.exposed_ns for each in result.by_source} == {
        "mlp.py:26": 60_000,
        "block.py:9": 20_000,
        "train.py:65": 20_000,
    }


def test_every_format_has_the_sums(tmp_path):
    path = layers().write(tmp_path / "trace.json")
    first = table(cli("explain", path, "--by", "source").stdout)[0]
    assert first[:3] + first[-4:] == [
        "mlp.py:26",
        "layers.#.mlp",
        "all_reduce",
        *("60.0", "µs", "60.0", "%"),
    ]
    as_csv = cli("explain", path, "--by", "source", "--format", "csv").stdout
    row = next(csv.DictReader(io.StringIO(as_csv)))
    assert (row["source"], row["exposed_ns"], row["share_pct"]) == ("mlp.py:26", "60000", "60.0")
    as_json = json.loads(cli("explain", path, "--by", "source", "--format", "json").stdout)
    assert as_json["by_source"][0]["exposed_ns"] == 60_000
    assert as_json["exposed"][0]["source"] == "mlp.py:26"


def test_layers_are_joined_only_where_they_would_not_fit(tmp_path):
    def modules(count, *more):
        path = layers(count).write(tmp_path / f"{count}.json")
        return [row[0] for row in table(cli("explain", path, "--by", "module", *more).stdout)]

    assert {"layers.0.mlp", "layers.4.mlp"} <= set(modules(5))
    assert modules(20)[:3] == ["layers.#.mlp", "layers.#", "-"]
    assert "layers.19.mlp" in cli("explain", tmp_path / "20.json", "--by", "module", "--all").stdout


@given(st.lists(st.integers(1, 10**12), min_size=1, max_size=40))
def test_shares_never_come_to_more_than_the_whole(times):
    blank = dict.fromkeys(Exposure.__struct_fields__)
    exposed = [
        Exposure(**blank | {"module": f"m{at % 7}", "exposed_ns": time})
        for at, time in enumerate(times)
    ]
    sums = exposed_in(exposed, "module")
    assert sum(each.exposed_ns for each in sums) == sum(times)
    assert 9_993 <= sum(round(100 * each.share_pct) for each in sums) <= 10_000


@pytest.mark.parametrize("output_format", ["table", "json", "csv"])
def test_a_trace_without_stacks_says_how_to_get_them(tmp_path, output_format):
    trace = layers()
    trace.events = [each for each in trace.events if each["cat"] != "python_function"]
    done = cli(
        "explain", trace.write(tmp_path / "t.json"), "--by=source", "--format", output_format
    )
    said = " ".join((done.stdout if output_format == "table" else done.stderr).split())
    assert done.returncode == 0
    assert "has no Python stacks" in said
    assert "record --stacks" in said


def test_stacks_without_modules_point_to_the_lines(tmp_path):
    trace = layers()
    trace.events = [each for each in trace.events if "odule" not in each["name"]]
    assert (
        "Try --by source" in cli("explain", trace.write(tmp_path / "t.json"), "--by=module").stdout
    )


def with_frames(job, folder, frames):
    """Simulates a job, and puts a frame around each host event whose name begins with a key."""
    simulate(job).write(folder)
    for path in folder.rglob("*.json"):
        trace = json.loads(path.read_text())
        trace["traceEvents"] += [
            {**event, "cat": "python_function", "name": name, "args": {}}
            for event in trace["traceEvents"]
            if event.get("cat") in ("cpu_op", "user_annotation")
            for start, names in frames.items()
            if event["name"].startswith(start)
            for name in names
        ]
        path.write_text(json.dumps(trace))
    return folder


FRAMES = {
    "ProfilerStep": ["train.py(1): main"],
    "log_activations": ["hooks.py(5): log", "nn.Module: Probe_0"],
    "aten::item": ["hooks.py(8): read"],
    "enumerate(DataLoader)": ["data.py(3): batches"],
    "nccl:all_reduce": ["<b>&comm.py(7): reduce", "nn.Module: Head_0"],
}
SYNCS = DDP(link_gb_s=100, sync_after_layer=3, log_ms=3)
ONE_BUCKET = DDP(bucket_mb=1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "code", "module", "source"),
    [
        (ONE_BUCKET, "late_gradient_all_reduce", "Head", "<b>&comm.py:7"),
        # The call that waited, although the device idles through the work after it.
        (SYNCS, "host_sync", "Probe", "hooks.py:8"),
        # The host's line, although the device is still busy as the stall begins.
        (
            DDP(slow_loader=dict.fromkeys(range(4), 20.0)),
            *("slow_data_loading", None, "data.py:3"),
        ),
    ],
)
def test_a_finding_names_its_module_and_line(tmp_path, job, code, module, source):
    findings = overlaptrace.explain(with_frames(job, tmp_path, FRAMES)).findings
    assert [(each.module, each.source) for each in findings if each.code == code] == [
        (module, source)
    ]


@pytest.mark.slow
def test_the_terminal_and_the_report_show_them_as_text(tmp_path):
    run = with_frames(ONE_BUCKET, tmp_path / "run", FRAMES)
    shown = " ".join(cli("explain", run).stdout.split())
    assert ", in Head from the function at <b>&comm.py:7." in shown
    assert cli("report", run, "-o", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    assert "in Head from the function at &lt;b&gt;&amp;comm.py:7" in page
