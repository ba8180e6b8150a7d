"""How a plug-in's framework is run. These functions are copied into repros too, so they use only NumPy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np


def both_passes(
    plugin: Any,
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    upstream: Sequence[Any],
    asked: Sequence[str],
    written: Collection[str],
    decoy: Mapping[str, Any] | None,
) -> tuple[list[Any], dict[str, Any] | None]:
    """The outputs and gradients, as NumPy arrays. What the call does to its arrays is done to these too."""

    def made(arrays: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: plugin.from_numpy(np.array(x, order="C")) for name, x in arrays.items()}

    def read(x: Any) -> Any:
        return None if x is None else np.array(plugin.to_numpy(x))

    def call(arrays: Mapping[str, Any]) -> list[Any]:
        result = function(*arrays.values())
        result = [x for name, x in arrays.items() if name in written] if result is None and written else result
        return list(result) if isinstance(result, tuple | list) else [result]

    def differentiated(*arrays: Any) -> list[Any]:
        # A framework may forbid writing to an array whose gradient it is to give.
        traced = {name: x * 1 if name in written else x for name, x in zip(asked, arrays, strict=True)}
        returned = call(fresh | traced)
        if decoy is not None:
            call(made(decoy))
        return [returned[place] for place in floats]

    # A pass without gradients comes first: only its arrays can tell which outputs take an upstream gradient.
    first = made(inputs)
    results = call(first)
    outputs, gradients = [plugin.output(y) for y in results], None
    floats = [place for place, y in enumerate(outputs) if y.dtype.kind not in "iub"]
    if asked and [y.shape for y in outputs] == [g.shape for g in upstream]:
        fresh, going_back = made(inputs), made({at: upstream[at].astype(outputs[at].dtype) for at in floats})
        found = [None] * len(asked)
        if floats:
            again, found = plugin.vjp(differentiated, [fresh[name] for name in asked], list(going_back.values()))
            for place, y in zip(floats, again, strict=True):
                outputs[place] = read(y)
        gradients = dict(zip(asked, map(read, found), strict=True))
        for place in (at for at in floats if upstream[at].dtype == outputs[at].dtype):
            upstream[place][...] = read(going_back[place])
        first |= {name: x for name, x in fresh.items() if not np.array_equal(read(x), inputs[name], equal_nan=True)}
    for name, x in first.items():
        inputs[name][...] = read(x)
    return outputs, gradients


def stepping(plugin: Any, factory: Callable[..., Any], start: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the gradients of one step to the parameters after it, all as NumPy arrays."""
    params = [plugin.parameter(plugin.from_numpy(np.array(x, order="C"))) for x in start]
    optimizer = factory(list(params))

    def advance(gradients: Sequence[Any]) -> list[Any]:
        given = [plugin.from_numpy(np.array(g, order="C")) for g in gradients]
        params[:] = plugin.step(optimizer, list(params), given)
        return [np.array(plugin.to_numpy(x)) for x in params]

    return advance
