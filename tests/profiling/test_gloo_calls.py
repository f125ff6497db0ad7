import json
from collections import Counter

import pytest

from tests.conftest import ROOT
from tests.profiling.commands import both_ranks

pytestmark = [pytest.mark.slow, pytest.mark.real_torch]


def test_every_gloo_call_names_its_group_and_peer(cli, tmp_path):
    job = both_ranks(ROOT / "tests/profiling/parallel_job.py")
    code, _, err = cli("record", "--skip", 3, "--steps", 1, "--out", "run", "--", *job)
    assert code == 0, err

    trace = json.loads((tmp_path / "run/launch-0/rank-1.json").read_text())
    groups = {each["pg_name"]: each for each in trace["distributedInfo"]["pg_config"]}
    events = [each for each in trace["traceEvents"] if "dur" in each]
    calls = Counter()
    for operator in (each for each in events if each["name"].startswith("c10d::")):
        [inner] = [
            each["name"]
            for each in events
            if each["name"].startswith("overlaptrace:call ")
            and each["tid"] == operator["tid"]
            and 0 <= each["ts"] - operator["ts"] <= operator["dur"]
        ]
        fields = dict(word.split("=") for word in inner.split()[1:])
        group = groups[fields["group"]]
        assert int(fields["group_size"]) == len(group["ranks"])
        calls[group["pg_desc"], operator["name"], fields.get("peer")] += 1
    assert calls == {
        ("ddp", "c10d::allreduce_", None): 1,
        ("fsdp", "c10d::_allgather_base_", None): 1,
        ("fsdp", "c10d::_reduce_scatter_base_", None): 1,
        ("mesh_tp", "c10d::allreduce_", None): 1,
        ("pipeline", "c10d::recv_", "0"): 2,
        ("pipeline", "c10d::send", "0"): 2,
        ("alone", "c10d::allreduce_", None): 1,
    }
