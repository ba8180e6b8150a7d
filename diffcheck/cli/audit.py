"""`diffcheck audit`."""

from pathlib import Path

import click
from click.exceptions import Exit

from diffcheck.suite.selection import DEFAULT_OUT

from .options import FINDINGS
from .scripts import PASSES_ARGUMENTS_ON, run_script, script_arguments


@click.command(context_settings=PASSES_ARGUMENTS_ON)
@script_arguments
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=DEFAULT_OUT,
    show_default=True,
    help="The folder for the scripts that reproduce the findings.",
)
def audit(script: Path, arguments: tuple[str, ...], out: Path) -> None:
    """Judge each op of a torch script on its real inputs.

    What follows SCRIPT is passed to it. Ctrl-C ends the script, and shows what was found so far.
    """
    from diffcheck.models import api

    block = api.audit(out=out)
    try:
        status = run_script(script, arguments, block)
    finally:
        click.echo(block.report)
    raise Exit(FINDINGS if block.report.findings else status or int(not block.report.ok))
