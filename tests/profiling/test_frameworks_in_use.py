"""A framework is in use if its engine exists or its code runs, and not because it was imported."""

import gc
from importlib import import_module

import pytest

from overlaptrace.profiling.in_job.frameworks import frameworks_in_use


def module(name, source):
    names = {"__name__": name}
    exec(source, names)
    return names


def test_a_class_counts_once_it_or_a_subclass_has_an_instance():
    engine = module("deepspeed.runtime.engine", "class DeepSpeedEngine: pass")["DeepSpeedEngine"]
    assert "deepspeed" not in frameworks_in_use()
    held = type("PipelineEngine", (engine,), {})()
    assert "deepspeed" in frameworks_in_use()
    del held


def test_a_class_of_the_same_name_in_another_package_does_not_count():
    held = module("vllm_like.state", "class GroupCoordinator: pass")["GroupCoordinator"]()
    assert not {"vllm", "sglang"} & set(frameworks_in_use())
    del held


def test_a_job_that_froze_its_objects_is_known_by_its_stack():
    source = "class DeepSpeedEngine:\n def step(self, hook): return hook()"
    engine = module("deepspeed.runtime.engine", source)["DeepSpeedEngine"]()
    gc.freeze()
    assert engine.step(frameworks_in_use) == ("deepspeed",)


def test_an_object_whose_class_has_no_hash_is_passed_over():
    held = type("Meta", (type,), {"__hash__": None})("Odd", (), {})()
    assert "megatron" not in frameworks_in_use()
    del held


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "package", "name"),
    [
        ("ddp", "torch.nn.parallel", "DistributedDataParallel"),
        ("fsdp1", "torch.distributed.fsdp", "FullyShardedDataParallel"),
        ("fsdp2", "torch.distributed.fsdp", "FSDPModule"),
        ("pipelining", "torch.distributed.pipelining", "Schedule1F1B"),
    ],
)
def test_torchs_own_classes_are_known(framework, package, name):
    wrapper = getattr(import_module(package), name)
    gc.freeze()  # Hides what other tests have left.
    held = object.__new__(wrapper)
    assert frameworks_in_use() == (framework,)
    del held
