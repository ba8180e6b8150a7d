"""Runs a case on jax: all passes under one outermost jit, unless the path is eager."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.pattern import Calling
from diffcheck.core.verdict import note_once
from diffcheck.ops.declaration import as_tuple
from diffcheck.running.subject import Passes, Subject, by_slot, fits_upstream, read_all
from diffcheck.strategies.formats import Array

from .cache import caching

# Many workers share a card, and jax would reserve most of it for each. It reads this when it first uses the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

T = TypeVar("T")

KEPT_PROGRAMS = 64  # jax's own caches are too large to help: each program holds about 2 MB and 28 memory maps
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
NO_JIT = "The function needs concrete values, so it ran without jit."
# Equations in a program. Compiling takes minutes from a few thousand on, and tracing from some ten thousand.
_MOST_COMPILED, _MOST_TRACED = 1500, 25_000
_UNROLLED = "The function unrolls a Python loop, so its longest cases ran without jit."
_SKIPPED = "Some long cases were left out: the function's Python loop would take minutes to trace."


def has_gpu() -> bool:
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def matmul_precision(subject: Subject) -> str | None:
    """On a GPU jax's float32 matmul is TF32 unless asked otherwise."""
    return None if subject.device == "cpu" else "tensorfloat32" if subject.tf32 else "highest"


def needs_x64(case: Case) -> bool:
    return any(each.format.name == "float64" for each in case.values.values())


def is_eager(subject: Subject) -> bool:
    return not subject.route.is_compiled or NO_JIT in subject.notes


@contextmanager
def configured(subject: Subject, *, x64: bool) -> Iterator[None]:
    precision = matmul_precision(subject)
    with (
        caching(),
        jax.enable_x64(x64),
        jax.default_device(jax.devices(subject.device)[0]),
        jax.default_matmul_precision(precision) if precision else nullcontext(),
    ):
        yield


def kept(programs: dict[str, T], key: str, build: Callable[[], T]) -> T:
    programs[key] = programs.pop(key) if key in programs else build()
    if len(programs) > KEPT_PROGRAMS:
        del programs[next(iter(programs))]  # the one unused for longest
    return programs[key]


def differentiated(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    both_passes = jax.jit(jax.grad(partial(function, jnp), has_aux=True))

    def run(*arguments: Any) -> Any:
        with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):  # not TF32
            return both_passes(*arguments)[::-1]

    return run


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

    backend, survives_a_fork, compiles = "jax", False, True  # without jit, it compiles each primitive
    refusals = ("is not supported by dot_general", "Unsupported dtype", "gradients are only implemented if")

    @property
    def callings(self) -> Collection[Calling]:
        """Where no gradient is taken, a custom rule's primal function runs in place of its forward pass."""
        return () if self.route.has_tangents else (Calling.NO_GRAD, Calling.POISONED)

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        with configured(self, x64=needs_x64(case)):
            passes = kept(self._programs, case.signature, partial(self._compile, case))(*self._arguments(case))
            read = (lambda batch: np.array(np.asarray(batch)[1])) if self.route.is_batched else np.array
            return Outcome(read_all(by_slot(case, *passes), read))

    def _arguments(self, case: Case) -> Any:
        arguments = (case.args, case.upstream, tuple(case.tangents.values()) if self.route.has_tangents else ())
        return jax.tree.map(lambda x: np.stack([np.flip(x), x]), arguments) if self.route.is_batched else arguments

    def close(self) -> None:
        if not self.route.is_compiled:  # each primitive was compiled for each shape, at about 20 MB a case
            jax.clear_caches()  # type: ignore[no-untyped-call]

    def _passes(self, case: Case) -> Callable[..., Any]:
        """A function that gives the outputs and gradients and, on the paths that take tangents, theirs."""

        def passes(args: tuple[Array, ...], upstream: Any, tangents: tuple[Array, ...]) -> list[Passes]:
            inputs = dict(zip(case.inputs, map(jnp.asarray, args), strict=True))
            floats = tuple(inputs[name] for name in case.differentiable)
            upstream, directions = tuple(map(jnp.asarray, upstream)), tuple(map(jnp.asarray, tangents))

            def forward(*floats: jax.Array) -> tuple[jax.Array, ...]:
                arrays = inputs | dict(zip(case.differentiable, floats, strict=True))
                return tuple(map(jnp.asarray, as_tuple(self.callee.on(case, arrays))))

            def backward(upstream: tuple[jax.Array, ...], floats: tuple[jax.Array, ...]) -> tuple[Any, Any]:
                outputs, vjp = jax.vjp(forward, *floats)
                fits = fits_upstream(case, (output.shape for output in outputs))
                return vjp(tuple(map(cotangent, outputs, upstream))) if fits else None, outputs

            if self.route.derivative == "forward":
                return [(each, None) for each in jax.jvp(forward, floats, directions)]
            if not case.asked:
                return [(forward(*floats), None)]
            if self.route.derivative == "second":
                gradients, vjp, outputs = jax.vjp(backward, upstream, floats, has_aux=True)
                return [(outputs, None)] if gradients is None else [(outputs, gradients), vjp(directions)]
            return [backward(upstream, floats)[::-1]]

        return jax.vmap(passes) if self.route.is_batched else passes

    def _compile(self, case: Case) -> Callable[..., Any]:
        passes = self._passes(case)
        if not is_eager(self):
            self._refuse_if_unrolled_too_far(case)
            try:
                traced = jax.jit(passes).trace(*self._arguments(case))
            except NEEDS_VALUES:
                self.notes.append(NO_JIT)
                return passes
            self._lengths.append((_longest_axis(case), len(traced.jaxpr.eqns)))
            if len(traced.jaxpr.eqns) <= _MOST_COMPILED:
                compiled: Callable[..., Any] = traced.lower().compile()
                return compiled
            note_once(self.notes, _UNROLLED)
        return passes

    def _refuse_if_unrolled_too_far(self, case: Case) -> None:
        """A Python loop over an axis makes the program grow with it. Earlier programs tell how fast."""
        shortest = min((length for _, length in self._lengths), default=0)
        growth = max(((length - shortest) / size for size, length in self._lengths if size > 200), default=0)
        if growth * _longest_axis(case) > _MOST_TRACED and max(length for _, length in self._lengths) > 3 * shortest:
            note_once(self.notes, _SKIPPED)
            raise Unsupported(_SKIPPED)
