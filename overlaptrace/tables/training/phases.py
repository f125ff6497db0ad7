"""Tells in which phase of a training step each row was launched."""

import re

import polars as pl

from overlaptrace.model.trace import IS_COMPUTE, IS_POINT_TO_POINT
from overlaptrace.parsers.host_ranges import NAME, surrounding
from overlaptrace.tables.batch import PROCESS, THREAD, processes_in
from overlaptrace.tables.training.marks import AUTOGRAD_NODE, around, by_name, inside, named

_FORWARD, _BACKWARD, _OPTIMIZER = pl.lit("forward"), pl.lit("backward"), pl.lit("optimizer")
_PHASE = pl.col("phase")
_ON_MAIN = pl.col("thread") == pl.col("main_thread")
_STEP = ("process", "step")

# What only autograd's engine runs. Older traces have only the last: a node's own name.
_AUTOGRAD = (
    rf"^({AUTOGRAD_NODE}|torch::autograd::(AccumulateGrad|GraphRoot))"
    r"|^torch\.distributed\.ddp\.reducer|^\w+Backward\d(,|$)"
)
_OPTIMIZER_STEP = "Optimizer.step#"
# A pipeline's actions: `PP:1F0` and `PP:0RECV_B3` in PyTorch, `attn(W)` in the papers' notation.
_ACTION = re.compile(r"^PP:\d+(?:SEND_|RECV_)?([FBIW])\d|\(([FBW])\)$")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NO_PHASE = re.compile(r"feed.?forward|zero.?grad", re.IGNORECASE)
_FORWARD_WORDS = {"forward", "fwd", "fprop"}
_BACKWARD_WORDS = {"backward", "bwd", "bprop", "backprop", "dgrad", "wgrad"}
_OPTIMIZER_WORDS = {"optimizer", "optimiser", "optim"}
_BACKWARD_KERNEL = r"(?i)backward|_bwd"
_MODEL_CATEGORIES = ["gemm", "convolution", "attention", "embedding", "norm"]
_NEARLY_ALL = 0.9


def phase_of_name(name: str) -> str | None:
    """The phase that a range's name states. One that states both passes states none."""
    if name.startswith((_OPTIMIZER_STEP, "DeepSpeedEngine.step")):
        return "optimizer"
    if action := _ACTION.search(name):
        return "forward" if "F" in action.groups() else "backward"
    words = {word.lower() for word in _WORD.findall(_NO_PHASE.sub(" ", name))}
    forward, backward = bool(words & _FORWARD_WORDS), bool(words & _BACKWARD_WORDS)
    if forward or backward:
        return None if forward and backward else "forward" if forward else "backward"
    return "optimizer" if words & _OPTIMIZER_WORDS and not _NO_PHASE.search(name) else None


