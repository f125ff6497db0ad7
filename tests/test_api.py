"""The Python API's own promises: a graph read once, numbers as speeds, and pages."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import overlaptrace
from dashboards import write_report
from overlaptrace.model.settings import Settings
from tests.conftest import ROOT
from tests.traces import simple

RECORDINGS = ROOT / "tests/fixtures/recordings"


@pytest.fixture(scope="module")
def graph():
    return overlaptrace.load_graph(RECORDINGS / "mesh")


def test_a_graph_answers_as_the_paths_do_without_reading_them(tmp_path):
    run = shutil.copytree(RECORDINGS / "mesh-slow-loader", tmp_path / "run")
    options = {"settings": {"cache": False}}
    explained = overlaptrace.explain(run, **options)
    predicted = overlaptrace.predict(run, link="2x", **options)
    graph = overlaptrace.load_graph(iter([run]), **options)
    shutil.rmtree(run)
    assert explained.findings
    assert overlaptrace.explain(graph, unprofiled_step=predicted.base_step_ns * 0.95) != explained
    for _ in range(2):
        assert overlaptrace.explain(graph) == explained
        assert overlaptrace.predict(graph, link="2x") == predicted


def test_a_graph_shows_nothing_else_and_takes_nothing_more(graph):
    assert isinstance(graph, overlaptrace.JobGraph)
    assert [name for name in dir(graph) if not name.startswith("_")] == []
    with pytest.raises(overlaptrace.InputError, match="a graph is complete"):
        overlaptrace.explain(graph, step_marker="step")


@pytest.mark.parametrize(
    ("number", "text"),
    [(2, "2x"), (np.float32(0.5), "0.5x"), ([2, "tp=1x"], ["2x", "tp=1x"]), ({"tp": 4}, "tp=4x")],
)
def test_a_number_for_a_link_is_a_speed(graph, number, text):
    prediction = overlaptrace.predict(graph, link=number)
    assert prediction == overlaptrace.predict(graph, link=text)
    assert prediction.changes


@pytest.mark.parametrize("option", ["link", "host"])
@pytest.mark.parametrize("speed", [True, False, 0, -2, float("nan"), float("inf"), 50e9])
def test_what_is_no_speed_is_refused(option, speed):
    with pytest.raises(overlaptrace.InputError, match="how many times as fast"):
        overlaptrace.predict("never read", **{option: speed})


def test_a_report_of_paths_traces_and_results(tmp_path):
    before, after = (simple(hidden=n).write(tmp_path / f"hides-{n}.json") for n in (10, 90))
    page, released = tmp_path / "page.html", tmp_path / "released.html"
    overlaptrace.report(str(before), output=str(page))
    write_report([[before]], released, settings=Settings())
    assert page.read_text() == released.read_text()
    for history in (False, True):
        sides = [overlaptrace.load(before), overlaptrace.analyze(after)]
        overlaptrace.report(sides, output=page, history=history)
        assert all(each in page.read_text() for each in ("hides-10", "hides-90", "90.00 %"))
    with pytest.raises(TypeError, match="not Explanation"):
        overlaptrace.report(overlaptrace.explain(before), output=page)
    with pytest.raises(overlaptrace.InputError, match="never written over"):
        overlaptrace.report(overlaptrace.load(before), output=before)


def test_the_package_and_what_goes_into_a_job_load_without_our_dependencies():
    script = "import overlaptrace.profiling.in_job.plan"
    subprocess.run([sys.executable, "-S", "-c", script], cwd=ROOT, check=True)
