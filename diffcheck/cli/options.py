"""What several commands have in common."""

import click

from diffcheck.running.registry import backends
from diffcheck.suite.selection import DEFAULT_OUT

CLEAN, FINDINGS, WRONG_USAGE, INTERRUPTED = 0, 1, 2, 130

module_option = click.option("--module", "modules", multiple=True, help="Import this module, for its ops.")
strict_option = click.option("--strict/--no-strict", help="Count known deviations as findings.")
require_option = click.option(
    "--require",
    multiple=True,
    metavar="PROPERTY",
    help="Fail without it: rounded-once; for your own op also keeps-nan, backward-twice or fresh-outputs.",
)
out_option = click.option("--out", default=DEFAULT_OUT, show_default=True, help="Folder for fixtures and repros.")
backends_option = click.option(
    "--backends",
    help=f"{', '.join(backends())}, or plug-ins such as paddle.  [default: the built-in ones that are installed]",
)
