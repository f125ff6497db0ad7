"""Today's workloads and examples make the calls of their frozen recordings, in the same order.

After a change that makes one of these fail, run `make recordings NAMES=<name>`.
"""

import gzip
import json
import runpy
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.step_hooks import StepHooks
from tests.conftest import ROOT
from tests.recordings.catalogue import (
    EXAMPLES,
    FROZEN,
    WORKLOADS,
    variants_of,
    workload_named,
)
from tests.recordings.make import without_inner_operators
from tests.workloads.dependencies import ENTRIES, fields_of
from tests.workloads.ranks import profiler, run_on_ranks

pytestmark = pytest.mark.slow

VARIANTS = [(name, variant) for name in WORKLOADS for variant in variants_of(name)]
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::linear", "aten::matmul")


def calls_in(trace):
    """What the host asks for in the trace's first step: a workload's tasks and waits, or else a
    script's matrix products and collectives. One thread orders them, so no timing can."""
    content = gzip.decompress(trace.read_bytes())
    events = [event for event in json.loads(content)["traceEvents"] if "dur" in event]
    events.sort(key=lambda event: (event["ts"], -event["dur"]))
    step = next(event for event in events if event["name"].startswith("ProfilerStep#"))
    host = [
        event
        for event in events
        if event["tid"] == step["tid"] and 0 <= event["ts"] - step["ts"] < step["dur"]
    ]
    return _stream_entries(host, events) or _operators(host)


def _stream_entries(host, events):
    queued = (event["name"] for event in events if event["name"].startswith(ENTRIES))
    names = {fields_of(name)["id"]: name for name in queued}
    places, entries = {}, []
    for call in (event["name"] for event in host if event["name"].startswith("stream:")):
        name = names[fields_of(call)["id"]] if call.startswith("stream:launch") else call
        kind, fields = name.split()[0], fields_of(name)
        places[fields.pop("id", None)] = len(entries)
        fields.pop("seq", None)
        if kind == "comm:all_to_all":  # How many tokens go where changes as the router learns.
            del fields["bytes"]
        awaited = places.get(fields.pop("on")) if "on" in fields else None
        if awaited is not None or not kind.startswith("stream:"):  # Else it awaits an earlier step.
            entries.append((kind, fields, awaited))
    return entries


def _operators(host):
    return [
        (event["name"], event["args"]["Input Dims"])
        for event in without_inner_operators(host)
        if event["name"].startswith("c10d::") or event["name"] in _PRODUCTS
    ]


def assert_same_calls(frozen, live):
    recorded = sorted(frozen.glob("launch-0/rank-*.json.gz"))
    assert [path.name for path in recorded] == sorted(path.name for path in live.iterdir())
    for path in recorded:
        calls = calls_in(path)
        assert any(name.startswith(("comm:", "c10d::")) for name, *_ in calls)
        assert calls_in(live / path.name) == calls


def _save(profile, folder):
    profile.export_chrome_trace(str(folder / f"rank-{dist.get_rank()}.json.gz"))


def _one_step(device, name, variant, folder):
    workload = workload_named(name)
    with workload.build(variant, workload.defaults("cpu"), device, None) as step:
        with (
            profiler(record_shapes=name == "own-workload") as profile,
            torch.profiler.record_function("ProfilerStep#0"),
        ):
            step()
        _save(profile, folder)


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_a_workload(tmp_path, name, variant):
    frozen, workload = FROZEN / name / variant, workload_named(name)
    manifest = json.loads((frozen / "manifest.json").read_text())
    assert manifest["settings"] == workload.defaults("cpu")
    assert (manifest["link"] or {}).get("bytes_per_s") == getattr(workload, "link_rate", None)
    run_on_ranks(_one_step, 2, name, variant, tmp_path)
    assert_same_calls(frozen, tmp_path)


class _EnoughError(Exception):
    pass


def _third_step(device, script, flags, folder):
    """Runs a script in a rank's own process group. DDP rebuilds its buckets in the second step."""
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    save = partial(_save, folder=folder)
    with profiler(schedule=schedule, record_shapes=True, on_trace_ready=save) as profile:

        def step():
            profile.step()
            if profile.step_num == 3:
                raise _EnoughError

        hooks = StepHooks(CapturePlan(), step)
        with (
            mock.patch.object(sys, "argv", [script, *flags]),
            mock.patch.object(dist, "init_process_group"),
            mock.patch("overlaptrace.capture") as capture,
            suppress(_EnoughError),
        ):
            capture.return_value.__enter__.return_value.step = step
            runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        hooks.remove()


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not EXAMPLES[name].loader_flags])
def test_an_example(tmp_path, name):
    example = EXAMPLES[name]
    run_on_ranks(_third_step, example.ranks, example.script, example.flags.split(), tmp_path)
    for twin, other in EXAMPLES.items():
        if replace(other, loader_flags="") == example:
            manifest = json.loads((FROZEN / twin / "manifest.json").read_text())
            assert manifest["command"] == other.command
            assert_same_calls(FROZEN / twin, tmp_path)


def test_every_example_has_a_recording():
    scripts = {example.script for example in EXAMPLES.values()} | {"own_workload.py"}
    assert scripts == {path.name for path in (ROOT / "examples").glob("*.py")}


@pytest.mark.parametrize(
    "pair",
    [
        ("mtp-1f1b/baseline", "mtp-1f1b/reordered"),
        ("mxfp8-linear/baseline", "mxfp8-linear/overlapped"),
        ("layernorm-sm-margin/baseline", "layernorm-sm-margin/margin"),
        ("fsdp", "fsdp-no-prefetch"),
    ],
)
def test_another_order_or_grid_of_the_same_work_is_told_apart(pair):
    one, other = (calls_in(FROZEN / name / "launch-0/rank-0.json.gz") for name in pair)
    assert one != other
