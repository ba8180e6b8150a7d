"""The closing summary of a run."""

import statistics
from collections import Counter, defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from diffcheck.errors import printable
from diffcheck.running import registry
from diffcheck.search.accuracy.resolution import percent

from .records import Record
from .results import Results


def _cell(checks: list[Record], findings: list[Record]) -> Text:
    if not checks:
        return Text("-", "dim")
    cases = sum(check["cases"] for check in checks)
    errors = sum(not finding["known"] for finding in findings)
    known = sum(check["counts"].get("known", 0) for check in checks)
    if errors:
        cell = Text(f"{errors} FAILED of {cases}", "bold red")
    elif any(check["inconclusive"] for check in checks):
        cell = Text(f"INCONCLUSIVE, {cases} judged", "bold red")
    elif cases == known:
        cell = Text(f"{known} known" if known else "not judged", "yellow")
    else:
        cell = Text(f"{cases - known} ok", "green").append(f", {known} known" if known else "", "yellow")
    paths = {check["path"] for check in checks if not check["unsupported"]}
    refused = dict.fromkeys(c["dtype"] if c["path"] in paths else c["path"] for c in checks if c["unsupported"])
    return cell.append(printable(f"\nno {' '.join(refused)}") if refused else "", "dim")


def _table(results: Results) -> Table:
    checks: dict[tuple[str, str], list[Record]] = defaultdict(list)
    findings: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for groups, records in ((checks, results.checks), (findings, results.findings)):
        for record in records:
            groups[record["name"], record["backend"]].append(record)
    order = {name: place for place, name in enumerate(registry.backends())}
    backends = sorted({backend for _, backend in checks}, key=lambda name: (order.get(name, len(order)), name))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("name", *backends, "out of range"):
        table.add_column(Text(printable(title)))
    for name in sorted({name for name, _ in checks}):
        counts = sum(
            (Counter(check["counts"]) for backend in backends for check in checks[name, backend]), Counter[str]()
        )
        cells = (_cell(checks[name, backend], findings[name, backend]) for backend in backends)
        table.add_row(Text(printable(name)), *cells, f"{counts['out of range'] / max(counts.total(), 1):.0%}")
    return table


def _resolution_lines(results: Results) -> list[str]:
    by_dtype: dict[str, list[float]] = defaultdict(list)
    for check in results.checks:
        by_dtype[check["dtype"]] += [row["resolution"] for row in check.get("accuracy", ()) if row["resolution"]]
    medians = [f"{percent(statistics.median(each))} in {dtype}" for dtype, each in sorted(by_dtype.items()) if each]
    return [f"In a typical result, this run would have caught an error of {', '.join(medians)}."] if medians else []


def _closing_lines(results: Results) -> list[str]:
    counts = results.counts
    lines = [*results.notes, "Cases: " + ", ".join(f"{count:,} {status}" for status, count in counts.items()) + "."]
    if counts.get("undecided") or counts.get("out of range"):
        lines.append(
            "Undecided cases were too close to call; those out of range overflow the dtype. Neither is a failure."
        )
    if unjudged := {c["name"] for c in results.checks} - {c["name"] for c in results.checks if c["cases"]}:
        lines.append(f"No case was judged of {', '.join(sorted(unjudged))}.")
    if missed := sum(len(check["missed_triggers"]) for check in results.checks):
        lines.append(f"Kinds of hard input that were not tried: {missed}. --json lists them; --effort deep tries all.")
    lines += _resolution_lines(results)
    if known := results.deviations:
        lines.append(f"Known faults of the frameworks that were met: {len(known)}. --strict shows them as findings.")
    return [*lines, *results.fixed_lines(), results.verdict]


def show(results: Results) -> None:
    console = Console(highlight=False)
    for text in [*results.messages(), *results.problems]:
        console.print(Text(printable(text) + "\n"), soft_wrap=True)
    if results.checks:
        console.print(_table(results))
    for line in _closing_lines(results):
        console.print(Text(printable(line)), soft_wrap=True)
