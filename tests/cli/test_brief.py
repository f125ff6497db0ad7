"""`--brief`: small whatever the input, true to the full result, and with a command that runs."""

import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

import overlaptrace
from overlaptrace.model.comparison import Comparison
from overlaptrace.model.results import STEP_KINDS
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.output.brief.next_command import Invocation
from overlaptrace.output.brief.summary import brief_of
from tests.conftest import ROOT
from tests.simulator import simulate
from tests.simulator.jobs.serving import Batch, Server, decodes
from tests.traces import ALL_REDUCE, GEMM, Builder, cli, simple

pytestmark = pytest.mark.slow

RECORDINGS = ROOT / "tests/fixtures/recordings"
BEFORE, AFTER = RECORDINGS / "tutorial-before", RECORDINGS / "tutorial-after"


def brief(*arguments, code=0, cwd="."):
    done = cli(*arguments, "--brief", cwd=cwd)
    assert done.returncode == code, done.stderr
    assert len(done.stdout.encode()) < 15_000
    return json.loads(done.stdout)


def followed(answer, cwd="."):
    """Runs each next command until one prints no brief, and returns their words."""
    commands = []
    while True:
        commands.append(words := shlex.split(answer["next"]["command"])[1:])
        assert len(commands) < 6
        done = cli(*words, cwd=cwd)
        assert done.returncode == 0, done.stderr
        if "--brief" not in words:
            return commands
        answer = json.loads(done.stdout)


def is_part_of(part, whole):
    if isinstance(part, dict):
        return all(is_part_of(own, whole[key]) for key, own in part.items())
    if isinstance(part, list):
        return all(any(is_part_of(own, each) for each in whole) for own in part)
    return part == whole


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["analyze", BEFORE], 0),
        (["explain", BEFORE], 0),
        (["predict", BEFORE, "--fix-straggler"], 0),
        (["compare", BEFORE, AFTER], 0),
        (["gate", AFTER, BEFORE], 1),
    ],
)
def test_it_has_the_keys_and_values_of_the_full_result(words, code):
    short, whole = brief(*words, code=code), json.loads(cli(*words, "--format", "json").stdout)
    warnings, left_out, _ = (short.pop(key) for key in ("warnings", "left_out", "next"))
    assert is_part_of(short, whole)
    assert {each["code"] for each in warnings} >= {each["code"] for each in whole["warnings"]}
    for key, rows in whole.items():
        if isinstance(rows, list) and key != "warnings":
            assert len(short.get(key, [])) + left_out.get(key, 0) == len(rows), key


def test_from_a_trace_to_a_proven_fix():
    commands = followed(brief("analyze", BEFORE))
    assert [words[0] for words in commands] == ["explain", "predict", "explain"]
    finding = brief("explain", BEFORE)["findings"][0]
    assert brief(*commands[1][:-1])["gain_ns"] == finding["predicted_gain_ns"] > 0
    verdict = brief("gate", BEFORE, AFTER)
    assert (verdict["checks"][0]["name"], verdict["checks"][0]["improved"]) == ("step_time", True)
    assert "step is shorter" in verdict["next"]["reason"]
    assert "no gain in step time is proven" in brief("gate", AFTER, AFTER)["next"]["reason"]


def test_an_inconclusive_verdict_leads_to_the_noise():
    unsure = replace(overlaptrace.gate(BEFORE, BEFORE), verdict="inconclusive")
    answer = json.loads(brief_of(unsure, Invocation([[BEFORE], [BEFORE]], skip_steps=1)))
    assert followed(answer) == [["calibrate", str(BEFORE), "--skip-steps", "1", "--format", "json"]]


def test_the_command_keeps_the_options_and_survives_a_shell(tmp_path):
    builder, name = Builder(), "-it's $(é) *.json"
    for at in (0, 1000):
        builder.range("my step", at, at + 1000).kernel(GEMM, at + 10, at + 995, launch=at + 1)
    builder.write(tmp_path / name)
    (tmp_path / "own.toml").write_text("jobs = 1")
    options = ["--step-marker", "^my step$", "--config", "own.toml", "--no-cache"]
    options += ["--unprofiled-step", "0.99ms"]
    answer = brief("explain", f"./{name}", *options, cwd=tmp_path)
    assert answer["findings"] == []
    path, what_if, _ = followed(answer, cwd=tmp_path)
    assert path == ["predict", f"./{name}", *options, "--brief"]
    assert brief(*what_if[:-1], cwd=tmp_path)["gain_ns"] == pytest.approx(985_000 / 2, rel=0.05)


