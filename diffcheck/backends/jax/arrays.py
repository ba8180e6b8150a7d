"""jax's arrays and pytrees in an example call."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffcheck.running.arrays import Arrays, Change, Owner, Seen


def _label(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


class _Pytree(Owner):
    """A callable whose leaves are its parameters, as a module of equinox or of flax's nnx is."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self.parameters = {_label(path): x for path, x in jax.tree.leaves_with_path(function) if _is_number_array(x)}

    def lent(
        self, arrays: Mapping[str, Any], is_training: bool | None, main: Any, *, is_repeat: bool
    ) -> AbstractContextManager[Callable[..., Any]]:
        return nullcontext(jax.tree.map_with_path(lambda path, x: arrays.get(_label(path), x), self._function))

    def source(self, arrays: str, is_training: bool | None) -> list[str]:
        return [
            f"own = {arrays}",
            "label = functools.partial(jax.tree_util.keystr, simple=True, separator='.')",
            "result = jax.tree.map_with_path(lambda path, x: own.get(label(path), x), function)(*args, **kwargs)",
        ]


def _is_number_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


class JaxArrays(Arrays):
    passes_parameters = True
    no_backward = (
        "do not support JVP|cannot be differentiated|rule .*not implemented|Linearization failed"
        "|Reverse-mode differentiation does not work"
    )
    complex_source = "jax.lax.complex(x[..., 0], x[..., 1])"
    pairs_source = "jnp.stack([x.real, x.imag], -1)"

    def owns(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def read(self, array: jax.Array) -> Seen | None:
        if not _is_number_array(array):
            return None
        device = "cpu" if next(iter(array.devices())).platform == "cpu" else "cuda"
        return Seen(np.array(self.result(array)), device=device, is_complex=jnp.iscomplexobj(array))

    def complex(self, pairs: jax.Array) -> jax.Array:
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])

    def result(self, leaf: Any) -> jax.Array:
        return jnp.stack([leaf.real, leaf.imag], -1) if jnp.iscomplexobj(leaf) else jnp.asarray(leaf)

    def owner(self, function: Any) -> Owner | None:
        tree = _Pytree(function)
        return tree if tree.parameters else None

    def _mapped_object(self, value: Any, name: str, change: Change) -> Any:
        if value is None or jax.tree_util.all_leaves([value]):
            return NotImplemented
        return jax.tree.map_with_path(lambda path, x: change(f"{name}.{_label(path)}", x), value)
