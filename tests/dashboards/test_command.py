"""Which sides `report` makes of its paths, and what it refuses."""

import re
import shutil
import subprocess
import sys

import pytest

from overlaptrace.support.errors import InputError
from tests.dashboards.pages import report, result_of, run, save_result, text_of

pytestmark = pytest.mark.slow


def views(page):
    return re.findall(r'<article class="view" data-view="([\w-]+)"', page.read_text("utf-8"))


def test_files_are_one_side_and_a_folder_or_saved_result_another(blocking, overlapped, tmp_path):
    files = sorted(blocking.iterdir())
    assert views(report(tmp_path / "one.html", *files)) == ["run-0"]
    saved = save_result(tmp_path / "saved.json", blocking)
    page = report(tmp_path / "three.html", files[0], overlapped, files[1], saved)
    assert views(page) == ["comparison", "run-0", "run-1", "run-2"]


@pytest.mark.parametrize("history", [[], ["--history"]])
def test_an_input_is_never_overwritten(blocking, tmp_path, history):
    folder = shutil.copytree(blocking, tmp_path / "run")
    trace = folder / "rank-0.json"
    (tmp_path / "link.html").symlink_to(trace)
    for output in (trace, tmp_path / "link.html"):
        with pytest.raises(InputError, match="one of the inputs"):
            run("report", *history, folder, "-o", output)
    assert trace.read_bytes() == (blocking / "rank-0.json").read_bytes()


def test_a_report_inside_its_run_can_be_written_again(blocking, tmp_path):
    folder = shutil.copytree(blocking, tmp_path / "run")
    first = report(folder / "report.html", folder).read_bytes()
    assert report(folder / "report.html", folder).read_bytes() == first


def test_bad_input_leaves_the_old_page(blocking, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("old")
    with pytest.raises(InputError, match="no such file"):
        run("report", blocking, tmp_path / "missing.json", "-o", page)
    with pytest.raises(InputError, match="is a folder"):
        run("report", blocking, "-o", tmp_path)
    assert page.read_text() == "old"


def test_a_history_of_which_nothing_can_be_read_is_refused(tmp_path):
    (tmp_path / "1.json").touch()
    with pytest.raises(InputError, match=r"1\.json: the file is empty"):
        run("report", "--history", tmp_path / "1.json", "-o", tmp_path / "page.html")


def test_a_report_imports_nothing_slow(blocking, tmp_path):
    script = (
        "import sys; from overlaptrace.cli.main import cli;"
        "cli(sys.argv[1:], standalone_mode=False);"
        "print(sorted({'pandas', 'plotly', 'scipy.stats', 'torch'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "report", blocking, "-o", tmp_path / "page.html"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-1] == "[]"


def test_two_files_of_one_rank_are_compared_and_not_blended(blocking, overlapped, tmp_path):
    before = shutil.copy(blocking / "rank-0.json", tmp_path / "before.json")
    after = tmp_path / "after.json"
    # Another process, a day later.
    text = (overlapped / "rank-0.json").read_text().replace('"pid": 100', '"pid": 200')
    after.write_text(text.replace('"ts": 17000000', '"ts": 17000864'))
    page = report(tmp_path / "page.html", before, after)
    assert views(page) == ["comparison", "run-0", "run-1"]
    assert "after.json against before.json" in text_of(page)


def test_compare_writes_the_page_under_its_own_flags(blocking, overlapped, tmp_path):
    page = tmp_path / "page.html"
    arguments = ("compare", blocking, overlapped, "--max-exposed", "100us", "--html", page)
    (judged,) = result_of(*arguments)["candidates"]
    assert judged["verdict"] == "regression"
    assert judged["message"] in text_of(page)


@pytest.mark.parametrize("command", [["predict", "--link", "2x"], ["compare"]])
def test_html_never_overwrites_a_trace(blocking, tmp_path, command):
    folder = shutil.copytree(blocking, tmp_path / "run")
    others = [blocking] * (command == ["compare"])
    with pytest.raises(InputError):
        run(*command, folder, *others, "--html", folder / "rank-0.json")
    assert (folder / "rank-0.json").read_bytes() == (blocking / "rank-0.json").read_bytes()
