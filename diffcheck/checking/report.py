"""What `check` returns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape

from diffcheck.core.verdict import JUDGED, Status
from diffcheck.findings.finding import Finding
from diffcheck.search.accuracy.resolution import Accuracy, evidence
from diffcheck.search.check import Check


@dataclass(repr=False)
class Report:
    subject: str
    findings: list[Finding] = field(default_factory=list)  # errors only
    warnings: list[Finding] = field(default_factory=list)  # one for each excuse that was met
    problems: list[str] = field(default_factory=list)  # why it is no pass, although nothing was found
    counts: Counter[str] = field(default_factory=Counter)  # cases by status
    not_tested: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)  # not public: one for each dtype, for the report page
    accuracy: list[Accuracy] = field(default_factory=list)  # a row for each dtype and result
    reached: list[str] = field(default_factory=list)  # the kinds of trigger that a judged case had

    @property
    def ok(self) -> bool:
        return not self.findings and not self.problems

    @property
    def cases(self) -> int:
        """How many were judged, shrinking aside."""
        return sum(self.counts[status] for status in JUDGED)

    @property
    def warning_lines(self) -> list[str]:
        said = ((each.case.dtype, each.title, *each.diagnosis[:1], each.excuse_text) for each in self.warnings)
        return [f"  warning: {': '.join(parts)}" for parts in said]

    def warn(self, findings: Iterable[Finding]) -> None:
        """Not public. The first finding of each excuse is kept."""
        self.warnings += [each for each in findings if all(each.excuse != kept.excuse for kept in self.warnings)]

    def _repr_html_(self) -> str:
        """For a notebook."""
        rows: list[tuple[str, str]] = [(each.severity, str(each)) for each in (*self.findings, *self.warnings)]
        rows += [("no verdict", each) for each in self.problems]
        rows += [("ok", evidence(self.accuracy))] if self.ok and self.accuracy else []
        rows += [*(("note", each) for each in self.notes), *(("not tested", each) for each in self.not_tested)]
        left = 'style="text-align: left; white-space: pre-wrap"'
        cells = "".join(f"<tr><th>{kind}</th><td><pre {left}>{escape(text)}</pre></td></tr>" for kind, text in rows)
        return f'<table><tr><th colspan="2" {left}>{escape(repr(self))}</th></tr>{cells}</table>'

    def __bool__(self) -> bool:  # `assert check(...)` must not always pass
        return self.ok

    def __repr__(self) -> str:
        verdict = "ok" if self.ok else "FAILED" if self.findings else "INCONCLUSIVE"
        counts = ", ".join(f"{self.counts[status]} {status}" for status in Status)
        warned = f", {len(self.warnings)} warning{'s' if len(self.warnings) > 1 else ''}" if self.warnings else ""
        return f"{self.subject}: {verdict} ({counts}){warned}"

    def __str__(self) -> str:
        lines = [*(f"{finding}\n" for finding in self.findings), repr(self)]
        lines += [f"  no verdict: {problem}" for problem in self.problems]
        lines += [f"  ok: {evidence(self.accuracy)}"] if self.ok and self.accuracy else []
        lines += self.warning_lines
        lines += [f"  {note}" for note in self.notes]
        if self.reached and not self.findings:
            further = sum(each.further for each in self.checks)
            lines.append(f"  reached{f', with {further} rarer cases' if further else ''}: {'; '.join(self.reached)}")
        return "\n".join(lines + ([f"  not tested: {'; '.join(self.not_tested)}"] if self.not_tested else []))
