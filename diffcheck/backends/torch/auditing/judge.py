"""Judges the calls that the watcher hands over, and fills in the report."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from diffcheck.backends.torch.dispatch import tensors_in
from diffcheck.checking.example.pairing import listed
from diffcheck.core.verdict import Assessment, Kind, Status, Verdict
from diffcheck.findings.excuses import NO_DERIVATIVE
from diffcheck.findings.finding import Finding
from diffcheck.findings.wording import describe_mismatch
from diffcheck.models.report import AuditReport
from diffcheck.oracle.judge import summary
from diffcheck.tracing.call import Site

from .calls import RealCall
from .cuts import shrunk, simpler, smaller
from .screen import suspicion, suspicion_of
from .trial import CallTrial

_JUDGED_WHOLE = 2**16  # elements; of a larger call, the oracle gets the part that looks worst
_LARGEST, _LARGEST_CUSTOM = 2**23, 2**19
_PLAINLY_SUSPECT = 1e3
_IN_DOUBT = (
    "is further off than rounding explains, but too little for one call to prove. Give it to diffcheck.check, "
    "or audit a larger batch."
)


def _is_still_suspect(worst: float, part: RealCall) -> bool:
    return suspicion_of(part) > max(min(worst, _PLAINLY_SUSPECT) / 2, 1)


def _about_the_kernel(call: RealCall) -> Iterator[str]:
    if call.result is None:
        return
    own = call.apart()
    if len(list(tensors_in([call.func(*own.args, **own.kwargs)]))) > 1:
        yield f"it is number {call.result}, from 0, of the tensors that the op returns"
    in_float32 = call.changed(lambda each: each.float() if each.is_floating_point() and each.itemsize < 4 else each)
    is_narrow = any(each.is_floating_point() and each.itemsize < 4 for each in call.tensors)
    remedy = "; in float32 it is right" if is_narrow and suspicion_of(in_float32) <= 1 else ""
    yield f"the fault is in torch's own kernel{remedy}"


def _where(site: Site) -> str:
    role = f"the backward of {site.gradient_of}" if site.gradient_of else f"the {site.role} pass"
    file = Path(site.file or "")
    with suppress(ValueError):
        file = file.relative_to(Path.cwd())
    parts = ["the optimizer's step" if site.role == "optimizer" else role, site.module and f"in layer {site.module}"]
    return ", ".join(filter(None, [*parts, site.file and f"from {file} line {site.line}"]))


class Judge:
    def __init__(self, report: AuditReport) -> None:
        self.report, self._found = report, set[object]()  # an op by its line, and a custom one by its name
        self._left_out: dict[str, dict[str, None]] = {}  # the names of ops, by the reason
        self._errors: dict[str, str] = {}  # the first of each op
        self._doubted: dict[str, Site] = {}  # likewise

    def leave_out(self, name: str, reason: str, status: Status = Status.UNSUPPORTED) -> None:
        self._left_out.setdefault(reason, {})[name] = None
        self.report.counts[status] += 1

    def has_found(self, name: str, site: Site) -> bool:
        return not self._found.isdisjoint([name, (name, site.file, site.line)])

    def _guarded(self, name: str, judge: Callable[[], None]) -> None:
        """Nothing that goes wrong here may end the user's step."""
        try:
            judge()
        except Exception as error:
            self.leave_out(
                name, self._errors.setdefault(name, f"in float64 or on its own it raises {summary(error)[:160]}")
            )

    def op(self, name: str, site: Site, call: RealCall, results: Sequence[torch.Tensor | None]) -> None:
        self._guarded(name, lambda: self._op(name, site, call, results))

    def backward(self, name: str, site: Site, call: RealCall, real: Sequence[torch.Tensor | None]) -> None:
        self._guarded(name, lambda: self._backward(name, site, call, real))

    def _op(self, name: str, site: Site, call: RealCall, results: Sequence[torch.Tensor | None]) -> None:
        assessments = []
        for place, worst in [each for each in suspicion(call, results) if each[1] > 1]:
            whole = replace(call, result=place)
            part = shrunk(whole, smaller, partial(_is_still_suspect, worst), _JUDGED_WHOLE)
            if part.size + part.run()[0].numel() > _LARGEST:
                self.leave_out(name, "it is too large, and could not be cut", Status.UNDECIDED)
                return
            trial = CallTrial(name, part, [results[place]] if part is whole else None)
            assessments.append(assessment := trial.assessment())
            if assessment.errors:
                self._write_up(name, site, trial, assessment)
                break
        self._count(name, site, [each.verdict for each in assessments])

    def _backward(self, name: str, site: Site, call: RealCall, real: Sequence[torch.Tensor | None]) -> None:
        part = shrunk(
            call, smaller, lambda x: [y.shape for y in x.run()] == [g.shape for g in x.upstream], _LARGEST_CUSTOM
        )
        trial = CallTrial(name, part, real if part is call else None)
        if part is not call:
            self._left_out.setdefault("the real call is large, so a part of its rows was judged", {})[name] = None
        if not trial.is_repeatable():
            self.leave_out(name, "its forward gives other results when it is called again")
            return
        assessment = trial.assessment()
        if any(each.kind is Kind.CRASH for each in assessment.errors):
            self.leave_out(name, "it raises when it is called on its own")
            return
        if assessment.errors and trial.has_no_derivative_by_design():
            assessment.verdict.excuse(lambda each: NO_DERIVATIVE)
            self._keep(name, site, trial.oracle.write_up(assessment, NO_DERIVATIVE), ())
        elif assessment.errors:
            self._write_up(name, site, trial, assessment)
        self._count(name, site, [assessment.verdict])

    def _count(self, name: str, site: Site, verdicts: Sequence[Verdict]) -> None:
        statuses = [each.status for each in verdicts]
        if Status.FAILED in statuses or not {Status.UNDECIDED, Status.OUT_OF_RANGE, Status.UNSUPPORTED} & {*statuses}:
            self.report.counts[statuses[-1] if statuses else Status.PASSED] += 1
            self.report.ops[name] += 1
        elif any(each.has_doubts for each in verdicts):
            self._doubted.setdefault(name, site)
            self.report.counts[Status.UNDECIDED] += 1
        elif Status.OUT_OF_RANGE in statuses:
            self.leave_out(name, "a value is beyond the range that can be judged", Status.OUT_OF_RANGE)
        else:
            self.leave_out(name, "some calls were undecided", Status.UNDECIDED)

    def _write_up(self, name: str, site: Site, first: CallTrial, found: Assessment) -> None:
        last, wrong = (first, found), found.errors[0]

        def fails(call: RealCall) -> bool:
            nonlocal last
            errors = (assessment := (trial := CallTrial(name, call)).assessment(quick=True)).errors
            is_clear = bool(errors) and errors[0].slot == wrong.slot and errors[0].excess >= min(1.5, wrong.excess)
            if is_clear and errors[0].kind is not Kind.CRASH and (assessment := trial.assessment()).errors:
                last = trial, assessment
            return last[0] is trial

        notes: list[str] = []
        try:
            notes += _about_the_kernel(first.call)
            if shrunk(first.call, simpler, fails) is not first.call:
                notes.append(f"before it was shrunk, {describe_mismatch(wrong)}")
            elif not fails(first.call):
                notes.append(
                    "the same call on its own passes, so the fault depends on other calls, and the repro passes"
                )
        except Exception as error:  # the fault is found, so it must not end up among what was not tested
            notes.append(f"it may not be the smallest case, because a further call raised {summary(error)}")
        self._keep(name, site, last[0].oracle.write_up(last[1]), (f"the call is {last[0].call.text()}", *notes))

    def _keep(self, name: str, site: Site, finding: Finding, notes: Sequence[str]) -> None:
        finding = replace(finding, layer=site.module, line=site.line, diagnosis=(_where(site), *notes))
        if finding.excuse is None:
            self._found.add(name if finding.case.upstream else (name, site.file, site.line))
            self.report.findings.append(finding)
        elif all(each.op != name for each in self.report.warnings):  # its later calls may yet show an error
            self.report.warnings.append(finding)

    def finish(self, skipped: Counter[str]) -> None:
        report = self.report
        report.not_tested += [f"{listed(names)}: {reason}" for reason, names in self._left_out.items()]
        if skipped:
            report.notes.append(f"Repeats of a call that was judged, which were passed over: {skipped.total():,}.")
        for name, site in self._doubted.items():
            if all(each.op != name for each in report.findings):
                report.problems.append(f"{name} ({_where(site)}) {_IN_DOUBT}")
        if not report.cases:
            report.problems.append("no op was judged. Run a torch step inside the block, in the same thread.")
