"""The `diffcheck` command. Each subcommand imports what it needs, so that `--help` is instant."""

from typing import Any

import click
from click.exceptions import Exit

from diffcheck.errors import Exited, UsageError, exit_as_error, out_of_memory, printable
from diffcheck.running.signals import TERMINATED, terminating_as_interrupt
from diffcheck.suite.defaults import project_defaults

from .audit import audit
from .catalogue import list_ops, run
from .checking import check_function, export, replay
from .options import INTERRUPTED, WRONG_USAGE
from .outputs import merge, report
from .soak import soak
from .stability import stability
from .tracing import compare, trace

_COMMANDS = (run, list_ops, check_function, replay, export, merge, report, stability, soak, trace, compare, audit)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        with terminating_as_interrupt() as terminated:
            try:
                return self._invoke(context)
            except Exit as stop:
                if terminated.is_set() and stop.exit_code == INTERRUPTED:
                    raise Exit(TERMINATED) from None
                raise

    def _invoke(self, context: click.Context) -> Any:
        try:
            with exit_as_error():  # our own commands end with click's Exit
                return super().invoke(context)
        except UsageError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            raise Exit(WRONG_USAGE) from None
        except MemoryError as error:
            click.echo(f"Error: {out_of_memory(error)}", err=True)
            raise Exit(WRONG_USAGE) from None
        except Exited as error:
            click.echo(f"Error: Your code ended the command: {error}. Have it return, or raise an error.", err=True)
            raise Exit(WRONG_USAGE) from None
        except KeyboardInterrupt:
            raise Exit(INTERRUPTED) from None


@click.group(cls=_Commands, commands=list(_COMMANDS), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="diffcheck-ops")
@click.pass_context
def main(context: click.Context) -> None:
    """Finds wrong values and wrong gradients in kernels, training steps and optimizers.

    \b
    To start:
      diffcheck check my_kernels:softmax --like softmax    check your kernel
      diffcheck trace train.py                             find a NaN
      diffcheck run softmax adam                           check a framework

    Exit status: 0 for a pass; 1 for findings, or if too little could be judged; 2 for wrong usage, an unreadable file
    or a missing requirement. The wording of messages is not a stable interface.
    """
    defaults = project_defaults()
    context.default_map = {each.name: dict(defaults) for each in _COMMANDS if each.name}
    context.default_map["export"].pop("out", None)  # vectors are no findings
