"""Takes the fingerprint of a job that is about to be recorded."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from overlaptrace.profiling.provenance import git, git_paths, launcher_task
from overlaptrace.profiling.redaction import SCRIPT_SUFFIXES, storable
from overlaptrace.runs.fingerprint import DEVICE_VARIABLES, Fingerprint
from overlaptrace.runs.folder import JOB_FILES_PREFIX

# The variables that tune communication, kernels, memory and threads.
_TUNING_VARIABLE = re.compile(
    r"(NCCL|RCCL|GLOO|NVSHMEM|UCX|FI|(PY)?TORCH|TORCHINDUCTOR|TORCHDYNAMO|CUDA|CUBLAS|CUDNN|NVTE"
    r"|HIP|HSA|OMP|MKL|VLLM|SGLANG)_"
)
# These say where a job runs and not what it does, so they change with the node and on a requeue.
_PLACEMENT_OPTION = re.compile(
    r"--(node.rank|machine.rank|master.(addr|port)|main.process.(ip|port)|rdzv.(endpoint|id)"
    r"|local.addr)(=.*)?"
)
_PLACEMENT_VARIABLE = re.compile(r".*(_CACHE_(DIR|PATH|ROOT)|_DEBUG_FILE)|NCCL_(COMM_ID|HOSTID)")
_INPUT_SUFFIXES = (*SCRIPT_SUFFIXES, ".yaml", ".yml", ".toml", ".gin")
# Other JSON files that a command names are often the job's output.
_CONFIG_JSON = re.compile(r"(conf|cfg|recipe|deepspeed|zero|ds_|param|setting).*\.json$")
_MOST_FILES, _LARGEST_FILE = 200, 16 << 20


class Fingerprinter:
    """With `runs_commits`, the job runs in worktrees, which the checkout's edits do not reach."""

    def __init__(self, *, runs_commits: bool) -> None:
        self._runs_commits = runs_commits
        self._tracked = {os.path.abspath(each) for each in git_paths("ls-files", "--", ":/")}  # noqa: PTH100
        self._edits = {} if runs_commits else _edits()
        self._new_code = [] if runs_commits else _new_code()
        self._file_digest = cache(_file_digest)  # Most files belong to every variant.

    def take(self, command: Sequence[str], swept: Mapping[str, str]) -> Fingerprint:
        left_out = DEVICE_VARIABLES if launcher_task() else ()  # Each task has its own.
        tuning = {
            name: value
            for name, value in os.environ.items()
            if _TUNING_VARIABLE.match(name)
            and not (name in left_out or _PLACEMENT_VARIABLE.fullmatch(name))
        }
        return Fingerprint(
            command=list(map(_word_digest, ["", *command], command)),
            variables={storable(n): _digest(value) for n, value in (tuning | dict(swept)).items()},
            edits=self._edits,
            untracked={
                storable(str(path)): self._file_digest(path)
                for path in self._untracked([*command, *swept.values()])[:_MOST_FILES]
            },
        )

    def _untracked(self, words: Iterable[str]) -> list[Path]:
        """The files that the command names, the code beside its scripts, and new code."""
        # One word may be a whole command line, as for `bash -c`.
        parts = [part for word in words for part in (word, *word.split())]
        names = (
            part.rpartition("=")[2]
            for before, part in zip(["", *parts], parts, strict=False)
            if part.endswith(_INPUT_SUFFIXES)
            or _CONFIG_JSON.search(f"{before} {part}" if before.startswith("-") else part)
        )
        paths = [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113
        for script in [each for each in paths if each.suffix == ".py"]:
            paths += sorted(script.parent.glob("*.py"))
        return [
            path
            for path in dict.fromkeys([*paths, *map(Path, self._new_code)])
            if os.path.abspath(path) not in self._tracked  # noqa: PTH100
            and (path.is_absolute() or not self._runs_commits)
        ]


def _edits() -> dict[str, str]:
    edited = git_paths("diff", "--name-only", "--no-renames", "--no-relative", "HEAD")
    root = Path(git("rev-parse", "--show-cdup").stdout.strip() if edited else "")
    return {storable(name): _file_digest(root / name) for name in edited}


def _new_code() -> list[str]:
    """Untracked scripts, and then configuration, that git does not ignore."""
    patterns = [f":/*{suffix}" for suffix in _INPUT_SUFFIXES]
    new = git_paths("ls-files", "--others", "--exclude-standard", "--", *patterns)
    return sorted(
        (each for each in new if JOB_FILES_PREFIX not in each),
        key=lambda name: not name.endswith(SCRIPT_SUFFIXES),
    )


def _word_digest(before: str, word: str) -> str:
    if "=" not in before and _PLACEMENT_OPTION.fullmatch(before):
        return ""
    return _digest(word.partition("=")[0] if _PLACEMENT_OPTION.fullmatch(word) else word)


def _file_digest(path: Path) -> str:
    if path.is_dir():  # A submodule.
        return _digest(git("diff", "--submodule=diff", "HEAD", "--", path).stdout)
    try:
        with path.open("rb") as file:
            start = hashlib.sha256(file.read(_LARGEST_FILE)).hexdigest()
        return _digest(f"{path.stat().st_size} {start}")
    except OSError:
        return "absent"


@cache
def _digest(text: str) -> str:
    """Slow to compute, so that it is of little help in guessing a password."""
    return hashlib.scrypt(os.fsencode(text), salt=b"overlaptrace", n=2048, r=8, p=1, dklen=2).hex()
