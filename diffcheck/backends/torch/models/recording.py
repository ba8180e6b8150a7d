"""Runs the model under test once, and keeps what went into and came out of each module, with the gradients."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from diffcheck.backends.torch.dispatch import tensors_in
from diffcheck.backends.torch.modules import version_of
from diffcheck.models.places import ROOT, Call, Place, Side

from .taps import HALVES, Taps, Tensors, is_plain


@dataclass(eq=False)
class Recorded:
    values: torch.Tensor
    floor: torch.dtype | None = None  # the half type in which it is stored, or computed with
    is_in_graph: bool | None = None  # None where its gradient can't be known
    gradient: torch.Tensor | None = None  # None is zeros


class Crash(NamedTuple):
    call: Call
    error: Exception
    is_backward: bool = False


@dataclass
class Recording:
    layers: Collection[str]  # the names that the model has
    stored_in: torch.dtype  # most of its parameters
    device: torch.device | None
    is_widened: bool = False  # it ran in float32, and not in its own half type
    places: dict[Place, Recorded] = field(default_factory=dict)
    callers: dict[Call, Call] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)  # its name for each of the original's
    intermediates: list[Recorded] = field(default_factory=list)  # of any op, for pairing by value
    parameters: dict[str, Recorded] = field(default_factory=dict)
    shares: dict[str, Recorded] = field(default_factory=dict)  # with the gradient that came under that name alone
    buffers: dict[str, Recorded] = field(default_factory=dict)  # as the call left them
    buffers_before: dict[str, Recorded] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    narrow: set[str] = field(default_factory=set)  # the layers whose own code made a tensor of a half type
    has_backward: bool = False
    why_no_backward: str = ""
    crash: Crash | None = None

    def forget_parameter_gradients(self) -> None:
        """Once they are judged: they are as large as the model."""
        for each in (*self.parameters.values(), *self.shares.values()):
            each.gradient = None

    @property
    def returned(self) -> Tensors:
        return {at.leaf: each.values for at, each in self.places.items() if at[:2] == (ROOT, Side.OUTPUT)}


def floor_of(dtype: torch.dtype) -> torch.dtype | None:
    return dtype if dtype in HALVES else None


class _Watch(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in () if torch.compiler.is_compiling() else tensors_in([result]):
            self._recorder.saw(each)
        return result


class Recorder(Taps):
    def __init__(self, recording: Recording, sizes: Collection[int] | None) -> None:
        """With `sizes` it sees every op, and keeps the results that have so many elements."""
        super().__init__()
        self.recording, self._sizes = recording, sizes
        self._copies = WeakIdKeyDictionary()  # a tensor that is passed on unchanged is kept once
        self._taps: dict[Place, tuple[torch.Tensor, int]] = {}

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        version, copy = self._copies.get(tensor, (None, None))  # type: ignore[no-untyped-call]
        if version != version_of(tensor):
            self._copies[tensor] = _, copy = version_of(tensor), tensor.detach().clone()
        assert isinstance(copy, torch.Tensor)
        return copy

    def _floor(self, tensor: torch.Tensor) -> torch.dtype | None:
        if torch.is_autocast_enabled(device := tensor.device.type):
            self.recording.autocast = torch.get_autocast_dtype(device)
            return self.recording.autocast
        return floor_of(tensor.dtype)

    def saw(self, tensor: torch.Tensor) -> None:
        if tensor.dtype in HALVES and self.running:
            self.recording.narrow.add(self.running[-1].layer)
        if tensor.is_floating_point() and tensor.numel() in (self._sizes or ()) and is_plain(tensor):
            self.recording.intermediates.append(Recorded(self._copy(tensor), self._floor(tensor)))

    def _crossing(self, call: Call, side: Side, tensors: Tensors) -> Tensors:
        views = {}
        self.recording.callers[call] = self.running[-1] if self.running else ROOT
        for leaf, tensor in tensors.items():
            place, floor = Place(call, side, leaf), self._floor(tensor) if tensor.is_floating_point() else None
            is_in_graph = tensor.requires_grad if torch.is_grad_enabled() else None
            self.recording.places[place] = recorded = Recorded(self._copy(tensor), floor, is_in_graph)
            if is_in_graph:  # a view gets the gradient of just this use, and keeps strides and aliases
                views[leaf] = view = tensor.view_as(tensor)
                view.register_hook(partial(_keep_gradient, recorded))  # type: ignore[no-untyped-call]
                self._copies[view], self._taps[place] = self._copies[tensor], (view, version_of(view))
        return views

    def forward(self, model: torch.nn.Module, layers: Mapping[str, torch.nn.Module], arguments: Any) -> Any:
        with ExitStack() as modes:
            if self._sizes is not None:
                modes.enter_context(_Watch(self))
            result = super().forward(model, layers, arguments)
        for place, (view, version) in self._taps.items():
            if version_of(view) != version:  # autograd now goes round the view
                self.recording.places[place].is_in_graph = None
        self._taps = {place: each for place, each in self._taps.items() if place[:2] == (ROOT, Side.OUTPUT)}
        return result

    def output(self, leaf: str) -> torch.Tensor | None:
        """If it has a gradient."""
        return self._taps.get(Place(ROOT, Side.OUTPUT, leaf), (None,))[0]


def _keep_gradient(recorded: Recorded, gradient: torch.Tensor | None) -> None:
    recorded.gradient = None if gradient is None else gradient.detach().to_dense().clone()
