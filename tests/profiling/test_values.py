import pytest

from overlaptrace.profiling.options import read_ranks
from overlaptrace.profiling.workloads.values import apply_assignments, read_rate
from overlaptrace.support.errors import InputError

DEFAULTS = {"layers": 1, "rate": 0.5, "fused": False, "mode": "a", "cfg": {"fc1": {"splits": 4}}}


def test_values_take_the_type_of_their_default():
    given = ["layers=3", "rate=2", "fused=True", "mode=12", "cfg.fc1.splits=2", "cfg.fc2.way=ring"]
    settings = apply_assignments(DEFAULTS, given)
    cfg = {"fc1": {"splits": 2}, "fc2": {"way": "ring"}}
    assert settings == {"layers": 3, "rate": 2.0, "fused": True, "mode": "12", "cfg": cfg}
    assert type(settings["rate"]) is float
    assert DEFAULTS["cfg"] == {"fc1": {"splits": 4}}


def test_a_table_can_be_given_as_json():
    given = ['cfg={"a": [1]}', "cfg.b=true", "cfg.c=False"]
    assert apply_assignments(DEFAULTS, given)["cfg"] == {"a": [1], "b": True, "c": False}


def test_values_may_be_written_as_in_python_or_a_shell():
    settings = apply_assignments(DEFAULTS, ["layers=+1_024", "rate=.25", "fused=yes"])
    assert (settings["layers"], settings["rate"], settings["fused"]) == (1024, 0.25, True)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("layer=1", "Did you mean 'layers'.*layers, rate, fused, mode, cfg"),
        ("layers", "KEY=VALUE"),
        ("cfg..a=1", "KEY=VALUE"),
        ("layers=1.5", "whole number"),
        ("rate=nan", "finite"),
        ("fused=maybe", "true or false"),
        ("cfg=3", "JSON object"),
        ("cfg={a}", "JSON object"),
        ("cfg.x=1e999", "JSON value"),
        ("layers.a=1", "single value"),
    ],
)
def test_bad_assignments_say_what_was_expected(assignment, message):
    with pytest.raises(InputError, match=message):
        apply_assignments(DEFAULTS, [assignment])


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("200MB/s", 2e8),
        ("1.5 GB/s", 1.5e9),
        ("1MiB", 2**20),
        ("8Gbit/s", 1e9),
        ("2e8", 2e8),
        ("none", None),
    ],
)
def test_rates(text, rate):
    assert read_rate(text) == rate


@pytest.mark.parametrize("text", ["0", "-1", "fast", "1.2.3MB/s", "1e999", "1e308TB", "10mb/s", ""])
def test_bad_rates(text):
    with pytest.raises(InputError, match="--link"):
        read_rate(text)


def test_rank_lists():
    assert read_ranks("all") is None
    assert read_ranks("6,0, 4-6") == [0, 4, 5, 6]
    for text in ("", "3-1", "-1", "a", "0,", "0-9999999"):
        with pytest.raises(InputError, match="--ranks"):
            read_ranks(text)
