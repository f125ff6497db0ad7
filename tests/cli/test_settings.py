import json
import shlex

import pytest

from overlaptrace import InputError
from overlaptrace.settings import load_settings, override
from overlaptrace.support.units import time_ns
from tests.traces import GEMM, Builder, cli


def test_the_nearest_file_wins_and_flags_win_over_it(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.overlaptrace]\njobs = 3\n")
    inner = tmp_path / "inner"
    inner.mkdir()
    (inner / "pyproject.toml").write_text("[project]\ndependencies = ['overlaptrace']\n")
    monkeypatch.chdir(inner)
    assert load_settings().jobs == 3
    (inner / "overlaptrace.toml").write_text("jobs = 5\r\n", encoding="utf-16")
    assert load_settings().jobs == 5
    assert override(load_settings(), jobs=7, nsys=None).jobs == 7


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("step-marker = 'x'", "Did you mean 'step_marker'"),
        ("[limits]\nmax_nest = 9", "Did you mean 'limits.max_nesting'"),
        ("[[rules]]\npatern = 'x'", "Did you mean 'rules.pattern'"),
        ("[[rules]]\npattern = 'x'\ncollective = 'allreduce'", "Did you mean 'all_reduce'"),
        ("[[rules]]\npattern = '('", "not a regular expression"),
        ("jobs = 0", ">= 1 in `jobs`"),
        ("jobs = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, said):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(InputError, match=f"my.toml.*{said}"):
        load_settings(tmp_path / "my.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_as_editors_save_them(tmp_path, encoding):
    text = "# Größe\r\n[gate]\r\ntime_floor = '20\xa0µs'\r\nmax_exposed = '3\xa0ms'\r\n"
    (tmp_path / "my.toml").write_bytes(text.encode(encoding))
    gate = load_settings(tmp_path / "my.toml").gate
    assert (time_ns(gate.time_floor), time_ns(gate.max_exposed)) == (20_000, 3_000_000)


def test_a_findings_command_reads_the_trace_as_explain_did(tmp_path):
    (tmp_path / "my rules.toml").write_text(
        '[[rules]]\npattern = "my_gather"\ncollective = "all_gather"'
    )
    builder = Builder().step(1, -10, 0).kernel("my_gather", 0, 200, stream=20, launch=-8)
    builder.wait(7, on=20).kernel(GEMM, 202, 700, launch=-5)
    given = [builder.write(tmp_path / "t.json"), "--config", tmp_path / "my rules.toml"]
    explained = cli("explain", *given, "--format", "json")
    finding = json.loads(explained.stdout)["findings"][0]
    predicted = cli(*shlex.split(finding["command"])[1:], "--format", "json")
    assert json.loads(predicted.stdout)["gain_ns"] == finding["predicted_gain_ns"] > 0
