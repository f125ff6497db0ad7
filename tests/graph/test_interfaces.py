"""The command, its formats, and the Python API."""

import csv
import io
import json
import re
import shlex

import pytest

import overlaptrace
from overlaptrace import InputError
from tests.graph.programs import (
    IN_PROCESS,
    MB,
    badly_ordered,
    gain,
    graph_of,
    kernel,
    late,
    ms,
    reducing,
)
from tests.traces import Builder, cli

pytestmark = pytest.mark.slow

HOSTILE = "=<img src=x onerror=1>|[red]\x1b[2J"


def hostile(host, world):
    with host.range(HOSTILE):
        kernel(host, "work", 5)
    world.collective("all_reduce", MB)


class TestCommand:
    @staticmethod
    def predict(*arguments, code=0):
        done = cli("predict", "--jobs", 1, *arguments)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout if code == 0 else done.stderr

    def test_the_table(self, folder_of):
        text = self.predict(folder_of(late))
        assert "By kind: compute 48 %, transfer 32 %, host 20 %." in text
        assert "By rank: rank 1 " in text
        assert "20 % of the unchanged path is host time copied from the trace." in text
        assert "Predicted" not in text

    def test_a_bound_is_marked(self, folder_of):
        text = self.predict(folder_of(reducing), "--hide", "all_reduce", "--format", "markdown")
        assert "gains ≤ 2.0" in text
        assert "Critical path after the change" in text
        assert "No prediction has been checked against a rerun on GPUs." in text

    def test_json_and_a_path_after_the_optional_rank(self, folder_of):
        words = ["--fix-straggler", folder_of(late), "--link", "2x", "--format", "json"]
        result = json.loads(self.predict(*words))
        assert result["changes"] == ["--fix-straggler", "--link 2x"]
        times = [result[f"{key}_step_ns"] for key in ("measured", "replayed", "predicted")]
        assert [*times, result["gain_ns"]] == [ms(25), ms(25), ms(16), ms(9)]
        assert result["gain_range_ns"] == [ms(9 * 0.92), ms(9 * 1.08)]
        assert (result["base_step_ns"], result["scaling"]) == (result["replayed_step_ns"], [])
        assert result["copied_host_pct"] == pytest.approx(20, abs=0.5)
        assert (result["schema_version"], result["warnings"]) == (1, [])
        assert result["critical_path"][0]["name"] == "produce"

    def test_csv_and_each_move_keeps_its_side(self, folder_of):
        moves = "--move beside --before produce --move unrelated --after produce --format csv"
        text = self.predict(folder_of(badly_ordered), *moves.split())
        lines = list(csv.DictReader(io.StringIO(text)))
        # `beside` no longer runs beside the all-reduce, and so takes 3 / 1.19 ms.
        gain_ms = 26 - (3 / 1.19 + 10 + 8 + 2)
        assert all(int(line["gain_ns"]) == ms(gain_ms) for line in lines)
        for replay, step_ms in (("unchanged", 26), ("predicted", 26 - gain_ms)):
            own = [int(line["time_ns"]) for line in lines if line["replay"] == replay]
            assert sum(own) == ms(step_ms)

    @pytest.mark.parametrize(
        ("output_format", "raw"), [("table", "\x1b[2J"), ("markdown", " <img"), ("csv", ",=<")]
    )
    def test_a_traces_text_stays_text(self, folder_of, output_format, raw):
        text = self.predict(folder_of(hostile), "--all", "--format", output_format)
        assert "onerror" in text
        assert raw not in text

    @pytest.mark.parametrize(
        ("words", "message"),
        [
            ("--scale prodcue=2", "The nearest are 'produce'"),
            ("--move produce --after consume", "makes a cycle"),
            ("--move produce", "one --after or one --before"),
            ("--fix-straggler=-1", "takes a rank's number"),
            ("--link 2x --link 4x", "--link 2x and --link 4x give one thing two values"),
            ("--host 2x --host 4x", "--host 2x and --host 4x give one thing two values"),
            ("--unprofiled-step 20", "not a time with a unit"),
        ],
    )
    def test_a_change_that_cannot_be_made_exits_2(self, folder_of, words, message):
        errors = self.predict(folder_of(reducing), *words.split(), code=2)
        assert message in " ".join(errors.split())

    def test_several_sizes_in_each_format(self, folder_of):
        """The all-reduce of 8 ms takes 1.5 times as long among 4 ranks, and 1.75 among 8."""
        words = [folder_of(reducing), "--world-size", "8", "--world-size", "4,8"]
        result = json.loads(self.predict(*words, "--format", "json"))
        steps = {each["world_size"]: each["step_ns"] for each in result["scaling"]}
        assert steps == {2: ms(20), 4: ms(24), 8: ms(26)}
        efficiencies = [each["efficiency_pct"] for each in result["scaling"]]
        assert efficiencies == pytest.approx([100, 100 * 20 / 24, 100 * 20 / 26], abs=0.3)
        assert re.search(r"^ +8 +26\.\d ms .* 77 %$", self.predict(*words), re.MULTILINE)
        lines = csv.DictReader(io.StringIO(self.predict(*words, "--format", "csv")))
        sizes = [line for line in lines if line["replay"] == "scaling"]
        assert {int(own["world_size"]): int(own["predicted_step_ns"]) for own in sizes} == steps

    def test_a_trace_that_cannot_be_replayed_exits_2(self, tmp_path):
        trace = Builder().kernel("first", 0, 1000).kernel("second", 5000, 9000)
        assert "cannot be replayed" in self.predict(trace.write(tmp_path / "t.json"), code=2)

    def test_the_changes_that_it_names_can_be_typed_again(self, folder_of):
        changes = {"scale": {"layer # & rank:1": 0.5}, "link": "3GB/s", "host": 2}
        result = overlaptrace.predict(folder_of(late), settings=IN_PROCESS, **changes)
        words = shlex.split(" ".join(result.changes))
        again = json.loads(self.predict(folder_of(late), *words, "--format", "json"))
        assert again["gain_ns"] == result.gain_ns == ms(10, within=0.2)


