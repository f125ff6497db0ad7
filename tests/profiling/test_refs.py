"""--ref, and jobs whose environment is not that of overlaptrace."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.profiling.commands import STAND_IN, manifest, named, steps_in
from tests.profiling.repositories import commit, git

pytestmark = pytest.mark.slow

SHORT = ("--skip", 2, "--steps", 2, "--stop")
TRAIN = """
import torch
from acme import PRODUCTS
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
while True:
    for _ in range(PRODUCTS):
        (weight @ weight).backward()
    optimizer.step()
"""
# What setuptools installs for an editable project whose packages it cannot put on the path.
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "acme":
            return importlib.util.spec_from_file_location(name, {path!r})
sys.meta_path.append(Finder)
"""


@pytest.fixture
def project(tmp_path, cli, monkeypatch):
    """`main` makes one product a step and HEAD two; an uncommitted change would make three."""
    folder = tmp_path / "my project"
    commit(folder, {"train.py": TRAIN, "src/acme/__init__.py": "PRODUCTS = 1"})
    git(folder, "switch", "--create", "feature/two")
    commit(folder, {"src/acme/__init__.py": "PRODUCTS = 2", "new.py": ""})
    (folder / "src/acme/__init__.py").write_text("PRODUCTS = 3")
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONPATH")
    return folder


@pytest.fixture
def environment(tmp_path, request):
    """A virtual environment with nothing but torch: its Python, and its packages."""
    venv.create(tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    is_real = request.node.get_closest_marker("real_torch")
    wanted = ("torch", "functorch", "typing_extensions", "sympy", "mpmath", "nvidia")
    for entry in (Path(sysconfig.get_path("purelib")) if is_real else STAND_IN).iterdir():
        if entry.name.startswith(wanted):
            (packages / entry.name).symlink_to(entry)
    return tmp_path / "venv/bin/python", packages


def products_per_step(run):
    return len(named(run / "launch-0/rank-0.json", "aten::dot")) / 2


@pytest.mark.parametrize("install", ["path", "finder"])
def test_each_commit_runs_its_own_code_under_an_editable_install(
    cli, tmp_path, project, environment, install
):
    python, packages = environment
    (packages / "finder.py").write_text(FINDER.format(path=str(project / "src/acme/__init__.py")))
    (packages / "acme.pth").write_text(
        str(project / "src") if install == "path" else "import finder"
    )
    before = git(project, "status", "--porcelain", "--ignored", "--branch")
    refs = ("--ref", "main", "--ref", "feature/two", "--out", tmp_path / "out")
    code, _, err = cli("record", *SHORT, *refs, "--", python, project / "train.py")
    assert code == 0, err
    assert "Uncommitted changes to 1 file are not measured: src/acme/__init__.py" in err
    assert "Variants by step time" in err
    for name, ref, products in (("main", "main", 1), ("feature-two", "feature/two", 2)):
        assert products_per_step(tmp_path / "out" / name) == products
        described = manifest(tmp_path / "out" / name)
        assert (described["ref"], described["git_commit"]) == (ref, git(project, "rev-parse", ref))
    assert git(project, "status", "--porcelain", "--ignored", "--branch") == before
    assert len(git(project, "worktree", "list").splitlines()) == 1


@pytest.mark.parametrize("source", ["copy", "checkout"])
def test_code_that_is_not_the_commits_is_refused(cli, tmp_path, project, environment, source):
    python, packages = environment
    job, message = ["train.py"], "an installed copy, and not from main"
    if source == "copy":
        shutil.copytree(project / "src/acme", packages / "acme")
    else:
        folder = "os.environ['OVERLAPTRACE_CHECKOUT'] + '/src'"
        job = ["-c", f"import os, sys; sys.path.insert(0, {folder}); import train"]
        message = "from your checkout and not from main"
    refs = ("--ref", "main", "--ref", "HEAD", "--out", tmp_path / "out")
    code, _, err = cli("record", *SHORT, *refs, "--", python, *job)
    assert code == 2
    assert message in err
    assert not (tmp_path / "out").exists()


def test_submodules_are_at_the_commits_own_version_and_untracked_data_is_in_reach(
    cli, tmp_path, project
):
    library = tmp_path / "library"
    commit(library, {"version": "old "})
    git(project, "submodule", "add", library, "library")
    commit(project, {})
    commit(project / "library", {"version": "new "})
    commit(project, {})
    (project / "data").write_text("data")
    script = 'cat library/version "$OVERLAPTRACE_CHECKOUT/data"'
    for ref, expected in (("HEAD~1", "old data"), ("HEAD", "new data")):
        _, out, err = cli("record", "--ref", ref, "--", "sh", "-c", script, "data")
        assert out == expected
        assert f"{ref} has no data. If the job reads it, give its absolute path." in err
    assert len(git(project / "library", "worktree", "list").splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--ref", "mian", "--", "true"), "--ref mian: "),
        (("--ref=--all", "--", "true"), "no such commit"),
        (("--ref", "main", "--ref", "main", "--", "true"), "given twice"),
        (("--ref", "main", "--", sys.executable, "new.py"), "--ref main has no new.py"),
    ],
)
def test_a_bad_ref_starts_no_job(cli, tmp_path, project, arguments, message):
    code, _, err = cli("record", "--out", tmp_path / "out", "--ref", "HEAD", *arguments)
    assert code == 2
    assert message in err
    assert "launch 0" not in err
    assert not (tmp_path / "out").exists()
    assert len(git(project, "worktree", "list").splitlines()) == 1


@pytest.mark.real_torch
def test_a_job_whose_environment_lacks_overlaptrace(cli, tmp_path, environment, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    (tmp_path / "acme.py").write_text(
        "from importlib.util import find_spec\n"
        "assert not any(map(find_spec, ['overlaptrace', 'msgspec', 'psutil', 'in_job', 'plan']))\n"
        "PRODUCTS = 1"
    )
    code, _, err = cli("record", *SHORT, "--out", "run", "--", environment[0], "-c", TRAIN)
    assert code == 0, err
    assert steps_in(tmp_path / "run/launch-0/rank-0.json") == [2, 3]


def test_nsight_without_cuda_says_that_it_needs_nvtx(cli, tmp_path, environment, nsys):
    (tmp_path / "acme.py").write_text("PRODUCTS = 1")
    code, _, err = cli("record", *SHORT, "--profiler", "nsight", "--", environment[0], "-c", TRAIN)
    assert code == 2
    assert f"{environment[0]} -m pip install nvtx" in err


def test_what_is_loaded_into_a_job_needs_only_python_3_10_and_torch():
    imported = set()
    for path in (ROOT / "overlaptrace/profiling/in_job").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    packages = {name.partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names == {"torch", "nvtx"}
    assert not imported & {"enum.StrEnum", "typing.Self", "datetime.UTC", "tomllib"}


@pytest.mark.parametrize("version", ["2.4.0", "2.11.0a0+git1234.nv25.11"])
def test_pip_keeps_the_torch_that_is_there(tmp_path, version):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [requirement] = [each for each in needs if each.startswith("torch")]
    for name, details in {
        "torch": f"Version: {version}",
        "ours": f"Version: 1\nRequires-Dist: {requirement}",
    }.items():
        folder = tmp_path / f"{name}-{details.split()[1]}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\n{details}\n")
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "ours"]
    variables = {"PYTHONPATH": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    done = subprocess.run(pip, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"({version})" in done.stdout
