"""`diffcheck stability`."""

import ast
from typing import Any

import click
from click.exceptions import Exit

from diffcheck.errors import UsageError
from diffcheck.running.registry import find_backend
from diffcheck.suite.selection import chosen_backends, imported, listed

from .options import backends_option
from .outputs import Outputs, output_options, write_text


def _hyperparameter(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UsageError(f"--set {text} has no value. Write NAME=VALUE, such as lr=0.01 or betas=0.9,0.99.")
    try:
        return name, ast.literal_eval(value.capitalize() if value.lower() in ("true", "false", "none") else value)
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return name, value  # a word, or something that its validation will explain


@click.command()
@click.argument("optimizers", metavar="[NAME | MODULE:FACTORY]...", nargs=-1)
@click.option(
    "--scenario",
    "scenarios",
    multiple=True,
    help="extreme, vanishing, limits, ill-conditioned, rotated, noisy or sparse. Repeatable.  [default: all]",
)
@backends_option
@click.option("--like", metavar="NAME", help="The built-in optimizer that your factory implements.")
@click.option("--lr", type=float, help="Short for --set lr=...")
@click.option("--set", "values", metavar="NAME=VALUE", multiple=True, help="A hyperparameter, by torch's name.")
@click.option("--steps", type=int, default=100, show_default=True, help="Steps in each scenario.")
@click.option("--tolerance", type=float, default=1e-6, show_default=True, help="A smaller move counts as none.")
@click.option("--max-norm", type=float, default=1e10, help="The largest allowed parameter norm.  [default: 1e10]")
@click.option(
    "--min-progress", type=float, default=1e-8, show_default=True, help="The share by which the loss must fall."
)
@click.option("--dtype", default="float32", show_default=True)
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda, or another of torch's.")
@click.option("--seed", type=int, default=0, show_default=True)
@output_options("json", "html")
def stability(
    optimizers: tuple[str, ...],
    scenarios: tuple[str, ...],
    backends: str | None,
    like: str | None,
    lr: float | None,
    values: tuple[str, ...],
    **settings: Any,
) -> None:
    """See whether optimizers explode or stall on hard problems.

    Give a built-in name, or a function or class that builds yours. By default all built-in ones run.
    """
    from diffcheck.optim import OPTIMIZERS, find_optimizer
    from diffcheck.optim.hyperparameters import completed
    from diffcheck.report.stability import show_stability, stability_json
    from diffcheck.stability.api import StabilityReport, check_stability
    from diffcheck.stability.trial import storable

    outputs = Outputs.taken_from(settings)
    given = dict(map(_hyperparameter, values)) | ({} if lr is None else {"lr": lr})
    chosen = chosen_backends(backends, settings["device"])
    entrants: list[tuple[str, Any, str | None]] = []
    named = listed(optimizers)
    for name in named or sorted(OPTIMIZERS):
        if ":" in name:
            entrants.append((name, imported(name), chosen[0] if backends else None))
        else:
            completed(find_optimizer(name), given)  # before the others have run
            bound = [each for each in chosen if find_backend(each).implements(OPTIMIZERS[name])]
            if named and not bound:
                raise UsageError(f"{name} has no {' or '.join(chosen)} binding. Choose another backend.")
            entrants += [(name, name, each) for each in bound]
    common = {"scenarios": listed(scenarios), "like": like, "hyperparameters": given, **settings}
    reports = [check_stability(optimizer, framework=backend, **common) for _, optimizer, backend in entrants]
    report = StabilityReport([result for each in reports for result in each.results])
    show_stability(report.results)
    if outputs.json is not None:
        write_text(outputs.json, stability_json(report.results, settings, given))
    outputs.write(None, [result.record() | {"settings": storable(settings | given)} for result in report.results])
    judged = set()
    for (name, _, _), each in zip(entrants, reports, strict=True):
        if any(result.passed or result.failed for result in each.results):
            judged.add(name)
    unjudged = [name for name in named if name not in judged]
    if unjudged or not judged:
        who = ", ".join(unjudged) or "Every optimizer"
        click.echo(f"{who} refused every scenario, so this is no pass. Change the hyperparameters or the dtype.")
    # Some scenarios are there to break an optimizer. Whoever names none hasn't asked that it survive them all.
    failed = [each for each in report.results if each.failed]
    if shared := [each for each in failed if not scenarios and each.blame in ("hyperparameters", "dtype")]:
        click.echo(
            f"The reference shares {len(shared)} of the {len(failed)} failures, so the implementation isn't to blame "
            "for those. They fail this command only in scenarios that you name."
        )
    raise Exit(0 if judged and not unjudged and len(shared) == len(failed) else 1)
