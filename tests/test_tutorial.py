"""The tutorial's commands, run as written, print what the tutorial shows."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.profiling.commands import finish, started
from tests.test_docs import blocks

INCONCLUSIVE = 3


def words(text):
    """The words in order, without the figures and units that differ from run to run."""
    return re.findall(r"(?<![\w#])[A-Za-z]{3,}(?![\w…])", text)


def holds(shown, printed):
    remaining = iter(words(printed))
    return all(word in remaining for word in words(shown))


@pytest.mark.slow
@pytest.mark.alone
def test_the_tutorial(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    text = "".join(blocks(ROOT / "docs/tutorial.md", "console")).replace("\\\n", " ")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    statuses = []
    for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        with started("sh", "-c", command, cwd=tmp_path, env={"PATH": path}) as process:
            done = finish(process)
        # How sure the gate can be depends on the machine's noise, as the tutorial says.
        shown = re.sub(r"improved|Overlap fell.*", "", shown, flags=re.DOTALL)
        if done.returncode == INCONCLUSIVE:
            shown = "INCONCLUSIVE"
        assert holds(shown, done.stdout + done.stderr), f"{command}\n{done.stdout}{done.stderr}"
        statuses.append(done.returncode)
    *others, fixed, undone, report = statuses
    assert [*others, report] == [0] * 6
    assert fixed in (0, INCONCLUSIVE)
    assert undone in (1, INCONCLUSIVE)
    assert (tmp_path / "runs/before.html").stat().st_size > 10_000
