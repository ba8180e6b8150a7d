"""Judges a large case block by block."""

from collections.abc import Collection, Iterator, Set
from dataclasses import replace
from functools import cached_property

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT, OUTPUT_COUNT, Slot
from diffcheck.core.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.rounding import Rounder
from diffcheck.ops.declaration import Op

from .allowance import GLANCE_SAMPLES, Results, evaluate, simulate
from .blocks import Block, Blocks, Index
from .expectation import Excuser, Expectation, no_excuse, wrong_form
from .judge import Returned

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
        return {slot: each for slot, each in super()._evaluate(xp).items() if slot not in self._left_out}

    def _simulate(self, rounder: Rounder, *, jitter_inputs: bool) -> Results:
        results = super()._simulate(rounder, jitter_inputs=jitter_inputs)
        return {slot: each for slot, each in results.items() if slot not in self._left_out}


class _Sums(Expectation):
    """The results to which several blocks add."""

    def __init__(self, whole: "Blockwise", formula: Formula, precision: Precision, processor: Processor) -> None:
        self._whole = whole
        self._blocks, self._shapes = whole.blocks, whole.shapes
        self._needs_backward = any(slot.is_gradient for slot in whole.blocks.summed)
        super().__init__(formula, whole.case, precision, whole.samples, processor)

    def sibling(self, formula: Formula, precision: Precision) -> Expectation:
        return _Sums(Blockwise(self._whole.op, self.case, precision, self.samples), formula, precision, HOST)

    def _case_of(self, block: Block) -> Case:
        return block.case if self._needs_backward else block.case.with_upstream()

    def _added(self, parts: Iterator[tuple[Block, Results]]) -> tuple[Results, Results]:
        """The sums, and the sums of the magnitudes."""
        totals, magnitudes = ({slot: np.zeros(self._shapes[slot]) for slot in self._blocks.summed} for _ in range(2))
        present: set[Slot] = set()
        for block, results in parts:
            for slot in self._blocks.summed & set(results):
                part = results[slot] / self._blocks.divisor if slot == OUTPUT else results[slot]
                totals[slot][block.places[slot]] += part
                magnitudes[slot][block.places[slot]] += np.abs(part)
                present.add(slot)
        return {slot: totals[slot] for slot in self._shapes if slot in present}, magnitudes

    def _evaluate(self, xp: Namespace) -> Results:
        # A namespace of its own: subgradients would be worked out on the whole case.
        fresh, on = self._processor.namespace(), self._processor
        parts = ((block, evaluate(self.formula, self._case_of(block), fresh, on)) for block in self._blocks)
        return self._added(parts)[0]

    def _simulate(self, rounder: Rounder, *, jitter_inputs: bool) -> Results:
        totals, magnitudes = self._added(
            (
                block,
                simulate(self.formula, self._case_of(block), rounder, jitter_inputs=jitter_inputs, on=self._processor),
            )
            for block in self._blocks
        )
        on_host, rows = rounder.across_blocks(), self._blocks.rows
        sums = {slot: on_host.summed(total, magnitudes[slot], rows, np.isinf(total)) for slot, total in totals.items()}
        rounder.overflowed |= on_host.overflowed
        return sums


class Blockwise:
    """Stands in for an `Expectation`. It keeps no block's reference, and so works each out again when asked again."""

    def __init__(self, op: Op, case: Case, precision: Precision, samples: int, processor: Processor = HOST) -> None:
        self.op, self.case, self.precision, self.samples, self.processor = op, case, precision, samples, processor
        self.blocks = Blocks(op, case, processor)
        self.excuser: Excuser = no_excuse
        self.shapes = {OUTPUT: case.upstream[0].shape if case.upstream else self.blocks.output_shape()}
        self.shapes |= {Slot.gradient(name): case.inputs[name].shape for name in case.differentiable if case.upstream}

    @cached_property
    def _sums(self) -> _Sums:
        return _Sums(self, self.op, self.precision, self.processor)

    def _parts(self, results: Returned) -> Iterator[tuple[Expectation, dict[Slot, Index], Results]]:
        """Each expectation, where its results lie, and the subject's there."""
        given = {
            slot: np.broadcast_to(self.op.format_of(self.case, slot).round(0), shape)
            for slot, shape in self.shapes.items()
        }
        given |= {slot: each for slot, each in results.items() if each is not None}
        if self.blocks.summed:
            self._sums.samples = self.samples
            yield self._sums, dict.fromkeys(self.shapes, ()), {slot: given[slot] for slot in self.blocks.summed}
        if own := [slot for slot in self.shapes if slot not in self.blocks.summed]:
            for block in self.blocks:
                part = _Part(self.op, block, self.precision, self.processor, self.blocks.summed)
                part.samples = self.samples
                yield part, block.places, {slot: given[slot][block.places[slot]] for slot in own}
                vars(part).clear()  # it and its allowance refer to each other, and would wait for the collector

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
        has_failed_in_a_block = False
        for expectation, places, got in self._parts(results):
            expectation.excuser = self.excuser
            if has_failed_in_a_block:  # the other blocks only tell how far the failure reaches
                expectation.samples = GLANCE_SAMPLES
            part = expectation.compare(got, {key[2] for key in found if not key[0]} if has_failed_in_a_block else only)
            has_failed_in_a_block |= bool(part.mismatches) and isinstance(expectation, _Part)
            for excuse, mismatch in [*(("", each) for each in part.mismatches), *part.excused]:
                self._add(found, excuse, mismatch, places)
            verdict.absorb(part)
            verdict.exercised |= part.exercised
        verdict.mismatches = [mismatch for (excuse, *_), mismatch in found.items() if not excuse]
        verdict.excused = [(key[0], mismatch) for key, mismatch in found.items() if key[0]]
        return verdict

    def _add(self, found: _Found, excuse: str, mismatch: Mismatch, places: dict[Slot, Index]) -> None:
        """Records a block's mismatch at its place in the whole result. An invariant's sums lead with the rows too."""
        is_value = mismatch.kind is Kind.VALUE
        of = self.op.parts_of(mismatch.slot)[0]
        starts = [cut.start or 0 for cut in places[of]] + [0] * len(mismatch.index)
        index = tuple(at + start for at, start in zip(mismatch.index, starts, strict=False))
        failing = np.zeros(self.shapes[of], bool) if is_value else np.asarray(True)
        first = found.setdefault((excuse, *mismatch.key), replace(mismatch, index=index, failing=failing, ratios=None))
        if is_value:
            first.failing[places[of]] |= mismatch.failing
