"""Writes a script that runs one layer alone, on the inputs that it really got."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from diffcheck.backends.torch.spelling import BUILDERS, Speller
from diffcheck.checking.example.call import Arguments
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.findings.copied import Copies
from diffcheck.findings.repro import EMBEDDED_ELEMENTS, expects_number, expects_statistic, expects_text, headed
from diffcheck.findings.script import values_source
from diffcheck.models.places import Place, Result, Side, below
from diffcheck.oracle.accuracy import Shortfall
from diffcheck.oracle.sampled import counted

from .taps import argument_names

_METADATA = {"format": "diffcheck-layer-repro", "version": "1"}
_IMPORTS = ("import numpy as np", "import safetensors.torch", "import torch")
_PICK = """def pick(value, *keys):
    for key in keys:
        value = value[key] if isinstance(value, (tuple, list)) or hasattr(value, "keys") else getattr(value, key)
    return value


def keep(value):
    if value.requires_grad:
        value.retain_grad()
    seen.append((value.detach().clone(), value))

"""


def _keys(leaf: str) -> str:
    """ "pair[0]" is "pair", 0."""
    return "".join(f", {number or repr(key)}" for number, key in re.findall(r"\[(\d+)\]|([^.\[\]]+)", leaf))


@dataclass
class LayerScript:
    """Filled in step by step: the call, the layer, and what to expect of them."""

    name: str
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    _names: dict[int, str] = field(default_factory=dict)
    _copies: Copies = field(default_factory=Copies)
    _call: list[str] = field(default_factory=list)
    _layer: list[str] = field(default_factory=list)
    _verdict: list[str] = field(default_factory=list)
    _arguments: list[str] = field(default_factory=list)
    _autocast: str = ""

    def _kept(self, tensor: torch.Tensor, *, copies: bool = False) -> str:
        if id(tensor) not in self._names:
            self._names[id(tensor)] = name = str(len(self.tensors))
            self.tensors[name] = tensor.detach().clone() if copies else tensor.detach()
        name = self._names[id(tensor)]
        return f"given({name!r}, {tensor.stride()}, {tensor.requires_grad})" if copies else f"arrays[{name!r}]"

    def set_call(self, module: torch.nn.Module, arguments: Arguments) -> None:
        """At the time of the call: a cache among the arguments is about to change."""
        (args, kwargs), held = arguments, []
        self._arguments = argument_names(module, len(args))

        def spelled(name: str, value: Any) -> str:
            def tensor(each: torch.Tensor) -> str:
                held.append(each)  # so that no other gets its id
                source = self._kept(each, copies=True)
                label = name if each is value else f"{name}[{sum(x.startswith(name + '[') for x in self.inputs)}]"
                self.inputs[label] = self.tensors[self._names[id(each)]]
                return source

            if type(value) in (bool, int, float, str):
                self.options[name] = value
            try:
                return Speller(self._copies.named, tensor, tensor).value(value)
            except ValueError:
                return f"FILL_IN({type(value).__name__!r})"

        self._call = [
            f"args = [{', '.join(map(spelled, self._arguments, args))}]",
            f"kwargs = {{{', '.join(f'{name!r}: {spelled(name, x)}' for name, x in kwargs.items())}}}",
        ]
        self._names.clear()
        if device := next((each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)), None):
            self._autocast = f"with torch.autocast({device!r}, {torch.get_autocast_dtype(device)}): "

    def set_layer(self, module: torch.nn.Module | None, remedy: str, *, has_dropout: bool = False) -> None:
        """Without a module, or if it can't be written, the reader is asked for it."""
        try:
            if module is None:
                raise ValueError("there is none")
            built = Speller(self._copies.named, self._kept, self._kept).module(module)
            self._layer = [f"layer = {built}.train({module.training})"]
        except ValueError:
            self._layer = [f"layer = None  # FILL IN: {remedy}", "assert layer is not None, 'Fill in the line above.'"]
        if has_dropout:
            self._layer.append("torch.nn.functional.dropout = lambda x, *args, **kwargs: x")
        self._names.clear()

    def _watching(self, place: Place, inner: torch.nn.Module) -> list[str]:
        module = f"layer.get_submodule({below(self.name, place.call.layer)!r})"
        if place.side is Side.OUTPUT:
            return [
                f"{module}.register_forward_hook(lambda module, args, result: keep(pick(result{_keys(place.leaf)})))"
            ]
        named = f"dict(zip({argument_names(inner, 12)}, args), **kwargs)"
        hook = f"lambda module, args, kwargs: keep(pick({named}{_keys(place.leaf)}))"
        return [f"{module}.register_forward_pre_hook({hook}, with_kwargs=True)"]

    def set_run(self, place: Place | None, inner: torch.nn.Module | None, upstream: Mapping[str, torch.Tensor]) -> None:
        """It leaves the value at the model's `place` in `got`. `inner` is the module there, if that is a child."""
        lines, run = [], f"{self._autocast}result = layer(*args, **kwargs)"
        if place is None:
            value = gradient = "None"
        elif place.side in (Side.PARAMETER, Side.BUFFER):
            value = f"layer.get_{place.side}({below(self.name, place.leaf)!r})"
            gradient = f"{value}.grad"
        elif inner is not None:
            lines = ["seen = []", *self._watching(place, inner)]
            value, gradient = f"seen[{place.call.number}][0]", f"seen[{place.call.number}][1].grad"
        elif place.side is Side.OUTPUT:
            value = gradient = f"pick(result{_keys(place.leaf)})"
        else:
            value = f"pick(dict(zip({self._arguments}, args), **kwargs){_keys(place.leaf)})"
            gradient = f"{value}.grad"
        lines.append(run)
        if upstream:
            ends = ", ".join(f"pick(result{_keys(leaf)})" for leaf in upstream)
            lines.append(f"torch.autograd.backward([{ends}], [{', '.join(map(self._kept, upstream.values()))}])")
        self._verdict = [*lines, f"got = {gradient if place and place.is_gradient else value}"]

    def set_verdict(self, result: Result, mismatch: Mismatch, positions: torch.Tensor | None) -> None:
        """`positions` has the flat place in the model's tensor of each element of the original's, if they differ."""
        if mismatch.kind is Kind.CRASH:
            self._verdict.append('print("got no error, expected no error")')
        elif mismatch.kind is Kind.UNREPEATABLE:
            again = [line.replace("seen = []", "seen.clear()") for line in self._verdict if "register_" not in line]
            verdict = expects_text("'the same' if torch.equal(first, got) else 'another result'", "the same")
            self._verdict += ["first = got", *again, *verdict]
        elif mismatch.kind is Kind.SHAPE:
            self._verdict += expects_text("str(list(got.shape))", mismatch.detail.partition(", expected ")[2])
        elif mismatch.kind is Kind.MISSING:
            is_in_graph = "(seen[-1][1] if 'seen' in globals() else got).requires_grad"
            self._verdict += expects_text(f"'a gradient' if {is_in_graph} else 'none'", "a gradient")
        else:
            self._verdict += self._of_values(result, mismatch, positions)

    def _of_values(self, result: Result, mismatch: Mismatch, positions: torch.Tensor | None) -> list[str]:
        sample = result.sample
        if isinstance(mismatch, Shortfall) and sample is not None:
            flat, truth = counted(sample)
            mismatch = replace(mismatch, failing=np.ones(len(flat), bool), truth=truth)
        else:
            shape = sample.shape if sample else result.shape
            flat = np.array([np.ravel_multi_index(mismatch.index, shape) if shape else 0])
        flat = flat if positions is None else positions.flatten().numpy()[flat]
        lines = [
            f"positions = np.array({values_source(flat)})",
            "values = 0.0 * positions if got is None else got.to_dense().double().numpy(force=True).flat[positions]",
        ]
        if isinstance(mismatch, Shortfall):
            return lines + expects_statistic("values", mismatch)
        if mismatch.kind is Kind.NON_FINITE:
            return lines + expects_text("'finite' if np.isfinite(values).all() else 'not finite'", "finite")
        return lines + expects_number("values[0]", mismatch)

    def arrays(self) -> bytes:
        return safetensors.torch.save(
            {name: x.cpu().contiguous().clone() for name, x in self.tensors.items()}, _METADATA
        )

    def script(self, headline: str, folder: Path | None) -> str:
        content = "pathlib.Path(__file__).with_suffix('.safetensors').read_bytes()"
        if folder is None and sum(each.numel() for each in self.tensors.values()) <= EMBEDDED_ELEMENTS:
            content = f"base64.b64decode({base64.b64encode(self.arrays()).decode()!r})"
        device = next((str(x.device) for x in self.tensors.values() if x.device.type != "cpu"), "cpu")
        paths = self._copies.lines(folder)
        loading = [f"arrays = {{name: x.to({device!r}) for name, x in safetensors.torch.load({content}).items()}}"]
        body = [*_IMPORTS, "", *paths, *loading, _GIVEN, BUILDERS + _PICK, *self._layer, *self._call, *self._verdict]
        return headed(headline, "\n".join(body))


_GIVEN = """

@functools.cache
def given(name, strides, wants_gradient):
    x = arrays[name]
    if 0 not in strides:
        x = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
    if wants_gradient:
        x = x.requires_grad_().clone()  # the layer may write to it
        x.retain_grad()
    return x

"""
