"""Judges a large case block by block."""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from dataclasses import replace

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT, OUTPUT_COUNT, Slot
from diffcheck.core.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.rounding import Rounder, error_growth
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import Array

from .allowance import GLANCE_SAMPLES, Results, evaluate, evaluate_on, own_roundoff, simulate
from .blocks import Block, Blocks, Index
from .expectation import Excuser, Expectation, no_excuse, wrong_form
from .judge import Returned
from .neighbours import Neighbours
from .sieve import needs_no_sample

_WIDESPREAD = 8  # blocks; once so many have failed, a rough outline of the failure will do
_Found = dict[tuple[str, Kind, Slot], Mismatch]  # by excuse, which is empty for an error, kind and slot


class _Part(Expectation):
    """Of one block, the results that are its alone."""

    def __init__(
        self, op: Formula, block: Block, precision: Precision, processor: Processor, left_out: Set[Slot]
    ) -> None:
        self._block, self._left_out = block, left_out
        super().__init__(op, block.case, precision, processor=processor)

    def sibling(self, formula: Formula, precision: Precision) -> Expectation:
        return _Part(formula, self._block, precision, HOST, self._left_out)

    def share_of(self, results: Returned) -> Returned:
        return {slot: each[self._block.places[slot]] for slot, each in results.items() if each is not None}

    def _evaluate(self, xp: Namespace) -> Results:
        self.whole_truth = super()._evaluate(xp)
        return {slot: each for slot, each in self.whole_truth.items() if slot not in self._left_out}

    def _simulate(self, rounder: Rounder, *, jitter_inputs: bool) -> Results:
        results = super()._simulate(rounder, jitter_inputs=jitter_inputs)
        return {slot: each for slot, each in results.items() if slot not in self._left_out}


class _Totals:
    """Adds up the blocks' shares of the results that they have in common."""

    def __init__(self, whole: "Blockwise", parts: Iterable[tuple[Block, Results]] = ()) -> None:
        self._blocks, self._shapes = whole.blocks, whole.shapes
        self._sums: Results = {}
        self.magnitudes: Results = {}
        for each in parts:
            self.add(*each)

    def add(self, block: Block, results: Results) -> None:
        for slot in self._blocks.summed & set(results):
            if slot not in self._sums:
                self._sums[slot], self.magnitudes[slot] = np.zeros(self._shapes[slot]), np.zeros(self._shapes[slot])
            part = results[slot] / self._blocks.divisor if slot == OUTPUT else results[slot]
            self._sums[slot][block.places[slot]] += part
            self.magnitudes[slot][block.places[slot]] += np.abs(part)

    @property
    def sums(self) -> Results:
        return {slot: self._sums[slot] for slot in self._shapes if slot in self._sums}


class _Sums(Expectation):
    """The results to which several blocks add. Each sample takes a pass over all of them."""

    def __init__(
        self, whole: "Blockwise", formula: Formula, precision: Precision, on: Processor, exact: _Totals | None = None
    ) -> None:
        self._whole, self._blocks = whole, whole.blocks
        self._needs_backward = any(slot.is_gradient for slot in whole.blocks.summed)
        # A namespace of its own: subgradients would be worked out on the whole case.
        self._exact = exact or self._added(lambda case: evaluate(formula, case, on.namespace(), on))
        super().__init__(formula, whole.case, precision, whole.samples, on)

    def sibling(self, formula: Formula, precision: Precision) -> Expectation:
        return _Sums(Blockwise(self._whole.op, self.case, precision, self.samples), formula, precision, HOST)

    def _added(self, run: Callable[[Case], Results]) -> _Totals:
        cases = ((block, block.case if self._needs_backward else block.case.with_upstream()) for block in self._blocks)
        return _Totals(self._whole, ((block, run(case)) for block, case in cases))

    def _evaluate(self, xp: Namespace) -> Results:
        return self._exact.sums

    def _storing(self, slot: Slot, values: Array) -> Array:
        """And what adding up the rows costs, which every sample would show."""
        magnitudes = self._exact.magnitudes[slot] * error_growth(np, self._blocks.rows)
        return np.maximum(
            super()._storing(slot, values), own_roundoff(magnitudes, self.case.arithmetic.accumulator) / 2
        )

    def _simulate(self, rounder: Rounder, *, jitter_inputs: bool) -> Results:
        on = self._processor
        totals = self._added(lambda case: simulate(self.formula, case, rounder, jitter_inputs=jitter_inputs, on=on))
        on_host, rows = rounder.across_blocks(), self._blocks.rows
        sums = {slot: on_host.summed(x, totals.magnitudes[slot], rows, np.isinf(x)) for slot, x in totals.sums.items()}
        rounder.overflowed |= on_host.overflowed
        return sums


