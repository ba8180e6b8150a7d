"""Puts into a report what the checks in each dtype have shown, and what they have not."""

import re
from collections import Counter
from collections.abc import Sequence

from diffcheck.core.verdict import Status
from diffcheck.search.check import Check
from diffcheck.search.explore import EXAMPLES

from .prepare import Prepared
from .report import Report

_MOST_REASONS = 4


def _unresolved(checked: Check) -> list[str]:
    coarse = [f"errors of 10% in the {row.result} in {row.dtype}" for row in checked.accuracy if row.is_too_coarse]
    coarse += [f"the size of the {', '.join(checked.untold)}: 0, or lost in rounding"] if checked.untold else []
    return coarse + (
        [f"accuracy in {checked.dtype} with {', '.join(checked.unmeasured)}"] if checked.unmeasured else []
    )


def _refused(reasons: Counter[str]) -> list[str]:
    """Reasons that differ only in their numbers are one."""
    alike: dict[str, list[str]] = {}
    for reason in reasons.elements():
        alike.setdefault(re.sub(r"\d+", "", reason), []).append(reason)
    commonest = sorted(alike.values(), key=len, reverse=True)[:_MOST_REASONS]
    return [f"{len(each)} case{'s' if each[1:] else ''} where {each[0][:200].rstrip('.')}" for each in commonest]


def _kinds(triggers: Counter[str]) -> list[str]:
    """Without the dimension or the variant that each aims at."""
    return list(dict.fromkeys(re.sub(r" \(.*|:.*", "", name) for name in triggers))


def _cut_short(prepared: Prepared, checks: Sequence[Check], report: Report) -> None:
    """A dtype that got too little time is untested. If all did, or a property is required, there is no verdict."""
    cut = [each for each in checks if each.cut_short]
    is_final = prepared.search.oracle.require or all(each.inconclusive for each in checks)
    for checked in cut:
        is_void = checked.inconclusive and EXAMPLES in checked.cut_short
        parts = "all" if is_void else f"some or all of {' and '.join(checked.cut_short)}"
        (report.problems if is_final else report.not_tested).append(f"{parts} in {checked.dtype}, for lack of time")


def tally(prepared: Prepared, checks: Sequence[Check], report: Report) -> None:
    refusals: list[str] = []
    reasons = Counter(prepared.refusals)
    report.counts.update([str(Status.UNSUPPORTED)] * reasons.total())
    for checked in checks:
        report.checks.append(checked)
        report.findings += checked.findings
        report.counts.update({str(status): count for status, count in checked.counts.items()})
        if checked.inconclusive and EXAMPLES not in checked.cut_short:
            report.problems.append(f"{checked.dtype}: {checked.inconclusive}")
        report.notes += [note for note in sorted(checked.conventions) if note not in report.notes]
        refusals += [f"{checked.dtype}, which is refused: {checked.refusal}"] if checked.refusal else []
        reasons += Counter() if checked.refusal else checked.refusals
        report.warn(checked.excused.values())
        report.accuracy += checked.accuracy
        report.reached += [kind for kind in _kinds(checked.triggers) if kind not in report.reached]
        report.not_tested += _unresolved(checked)
    (report.problems if len(refusals) == len(prepared.dtypes) else report.not_tested).extend(refusals)
    report.not_tested += _refused(reasons)
    _cut_short(prepared, checks, report)
    if skipped := [dtype for dtype in prepared.dtypes if all(each.dtype != dtype for each in checks)]:
        report.not_tested.append(f"{' and '.join(skipped)}, since the search stopped at its findings")
    oracle = prepared.search.oracle
    for name in (each for each in oracle.subject.callings if each in oracle.require and not report.findings):
        if checks and not any(name in each.triggers for each in checks):
            report.problems.append(f"{name} is required, but no case could judge it")
    for lacking in oracle.subject.left_out:
        if lacking in oracle.require:
            report.problems.append(f"{lacking} is required, but {oracle.subject.backend} can't judge it")
        else:
            report.not_tested.append(lacking)
    missed = {name for each in checks for name in each.missed if not any(name in x.triggers for x in checks)}
    if missed and not report.findings:
        report.not_tested.append(f"triggers that no judged case reached: {', '.join(sorted(missed))}")
