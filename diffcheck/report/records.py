"""Results as JSON-ready dictionaries: the form in which they leave a worker, and in which `--json` stores them."""

import base64
import json
import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from diffcheck.findings import store
from diffcheck.oracle.verdict import Status

if TYPE_CHECKING:
    from diffcheck.findings.finding import Finding
    from diffcheck.search.explore import Check

FORMAT = "diffcheck-results"
VERSION = 1

Record: TypeAlias = dict[str, Any]


def check_record(check: "Check") -> Record:
    return {
        **{key: getattr(check, key) for key in ("name", "backend", "path", "dtype", "device", "cases")},
        "counts": {str(status): check.counts[status] for status in Status},
        "triggers": dict(sorted(check.triggers.items())),
        "missed_triggers": check.missed,
        "conventions": sorted(check.conventions),
        "closeness": round(check.closeness, 3),
        "unsupported": check.refusal or None,
        "inconclusive": check.inconclusive or None,
    }


def finding_record(finding: "Finding") -> Record:
    """An error carries its files with it: a worker may share no folder with the controller."""
    record: Record = {"name": finding.case.op, "backend": finding.subject.backend, "dtype": finding.case.dtype}
    record |= {"path": finding.subject.path, "title": finding.title}
    record |= {"known": finding.excuse is not None, "deviation": finding.excuse, "message": str(finding)}
    if finding.excuse is None:
        files = finding.files()
        contents = {suffix: base64.b64encode(content).decode() for suffix, content in files.contents.items()}
        record["files"] = {"stem": files.stem, "contents": contents}
    return record


def replay_command(path: Path, modules: tuple[str, ...] = ()) -> str:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return shlex.join(["diffcheck", "replay", str(shown), *(f"--module={module}" for module in modules)])


def keep(record: Record, folder: Path) -> Path:
    """Writes a finding's fixture and repro."""
    contents = {suffix: base64.b64decode(text) for suffix, text in record["files"]["contents"].items()}
    return store.save(folder, store.Files(record["files"]["stem"], contents))


def _target(record: Record) -> tuple[str, ...]:
    return record["name"], record["backend"], record["path"], record["dtype"]


@dataclass
class Results:
    seed: int
    checks: list[Record] = field(default_factory=list)
    findings: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # checks that neither passed nor found anything
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False

    @property
    def errors(self) -> list[Record]:
        return [finding for finding in self.findings if not finding["known"]]

    def add_check(self, check: Record) -> None:
        """A hunt comes back to a check many times; its rounds are added up."""
        earlier = next((each for each in self.checks if _target(each) == _target(check)), None)
        if earlier is None:
            self.checks.append(check)
            return
        for key in ("counts", "triggers"):
            earlier[key] = {
                name: earlier[key].get(name, 0) + check[key].get(name, 0) for name in earlier[key] | check[key]
            }
        earlier["cases"] += check["cases"]
        earlier["missed_triggers"] = [name for name in earlier["missed_triggers"] if name in check["missed_triggers"]]
        earlier["conventions"] = sorted({*earlier["conventions"], *check["conventions"]})
        earlier["closeness"] = max(earlier["closeness"], check["closeness"])
        earlier["unsupported"] = earlier["unsupported"] and check["unsupported"]

    def add_finding(self, finding: Record) -> None:
        same = (each for each in self.findings if each["deviation"] == finding["deviation"])
        if not finding["known"] or all(_target(each) != _target(finding) for each in same):
            self.findings.append(finding)

    def messages(self) -> list[str]:
        """The errors, with those of one op, backend and result as one: they nearly always have one cause."""
        groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)
        for finding in sorted(self.errors, key=lambda each: (each["name"], each["dtype"] != "float32", _target(each))):
            groups[finding["name"], finding["backend"], finding["title"]].append(finding)
        return [
            "\n  likewise ".join(
                [first["message"], *(f"in {f['dtype']} ({f['path']}): {f.get('fixture')}" for f in others)]
            )
            for first, *others in groups.values()
        ]

    def write(self, path: Path) -> None:
        def in_order(records: list[Record]) -> list[Record]:  # whichever worker finished first
            return sorted(records, key=_target)

        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        document |= {"checks": in_order(self.checks), "findings": in_order(self.findings)}
        store.write_atomically(path, (json.dumps(document, indent=1) + "\n").encode())
