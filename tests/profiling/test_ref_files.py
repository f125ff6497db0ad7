"""--ref: a job reads each commit's own files, and loses none that it writes."""

import json
import shutil
import signal
import sys

import pytest

import overlaptrace
from overlaptrace.profiling.experiments.redirection import Redirection
from overlaptrace.profiling.experiments.worktrees import Repository
from tests.profiling.commands import OVERLAPTRACE, finish, started, wait_until
from tests.profiling.repositories import commit, git

pytestmark = pytest.mark.slow

RECORD = ("record", "--skip", 2, "--steps", 2, "--out", "runs")
BOTH = ("--ref", "HEAD~1", "--ref", "HEAD")
TRAIN = """
import os, pathlib, sys
from tests.profiling.job import train
recipe = pathlib.Path(os.path.expandvars(sys.argv[1]), "a.txt").read_text()
assert pathlib.Path("scores.csv").read_text() == "committed" and os.path.exists("old")
os.mkdir("out")
os.remove("old")
for name in ("out/model.pt", "out/rank-0.json", "ignored.pt", "scores.csv", "../above.pt"):
    pathlib.Path(name).write_text(recipe)
os.symlink(os.path.abspath("out/model.pt"), "out/latest")
train(6, [])
"""


@pytest.fixture
def project(tmp_path, cli, monkeypatch):
    folder = tmp_path / "my project"
    files = {"train.py": TRAIN, "scores.csv": "committed", "old": "", ".gitignore": "*.pt"}
    commit(folder, files | {"recipes/a.txt": "base", "data/README": ""})
    commit(folder, {"recipes/a.txt": "head"})
    (folder / "data/set.bin").touch()
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    return folder


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_each_launch_starts_from_its_commit_and_keeps_what_it_wrote(cli, project):
    job = (sys.executable, "train.py", project / "recipes")
    code, _, err = cli(*RECORD, *BOTH, "--repeats", 2, "--", *job)
    assert code == 0, err
    names = ["_parent/above.pt", "ignored.pt", "scores.csv"]
    names += ["out/latest", "out/model.pt", "out/rank-0.json"]
    for variant, recipe in (("HEAD~1", "base"), ("HEAD", "head")):
        for launch in range(2):
            kept = project / "runs" / variant / f"written-by-launch-{launch}"
            assert files_in(kept) == dict.fromkeys(names, recipe)
            assert f"The job wrote 6 files, kept in {kept}: " in err
        assert overlaptrace.analyze(project / "runs" / variant).summary.launches == 2
    assert git(project, "status", "--porcelain") == "?? data/set.bin\n?? runs/"


def test_each_try_of_a_failed_launch_keeps_its_own(cli, project):
    for attempt in ("first", "second"):
        code, _, err = cli(*RECORD, *BOTH, "--", "sh", "-c", "echo $0 > model.pt; false", attempt)
        assert (code, "written-by-launch-0" in err) == (4, True)
    assert files_in(project / "runs/HEAD~1") == {
        "written-by-launch-0/model.pt": "first\n",
        "written-by-launch-0-2/model.pt": "second\n",
    }


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_launch_keeps_its_files(project, number):
    job = ("sh", "-c", "echo weights > model.pt; echo ready; exec sleep 600")
    with started(*OVERLAPTRACE, *RECORD, *BOTH, "--", *job, cwd=project) as recorder:
        assert recorder.stdout.readline() == "ready\n"
        recorder.send_signal(number)
        finish(recorder)
    wait_until(lambda: len(git(project, "worktree", "list").splitlines()) == 1)
    assert files_in(project / "runs") == {"HEAD~1/written-by-launch-0/model.pt": "weights\n"}


