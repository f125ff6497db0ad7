"""Every rule with its wording, and the sum of their hits over ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from overlaptrace.analysis.findings import host, queues, reductions, tensor_parallel
from overlaptrace.analysis.findings.context import Context, Hit
from overlaptrace.analysis.overlap.exposure import moment
from overlaptrace.model.explanation import Finding, Location
from overlaptrace.model.results import Analysis, RankFigures, working_steps
from overlaptrace.support.grouping import grouped

EVIDENCE_KEPT = 3
# Below this share of all step time, a finding is not worth anyone's afternoon.
_SHARE_OF_STEP_TIME = 0.002


@dataclass(frozen=True)
class Rule:
    find: Callable[[Context], Iterable[Hit]]
    message: str
    remedy: str
    share_of_exposed: float = 0.04
    """The least that must be at stake for the finding to be reported."""
    reduces_gradients: bool = False
    """Its remedy only moves the transfer, so it wins back no waiting, and needs idle compute."""


RULES = {
    "blocking_tp_collective": Rule(
        tensor_parallel.blocking_beside_gemm,
        "a blocking {collective} stands next to a GEMM.",
        "If it is tensor-parallel, split both into chunks that overlap (tp_comm_overlap in "
        "Megatron, ub_tp_comm_overlap in NeMo, async TP in PyTorch). If it gathers weights, "
        "prefetch them.",
    ),
    "blocking_all_reduce": Rule(
        tensor_parallel.blocking_all_reduce,
        "in layer after layer, an all_reduce blocks between two GEMMs.",
        "If it is tensor-parallel, use sequence parallelism with TP overlap, or interleave two "
        "micro-batches. For small messages, try a fused or one-shot all-reduce.",
        share_of_exposed=0.1,
    ),
    "gather_between_dgrad_and_wgrad": Rule(
        tensor_parallel.gather_between_gradients,
        "a second all_gather blocks between two GEMMs that look like dgrad and wgrad.",
        "Issue it from the stream that received the first gather, so that it runs under dgrad.",
    ),
    "all_reduce_then_all_to_all": Rule(
        reductions.all_reduce_then_all_to_all,
        "an all_reduce of {reduced} is followed by an all_to_all of {sent}, 1/{ranks} of it.",
        "If nothing else reads the full sum, use a reduce-scatter: it moves half the bytes.",
    ),
    "kernel_fills_device": Rule(
        queues.device_filling_kernel,
        "the kernel {kernel} fills the device ({grid} blocks on {sms} SMs), and a collective "
        "that was already launched starts only when it ends.",
        "Give that kernel an SM margin of at least the collective's blocks (for "
        "TransformerEngine's norms, NVTE_FWD_, NVTE_BWD_ and NVTE_INF_LAYERNORM_SM_MARGIN). If it "
        "is not persistent, give the collective a high-priority stream.",
    ),
    "small_kernel_blocks_queue": Rule(
        queues.small_kernel_in_the_way,
        "{small} waits for {collective} and holds up {large} of work queued behind it.",
        "If that work does not need the collective, reorder: enqueue it before the small kernel.",
    ),
    "late_gradient_all_reduce": Rule(
        reductions.late_gradients,
        "gradients are still being reduced after the step's last GEMM ({calls}).",
        "Change the bucket size (bucket_cap_mb in DDP; overlap_grad_reduce in Megatron): smaller "
        "if a large bucket starts late, larger if many small ones queue.",
        share_of_exposed=0.1,
        reduces_gradients=True,
    ),
    "unbucketed_gradients": Rule(
        reductions.unbucketed_gradients,
        "one step makes {calls}, of {size} at the median, as if one for each parameter.",
        "Put the gradients in buckets, as DistributedDataParallel does: each call costs a launch "
        "and a wait for the slowest rank.",
    ),
    "host_bound": Rule(
        host.late_host,
        "the GPU has no compute queued while it communicates, because the host is behind.",
        "Remove host synchronisation (.item(), .cpu()), or launch less: CUDA graphs, "
        "torch.compile. The profiler slows the host too.",
        share_of_exposed=0.3,
    ),
    "kernel_gaps": Rule(
        host.kernel_gaps,
        "communication shows through gaps of a few microseconds between queued kernels "
        "(their cause reads unknown).",
        "No reordering hides these. Fewer, larger kernels do.",
        share_of_exposed=0.25,
    ),
}


@dataclass(frozen=True)
class Lead:
    """One rule's hits on one timeline."""

    code: str
    at_stake_ns: int
    largest: Hit
    evidence: Location


def find_leads(context: Context, figures: RankFigures) -> list[Lead]:
    leads = []
    for code, rule in RULES.items():
        if hits := list(rule.find(context)):
            best = max(hits, key=lambda hit: hit.at_stake_ns)
            evidence = moment(figures, best.start_ns, best.end_ns, best.kernels)
            stake = sum(hit.at_stake_ns for hit in hits)
            if rule.reduces_gradients:
                stake = min(stake, figures.compute_ns - figures.hidden_ns)
            leads.append(Lead(code, stake, best, evidence))
    return leads


def findings_from(leads: Sequence[Lead], analysis: Analysis) -> list[Finding]:
    findings = []
    for code, own in grouped(leads, lambda lead: lead.code).items():
        rule = RULES[code]
        own.sort(key=lambda lead: -lead.at_stake_ns)
        findings += worth_reporting(
            analysis,
            rule.share_of_exposed,
            code=code,
            text=rule.message.format(**own[0].largest.facts),
            remedy=rule.remedy,
            candidate=not own[0].largest.proven,
            at_stake_ns=sum(lead.at_stake_ns for lead in own),
            evidence=[lead.evidence for lead in own[:EVIDENCE_KEPT]],
        )
    return findings


def worth_reporting(
    analysis: Analysis,
    share_of_exposed: float,
    *,
    code: str,
    text: str,
    remedy: str,
    candidate: bool,
    at_stake_ns: int,
    evidence: list[Location],
) -> list[Finding]:
    """The finding, or nothing if too little is at stake."""
    steps = [step.duration_ns for entry in analysis.ranks for step in working_steps(entry)]
    least = max(share_of_exposed * analysis.summary.exposed_ns, _SHARE_OF_STEP_TIME * sum(steps))
    if at_stake_ns <= least:
        return []
    return [
        Finding(
            code=code,
            message=f"Candidate: {text}" if candidate else text[0].upper() + text[1:],
            remedy=remedy,
            candidate=candidate,
            at_stake_ns=at_stake_ns,
            at_stake_per_step_ns=round(at_stake_ns / len(steps)),
            evidence=evidence,
        )
    ]
