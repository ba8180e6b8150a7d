"""What the other backends give where a subject is wrong."""

from collections.abc import Iterator

from diffcheck.core.case import Case, Outcome
from diffcheck.core.route import DEVICES
from diffcheck.core.verdict import Mismatch
from diffcheck.findings.deviation import Deviation, deviations_for
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.judge import Trial
from diffcheck.running.registry import find_backend, installed_backends, native_backend, own_subject
from diffcheck.running.subject import Subject


def _peers(op: Op, subject: Subject) -> Iterator[Subject | None]:
    # Importing a second framework would cost a user more than the whole check.
    is_alone = subject.is_users or find_backend(subject.backend).is_plugin or subject.device not in DEVICES
    names = [subject.backend, native_backend("cpu")] if is_alone else installed_backends(subject.device)
    for backend in map(find_backend, dict.fromkeys(names)):
        route = next((each for each in backend.routes if each.derivative == subject.route.derivative), None)
        if route is not None and (subject.is_users or (backend.name, route) != (subject.backend, subject.route)):
            yield own_subject(op, backend.name, backend.native_on or subject.device, route.name)


def peer_values(op: Op, subject: Subject, case: Case, mismatch: Mismatch) -> Iterator[tuple[str, float]]:
    for peer in filter(None, _peers(op, subject)):
        is_fatal = any(each.could_kill(peer, case) for each in deviations_for(Deviation, op.name, peer.backend))
        if not is_fatal and isinstance(outcome := Trial(peer, case).first, Outcome):
            results = {slot: widen(each) for slot, each in outcome.results.items() if each is not None}
            if (values := (results | op.totals(results, case.options)).get(mismatch.slot)) is not None:
                yield peer.backend, float(values[mismatch.index])
