"""Finds the model's twin of each tensor that enters or leaves a module of the original: by name, or else by value."""

from collections import Counter
from collections.abc import Mapping

import torch

from diffcheck.models.places import ROOT, Call, Place, Side

from .following import Following, Pairs
from .marks import Mark, Marks
from .matching import Candidates, Twin
from .padding import Padding
from .recording import Recorded, Recording
from .taps import Tensors


def _fits(ours: torch.Tensor, theirs: torch.Tensor, *, may_reshape: bool) -> bool:
    kinds = [(each.is_floating_point(), each.dtype is torch.bool) for each in (ours, theirs)]
    is_flattened = ours.ndim != theirs.ndim and ours.numel() == theirs.numel() and ours.shape[-1:] == theirs.shape[-1:]
    return kinds[0] == kinds[1] and (ours.shape == theirs.shape or (may_reshape and is_flattened))


def by_name(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor], *, is_root: bool) -> dict[str, str]:
    """Our name for each of theirs. Those that have other names are taken in order."""
    pairs = {name: name for name, x in theirs.items() if name in ours and _fits(ours[name], x, may_reshape=not is_root)}
    left = [name for name in ours if name not in theirs]
    for name, tensor in ((name, x) for name, x in theirs.items() if name not in ours):
        fitting = (each for each in left if _fits(ours[each], tensor, may_reshape=not is_root))
        if (found := next(fitting, None)) is not None:
            pairs[name] = found
            left.remove(found)
    return pairs


class Pairing(Following):
    """It follows the model as it pairs, so that a fault in one layer doesn't keep the later ones from pairing."""

    def __init__(self, recording: Recording, layers: Mapping[str, object], padding: Padding, marks: Marks) -> None:
        super().__init__(Pairs(), padding, marks, lambda observed: None)
        self._recording, self._inputs = recording, dict[Call, Tensors]()
        self._crossings: dict[tuple[Call, Side], dict[str, Recorded]] = {}
        for place, recorded in recording.places.items():
            self._crossings.setdefault((place.call, place.side), {})[place.leaf] = recorded
        outputs = ((at, each) for at, each in recording.places.items() if at.side is Side.OUTPUT)
        self._renamed = {at: each for at, each in outputs if at.call.layer not in layers}
        self._candidates = Candidates(list(self._renamed.values()), recording.intermediates)

    def _crossing(self, call: Call, side: Side, tensors: Tensors) -> Tensors:
        twins, ours = self.pairs.twins, self._crossings.get((call, side), {})
        if call.layer in self._recording.layers:
            values = {leaf: each.values for leaf, each in ours.items()}
            is_last = (call, side) == (ROOT, Side.OUTPUT)
            names = self._recording.outputs if is_last else by_name(values, tensors, is_root=False)
            twins |= {Place(call, side, leaf): Twin(ours[name]) for leaf, name in names.items()}
        elif side is Side.INPUT:
            self._inputs[call] = tensors
        else:
            self._by_value(call, inputs := self._inputs.pop(call), tensors)
            self.pairs.inlined |= {call} if self._is_inlined(inputs, tensors) else set()
        return super()._crossing(call, side, tensors)

    def _is_inlined(self, inputs: Tensors, outputs: Tensors) -> bool:
        """The model has the caller by name, but in it no module that takes these inputs and gives such outputs."""
        caller, sizes = self.running[-1], {each.numel() for each in outputs.values()}
        if caller == ROOT or caller.layer not in self._recording.layers:
            return False
        alike = (at.call for at, each in self._renamed.items() if each.values.numel() in sizes)
        inside = (each for each in alike if each.layer.startswith(f"{caller.layer}."))
        taken = Candidates([x for each in inside for x in self._crossings.get((each, Side.INPUT), {}).values()])
        floats = [each for each in inputs.values() if each.is_floating_point()]
        return bool(floats) and not any(taken.closest(each, self._padding.of(each)) for each in floats)

    def _by_value(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        for leaf, own in outputs.items():
            if not own.is_floating_point() or Mark.FORCED in self.marks.of(own):
                continue
            if (twin := self._candidates.closest(own, self._padding.of(own))) is None:
                self.pairs.free.add(Place(call, Side.OUTPUT, leaf))
                continue
            self.pairs.twins[Place(call, Side.OUTPUT, leaf)] = twin
            if twin.has_gradient:
                self._pair_inputs(call, inputs, twin.recorded)

    def _pair_inputs(self, call: Call, inputs: Tensors, output: Recorded) -> None:
        """With those of the module that gave this output, so that a wrong backward is laid at its own door."""
        theirs = next(place.call for place, each in self._recording.places.items() if each is output)
        candidates = Candidates(list(self._crossings.get((theirs, Side.INPUT), {}).values()))
        for leaf, own in inputs.items():
            if own.is_floating_point() and (twin := candidates.closest(own, self._padding.of(own))) is not None:
                self.pairs.twins[Place(call, Side.INPUT, leaf)] = twin

    def finished(self) -> Pairs:
        """Gradients are compared where the two calls take and give the same, one for one."""
        twins = self.pairs.twins
        claims = Counter(each.recorded for each in twins.values())
        alike = {at.call for at, each in twins.items() if at.side is Side.OUTPUT and each.has_gradient}
        for place, twin in twins.items():
            if claims[twin.recorded] > 1 or place.call not in alike:
                twins[place] = twin._replace(has_gradient=False)
        return self.pairs
