"""Writes docs/catalogue.md and docs/deviations.md from the declarations. Run: python docs/catalogue_pages.py"""

import json
import re
from pathlib import Path

from diffcheck.findings import fixture
from diffcheck.findings.deviation import Harm, all_deviations
from diffcheck.findings.wording import describe_case
from diffcheck.ops import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.report.listing import listing
from diffcheck.running.registry import find_backend

FOLDER = Path(__file__).parent
CATALOGUE_INTRODUCTION = """# The catalogue

Generated from the declarations by `python docs/catalogue_pages.py`; `diffcheck list` prints the same. Inputs are in
the [spec language](api.md#the-spec-language). Options have torch's meaning, and the default is shown. `axis` says
where the last dimension stands, by default last; strides, paddings and kernel sizes are one number for all axes.

Every op runs on NumPy and CuPy. "all" means every [path](running.md#execution-paths) of that framework but the
attention back ends. Where jax or torch has no such op, the usual formula is checked. Some dtypes are refused, which a
run reports: half types by the linear algebra of both frameworks, and float16 by jax's attention under `jit` on a CPU.
jax has no gradient for `scatter_reduce` with `reduce="prod"`. Forward mode and second derivatives run in float32 or
float64.
"""
DEVIATIONS_INTRODUCTION = """# Known deviations of torch, jax and optax

These are the faults that diffcheck has found in the frameworks. They fail a run only with `--strict`. In an input,
`upstream` is the gradient that arrives at the output.

Generated from the declarations and their fixtures by `python docs/catalogue_pages.py`. Each entry is one cause. Its
name leads to the minimal case, which `diffcheck replay --strict FILE` runs. Every right value is confirmed without
diffcheck's references, by mpmath or by hand, in `tests/findings/test_right_values.py`. Entries that only [the
accuracy test](accuracy.md) finds show a statistic in place of a value. An optimizer's step starts from the
framework's own previous parameter. Nothing here says whether the maintainers know of a fault.
"""
MEANINGS = {
    Harm.WRONG: "A wrong value, a crash or a side effect, on inputs of ordinary size.",
    Harm.RANGE: "An intermediate overflows or underflows, or is clamped, although the answer fits the dtype.",
    Harm.PRECISION: "Digits are lost that the rounding of the input doesn't account for.",
    Harm.CONVENTION: "Documented, or a choice where there is no one right value.",
}


def cell(text):
    return text.replace("|", "\\|")


def paths_cell(row, backend):
    extra = [path for path in row["paths"][backend] if path.startswith("sdpa-")]
    reasons = {}
    for where, reason in row["gaps"].items():
        if where.startswith(backend):
            reasons.setdefault(reason, []).append(where.split()[1])
    missing = (f"not {' or '.join(paths)}: {reason}" for reason, paths in reasons.items())
    return "; ".join(["all" + ", and the attention back ends" * bool(extra), *missing])


def options_cell(op):
    shown = (
        f"{name}={each[0]!r}" if isinstance(each, tuple) and not hasattr(each[0], "value") else name
        for name, each in op.domain.options.items()
    )
    return f"`{', '.join(shown)}`" if op.domain.options else ""


def catalogue():
    lines = [CATALOGUE_INTRODUCTION, "| Op | Inputs | Options | torch | jax |", "|---|---|---|---|---|"]
    for row in listing():
        op = CATALOGUE.get(row["name"])
        if op is not None and op.reference.__module__.startswith("diffcheck."):
            cells = [f"`{op.name}`", f"`{', '.join(row['inputs'])}`", options_cell(op)]
            lines.append(f"| {' | '.join([*cells, paths_cell(row, 'torch'), paths_cell(row, 'jax')])} |")
    return "\n".join(lines) + "\n"


def example(deviation):
    stored = fixture.load(deviation.fixture)
    case, failure = stored.case, json.loads(deviation.fixture.read_text())["about"]["failure"]
    defaults = OPTIMIZERS[case.op].defaults if case.op in OPTIMIZERS else {}
    options = {name: value for name, value in case.options.items() if (name, value) not in defaults.items()}
    path = "" if stored.path == find_backend(stored.backend).route().name else f" ({stored.path})"
    call = f"{case.op}{path}, {case.dtype}: `{'; '.join(describe_case(case, options))}`"
    if case.focus is not None:
        statistic, _, allowed = failure.partition(", allowed ")
        return call, statistic, f"at most {allowed}"
    numbers = re.match(r"(.*): got (\S+), expected (\S+),", failure)
    return (call, f"{numbers[1]}: {numbers[2]}", numbers[3]) if numbers else (call, failure, "none of that")


def deviations():
    lines = [DEVIATIONS_INTRODUCTION.rstrip()]
    for harm in Harm:
        lines += ["", f"## {harm.capitalize()}", "", MEANINGS[harm], ""]
        lines += ["| Deviation | Cause | Minimal input | Got | Right | Seen with |", "|---|---|---|---|---|---|"]
        for each in (each for each in all_deviations() if each.harm is harm):
            name = f"[{each.name}](../diffcheck/backends/{each.backend}/known/{each.name}.json)"
            cause = each.cause + f" In {', '.join(each.ops)}." * (len(each.ops) > 1)
            lines.append(f"| {' | '.join(map(cell, (name, cause, *example(each), each.seen)))} |")
    return "\n".join(lines) + "\n"


PAGES = {FOLDER / "catalogue.md": catalogue, FOLDER / "deviations.md": deviations}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())
