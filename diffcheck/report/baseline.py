"""Reads an earlier run's results as a baseline: the findings that a later run takes as known."""

import base64
import hashlib
import re
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.search.symptoms import BASELINE, symptom_in

from . import saved
from .records import LARGEST_STORED, Record, stored_record
from .results import Results, target

_REMEDY = "Give what `diffcheck run --json` wrote"
_KEPT = ("name", "backend", "path", "dtype", "title", "message", "symptoms", "fixture", "stored")


class Baseline(TypedDict):
    """Plain data, since it travels to workers that may share no folder with us."""

    digest: str
    findings: list[Record]  # each with `symptoms`, and with `stored` if its case is at hand
    checks: list[Record]  # those that met symptoms
    notes: list[str]


def stored_case(stored: Mapping[str, str]) -> fixture.Fixture:
    """Raises ValueError if it is damaged."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.json")
        path.write_bytes(stored["fixture"].encode())
        if "arrays" in stored:
            path.with_suffix(".safetensors").write_bytes(base64.b64decode(stored["arrays"], validate=True))
        try:
            return fixture.load(path)
        except UsageError as error:
            raise ValueError(str(error).removeprefix(f"{path}: ").partition(". ")[0]) from None


def _require_its_own(stored: Mapping[str, str], finding: Record) -> None:
    found = stored_case(stored)
    if (found.case.op, found.backend, found.path, found.case.dtype) != target(finding) or found.subject is not None:
        raise ValueError("it is a case of something else")


def _from_files(finding: Record, beside: Path) -> Record | None:
    """The case of a finding that holds only its fixture's path. The folder may have moved along with the results."""
    named = Path(finding.get("fixture", ""))
    for path in (named, Path(*named.parts[-2:]), beside / Path(*named.parts[-2:]), beside / named.name):
        with suppress(OSError, ValueError):
            parts = [each for each in (path, path.with_suffix(".safetensors")) if each.is_file()]
            if path in parts and sum(each.stat().st_size for each in parts) <= saved.MAX_BYTES:
                stored = stored_record({each.suffix: each.read_bytes() for each in parts})
                _require_its_own(stored, finding)
                return stored
    return None


def _symptoms_in_words(finding: Record) -> list[str]:
    others = re.findall(r"^  also ((.+?)(?: at \[[\d, ]*\])?: got \S+, expected .+)$", finding["message"], re.MULTILINE)
    first = symptom_in(finding["title"], finding.get("detail", {}).get("failure", ""))
    return [first, *(symptom_in(f"wrong {result}", failure) for failure, result in others)]


def _results(path: Path, device: str, backends: Collection[str]) -> Results:
    runs, _ = saved.load([path])
    if path not in runs or "subject" in runs[path].settings:
        command = "check" if runs else "stability"
        raise UsageError(f"{path}: results of `diffcheck {command}`, which are no baseline. {_REMEDY}.")
    results = runs[path]
    if (theirs := results.settings.get("device")) != device:
        raise UsageError(f"{path}: a baseline for the device {theirs}, but this run is on {device}. {_REMEDY} there.")
    if results.checks and not any(each["backend"] in backends for each in results.checks):
        raise UsageError(f"{path}: a baseline with no check on {' or '.join(backends)}. {_REMEDY} for those.")
    return results


def _what_it_lacks(results: Results, taken: list[Record], shard: tuple[int, int] | None) -> list[str]:
    old, caseless = (sum(key not in each for each in taken) for key in ("symptoms", "stored"))
    lacks = {
        f"{old} of the baseline's findings are from an older diffcheck, which stopped soon after a failure and didn't "
        "count the failing cases. So old faults may show as new, and one that spreads goes unseen. Save the results of "
        "this run as the baseline.": old,
        f"{caseless} of the baseline's findings have no case in it, and their fixtures weren't found. They stay known, "
        "and can't be reported as fixed.": caseless,
        "The baseline's run was interrupted, so old faults may show as new.": results.interrupted,
        "The baseline is one shard, so old faults of the others show as new. `diffcheck merge --json` joins them.": (
            results.shard not in (None, shard)
        ),
    }
    return [text for text, holds in lacks.items() if holds]


def load(path: Path, device: str, targets: Collection[tuple[str, ...]], shard: tuple[int, int] | None) -> Baseline:
    """What it holds of a run that checks these targets."""
    results = _results(path, device, sorted({backend for _, backend, _, _ in targets}))
    open_findings = [each for each in results.findings if not each["known"] or each["deviation"] == BASELINE]
    # A fault that one path shows is known on the others too: which of them meet it depends on the seed.
    checked = {(name, backend, dtype) for name, backend, _, dtype in targets}
    taken = [each for each in open_findings if (each["name"], each["backend"], each["dtype"]) in checked]
    for finding in taken:
        try:
            if "stored" in finding:
                _require_its_own(finding["stored"], finding)
            elif stored := _from_files(finding, path.parent):
                finding["stored"] = stored
        except ValueError as error:
            raise UsageError(
                f"{path}: damaged results: the case of {'-'.join(target(finding))}: {error}. Restore the file, or run "
                "again with --json."
            ) from None
    notes = _what_it_lacks(results, taken, shard)
    if left_out := sum(target(each) not in targets for each in open_findings):
        notes.append(f"{left_out} of the baseline's findings lie outside this run, and are not in its results.")
    findings = [
        {"symptoms": _symptoms_in_words(each)} | {key: each[key] for key in _KEPT if key in each} for each in taken
    ]
    counted = [each for each in results.checks if each.get("symptoms")]
    checks = [{key: each[key] for key in (*_KEPT[:4], "cases", "symptoms")} for each in counted]
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:10]
    return {"digest": digest, "findings": findings, "checks": checks, "notes": notes}


def still_known(finding: Record, symptoms: Collection[str]) -> Record:
    """As this run's results hold it, so that they can be the next baseline."""
    record: Record = finding | {"known": True, "deviation": BASELINE, "symptoms": sorted(symptoms)}
    if sum(map(len, record.get("stored", {}).values())) > LARGEST_STORED:
        del record["stored"]
    return record
