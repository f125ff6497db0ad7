"""Reads the JSON that torch.profiler writes."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from overlaptrace.parsers.head import Head
from overlaptrace.parsers.reader import Reader, ReadOptions

if TYPE_CHECKING:
    from overlaptrace.parsers.raw import RawProcess

_KINETO_KEY = re.compile(rb'"(traceEvents|deviceProperties|distributedInfo)"\s*:\s*[\[{]')
_EVENT_LIST = re.compile(rb'\[\s*\{.*?"ph"\s*:\s*"', re.DOTALL)
_FIRST_KEY = re.compile(rb'\{\s*"schemaVersion"')


@dataclass(frozen=True)
class KinetoReader(Reader):
    splits = True

    def claims(self, head: Head) -> bool:
        if not head.text.startswith(b"{"):
            return bool(_EVENT_LIST.match(head.text))
        if _KINETO_KEY.search(head.text) or _KINETO_KEY.search(head.long_text):
            return True
        is_cut_in_its_first_lines = not head.long_text.rstrip().endswith(b"}")
        return bool(_FIRST_KEY.match(head.text)) and is_cut_in_its_first_lines

    def read(self, path: Path, options: ReadOptions) -> "list[RawProcess]":
        from overlaptrace.parsers.chrome.file import scan_file
        from overlaptrace.parsers.kineto.columns import columns_for

        file = scan_file(path, options, partial(columns_for, options.host))
        # This brings in polars, which workers need not wait for.
        from overlaptrace.parsers.kineto.reader import processes_of

        return processes_of(file, path, options)
