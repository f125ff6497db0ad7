"""The GPU tests need only torch and pytest, fail when they should, and leave a report."""

import os
import re
import subprocess
import sys
import threading
from contextlib import nullcontext
from importlib import import_module
from inspect import signature
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from reference_workloads.runtime import Communicator, Runtime, Stream
from tests.conftest import ROOT
from tests.gpu import test_collectives, test_rerun, test_sm_margin, test_streams, test_workloads
from tests.gpu.report import Report, why_no_gpu
from tests.workloads import ranks
from tests.workloads.cuda.simulation import DEVICE, simulated_cuda
from tests.workloads.outcomes import largest_error

pytestmark = pytest.mark.slow

MS = 1_000_000
_PLAIN_PYTEST = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
NOT_NEEDED = ("polars", "msgspec", "nvtx", "click", "psutil", "rich", "hypothesis", "scipy")


def gpu_check(options, **variables):
    command = ["make", "gpu-check", f"GPU_PYTHON={sys.executable}", f"OPTIONS={options}"]
    environment = os.environ | _PLAIN_PYTEST
    return subprocess.run(
        command, cwd=ROOT, env=environment | variables, capture_output=True, text=True
    )


def outcomes(folder):
    return re.findall(r"::(\w+).* \| (\w+) \| \d+ \|", (folder / "report.md").read_text())


@pytest.fixture
def hidden(tmp_path):
    """A folder for PYTHONPATH, with which only torch and pytest can be imported."""
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    for name in NOT_NEEDED:
        (hidden / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    return hidden


def test_selecting_the_mark_needs_only_torch(hidden):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "--quiet"]
    variables = os.environ | _PLAIN_PYTEST | {"PYTHONPATH": str(hidden)}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "tests/gpu/test_workloads.py::test_values" in done.stdout


