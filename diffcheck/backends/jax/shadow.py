"""Runs a user's jax function in shadow. It is traced with its real dtypes, and jax runs each equation in float64."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from diffcheck.core.case import Case
from diffcheck.native.choices import chosen
from diffcheck.native.namespace import Tensor
from diffcheck.native.rounding import Jump, Rounder
from diffcheck.native.shadowing import Floor, complex_step, floor_of, note_hidden, step_format, unknown_step
from diffcheck.native.simulator import active_rounder, contracted, elementwise, multiplied_along
from diffcheck.ops.declaration import Rule, as_tuple
from diffcheck.running.subject import Callee, split
from diffcheck.strategies.formats import Format, format_of

from .cache import caching
from .float64 import VIEWS, Widened, widest
from .jaxprs import EXACT_POINTWISE, POINTWISE, Equation, Interpreter
from .subject import cotangent, kept, needs_x64

_SIMULATED = "The allowance simulates rounding in each primitive of the reference's jaxpr, forward and backward."
_UFUNC_NAMES = {"add_any": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"}
_POWERS = {2: "square", -1: "reciprocal"}
_PRODUCTS = frozenset({"conv_general_dilated", "dot_general"})
_SUMS = _PRODUCTS | {"cumsum", "reduce_sum", "reduce_window_sum", "scatter-add"}
_MOVING = frozenset({"concatenate", "conj", "gather", "imag", "pad", "real", "rev"})


class _Value(NamedTuple):
    array: Any
    floor: Floor = None


def _is_real(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def _part_format(dtype: Any) -> Format:
    """That of a complex number's two parts."""
    return format_of({"complex64": "float32", "complex128": "float64"}.get(str(dtype), dtype))


def _following(case: Case, equation: Equation, operands: list[Any], results: list[Any], fmt: Format) -> list[Any]:
    """The results of a step that picks indices, had it picked the subject's."""
    name, params, scores = equation.primitive.name, equation.params, operands[0]
    if name.startswith("arg"):
        (axis,) = params["axes"]
        return [chosen(case.choices, scores, np.expand_dims(results[0], axis), axis, fmt).squeeze(axis)]
    axis = params.get("dimension", params.get("axis", -1))
    places = np.indices(scores.shape, sparse=True)[axis]
    if name == "sort" and (len(operands) != 2 or (operands[1] != places).any()):  # it is no argsort
        return results
    indices = chosen(case.choices, scores, results[1], axis, fmt)
    return [np.take_along_axis(scores, indices, axis), indices]


