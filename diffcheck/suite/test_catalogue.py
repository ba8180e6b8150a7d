"""Every op and optimizer by backend, path and dtype, and the known deviations. The plugin supplies the parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import pytest

from diffcheck.core.verdict import Status
from diffcheck.findings import fixture
from diffcheck.findings.deviation import Known
from diffcheck.findings.finding import Finding
from diffcheck.report.baseline import still_known
from diffcheck.report.records import Record, check_record, finding_record
from diffcheck.running.registry import find_backend, why_unavailable
from diffcheck.search.check import Check
from diffcheck.search.replay import own_search, replay_own
from diffcheck.search.symptoms import BASELINE, explore_fully, symptom_of
from diffcheck.suite.hunt import Hunt
from diffcheck.suite.plugin import KNOWN, SELECTION
from diffcheck.suite.selection import Selection, Target


@contextmanager
def _kept_if_interrupted(chosen: Selection) -> Iterator[list[Finding]]:
    found: list[Finding] = []
    try:
        yield found
    except KeyboardInterrupt:  # no report will be sent for this test
        for finding in found:
            finding.save(chosen.out)
        raise


def _send(check: Check, outbox: Record, symptoms: Mapping[str, int] | None = None) -> None:
    deviations = [each for excuse, each in check.excused.items() if excuse != BASELINE]
    outbox["findings"] += map(finding_record, [*check.findings, *deviations])
    outbox["checks"].append(check_record(check) | ({"symptoms": dict(sorted(symptoms.items()))} if symptoms else {}))
    if check.inconclusive:
        outbox["problems"].append(
            f"{check.name} on {check.backend} ({check.path}), {check.dtype}: {check.inconclusive}"
        )


def test_target(target: Target, outbox: Record, pytestconfig: pytest.Config) -> None:
    (name, backend, path, dtype), chosen = target, pytestconfig.stash[SELECTION]
    search = own_search(name, backend, chosen.device, path=path, strict=chosen.strict, require=chosen.require)
    known, budget = pytestconfig.stash[KNOWN], chosen.budget(target)
    with _kept_if_interrupted(chosen) as found, search.oracle.subject:
        check, symptoms = explore_fully(search, dtype, budget, known.of(target), known.shares(target), found.append)
    _send(check, outbox, symptoms)
    if check.findings:
        pytest.fail("\n".join(map(str, check.findings)), pytrace=False)
    if check.inconclusive:
        pytest.fail(outbox["problems"][-1], pytrace=False)
    if check.refusal:
        pytest.skip(f"unsupported: {check.refusal}")


def test_hunt(time_slice: int, hunt: Hunt, outbox: Record, pytestconfig: pytest.Config) -> None:
    with _kept_if_interrupted(pytestconfig.stash[SELECTION]) as found:
        for check in hunt.rounds(found.append):
            # A round starts anywhere in the plan, and proves no pass.
            _send(check if check.is_out_of_memory else replace(check, inconclusive=""), outbox)
    if found or outbox["problems"]:
        pytest.fail("\n".join(map(str, [*found, *outbox["problems"]])), pytrace=False)


def test_baseline(earlier: int, outbox: Record, pytestconfig: pytest.Config) -> None:
    known = pytestconfig.stash[KNOWN]
    record, (symptoms, finding, doubt) = known.findings[earlier], known.revisit(earlier)
    target = Target(*(record[key] for key in Target._fields))
    if not symptoms:
        outbox["fixed"].append(target._asdict() | {"title": record["title"]})
        return
    outbox["findings"].append(still_known(record, symptoms))
    if doubt:
        outbox["notes"].append(
            f"The baseline's {record['title']} in {'-'.join(target)} stays known, unjudged: {doubt}."
        )
    if finding is not None and (new := [x for x in finding.mismatches if not known.of(target)(symptom_of(x))]):
        finding = replace(finding, mismatches=tuple(new))
        outbox["findings"].append(finding_record(finding))
        pytest.fail(str(finding), pytrace=False)


def test_known_deviation(deviation: Known, outbox: Record) -> None:
    stored = fixture.load(deviation.fixture)
    if reason := why_unavailable(stored.backend, stored.device, stored.path):
        pytest.skip(reason)
    replayed = replay_own(stored, deviation.fixture)
    if replayed.status is Status.UNSUPPORTED:
        pytest.skip("its fixture can't be run here")
    if replayed.finding is None:
        here = f"{deviation.backend} {find_backend(deviation.backend).version}"
        outbox["notes"].append(
            f"{deviation.name} doesn't reproduce with {here}: fixed upstream, or absent on this machine."
        )
    elif replayed.status is Status.FAILED:
        outbox["findings"].append(finding_record(replayed.finding))
        pytest.fail(str(replayed.finding), pytrace=False)
