"""With `--format json`, an error is one JSON object on standard output, with true fields."""

import ast
import json
import pickle
import re
import shlex
from typing import get_args

import pytest

from overlaptrace.support.errors import ErrorCode, InputError
from tests.conftest import ROOT
from tests.traces import ALL_REDUCE, GEMM, Builder, cli, simple


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("errors")
    simple().write(root / "good.json")
    simple(0, 2).write(root / "two.json")
    Builder().kernel(GEMM, 0, 500).kernel(ALL_REDUCE, 0, 400).write(root / "blind.json")
    (root / "notes.txt").write_text("hello")
    (root / "cut.json").write_text('{"schemaVersion": 1, "deviceProperties": [')
    (root / "bad.toml").write_text("[axes]\nmine = 'tq'")
    (root / "new.json").write_text('{"schema_version": 99}')
    (root / "empty").mkdir()
    return root


@pytest.mark.parametrize(
    ("line", "code", "file", "remedy"),
    [
        ("analyze nowhere", "not_found", "nowhere", "Check the path"),
        ("explain empty", "not_found", "empty", "trace"),
        ("analyze notes.txt", "wrong_format", "notes.txt", "trace"),
        ("analyze cut.json", "damaged", "cut.json", "again"),
        ("analyze new.json", "wrong_format", "new.json", "Upgrade"),
        ("analyze good.json two.json", "mixed_inputs", "two.json", "Remove the copy"),
        ("analyze good.json --config bad.toml", "bad_settings", "bad.toml", "setting"),
        ("analyze good.json --config absent.toml", "not_found", "absent.toml", "Check the path"),
        ("analyze good.json --bogus", "usage", None, "overlaptrace analyze --help"),
        ("analyze", "usage", None, "overlaptrace analyze --help"),
        ("analyse good.json", "usage", None, "overlaptrace --help"),
        ("predict good.json --link 0x", "usage", None, "--help"),
        ("predict good.json --link notes.txt", "usage", "notes.txt", "--help"),
        ("predict good.json --unprofiled-step 9s", "usage", None, "Check its unit"),
        ("predict good.json --hide nothing", "no_match", None, "selectors"),
        ("predict good.json --bucket-mb 1", "change_refused", "good.json", "another"),
        ("predict blind.json", "not_replayed", "blind.json", "CPU and CUDA activities"),
        ("predict good.json --html two.json", "would_overwrite", "two.json", "another"),
        ("gate good.json two.json", "not_judged", None, "--allow"),
        ("gate good.json nowhere --json /dev/stdout", "not_found", "nowhere", "Check"),
        ("gate good.json good.json --junit empty", "cannot_write", "empty", "Name a file"),
    ],
)
def test_code_file_and_remedy(folder, line, code, file, remedy):
    plain = cli(*shlex.split(line.removesuffix(" --json /dev/stdout")), cwd=folder)
    done = cli(*shlex.split(line), "--format", "json", cwd=folder)
    error = json.loads(done.stdout)["error"]
    assert (error["code"], error["file"], error["exit_code"]) == (code, file, 2)
    assert remedy in error["remedy"]
    assert error["message"] in done.stderr
    assert (plain.stdout, plain.stderr, plain.returncode) == ("", done.stderr, done.returncode)


@pytest.mark.parametrize(
    ("line", "is_json"),
    [
        ("--format json analyze nowhere", True),
        ("analyze --bogus --format=json", True),
        ("analyze --brief --jobs 0 nowhere", True),
        ("analyze --format json --format csv nowhere", False),
        ("analyze nowhere --step-marker --brief", False),
        ("record --steps 0 -- job --format json", False),
        ("record --delay 1 job --format json", False),
    ],
)
def test_only_our_own_flag_asks_for_json(folder, line, is_json):
    done = cli(*line.split(), cwd=folder)
    assert (done.returncode, bool(done.stdout)) == (2, is_json)


@pytest.mark.parametrize("flag", ["--format=json", "--brief"])
@pytest.mark.parametrize(("command", "key"), [("gate", "verdict"), ("compare", "candidates")])
def test_an_error_after_the_result_joins_it(folder, command, key, flag):
    done = cli(command, "good.json", "good.json", "--html", "notes.txt/a.html", flag, cwd=folder)
    answer = json.loads(done.stdout)
    assert answer[key]
    assert (done.returncode, answer["error"]["code"]) == (2, "cannot_write")
    assert answer["error"]["file"] == "notes.txt/a.html"


@pytest.mark.parametrize(
    ("error", "code", "exit_code"),
    [
        (ZeroDivisionError(), "internal", 2),
        (OSError(28, "No space left on device"), "system", 2),
        (KeyboardInterrupt(), "interrupted", 130),
    ],
)
def test_errors_that_nobody_raised_on_purpose(monkeypatch, error, code, exit_code):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("overlaptrace.api.analyze", fail)
    done = cli("analyze", ".", "--brief")
    assert (json.loads(done.stdout)["error"]["code"], done.returncode) == (code, exit_code)


def test_the_fields_survive_the_way_back_from_a_worker():
    error = pickle.loads(pickle.dumps(InputError.about("a", "damaged", "it is cut.", "Copy it.")))
    assert (error.code, error.file, error.remedy) == ("damaged", "a", "Copy it.")
    assert str(error) == "a: it is cut. Copy it."


def test_every_code_is_in_the_help_and_has_a_remedy():
    words = set(re.findall(r"\w+", cli("--help").stdout))
    assert set(get_args(ErrorCode)) <= words
    assert all(InputError("x", code=code).remedy for code in get_args(ErrorCode))


def test_an_error_about_a_file_names_its_code():
    """Without one it would be `usage`, which no reader or writer of files can mean."""
    folders = ("parsers", "runs", "tables", "regression", "output")
    calls = (
        (path, node)
        for folder in folders
        for path in (ROOT / "overlaptrace" / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "InputError"
    )
    assert [
        f"{path}:{call.lineno}" for path, call in calls if "code=" not in ast.unparse(call)
    ] == []


@pytest.mark.slow
def test_the_examples_in_the_help_of_predict_work(real_traces):
    text = cli("predict", "--help").stdout
    examples = re.findall(r"overlaptrace predict traces (.*)", text)
    assert len(examples) > 5
    for flags in examples:
        done = cli("predict", real_traces / "kineto/nanogpt_8_ranks", *shlex.split(flags))
        assert done.returncode == 0, done.stderr
