"""Turns an assessment into a finding, with the other backends' values beside the wrong one."""

from diffcheck.case import Case, Outcome
from diffcheck.findings.finding import Finding, OpFinding
from diffcheck.findings.known_deviations import deviations_for
from diffcheck.frameworks.backends import installed_backends, native_backend, own_subject
from diffcheck.frameworks.paths import PATHS, TANGENT_PATHS, usual_path
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.blocks import is_large
from diffcheck.oracle.judge import Trial
from diffcheck.oracle.verdict import Kind, Mismatch

from .triage import Assessment, Triage


def _peer_values(triage: Triage, case: Case, mismatch: Mismatch) -> dict[str, float]:
    subject = triage.subject
    if subject.callee.origin is None:
        backends = installed_backends(subject.device)
    else:  # importing a second framework would cost a user more than the whole check
        backends = list(dict.fromkeys([subject.backend, native_backend("cpu")]))
    values = {}
    for backend in backends:
        path = subject.path if subject.path in TANGENT_PATHS else usual_path(backend)
        if path not in PATHS[backend] or (backend, path, None) == (
            subject.backend,
            subject.path,
            subject.callee.origin,
        ):
            continue
        peer = own_subject(triage.op, backend, "cpu" if backend == "numpy" else subject.device, path)
        if peer is None or any(each.could_kill(peer, case) for each in deviations_for(triage.op.name, backend)):
            continue
        if not isinstance(outcome := Trial(peer, case).first, Outcome):
            continue
        results = {slot: widen(result) for slot, result in outcome.results.items() if result is not None}
        results |= triage.op.totals(results, case.options)
        if mismatch.slot in results:
            values[backend] = float(results[mismatch.slot][mismatch.index])
    return values


def write_up(triage: Triage, assessment: Assessment, excuse: str | None = None) -> Finding:
    """The finding for an assessment's errors or, given an excuse, for what that excuses."""
    mismatches = assessment.mismatches_of(excuse)
    compared = excuse is None and mismatches[0].kind in (Kind.VALUE, Kind.INVARIANT)
    compared = compared and not triage.has_own_reference and not is_large(triage.op, assessment.case)
    peers = _peer_values(triage, assessment.case, mismatches[0]) if compared else {}
    return OpFinding(triage.subject, assessment.case, mismatches, triage.precision, excuse, peers, op=triage.op)
