"""A quick test of an op's results, on their device. It is stricter than the allowance, and most calls pass it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from diffcheck.backends.torch.rounding import is_contraction, is_exact
from diffcheck.backends.torch.shadow import kept_narrow, widened_call
from diffcheck.backends.torch.tracing.internals import facts_of
from diffcheck.strategies.formats import format_of

from .calls import RealCall, results_of

_OF_THE_STORE = {True: 1.25, False: 4.0}  # roundoffs, by whether it is a half type
_OF_THE_TERMS = 8.0  # roundoffs of the accumulator


def _in_float64(call: RealCall) -> list[torch.Tensor]:
    narrow = kept_narrow(call.func, call.args, call.kwargs)
    args, kwargs = widened_call(
        call.args, call.kwargs, lambda x: x.double() if x.is_floating_point() and id(x) not in narrow else x
    )
    wide = replace(call, args=args, kwargs=kwargs, result=0).apart()
    return results_of(call.func, wide.args, wide.kwargs, call.func(*wide.args, **wide.kwargs))


def _worst(got: torch.Tensor, truth: torch.Tensor, terms: torch.Tensor | float) -> float:
    fmt = format_of(got.dtype)
    allowed = truth.abs().mul_(fmt.roundoff * _OF_THE_STORE[fmt.is_half])
    allowed += terms * (_OF_THE_TERMS * fmt.accumulator.roundoff) + max(fmt.subnormal, fmt.accumulator.tiny)
    ratios = (truth - got).abs_().div_(allowed)
    if (worst := float(ratios.max())) <= 1:
        return worst
    return float(torch.where(truth.abs() < fmt.max, ratios.nan_to_num_(torch.inf, torch.inf), 0).max())


def suspicion(call: RealCall, results: Sequence[torch.Tensor | None]) -> Iterator[tuple[int, float]]:
    """Each floating-point result's worst error, over what is surely rounding. `call` has the inputs as they were."""
    truths, sizes = _in_float64(call), None
    for place, (got, truth) in enumerate(zip(results, truths, strict=True)):
        if got is None or not format_of(got.dtype).is_computed or not got.numel():
            continue
        if (worst := _worst(got, truth, 0.0)) > 1 and is_contraction(call.func):
            sizes = sizes or _in_float64(call.changed(lambda x: x.abs() if x.is_floating_point() else x))
            worst = _worst(got, truth, sizes[place].abs())
        elif worst > 1 and not facts_of(call.func).is_pointwise and not is_exact(call.func):
            worst = _worst(got, truth, float(truth.abs().nan_to_num_(0, 0).max()))
        yield place, worst


def suspicion_of(call: RealCall) -> float:
    """Of the result in question, when the call is made again."""
    own = call.apart()
    results = results_of(call.func, own.args, own.kwargs, call.func(*own.args, **own.kwargs))
    return max(
        (x for _, x in suspicion(call, [x if at == call.result else None for at, x in enumerate(results)])), default=0
    )
