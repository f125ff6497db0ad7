"""Streams, events and collectives that behave alike on CUDA/NCCL and on CPU/gloo."""

from reference_workloads.definition import Workload, setting
from reference_workloads.runtime.autograd import differentiable_task
from reference_workloads.runtime.collectives import Communicator, Traffic
from reference_workloads.runtime.delays import random_delays
from reference_workloads.runtime.ranges import label
from reference_workloads.runtime.runtime import Runtime
from reference_workloads.runtime.streams import Event, Handle, MissingWaitError, Occupancy, Stream

__all__ = [
    "Communicator",
    "Event",
    "Handle",
    "MissingWaitError",
    "Occupancy",
    "Runtime",
    "Stream",
    "Traffic",
    "Workload",
    "differentiable_task",
    "label",
    "random_delays",
    "setting",
]
