"""The runs of the original behind one run of the model: the baseline, the truth, and rivals for what fails."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from diffcheck.backends.torch.dispatch import Dispatch
from diffcheck.backends.torch.modes import plain_modes, without_fast_paths, without_mkldnn
from diffcheck.backends.torch.shadow import ShadowRun
from diffcheck.checking.example.call import Arguments
from diffcheck.core.case import Case
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.errors import UsageError
from diffcheck.models.places import Call, Place, Result, Side, parent_of
from diffcheck.models.report import title_of
from diffcheck.native.rounding import Jump
from diffcheck.oracle.sampled import MASKED, Judgement, judged

from .following import Following, Observed, Pairs, gradient_of
from .marks import Mark, Marks
from .matching import Twin, are_equal, parameter_twins
from .padding import Padding
from .pairing import Pairing
from .recording import Recording, floor_of
from .sampling import sampled, taken
from .sides import Model, fresh, stand_in
from .taps import ARRAYS, HALVES, OnEntry, Tensors, is_plain

_CUT_OFF = "the original has one, but here the value is cut off from the graph"
_MOST_CHOSEN_OTHERWISE = 0.25  # of the indices that a top-k or a sort gives, among near ties
AS_FLOAT32 = dict.fromkeys((*HALVES, torch.float64), torch.float32)


def _exactly(seen: Observed) -> Judgement:
    """For integers and masks."""
    assert seen.got is not None
    differs = seen.own != seen.got if seen.ignored is None else (seen.own != seen.got) & ~seen.ignored
    may_choose = any(isinstance(each, Jump) for each in seen.marks)
    if (share := differs.sum().item() / differs.numel()) <= _MOST_CHOSEN_OTHERWISE * may_choose:
        return Judgement(0.0, 0.0)
    index = tuple(differs.nonzero()[0].tolist())
    numbers = (float(seen.got[index]), float(seen.own[index]), 0.0)
    return Judgement(0.0, 0.0, Mismatch(Kind.VALUE, seen.place.seen_from(seen.by.layer), "", index, *numbers), share)


def _may_be_rounded(tensor: torch.Tensor) -> bool:
    """Not a mask, and not the ones and zeros that a norm starts with."""
    return tensor.is_floating_point() and not bool(((tensor == 0) | (tensor == 1) | (tensor < MASKED)).all())


class Footsteps:
    """The original runs in float32, on parameters that are rounded as the model's are."""

    def __init__(
        self,
        original: Model,
        recording: Recording,
        arguments: Arguments,
        padding: Padding,
        show: Callable[[str], None],
    ) -> None:
        self._original, self.recording, self._arguments, self._padding = original, recording, arguments, padding
        self._show, owner = show, original.owner
        self.twins = parameter_twins(recording.parameters, owner.parameters)
        self._all_twins = self.twins | parameter_twins(recording.buffers_before, owner.buffers)
        self._own: Tensors = {**owner.parameters, **owner.buffers}
        self.in_float32: set[str] = set()  # the ops of the original that have no float64 version
        self._untied: Collection[str] = ()
        self.makers: dict[Place, Call] = {}
        self.calls: list[Call] = []

    def _stored_in(self, name: str) -> torch.dtype:
        """The dtype that the model has, or would have, for a tensor of the original."""
        recording, own = self.recording, self._own[name]
        alike = recording.parameters.get(name) or recording.buffers_before.get(name)
        twin = self._all_twins[name].recorded if name in self._all_twins else alike
        if not own.is_floating_point() or (twin is None and name in self._original.owner.derived):
            return own.dtype
        return twin.values.dtype if twin is not None and twin.values.is_floating_point() else recording.stored_in

    def differing(self, layer: str) -> Iterator[str]:
        """The layer's parameters and buffers that the model has with other values."""
        for name, own in ((name, x) for name, x in self._own.items() if parent_of(name) == layer):
            twin = self.recording.parameters.get(name) or self.recording.buffers_before.get(name)
            if twin is not None and not are_equal(twin.values, own):
                yield name

    def untied(self, name: str) -> "Footsteps | None":
        """In which each layer that holds this parameter has a gradient of its own, if it is tied alike in both."""
        ours, theirs = self.recording.parameters, self._original.owner.parameters
        names = [each for each in theirs if theirs[each] is theirs[name]]
        if len(names) == 1 or names != [each for each in ours if ours[each] is ours.get(name)]:
            return None
        steps = copy.copy(self)
        steps._untied, steps.twins = names, self.twins | {each: Twin(self.recording.shares[each]) for each in names}
        return steps

    @cached_property
    def _rounded_alone(self) -> list[str]:
        """The model's half tensors that have no twin. Those of the original may be folded into them."""
        paired, recording = {each.recorded for each in self._all_twins.values()}, self.recording
        alone = ((name, x) for name, x in (recording.parameters | recording.buffers_before).items() if x not in paired)
        return [name for name, x in alone if x.values.dtype in HALVES and _may_be_rounded(x.values)]

    def with_tables_of_their_own(self) -> set[str]:
        """The model's layers that hold rounded numbers that the original doesn't, such as a table of cosines."""
        return {parent_of(name) for name in self._rounded_alone if name not in self._own}

    def _arrays(self, marks: Marks, carrier: torch.dtype, *, has_backward: bool) -> Tensors:
        made, arrays, recording = dict[int, torch.Tensor](), {}, self.recording
        for name, own in self._own.items():
            if id(own) not in made or name in self._untied:
                stored, is_buffer = self._stored_in(name), name in self._original.owner.buffers
                values = own.detach().to(recording.device or own.device, stored, copy=is_buffer)
                if own.is_floating_point():  # a table of angles may stay in float32 in a half model
                    values = values.to(torch.float32 if is_buffer and stored != carrier else carrier)
                wants = has_backward and name in self.twins and bool(self.twins[name].recorded.is_in_graph)
                made[id(own)] = stand_in(own, values, wants_gradient=wants)
                if recording.is_widened:
                    is_rough = name not in self._all_twins and self._rounded_alone and _may_be_rounded(own)
                    marks.add(values, [floor_of(stored)] if is_rough else [])
                elif not is_buffer:
                    marks.add(values, [floor_of(stored), recording.autocast])
            arrays[name] = made[id(own)]
        return arrays

    def _see_gradient(self, following: Following, name: str, leaf: torch.Tensor) -> None:
        """As soon as it is whole, so that the gradients of all parameters never exist together."""
        gradient, leaf.grad, twin = leaf.grad, None, self.twins[name]
        if gradient is not None or twin.recorded.gradient is not None:
            place = Place(Call(parent_of(name)), Side.PARAMETER, name, is_gradient=True)
            following.see_own(place, torch.zeros_like(leaf) if gradient is None else gradient, gradient_of(twin), twin)

    def _go_back(self, following: Following, arrays: Tensors) -> None:
        waiting = {id(x): (name, x) for name, x in reversed(arrays.items()) if x.requires_grad}
        leaves = [leaf for _, leaf in waiting.values()]

        def arrived(leaf: torch.Tensor) -> None:
            self._see_gradient(following, *waiting.pop(id(leaf)))

        with ExitStack() as hooks:
            for leaf in leaves:
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(arrived))  # type: ignore[no-untyped-call]
            zeros = [torch.zeros((), device="cpu")] * len(following.roots)
            torch.autograd.backward(following.roots, zeros, inputs=[following.anchor, *leaves])
        for name, leaf in waiting.values():
            self._see_gradient(following, name, leaf)

    def _see_buffers(self, following: Following, arrays: Tensors) -> None:
        before, after = self.recording.buffers_before, self.recording.buffers
        for name in (name for name in self._original.owner.buffers if name in after):
            own, twin = arrays[name], after[name]
            is_kept = torch.equal(twin.values, before[name].values) and are_equal(twin.values, own)
            if not is_kept and are_equal(before[name].values, self._own[name]):
                following.see_own(Place(Call(parent_of(name)), Side.BUFFER, name), own, twin.values, Twin(twin))

    @plain_modes()
    def _follow(
        self,
        following: Following,
        stage: str,
        modes: Callable[[], AbstractContextManager[Any]],
        carrier: torch.dtype = torch.float32,
    ) -> None:
        original, device, marks = self._original, self.recording.device, following.marks
        arrays = self._arrays(marks, carrier, has_backward=following.has_backward)
        arguments = fresh(self._arguments, device, dict.fromkeys((*AS_FLOAT32, torch.float32), carrier))
        if not self.recording.parameters:  # a port's inputs have no twins that could tell how it rounds
            for each in filter(is_plain, ARRAYS.leaves(arguments).values()):
                marks.add(each, [floor_of(self.recording.stored_in)] if each.is_floating_point() else [])
        following.on_crossing = lambda call: self._show(f"{stage}, {title_of(call.layer)}")
        try:
            with modes(), without_fast_paths(), original.lent(arrays):
                following.forward(original.module, original.layers, arguments)
                if following.has_backward and following.roots:
                    self._go_back(following, arrays)
        finally:
            following.roots.clear()  # they hold the graph, which holds them: no collector sees that cycle
        self._see_buffers(following, arrays)

    def _stepwise(self, marks: Marks) -> Callable[[], AbstractContextManager[Any]]:
        @contextmanager
        def modes() -> Iterator[None]:
            with sdpa_kernel(SDPBackend.MATH), without_mkldnn(), Dispatch(marks):
                yield

        return modes

    def _marks(self) -> Marks:
        return Marks(rounds=True, rounds_operands=self.recording.autocast is not None)

    def pairs(self) -> Pairs:
        pairing = Pairing(self.recording, self._original.layers, self._padding, marks := self._marks())
        self._follow(pairing, "pairing", self._stepwise(marks))
        return pairing.finished()

    def enter(self, pairs: Pairs, on_entry: OnEntry) -> None:
        following = Following(pairs, self._padding, Marks(rounds=False), lambda seen: None)
        following.on_entry = on_entry
        self._follow(following, "saving the inputs", nullcontext)

    def results(self, pairs: Pairs, seed: int, *, has_backward: bool) -> dict[Place, Result]:
        results, generator, marks = dict[Place, Result](), np.random.default_rng(seed), self._marks()

        def observe(seen: Observed) -> None:
            if Mark.RANDOM in seen.marks:
                raise UsageError(
                    f"The original draws random numbers in or before {title_of(seen.by.layer)}, and not for a dropout. "
                    "Put both models in eval mode, or draw the numbers outside and pass them in."
                )
            if seen.got is not None and Mark.FORCED in seen.marks and torch.equal(seen.own, seen.got.to(seen.own)):
                return  # it was only passed on
            sources = frozenset(each for each in seen.marks if isinstance(each, Place))
            results[seen.place] = result = Result(seen.place, seen.by, tuple(seen.own.shape), sources=sources)
            if seen.got is None:
                missing = Mismatch(Kind.MISSING, seen.place.seen_from(seen.by.layer), _CUT_OFF)
                result.judgement = Judgement(0.0, 0.0, missing, 1.0)
            elif seen.own.is_floating_point():
                result.sample = sampled(seen, generator)
            else:
                result.judgement = _exactly(seen)

        following = Following(pairs, self._padding, marks, observe, has_backward=has_backward)
        self._follow(following, "rounding", self._stepwise(marks))
        self.makers, self.calls = following.makers, following.calls
        shadow = ShadowRun(Case("model", "float32", {}, {}), [], self.in_float32)

        @contextmanager
        def in_shadow() -> Iterator[None]:
            with sdpa_kernel(SDPBackend.MATH), shadow.shadowing(torch.get_default_dtype()):
                yield

        for place, truth in self._again(pairs, results, "in float64", in_shadow, read=shadow.wide).items():
            if (sample := results[place].sample) is not None:
                sample.truth = truth
        for each in (each for each in results.values() if each.sample is not None):
            assert each.sample is not None
            found = None if each.sample.truth is None else judged(each.sample)
            each.judgement = found or Judgement(np.nan, 1.0)
        return results

    def _again(
        self,
        pairs: Pairs,
        results: Mapping[Place, Result],
        stage: str,
        modes: Callable[[], AbstractContextManager[Any]],
        *,
        marks: Marks | None = None,
        read: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
        nudge: float = 0.0,
        carrier: torch.dtype = torch.float32,
    ) -> dict[Place, Any]:
        """The same samples of another run."""
        found = {}

        def observe(seen: Observed) -> None:
            sample = results[seen.place].sample if seen.place in results else None
            if sample is not None and seen.got is not None and sample.shape == seen.own.shape:
                found[seen.place] = taken(read(seen.own), sample.rows, sample.columns)

        has_backward = any(each.is_gradient for each in results)
        marks = marks or Marks(rounds=False)
        following = Following(pairs, self._padding, marks, observe, has_backward=has_backward, nudge=nudge)
        self._follow(following, stage, modes, carrier)
        return found

    def nudged(self, pairs: Pairs, results: Mapping[Place, Result], nudge: float) -> dict[Place, Any]:
        modes = self._stepwise(marks := self._marks())
        return self._again(pairs, results, "a second opinion", modes, marks=marks, nudge=nudge)

    def in_half(self, pairs: Pairs, results: Mapping[Place, Result]) -> dict[Place, Any]:
        """What the original itself gives with the framework's own kernels."""
        recording, stage = self.recording, "the original in half precision"
        try:
            if recording.autocast is None:
                return self._again(pairs, results, stage, nullcontext, carrier=recording.stored_in)
            modes = partial(torch.autocast, (recording.device or torch.device("cpu")).type, recording.autocast)
            return self._again(pairs, results, stage, modes)
        except RuntimeError:  # then it excuses nothing
            return {}
