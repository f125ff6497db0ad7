"""`record --stacks`."""

import polars as pl
import pytest
from torch import nn

import overlaptrace
from overlaptrace.profiling.in_job.profilers.module_paths import module_paths
from tests.conftest import ROOT
from tests.profiling.commands import both_ranks, manifest

JOB = ROOT / "tests/profiling/stacks_job.py"


def line(tag):
    [number] = [n for n, text in enumerate(JOB.read_text().splitlines(), 1) if text.endswith(tag)]
    return f"stacks_job.py:{number}"


@pytest.mark.slow
@pytest.mark.real_torch
def test_a_live_recording_leads_from_a_collective_to_its_module_and_line(cli, tmp_path):
    job = both_ranks(JOB)
    code, _, err = cli("record", "--stacks", "--skip", 3, "--steps", 2, "--out", "run", "--", *job)
    assert code == 0, err
    assert "with the profiler and stacks" in err
    assert manifest(tmp_path / "run")["settings"]["stacks"] is True

    trace = overlaptrace.load(tmp_path / "run")
    rows = trace.intervals
    assert set(rows.filter(kind="comm").select("collective", "module", "source").rows()) == {
        ("all_gather", "layers.1.mlp", line("# gather")),
        ("reduce", "layers.1.mlp", line("# own backward")),
        # DDP's one bucket is full once the first layer has its gradients.
        ("all_reduce", "layers.0.mlp.up", line("# linear")),
    }
    assert set(rows.filter(name="aten::is_nonzero")["source"]) == {line("# conversion")}
    backward = rows.filter(pl.col("name") == "aten::mm", phase="backward")
    assert set(backward["module"]) == {f"layers.{at}.mlp.up" for at in range(3)}
    # The main thread's line must not be given to another's work.
    assert set(rows.filter(name="aten::eye")["source"]) <= {line("# other thread"), None}

    [exposed] = [
        each for each in overlaptrace.explain(trace).by_source if "gather" in each.collective
    ]
    assert (exposed.module, exposed.source) == ("layers.1.mlp", line("# gather"))


def test_nsight_cannot_record_stacks(tmp_path):
    with (
        pytest.raises(overlaptrace.InputError, match="only by the torch profiler"),
        overlaptrace.capture(tmp_path, profiler="nsight", stacks=True),
    ):
        pass


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


class Generator(Holder):
    pass


class Critic(Holder):
    pass


def paths(*modules):
    found = module_paths({id(each): type(each).__name__ for each in modules})
    return [found[id(each)] for each in modules]


def test_a_path_leaves_out_wrappers():
    inner = nn.ReLU()
    model = Generator(blocks=nn.ModuleList([Holder(_checkpoint_wrapped_module=Holder(act=inner))]))
    wrapper = Holder(_orig_mod=Holder(module=model))
    assert paths(wrapper, model, inner) == ["Generator", "Generator", "blocks.0.act"]


def test_a_path_that_would_be_unclear_begins_with_its_models_class():
    one, other = Generator(head=nn.ReLU(), noise=nn.ReLU()), Critic(head=nn.ReLU())
    plain = nn.Sequential(nn.ReLU())
    assert paths(one.head, one.noise, other.head, plain[0], nn.MSELoss()) == [
        *("Generator.head", "noise", "Critic.head", "Sequential.0", "MSELoss")
    ]


def test_a_module_that_is_gone_keeps_its_class():
    model = Generator(act=nn.ReLU())
    assert module_paths({id(model.act): "Dropout", 1: "Loss"}) == {
        id(model.act): "Dropout",
        1: "Loss",
    }
