"""Runs a user's script as Python would, for the commands that watch one."""

import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import click

from diffcheck.errors import UsageError

from .options import WRONG_USAGE

F = TypeVar("F", bound=Callable[..., Any])

PASSES_ARGUMENTS_ON = {"allow_interspersed_args": False}


def script_arguments(command: F) -> F:
    command = click.argument("arguments", metavar="[ARGUMENT]...", nargs=-1)(command)
    return click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))(command)


def run_script(
    script: Path, arguments: tuple[str, ...], block: AbstractContextManager[Any], ours: type[Exception] = UsageError
) -> int:
    """Inside the block. An error of the script is printed and gives a status; one of `ours` is raised."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with block:
            runpy.run_path(str(script), run_name="__main__")
    except (UsageError, ours):
        raise
    except SystemExit as stop:
        if stop.code not in (None, 0):
            click.echo(f"Error: {script} exited with {stop.code!r}", err=True)
            return WRONG_USAGE
    except Exception as error:
        traceback.print_exception(error)
        return WRONG_USAGE
    return 0