def phases(rows: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """For each row its `phase`, and `in_autograd`: whether autograd's engine launched it."""
    autograd = named(ranges, _AUTOGRAD)
    # An operator's name says what it computes, and a compiled one's lists all that was fused.
    marks = ranges.filter(~pl.col("operator"))
    marks = marks.with_columns(phase=by_name(marks["name"], phase_of_name)).drop_nulls("phase")
    backward = marks.filter(phase="backward")
    rows = rows.with_row_index("row").with_columns(in_autograd=inside(autograd, rows))
    rows = rows.with_columns(pl.col("in_autograd") | _on_autograds_thread(rows, backward))

    # A forward range inside the backward pass is a recomputation. Only a real step, as from a
    # gradient hook, interrupts that pass.
    steps = marks.filter(NAME.str.starts_with(_OPTIMIZER_STEP))
    deciding = around(pl.concat([backward, steps, autograd.with_columns(phase=_BACKWARD)]), rows)
    other = around(marks.filter(_PHASE != "backward"), rows)
    is_backward = deciding["phase"].eq("backward").fill_null(rows["in_autograd"])
    rows = rows.with_columns(
        phase=pl.when(is_backward).then(_BACKWARD).otherwise(other["phase"]),
        range_end_ns=other["end_ns"],
        loads=inside(named(ranges, r"^enumerate\(DataLoader\)"), rows),
    )
    timed = rows.select(
        *("row", "process", "launch_ns", "step", "kind", "category", "collective"),
        *("phase", "range_end_ns", "loads"),
        on_main=_ON_MAIN.fill_null(False),
    ).drop_nulls("launch_ns")
    timed = _without_closures(timed.sort("process", "launch_ns", "row"))
    by_kernel = (
        (pl.col("category") == "optimizer")
        & ~PROCESS.is_in(processes_in(marks.filter(phase="optimizer")))
        & (IS_COMPUTE & (_PHASE == "backward")).any().over(PROCESS)
    )
    timed = timed.with_columns(_PHASE.fill_null(pl.when(by_kernel).then(_OPTIMIZER)))
    timed = _with_transfers(_with_unnamed_forward(timed))
    found = pl.Series("phase", dtype=pl.String).clear(rows.height)
    return rows.select("in_autograd", found.scatter(timed["row"], timed["phase"]))


def _on_autograds_thread(rows: pl.DataFrame, backward: pl.DataFrame) -> pl.Series:
    """On a GPU, autograd launches from a thread of its own while the main thread waits.

    A data loader's thread launches too, but at all times, and no kernel of a backward pass.
    """
    others = rows.filter(~_ON_MAIN & _ON_MAIN.any().over(PROCESS)).drop_nulls("launch_ns")
    during = surrounding(backward, *others["main_thread", "launch_ns", "process"]) >= 0
    says_so = NAME.is_in(named(others, _BACKWARD_KERNEL)["name"].unique().implode())
    threads = (
        others.with_columns(during=pl.Series(during), says_so=says_so)
        .group_by(THREAD)
        .agg(
            is_autograd=pl.col("in_autograd").any()
            | (pl.col("during").mean() >= _NEARLY_ALL)
            | pl.col("says_so").any()
        )
    )
    own = rows.select(THREAD).join(threads, on=THREAD, how="left", maintain_order="left")
    return own["is_autograd"].fill_null(False)


def _without_closures(rows: pl.DataFrame) -> pl.DataFrame:
    """`optimizer.step(closure)` runs both passes inside its range. Only what follows is its own."""
    backward = pl.when(_PHASE == "backward").then("launch_ns").backward_fill().over(PROCESS)
    in_closure = (_PHASE == "optimizer") & (backward < pl.col("range_end_ns"))
    return rows.with_columns(phase=pl.when(in_closure).then(None).otherwise(_PHASE))


def _with_unnamed_forward(rows: pl.DataFrame) -> pl.DataFrame:
    """The forward pass runs from the model's first kernel to a backward pass of the same step."""
    unnamed = _PHASE.is_null() & pl.col("on_main") & ~pl.col("loads")
    begins = pl.when(unnamed & pl.col("category").is_in(_MODEL_CATEGORIES)).then(_FORWARD)
    before = _PHASE.fill_null(begins).forward_fill().over(_STEP)
    after = pl.when(IS_COMPUTE & (_PHASE != "forward")).then(_PHASE).backward_fill().over(_STEP)
    is_forward = unnamed & ~IS_POINT_TO_POINT & (before == "forward") & (after == "backward")
    return rows.with_columns(phase=pl.when(is_forward).then(_FORWARD).otherwise(_PHASE))


def _with_transfers(rows: pl.DataFrame) -> pl.DataFrame:
    """A send belongs to the pass that made its data, and a receive to the pass that uses it."""
    passes = pl.when(IS_COMPUTE).then(_PHASE)
    collective = pl.col("collective")
    beside = (
        pl.when(collective == "send")
        .then(passes.forward_fill().over(_STEP))
        .when(collective == "recv")
        .then(passes.backward_fill().over(_STEP))
    )
    return rows.with_columns(_PHASE.fill_null(beside.replace("optimizer", None)))
