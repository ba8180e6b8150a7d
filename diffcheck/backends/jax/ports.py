"""Runs a jax port of a torch model, and keeps what it computes on the way."""

from collections.abc import Collection
from functools import partial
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
from .jaxprs import Equation, Interpreter, bind, scanned


class _Intermediates(Interpreter[Any]):
    """Ports often stack their layers and scan over them, so loops and branches are entered too."""

    def __init__(self, sizes: Collection[int]) -> None:
        self._sizes, self.values = sizes, list[Array]()

    def _constant(self, array: Any, *, is_literal: bool) -> Any:
        return array

    def _equation(self, equation: Equation, inputs: list[Any], *context: Any) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name == "scan" and params["length"]:
            take = partial(jax.lax.dynamic_index_in_dim, keepdims=False)
            carry, columns = scanned(equation, inputs, take, partial(self.run, params["jaxpr"]))
            return carry + list(map(jnp.stack, columns))
        if name == "cond":
            return self.run(params["branches"][int(inputs[0])], inputs[1:])
        results = bind(equation.primitive, params, inputs)
        kept = (x for x in results if x.size in self._sizes and jnp.issubdtype(x.dtype, jnp.floating))
        self.values += [np.array(each) for each in kept if format_of(each.dtype).is_computed]
        return results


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
