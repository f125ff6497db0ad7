"""Works out what a run of nccl-tests measured: which collective, and on which ranks."""

import math
import re
from collections import Counter

from overlaptrace.links.link import Layout, bus_factor
from overlaptrace.links.nccl_output import Run
from overlaptrace.support.errors import InputError

# Whether each program prints a reduction, has a root, and checks its in-place result.
_PROGRAMS = {
    "all_reduce": (True, False, True),
    "reduce_scatter": (True, False, True),
    "reduce": (True, True, True),
    "send_recv": (True, False, False),
    "all_gather": (False, False, True),
    "all_to_all": (False, False, False),
    "broadcast": (False, True, True),
    "gather": (False, True, True),
    "scatter": (False, True, True),
}


def layout_of(run: Run) -> Layout:
    """The layout of the first group, also where some of the Rank lines are lost."""
    if not run.devices:
        raise InputError(
            "A table in the file has no Rank lines, which say where it ran: keep the whole output."
        )
    groups = list(dict.fromkeys(device.group for device in run.devices.values()))
    hosts = Counter(device.host for device in run.devices.values() if device.group == groups[0])
    ranks = max((max(run.devices) + 1) // len(groups), hosts.total())
    return Layout(ranks, math.ceil(ranks / max(hosts.values())))


def collective_of(run: Run, ranks: int, file_name: str) -> str | None:
    """The run's collective, by its name, its columns or the file's name. None for other tests."""
    if run.program:
        return _named_in(run.program)
    row = max(run.rows, key=lambda row: row.algbw)
    unchecked = max(row.unchecked for row in run.rows)
    is_rooted = any(row.root not in ("", "-1") for row in run.rows)
    possible = [
        name
        for name, (reduces, has_root, checks) in _PROGRAMS.items()
        if abs(row.busbw - row.algbw * bus_factor(name, ranks)) < 0.02 + 0.002 * row.busbw
        and reduces == (row.redop not in ("", "none"))
        and has_root == is_rooted
        and (unchecked > 1 or checks == (unchecked == 0))
    ]
    if len(possible) == 1:
        return possible[0]
    if (named := _named_in(file_name)) and (named in possible or not possible):
        return named
    raise InputError(
        f"The file does not name its collective ({' or '.join(possible) or 'none fits its rows'}): "
        f"put that in the file's name, as in {(possible or ['all_reduce'])[0]}.log."
    )


def _named_in(text: str) -> str | None:
    letters = re.sub("[^a-z]", "", text.lower())
    found = (name for name in _PROGRAMS if name.replace("_", "") in letters)
    return max(found, key=len, default=None)
