"""Saves the guilty op's inputs, shrunk, with a script that calls it again."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy

from diffcheck.findings.script import Verbatim
from diffcheck.findings.store import write_atomically
from diffcheck.native.namespace import Tensor

from .call import Call, Rerun
from .hooks import hooks_of
from .measure import Kind, kinds_in, to_host

FORMAT = "diffcheck-trace-repro"
VERSION = 1
_MOST_RERUNS = 400

_SCRIPT = '''"""Calls the op that made a NaN or Inf again, on its shrunk inputs. Exits with 1 while it does so."""

import sys
from pathlib import Path

{imports}

print({place!r})
path = Path(__file__).with_suffix(".safetensors")
{load}
{names}
print({shown}, sep="\\n")
result = {call}
print("result:", result)
sys.exit(0 if {test} else 1)
'''


Spelling: TypeAlias = Callable[[Any], str | None]  # of the values that only one framework has


def literal(value: Any, own: Spelling = lambda value: None) -> str:
    """An op's argument as Python. Text stays text, and what has no spelling is marked for the reader."""
    if isinstance(value, Verbatim):
        return value
    if (spelt := own(value)) is not None:
        return spelt
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return f"np.array({literal(value.item())}, {literal(value.dtype)})"
    if isinstance(value, np.dtype):
        return f"np.dtype({value.name!r})"
    if isinstance(value, tuple | list):
        return f"({''.join(f'{literal(each, own)}, ' for each in value)})"
    if value is None or isinstance(value, bool | int | complex | str):
        return repr(value)
    return f"FILL_IN({repr(value)!r})"


def arguments(args: Sequence[Any], keywords: dict[str, Any], own: Spelling = lambda value: None) -> str:
    return ", ".join([*(literal(x, own) for x in args), *(f"{name}={literal(x, own)}" for name, x in keywords.items())])


def copy_of(array: Tensor) -> Tensor:
    return hooks_of(array).copy(array)


def with_copies(call: Call) -> Call | None:
    """The call, safe from later writes to its operands."""
    if call.rerun is None or any(each.array is None for each in call.operands):
        return None
    arrays = [replace(each, array=copy_of(each.array), taint={}) for each in call.operands if not each.is_constant]
    return replace(call, operands=arrays)


def _outcome(rerun: Rerun, arrays: Sequence[Tensor]) -> list[Kind]:
    try:
        with np.errstate(all="ignore"):
            return kinds_in(rerun.run([copy_of(each) for each in arrays]))
    except Exception:  # most cuts give shapes that the op refuses
        return []


def halves(arrays: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The arrays with some axes of one length cut in two. Which of them are the same dimension is found by trying."""
    for length in sorted({size for each in arrays for size in each.shape if size > 1}, reverse=True):
        axes = [(i, axis) for i, each in enumerate(arrays) for axis, size in enumerate(each.shape) if size == length]
        aligned = ([each for each in axes if arrays[each[0]].ndim - each[1] == depth] for depth in range(1, 9))
        groups = [*aligned, axes, *itertools.combinations(axes, 2), *itertools.combinations(axes, 1)]
        for group in dict.fromkeys(tuple(each) for each in groups if each):
            for half in (slice(length // 2), slice(length // 2, None)):
                yield [
                    array[(*(half if (i, axis) in group else slice(None) for axis in range(array.ndim)), ...)]
                    for i, array in enumerate(arrays)
                ]


def _shrunk(rerun: Rerun, arrays: list[Tensor]) -> list[Tensor]:
    """Smaller operands that still give the same kind of value."""
    wanted = _outcome(rerun, arrays)[:1]
    budget = iter(range(_MOST_RERUNS))
    while wanted and rerun.checks_shapes:
        tried = (each for each, _ in zip(halves(arrays), budget, strict=False))
        if (smaller := next((each for each in tried if wanted[0] in _outcome(rerun, each)), None)) is None:
            break
        arrays = smaller
    return arrays


def save_repro(folder: Path, call: Call) -> Path:
    assert call.rerun is not None
    arrays = _shrunk(call.rerun, [each.array for each in call.operands])
    names = [f"x{number}" for number in range(len(arrays))]
    stored = {name: np.array(to_host(array), order="C") for name, array in zip(names, arrays, strict=True)}
    imports, load, test = call.rerun.script
    script = _SCRIPT.format(
        imports=imports,
        place=f"{call.op}, {call.site.role}, from {call.site.file} line {call.site.line}",
        load=load.format(device=str(getattr(arrays[0], "device", "cpu")) if arrays else "cpu"),
        names="\n".join(f'{name} = arrays["{name}"]' for name in names),
        shown=", ".join(f'f"{name} = {{{name}!r}}"' for name in names) or '""',
        call=call.rerun.source([Verbatim(name) for name in names]),
        test=test,
    ).encode()
    digest = hashlib.sha256(script + b"".join(each.tobytes() for each in stored.values())).hexdigest()[:10]
    path = folder / f"{re.sub(r'[^a-z0-9]+', '_', call.op)}-{call.site.role}-{digest}.py"
    tensors = safetensors.numpy.save(stored, {"format": FORMAT, "version": str(VERSION)})
    write_atomically(path.with_suffix(".safetensors"), tensors)
    write_atomically(path, script)
    return path
