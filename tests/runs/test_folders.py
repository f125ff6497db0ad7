"""Folders as tools and people leave them."""

import gzip
import json
import sqlite3

import numpy as np
import pytest

import overlaptrace
from overlaptrace import InputError
from tests.traces import Builder, codes, simple

LATER = 10_000


def layout(path):
    return [
        (entry.launch, entry.rank, [step.step for step in entry.steps])
        for entry in overlaptrace.analyze(path).ranks
    ]


def manifest(folder, **fields):
    content = {"format_version": 1, "workload": "w", **fields}
    (folder / "manifest.json").write_text(json.dumps(content))


def test_several_captures_by_one_process_are_joined(tmp_path):
    for rank in range(2):
        for capture in range(3):
            trace = simple(rank, 2, hidden=10 * capture, pid=70 + rank, offset=capture * LATER)
            trace.write(tmp_path / f"host_{70 + rank}.{9 - capture}.pt.trace.json")
    assert layout(tmp_path) == [(0, 0, [1, 2, 3]), (0, 1, [1, 2, 3])]
    analysis = overlaptrace.analyze(tmp_path)
    assert [step.hidden_ns for step in analysis.ranks[0].steps] == [0, 10_000, 20_000]
    assert analysis.ranks[0].operations[0].step_exposed_ns == [100_000, 90_000, 80_000]
    assert analysis.ranks == overlaptrace.analyze(overlaptrace.load(tmp_path)).ranks


@pytest.mark.parametrize(
    ("folder", "second", "launches"),
    [
        ("iteration_{}", {"offset": LATER}, 1),
        ("launch-{}", {"offset": LATER}, 2),
        ("try{}", {"offset": LATER, "pid": 99}, 2),
        ("try{}", {}, 2),
    ],
    ids=["one process", "named launches", "other process", "same time"],
)
def test_subfolders(tmp_path, folder, second, launches):
    simple().write(tmp_path / "traces" / folder.format(5) / "rank0_trace.json")
    simple(**second).write(tmp_path / "traces" / folder.format(10) / "rank0_trace.json")
    assert overlaptrace.analyze(tmp_path).summary.launches == launches


def test_a_job_run_twice_into_one_folder(tmp_path):
    for launch in range(2):
        for rank in range(2):
            trace = simple(rank, 2, pid=10 * launch + rank, offset=launch * LATER)
            trace.write(tmp_path / f"{launch}{rank}.json")
    assert layout(tmp_path) == [(0, 0, [1]), (0, 1, [1]), (1, 0, [1]), (1, 1, [1])]


def test_a_copy_is_refused_by_name(tmp_path):
    text = simple().write(tmp_path / "a.json").read_bytes()
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(text))
    with pytest.raises(InputError, match=r"a\.json and .*a\.json\.gz both claim rank 0"):
        overlaptrace.analyze(tmp_path)


