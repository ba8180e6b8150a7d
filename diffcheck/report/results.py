"""The results of one run, or of all its shards."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from diffcheck.errors import UsageError
from diffcheck.search.symptoms import BASELINE

from .records import Record, check_record, finding_record, keep

if TYPE_CHECKING:
    from diffcheck.checking.report import Report

FORMAT = "diffcheck-results"
VERSION = 1


def target(record: Record) -> tuple[str, ...]:
    return record["name"], record["backend"], record["path"], record["dtype"]


def _added(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    return {name: first.get(name, 0) + second.get(name, 0) for name in {**first, **second}}


@dataclass
class Results:
    seed: int
    settings: Record = field(default_factory=dict)  # all that shards of one run have in common
    shard: tuple[int, int] | None = None
    checks: list[Record] = field(default_factory=list)
    findings: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # checks that neither passed nor found anything
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False
    fixed: list[Record] = field(default_factory=list)  # the baseline's findings whose cases pass now

    def __post_init__(self) -> None:
        self._by_target = {target(each): each for each in self.checks}

    @property
    def errors(self) -> list[Record]:
        return [finding for finding in self.findings if not finding["known"]]

    @property
    def from_baseline(self) -> list[Record]:
        return [finding for finding in self.findings if finding["deviation"] == BASELINE]

    @property
    def deviations(self) -> set[str]:
        return {finding["deviation"] for finding in self.findings if finding["known"]} - {BASELINE}

    @property
    def is_clean(self) -> bool:
        return not (self.errors or self.problems or self.interrupted)

    @property
    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for check in self.checks:
            counts.update(check["counts"])
        return counts

    @property
    def verdict(self) -> str:
        count, stopped = len(self.messages()), "Interrupted. " if self.interrupted else ""
        problems = f", {len(self.problems)} checks without a verdict" if self.problems else ""
        shard = f", shard {self.shard[0]}/{self.shard[1]}" if self.shard else ""
        findings = f"finding{'' if count == 1 else 's'}"
        if "baseline" in self.settings:
            findings = f"new {findings}, {len(self.from_baseline)} known from the baseline, {len(self.fixed)} fixed"
        return f"{stopped}Seed {self.seed}{shard}: {count} {findings}{problems}."

    def fixed_lines(self) -> list[str]:
        return sorted("Fixed: {name} on {backend} ({path}), {dtype}: {title}".format(**each) for each in self.fixed)

    def require_a_judged_case(self) -> None:
        """For a whole run. One shard of it may well hold nothing, or only what its framework refuses."""
        if self.is_clean and self.shard is None and not any(check["cases"] for check in self.checks):
            reason = next(
                (f" {each['name']}: {each['unsupported']}." for each in self.checks if each["unsupported"]), ""
            )
            self.problems.append(f"No case was judged.{reason} Choose other names, backends or dtypes, or more time.")

    def add_check(self, check: Record) -> None:
        """A hunt comes back to a check many times; its rounds are added up."""
        earlier = self._by_target.setdefault(target(check), check)
        if earlier is check:
            self.checks.append(check)
            return
        for key in ("counts", "triggers", "unjudged_triggers"):
            earlier[key] = _added(earlier[key], check[key])
        earlier["cases"] += check["cases"]
        earlier["missed_triggers"] = [name for name in earlier["missed_triggers"] if name in check["missed_triggers"]]
        earlier["conventions"] = sorted({*earlier["conventions"], *check["conventions"]})
        earlier["closeness"] = max(earlier["closeness"], check["closeness"])
        closest_last = sorted([*earlier["errors"], *check["errors"]], key=lambda row: (row[0], row[1] / row[2]))
        earlier["errors"] = list({row[0]: row for row in closest_last}.values())
        earlier["failures"] = sorted(
            map(list, dict([*check.get("failures", ()), *earlier.get("failures", ())]).items())
        )
        if check.get("accuracy"):
            earlier["accuracy"] = check["accuracy"]
        earlier["unsupported"] = earlier["unsupported"] and check["unsupported"]

    def add_finding(self, finding: Record) -> None:
        """A known deviation is kept once for each check, and any other finding once for each case and title."""

        def identity(each: Record) -> tuple[object, ...]:
            is_deviation = each["deviation"] not in (None, BASELINE)
            case = () if is_deviation else (each["title"], each.get("fixture", each["message"]))
            return (*target(each), each["deviation"], *case)

        if identity(finding) not in map(identity, (x for x in self.findings if x["name"] == finding["name"])):
            self.findings.append(finding)

    def groups(self) -> list[list[Record]]:
        """The errors, with those of one op, backend and result together: they nearly always have one cause."""
        groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)
        for finding in sorted(self.errors, key=lambda each: (each["name"], each["dtype"] != "float32", target(each))):
            groups[finding["name"], finding["backend"], finding["title"]].append(finding)
        return list(groups.values())

    def messages(self) -> list[str]:
        return [
            "\n  likewise ".join(
                [first["message"], *(f"in {f['dtype']} ({f['path']}): {f.get('fixture')}" for f in others)]
            )
            for first, *others in self.groups()
        ]

    def to_json(self) -> str:
        """In an order that doesn't depend on which worker finished first."""
        document = {"format": FORMAT, "version": VERSION, "seed": self.seed, "settings": self.settings}
        document |= {"shard": self.shard, "interrupted": self.interrupted}
        document |= {"problems": sorted(self.problems), "notes": sorted(self.notes)}
        document |= {"findings": sorted(self.findings, key=lambda each: (target(each), each["message"]))}
        if self.fixed:
            document["fixed"] = sorted(self.fixed, key=lambda each: (target(each), each["title"]))
        return json.dumps(document | {"checks": sorted(self.checks, key=target)}) + "\n"


def results_of(report: "Report", seed: int, folder: Path) -> Results:
    """Those of a user's check, whose findings are kept in `folder`."""
    notes = [*report.notes, *(f"Not tested: {each}." for each in report.not_tested)]
    results = Results(seed, {"subject": report.subject}, problems=list(report.problems), notes=notes)
    for check in report.checks:
        results.add_check(check_record(check))
    for record in map(finding_record, [*report.findings, *report.warnings]):
        if not record["known"]:
            record["fixture"] = str(keep(record, folder))
            del record["files"]
        results.add_finding(record)
    return results


def merged(shards: Mapping[Path, Results]) -> Results:
    """The whole run. A shard that is missing is a check without a verdict."""
    (first_path, first), seen = next(iter(shards.items())), dict[int, Path]()
    count, whole = first.shard[1] if first.shard else 1, Results(first.seed, first.settings)
    for path, each in shards.items():
        number, of = each.shard or (1, 1)
        ours, theirs = ({"seed": r.seed, **r.settings} for r in (first, each))
        differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        differing += [] if of == count else ["shards"]
        if differing:
            raise UsageError(f"{path} and {first_path} differ in {', '.join(differing)}. Give the shards of one run.")
        if seen.setdefault(number, path) != path:
            raise UsageError(f"{path} and {seen[number]} are both shard {number}/{count}. Give each shard once.")
        for check in each.checks:
            whole.add_check(check)
        for finding in each.findings:
            whole.add_finding(finding)
        whole.problems += each.problems
        whole.notes += [note for note in each.notes if note not in whole.notes]
        whole.fixed += each.fixed
        whole.interrupted |= each.interrupted
    whole.problems += [f"Shard {n}/{count} is missing." for n in range(1, count + 1) if n not in seen]
    whole.require_a_judged_case()
    return whole
