"""What several commands have in common."""

from pathlib import Path

import click
from click.core import ParameterSource

from diffcheck.errors import UsageError
from diffcheck.running.registry import backends
from diffcheck.suite.selection import DEFAULT_OUT

CLEAN, FINDINGS, WRONG_USAGE, INTERRUPTED = 0, 1, 2, 130


def _tried(context: click.Context, option: click.Parameter, folder: str) -> str:
    """A sound kernel still passes in a checkout that is read-only, and stored cases can be replayed from one."""
    from diffcheck.findings.store import fixture_paths, require_writable

    try:
        require_writable(Path(folder), is_folder=True)
    except UsageError as error:
        has_fixtures = Path(folder).is_dir() and fixture_paths(Path(folder))
        if context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE and not has_fixtures:
            raise
        click.echo(f"Warning: findings will be shown, but can't be saved there. {error}", err=True)
    return folder


module_option = click.option("--module", "modules", multiple=True, help="Import this first: your ops or plug-in.")
strict_option = click.option(
    "--strict/--no-strict", help="Also fail on faults that have an excuse, such as the framework's known ones."
)
require_option = click.option(
    "--require",
    multiple=True,
    metavar="PROPERTY",
    help="Fail if the op lacks this property. rounded-once means as accurate as working in float32. Your own op "
    "may also need keeps-nan, backward-twice or fresh-outputs.",
)
out_option = click.option(
    "--out",
    default=DEFAULT_OUT,
    callback=_tried,
    show_default=True,
    help="Folder for each failing case and a script that reproduces it.",
)
backends_option = click.option(
    "--backends",
    help=f"{', '.join(backends())}, or plug-ins such as paddle.  [default: the built-in ones that are installed]",
)
