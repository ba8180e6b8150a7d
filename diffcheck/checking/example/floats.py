"""The domain of an example's floating-point arrays: the structure that they show, and what the reference needs."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from diffcheck.oracle.allowance import widen
from diffcheck.strategies import traits
from diffcheck.strategies.formats import Array
from diffcheck.strategies.spec import Input

from .bench import Bench

_SIGNS = ("positive", "nonnegative", "negative")
_AROUND_A_CONSTANT = 0.3  # the spread of ordinary values, relative to it
_LARGEST_FACTORED = 2048  # rows of a matrix whose eigenvalues are taken


def _usual(finite: Array, *, is_parameter: bool) -> tuple[float, float]:
    """Ones and zeros, as a module starts with, would hide a parameter that is ignored."""
    if not finite.any():
        return 0.0, _AROUND_A_CONSTANT if is_parameter else 1.0
    largest = np.abs(finite).max()
    mean, spread = (float(each(finite / largest) * largest) for each in (np.mean, np.std))
    if abs(mean) > 2.5 * spread and (finite.size > 3 or not spread):
        return mean, spread or _AROUND_A_CONSTANT * abs(mean)
    return 0.0, float(np.hypot(mean, spread))


def _sign(finite: Array) -> str:
    if not finite.any() or ((finite > 0).any() and (finite < 0).any()):
        return "real"
    return "negative" if (finite < 0).any() else "positive" if finite.all() else "nonnegative"


def shown(each: Input, array: Array) -> Input:
    """With the structure that its values show."""
    if (mask := traits.two_valued(array)) is not None:
        return replace(each, traits=(mask,))
    values = widen(array)
    finite = values[np.isfinite(values)]
    each = replace(each, usual=_usual(finite, is_parameter=each.is_parameter), kind=_sign(finite))
    if finite.size < values.size:
        return replace(each, kind="logits" if np.isneginf(values).any() else "real")
    found = tuple(traits.of_floats(array))
    is_symmetric = [trait.says for trait in found] == ["symmetric"] and values.shape[-1] <= _LARGEST_FACTORED
    if is_symmetric and np.linalg.eigvalsh(values).min() > 0:
        return replace(each, kind="definite")
    return replace(each, traits=found)


def _refusing(bench: Bench, inputs: Mapping[str, Input], change: Callable[[Input, Array], Array]) -> set[str]:
    """The inputs for which the reference refuses this change. Most take it, so they are first changed together."""

    def takes(names: list[str]) -> bool:
        values = {name: np.nan_to_num(widen(bench.example.inputs[name]), neginf=-np.inf) for name in names}
        return (
            bench.outcome({name: inputs[name].with_traits(change(inputs[name], x), {}) for name, x in values.items()})
            is not None
        )

    return set() if not inputs or takes(list(inputs)) else {name for name in inputs if not takes([name])}


def _within_the_example(each: Input, array: Array) -> Input:
    values = widen(array)
    low, high = float(values.min()), float(values.max())
    if low > 0 and high < 1:
        return replace(each, kind="probability", usual=(0.0, 1.0))
    if low >= -1 and high <= 1:
        return replace(each, kind="real", low=0.0 if low >= 0 else -1.0, high=1.0)
    return (
        replace(each, kind="real", low=low, high=high) if low < high else replace(each, traits=(traits.given(array),))
    )


def narrowed(bench: Bench, inputs: Mapping[str, Input]) -> dict[str, Input]:
    """Where the reference refuses other signs or sizes of values, they keep the example's."""
    free = {name: x for name, x in inputs.items() if x.is_float and not any(each.is_discrete for each in x.traits)}
    free = {name: each for name, each in free.items() if bench.example.inputs[name].size and each.kind != "definite"}
    signed = {name: each for name, each in free.items() if each.kind in _SIGNS}

    def larger(each: Input, x: Array) -> Array:
        return np.asarray(x * max(1.5, 2 / (np.abs(x).max(initial=0, where=np.isfinite(x)) or 1)))

    needs_sign = _refusing(bench, signed, lambda each, x: -x)
    needs_range = _refusing(bench, free, larger) | _refusing(bench, free, lambda each, x: x / 16)
    result = dict(inputs)
    for name, each in free.items():
        if name in needs_range:
            result[name] = _within_the_example(each, bench.example.inputs[name])
        elif name in signed and name not in needs_sign and not each.traits:
            # Training gives a parameter either sign.
            result[name] = (
                replace(each, kind="real")
                if each.is_parameter and not each.is_state
                else replace(each, looser=("real", ()))
            )
    return result
