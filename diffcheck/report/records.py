"""Checks and findings as dictionaries: the form in which they leave a worker, and in which `--json` stores them."""

import base64
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from diffcheck.core.verdict import Status
from diffcheck.findings import store
from diffcheck.findings.wording import describe_mismatch
from diffcheck.search.symptoms import symptoms_of

if TYPE_CHECKING:
    from diffcheck.findings.finding import Finding
    from diffcheck.search.accuracy.resolution import Accuracy
    from diffcheck.search.check import Check

_LONGEST_REPRO = 200_000  # characters; a longer one is only written beside its fixture
LARGEST_STORED = 2**20  # likewise a case

Record: TypeAlias = dict[str, Any]


def _accuracy_record(row: "Accuracy") -> Record:
    numbers = {"excess": row.excess, "bias": row.bias, "resolution": row.resolution}
    stored = {name: float(f"{x:.3g}") if x is not None and math.isfinite(x) else None for name, x in numbers.items()}
    return {"result": row.result, **stored}


def check_record(check: "Check") -> Record:
    return {
        **{key: getattr(check, key) for key in ("name", "backend", "path", "dtype", "device", "cases")},
        "counts": {str(status): check.counts[status] for status in Status},
        "triggers": dict(sorted(check.triggers.items())),
        "unjudged_triggers": dict(sorted(check.unjudged.items())),
        "missed_triggers": check.missed,
        "conventions": sorted(check.conventions),
        "closeness": round(check.closeness, 3),
        "errors": [[decade, *(float(f"{x:.3g}") for x in pair)] for decade, pair in sorted(check.errors.items())],
        "failures": [list(each) for each in sorted(check.failures.items())],
        "accuracy": [_accuracy_record(row) for row in check.accuracy],
        "unsupported": check.refusal or None,
        "inconclusive": check.inconclusive or None,
    }


def _detail(finding: "Finding", repro: str) -> Record:
    return {
        "headline": finding.headline,
        "case": finding.case_lines,
        "failure": describe_mismatch(finding.mismatches[0]),
        "values": finding.side_by_side,
        "diagnosis": list(finding.diagnosis),
        "repro": repro if len(repro) <= _LONGEST_REPRO else None,
        "picture": finding.picture and vars(finding.picture) | {"shape": list(finding.picture.shape)},
    }


def stored_record(contents: Mapping[str, bytes]) -> dict[str, str]:
    """A fixture's files, by their suffixes, as text."""
    stored = {"fixture": contents[".json"].decode()}
    if ".safetensors" in contents:
        stored["arrays"] = base64.b64encode(contents[".safetensors"]).decode()
    return stored


def finding_record(finding: "Finding") -> Record:
    """An error carries its files with it: a worker may share no folder with the controller."""
    record: Record = {"name": finding.case.op, "backend": finding.subject.backend, "dtype": finding.case.dtype}
    record |= {"path": finding.subject.route.name, "title": finding.title}
    record |= {"known": finding.excuse is not None, "deviation": finding.excuse, "message": str(finding)}
    if finding.excuse is None:
        files = finding.files()
        record["files"] = {"stem": files.stem, "contents": dict(files.contents)}
        record["detail"] = _detail(finding, files.contents[".py"].decode())
        record["symptoms"] = symptoms_of(finding)
        # A run's results may become a baseline, which is then whole in one file.
        if not finding.subject.is_users and len(files.contents.get(".safetensors", b"")) * 1.5 <= LARGEST_STORED:
            record["stored"] = stored_record(files.contents)
    return record


def replay_command(path: Path, modules: tuple[str, ...] = ()) -> str:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return shlex.join(["diffcheck", "replay", str(shown), *(f"--module={module}" for module in modules)])


def keep(record: Record, folder: Path) -> Path:
    """Writes a finding's fixture and repro."""
    return store.save(folder, store.Files(**record["files"]))
