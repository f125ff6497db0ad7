import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlaptrace.cli.common import (
    PATH,
    Command,
    format_option,
    print_result,
    reading_options,
    unprofiled_step_option,
)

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


def _repeated(flag: str, metavar: str, text: str) -> Callable[[Command], Command]:
    return click.option(flag, metavar=metavar, multiple=True, help=text)


@click.command(
    "predict", cls=_Predict, short_help="The critical path, and what a change would gain."
)
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@_repeated("--link", "[AXIS=]LINK", "2x, 50GB/s, h100, h100+ib400, or a file of nccl-tests.")
@_repeated("--world-size", "N", "More or fewer data-parallel ranks; 8,64,512 for a table.")
@_repeated("--bucket-mb", "N", "Gradient buckets of this many MiB.")
@_repeated("--drop", "A", "These calls do not happen.")
@_repeated(
    "--fix-straggler",
    "[RANK]",
    "That rank, or every rank, is as fast as its peers; uneven work is shared out.",
)
@_repeated("--hide", "A", "Only the end of the step waits for these collectives.")
@_repeated("--move", "A", "Reorder these rows; say where with --after or --before.")
@_repeated("--after", "B", "Behind the next of these.")
@_repeated("--before", "B", "Ahead of the last of these.")
@_repeated("--prefetch", "A", "Each of these collectives starts where the one before did.")
@_repeated("--overlap", "A", "These collectives run in chunks beside their GEMMs.")
@_repeated("--issue-early", "A", "These collectives start beside the compute before them.")
@_repeated("--as-reduce-scatter", "A", "These all-reduces become reduce-scatters.")
@_repeated("--scale", "A=FACTOR", "These rows take FACTOR times as long.")
@_repeated("--host", "2x", "A host this much faster.")
@click.option("--cuda-graphs", is_flag=True, help="Runs of kernels are launched as CUDA graphs.")
@_repeated("--scale-host", "RANGE=FACTOR", "The host takes FACTOR times as long in this range.")
@_repeated("--remove-sync", "NAME", "The host does not wait in this call, operator or range.")
@_repeated("--free-sms", "A", "These kernels leave SMs free for other streams.")
@_repeated(
    "--own-queue", "A", "These calls or copies get a stream and a communicator to themselves."
)
@_repeated("--serialize", "A", "Compute waits for these collectives, and does not run beside them.")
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

    PATH is a trace, a folder of traces or a run folder. A and B are a label, a collective, a group
    or part of a kernel's name; in them * stands for any text and # for any number. Changes combine
    in one replay. Exits 2 if the trace cannot be replayed.
    """
    from overlaptrace.api import predict
    from overlaptrace.output.analysis.prediction import prediction_csv, prediction_document

    given["fix_straggler"] = _ranks(given["fix_straggler"])
    given["move"] = _moves(given["move"], {side: list(given.pop(side)) for side in _SIDES})
    if html is None:
        prediction = predict(paths, settings=settings, **given)
    else:
        from dashboards.report import write_prediction

        prediction = write_prediction(paths, html, settings=settings, **given)
    print_result(
        output_format,
        prediction,
        prediction.warnings,
        document=lambda: prediction_document(prediction, every_row),
        csv=lambda: prediction_csv(prediction),
    )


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