def test_files_that_cannot_be_moved_are_left_where_they_are(cli, project, tmp_path, monkeypatch):
    def full(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "move", full)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, _, err = cli(*RECORD, *BOTH, "--sweep", "X=1,2", "--", "sh", "-c", "echo $X > model.pt")
    left = list(tmp_path.glob("overlaptrace-*/**/model.pt"))
    assert (code, [each.read_text() for each in left]) == (2, ["1\n", "1\n"])
    assert all(f"The rest is left in {each.parent}" in err for each in left)


@pytest.fixture
def redirection(project, tmp_path):
    (tmp_path / "workspace").mkdir()
    repository = Repository()
    worktree = repository.check_out(
        "main", repository.resolve("HEAD~1"), tmp_path / "workspace", print
    )
    return Redirection(worktree.checkout, project / "runs", print)


def test_paths_are_redirected_wherever_they_stand(redirection, project, tmp_path, monkeypatch):
    moved = [
        "{}/recipes",
        "{}/recipes/",
        "--recipes={}/recipes",
        "+hydra.path={}/recipes/a.txt",
        "-I{}/recipes",
        "{0}/recipes/a.txt,{0}/train.py",
        json.dumps(["{}/recipes"]),
        "cat '{}/recipes'/*.txt | wc",
    ]
    kept = ["{}/data", "{}/data/set.bin", "{}/new", "{}-two/recipes", "/mnt{}/recipes", "a://b"]
    for name in (project, tmp_path / "link"):
        words = redirection.command(["true", *(each.format(name) for each in moved + kept)])
        assert words[1 : 1 + len(moved)] == [e.format(redirection.working_folder) for e in moved]
        assert words[1 + len(moved) :] == [each.format(name) for each in kept]
    monkeypatch.setenv("RECIPES", f"{project}/recipes")
    monkeypatch.setenv("CI_PROJECT_DIR", str(project))
    variables = redirection.environment({"SWEPT": f"{project}/train.py"})
    assert variables["RECIPES"] == f"{redirection.working_folder}/recipes"
    assert variables["SWEPT"] == f"{redirection.working_folder}/train.py"
    assert "CI_PROJECT_DIR" not in variables  # The job may need the untracked data in it.


def test_a_folder_with_untracked_files_that_differs_is_refused(cli, project):
    (project / "recipes/local.txt").touch()
    code, _, err = cli(*RECORD, *BOTH, "--", "touch", project / "recipes")
    assert (code, "launch 0" in err) == (2, False)
    assert "both recipes/a.txt, which differs in that commit, and recipes/local.txt" in err


@pytest.mark.parametrize("route", ["added", "variable", "script", "beside the runs"])
def test_other_routes_to_the_checkout_are_refused(cli, project, monkeypatch, route):
    job = ["touch", project / "data"]
    if route == "added":
        commit(project, {"data/new.yaml": "", ".gitignore": "*.bin"})
        (project / "data/more.bin").touch()
    elif route == "variable":
        (project / "recipes/local.txt").touch()
        monkeypatch.setenv("RECIPES", str(project / "recipes"))
    elif route == "script":
        (project.parent / "run.sh").write_text(f"cat '{project}/recipes/a.txt'")
        job = ["sh", project.parent / "run.sh"]
    else:
        (project / "data/set.bin").unlink()
        (project / "outputs").mkdir()
        (project / "outputs/init.pt").touch()
        job = ["touch", project]
    code, _, err = cli(*RECORD, *BOTH, "--out", "outputs/runs", "--", *job)
    assert (code, "launch 0" in err, "differs in that commit" in err) == (2, False, True), err


def test_a_job_that_finds_its_own_way_to_the_checkout_is_refused(cli, project, monkeypatch):
    monkeypatch.setenv("CI_PROJECT_DIR", str(project.parent / "link"))
    code, _, err = cli(*RECORD, *BOTH, "--", sys.executable, "train.py", "$CI_PROJECT_DIR/recipes")
    assert code == 2
    assert f"the job reads {project}/recipes/a.txt, from your checkout and not from HEAD~1" in err