def test_a_trace_that_cannot_be_replayed_is_not_sent_to_predict(tmp_path):
    path = Builder().kernel(GEMM, 0, 500).kernel(ALL_REDUCE, 0, 400).write(tmp_path / "t.json")
    assert followed(brief("explain", path)) == [["explain", str(path), "--all"]]


def test_a_saved_result_is_not_sent_to_explain_and_a_brief_is_not_one(tmp_path):
    saved, short = tmp_path / "saved.json", tmp_path / "brief.json"
    saved.write_text(cli("analyze", AFTER, "--format", "json").stdout)
    short.write_text(cli("analyze", AFTER, "--brief").stdout)
    assert followed(brief("gate", BEFORE, saved)) == [["analyze", str(saved)]]
    assert brief("gate", short, AFTER, code=2)["error"]["code"] == "wrong_format"


def test_a_command_too_long_to_print_is_run_from_a_script(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    paths = [Path(f"é'{rank}\udcff.json") for rank in range(10_000)]
    analysis = overlaptrace.analyze(simple().write(tmp_path / "t.json"))
    command = json.loads(brief_of(analysis, Invocation([paths])))["next"]["command"]
    (tmp_path / "overlaptrace").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "overlaptrace").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    said = subprocess.run(command, shell=True, env=variables, capture_output=True, check=True)
    assert os.fsdecode(said.stdout).splitlines() == ["explain", *map(str, paths), "--brief"]


def test_a_server_has_each_kind_of_step(tmp_path):
    simulate(Server(ranks=2, batches=(*decodes(3), Batch("prefill", 512)) * 2)).write(tmp_path)
    for command in ("analyze", "explain", "predict"):
        answer = brief(command, tmp_path)
        assert [own["source"]["step_kind"] for own in answer["kinds"]] == ["decode", "prefill"]
    assert followed(brief("explain", tmp_path))
    assert overlaptrace.explain(overlaptrace.load_graph(tmp_path)).kinds[1].summary.steps == 2


def swollen(value):
    """Every text is long and takes 12 bytes a letter in JSON, and every list has many rows."""
    if isinstance(value, str):
        return value + "\N{ROCKET}" * 2500
    if isinstance(value, list):
        return [swollen(each) for each in value[:2]] * 40
    fixed = ("verdict", "outcome", "kind")
    names = [name for name in getattr(value, "__struct_fields__", ()) if name not in fixed]
    return replace(value, **{n: swollen(getattr(value, n)) for n in names}) if names else value


@pytest.mark.parametrize("name", ["analyze", "explain", "predict", "gate", "compare"])
def test_it_is_under_15_kb_whatever_the_result_holds(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sources = (AFTER, BEFORE) if name in ("gate", "compare") else (BEFORE,)
    changes = {"link": 2} if name == "predict" else {}
    result = swollen(getattr(overlaptrace, name)(*sources, **changes))
    if not isinstance(result, Comparison):
        result = replace(result, kinds=[result] * (len(STEP_KINDS) + 1))
    result = replace(result, warnings=[TraceWarning(code, swollen("")) for code in Code])
    text = brief_of(result, Invocation([[Path("/".join(["a" * 200] * 19))]] * 81))
    assert len(text.encode()) < 15_000
    answer = json.loads(text)
    assert {"not_replayed", "emulated_ranks", "emulated_link"} <= {
        each["code"] for each in answer["warnings"]
    }
    assert name != "explain" or answer["findings"][0]["predicted_gain_ns"] > 0


def test_it_is_json_and_no_other_format():
    assert brief("analyze", AFTER, "--format", "json") == brief("analyze", AFTER)
    assert brief("analyze", AFTER, "--format", "csv", code=2)["error"]["code"] == "usage"
