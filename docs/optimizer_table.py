"""Writes docs/optimizer-conventions.md from the declarations. Run: python docs/optimizer_table.py"""

from pathlib import Path

from diffcheck.findings.deviation import all_deviations
from diffcheck.findings.script import binding_source
from diffcheck.optim import OPTIMIZERS
from diffcheck.running.registry import find_backend

PAGE = Path(__file__).with_name("optimizer-conventions.md")
INTRODUCTION = """# The same optimizer in torch and optax

Generated from the declarations by `python docs/optimizer_table.py`. The calls are the ones that the suite runs.
Names and defaults are torch's; optax's own defaults often differ, so pass each value. optax has no counterpart of a
hyperparameter that its call leaves out.
"""


def code(binding):
    body = [
        line.removeprefix("    ")
        for line in binding_source(binding, find_backend("jax").modules_of(binding))[-1].splitlines()[1:]
        if line.strip()
    ]
    return (
        f"`{body[0].removeprefix('return ')}`"
        if len(body) == 1
        else f"<pre>{'<br>'.join(body).replace('*', '&#42;')}</pre>"
    )


def in_optax(optimizer):
    own = optimizer.conventions.get("jax")
    differences = [own.name + f" ({own.detail})" * bool(own.detail)] if own else []
    differences += [each.name for each in all_deviations() if (each.backend, each.ops) == ("jax", (optimizer.name,))]
    remedy = f". This matches torch:<br>{code(optimizer.exact_optax)}" if optimizer.exact_optax else ""
    return code(optimizer.bindings["jax"]), ("; ".join(differences) or "nothing") + remedy


def page():
    lines = [INTRODUCTION, "| Optimizer | torch | optax | What differs in optax |", "|---|---|---|---|"]
    for name, each in sorted(OPTIMIZERS.items()):
        torch = code(each.bindings["torch"]) if "torch" in each.bindings else "none"
        torch += f"<br>with {each.conventions['torch'].name}" if "torch" in each.conventions else ""
        lines.append(f"| `{name}` | {' | '.join([torch, *in_optax(each)])} |")
    lines += ["", "## Hyperparameters and state", "", "| Optimizer | Defaults | State: torch, optax |", "|---|---|---|"]
    for name, each in sorted(OPTIMIZERS.items()):
        defaults = ", ".join(f"{key}={value!r}" for key, value in each.defaults.items())
        state = "; ".join(f"{ours}, {theirs or 'none'}" for ours, theirs in each.state.items())
        lines.append(f"| `{name}` | `{defaults}` | {state or 'none'} |")
    lines += [
        "",
        "Where they are wrong, and not merely different, is on the page of [known deviations](deviations.md).",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
