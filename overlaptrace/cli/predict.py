import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlaptrace.cli.common import (
    PATH,
    Command,
    format_option,
    print_result,
    reading_options,
    stacked,
    unprofiled_step_option,
)
from overlaptrace.support.errors import InputError

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings

_EVERY_RANK = "all"
_SIDES = ("after", "before")


class _Predict(click.Command):
    """Click keeps neither the order of different options, nor a path from an optional value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [
            f"{word}={_EVERY_RANK}"
            if word == "--fix-straggler"
            and not (re.fullmatch(r"-?[0-9]+(,[0-9]+)*", after) or after == _EVERY_RANK)
            else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        _, _, order = self.make_parser(ctx).parse_args(list(words))
        ctx.meta["sides"] = [each.name for each in order if each.name in _SIDES]
        return super().parse_args(ctx, words)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if isinstance(each, click.Option) and (row := each.get_help_record(ctx)):
                rows.setdefault(getattr(each, "section", "Other options"), []).append(row)
        for section, own in rows.items():
            with formatter.section(section):
                formatter.write_dl(own)


class _Change(click.Option):
    """A change, under its heading in --help."""

    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


def _section(title: str, helps: dict[str, str]) -> Callable[[Command], Command]:
    """Options from their usage and help. One that takes a value can be repeated."""

    def option(usage: str) -> Callable[[Command], Command]:
        flag, _, value = usage.partition(" ")
        kind: dict[str, Any] = {"metavar": value, "multiple": True} if value else {"is_flag": True}
        return click.option(flag, cls=_Change, section=title, help=helps[usage], **kind)

    return stacked(*map(option, helps))


_SELECTORS = """\b
Selectors (A and B):
  A label, a collective, a group, a range around the launch, or part of a
  kernel's name, as `explain --all` and the critical path show them. Quote
  it for the shell. One that matches nothing lists the nearest names.

\b
  all_gather                     every all-gather
  'layer # *'                    # is any number, and * any text
  category:gemm                  by one field: label, collective, group,
                                 kernel, range, category, axis, phase, rank
  'all_gather | reduce_scatter'  either; | and & need their spaces
  'axis:dp & phase:backward'     both; a | b & c is (a or b) and c
  'all_gather & nth:1,5-9/2'     the 1st, 5th, 7th and 9th of each step

\b
  axis       dp, fsdp, tp, cp, pp, ep
  phase      forward, backward, optimizer
  category   gemm, attention, convolution, norm, softmax, embedding,
             elementwise, reduction, layout, optimizer, other

\b
Examples:
  overlaptrace predict traces --link 2x
  overlaptrace predict traces --link dp=50GB/s --host 2x
  overlaptrace predict traces --world-size 16,64,512 --link h100+ib400
  overlaptrace predict traces --scale category:gemm=0.5
  overlaptrace predict traces --scale 'category:gemm & rank:3=1.2'
  overlaptrace predict traces --hide 'all_gather | reduce_scatter'
  overlaptrace predict traces --prefetch all_gather --brief
  overlaptrace predict traces --drop 'all_gather & nth:1,5-9/2'