def test_one_graph_takes_many_changes_and_needs_no_file(folder_of, tmp_path):
    for file in folder_of(late).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    graph = graph_of(tmp_path)
    for file in tmp_path.iterdir():
        file.unlink()
    before = overlaptrace.predict(graph, link="2x")
    assert gain(graph, hide="all_reduce", fix_straggler=1, move="beside", before="produce") == ms(4)
    with pytest.raises(InputError, match="cycle"):
        gain(graph, move="produce", after="consume")
    assert overlaptrace.predict(graph, link="2x") == before


def test_paths_a_loaded_trace_and_a_graph_agree(folder_of):
    trace = overlaptrace.load(folder_of(late), settings=IN_PROCESS)
    results = [
        overlaptrace.predict(source, link="2x", settings=IN_PROCESS)
        for source in (folder_of(late), trace, overlaptrace.load_graph(trace))
    ]
    assert results[0] == results[1] == results[2]


def test_misuse(traced, folder_of):
    with pytest.raises(TypeError, match="fix_straggler"):
        overlaptrace.predict(traced(late), fix_stragler=1)
    with pytest.raises(InputError, match="a graph is complete"):
        overlaptrace.predict(traced(late), folder_of(late))


def test_frames(traced):
    result = overlaptrace.predict(traced(reducing), link="4x")
    assert result.to_polars()["time_ns"].sum() == ms(20)
    assert result.to_pandas("predicted_critical_path")["time_ns"].sum() == ms(15)
    with pytest.raises(ValueError, match="critical_path"):
        result.to_polars("path")


def test_a_notebook_shows_the_answer_and_no_markup_from_the_trace(traced):
    html = overlaptrace.predict(traced(hostile), scale={HOSTILE: 0.5})._repr_html_()
    assert "gains 2.50 ms" in html
    assert "predicted_critical_path" in html
    assert "&lt;img" in html
    assert "<img" not in html
