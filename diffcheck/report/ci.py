"""Results for CI systems: JUnit XML, and a short summary in Markdown."""

import re
from collections import defaultdict
from xml.etree import ElementTree

from .records import Record
from .results import Results, target

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_SHOWN, _LONGEST = 10, 2000  # findings in a summary, and characters of each


def junit(results: Results) -> str:
    errors: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for finding in results.errors:
        errors[target(finding)].append(finding)
    suite, checks = ElementTree.Element("testsuite", name="diffcheck"), {target(c): c for c in results.checks}

    def add(group: str, name: str, outcome: str = "", text: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
        if outcome:
            ElementTree.SubElement(case, outcome, message=text.partition("\n")[0]).text = text

    for key in sorted({*checks, *errors}):
        check, names = checks.get(key, {}), (f"diffcheck.{key[0]}", "-".join(key[1:]))
        if key in errors:
            add(*names, "failure", "\n\n".join(each["message"] for each in errors[key]))
        elif check["inconclusive"] or check["unsupported"]:  # the first is among the problems, too
            add(*names, "skipped", check["inconclusive"] or check["unsupported"])
        else:
            add(*names)
    for number, problem in enumerate(
        [*sorted(results.problems), *(["The run was interrupted."] if results.interrupted else [])]
    ):
        add("diffcheck", f"no verdict {number + 1}", "error", problem)
    tags = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(tag))) for name, tag in tags.items()}
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return _NOT_XML.sub("\ufffd", '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode"))


def _verbatim(text: str) -> str:
    """A code block that nothing in the text can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text[:_LONGEST]}\n{fence}"


def markdown(results: Results) -> str:
    counts, texts = results.counts, [*results.messages(), *sorted(results.problems)]
    figures = {"checks": len(results.checks), "known deviations": len(results.deviations)}
    figures |= {f"cases {status}": counts[status] for status in ("passed", "failed", "undecided", "out of range")}
    rows = (figures, ["---:"] * len(figures), (f"{count:,}" for count in figures.values()))
    parts = [f"## diffcheck: {'clean' if results.is_clean else 'failed'}", results.verdict]
    parts += ["\n".join(f"| {' | '.join(row)} |" for row in rows), *map(_verbatim, texts[:_SHOWN])]
    if len(texts) > _SHOWN:
        parts.append(f"And {len(texts) - _SHOWN} more.")
    if results.fixed:
        parts.append(_verbatim("\n".join(results.fixed_lines())))
    return "\n\n".join(parts) + "\n"
