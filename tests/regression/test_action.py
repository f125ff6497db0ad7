"""Runs the GitHub Action's shell steps as a runner would, and lints it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.conftest import ROOT, missing
from tests.profiling.commands import job_path
from tests.profiling.repositories import commit, git

pytestmark = pytest.mark.slow

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
EXPRESSION = re.compile(r"\$\{\{ (\S+) \}\}")
SHELL = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c"]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
WORKFLOW = yaml.safe_load((ROOT / "examples/ci/github-workflow.yml").read_text())
EMULATED = {
    name: (ROOT / f"examples/ci/{name}-emulated.yml").read_text() for name in ("github", "gitlab")
}
TRAINING = """
import torch, torch.distributed as dist
from model import LAYERS
dist.init_process_group("gloo")
weight = torch.ones(8, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
while True:
    for _ in range(LAYERS):
        (weight @ weight).backward()
    dist.all_reduce(weight.grad)
    optimizer.step()
"""


def run_action(folder, **inputs):
    """The exit status, the action's outputs and the job summary."""
    context = {
        f"inputs.{name}": inputs.get(name, spec.get("default"))
        for name, spec in ACTION["inputs"].items()
    }
    output, summary = folder / "output", folder / "summary"
    summary.touch()
    runner = os.environ | {
        "PATH": PATH,
        "RUNNER_TEMP": str(folder),
        "GITHUB_ACTION_PATH": str(ROOT),
        "GITHUB_OUTPUT": str(output),
        "GITHUB_STEP_SUMMARY": str(summary),
    }

    def evaluate(text):
        return EXPRESSION.sub(lambda match: context.get(match[1], ""), text)

    for step in ACTION["runs"]["steps"]:
        output.write_text("")
        env = runner | {name: evaluate(value) for name, value in step.get("env", {}).items()}
        status = subprocess.call([*SHELL, step["run"]], env=env, cwd=folder)
        for line in output.read_text().splitlines():
            name, _, value = line.partition("=")
            context[f"steps.{step['id']}.outputs.{name}"] = value
        if status:
            break
    outputs = {name: evaluate(spec["value"]) for name, spec in ACTION["outputs"].items()}
    return status, outputs, summary.read_text()


@pytest.mark.parametrize(
    ("inputs", "status", "verdict", "shown"),
    [
        ({"candidate": "pass.json"}, 0, "pass", "PASS"),
        ({"candidate": "pass.json", "arguments": "--min-overlap\n70"}, 1, "regression", "Budget"),
        ({"candidate": "inconclusive.json", "on-inconclusive": "pass"}, 0, "inconclusive", "About"),
        ({"candidate": "other-link.json"}, 2, "error", "NOT JUDGED"),
    ],
)
def test_status_outputs_and_summary(saved, inputs, status, verdict, shown):
    found, outputs, summary = run_action(saved, base="base.json", **inputs)
    assert (found, outputs["verdict"]) == (status, verdict)
    assert shown in summary
    assert Path(outputs["markdown"]).read_text() == summary


def test_inputs_are_never_read_as_shell(saved):
    assert not any("${{" in step["run"] for step in ACTION["runs"]["steps"])
    name = "-a \"b' $(touch ran) *"
    (saved / "regression.json").rename(saved / f"{name}.json")
    status, *_ = run_action(saved, base="base.json", candidate=f"{name}.json", junit=f"{name}.xml")
    assert status == 1
    assert (saved / f"{name}.xml").is_file()
    assert not (saved / "ran").exists()


@pytest.fixture
def slower_head(tmp_path, monkeypatch):
    """A repository in which the examples' job, on the stand-in for torch, is slower at HEAD."""
    monkeypatch.setenv("PYTHONPATH", job_path())
    commit(tmp_path, {"examples/ddp_train.py": TRAINING, "examples/model.py": "LAYERS = 1"})
    commit(tmp_path, {"examples/model.py": "LAYERS = 3"})
    return tmp_path


def test_the_example_workflow_finds_a_slower_commit(slower_head):
    [step] = [each for each in WORKFLOW["jobs"]["gate"]["steps"] if each.get("id") == "gate"]
    inputs = {
        name: text.replace("--repeats 5", "--repeats 1") for name, text in step["with"].items()
    }
    status, outputs, summary = run_action(slower_head, **inputs)
    assert (status, outputs["verdict"]) == (1, "regression"), summary
    assert "Step time rose by 2.00 ms" in summary  # Two more products of 1 ms.
    assert (slower_head / "gate.xml").is_file()


def test_a_job_that_fails_is_an_error_and_no_verdict(slower_head):
    status, outputs, _ = run_action(slower_head, base="HEAD^", candidate="HEAD", command="false")
    assert (status, outputs["verdict"]) == (4, "error")


def run_gitlab_job(folder, **variables):
    job = yaml.safe_load((ROOT / "examples/ci/gitlab-ci.yml").read_text())["overlap-gate"]
    script = "".join(job["script"]).replace("--repeats 5", "--repeats 1")
    prefixed = {f"CI_MERGE_REQUEST_{name}": value for name, value in variables.items()}
    return subprocess.call([*SHELL, script], env=os.environ | prefixed | {"PATH": PATH}, cwd=folder)


def test_the_gitlab_example_finds_a_slower_commit(slower_head):
    base = git(slower_head, "rev-parse", "HEAD^")
    assert run_gitlab_job(slower_head, DIFF_BASE_SHA=base, TARGET_BRANCH_SHA="") == 1
    assert "<failure" in (slower_head / "gate.xml").read_text()


def test_a_merge_request_is_not_blamed_for_a_slower_target(slower_head):
    base, target = (git(slower_head, "rev-parse", ref) for ref in ("HEAD^", "HEAD"))
    git(slower_head, "switch", "--create", "request", base)
    commit(slower_head, {"README": ""})
    git(slower_head, "merge", "--no-edit", target)
    assert run_gitlab_job(slower_head, DIFF_BASE_SHA=base, TARGET_BRANCH_SHA=target) == 0


@pytest.fixture
def head_sends_more(tmp_path, monkeypatch):
    """The same job on real torch. HEAD all-reduces its 8 floats twice, and computes the same."""
    monkeypatch.setenv("PYTHONPATH", job_path(real_torch=True))
    commit(tmp_path, {"examples/ddp_train.py": TRAINING, "examples/model.py": "LAYERS = 1"})
    commit(tmp_path, {"examples/ddp_train.py": TRAINING + "    dist.all_reduce(weight.grad)\n"})
    return tmp_path


def test_the_workflow_without_a_gpu_finds_more_traffic_among_512_ranks(head_sends_more):
    step = yaml.safe_load(EMULATED["github"])["jobs"]["no-gpu"]["steps"][-1]
    status, outputs, summary = run_action(head_sends_more, **step["with"])
    assert (status, outputs["verdict"]) == (1, "regression"), summary
    # Each sends 2 * 511 / 512 of 32 bytes.
    assert "all_reduce went from 1 to 2 calls, and from 64 B to 128 B" in summary.replace("\\", "")
    assert "emulated rank 0 of 512" in summary
    assert "Step time" not in summary


def test_the_gitlab_job_without_a_gpu_passes_less_traffic(head_sends_more):
    jobs = yaml.safe_load(EMULATED["gitlab"])
    job = jobs["overlap-no-gpu"]
    variables = {name: str(value) for name, value in job["variables"].items()}
    variables["CI_MERGE_REQUEST_DIFF_BASE_SHA"] = git(head_sends_more, "rev-parse", "HEAD")
    commit(head_sends_more, {"examples/ddp_train.py": TRAINING})
    script = "".join(jobs[job["extends"]]["script"])
    env = os.environ | variables | {"PATH": PATH}
    assert subprocess.call([*SHELL, script], env=env, cwd=head_sends_more) == 0
    assert "Budget: calls: pass: 2 to 1" in (head_sends_more / "gate.xml").read_text()


def test_the_actions_own_installation_ignores_the_containers_pins(tmp_path):
    """`python3 -m venv` is played by a script, whose pip notes the constraints that it is under."""
    programs = {
        "python3": 'mkdir -p "$3/bin"; cp "${0%/*}/pip" "${0%/*}/python" "$3/bin"',
        "python": "cat >/dev/null",
        "pip": 'echo "pins: $(cat "$PIP_CONSTRAINT")" >> installs',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "pins").write_text("numpy==1.26.4")
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "PIP_CONSTRAINT": "pins"}
    variables |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": "output"}
    subprocess.run(
        [*SHELL, ACTION["runs"]["steps"][0]["run"]], env=variables, cwd=tmp_path, check=True
    )
    assert (tmp_path / "installs").read_text() == "pins: \n" * 2


def test_the_example_uses_no_action_that_runs_on_node_20():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6}
    used = dict(re.findall(r"actions/([\w-]+)@v(\d+)", str(WORKFLOW)))
    assert used.keys() == first_on_node_24.keys()
    assert all(int(used[name]) >= first for name, first in first_on_node_24.items())


def test_actionlint_accepts_the_action_and_its_example(tmp_path):
    if not shutil.which("actionlint"):
        missing("actionlint is not on PATH")
    # It checks a local action only from a workflow that stands in its place in a repository.
    workflow = tmp_path / ".github" / "workflows" / "overlap.yml"
    workflow.parent.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    example = (ROOT / "examples" / "ci" / "github-workflow.yml").read_text()

    def findings(text):
        workflow.write_text(text)
        done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert findings(example) == findings(EMULATED["github"]) == ""
    assert "is not defined in action" in findings(example.replace("junit:", "xml:"))
