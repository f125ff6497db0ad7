"""Folder names of variants."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.profiling.experiments.sweeps import (
    combinations,
    fill_in,
    folder_names,
    read_sweeps,
)

TEXT = st.text(st.sampled_from("aA./-~ \n\\é"), min_size=1) | st.text(min_size=90, max_size=200)


def test_sweeps_multiply_and_name_their_folders():
    cases = [
        ("origin/main", values) for values in combinations(read_sweeps(["A=1,2", "B=x=y,0.5"]))
    ]
    assert folder_names(cases) == [
        "origin-main,A=1,B=x=y",
        "origin-main,A=1,B=0.5",
        "origin-main,A=2,B=x=y",
        "origin-main,A=2,B=0.5",
    ]


@pytest.mark.slow
@given(st.lists(TEXT, min_size=1, max_size=8, unique=True), st.booleans())
def test_different_variants_get_different_plain_names(texts, as_refs):
    names = folder_names([(text, {}) if as_refs else (None, {"X": text}) for text in texts])
    assert len({name.lower() for name in names}) == len(texts)
    assert all(re.fullmatch(r"[\w,+=@^][\w.,+=@^~-]{0,120}", name, re.ASCII) for name in names)


def test_a_value_is_filled_in_once_and_other_braces_stay():
    command = ["{A}{B}", '{"a": {A}}', "${HOME}", "{}"]
    assert fill_in(command, {"A": "{B}", "B": r"\1"}) == [r"{B}\1", '{"a": {B}}', "${HOME}", "{}"]
