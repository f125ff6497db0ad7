"""Fills the columns `module` and `source`, and the table `stacks`."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from overlaptrace.model.trace import STACKS, conform
from overlaptrace.parsers.host_ranges import NAME, surrounding
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import take
from overlaptrace.tables.batch import (
    RawBatch,
    of_process,
    process_bounds,
    processes_in,
    with_process,
)
from overlaptrace.tables.code.backward import backward_nodes
from overlaptrace.tables.code.frames import python_frames, sorted_frames
from overlaptrace.tables.code.fsdp import ROOT, fsdp_modules, fsdp_ranges

# A checkpoint's nodes are made inside another node, and checkpoints can be nested.
_DEEPEST_NODE = 4


def with_user_code(
    rows: pl.DataFrame, batch: RawBatch, main_threads: Sequence[int | None]
) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """The rows with `module` and `source`, and the stacks of each process that has any."""
    fsdp, frames = fsdp_ranges(batch.ranges), python_frames(batch)
    if fsdp.height:
        rows = rows.with_columns(module=fsdp_modules(fsdp, rows))
    if frames.is_empty():
        return rows, []
    parts, stacks = [rows[slice(*each)] for each in process_bounds(rows, len(batch))], []
    for process in processes_in(frames):
        own = [of_process(each, process) for each in (frames, batch.autograd, fsdp)]
        code, its = _UserCode(main_threads[process], *own), parts[process]
        parts[process] = its.with_columns(code.at(its["thread"], its["launch_ns"]))
        stacks.append(conform(code.stacks(), with_process(STACKS), process=process))
    return pl.concat(parts), stacks


class _UserCode:
    """Says in which module, and on which line, a thread of one process was at some time."""

    def __init__(
        self,
        main_thread: int | None,
        frames: pl.DataFrame,
        autograd: pl.DataFrame,
        fsdp: pl.DataFrame,
    ) -> None:
        self._frames = sorted_frames(frames)
        self._nodes = backward_nodes(autograd)
        self._fsdp = fsdp
        self._main_thread = main_thread
        self._name_the_root(self._frames.modules)

    def at(self, threads: pl.Series, times: pl.Series) -> list[pl.Series]:
        """The columns `module` and `source`."""
        # FSDP gathers for one module while it runs another, so its word comes first.
        hooks = take(self._fsdp, surrounding(self._fsdp, threads, times))
        in_fsdp = hooks["name"]
        nodes = surrounding(self._nodes, threads, times)
        threads, times, nodes = _at_the_forward_call(hooks, threads, times, nodes)
        module, user, library = (
            _names(frames, self._innermost(frames, threads, times, nodes))
            for frames in (self._frames.modules, self._frames.user, self._frames.library)
        )
        return [in_fsdp.fill_null(module).alias("module"), user.fill_null(library).alias("source")]

    def stacks(self) -> pl.DataFrame:
        """The stretches in which the host stayed in one module and on one line.

        The host is the main thread or, while that waits for a backward pass, autograd's.
        """
        if self._main_thread is None:
            return pl.DataFrame()
        frames = self._frames
        threads = [self._main_thread, *self._nodes["thread"].unique()]
        ranges = pl.concat(
            each.select("thread", "start_ns", "end_ns").filter(pl.col("thread").is_in(threads))
            for each in (frames.modules, frames.user, frames.library, self._nodes, self._fsdp)
        )
        times = pl.concat([ranges["start_ns"], ranges["end_ns"]]).unique().sort()
        on_any = pl.zeros(len(times), pl.Int64, eager=True)
        running = surrounding(self._nodes.with_columns(thread=0), on_any, times)
        thread = take(self._nodes.select("thread"), running)["thread"].fill_null(self._main_thread)
        place = pl.struct("module", "source")
        return (
            pl.DataFrame([times.alias("start_ns"), *self.at(thread, times)])
            .filter(place.ne_missing(place.shift()))
            .with_columns(end_ns=pl.col("start_ns").shift(-1))
            .filter(pl.coalesce("module", "source").is_not_null(), pl.col("end_ns").is_not_null())
        )

    def _innermost(
        self, frames: pl.DataFrame, threads: pl.Series, times: pl.Series, nodes: Ints
    ) -> Ints:
        """The innermost frame. In a backward node that has none, it is that of the forward."""
        made = self._nodes["made_on"], self._nodes["made_ns"]
        made_in = surrounding(self._nodes, *made)
        own = self._inside(frames, surrounding(frames, *made), made_in)
        of_nodes = np.append(own, -1)
        for _ in range(_DEEPEST_NODE):
            of_nodes[:-1] = np.where(own >= 0, own, of_nodes[made_in])
        direct = surrounding(frames, threads, times)
        choices = [self._inside(frames, direct, nodes), of_nodes[nodes], direct]
        if self._main_thread is not None:
            # What is left of a backward pass belongs to the call that waits for it.
            main = pl.Series(np.full(len(times), self._main_thread))
            is_autograd = threads.is_in(self._nodes["thread"].unique().implode()).fill_null(False)
            choices.append(np.where(is_autograd, surrounding(frames, main, times), -1))
        return np.select([each >= 0 for each in choices], choices, -1)

    def _inside(self, frames: pl.DataFrame, found: Ints, nodes: Ints) -> Ints:
        """Leaves out the frames that are around their node, as that of `loss.backward()` is."""
        began = np.append(frames["start_ns"].to_numpy(), 0)[found]
        return np.where(began >= np.append(self._nodes["start_ns"].to_numpy(), 0)[nodes], found, -1)

    def _name_the_root(self, modules: pl.DataFrame) -> None:
        hooks = self._fsdp.filter(action="root_pre_forward")
        names = _names(modules, surrounding(modules, hooks["thread"], hooks["start_ns"]))
        if len(known := names.drop_nulls().unique()) == 1:
            named = NAME.str.replace_all(ROOT, known[0], literal=True)
            self._fsdp = self._fsdp.with_columns(named)


def _at_the_forward_call(
    hooks: pl.DataFrame, threads: pl.Series, times: pl.Series, nodes: Ints
) -> tuple[pl.Series, pl.Series, Ints]:
    """Moves what FSDP does for a module in the backward pass to where that module was called."""
    is_backward = pl.Series(nodes >= 0) | hooks["action"].str.contains("backward")
    moves = hooks["called_ns"].is_not_null() & is_backward
    return (
        hooks["called_on"].zip_with(moves, threads),
        hooks["called_ns"].zip_with(moves, times),
        np.where(moves, -1, nodes),
    )


def _names(ranges: pl.DataFrame, found: Ints) -> pl.Series:
    return take(ranges.select("name"), found)["name"]
