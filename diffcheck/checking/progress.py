"""Shows on a terminal how far a long check has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from diffcheck.search.check import Check

_SHOWN_AFTER, _EVERY = 2.0, 0.2  # seconds


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """It has no thread of its own, which an isolated subject's fork would not survive."""
    console, started = Console(stderr=True), time.monotonic()
    line = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    due = started + _SHOWN_AFTER

    def show(text: str) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due and console.is_terminal and console.is_interactive:
            due = now + _EVERY
            line.start()
            console.show_cursor()  # the subject may kill the process
            line.update(Text(f"{text}, {now - started:.0f} s", no_wrap=True, overflow="ellipsis"), refresh=True)

    try:
        yield show
    finally:
        line.stop()


@contextmanager
def progress(subject: str) -> Iterator[Callable[[Check, str], None]]:
    with status_line() as show:
        yield lambda check, part: show(f"{subject}, {check.dtype}: {part}, {check.cases + check.further} cases")
