"""Every knob of a remedy has a definition, and the check refuses a knob that is no use."""

import pytest
from packaging.version import Version

from overlaptrace.analysis.findings.frameworks import remedies
from tests.knobs.check import installed, report
from tests.knobs.lookup import Source, as_list, parsed
from tests.knobs.words import Package, definitions, knobs_in, knobs_outside_backticks

LISTED = definitions()
REMEDIES = [each for own in remedies().values() for each in own]
NAMED = {
    (word, each.framework) for each in REMEDIES for word in knobs_in(each.text, LISTED.unchecked)
}
FILES = {
    "args.py": b"""
REMOVED_FLAGS = {"--old": "use --new"}
def add(parser):
    parser.add_argument("--new", "-n", default=False, help="Replaces the deprecated --gone.")
    parser.add_argument("--mode", choices=["fast", "slow"])
    parser.add_argument("--warns", action=DeprecatedAction)
    parser.add_argument("--eager", default=True)
    flags_of(Config, exclude=["stages"])
# PARTITION is no longer read.
os.getenv("PARTITION_LIST")
""",
    "config.py": b"""
class Config:
    old: bool = False
    hidden: A[bool, Arg(no_cli=True)] = False
    stages: int = 1
    max_bs_decode: int = 8
    overlap: bool = False
    fuse: bool = RuntimeDefault()
    size: int = Field(5, alias="stage3_size")
    def wrap(self, model, cap=25, *, prefetch: bool = True): ...
""",
}
SOURCE = Source(FILES.get, ["args.py: REMOVED_FLAGS", "args.py: exclude"])


def test_every_knob_of_a_remedy_is_listed_for_its_framework():
    assert {each for each in NAMED if not LISTED.has(*each)} == set()


def test_no_knob_stands_outside_backticks():
    assert [each.text for each in REMEDIES if each.text.count("`") % 2] == []
    assert [word for each in REMEDIES for word in knobs_outside_backticks(each.text)] == []


def test_nothing_is_listed_that_no_remedy_names():
    for package in LISTED.packages.values():
        own = {word for word, of in NAMED if not package.frameworks or of in package.frameworks}
        assert set(package.knobs) - own == set()
    texts = " ".join(each.text for each in REMEDIES)
    assert [span for span in LISTED.unchecked if f"`{span}`" not in texts] == []


def test_a_knobs_first_definition_bears_its_name():
    for package in LISTED.packages.values():
        for knob, where in (package.knobs | package.faults).items():
            first = parsed(as_list(where)[0])
            names = {first["text"], first["value"], first["default"], first["name"]}
            names |= set((first["name"] or "").split("."))
            field = knob.removeprefix("--").replace("-", "_").rpartition(".")[2]
            assert names & {knob, repr(knob), field}, knob


def test_words():
    text = 'Pass `--a-b $size`, `model.no_sync()` and `f(x.y_z=True, m="re-do")`, and `.item()`.'
    assert knobs_in(text, [".item()"]) == ["--a-b", "no_sync", "f", "x.y_z", "m", "re-do"]
    text = "Set `a_b` to $bucket_mb, or cap_mb, --flag, NCCL_X or gc.freeze. Then stop."
    assert knobs_outside_backticks(text) == ["cap_mb", "--flag,", "NCCL_X", "gc.freeze"]


@pytest.mark.parametrize(
    ("knob", "where"),
    [
        ("--new", "args.py: --new"),
        ("fast", "args.py: --mode takes fast"),
        ("--overlap", "config.py: Config.overlap"),
        ("stage3_size", "config.py: Config.stage3_size"),
        ("cap", "config.py: Config.wrap.cap = 25"),
        ("prefetch", "config.py: Config.wrap.prefetch = True"),
        ("PARTITION_LIST", "args.py: 'PARTITION_LIST'"),
    ],
)
def test_a_knob_that_is_defined_passes(knob, where):
    assert SOURCE.fault(knob, where) is None


@pytest.mark.parametrize(
    ("knob", "where", "fault"),
    [
        ("--old", "config.py: Config.old", "lists it in REMOVED_FLAGS"),
        ("--old", "args.py: --old", "adds no flag"),
        ("--gone", "args.py: --gone", "adds no flag"),
        ("--warns", "args.py: --warns", "only as a deprecated"),
        ("--hidden", "config.py: Config.hidden", "has no flag"),
        ("--stages", "config.py: Config.stages", "lists it in exclude"),
        ("--max-bs", "config.py: Config.max_bs", "does not define"),
        ("fuse", "config.py: Config.fuse", "is RuntimeDefault(), not False"),
        ("--eager", "args.py: --eager", "is True, not False"),
        ("prefetch", "config.py: Config.wrap.prefetch", "is True, not False"),
        ("cap", "config.py: Config.wrap.cap = 50", "is 25, not 50"),
        ("auto", "args.py: --mode takes auto", "does not take"),
        ("PARTITION", "args.py: 'PARTITION'", "has no string"),
        ("--new", ["args.py: --new", "moved.py: Config"], "there is no moved.py"),
    ],
)
def test_a_knob_that_is_gone_or_on_by_default_is_refused(knob, where, fault):
    assert fault in SOURCE.fault(knob, where)


def test_a_list_of_removed_flags_that_has_moved_does_not_let_them_pass():
    source = Source(FILES.get, ["config.py: REMOVED_FLAGS"])
    assert "no longer has REMOVED_FLAGS" in source.fault("--old", "config.py: Config.old")


@pytest.mark.parametrize(
    ("knobs", "faults", "version", "wrong"),
    [
        ({"--new": "args.py: --new"}, {"--gone": "args.py: --gone"}, "1.10", 0),
        ({"--gone": "args.py: --gone"}, {}, "1.2", 1),
        ({}, {"--new": "args.py: --new"}, "1.2", 1),
        ({}, {}, "1.1", 1),
    ],
)
def test_the_command_counts_what_is_wrong(knobs, faults, version, wrong):
    package = Package(checked="1.2", knobs=knobs, faults=faults)
    assert report("made-up", package, Version(version), FILES.get) == wrong


@pytest.mark.slow
def test_torchs_knobs_are_in_the_release_that_was_checked():
    package = LISTED.packages["torch"]
    version, read = installed("torch")
    if version != Version(package.checked):
        pytest.skip(f"torch {version} is installed, and not {package.checked}")
    assert report("torch", package, version, read) == 0
