"""Checks jax arrays on their device, also inside compiled code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffcheck.tracing.call import Call, calling_site
from diffcheck.tracing.checks import check_array, run_in_callback
from diffcheck.tracing.measure import Kind, kinds_in
from diffcheck.tracing.tracer import active, note_check

from .replay import device_of
from .sites import CHECK_SCOPE
from .unwatched import note_checked


def is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact))


@jax.jit
def _are_finite(arrays: Sequence[Any]) -> jax.Array:
    """One pass over each array. A sum that overflows sends a finite array the slow way, to no harm."""
    return jnp.stack([jnp.isfinite(jnp.sum(x, dtype="float32" if x.itemsize < 4 else None)) for x in arrays])


def spoilt_leaves(leaves: Sequence[Any]) -> set[tuple[int, Kind]]:
    """Which leaf holds which kind of value."""
    groups: dict[Any, list[int]] = {}
    for position, leaf in enumerate(leaves):
        if is_inexact(leaf):
            groups.setdefault(frozenset(leaf.devices()) if isinstance(leaf, jax.Array) else None, []).append(position)
    suspects = groups.pop(None, [])
    for group in groups.values():
        suspects += np.extract(~np.asarray(_are_finite([leaves[each] for each in group])), group).tolist()
    return {(position, kind) for position in suspects for kind in kinds_in(np.asarray(leaves[position]))}


def call_back_if_spoilt(checked: Sequence[Any], callback: Callable[..., None], *args: Any) -> None:
    if arrays := [jax.lax.stop_gradient(jnp.asarray(each)) for each in checked if is_inexact(each)]:
        jax.lax.cond(_are_finite(arrays).all(), lambda: None, lambda: jax.debug.callback(callback, *args))


def check_jax_array(x: Any, op: str, name: str | None) -> None:
    call = Call(op, calling_site("forward"))
    note_checked([x])

    def check(array: Any, is_compiled: bool) -> None:
        on_device = replace(call, device=None if is_compiled else device_of(array))
        run = partial(check_array, np.array(array), op, name, on_device)
        if active.tracer and (not is_compiled or active.is_replaying):
            run()
        else:
            run_in_callback(run)

    if isinstance(x, jax.core.Tracer):
        note_check()  # compiled code calls back only if the check fails
        with jax.named_scope(CHECK_SCOPE):
            call_back_if_spoilt([x], partial(check, is_compiled=True), x)
    elif is_inexact(x) and (active.tracer or spoilt_leaves([x])):
        check(x, is_compiled=False)
    elif is_inexact(x):
        note_check()
