"""An op's reference, run as a kernel in the dtype under test."""

from collections.abc import Callable
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.formats import format_of, is_float

from .declaration import Op, Rule, as_tuple, unbroadcast


def native_kernel(op: Op, xp: Namespace) -> Callable[..., Rule]:
    """Half types are widened on the way in, and rounded on the way out."""

    def kernel(*args: Tensor, **options: Any) -> Rule:
        named = list(zip(args, op.domain.inputs, strict=True))
        floats = [arg for arg, each in named if each.name in op.domain.differentiable]
        dtype = next((arg for arg, each in named if each.is_float and not each.dtype), floats[0]).dtype

        def widened(arrays: tuple[Tensor, ...]) -> list[Tensor]:
            return [x.astype(format_of(x.dtype).accumulator.dtype, copy=False) if is_float(x) else x for x in arrays]

        outputs, vjp = op.reference(xp, *widened(args), **options)

        def narrow_vjp(*upstream: Tensor) -> list[Tensor]:
            gradients = zip(as_tuple(vjp(*widened(upstream))), floats, strict=True)
            return [unbroadcast(xp, gradient, arg.shape).astype(arg.dtype) for gradient, arg in gradients]

        return [
            output.astype(dtype, copy=False) if is_float(output) else output for output in as_tuple(outputs)
        ], narrow_vjp

    return kernel
