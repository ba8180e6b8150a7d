"""Runs a jax port of a torch model, and keeps what it computes on the way."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffcheck.checking.example.call import Arguments
from diffcheck.checking.signature import origin_of
from diffcheck.errors import UsageError
from diffcheck.models.hooks import ModelHooks, Port
from diffcheck.oracle.judge import summary_with_place
from diffcheck.strategies.formats import Array, format_of

from .arrays import JaxArrays
from .jaxprs import Equation, Interpreter, bind, scanned_groups


class _Intermediates(Interpreter[Any]):
    """Ports often stack their layers and scan over them, so loops and branches are entered too."""

    def __init__(self, sizes: Collection[int]) -> None:
        self._sizes, self.values = sizes, list[Array]()

    def _constant(self, array: Any, *, is_literal: bool) -> Any:
        return array

    def _equation(self, equation: Equation, inputs: list[Any], *context: Any) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs)
        if name == "cond":
            return self.run(params["branches"][int(inputs[0])], inputs[1:])
        results = bind(equation.primitive, params, inputs)
        kept = (x for x in results if x.size in self._sizes and jnp.issubdtype(x.dtype, jnp.floating))
        self.values += [np.array(each) for each in kept if format_of(each.dtype).is_computed]
        return results

    def _scan(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        carried, whole = scanned_groups(equation)
        constants, carry, rows = inputs[: whole - carried], inputs[whole - carried : whole], []
        order = -1 if equation.params["reverse"] else 1
        for step in range(equation.params["length"])[::order]:
            slices = [jax.lax.dynamic_index_in_dim(each, step, keepdims=False) for each in inputs[whole:]]
            results = self.run(equation.params["jaxpr"], [*constants, *carry, *slices])
            carry = results[:carried]
            rows.append(results[carried:])
        return carry + [jnp.stack(column[::order]) for column in zip(*rows, strict=True)]


def _on_host(result: Any) -> dict[str, Array]:
    arrays = JaxArrays()
    return {name: np.array(arrays.result(x)) for name, x in arrays.leaves(result).items() if hasattr(x, "dtype")}


class JaxPorts(ModelHooks):
    def port(self, function: Any, arguments: Arguments, sizes: Collection[int]) -> Port:
        args, kwargs = JaxArrays().mapped(
            arguments, "", lambda _, x: jnp.asarray(x) if isinstance(x, np.ndarray) else x
        )
        with jax.default_matmul_precision("highest"):  # a GPU would use TF32
            try:
                outputs = _on_host(function(*args, **kwargs))
            except Exception as error:
                raise UsageError(
                    f"{origin_of(function)} crashes on the inputs, given as jax arrays: "
                    f"{summary_with_place(error)}. Mend it. Give a torch model as a module."
                ) from error
            try:
                # Under jit, the steps on the inputs are traced although they are constants.
                program, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
            except (TypeError, jax.errors.JAXTypeError):
                return Port(outputs)
            stepper = _Intermediates(sizes)
            stepped = jax.tree.unflatten(jax.tree.structure(shapes), stepper.run(program, []))
        return Port(outputs, stepper.values, _on_host(stepped))
