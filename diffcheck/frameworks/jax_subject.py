"""Runs a case on jax: forward and backward under one outermost jit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffcheck.case import Case, Outcome, Unsupported
from diffcheck.ops.declaration import as_tuple
from diffcheck.strategies.formats import Array

from .subject import Subject, by_slot, fits_upstream

KEPT_PROGRAMS = 64  # jax's own caches are too large to help: each program holds about 2 MB and 28 memory maps
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
EAGER = "The function needs concrete values, so it ran without jit."
# Equations in a program. Compiling takes minutes from a few thousand on, and tracing from some ten thousand.
_MOST_COMPILED, _MOST_TRACED = 1500, 25_000
_UNROLLED = "The function unrolls a Python loop, so its longest cases ran without jit."
_SKIPPED = "Some long cases were left out: the function's Python loop would take minutes to trace."


def has_gpu() -> bool:
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


@contextmanager
def configured(subject: Subject, dtype: str) -> Iterator[None]:
    # jax's own float32 matmul is TF32 on a GPU unless asked otherwise.
    own_op_on_gpu = subject.device != "cpu" and subject.callee.origin is None
    with (
        jax.enable_x64(dtype == "float64"),
        jax.default_device(jax.devices(subject.device)[0]),
        jax.default_matmul_precision("highest") if own_op_on_gpu else nullcontext(),
    ):
        yield


def _longest_axis(case: Case) -> int:
    return max(max(array.shape, default=1) for array in case.args)


def cotangent(output: jax.Array, upstream: jax.Array) -> Any:
    if jnp.issubdtype(output.dtype, jnp.floating):
        return upstream.astype(output.dtype)
    return np.zeros(output.shape, jax.dtypes.float0)


@dataclass(eq=False)
class JaxSubject(Subject):
    _programs: dict[str, Callable[..., Any]] = field(default_factory=dict)
    _lengths: list[tuple[int, int]] = field(default_factory=list)  # of each program: its longest axis, its equations

    backend = "jax"
    compiles = True
    has_layouts = False
    refusals = ("is not supported by dot_general", "Unsupported dtype", "gradients are only implemented if")

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        with configured(self, case.dtype):
            outputs, gradients = self._program(case)(case.args, case.upstream)
            return Outcome(by_slot(case, map(np.array, outputs), gradients and map(np.array, gradients)))

    def _program(self, case: Case) -> Callable[..., Any]:
        key = repr((case.dtype, [array.shape for array in case.arrays.values()], case.options))
        if key not in self._programs:
            if len(self._programs) >= KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = self._compile(case)
        return self._programs[key]

    def _compile(self, case: Case) -> Callable[..., Any]:
        def both_passes(args: tuple[Array, ...], upstream: tuple[Array, ...]) -> tuple[Any, Any]:
            inputs = dict(zip(case.inputs, map(jnp.asarray, args), strict=True))

            def forward(*floats: jax.Array) -> tuple[jax.Array, ...]:
                arrays = inputs | dict(zip(case.differentiable, floats, strict=True))
                return tuple(map(jnp.asarray, as_tuple(self.callee(*arrays.values(), **case.options))))

            floats = [inputs[name] for name in case.differentiable]
            if not upstream:
                return forward(*floats), None
            outputs, vjp = jax.vjp(forward, *floats)
            if not fits_upstream(case, (output.shape for output in outputs)):
                return outputs, None
            return outputs, vjp(tuple(map(cotangent, outputs, map(jnp.asarray, upstream))))

        if not self.is_eager:
            self._refuse_if_unrolled_too_far(case)
            try:
                traced = jax.jit(both_passes).trace(case.args, case.upstream)
            except NEEDS_VALUES:
                self.notes.append(EAGER)
                return both_passes
            self._lengths.append((_longest_axis(case), len(traced.jaxpr.eqns)))
            if len(traced.jaxpr.eqns) <= _MOST_COMPILED:
                compiled: Callable[..., Any] = traced.lower().compile()
                return compiled
            self.notes += [_UNROLLED] * (_UNROLLED not in self.notes)
        return both_passes

    @property
    def is_eager(self) -> bool:
        return EAGER in self.notes

    def _refuse_if_unrolled_too_far(self, case: Case) -> None:
        """A Python loop over an axis makes the program grow with it. Earlier programs tell how fast."""
        shortest = min((length for _, length in self._lengths), default=0)
        growth = max(((length - shortest) / size for size, length in self._lengths if size > 200), default=0)
        if growth * _longest_axis(case) > _MOST_TRACED and max(length for _, length in self._lengths) > 3 * shortest:
            self.notes += [_SKIPPED] * (_SKIPPED not in self.notes)
            raise Unsupported(_SKIPPED)
