"""Stability results: the table of optimizer by scenario, and the stored form."""

import itertools
import json
from collections import Counter
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from diffcheck.stability.trial import CRASHED, EXPLODED, NON_FINITE, STALLED, StabilityResult, storable

FORMAT = "diffcheck-stability"
VERSION = 1

_SHORT = {NON_FINITE: "non-finite", EXPLODED: "exploded", STALLED: "no progress", CRASHED: "crashed"}
_KEY = "A cell has the final loss of a pass, or the cause of a failure."


def _cell(result: StabilityResult) -> Text:
    if result.passed:
        return Text(f"{result.final_loss:.3g}", "green")
    if not result.failed:
        return Text("refused", "dim")
    return Text(_SHORT[result.cause or ""], "yellow" if result.blame == "hyperparameters" else "bold red")


def stability_json(results: list[StabilityResult], settings: dict[str, Any], hyperparameters: dict[str, Any]) -> str:
    document = {"format": FORMAT, "version": VERSION, "settings": settings, "hyperparameters": hyperparameters}
    records = [result.record() for result in results]
    return json.dumps(storable(document) | {"results": records}, default=repr, allow_nan=False) + "\n"


def show_stability(results: list[StabilityResult]) -> None:
    console = Console(highlight=False)
    scenarios = list(dict.fromkeys(each.scenario for each in results))
    table = Table("optimizer", "backend", *scenarios, box=box.SIMPLE_HEAD, pad_edge=False)
    for (optimizer, backend), row in itertools.groupby(results, lambda each: (each.optimizer, each.backend)):
        table.add_row(Text(optimizer), backend, *map(_cell, row))
    console.width = max(console.width, 135)  # a cut cell would say nothing
    console.print(table, crop=False)
    refusals = {(each.optimizer, each.backend): each for each in results if not each.passed and not each.failed}
    few = (
        results if len(results) <= len(scenarios) else [*(each for each in results if each.failed), *refusals.values()]
    )
    counts = Counter("passed" if each.passed else "failed" if each.failed else "refused" for each in results)
    for line in (_KEY, *map(str, few), ", ".join(f"{count} {word}" for word, count in counts.items()) + "."):
        console.print(Text(line), soft_wrap=True)
