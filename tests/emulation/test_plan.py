"""The options of --emulate, and the tables of times that the job is given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.links.forms import parse_link
from overlaptrace.profiling.emulation import describe, launcher_variables, plan_emulation
from overlaptrace.profiling.in_job.plan import CapturePlan
from tests.links import samples
from tests.traces import cli


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    CapturePlan(emulation=plan_emulation(96, 41, ["h100+ib400"])).write(scratch)
    return CapturePlan.read(scratch).emulation


@given(
    collective=st.sampled_from(["all_reduce", "all_gather", "all_to_all", "broadcast"]),
    doublings=st.floats(0, 37),
    members=st.sampled_from(
        [range(96), range(40, 48), range(40, 44), range(1, 96, 8), range(36, 48), range(2, 96, 3)]
    ),
)
def test_the_tables_give_the_link_models_time(plan, collective, doublings, members):
    size = int(2**doublings)
    expected = parse_link("h100+ib400").time_ns(collective, size, members)
    found = plan.link.nearest(members).time_ns(collective, size)
    assert found == pytest.approx(expected, rel=0.02)


def test_the_variables_are_torchruns_with_the_one_gpu_as_local_rank_0(plan):
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    assert [launcher_variables(plan)[name] for name in names] == ["41", "96", "0", "8", "5"]


def test_the_digest_follows_the_times_and_not_their_spelling():
    one, same, other, axis = (
        describe(plan_emulation(4, None, links)).link_digest
        for links in (["50GB/s"], ["400Gbps"], ["51GB/s"], ["50GB/s", "tp=h100"])
    )
    assert one == same
    assert len({one, other, axis}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--emulate 8", "--emulate needs the link between the ranks"),
        ("--emulate 8 --link tp=h100", "for the groups that are on no axis"),
        ("--link h100", "--link needs --emulate N"),
        ("--emulate-rank 1", "--emulate-rank needs --emulate N"),
        ("--emulate 1 --link h100", "--emulate 1: expected from 2"),
        ("--emulate 8 --emulate-rank 8 --link h100", "expected a rank from 0 to 7"),
        ("--emulate 8 --link 2x", "is a factor on a recorded link"),
        ("--emulate 16 --link h100", "as in h100+ib400"),
        ("--emulate 8 --link h100 --link tq=1GB/s", "tq"),
        ("--emulate 8 --link h100 --ranks 1", "Choose it with --emulate-rank"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(tmp_path, options, message):
    done = cli("record", *options.split(), "--", "python", "train.py", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in done.stderr


def test_a_file_is_named_without_its_folder_and_a_guessed_network_is_noted(tmp_path):
    (tmp_path / "node.txt").write_text(samples.log(nodes=1, factor=1.75))
    plan = plan_emulation(16, 0, [str(tmp_path / "node.txt")])
    assert describe(plan).links == ["file node.txt"]
    assert "measured one node" in plan.link.network_note
