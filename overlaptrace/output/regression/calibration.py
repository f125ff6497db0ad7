"""Measured noise and the settings that suit it, for reading and as CSV."""

import math

from overlaptrace.model.comparison import Calibration, Noise
from overlaptrace.output.regression.verdict import side_text
from overlaptrace.output.render.data import link_cell, to_csv
from overlaptrace.output.render.document import Document, Heading, Table, Text, Verbatim
from overlaptrace.support.text import count_of

_COLUMNS = ("setting", "metric", "spread", "tolerance", "detectable")


def calibration_document(calibration: Calibration) -> Document:
    launches = count_of(calibration.launches, "launch")
    return [
        Heading(f"Noise between launches of {calibration.measured.name}"),
        Table(["", "Spread", "Tolerance", "Detectable"], list(map(_row, calibration.noise))),
        Text(f"Measured on: {side_text(calibration.measured)}.", "quiet"),
        Text(
            "Spread is one standard deviation. Detectable is the smallest worsening that the gate "
            f"catches four times in five, at {launches} a side. The drift settings apply to "
            "comparisons of one or two launches a side.",
            "quiet",
        ),
        Heading(f"Record {launches} a side, and put this in overlaptrace.toml"),
        Verbatim(settings_text(calibration)),
    ]


def _row(noise: Noise) -> list[str]:
    unit = "pts" if noise.metric == "overlap_pct" else "%"
    values = noise.spread, noise.tolerance, noise.detectable
    return [noise.title, *(f"{value:.1f} {unit}" for value in values)]


def settings_text(calibration: Calibration) -> str:
    lines = ["[gate]", f"launches = {calibration.launches}"]
    if calibration.skip_steps:
        lines.append(f"skip_steps = {calibration.skip_steps}")
    lines += [f"{noise.setting} = {noise.tolerance}" for noise in calibration.noise]
    lines += [
        f"{noise.drift_setting} = {min(math.ceil(noise.spread * 10) / 10, 100)}"
        for noise in calibration.noise
        if noise.drift_setting
    ]
    return "\n".join(lines)


def calibration_csv(calibration: Calibration) -> str:
    shared = {"launches": calibration.launches, "link": link_cell(calibration.measured.source)}
    records = (
        {column: getattr(noise, column) for column in _COLUMNS} | shared
        for noise in calibration.noise
    )
    return to_csv([*_COLUMNS, *shared], records)
