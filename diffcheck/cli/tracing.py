"""`diffcheck trace` and `diffcheck compare`."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.exceptions import Exit

from diffcheck.errors import UsageError, printable

from .options import FINDINGS, WRONG_USAGE
from .outputs import Outputs, output_options, write_text
from .scripts import PASSES_ARGUMENTS_ON, run_script, script_arguments

F = TypeVar("F", bound=Callable[..., Any])

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(0, math.inf, min_open=True, max_open=True)


def _names(flag: str, what: str) -> Callable[[F], F]:
    return click.option(flag, metavar="NAMES", multiple=True, callback=lambda _, __, given: given or None, help=what)


@click.command(context_settings=PASSES_ARGUMENTS_ON)
@script_arguments
@click.option(
    "--level",
    type=click.IntRange(0, 3),
    help="0 stops at a NaN or Inf that does harm; 1 logs and goes on; 2 adds what float16 can't hold; 3 logs every "
    "tensor.  [default: 0]",
)
@click.option("--immediate", is_flag=True, help="Stop at the first NaN or Inf, even if it would be discarded.")
@_names("--only-ops", "Check only these ops, with commas: divide, or matmul:encoder.0 for one module's.")
@_names("--skip-ops", "Leave out these ops.")
@_names("--only-roles", "Check only these parts of a step: forward, backward, loss, optimizer.")
@_names("--skip-roles", "Leave out these parts of a step.")
@click.option("--steps", metavar="FIRST:STOP", help="Trace only these steps. They count from 0, and STOP is left out.")
@click.option("--log", metavar="FILE", help="Write the records here, as JSON Lines.")
@click.option("--repro", metavar="FOLDER", help="Save the faulty op's inputs here, with a script that calls it.")
@click.option("--counts", is_flag=True, help="Print how often each op ran, by role and dtype.")
def trace(script: Path, arguments: tuple[str, ...], counts: bool, **options: Any) -> None:
    """Find where a NaN or Inf first appears in a torch script.

    What follows SCRIPT is passed to it.
    """
    from diffcheck.tracing import api
    from diffcheck.tracing.settings import read_settings
    from diffcheck.tracing.tracer import Tracer

    tracer = Tracer(read_settings(**options))
    block = api.Trace(tracer, warns_if_idle=False)
    try:
        status = run_script(script, arguments, block, api.NonFiniteError)
    except api.NonFiniteError as error:
        click.echo(f"NonFiniteError: {error}", err=True)
        status = 1
    if counts:
        _print_counts(block.counts)
    if not (status or block.findings or tracer.has_checked):
        raise UsageError(f"Nothing in {script} was checked: {tracer.why_nothing_was_checked()}")
    raise Exit(1 if block.findings else WRONG_USAGE if tracer.unjudged else status)


def _print_counts(counts: Counter[tuple[str, str, str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table("op", "role", "dtype", Column("calls", justify="right"), box=None)
    for key, count in sorted(counts.items()):
        table.add_row(*key, str(count))
    Console(highlight=False, markup=False, width=120).print(table)


@click.command()
@click.argument("a", type=_FILE)
@click.argument("b", type=_FILE)
@click.option("--loss-scale", type=_POSITIVE, help="The factor by which one run scaled its loss by hand.")
@click.option(
    "--tolerance",
    type=_POSITIVE,
    help="The allowed difference, as a share of a tensor's largest value.  [default: half the digits of the narrowest "
    "dtype so far]",
)
@output_options("html")
def compare(a: Path, b: Path, loss_scale: float | None, tolerance: float | None, **options: Any) -> None:
    """Show where two traced runs first differ.

    A and B are logs of `diffcheck trace --level 3 --log FILE`, or the output of PaddlePaddle's tensor checker.
    """
    from diffcheck.tracing.compare import compare_logs

    if any(math.isnan(each or 0) for each in (loss_scale, tolerance)):  # it passes click's test of a range
        raise UsageError("--loss-scale and --tolerance can't be nan. Give a number above 0.")
    html = Outputs.taken_from(options).html
    if html is not None and html.resolve() in (a.resolve(), b.resolve()):
        raise UsageError(f"{html} is one of the logs, and would be overwritten. Choose another name.")
    comparison = compare_logs(a, b, loss_scale, tolerance, keeps_curve=html is not None)
    click.echo(printable(str(comparison)))
    if html is not None:
        from diffcheck.report.page import page

        write_text(html, page(comparison={"names": [a, b], "text": comparison, "curve": comparison.curve()}))
    if comparison.differing:
        raise Exit(FINDINGS)
    if not comparison.is_decided:
        raise Exit(WRONG_USAGE)
    if comparison.unvouched == [a, b]:
        click.echo("Neither log says where its run ended, so a cut at the same line of both wouldn't show.", err=True)
