"""Every op and optimizer by backend and dtype, and the known deviations. The plugin supplies the parameters."""

import pytest

from diffcheck.findings import fixture
from diffcheck.findings.deviation import Known
from diffcheck.findings.finding import Finding
from diffcheck.frameworks.backends import version
from diffcheck.optim import is_optimizer
from diffcheck.oracle.verdict import Status
from diffcheck.report.records import Record, check_record, finding_record
from diffcheck.search.explore import Budget, examples_by_dtype, explore
from diffcheck.search.replay import own_search, replay_own
from diffcheck.suite.plugin import SELECTION


def test_op(op_check: tuple[str, str, str], outbox: Record, pytestconfig: pytest.Config) -> None:
    (name, backend, dtype), chosen = op_check, pytestconfig.stash[SELECTION]
    examples = chosen.effort.trajectories if is_optimizer(name) else chosen.effort.examples
    budget = Budget(examples_by_dtype(examples, chosen.dtypes)[dtype], chosen.seed, chosen.effort.signatures.get(dtype))
    found: list[Finding] = []
    try:
        search = own_search(name, backend, chosen.device, strict=chosen.strict)
        check = explore(search, dtype, budget, on_finding=found.append)
    except KeyboardInterrupt:  # no report will be sent for this test
        for finding in found:
            finding.save(chosen.out)
        raise
    outbox["findings"] += map(finding_record, [*check.findings, *check.excused.values()])
    outbox["checks"].append(check_record(check))
    if check.findings:
        pytest.fail("\n".join(map(str, check.findings)), pytrace=False)
    if check.inconclusive:
        outbox["problems"].append(f"{name} on {backend}, {dtype}: {check.inconclusive}")
        pytest.fail(outbox["problems"][-1], pytrace=False)
    if check.refusal:
        pytest.skip(f"unsupported: {check.refusal}")


def test_known_deviation(deviation: Known, outbox: Record) -> None:
    replayed = replay_own(fixture.load(deviation.fixture), deviation.fixture)
    if replayed.finding is None:
        here = f"{deviation.backend} {version(deviation.backend)}"
        outbox["notes"].append(
            f"{deviation.name} doesn't reproduce with {here}: fixed upstream, or absent on this machine."
        )
    elif replayed.status is Status.FAILED:
        outbox["findings"].append(finding_record(replayed.finding))
        pytest.fail(str(replayed.finding), pytrace=False)
