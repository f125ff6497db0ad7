"""What `record` reads from the variants of an experiment, and prints at its end."""

from collections.abc import Sequence
from pathlib import Path

from overlaptrace.api import analyze, compare, graph_sources
from overlaptrace.cli.common import print_result
from overlaptrace.model.settings import Settings
from overlaptrace.output.regression.ranking import ranking_csv, ranking_document
from overlaptrace.profiling.experiments.recording import Recorded
from overlaptrace.regression.experiments.ranking import (
    MeasuredVariant,
    rank_variants,
    unreadable_variant,
)
from overlaptrace.regression.experiments.stopping import ranking_is_clear, verdict_is_clear
from overlaptrace.runs.manifest import Manifest, read_manifest
from overlaptrace.support.errors import InputError


def print_experiment(
    recorded: Recorded, settings: Settings, output_format: str, *, judges: bool
) -> None:
    """The variants ranked by step time; with `judges`, also the gate's view of each."""
    variants = [
        MeasuredVariant(each.name, each.manifest, failure=str(recorded.failures[each.name]))
        if each.name in recorded.failures
        else _measure(each.folder.path, settings)
        for each in recorded.variants
    ]
    runs = [each.folder.path for each in recorded.variants]
    try:
        comparison = compare(*runs, settings=settings) if judges else None
    except InputError as error:
        raise error.reworded(f"{error}\nThe traces are kept in {recorded.folder}.") from None
    ranking = rank_variants(variants, settings.gate, comparison)
    folders = {each.name: each.folder.path for each in recorded.variants}
    sides = [[folders[each.name]] for each in ranking.variants]
    print_result(output_format, ranking, ranking_document, ranking_csv, sides)


def is_clear(runs: Sequence[Path], settings: Settings, *, looks: int, by_ranking: bool) -> bool:
    """Whether more launches are not needed. The question is asked `looks` times at most."""
    if by_ranking:
        return ranking_is_clear([_measure(run, settings) for run in runs], settings.gate, looks)
    base, *candidates = (analyze(run, settings=settings) for run in runs)
    return verdict_is_clear(base, candidates, settings.gate, looks)


def _measure(run: Path, settings: Settings) -> MeasuredVariant:
    manifest = read_manifest(run) or Manifest()
    try:
        analysis = analyze(run, settings=settings)
    except InputError as error:
        return unreadable_variant(run.name, manifest, error)
    return MeasuredVariant(run.name, manifest, analysis, graph_sources([run], settings, None)[0])
