"""The two models of a check. Both are borrowed: each run gets stand-ins for their parameters and buffers."""

import copy
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from diffcheck.backends.torch.modes import plain_modes
from diffcheck.backends.torch.modules import ModuleOwner, compiled_parts, compiles_its_hooks, plain_name
from diffcheck.backends.torch.randomness import random_states
from diffcheck.checking.example.call import Arguments
from diffcheck.models.places import ROOT, Call, Place, Side
from diffcheck.oracle.judge import summary
from diffcheck.running.gpu_errors import is_out_of_memory

from .padding import Padding
from .pairing import by_name
from .recording import Crash, Recorded, Recorder, Recording, floor_of
from .taps import ARRAYS, HALVES, OnEntry, Tensors

_NO_BACKWARD = re.compile(rf"{ARRAYS.no_backward}|compatible with \.grad\(\)")


def main_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype | None:
    """The floating-point type that most of their elements have."""
    sizes = Counter[torch.dtype]()
    for each in tensors:
        sizes[each.dtype] += each.numel() if each.is_floating_point() and each.itemsize > 1 else 0
    return next(iter(dict((+sizes).most_common(1))), None)


def fresh(arguments: Arguments, device: torch.device | None, dtypes: Mapping[torch.dtype, torch.dtype]) -> Arguments:
    """A copy for one run, which may write to it, as a decoder does to its cache."""
    copies: dict[int, Any] = {}

    def copied(name: str, leaf: Any) -> Any:
        if id(leaf) not in copies and isinstance(leaf, torch.Tensor):
            moved = leaf.detach().to(device or leaf.device, dtypes.get(leaf.dtype, leaf.dtype), copy=True)
            copies[id(leaf)] = moved.requires_grad_(leaf.requires_grad)
        elif id(leaf) not in copies and not callable(leaf):
            with suppress(Exception):
                copies[id(leaf)] = copy.deepcopy(leaf)
        return copies.get(id(leaf), leaf)

    args, kwargs = arguments
    return ARRAYS.mapped(args, "", copied), {name: ARRAYS.mapped(each, name, copied) for name, each in kwargs.items()}


class Model:
    def __init__(self, module: torch.nn.Module, *, keeps_dropout: bool = False) -> None:
        self.module, self.owner = module, ModuleOwner(module, module, keeps_dropout=keeps_dropout)
        self.compiled = compiled_parts(module)
        parts = (each for each in module.named_modules() if not isinstance(each[1], torch.jit.ScriptModule))
        # The wrapper of `torch.compile` and the module inside it have one name, which goes to the inner one.
        self.layers = {"": module} | {plain_name(f"{name}.").removesuffix("."): each for name, each in parts}
        self.dtype = main_dtype(self.owner.parameters.values())
        self.device = next((x.device for x in (*module.parameters(), *module.buffers())), None)

    @property
    def stacks(self) -> set[str]:
        """The modules whose children are all of one class, as the blocks of a transformer are."""
        return {name for name, each in self.layers.items() if len(set(map(type, each.children()))) == 1}

    def outside_compiled(self) -> dict[str, torch.nn.Module]:
        """A hook within a compiled module would change what is compiled."""
        inside = {
            id(part)
            for each in self.compiled
            for part in each.modules()
            if part is not each or compiles_its_hooks(each)
        }
        outer = ((plain_name(name), x) for name, x in self.module.named_modules() if id(x) not in inside)
        return {"": self.layers[""]} | dict(outer)

    @contextmanager
    def lent(self, arrays: Mapping[str, torch.Tensor], *, is_eager: bool = True) -> Iterator[None]:
        with ExitStack() as modes:
            if is_eager and "torch._dynamo" in sys.modules:
                modes.enter_context(torch.compiler.set_stance("force_eager"))
            modes.enter_context(self.owner.lent(arrays, None, None, is_repeat=False))
            yield


def stand_in(own: torch.Tensor, values: torch.Tensor, *, wants_gradient: bool) -> torch.Tensor:
    leaf = (
        (values.clone() if values.is_inference() else values)
        .detach()
        .requires_grad_(wants_gradient and values.is_floating_point())
    )
    vars(leaf).update(vars(own))
    return leaf


def _upstream(output: torch.Tensor, padding: Padding, generator: torch.Generator) -> torch.Tensor:
    """Of unit length in each row, as a loss's gradient about is."""
    normal = torch.randn(output.shape, generator=generator, device="cpu")
    values: torch.Tensor = (normal / output.shape[-1:].numel() ** 0.5).to(output)
    return values if (ignored := padding.of(output)) is None else values.masked_fill(ignored, 0)


