"""The HTML report: one file, with its script, style and data inside."""

import importlib.util
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

from diffcheck.errors import UsageError
from diffcheck.oracle.allowance import FAILS_AT
from diffcheck.running import registry
from diffcheck.search.symptoms import symptom_in
from diffcheck.stability.trial import UNSUPPORTED
from diffcheck.strategies.formats import FORMATS

from .records import Record
from .results import Results, target

STATES = {
    "finding": "new finding",
    "open": "no verdict",
    "known": "warning",
    "passed": "passed",
    "untested": "not tested",
}
_RANKS = {"wrong ": 1, "the ": 1, "breaks ": 1, "inaccurate ": 2}  # by how a symptom begins; all others come first


def _paths() -> list[str]:
    """The usual ones first."""
    return [*(each.route().name for each in reversed(registry.backends().values())), *registry.path_names()]


def require_libraries() -> None:
    if not all(map(importlib.util.find_spec, ("jinja2", "plotly"))):
        raise UsageError('HTML needs plotly and Jinja2. Run: pip install plotly jinja2, or install the extra "report".')


def _in_order(names: set[str], usual: Sequence[str]) -> list[str]:
    return [each for each in usual if each in names] + sorted(names - set(usual))


@dataclass
class _Op:
    name: str
    anchor: str  # a number, since a user's name may hold anything
    checks: list[Record] = field(default_factory=list)
    findings: list[Record] = field(default_factory=list)

    def cell(self, backend: str, dtype: str) -> Record:
        checks, findings = (
            [each for each in records if (each["backend"], each["dtype"]) == (backend, dtype)]
            for records in (self.checks, self.findings)
        )
        cases, error = sum(each["cases"] for each in checks), next((f for f in findings if not f["known"]), None)
        applies = (error, any(each["inconclusive"] for each in checks), findings, cases, True)
        state = next(state for state, does in zip(STATES, applies, strict=True) if does)
        link = error["anchor"] if error else self.anchor
        return {"state": state, "cases": cases, "link": link, "backend": backend, "dtype": dtype}

    @property
    def deviations(self) -> dict[str, list[Record]]:
        met = defaultdict(list)
        for each in (each for each in self.findings if each["known"]):
            met[each["deviation"]].append(each)
        return met

    @property
    def regimes(self) -> list[tuple[str, int, int]]:
        """Each with its judged cases, and its others."""
        judged, others = Counter[str](), Counter[str]()
        for check in self.checks:
            judged.update(check["triggers"])
            others.update(check["unjudged_triggers"])
        return [(name, judged[name], others[name]) for name in sorted({*judged, *others})]

    @property
    def errors(self) -> dict[str, dict[str, Record]]:
        """By dtype and backend: the errors on the first path that ran, and the failures on all."""
        series: dict[str, dict[str, Record]] = defaultdict(dict)
        for check in (each for each in self.checks if each["errors"] or each.get("failures")):
            own = series[check["dtype"]].setdefault(check["backend"], {"errors": [], "failures": []})
            own["errors"] = own["errors"] or check["errors"]
            own["failures"] += check.get("failures", [])
        return series


def _urgency(group: list[Record]) -> tuple[int, bool, int]:
    """What breaks a run comes before what is merely imprecise, then what fails in float32, then in more checks."""
    symptoms = [symptom_in(each["title"], each.get("detail", {}).get("failure", "")) for each in group]
    ranks = (next((rank for start, rank in _RANKS.items() if each.startswith(start)), 0) for each in symptoms)
    return min(ranks), all(each["dtype"] != "float32" for each in group), -len(group)


def _run_view(results: Results) -> Record:
    groups = [
        [each | {"anchor": f"finding-{number}-{place}"} for place, each in enumerate(group, 1)]
        for number, group in enumerate(sorted(results.groups(), key=_urgency), 1)
    ]
    findings = [each for group in groups for each in group] + [each for each in results.findings if each["known"]]
    records = [*results.checks, *findings]
    backends, paths, dtypes = (
        _in_order({each[key] for each in records}, usual)
        for key, usual in (("backend", list(registry.backends())), ("path", _paths()), ("dtype", list(FORMATS)))
    )
    ops = {name: _Op(name, f"op-{number}") for number, name in enumerate(sorted({each["name"] for each in records}))}

    def place(check: Record) -> tuple[int, ...]:
        return tuple(names.index(at) for names, at in zip((backends, paths, dtypes), target(check)[1:], strict=True))

    for check in sorted(results.checks, key=place):
        ops[check["name"]].checks.append(check)
    for finding in findings:
        ops[finding["name"]].findings.append(finding)
    rows = [(op, [op.cell(backend, dtype) for backend in backends for dtype in dtypes]) for op in ops.values()]
    tally = Counter(cell["state"] for _, cells in rows for cell in cells)
    warnings = sorted({(name, op.name): op.anchor for op in ops.values() for name in op.deviations}.items())
    view = {"results": results, "groups": groups, "backends": backends, "dtypes": dtypes}
    return view | {"rows": rows, "tally": tally, "warnings": warnings}


def _stability_view(trials: Sequence[Record]) -> Record:
    scenarios = defaultdict(list)
    for trial in trials:
        scenarios[trial["scenario"]].append(trial)
    failed = [each for each in trials if not each["passed"] and each["cause"] != UNSUPPORTED]
    shared = sum(each.get("blame") in ("hyperparameters", "dtype") for each in failed)
    passed = sum(each["passed"] for each in trials)
    state = "finding" if len(failed) > shared else "known" if failed else "passed" if passed else "open"
    verdict = f"Stability: {len(failed)} of {len(trials)} trials failed"
    verdict += f", {shared} of them as the reference does." if shared else "."
    said = (", ".join(f"{name}={value}" for name, value in each.get("settings", {}).items()) for each in trials)
    return {
        "scenarios": scenarios,
        "state": state,
        "verdict": verdict,
        "settings": list(filter(None, dict.fromkeys(said))),
    }


def page(
    results: Results | None = None,
    trials: Sequence[Record] = (),
    comparison: Record | None = None,
    model: Record | None = None,
) -> str:
    require_libraries()
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("diffcheck.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    stability = _stability_view(trials) if trials else None
    verdicts = (
        [("passed" if results.is_clean else "finding" if results.errors else "open", results.verdict)]
        if results
        else []
    )
    verdicts += [(stability["state"], stability["verdict"])] if stability else []
    return environment.get_template("report.html").render(
        banner=verdicts
        and (min((state for state, _ in verdicts), key=list(STATES).index), " ".join(x for _, x in verdicts)),
        run=results and _run_view(results),
        stability=stability,
        fails_at=FAILS_AT,
        comparison=comparison,
        model=model,
        states=STATES,
        version=version("diffcheck-ops"),
        plotly=get_plotlyjs(),
    )