def test_rank_from_the_trace_then_the_name_then_order(tmp_path):
    simple(0, 4).write(tmp_path / "rank9.json")
    simple(None, pid=1).write(tmp_path / "Worker_2.json")
    simple(None, hidden=10, pid=2).write(tmp_path / "t10.json")
    simple(None, hidden=9, pid=3).write(tmp_path / "t9.json")
    analysis = overlaptrace.analyze(tmp_path)
    found = [(entry.rank, entry.hidden_ns // 1000) for entry in analysis.ranks]
    assert found == [(0, 40), (1, 9), (2, 40), (3, 10)]
    assert codes(analysis) == {"rank_guessed"}


def test_stray_files_odd_names_and_a_read_only_folder(tmp_path):
    folder = tmp_path / "my traces [final] (2) %41?#"
    simple().write(folder / "TRACE.JSON")
    for name, content in {
        "config.json": '{"hidden_size": 4096}',
        "manifest.json": '{"name": "another tool"}',
        "metrics.csv": "start,duration,loss\n1,2,3\n",
        "train.log": "[rank0] step 1",
        "._TRACE.JSON": "\0\5\26",
        "done": "",
    }.items():
        (folder / name).write_text(content)
    database = sqlite3.connect(folder / "optuna.sqlite")
    database.execute("CREATE TABLE trials (x)")
    database.close()
    before = sorted(folder.iterdir())
    folder.chmod(0o555)
    assert layout(folder) == [(0, 0, [1])]
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("content", ["", "\0" * 99, '{\n  "sche', '{"schemaVersion": 1, "dev'])
def test_an_unreadable_trace_is_not_passed_over(tmp_path, content):
    simple(0, 2).write(tmp_path / "rank0.json")
    (tmp_path / "rank1.json").write_text(content)
    with pytest.raises(InputError, match=r"rank1\.json"):
        overlaptrace.analyze(tmp_path)


def test_variants_and_different_jobs_are_never_pooled(tmp_path):
    for variant in ("a", "b"):
        simple().write(tmp_path / "runs" / variant / "launch-0" / "t.json")
        manifest(tmp_path / "runs" / variant, variant=variant)
    with pytest.raises(InputError, match="differ in variant"):
        overlaptrace.analyze(tmp_path / "runs")
    paths = [simple(0, 2).write(tmp_path / "a.json"), simple(1, 4).write(tmp_path / "b.json")]
    with pytest.raises(InputError, match="never pooled"):
        overlaptrace.analyze(paths)


def test_any_part_of_an_emulated_run_says_so(tmp_path):
    path = simple().write(tmp_path / "launch-0" / "t.json")
    manifest(tmp_path, link={"bytes_per_s": 5e7})
    for part in (tmp_path, path.parent, path):
        assert "emulated link" in overlaptrace.analyze(part).warnings[0].message


def test_unfinished_and_newer_runs_are_refused(tmp_path):
    simple().write(tmp_path / "launch-0" / "t.json")
    manifest(tmp_path, format_version=2)
    with pytest.raises(InputError, match="Upgrade"):
        overlaptrace.analyze(tmp_path)
    (tmp_path / "UNFINISHED").touch()
    with pytest.raises(InputError, match="unfinished"):
        overlaptrace.analyze(tmp_path)


def test_a_subfolder_for_each_node_is_one_launch(tmp_path):
    for rank in range(4):
        simple(rank, 4, pid=rank).write(tmp_path / f"node{rank // 2}" / f"{rank}.json")
    assert layout(tmp_path) == [(0, rank, [1]) for rank in range(4)]


@pytest.mark.parametrize("category", ["python_function", "cpu_op"])
def test_a_servers_front_end_is_not_a_rank(tmp_path, category):
    simple().write(tmp_path / "worker.json")
    Builder(None, pid=9).event(category, "aten::zeros", 0, 5).write(tmp_path / "front.json")
    assert layout(tmp_path) == [(0, 0, [1])]
    assert codes(overlaptrace.analyze(tmp_path)) == {"file_passed_over"}


def test_copies_without_a_rank_are_refused(tmp_path):
    text = simple(None).write(tmp_path / "a" / "t.json").read_bytes()
    (tmp_path / "a" / "t.json.gz").write_bytes(gzip.compress(text))
    with pytest.raises(InputError, match="are one capture"):
        overlaptrace.analyze(tmp_path / "a")
    with pytest.raises(InputError, match="ranks of the job beside it are taken"):
        overlaptrace.analyze(simple().write(tmp_path / "b.json"), tmp_path / "a" / "t.json")


@pytest.mark.parametrize("name", ["rank{}/trace.json", "node{0}/job-worker-0_rank{0}.json"])
def test_ranks_named_in_subfolders_are_one_launch(tmp_path, name):
    for rank in range(3):
        simple(None, pid=rank).write(tmp_path / name.format(rank))
    assert layout(tmp_path) == [(0, rank, [1]) for rank in range(3)]


def test_a_pod_named_worker_is_no_rank(tmp_path):
    for pid in (70, 71):
        simple(None, pid=pid).write(tmp_path / f"job-worker-0_{pid}.1.pt.trace.json")
    assert layout(tmp_path) == [(0, 0, [1]), (0, 1, [1])]


def test_iterations_are_joined_only_within_their_launch(tmp_path):
    for position in range(4):
        folder = tmp_path / f"launch-{position // 2}" / f"iteration_{position % 2}"
        simple(offset=position * LATER).write(folder / "t.json")
    assert layout(tmp_path) == [(0, 0, [1, 2]), (1, 0, [1, 2])]


def test_links_and_other_tools_files_are_passed_over(tmp_path):
    (tmp_path / "latest.json").symlink_to(simple().write(tmp_path / "rank0.json"))
    manifest(tmp_path, format_version=3)
    compiler = Builder(None, pid=9).event("dynamo_timed", "dynamo", 0, 5)
    compiler.write(tmp_path / "compile" / "chromium_events.json")
    assert layout(tmp_path) == [(0, 0, [1])]


def test_paths_and_settings_as_a_notebook_has_them(tmp_path):
    simple().write(tmp_path / "t.json")
    found = overlaptrace.analyze(tmp_path.glob("*.json"), settings={"nsys": tmp_path})
    result = overlaptrace.gate(
        found, found, overlap_tolerance=np.float32(20), skip_steps=np.int8(0)
    )
    assert result.checks[0].tolerance == 20
    with pytest.raises(InputError, match="path is empty"):
        overlaptrace.analyze("")
