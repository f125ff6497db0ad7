"""compare, gate and calibrate as a user or a CI job runs them."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from overlaptrace.output.render.data import to_json
from overlaptrace.support.errors import InputError
from overlaptrace.testing import assert_no_regression
from tests.regression.results import Step, steady

pytestmark = pytest.mark.usefixtures("saved")


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("regression", 1), ("inconclusive", 3)])
def test_exit_code_and_json(run, verdict, code):
    status, out, _ = run("gate", "base.json", f"{verdict}.json", "--format", "json")
    result = json.loads(out)
    assert (status, result["schema_version"], result["verdict"]) == (code, 1, verdict)
    assert [check["name"] for check in result["checks"]] == ["overlap", "exposed", "step_time"]
    assert result["warnings"] == []


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("inconclusive.json --on-inconclusive pass", 0),
        ("inconclusive.json --on-inconclusive fail", 1),
        ("regression.json --overlap-tolerance 25 --exposed-tolerance 60", 0),
        ("pass.json --min-overlap 61", 1),
        ("pass.json --max-exposed 0.039s", 1),
        ("pass.json --max-exposed 41ms", 0),
        ("pass.json --max-exposed 41", 2),
        ("pass.json --overlap-tolerance nan", 2),
        ("pass.json --exposed-tolerance inf", 2),
        ("pass.json --skip-steps 3", 2),
        ("other-link.json", 2),
        ("other-link.json --allow link", 0),
        ("absent.json", 2),
    ],
)
def test_flags(run, arguments, code):
    status, _, err = run("gate", "base.json", *arguments.split())
    assert status == code
    assert "unexpected" not in err


def test_settings_apply_and_flags_win(run):
    Path("overlaptrace.toml").write_text(
        '[gate]\nmin_overlap = 70\nallow = ["link"]\n'
        '[[gate.budgets]]\ncollective = "all_reduce"\nmax_exposed = "45 ms"\n'
    )
    assert run("gate", "base.json", "other-link.json")[0] == 1
    assert run("gate", "base.json", "other-link.json", "--min-overlap", "50")[0] == 0
    assert "all_reduce is 60.0 ms, above 45.0 ms" in run("gate", "base.json", "regression.json")[1]


@pytest.mark.parametrize(
    ("command", "output_format"),
    [
        *(
            (command, output_format)
            for command in ("gate base.json", "compare base.json", "calibrate")
            for output_format in ("table", "csv", "markdown")
        ),
        ("gate base.json", "junit"),
    ],
)
def test_every_output_says_that_the_link_was_emulated(run, command, output_format):
    status, out, _ = run(*command.split(), "pass.json", "--format", output_format)
    assert status == 0
    assert "emulated link" in out


def test_one_call_gives_the_table_and_the_files(run):
    files = ["--junit", "out/gate.xml", "--markdown", "out/gate.md", "--json", "out/gate.json"]
    status, out, _ = run("gate", "base.json", "regression.json", *files)
    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    failed = [case.get("name") for case in suite.findall("testcase[failure]")]
    assert (status, failed) == (1, ["Overlap", "Exposed time"])
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert "Overlap fell by 20.0 points" in out
    assert (
        "| all_reduce | grads | 40.0 ms | 60.0 ms | +20.0 ms |" in Path("out/gate.md").read_text()
    )
    assert json.loads(Path("out/gate.json").read_text())["verdict"] == "regression"


@pytest.mark.parametrize(("choice", "tag"), [("pass", "skipped"), ("fail", "failure")])
def test_junit_follows_the_choice_for_inconclusive(run, choice, tag):
    options = ["--format", "junit", "--on-inconclusive", choice]
    _, out, _ = run("gate", "base.json", "inconclusive.json", *options)
    assert ElementTree.fromstring(out).find("testsuite/testcase")[0].tag == tag


def test_a_refusal_replaces_the_reports_of_an_earlier_pass(run):
    files = ["--junit", "gate.xml", "--markdown", "gate.md", "--json", "gate.json"]
    assert run("gate", "base.json", "pass.json", *files)[0] == 0
    assert run("gate", "base.json", "other-link.json", *files)[:2] == (2, "")
    assert "differ in link" in ElementTree.parse("gate.xml").find(".//error").text
    assert "NOT JUDGED" in Path("gate.md").read_text()
    assert json.loads(Path("gate.json").read_text())["verdict"] is None


def test_an_input_is_never_overwritten(run):
    before = Path("base.json").read_bytes()
    assert run("gate", "base.json", "pass.json", "--json", "./base.json")[0] == 2
    assert Path("base.json").read_bytes() == before


def test_text_from_a_trace_stays_text(run):
    label = "<b>]]>|\x1b[2J\n# x"
    step = Step(exposed=90, split={("send", label): 90})
    Path("odd.json").write_text(to_json(steady(step, name="=1+1")))
    arguments = ["other-link.json", "odd.json", "--format"]
    failure = ElementTree.fromstring(run("gate", *arguments, "junit")[1]).find(".//failure")
    assert "send <b>]]>|\\x1b[2J\\n# x: +90.0 ms" in failure.text
    assert "<b>" not in run("gate", *arguments, "markdown")[1]
    assert "\x1b" not in run("gate", *arguments, "table")[1]
    assert "\n'=1+1," in run("compare", *arguments, "csv")[1]


def test_compare_flags_what_the_gate_would_and_exits_0(run):
    names = ["base", "pass", "regression", "inconclusive", "other-link"]
    status, out, _ = run("compare", *(f"{name}.json" for name in names), "--format", "csv")
    rows = list(csv.DictReader(out.splitlines()))
    assert status == 0
    assert [row["verdict"] for row in rows] == ["", "pass", "regression", "inconclusive", ""]
    assert float(rows[2]["exposed_change_ns"]) == pytest.approx(20e6)


def test_compare_needs_two_sides(run):
    status, _, err = run("compare", "base.json")
    assert status == 2
    assert "nothing to compare" in err


def test_the_assertion_for_pytest():
    assert assert_no_regression("base.json", "pass.json").verdict == "pass"
    assert_no_regression("base.json", "inconclusive.json", on_inconclusive="pass")
    with pytest.raises(AssertionError, match=r"(?s)fell by 20.0 points.*all_reduce grads: \+20"):
        assert_no_regression("base.json", "regression.json")
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_no_regression("base.json", "inconclusive.json")
    with pytest.raises(InputError, match="differ in link"):
        assert_no_regression("base.json", "other-link.json")