def test_a_capture_with_torch_alone_is_analysed_elsewhere(tmp_path, hidden):
    there, here = tmp_path / "there", tmp_path / "here"
    done = gpu_check(f"--rehearse --out {there} -k recorder", PYTHONPATH=str(hidden))
    assert done.returncode == 0, done.stdout + done.stderr
    captured, read = "test_every_rank_is_captured", "test_the_commands_read_the_capture"
    assert outcomes(there) == [(captured, "passed"), (read, "skipped")]
    assert "No GPU was used" in (there / "report.md").read_text()
    assert (there / "results.xml").is_file()
    assert len(list(there.glob("traces/recorder/rank-*.json.gz"))) == 2

    done = gpu_check(f"--analyse {there} --out {here}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [test for test, outcome in outcomes(here) if outcome != "skipped"] == [read]


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    done = gpu_check(f"--out {tmp_path / 'out'}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "nothing was checked" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_driver_that_is_too_old_is_the_reason_given(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("driver\ntoo old")))
    assert why_no_gpu() == "driver too old"


def test_every_workload_test_that_takes_the_device_also_runs_on_a_gpu():
    files = (ROOT / "tests/workloads").glob("test_*.py")
    tests = {
        test
        for module in (import_module(f"tests.workloads.{path.stem}") for path in files)
        for name, test in vars(module).items()
        if name.startswith("test_") and "device" in signature(test).parameters
        if not any(
            "device" in mark.args[0] for mark in test.pytestmark if mark.name == "parametrize"
        )
    }
    assert tests == {test for name, test in vars(test_workloads).items() if name[:5] == "test_"}


@pytest.mark.parametrize(
    ("gpus", "devices", "hosts"), [(1, [0, 0, 0, 0], 4), (2, [0, 1, 0, 1], 4), (8, [0, 1, 2, 3], 0)]
)
def test_ranks_that_must_share_a_gpu_pose_as_different_hosts(monkeypatch, gpus, devices, hosts):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(ranks.dist, "init_process_group", mock.Mock())
    chosen, names = [], set()
    for rank in range(4):
        with mock.patch.dict(os.environ, clear=True):
            chosen.append(ranks.join_ranks("cuda", rank, 4).index)
            names.add(os.environ.get("NCCL_HOSTID"))
    assert (chosen, len(names - {None})) == (devices, hosts)


def _collectives_on_cuda(device):
    with simulated_cuda() as checker:
        wrong = test_collectives.wrong_collectives(DEVICE)
    return wrong, checker.races, checker.reuses


def test_the_collectives_pass_on_the_cuda_branch():
    assert ranks.run_on_ranks(_collectives_on_cuda, 2) == [([], set(), set())] * 2


def _collectives_that_do_not_sum(device):
    with mock.patch.object(Communicator, "_sum_own_rows", side_effect=lambda full: full[:1]):
        return test_collectives.wrong_collectives(device)


def test_a_wrong_collective_is_named():
    assert ranks.run_on_ranks(_collectives_that_do_not_sum, 2) == [["reduce_scatter"]] * 2


def test_a_wait_that_does_nothing_shows(monkeypatch):
    def mean(tensor):
        result = tensor.mean()
        has_read.set()
        return result

    has_read = threading.Event()
    monkeypatch.setattr(test_streams, "stall", lambda device, seconds: has_read.wait())
    monkeypatch.setattr(torch, "mean", mean)
    monkeypatch.setattr(Stream, "wait_stream", lambda stream, other: None)
    with Runtime(torch.device("cpu")) as runtime:
        assert test_streams.value_read_beside_a_write(runtime, runtime.stream("s"), wait=True) == 0


@pytest.mark.parametrize(
    ("got", "error"),
    [({"y": [3.0, 4.05]}, 0.01), ({"y": [3.0, torch.nan]}, torch.inf), ({}, torch.inf)],
)
def test_a_result_that_differs_is_named(got, error):
    got = {name: torch.tensor(values) for name, values in got.items()}
    assert largest_error(got, {"y": torch.tensor([3.0, 4.0])}) == (pytest.approx(error, 1e-3), "y")


def test_the_timing_of_the_margin_has_no_race_of_its_own(monkeypatch):
    monkeypatch.setattr(test_sm_margin, "_HIDDEN", 8)
    with simulated_cuda() as checker:
        # The simulation runs one kernel after the other, so the second ends later.
        assert test_sm_margin.second_kernel_end(DEVICE, 33, 33, rows=16) > 1
    assert (checker.races, checker.reuses) == (set(), set())


@pytest.mark.parametrize(
    ("replayed_ms", "predicted_ms", "fault"),
    [(18.1, 22.4, None), (18, 24, "the gain"), (18, 18, "the gain"), (16, 20, "the replay")],
)
def test_a_prediction_must_be_close_to_a_rerun_from_18_to_22_ms(replayed_ms, predicted_ms, fault):
    prediction = SimpleNamespace(
        replayed_step_ns=replayed_ms * MS,
        predicted_step_ns=predicted_ms * MS,
        gain_ns=(replayed_ms - predicted_ms) * MS,
    )
    with pytest.raises(AssertionError, match=fault) if fault else nullcontext():
        test_rerun.assert_close_to_rerun(prediction, 18 * MS, 22 * MS, print)


def test_the_text_of_a_failure_stays_in_its_cell(tmp_path):
    error = "E   a|b\nE   <script>\x1b[31m" + "x" * 1000 + " the cause"
    failure = pytest.TestReport("a.py::test", ("a.py", 0, ""), {}, "failed", error, "call")
    Report(tmp_path, rehearse=True, earlier=None).pytest_runtest_logreport(failure)
    *_, total, _, _, _, row = (tmp_path / "report.md").read_text().splitlines()
    assert total == "1 failed."
    assert row.startswith(r"| a.py::test | FAILED | 0 | a\|b \<script> \[31mxxx")
    assert row.endswith("x the cause |")
    assert len(row) < 400
