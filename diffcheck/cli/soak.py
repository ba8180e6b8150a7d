"""`diffcheck soak`."""

import time
from typing import Any

import click
from click.exceptions import Exit

from diffcheck.errors import require_known
from diffcheck.suite.selection import chosen_backends

from .options import backends_option

_OPTIMIZERS = ("adamw", "adam", "sgd")
_LINES = 20  # of progress, and one more whenever so many seconds have passed without
_QUIET_SECONDS = 10


@click.command(context_settings={"show_default": True})
@click.option("--preset", default="small", help="small (hidden 32, vocabulary 100) or full (2,048 and 128,000).")
@click.option("--steps", type=click.IntRange(1), default=200, help="Training steps.")
@click.option("--batch", type=click.IntRange(1, 64), default=4, help="Sequences in a batch.")
@click.option("--tokens", type=click.IntRange(1, 512), default=16, help="Tokens in a sequence.")
@backends_option
@click.option("--device", default="cpu", help="cpu, cuda, or another of torch's.")
@click.option("--optimizer", default=_OPTIMIZERS[0], help=f"{', '.join(_OPTIMIZERS)}.")
@click.option("--lr", type=float, default=0.003, help="The learning rate.")
@click.option("--seed", type=click.IntRange(0), default=0, help="For the weights and the data.")
def soak(preset: str, steps: int, backends: str | None, **settings: Any) -> None:
    """Train a small model on each backend, and check every step."""
    from diffcheck.soak.model import PRESETS
    from diffcheck.soak.training import Plan, Soak, SoakFailure

    require_known("optimizer", settings["optimizer"], _OPTIMIZERS)
    widths = PRESETS[require_known("preset", preset, PRESETS)]
    chosen = chosen_backends(backends, settings["device"])
    training = Soak(Plan(widths, chosen, **settings))
    click.echo(f"Training on {', '.join(chosen)}.\n step      loss    lowest logit   highest logit")
    shown_at = time.monotonic()
    try:
        for each in training.run(steps):
            is_due = each.step % max(steps // _LINES, 1) == 0 or each.step == steps - 1
            if is_due or time.monotonic() - shown_at > _QUIET_SECONDS:
                low, high = each.logits
                click.echo(f"{each.step:5} {each.loss:9.4f} {low:15.4g} {high:15.4g}")
                shown_at = time.monotonic()
    except SoakFailure as failure:
        click.echo(failure)
        raise Exit(1) from None
    counts = ", ".join(f"{count} {status}" for status, count in training.verdicts.most_common())
    click.echo(f"{steps} steps without a NaN, an Inf or a mismatch. Comparisons: {counts}.")
    if training.undecided:
        parts = ", ".join(f"the {part} on {backend}" for backend, part in sorted(training.undecided))
        click.echo(f"No comparison was decided for {parts}, so this is no pass. Try another --lr, or more --steps.")
        raise Exit(1)
