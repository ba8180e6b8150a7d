"""Holds each backend's pass to the float64 one, within the allowance that the rounding simulator computes for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Mismatch, Verdict
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops import find_op
from diffcheck.ops.declaration import Rule, as_tuple, unbroadcast
from diffcheck.oracle.expectation import Expectation
from diffcheck.strategies.formats import Array, is_float

from .model import EMBEDDING, LOGITS, LOSS, OUTPUT_GRADIENT, Tensors, forward, losses, stages, with_gradients
from .tape import Tape

# The simulator needs some twenty float64 copies of a result. So of a large vocabulary, each step compares the words of
# its batch and so many others; the rest take part in the sums.
COMPARED_WORDS = 1024
_WORD_AXIS = {LOGITS: 1, OUTPUT_GRADIENT: 1, Slot.gradient(EMBEDDING): 0}


def _reference_op(xp: Namespace, name: str, *arrays: Tensor, **options: Any) -> Rule:
    output, vjp = find_op(name).reference(xp, *arrays, **options)
    shapes = [each.shape for each in arrays if is_float(each)]
    return output, lambda g: [unbroadcast(xp, *each) for each in zip(as_tuple(vjp(g)), shapes, strict=True)]


@dataclass(frozen=True)
class _Pass(Formula):
    """Its case holds the parameters, with the compared words alone in the table. The ids count among those."""

    ids: Array
    targets: Array
    other_words: Array

    def results(self, xp: Namespace, case: Case, arrays: Mapping[Slot, Tensor]) -> Tensors:
        tape, params = Tape(partial(_reference_op, xp)), dict(zip(case.inputs, arrays.values(), strict=True))
        logits, projected = forward(tape, params, self.ids)
        count, others = len(params[EMBEDDING]), self.other_words
        if len(others):
            joined = xp.concatenate([logits, projected @ others.T], axis=1)
            logits = tape.record(joined, [logits, projected], lambda g: [g[:, :count], g[:, count:] @ others])
        results = losses(xp, tape, logits, self.targets)
        of_logits, *of_params = tape.gradients(results[LOSS], xp.ones_like(results[LOSS]), [logits, *params.values()])
        results = with_gradients(results, of_logits[:, :count], dict(zip(params, of_params, strict=True)))
        return {slot: results[slot] for slot in stages(params)} | {LOGITS: logits[:, :count]}


class PassExpectation:
    def __init__(self, params: Mapping[str, Array], ids: Array, targets: Array, random: np.random.Generator) -> None:
        table = params[EMBEDDING]
        self._words = words = np.union1d(np.union1d(ids, targets), random.permutation(len(table))[:COMPARED_WORDS])
        others = np.delete(table, words, axis=0).astype(np.float64)
        formula = _Pass(np.searchsorted(words, ids), np.searchsorted(words, targets), others)
        self._expectation = Expectation(formula, Case.of("soak", "float32", {**params, EMBEDDING: table[words]}, {}))

    def compare(self, results: Tensors) -> Verdict:
        """Its mismatches have the indices of the whole results, and the earliest in the pass comes first."""
        cut = {slot: np.take(results[slot], self._words, axis) for slot, axis in _WORD_AXIS.items()}
        verdict = self._expectation.compare(results | cut)
        verdict.mismatches = list(map(self._in_whole, verdict.mismatches))
        return verdict

    def _in_whole(self, mismatch: Mismatch) -> Mismatch:
        words = _WORD_AXIS.get(mismatch.slot)
        return replace(
            mismatch,
            index=tuple(int(self._words[at]) if axis == words else at for axis, at in enumerate(mismatch.index)),
        )
