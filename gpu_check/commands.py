"""The checks that run overlaptrace's own commands, and so need its dependencies."""

import json
import os
import shutil
from importlib.util import find_spec
from typing import Any

from gpu_check.cases import CAPTURED_STEPS, RERUNS
from gpu_check.results import CheckError, UnavailableError
from gpu_check.session import Session, python

# A replay must fit within this share of the step, and a gain within that share of the real gain.
_REPLAY_TOLERANCE = 0.05
_GAIN_TOLERANCE = 0.25


def job_ranks(session: Session) -> int:
    """Two, or one where NCCL has failed: that still tries the profiler."""
    nccl = session.results.get("nccl")
    return 1 if nccl is not None and nccl.is_failure else 2


def record(profiler: str, session: Session) -> str:
    """`overlaptrace record` on a DDP job under torchrun."""
    if profiler == "nsight" and not shutil.which(os.environ.get("OVERLAPTRACE_NSYS") or "nsys"):
        raise UnavailableError("nsys is not on PATH, and OVERLAPTRACE_NSYS does not name it")
    ranks = job_ranks(session)
    out = session.traces / f"record-{profiler}"
    options = [f"--out={out}", f"--profiler={profiler}", "--skip=3", f"--steps={CAPTURED_STEPS}"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with session.job_arguments("ddp") as job:
        launch = python([*torchrun, f"--nproc-per-node={ranks}", *job], session.log())
        _overlaptrace(session, "record", *options, "--", *launch.words)
    return f"DDP under torchrun, ranks: {ranks}"


def read(capture: str, session: Session) -> str:
    """`analyze`, `explain` and `predict` on a capture, which must hold what its job did."""
    folder, ranks = str(session.traces / capture), job_ranks(session)
    summary = _json_of(session, "analyze", folder)["summary"]
    if (summary["ranks"], summary["steps"]) != (ranks, CAPTURED_STEPS):
        raise CheckError(
            f"analyze found {summary['ranks']} ranks and {summary['steps']} steps, "
            f"not {ranks} and {CAPTURED_STEPS}"
        )
    if not summary["compute_ns"]:
        raise CheckError("analyze found no compute")
    if ranks > 1 and not summary["comm_ns"]:
        raise CheckError("analyze found no communication")
    findings = _json_of(session, "explain", folder)["findings"]
    prediction = _json_of(session, "predict", folder)
    fit = prediction["replayed_step_ns"] / prediction["measured_step_ns"] - 1
    overlap = "none" if summary["overlap_pct"] is None else f"{summary['overlap_pct']:.0f} %"
    return f"overlap {overlap}, findings: {len(findings)}, replay off by {100 * fit:+.1f} %"


def predict(rerun: str, session: Session) -> str:
    """A prediction from the first capture alone, against the time that the changed job took."""
    step_ns = json.loads((session.traces / "rerun.json").read_text())
    prediction = _json_of(session, "predict", str(session.traces / "rerun-before"), *RERUNS[rerun])
    return judge_prediction(prediction, step_ns["before"], step_ns[rerun])


def judge_prediction(prediction: dict[str, Any], before_ns: float, after_ns: float) -> str:
    """Describe the prediction beside the job's own clock; raise CheckError if it is too far off."""
    gain_ns = before_ns - after_ns
    detail = (
        f"step {before_ns / 1e6:.2f} to {after_ns / 1e6:.2f} ms; predicted "
        f"{prediction['replayed_step_ns'] / 1e6:.2f} to {prediction['predicted_step_ns'] / 1e6:.2f}"
    )
    least, most = prediction["gain_range_ns"]
    if least != most:
        detail += f", with a gain between {least / 1e6:+.2f} and {most / 1e6:+.2f}"
    if abs(prediction["replayed_step_ns"] - before_ns) > _REPLAY_TOLERANCE * before_ns:
        raise CheckError(f"the replay is over {100 * _REPLAY_TOLERANCE:.0f} % off: {detail}")
    if abs(prediction["gain_ns"] - gain_ns) > _GAIN_TOLERANCE * abs(gain_ns):
        raise CheckError(f"the gain is over {100 * _GAIN_TOLERANCE:.0f} % off: {detail}")
    return detail


def run(session: Session) -> str:
    """What `make demo` does, at the full sizes for the device."""
    if session.device == "cuda" and session.gpus < 2:
        raise UnavailableError("`overlaptrace run` needs a GPU for each of its 2 ranks")
    out = session.out / "run"
    options = [f"--out={out}", f"--device={session.device}", "--steps=2", "--no-report"]
    _overlaptrace(session, "run", "--variant=baseline", "--variant=reordered", *options)
    overlaps = {
        variant: _json_of(session, "analyze", str(out / variant))["summary"]["overlap_pct"]
        for variant in ("baseline", "reordered")
    }
    if None in overlaps.values():
        raise CheckError("analyze found no communication")
    return "overlap: " + ", ".join(f"{name} {value:.0f} %" for name, value in overlaps.items())


def _overlaptrace(session: Session, *words: str) -> None:
    _require_dependencies(session)
    session.run(python(["-m", "overlaptrace", *words], session.log()))


def _json_of(session: Session, command: str, *words: str) -> dict[str, Any]:
    _require_dependencies(session)
    output = session.log(f"{command}.json")
    output.unlink(missing_ok=True)
    words = ("-m", "overlaptrace", command, *words, "--format=json")
    session.run(python(words, session.log(), output=output))
    result: dict[str, Any] = json.loads(output.read_text())
    return result


def _require_dependencies(session: Session) -> None:
    if session.torch_only or not all(map(find_spec, ("polars", "msgspec"))):
        raise UnavailableError("needs overlaptrace's dependencies")
