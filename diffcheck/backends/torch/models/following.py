"""Runs the original in the model's footsteps.

Wherever a tensor enters or leaves a module, the original's is observed, and then replaced by the model's. So is each
gradient. What is observed has therefore been computed by one module's own code, from what the model really had there.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from diffcheck.backends.torch.modules import version_of
from diffcheck.models.places import ROOT, Call, Place, Side

from .marks import Mark, Marked, Marks
from .matching import Twin
from .padding import Padding
from .taps import Taps, Tensors, unseen

_MASKS_FROM = 1e30


@dataclass
class Pairs:
    twins: dict[Place, Twin] = field(default_factory=dict)
    free: set[Place] = field(default_factory=set)  # that have no twin, and whose influence is followed
    inlined: set[Call] = field(default_factory=set)  # whose work the model does in their caller's own code
    spoilt: dict[Place, float] = field(default_factory=dict)  # those of them that get random errors of this share

    def without(self, places: Collection[Place]) -> "Pairs":
        """A module whose output differs may do more with its input too, so that gradient is let go as well."""
        changed = {each.call for each in places if each.side is Side.OUTPUT}
        twins = {
            place: twin._replace(has_gradient=False) if place.call in changed else twin
            for place, twin in self.twins.items()
            if place not in places
        }
        return Pairs(twins, self.free.union(places), self.inlined)


class Observed(NamedTuple):
    place: Place
    by: Call
    own: torch.Tensor
    got: torch.Tensor | None  # None if the model's is cut off from the graph, where the original's is not
    ignored: torch.Tensor | None
    marks: Marked


class _Tap(torch.autograd.Function):
    """Its second result is a root of the backward pass, so that it is visited even if no gradient arrives."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, anchor: Any, make: Callable[[], torch.Tensor], back: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.back = back
        return make(), torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, root: Any) -> Any:
        with unseen():
            return ctx.back(gradient), None, None, None


class Following(Taps):
    def __init__(
        self,
        pairs: Pairs,
        padding: Padding,
        marks: Marks,
        observe: Callable[[Observed], None],
        *,
        has_backward: bool = False,
        nudge: float = 0.0,
    ) -> None:
        """A `nudge` moves each of the model's values up or down by that share."""
        super().__init__()
        self.pairs, self.marks, self._padding, self._observe = pairs, marks, padding, observe
        self.has_backward, self._nudge, self._generator = has_backward, nudge, torch.Generator().manual_seed(0)
        self.anchor, self.roots = torch.zeros((), device="cpu", requires_grad=True), list[torch.Tensor]()
        self.makers: dict[Place, Call] = {}  # in the order of the forward pass
        self._given: dict[Call, list[tuple[torch.Tensor, torch.Tensor, int]]] = {}

    def _crossing(self, call: Call, side: Side, tensors: Tensors) -> Tensors:
        caller, new = self.running[-1] if self.running else ROOT, {}
        given = self._given.pop(call, [])
        for original, forced, version in given:
            if forced is not original and version_of(forced) != version:  # the module works in place
                original.copy_(forced)
        for leaf, own in tensors.items():
            place, twin = Place(call, side, leaf), self.pairs.twins.get(Place(call, side, leaf))
            is_passed_on = any(own is x is forced and version_of(own) == version for x, forced, version in given)
            is_callers = (
                side is Side.INPUT
                or call in self.pairs.inlined
                or (is_passed_on and (twin is None or twin.is_by_value))
            )
            self.makers[place] = by = caller if is_callers else call
            if place in self.pairs.free:
                self._observe(Observed(place, by, own.detach(), own.detach(), None, self.marks.of(own)))
                self.marks.add(own, [place])
                if place in self.pairs.spoilt and own.is_floating_point():
                    new[leaf] = self._moved(own, self.pairs.spoilt[place])
                if own.requires_grad:
                    own.register_hook(partial(self._mark, place))  # type: ignore[no-untyped-call]
            elif twin is not None and twin.recorded.values.numel() == own.numel():
                new[leaf] = self._forced(place, (by, call if side is Side.INPUT else caller), own, twin)
        if side is Side.INPUT:
            self._given[call] = [(x, y := new.get(leaf, x), version_of(y)) for leaf, x in tensors.items()]
        return new

    def _mark(self, place: Place, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.marks.add(gradient, [place])

    def _moved(self, values: torch.Tensor, share: float) -> torch.Tensor:
        signs = torch.randint(2, values.shape, generator=self._generator, device="cpu").to(values.device) * 2 - 1
        return torch.where(values.abs() < _MASKS_FROM, values * (1 + signs * share), values)

    def _like(self, own: torch.Tensor, got: torch.Tensor, twin: Twin, ignored: torch.Tensor | None) -> torch.Tensor:
        """The model's values in the original's dtype and layout."""
        forced = torch.empty_like(own).copy_(got)
        if self._nudge and forced.is_floating_point():
            forced.copy_(self._moved(forced, self._nudge))
        if ignored is not None:
            forced.copy_(torch.where(ignored, own, forced))
        self.marks.add(forced, [Mark.FORCED, twin.recorded.floor])
        return forced

    def _see(self, place: Place, by: Call, own: torch.Tensor, got: torch.Tensor, twin: Twin) -> torch.Tensor | None:
        """Returns what is ignored of it."""
        ignored, marks = self._padding.of(own), self.marks.of(own) | {twin.recorded.floor}
        is_given = place.call == ROOT and (place.side is Side.INPUT) != place.is_gradient
        if not is_given:
            self._observe(Observed(place, by, own.detach(), got, ignored, marks))
        return ignored

    def _forced(self, place: Place, by: tuple[Call, Call], own: torch.Tensor, twin: Twin) -> torch.Tensor:
        """`by` has the calls that make it and its gradient."""
        recorded, got = twin.recorded, twin.align(twin.recorded.values).to(own.device).reshape(own.shape)
        ignored = self._see(place, by[0], own, got, twin)
        make = partial(self._like, own.detach(), got, twin, ignored)
        is_in_graph = recorded.is_in_graph if twin.has_gradient and self.has_backward else None
        if is_in_graph is False and own.requires_grad:
            self._observe(Observed(place.gradient, by[0], own, None, None, frozenset()))
        if not own.is_floating_point() or not (own.requires_grad if is_in_graph is None else is_in_graph):
            return make()
        shape, dtype, device = own.shape, own.dtype, own.device

        def back(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if not is_in_graph:
                return gradient
            gradient = torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient.to_dense()
            theirs = gradient_of(twin).to(device).reshape(shape)
            return self._like(gradient, theirs, twin, self._see(place.gradient, by[1], gradient, theirs, twin))

        makers = [make]  # the node must not keep the original's tensor alive
        forced, root = _Tap.apply(own, self.anchor, lambda: makers.pop()(), back)  # type: ignore[no-untyped-call]
        self.roots.append(root)
        assert isinstance(forced, torch.Tensor)
        return forced

    def see_own(self, place: Place, own: torch.Tensor, got: torch.Tensor, twin: Twin) -> None:
        """A parameter's gradient, or a buffer's new value."""
        with unseen():
            marks = self.marks.of(own) | {twin.recorded.floor}
            self._observe(Observed(place, place.call, own.detach().to_dense(), got.to(own.device), None, marks))


def gradient_of(twin: Twin) -> torch.Tensor:
    recorded = twin.recorded
    return twin.align(torch.zeros_like(recorded.values) if recorded.gradient is None else recorded.gradient)
