"""Launches of different jobs are never pooled, whether in one --out or from several."""

import json
import shutil
import sys

import pytest

import overlaptrace
from overlaptrace import InputError
from overlaptrace.profiling.experiments.fingerprints import Fingerprinter
from tests.profiling.commands import manifest
from tests.profiling.repositories import commit

pytestmark = pytest.mark.slow

TRAIN = "import sys\nfrom tests.profiling.job import train\ntrain(6, [])\n"
JOB = ("--", sys.executable, "train.py", "--max-token", 512, "--mode=a", "recipe.yaml")


def record(cli, repeats, job=JOB, out="../run"):
    return cli("record", "--skip", 2, "--steps", 2, "--repeats", repeats, "--out", out, *job)


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """A checkout with an uncommitted edit, and one launch of it in `../run`."""
    folder = tmp_path / "project"
    commit(folder, {"train.py": TRAIN, "src/model.py": "A = 1", "src/data.py": ""})
    for name, text in {"src/model.py": "A = 2", "recipe.yaml": "a: 1", "src/new.yaml": ""}.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    assert record(cli, 1)[0] == 0
    return folder


def test_each_difference_is_refused_by_name(cli, project, monkeypatch):
    def assert_refused(message, job=JOB):
        code, _, err = record(cli, 2, job)
        assert (code, "launch 1" in err) == (2, False)
        assert f"recorded with {message}" in err

    before = {path: path.read_bytes() for path in project.glob("../run/**/*.json")}
    assert_refused("another command: the value of --max-token", (*JOB[:4], 4096, *JOB[5:]))
    assert_refused("another command: the value of --mode", (*JOB[:5], "--mode=b", *JOB[6:]))
    assert_refused("another command: only one ends with --fast", (*JOB, "--fast"))
    for name in ("NCCL_ALGO", "TORCH_NCCL_HIGH_PRIORITY", "CUDA_DEVICE_MAX_CONNECTIONS"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert_refused(f"another value of {name}")
    for name, text, words in [
        ("src/model.py", "A = 3", "other uncommitted edits to"),
        ("src/model.py", "A = 1", "other uncommitted edits to"),
        ("src/data.py", "B = 1", "other uncommitted edits to"),
        ("recipe.yaml", "a: 2", "another version of"),
        ("src/new.yaml", "c: 1", "another version of"),
    ]:
        kept = (project / name).read_text()
        (project / name).write_text(text)
        assert_refused(f"{words} {name}")
        (project / name).write_text(kept)
    assert {path: path.read_bytes() for path in project.glob("../run/**/*.json")} == before

    (project / "plot.py").touch()
    (project / "train.log").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "elsewhere")
    monkeypatch.setenv("SLURM_JOB_NAME", "again")
    assert record(cli, 2)[0] == 0
    assert len(manifest(project.parent / "run")["launches"]) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"versions": {"torch": "2.12.0"}}, "torch 2.12.0 in place of 2.13.0"),
        ({"fingerprint": None}, "an earlier release"),
    ],
)
def test_another_installation_is_refused(cli, project, change, message):
    run = project.parent / "run"
    (run / "manifest.json").write_text(json.dumps(manifest(run) | change))
    code, _, err = record(cli, 2)
    assert (code, message in err) == (2, True), err
    assert overlaptrace.analyze(run).summary.launches == 1


def test_where_a_job_runs_is_no_difference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def take(words):
        return Fingerprinter(runs_commits=False).take(["torchrun", *words.split()], {})

    first = take("--node-rank 0 --rdzv_endpoint=a:1 --nnodes 2")
    assert first == take("--node-rank 1 --rdzv_endpoint=b:2 --nnodes 2")
    assert first != take("--node-rank 0 --rdzv_endpoint=a:1 --nnodes 4")


def test_which_files_outside_git_belong_to_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    for name in ("train.py", "model.py", "a.json", "metrics.json", "other.yaml"):
        (tmp_path / name).touch()
    command = ["bash", "-c", "python train.py --deepspeed a.json --metrics metrics.json"]
    found = Fingerprinter(runs_commits=False).take(command, {}).untracked
    assert found.keys() == {"train.py", "model.py", "a.json"}


def test_runs_of_different_commands_are_not_pooled(cli, project, monkeypatch):
    runs = project.parent / "runs"
    shutil.copytree(project.parent / "run", runs / "monday")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert record(cli, 1, out=runs / "tuesday")[0] == 0
    assert overlaptrace.analyze(runs).summary.launches == 2
    assert record(cli, 1, (*JOB[:4], 4096, *JOB[5:]), runs / "wednesday")[0] == 0
    with pytest.raises(InputError, match=r"tuesday and .*wednesday are unlike.* of --max-token"):
        overlaptrace.analyze(runs)


def test_only_our_own_files_are_cleared_from_an_unfinished_launch(cli, project):
    run = project.parent / "run"
    for name in (".ranks-1/0", "launch-1/rank-0.json", "launch-1/notes.md"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("{}")
    assert record(cli, 2)[0] == 2
    assert [path.name for path in (run / "launch-1").iterdir()] == ["notes.md"]


def test_the_frameworks_that_the_job_imported_and_those_it_uses_are_noted(cli, tmp_path):
    files = {
        "deepspeed/__init__.py": "__version__ = '0.20.4'",
        "deepspeed/runtime/engine.py": "class DeepSpeedEngine: pass",
        "megatron/core/__init__.py": "class MegatronModule: pass",
        "vllm.py": "",
        "sglang.py": "raise SystemExit('never imported')",
        "vllm-0.36.0.dist-info/METADATA": "Name: vllm\nVersion: 0.36.0\n",
        "train.py": "import deepspeed.runtime.engine, megatron.core, vllm\n"
        f"engine = deepspeed.runtime.engine.DeepSpeedEngine()\n{TRAIN}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert record(cli, 1, out="run")[0] == 0
    noted = {"deepspeed": "0.20.4", "megatron.core": None, "vllm": "0.36.0"}
    assert manifest(tmp_path / "run")["frameworks"] == noted
    assert manifest(tmp_path / "run")["frameworks_in_use"] == ["deepspeed"]
    assert overlaptrace.explain(tmp_path / "run").frameworks == ["deepspeed"]
