"""Tells in which phase of a training step each row was launched."""

import re

import polars as pl

from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import IS_COMPUTE, IS_POINT_TO_POINT
from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.tables.training.marks import AUTOGRAD_NODE, around, by_name, inside, named

_FORWARD, _BACKWARD, _OPTIMIZER = pl.lit("forward"), pl.lit("backward"), pl.lit("optimizer")
_PHASE = pl.col("phase")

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


def phases(rows: pl.DataFrame, ranges: pl.DataFrame, main_thread: int | None) -> pl.DataFrame:
    """For each row its `phase`, and `in_autograd`: whether autograd's engine launched it."""
    autograd = named(ranges, _AUTOGRAD)
    # An operator's name says what it computes, and a compiled one's lists all that was fused.
    marks = ranges.filter(~pl.col("operator"))
    marks = marks.with_columns(phase=by_name(marks["name"], phase_of_name)).drop_nulls("phase")
    backward = marks.filter(phase="backward")
    rows = rows.with_row_index("row").with_columns(in_autograd=inside(autograd, rows))
    threads = _autograd_threads(rows, backward.filter(thread=main_thread or -1), main_thread)
    rows = rows.with_columns(
        pl.col("in_autograd") | pl.col("thread").is_in(threads).fill_null(False)
    )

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
        *("row", "launch_ns", "thread", "step", "kind", "category", "collective"),
        *("phase", "range_end_ns", "loads"),
    ).drop_nulls("launch_ns")
    timed = _without_closures(timed.sort("launch_ns", "row"))
    if "optimizer" not in marks["phase"] and "backward" in timed.filter(IS_COMPUTE)["phase"]:
        by_kernel = pl.when(pl.col("category") == "optimizer").then(_OPTIMIZER)
        timed = timed.with_columns(_PHASE.fill_null(by_kernel))
    timed = _with_transfers(_with_unnamed_forward(timed, main_thread))
    found = pl.Series("phase", dtype=pl.String).clear(rows.height)
    return rows.select("in_autograd", found.scatter(timed["row"], timed["phase"]))


def _autograd_threads(
    rows: pl.DataFrame, main_backward: pl.DataFrame, main_thread: int | None
) -> list[int]:
    """On a GPU, autograd launches from a thread of its own while the main thread waits.

    A data loader's thread launches too, but at all times, and no kernel of a backward pass.
    """
    if main_thread is None or main_thread not in rows["thread"]:
        return []
    others = rows.filter(pl.col("thread") != main_thread).drop_nulls("launch_ns")
    enqueues = others["launch_ns"].to_numpy()
    during = Spans.of_rows(main_backward).covered(enqueues, enqueues + 1)
    threads = (
        others.with_columns(during=pl.Series(during))
        .group_by("thread")
        .agg(
            is_autograd=pl.col("in_autograd").any()
            | (pl.col("during").mean() >= _NEARLY_ALL)
            | NAME.unique().str.contains(_BACKWARD_KERNEL).any()
        )
    )
    return threads.filter("is_autograd")["thread"].to_list()


def _without_closures(rows: pl.DataFrame) -> pl.DataFrame:
    """`optimizer.step(closure)` runs both passes inside its range. Only what follows is its own."""
    backward = pl.when(_PHASE == "backward").then("launch_ns").backward_fill()
    in_closure = (_PHASE == "optimizer") & (backward < pl.col("range_end_ns"))
    return rows.with_columns(phase=pl.when(in_closure).then(None).otherwise(_PHASE))


def _with_unnamed_forward(rows: pl.DataFrame, main_thread: int | None) -> pl.DataFrame:
    """The forward pass runs from the model's first kernel to a backward pass of the same step."""
    on_main = (pl.col("thread") == main_thread) if main_thread is not None else pl.lit(False)
    unnamed = _PHASE.is_null() & on_main & ~pl.col("loads")
    begins = pl.when(unnamed & pl.col("category").is_in(_MODEL_CATEGORIES)).then(_FORWARD)
    before = _PHASE.fill_null(begins).forward_fill().over("step")
    after = pl.when(IS_COMPUTE & (_PHASE != "forward")).then(_PHASE).backward_fill().over("step")
    is_forward = unnamed & ~IS_POINT_TO_POINT & (before == "forward") & (after == "backward")
    return rows.with_columns(phase=pl.when(is_forward).then(_FORWARD).otherwise(_PHASE))


def _with_transfers(rows: pl.DataFrame) -> pl.DataFrame:
    """A send belongs to the pass that made its data, and a receive to the pass that uses it."""
    passes = pl.when(IS_COMPUTE).then(_PHASE)
    collective = pl.col("collective")
    beside = (
        pl.when(collective == "send")
        .then(passes.forward_fill().over("step"))
        .when(collective == "recv")
        .then(passes.backward_fill().over("step"))
    )
    return rows.with_columns(_PHASE.fill_null(beside.replace("optimizer", None)))