class _Run(Interpreter[_Value]):
    def __init__(self, widened: Widened, case: Case, notes: list[str]) -> None:
        self._widened, self._case, self._notes, self._rounder = widened, case, notes, active_rounder()

    def _constant(self, array: Any, *, is_literal: bool) -> _Value:
        return _Value(self._widened.constant(array))

    def _equation(self, equation: Equation, inputs: list[_Value], *context: Any) -> list[_Value]:
        results = self._computed(equation, inputs)
        if not self._case.choices or equation.primitive.name not in ("argmax", "argmin", "sort", "top_k"):
            return results
        fmt = step_format(self._case, inputs[0].floor, format_of(equation.invars[0].aval.dtype))
        followed = _following(self._case, equation, [each.array for each in inputs], [x.array for x in results], fmt)
        return [each._replace(array=array) for each, array in zip(results, followed, strict=True)]

    def _computed(self, equation: Equation, inputs: list[_Value]) -> list[_Value]:
        arrays, floor = tuple(each.array for each in inputs), floor_of(each.floor for each in inputs)
        if (rounder := self._rounder) is None or not equation.outvars:
            return [_Value(each, floor) for each in self._widened.apply(equation, *arrays)]
        name, stored = equation.primitive.name, _part_format(equation.outvars[0].aval.dtype)
        real = step_format(self._case, floor, stored)
        rounder.saw_step(name)
        if name == "convert_element_type" and _is_real(arrays[0]) and not stored.is_computed:
            rounder.jumps.add(Jump.QUANTISES)
        with rounder.working_in(real):
            results = self._rounded(rounder, equation, arrays)
            if name == "convert_element_type" and _is_real(results[0]):
                source = step_format(self._case, floor, format_of(equation.invars[0].aval.dtype))
                results = [rounder.rounded(results[0], arrays)] if real.roundoff > source.roundoff else results
        rounder.largest = max(rounder.largest, *(each.size for each in results))
        return [_Value(np.asarray(each) if isinstance(each, np.generic) else each, floor) for each in results]

    def _complex(self, rounder: Rounder, name: str, exact: Any, arrays: tuple[Any, ...]) -> Any:
        if name in VIEWS or name in EXACT_POINTWISE or name in _MOVING or exact.dtype.kind not in "fc":
            return exact
        terms = None if name in POINTWISE else max(max(each.shape, default=1) for each in arrays)
        if terms is not None:
            note_hidden(name, self._notes)
        noisy = complex_step(rounder, exact, terms)
        return noisy if np.iscomplexobj(exact) else noisy.real

    def _rounded(self, rounder: Rounder, equation: Equation, arrays: tuple[Any, ...]) -> list[Any]:
        name, floats = equation.primitive.name, tuple(filter(_is_real, arrays))

        def run(*given: Any) -> Any:
            return self._widened.apply(equation, *map(np.asarray, given))[0]

        if any(map(np.iscomplexobj, arrays)) or name == "fft":
            return [self._complex(rounder, name, each, arrays) for each in self._widened.apply(equation, *arrays)]
        if name in _SUMS and floats:
            return [contracted(rounder, run, arrays, is_matmul=name in _PRODUCTS)]
        if name == "reduce_prod" and floats:
            return [multiplied_along(rounder, run, floats[0], None)]
        results = self._widened.apply(equation, *arrays)
        if name == "reduce_max" and floats:
            rounder.saw_maximum(results[0])
        if name in VIEWS or name in EXACT_POINTWISE or not any(map(_is_real, results)):
            return results
        if name == "erfc":  # kernels take it as 1 - erf, as in gelu, and so have erf's error
            return [results[0] + (1 - results[0] - elementwise(rounder, "erf", np.asarray(1 - results[0]), floats))]
        if name in POINTWISE:
            name = _POWERS.get(equation.params["y"], "power") if name == "integer_pow" else _UFUNC_NAMES.get(name, name)
            return [elementwise(rounder, name, results[0], floats)]
        return [unknown_step(rounder, name, x, floats, self._notes) if _is_real(x) else x for x in results]


class JaxShadow:
    def __init__(self, callee: Callee, notes: list[str]) -> None:
        self._callee, self._notes = callee, notes
        self._programs: dict[str, Widened] = {}
        notes.append(_SIMULATED)

    def _traced(self, case: Case) -> Widened:
        """The forward pass or, if the case has upstream gradients, the backward."""

        def program(*arrays: jax.Array) -> Any:
            inputs, upstream = split(case, arrays)

            def forward(varied: dict[str, jax.Array]) -> tuple[Any, ...]:
                return as_tuple(self._callee.on(case, inputs | varied))

            if not upstream:
                return forward({})
            outputs, vjp = jax.vjp(forward, {name: inputs[name] for name in case.differentiable})
            (gradients,) = vjp(tuple(map(cotangent, outputs, upstream)))
            return [gradients[name] for name in case.differentiable]

        def trace(dtype_of: Callable[[Any], Any], *, x64: bool) -> Any:
            with jax.enable_x64(x64):
                dtypes = (jax.dtypes.canonicalize_dtype(dtype_of(each.format.dtype)) for each in case.values.values())
                shapes = (each.array.shape for each in case.values.values())
                return jax.make_jaxpr(program)(*map(jax.ShapeDtypeStruct, shapes, dtypes))

        programs, errors = [], []
        for dtype_of, x64 in ((np.dtype, needs_x64(case)), (widest, True)):
            try:
                programs.append(trace(dtype_of, x64=x64))
            except Exception as error:  # one of the two will do
                errors.append(error)
        if not programs:
            raise errors[0]
        return Widened(programs[0], programs[-1])

    def _run(self, case: Case, arrays: Sequence[Tensor]) -> list[Tensor]:
        widened = kept(self._programs, case.signature, partial(self._traced, case))
        inputs = [
            _Value(np.asarray(array).astype(widest(aval.dtype), copy=False), floor_of([value.format]))
            for array, aval, value in zip(arrays, widened.program.in_avals, case.values.values(), strict=True)
        ]
        with caching(), jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return [np.array(each.array) for each in _Run(widened, case, self._notes).run(widened.program, inputs)]

    def __call__(self, case: Case, inputs: Mapping[str, Tensor]) -> Rule:
        arrays = list(inputs.values())
        return self._run(case.with_upstream(), arrays), lambda *upstream: self._run(case, [*arrays, *upstream])