class Subject(Model):
    def _arrays(self, recording: Recording, *, widens: bool) -> Tensors:
        """A tied parameter gets a stand-in under each of its names, which tells each layer's share of its gradient."""
        made, arrays = dict[int, Recorded](), {}
        for own, kept in ((self.owner.parameters, recording.parameters), (self.owner.buffers, recording.buffers)):
            for name, x in own.items():
                if id(x) not in made:
                    dtype = torch.float32 if widens and x.dtype in HALVES else x.dtype
                    values = x.detach().to(dtype, copy=kept is recording.buffers)
                    made[id(x)] = Recorded(values, floor_of(dtype), x.requires_grad)
                kept[name] = made[id(x)]
                arrays[name] = stand_in(x, kept[name].values, wants_gradient=x.requires_grad)
        return arrays

    def recorded(
        self,
        arguments: Arguments,
        outputs: Tensors,
        padding: Padding,
        seed: int,
        *,
        sizes: Collection[int] | None = None,
        widens: bool = False,
        as_compiled: bool = False,
    ) -> Recording:
        """`outputs` are the original's. With `widens`, its half types are replaced by float32."""
        given = (each for each in ARRAYS.leaves(arguments).values() if isinstance(each, torch.Tensor))
        recording = Recording(self.layers, self.dtype or main_dtype(given) or torch.float32, self.device, widens)
        recording.buffers_before = {name: Recorded(x.detach()) for name, x in self.owner.buffers.items()}
        recorder, arguments = Recorder(recording, sizes), fresh(arguments, None, {})
        arrays, layers = self._arrays(recording, widens=widens), self.outside_compiled() if as_compiled else self.layers
        with self.lent(arrays, is_eager=bool(self.compiled) and not as_compiled):
            is_backward = False
            try:
                recorder.forward(self.module, layers, arguments)
                recording.outputs = by_name(recording.returned, outputs, is_root=True)
                is_backward = True
                _go_back(recorder, (arguments, arrays), padding, seed)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                if is_backward and _NO_BACKWARD.search(str(error)):
                    recording.why_no_backward = f"the model's backward raises {summary(error)}"
                else:
                    recording.crash = Crash((recorder.running or [ROOT])[-1], error, is_backward)
        for name, each in recording.parameters.items():
            each.values = self.owner.parameters[name].detach()  # a float32 copy is of no more use
            share = None if (gradient := arrays[name].grad) is None else gradient.to_dense()
            recording.shares[name] = replace(each, gradient=share)
            if share is not None:
                each.gradient = share if each.gradient is None else each.gradient + share
        return recording

    def first_random(self, arguments: Arguments) -> tuple[Recording, Place, Call] | None:
        """Where two forward passes that draw random numbers first differ, and whose own code made that value."""
        before = random_states()
        with torch.no_grad():
            first = self.recorded(arguments, {}, Padding(None), 0)
            if all(map(torch.equal, before, random_states())):
                return None
            second = self.recorded(arguments, {}, Padding(None), 0)
        for place, each in first.places.items():
            if place in second.places and not torch.equal(each.values, second.places[place].values):
                return first, place, first.callers[place.call] if place.side is Side.INPUT else place.call
        return None

    @contextmanager
    def entered(self, arguments: Arguments, like: Recording, on_entry: OnEntry) -> Iterator[None]:
        """Runs it again as for that recording. Within the block it still has that run's parameters."""
        recorder = Recorder(Recording(self.layers, like.stored_in, self.device), None)
        recorder.on_entry, arrays = on_entry, self._arrays(recorder.recording, widens=like.is_widened)
        before = {name: arrays[name].clone() for name in self.owner.buffers}
        with plain_modes() if like.is_widened else nullcontext(), self.lent(arrays), suppress(Exception):
            recorder.forward(self.module, self.layers, fresh(arguments, None, {}))
        with self.lent(arrays | before):
            yield


def _go_back(recorder: Recorder, given: Any, padding: Padding, seed: int) -> None:
    recording, generator = recorder.recording, torch.Generator().manual_seed(seed)
    ends = [x for leaf in recording.outputs.values() if (x := recorder.output(leaf)) is not None]
    leaves = [each for each in ARRAYS.leaves(given).values() if isinstance(each, torch.Tensor) and each.requires_grad]
    if not leaves or not ends:
        recording.why_no_backward = f"no {'output' if leaves else 'parameter or input'} of the model requires one"
        return
    torch.autograd.backward(ends, [_upstream(each, padding, generator) for each in ends], inputs=leaves)
    recording.has_backward = True
