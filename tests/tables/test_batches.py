"""A process has the same tables and warnings, whichever others share its batch."""

from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import overlaptrace
from overlaptrace.model.settings import Settings
from overlaptrace.model.trace import tables_of
from overlaptrace.runs.discovery import discover
from overlaptrace.tables.build import build_tables
from overlaptrace.tables.storage import packing, store
from overlaptrace.tables.storage.store import TABLES, Store
from tests.traces import GEMM, SEND_RECV, Builder, simple

RECORDINGS = Path(__file__).parents[1] / "fixtures/recordings"


def assert_alone_as_together(paths, folder, marker=None):
    settings = Settings(step_marker=marker)
    files = [file for path in paths for file in discover([path], settings.limits, folder).files]
    shared = Store(folder / "store", settings, host=True)
    places = [place for own in shared.add(files)[0] for _, place in own]
    owners = [(0, rank) for rank in range(len(places))]
    together, facts = build_tables(shared.read(places, TABLES), owners, settings, host=True)
    for rank, place in enumerate(places):
        alone, [own] = build_tables(shared.read([place], TABLES), [(0, rank)], settings, host=True)
        assert facts[rank] == own
        for name, table in tables_of(alone).items():
            assert_frame_equal(getattr(together, name).filter(rank=rank), table)
    return together


def awkward_processes():
    """They share threads, streams, times and ids, and each has what the one before it lacks."""
    signal = "kuserbuffers_pushsend"
    yield simple()
    yield simple().range("comm:all_to_all bytes=64", -20, 0)
    yield simple().range("backward", -20, 0).op("aten::mm", -11, -9).wait(7, on=20)
    yield simple().range("FSDP::all_gather (layers.0)", -20, 0)
    yield simple().range("overlaptrace:capture", 500, 600)
    yield simple().step(2, 300, 400).step(3, 310, 320)
    yield simple().range("step[DECODE bs=4]", -15, -1)
    yield simple().range("turn 4", -11, -8).range("turn 9", -8, 0)
    yield simple().op("turn 5", -11, -8).op("turn 6", -8, 0)
    yield simple().event("python_function", "train.py(7): main", -20, 0)
    yield simple().kernel(SEND_RECV, 400, 400).kernel(SEND_RECV, 500, 600, launch=450)
    yield simple().kernel(GEMM, 200, 300, stream=9).kernel(SEND_RECV, 220, 240, stream=9)
    yield simple().event("cuda_runtime", "cudaLaunchKernel", -5, -4, args={"correlation": 99})
    yield simple().kernel(signal, 200, 210).kernel("consumer_kernel", 220, 230)
    yield simple().kernel("consumer_kernel", 220, 230)
    yield Builder().kernel(GEMM, 0, 100)
    yield (
        Builder(backend="gloo")
        .step(1, 0, 100)
        .op("aten::mm", 0, 50)
        .range("gloo:all_reduce", 20, 80, thread=5)
    )
    yield Builder(backend="gloo").step(1, 0, 100)


@pytest.mark.parametrize("marker", [None, "turn"])
def test_processes_that_share_every_id(tmp_path, marker):
    paths = [each.write(tmp_path / f"{n}.json") for n, each in enumerate(awkward_processes())]
    trace = assert_alone_as_together(paths + paths[::-1], tmp_path, marker)
    if marker is None:
        consumers = trace.intervals.filter(name="consumer_kernel")["kind"]
        assert consumers.to_list() == ["comm", "compute", "compute", "comm"]


@pytest.mark.slow
def test_real_processes(tmp_path, real_traces):
    names = ("kineto/nanogpt_hooks.json.gz", "kineto/vllm_graph_no_comm.json.gz")
    names += ("nsight/sendrecv_on_compute_stream.sqlite", "kineto/ddp_collective_args.json.gz")
    paths = [*(real_traces / name for name in names), RECORDINGS / "fsdp", RECORDINGS / "pipeline"]
    assert_alone_as_together(paths, tmp_path)


def test_ranks_in_another_order_than_their_files_and_parts(tmp_path, monkeypatch):
    ranks = [5, 0, 6, 3, 1, 4, 2]
    for number, rank in enumerate(ranks):
        simple(rank, len(ranks), hidden=rank).write(tmp_path / f"{number}.json")
    monkeypatch.setattr(packing, "BATCH_SIZE", 3)
    monkeypatch.setattr(store, "BATCH_EVENTS", 2 * 5)
    found = [(each.rank, each.hidden_ns) for each in overlaptrace.analyze(tmp_path).ranks]
    assert found == [(rank, 1000 * rank) for rank in range(len(ranks))]
    assert overlaptrace.load(tmp_path).intervals.select(pl.col("rank").rle_id().max()).item() == 6


@given(st.lists(st.integers(0, 30), max_size=200), st.integers(1, 60))
def test_packing_keeps_the_order_and_the_limits(weights, limit):
    batches = packing.packed(weights, int, limit)
    assert [weight for batch in batches for weight in batch] == weights
    for batch, following in zip(batches, [*batches[1:], [limit + 1]], strict=False):
        assert len(batch) == 1 or (sum(batch) <= limit and len(batch) <= packing.BATCH_SIZE)
        assert sum(batch) + following[0] > limit or len(batch) == packing.BATCH_SIZE
