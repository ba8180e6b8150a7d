import sys
from pathlib import Path

import pytest

import diffcheck


def marked(mark, file=None):
    """The number of the line in the caller's file that ends in the comment `mark`."""
    lines = Path(file or sys._getframe(1).f_code.co_filename).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))
    return number


def caught(run, **options):
    with pytest.raises(diffcheck.NonFiniteError) as raised, diffcheck.trace(**options):
        run()
    return raised.value
