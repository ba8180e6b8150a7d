"""Results as JSON-ready dictionaries: the form in which they leave a worker, and in which `--json` stores them."""

import base64
import json
import shlex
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
        **{key: getattr(check, key) for key in ("name", "backend", "dtype", "device", "cases")},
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

    def write(self, path: Path) -> None:
        def in_order(records: list[Record]) -> list[Record]:  # whichever worker finished first
            return sorted(records, key=lambda record: (record["name"], record["backend"], record["dtype"]))

        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        document |= {"checks": in_order(self.checks), "findings": in_order(self.findings)}
        store.write_atomically(path, (json.dumps(document, indent=1) + "\n").encode())
