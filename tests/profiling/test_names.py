"""Folder names of variants, and what the manifest keeps of a command."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.profiling.experiments.sweeps import fill_in, folder_names, read_sweeps
from overlaptrace.profiling.provenance import without_secrets

TEXT = st.text(st.sampled_from("aA./-~ \n\\é"), min_size=1) | st.text(min_size=90, max_size=200)


def test_sweeps_multiply_and_name_their_folders():
    cases = [("origin/main", values) for values in read_sweeps(["A=1,2", "B=x=y,0.5"])]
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


@pytest.mark.parametrize(
    ("command", "stored"),
    [
        ("t.py --login=from-the-env", "t.py --login=***"),
        ("t.py --hf-token abc --api_key=def", "t.py --hf-token *** --api_key=***"),
        ("env WANDB_API_KEY=abc t.py", "env WANDB_API_KEY=*** t.py"),
        ("sh -c 't.py --password abc -v'", "sh -c 't.py --password *** -v'"),
        ("t.py https://me:abc@example.com/data", "t.py https://***@example.com/data"),
        ("t.py --max-tokens 512 --tokenizer gpt2 /home/me false", None),
    ],
)
def test_secrets_are_not_stored(command, stored):
    environment = {
        "MY_TOKEN": "from-the-env",
        "HOME": "/home/me",
        "TOKENIZERS_PARALLELISM": "false",
    }
    assert without_secrets(shlex.split(command), environment) == shlex.split(stored or command)