"""


@click.command(
    "predict",
    cls=_Predict,
    short_help="The critical path, and what a change would gain.",
    epilog=_SELECTORS,
)
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@_section(
    "Speeds, where 2x takes half the time",
    {
        "--link [AXIS=]LINK": "Another link: a speed such as 2x; a bus bandwidth such as 50GB/s; "
        "one node (a100, h100, h200, b200, pcie); nodes and their Gb/s a GPU, as in h100+ib400; "
        "or a file of nccl-tests.",
        "--host SPEED": "A host this many times as fast, such as 2x.",
    },
)
@_section(
    "Times, where 2 takes twice the time and 0.5 half",
    {
        "--scale A=FACTOR": "These kernels or transfers take FACTOR times as long.",
        "--scale-host RANGE=FACTOR": "The host takes FACTOR times as long in this range.",
    },
)
@_section(
    "The job's size and traffic",
    {
        "--world-size N": "N ranks in all, by more or fewer data-parallel replicas, each with the "
        "same batch. 8,64,512 gives a table.",
        "--bucket-mb N": "Gradient buckets of this many MiB.",
        "--drop A": "These calls do not happen.",
        "--as-reduce-scatter A": "These all-reduces become reduce-scatters, of half the traffic.",
        "--fix-straggler [RANK]": "That rank, or every rank, is as fast as its peers; uneven work "
        "is shared out.",
    },
)
@_section(
    "The order of work",
    {
        "--hide A": "Only the end of the step waits for these collectives. A bound on what hiding "
        "them could gain.",
        "--prefetch A": "Each of these collectives starts where the one before it did, as when "
        "FSDP prefetches.",
        "--issue-early A": "These collectives start beside the compute before them, as from a "
        "backward hook.",
        "--overlap A": "These collectives run in chunks beside their own GEMMs, as in async "
        "tensor parallelism.",
        "--serialize A": "Compute waits for these collectives, and does not run beside them.",
        "--move A": "Reorder these kernels or calls; say where with --after or --before.",
        "--after B": "Behind the next of these.",
        "--before B": "Ahead of the last of these.",
    },
)
@_section(
    "The host and the GPU's queues",
    {
        "--cuda-graphs": "Runs of kernels are launched as CUDA graphs.",
        "--remove-sync NAME": "The host does not wait in this call, operator or range.",
        "--free-sms A": "These kernels leave SMs free for other streams. A bound.",
        "--own-queue A": "These calls or copies get a stream and a communicator to themselves.",
    },
)
@unprofiled_step_option
@click.option("--all", "every_row", is_flag=True, help="Show every row, not one screen's worth.")
@click.option("--html", type=PATH, metavar="FILE", help="Also draw the predicted step.")
@format_option()
@reading_options
def command(
    paths: tuple[Path, ...],
    every_row: bool,
    html: Path | None,
    output_format: str,
    settings: "Settings",
    **given: Any,
) -> None:
    """Replay the job's dependency graph: its critical path, and the step time under changes.

    PATH is a trace, a folder of traces or a run folder. Changes combine in one replay, and each
    can be repeated: a narrower choice overrides a wider one, as in --link 2x --link tp=1x. Exits 2
    if the trace cannot be replayed, or a change cannot be made.

    --link and --host take speeds, so more is faster. --scale and --scale-host take times, so more
    is slower.
    """
    from overlaptrace.api import predict
    from overlaptrace.output.analysis.prediction import prediction_csv, prediction_document

    given["fix_straggler"] = _ranks(given["fix_straggler"])
    given["move"] = _moves(given["move"], {side: list(given.pop(side)) for side in _SIDES})
    try:
        if html is None:
            prediction = predict(paths, settings=settings, **given)
        else:
            from dashboards.report import write_prediction

            prediction = write_prediction(paths, html, settings=settings, **given)
    except InputError as error:
        if error.code in ("not_replayed", "change_refused") and len(paths) == 1:
            error.file = str(paths[0])  # A graph does not know where it was read from.
        raise
    document = partial(prediction_document, every_row=every_row)
    print_result(output_format, prediction, document, prediction_csv, [paths])


def _ranks(words: tuple[str, ...]) -> bool | list[int]:
    if _EVERY_RANK in words:
        return True
    words = tuple(word for each in words for word in each.split(","))
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise click.UsageError("--fix-straggler takes a rank's number, or nothing for every rank.")
    return list(map(int, words))


def _moves(moved: tuple[str, ...], anchors: dict[str, list[str]]) -> list[tuple[str, str, str]]:
    sides = click.get_current_context().meta["sides"]
    if len(sides) != len(moved):
        raise click.UsageError(
            "give each --move one --after or one --before, to say where it goes."
        )
    return [(each, side, anchors[side].pop(0)) for each, side in zip(moved, sides, strict=True)]
