"""Splits a serving job by its kinds of step, so that each analysis sees one kind at a time.

A rank's trace stays whole, since a step can wait for the work of one of another kind. It is only
marked, and `Timelines` and the graph then leave the other kinds' steps out of every figure.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import polars as pl

from overlaptrace.analysis.overlap.timeline import Timelines, on_timelines
from overlaptrace.model.job import Job, R, Reduced, Reducer
from overlaptrace.model.results import STEP_KINDS
from overlaptrace.model.trace import DURATION, STEPS, Trace, from_tables, tables_of

_KIND, _STEP = pl.col("kind"), ("launch", "step")
_OTHER = "other"
# The first stands for the job wherever there is room for one, so it must not depend on the mix.
_ORDER = ("decode", "verify", "mixed", "prefill", "idle", _OTHER)
# A rank that took this share of the time of another rank's prefill was waiting for it.
_IN_LOCKSTEP = 0.5


@dataclass(frozen=True)
class KindOfStep:
    """A job with only the steps of one kind. Ranks that have none are left out."""

    job: Job
    kind: str
    steps: pl.DataFrame
    """The `kind` and `batch` of each rank's steps, as the whole job ran it."""
    is_only_kind: bool
    may_serve: bool = False

    def reduce(
        self,
        function: Reducer[R],
        *,
        host: bool = False,
        keep: Callable[[R], None] | None = None,
    ) -> Reduced[R]:
        apply = partial(_apply, function, self.kind, self.steps)
        reduced = self.job.reduce(apply, host=host, keep=keep)
        # A step that was timed without the profiler was a blend of all kinds.
        overhead = reduced.source.overhead if self.is_only_kind else None
        source = msgspec.structs.replace(reduced.source, step_kind=self.kind, overhead=overhead)
        return Reduced(source, reduced.warnings, reduced.results)

    def ranks(
        self, chosen: Collection[tuple[int, int]] | None = None, *, host: bool = False
    ) -> Iterator[Trace]:
        for trace in self.job.ranks(chosen, host=host):
            yield from _apply(lambda own: [own], self.kind, self.steps, trace)


def kinds_of(job: Job) -> list[KindOfStep]:
    """The job for each kind of step that it has, in a fixed order; none for training."""
    if not job.may_serve:
        return []
    steps = pl.concat(job.reduce(on_timelines(_timed_steps)).results)
    if steps["kind"].null_count() == steps.height:
        return []
    steps = _as_the_job_ran_them(steps).with_columns(_KIND.fill_null(_OTHER))
    kinds = sorted(steps["kind"].unique(), key=_ORDER.index)
    return [KindOfStep(job, kind, steps.drop("time_ns"), len(kinds) == 1) for kind in kinds]


def _timed_steps(timelines: Timelines) -> pl.DataFrame:
    """Each rank's steps, with their time on its first device."""
    steps = timelines.host_steps.select(*_STEP, "rank", "kind", "batch")
    timed = steps.hstack(timelines.steps.select(time_ns=DURATION))
    return timed.unique([*_STEP, "rank"], keep="first", maintain_order=True)


def _as_the_job_ran_them(steps: pl.DataFrame) -> pl.DataFrame:
    """Under data-parallel attention each rank has its own batch, and all wait for the largest.

    So a rank that idles takes the others' kind, and one that decodes beside a prefill makes the
    step a mixed one for all.
    """
    time, batch = pl.col("time_ns"), pl.col("batch")
    weight = _KIND.replace_strict(STEP_KINDS, range(len(STEP_KINDS)), default=None)
    leads = (weight == weight.min()).fill_null(False)
    joins = (time >= _IN_LOCKSTEP * time.filter(leads).min()) & _KIND.is_not_null()
    kind = _KIND.filter(leads).first()
    is_mixed = (kind == "prefill") & (joins & _KIND.is_in(["decode", "verify"])).any()
    return steps.with_columns(
        kind=pl.when(joins)
        .then(pl.when(is_mixed).then(pl.lit("mixed")).otherwise(kind))
        .otherwise(_KIND)
        .over(_STEP),
        batch=pl.when(joins).then(batch.filter(leads).max()).otherwise(batch).over(_STEP),
    )


def _apply(function: Reducer[R], kind: str, steps: pl.DataFrame, batch: Trace) -> list[R]:
    owner = ["launch", "rank"]
    having = steps.filter(kind == _KIND).select(owner).unique()
    named = batch.steps.drop("kind", "batch").join(
        steps, on=[*owner, "step"], maintain_order="left"
    )
    tables = {
        name: table.join(having, on=owner, how="semi", maintain_order="left")
        for name, table in (tables_of(batch) | {"steps": named.select(*STEPS)}).items()
    }
    marked = replace(from_tables(tables), source=batch.source, step_kind=kind)
    return list(function(marked)) if marked.steps.height else []
