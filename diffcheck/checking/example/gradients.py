"""Which gradients of an example are checked."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from diffcheck.checking.prepare import probe
from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Role
from diffcheck.oracle.allowance import widen
from diffcheck.running.arrays import Arrays
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import format_of, is_float


class Gradients(NamedTuple):
    names: frozenset[str] = frozenset()
    has_reference: bool = True  # False where finite differences must stand in for its backward
    why_none: str = ""


def _backward(subject: Subject, case: Case, forward: Outcome, names: Collection[str]) -> Outcome | Exception:
    rng = np.random.default_rng(0)
    outputs = [y for slot, y in forward.results.items() if y is not None and slot.role is Role.OUTPUT]
    upstream = [
        (format_of(y.dtype) if is_float(y) else case.format).round(rng.standard_normal(y.shape)) for y in outputs
    ]
    values = {slot: replace(each, needs_gradient=slot.name in names) for slot, each in case.values.items()}
    return probe(subject, replace(case, values=values).with_upstream(upstream))


def _lacks_backward(arrays: Arrays, outcome: Outcome | Exception) -> bool:
    if isinstance(outcome, Exception):
        return re.search(arrays.no_backward, str(outcome)) is not None
    return all(x is None for slot, x in outcome.results.items() if slot.is_gradient)


def _differentiated(
    arrays: Arrays, reference: Subject, example: Case, forward: Outcome, names: Collection[str]
) -> set[str] | None:
    """None if the reference has no backward. Where a missing gradient looks like one of 0, other values tell."""
    rng, found = np.random.default_rng(0), set()
    arrays_of = {name: example.inputs[name] for name in names if not arrays.marks_gradients}
    shaken = {name: format_of(x.dtype).round(widen(x) + rng.uniform(0.1, 1, x.shape)) for name, x in arrays_of.items()}
    for case in (example,) if arrays.marks_gradients else (example, example.with_inputs(shaken)):
        outcome = _backward(reference, case, forward, names)
        if case is example and (isinstance(outcome, Exception) or not outcome.has_backward):
            return None
        gradients = outcome.results.items() if isinstance(outcome, Outcome) else ()
        found |= {
            slot.name
            for slot, x in gradients
            if slot.is_gradient and x is not None and (arrays.marks_gradients or widen(x).any())
        }
    return found


def gradients_to_check(
    sides: tuple[tuple[Subject, Arrays], tuple[Subject, Arrays]],
    example: Case,
    forward: Outcome,
    candidates: Collection[str],
    asked: Collection[str],
) -> Gradients:
    """`sides` are the subject and the reference. `asked` are the candidates that the example marks."""
    (subject, ours), (reference, theirs) = sides
    if not candidates or not any(
        y is not None and is_float(y) for slot, y in forward.results.items() if slot.role is Role.OUTPUT
    ):
        return Gradients(why_none="No floating-point output depends on an input that could have a gradient")
    found = _differentiated(theirs, reference, example, forward, candidates)
    if found is not None and not found:
        return Gradients(why_none="The reference differentiates no input")
    names = frozenset(candidates if found is None else found)
    if (
        not asked
        and isinstance(probe(subject, example), Outcome)
        and _lacks_backward(ours, _backward(subject, example, forward, names))
    ):
        return Gradients(why_none="The function has no backward")
    return Gradients(names, found is not None)
