"""The ranges from which a trace is replayed, read from the profiler's own output."""

import json
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from reference_workloads.runtime import Runtime
from tests.workloads.dependencies import fields_of
from tests.workloads.outcomes import build
from tests.workloads.ranks import profiler, run_on_ranks
from tests.workloads.variants import VARIANTS


def events_of(profile):
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])


def named(events, *prefixes):
    return [event for event in events if event["name"].startswith(prefixes)]


def fields(event):
    return fields_of(event["name"])


def end(event):
    return event["ts"] + event["dur"]


def _transfers(device):
    with Runtime(device) as runtime:
        pair = runtime.communicator(runtime.main, [[0, 2], [1, 3]])
        ring = runtime.communicator(runtime.main)
        with profiler() as profile:
            if pair.rank == 0:
                pair.send(torch.ones(1), 1)
            else:
                pair.recv(torch.empty(1), 0)
            ring.send_recv(torch.ones(1), (ring.rank + 1) % 4, torch.empty(1), (ring.rank - 1) % 4)
            ring.all_reduce(torch.ones(1))
            runtime.join()
    return [
        (event["name"].split()[0], fields(event).get("peer"), fields(event).get("source"))
        for event in named(events_of(profile), "comm:")
    ]


@pytest.mark.slow
def test_a_transfer_names_its_peers_as_ranks_of_the_job():
    collective = ("comm:all_reduce", None, None)
    assert run_on_ranks(_transfers, 4) == [
        [("comm:send", "2", None), ("comm:send_recv", "1", "3"), collective],
        [("comm:send", "3", None), ("comm:send_recv", "2", "0"), collective],
        [("comm:recv", "0", None), ("comm:send_recv", "3", "1"), collective],
        [("comm:recv", "1", None), ("comm:send_recv", "0", "2"), collective],
    ]


def _waits(device):
    with Runtime(device) as runtime:
        side = runtime.stream("side")
        runtime.stream("unused")
        with profiler() as profile:
            runtime.main.compute("first", lambda: [1]).part(0).result()
            side.compute("second", int)
            side.synchronize()
            runtime.main.wait_stream(side)
            runtime.join()
    return events_of(profile)


@pytest.mark.slow
def test_each_wait_of_the_host_names_the_entry_that_it_waited_for():
    events = run_on_ranks(_waits, 2)[0]
    entries = {fields(event)["id"]: event for event in named(events, "compute:", "stream:wait")}
    awaited = [entries[fields(sync)["on"]] for sync in named(events, "stream:sync")]
    names = [entry["name"].split()[0] for entry in awaited]
    assert names == ["compute:first", "compute:second", "stream:wait", "compute:second"]


def _step_with_blocking_calls_marked(device, case, variant):
    real_wait = threading.Condition.wait  # Events, queues and futures all block in it.

    def wait(condition, timeout=None):
        with torch.profiler.record_function("blocked"):
            return real_wait(condition, timeout)

    with (
        build(case, variant, device) as step,
        profiler() as profile,
        mock.patch.object(threading.Condition, "wait", wait),
        torch.profiler.record_function("step"),
    ):
        step()
    kept = ("step", "blocked", "stream:", "comm:", "compute:", "c10d::")
    return named(events_of(profile), *kept)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "variant"), VARIANTS)
def test_the_host_waits_only_inside_sync_ranges(case, variant):
    for events in run_on_ranks(_step_with_blocking_calls_marked, 2, case, variant):
        (step,) = named(events, "step")
        host = [event for event in events if event["tid"] == step["tid"]]
        syncs = named(host, "stream:sync")
        assert syncs == named(events, "stream:sync")
        assert not named(host, "c10d::")
        for blocked in named(host, "blocked"):
            assert any(sync["ts"] <= blocked["ts"] <= end(sync) for sync in syncs)

        # The step ends only once every stream's last entry has been waited for.
        entries = named(events, "comm:", "compute:", "stream:wait")
        last = {fields(entry)["stream"]: fields(entry)["id"] for entry in entries}
        assert set(last.values()) <= {fields(sync)["on"] for sync in syncs}