class Blockwise:
    """Stands in for an `Expectation`. It keeps no block's reference, and so works each out again when asked again."""

    def __init__(self, op: Op, case: Case, precision: Precision, samples: int, processor: Processor = HOST) -> None:
        self.op, self.case, self.precision, self.samples, self.processor = op, case, precision, samples, processor
        self.blocks = Blocks(op, case, processor)
        self.excuser: Excuser = no_excuse
        self.neighbours = Neighbours()
        self._sums: _Sums | None = None
        self.shapes = {OUTPUT: case.upstream[0].shape if case.upstream else self.blocks.output_shape()}
        self.shapes |= {Slot.gradient(name): case.inputs[name].shape for name in case.differentiable if case.upstream}

    def _is_cleared(self, block: Block, got: Results, totals: _Totals) -> bool:
        """Whether it passes where its truth is worked out. Then only its share of the sums comes to the host."""
        on = self.processor
        truth = evaluate_on(on, self.op, block.case, on.namespace())
        if is_cleared := needs_no_sample(self.op, block.case, got, truth, self.neighbours, on):
            totals.add(block, {slot: on.download(truth[slot]) for slot in self.blocks.summed})
        return is_cleared

    def _parts(self, results: Returned, so_far: Verdict) -> Iterator[tuple[Expectation, dict[Slot, Index], Results]]:
        """Each expectation, where its results lie, and the subject's there. The sums come last."""
        given = {
            slot: np.broadcast_to(self.op.format_of(self.case, slot).round(0), shape)
            for slot, shape in self.shapes.items()
        }
        given |= {slot: each for slot, each in results.items() if each is not None}
        own, totals = [slot for slot in self.shapes if slot not in self.blocks.summed], _Totals(self)
        is_easy = False  # the last block that was compared in full
        for block in self.blocks if own else ():
            got = {slot: given[slot][block.places[slot]] for slot in own}
            if is_easy and self._is_cleared(block, got, totals):
                continue
            part = _Part(self.op, block, self.precision, self.processor, self.blocks.summed)
            totals.add(block, part.whole_truth)
            yield part, block.places, got
            is_easy = not part.allowance.samples and so_far.exercised >= set(own)
            vars(part).clear()  # it and its allowance refer to each other, and would wait for the collector
        if self.blocks.summed:
            self._sums = self._sums or _Sums(self, self.op, self.precision, self.processor, totals if own else None)
            yield self._sums, dict.fromkeys(self.shapes, ()), {slot: given[slot] for slot in self.blocks.summed}

    def _wrong_forms(self, results: Returned) -> list[Mismatch]:
        if OUTPUT not in results:
            return [Mismatch(Kind.SHAPE, OUTPUT_COUNT, "got several, expected 1")]
        forms = (
            wrong_form(slot, got, np.broadcast_to(0.0, self.shapes[slot]), self.op.format_of(self.case, slot))
            for slot, got in results.items()
            if got is not None
        )
        return [each for each in forms if each is not None]

    def compare(self, results: Returned, only: Collection[Slot] | None = None) -> Verdict:
        if wrong := self._wrong_forms(results):
            return Verdict(Status.FAILED, wrong, compared=set(self.shapes))
        verdict, found = Verdict(Status.PASSED, compared=set(self.shapes)), _Found()
        failed_blocks = 0
        for expectation, places, got in self._parts(results, verdict):
            expectation.excuser, expectation.neighbours = self.excuser, self.neighbours
            expectation.samples, failed = self.samples, {slot for excuse, _, slot in found if not excuse}
            if any(each.is_settled for each in found.values()):
                expectation.excuser = no_excuse
                expectation.samples = 0  # for the sums, each would take a pass over all blocks
            if failed and isinstance(expectation, _Part):  # the other blocks only tell how far the failure reaches
                expectation.samples = GLANCE_SAMPLES if failed_blocks < _WIDESPREAD else 0
                part = expectation.compare(got, failed)
                verdict.compared &= failed | self.blocks.summed
            else:
                part = expectation.compare(got, only)
            failed_blocks += bool(part.mismatches)
            for excuse, mismatch in [*(("", each) for each in part.mismatches), *part.excused]:
                self._add(found, excuse, mismatch, places)
            verdict.absorb(part)
            verdict.exercised |= part.exercised
        errors = (mismatch for (excuse, *_), mismatch in found.items() if not excuse)
        verdict.mismatches = sorted(errors, key=lambda each: each.slot != OUTPUT)
        verdict.excused = [(key[0], mismatch) for key, mismatch in found.items() if key[0]]
        return verdict

    def _add(self, found: _Found, excuse: str, mismatch: Mismatch, places: dict[Slot, Index]) -> None:
        """Records a block's mismatch at its place in the whole result. An invariant's sums lead with the rows too."""
        is_value = mismatch.kind is Kind.VALUE
        of = self.op.parts_of(mismatch.slot)[0]
        starts = [cut.start or 0 for cut in places[of]] + [0] * len(mismatch.index)
        index = tuple(at + start for at, start in zip(mismatch.index, starts, strict=False))
        if (key := (excuse, *mismatch.key)) not in found:
            failing = np.zeros(self.shapes[of], bool) if is_value else np.asarray(True)
            found[key] = replace(mismatch, index=index, failing=failing, ratios=None)
        if is_value:
            found[key].failing[places[of]] |= mismatch.failing
