"""Holds each backend's pass to the float64 one, within the allowance that the rounding simulator computes for it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from diffcheck.case import Case, gradient_slot, output_slot
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops import Op, find_op
from diffcheck.ops.declaration import Rule, as_tuple, unbroadcast
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.verdict import Mismatch, Verdict
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import Array, is_float

from .model import EMBEDDING, LOGITS, LOSS, OUTPUT_GRADIENT, Tensors, forward, losses, stages, with_gradients
from .tape import Tape

# The simulator needs some twenty float64 copies of a result. So of a large vocabulary, each step compares the words of
# its batch and so many others; the rest take part in the sums.
COMPARED_WORDS = 1024
_WORD_AXIS = {LOGITS: 1, OUTPUT_GRADIENT: 1, gradient_slot(EMBEDDING): 0}


def _reference_op(xp: Namespace, name: str, *arrays: Tensor, **options: Any) -> Rule:
    output, vjp = find_op(name).reference(xp, *arrays, **options)
    shapes = [each.shape for each in arrays if is_float(each)]
    return output, lambda g: [unbroadcast(xp, *each) for each in zip(as_tuple(vjp(g)), shapes, strict=True)]


class PassExpectation:
    def __init__(self, params: Mapping[str, Array], ids: Array, targets: Array, random: np.random.Generator) -> None:
        table, self._names = params[EMBEDDING], list(stages(params))
        self._words = np.union1d(np.union1d(ids, targets), random.permutation(len(table))[:COMPARED_WORDS])
        others, count = np.delete(table, self._words, axis=0).astype(np.float64), len(self._words)
        ids, targets, names = np.searchsorted(self._words, ids), np.searchsorted(self._words, targets), self._names

        def reference(xp: Namespace, *arrays: Tensor) -> Rule:
            tape, given = Tape(partial(_reference_op, xp)), dict(zip(params, arrays, strict=True))
            logits, projected = forward(tape, given, ids)
            if len(others):
                joined = xp.concatenate([logits, projected @ others.T], axis=1)
                logits = tape.record(joined, [logits, projected], lambda g: [g[:, :count], g[:, count:] @ others])
            results = losses(xp, tape, logits, targets)
            of_logits, *of_params = tape.gradients(results[LOSS], xp.ones_like(results[LOSS]), [logits, *arrays])
            results |= {LOGITS: logits[:, :count]}
            results = with_gradients(results, of_logits[:, :count], dict(zip(params, of_params, strict=True)))
            return [results[name] for name in names], None

        case = Case("soak", "float32", {**params, EMBEDDING: table[self._words]}, {}, ())
        self._expectation = Expectation(Op("soak", Domain(()), reference), case)

    def compare(self, results: Tensors) -> Verdict:
        """Its mismatches have the results' names and indices, and the earliest in the pass comes first."""
        names = {output_slot(position, len(self._names)): name for position, name in enumerate(self._names)}
        cut = {name: np.take(results[name], self._words, axis) for name, axis in _WORD_AXIS.items()}
        verdict = self._expectation.compare({slot: cut.get(name, results[name]) for slot, name in names.items()})
        verdict.mismatches = [self._in_whole(each, names[each.slot]) for each in verdict.mismatches]
        verdict.exercised = {names[slot] for slot in verdict.exercised}
        return verdict

    def _in_whole(self, mismatch: Mismatch, name: str) -> Mismatch:
        index = (int(self._words[at]) if axis == _WORD_AXIS.get(name) else at for axis, at in enumerate(mismatch.index))
        return replace(mismatch, slot=name, index=tuple(index))
