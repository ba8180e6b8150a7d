"""Runs a torch module on other parameters and buffers, without dropout, and leaves it as it was.

The module itself is borrowed. A copy would fail on a compiled extension that it holds, and its closures and hooks would
still call the original. That takes the private dicts in which a module keeps its tensors.
"""

import ast
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from diffcheck.errors import UsageError
from diffcheck.running.arrays import Owner

from .spelling import BUILDERS, Speller

_DROPOUTS = {
    *(getattr(functional, name) for name in dir(functional) if "dropout" in name),
    *(torch.dropout, torch.feature_dropout, torch.alpha_dropout),
}
_MOST_SPELLED_OUT = 4096  # elements of a buffer, in a repro
# For a repro. `functional_call` would take the tensors back before a checkpoint runs a part of the module again.
_LENDING = """others = [*function.named_parameters(remove_duplicate=False), *function.named_buffers()]
new = {name: x.detach().to(main.device, main.dtype if x.dtype == followed else x.dtype) for name, x in others}
new |= {name: x.clone() for name, x in own.items()}
def lend(*gradient):
    for name, x in new.items():
        path, _, key = name.rpartition(".")
        part = getattr(function.get_submodule(path), "_orig_mod", function.get_submodule(path))
        (part._parameters if key in part._parameters else part._buffers)[key] = x
lend()
result = function(*args, **kwargs)
for name in own.keys() & dict(function.named_buffers()):
    own[name].data.copy_(function.get_buffer(name))
for y in filter(lambda y: y.requires_grad, flat(result)):
    y.register_hook(lend)"""


class _WithoutDropout(TorchFunctionMode):
    met_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            self.met_one |= bool(args[1] if len(args) > 1 else kwargs.get("p"))
            return args[0] if args else kwargs["input"]
        if func is functional.scaled_dot_product_attention and (kwargs.get("dropout_p") or any(args[4:5])):
            self.met_one = True
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:5] else (args, kwargs | {"dropout_p": 0.0})
        return func(*args, **kwargs)


def _rates(module: torch.nn.Module) -> list[str]:
    """The attributes that hold a rate of dropout. A fused kernel reads them too."""
    is_dropout = "drop" in type(module).__name__.lower()
    rates = (name for name, value in vars(module).items() if type(value) is float and 0 < value <= 1)
    return [name for name in rates if "drop" in name.lower() or (is_dropout and name in ("p", "prob", "rate"))]


def _follow(own: torch.Tensor, main: torch.Tensor | None, dtype: torch.dtype | None) -> torch.Tensor:
    if main is None:
        return own.detach().clone()
    return own.detach().to(main.device, main.dtype if own.dtype == dtype else own.dtype, copy=True)


def _standing_in(array: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """With the parameter's attributes, and with its hooks, which are a part of its gradient."""
    if not parameter._backward_hooks and vars(parameter).keys() <= vars(array).keys():
        return array
    view = array.view_as(array)
    vars(view).update(vars(parameter))
    for hook in (parameter._backward_hooks or {}).values() if view.requires_grad else ():
        view.register_hook(hook)  # type: ignore[no-untyped-call]
    return view


class ModuleOwner(Owner):
    def __init__(self, module: torch.nn.Module, function: Callable[..., Any], *, keeps_dropout: bool = False) -> None:
        if any(isinstance(each, torch.jit.ScriptModule) and each.state_dict() for each in module.modules()):
            raise UsageError("A TorchScript module can't be given other parameters. Pass the module before scripting.")
        self._module, self._function, self.is_training = module, function, module.training
        self._parts = dict(module.named_modules(remove_duplicate=False))
        self.parameters = {plain_name(name): x for name, x in module.named_parameters(remove_duplicate=False)}
        self.buffers = {plain_name(name): x for name, x in module.named_buffers(remove_duplicate=False)}
        self.derived = frozenset(self.buffers) - set(map(plain_name, module.state_dict()))
        self._rates = [(name, rate) for name, each in self._parts.items() for rate in _rates(each)]
        self._calls_dropout: dict[bool | None, bool] = {}  # by mode, once it has run in that
        if keeps_dropout:
            self._rates, self._calls_dropout = [], {None: False}
        self._assigned: set[str] = set()  # the buffers that it replaces by new tensors
        self._dtype: torch.dtype | None = None  # that the example's main input has

    @property
    def has_dropout(self) -> bool:  # type: ignore[override]
        return bool(self._rates) or any(self._calls_dropout.values())

    def _tables(self, name: str) -> Iterator[tuple[dict[str, Any], str, str]]:
        """Each tensor of a kind: the dict that holds it, its key there, and its full name."""
        for prefix, part in self._parts.items():
            table = getattr(part, name)
            yield from (
                (table, key, plain_name(f"{prefix}.{key}" if prefix else key))
                for key in table
                if table[key] is not None
            )

    @contextmanager
    def lent(
        self, arrays: Mapping[str, Any], is_training: bool | None, main: Any, *, is_repeat: bool
    ) -> Iterator[Callable[..., Any]]:
        self._dtype = self._dtype or getattr(main, "dtype", None)
        before = [(part, dict(vars(part))) for part in self._module.modules()]
        mode, is_new = _WithoutDropout(), is_training not in self._calls_dropout
        # A buffer that is assigned anew may have been saved for the backward pass, so its old value must survive.
        shared = (name for name in self.buffers if name in arrays)
        buffers = {
            name: arrays[name].clone() if is_new or is_repeat or name in self._assigned else arrays[name]
            for name in shared
        }
        try:
            for part, _ in before:
                vars(part).update(_parameters=dict(part._parameters), _buffers=dict(part._buffers))
            for table, key, name in self._tables("_parameters"):
                table[key] = (
                    _standing_in(arrays[name], table[key]) if name in arrays else _follow(table[key], main, self._dtype)
                )
            for table, key, name in self._tables("_buffers"):
                table[key] = buffers[name] if name in buffers else _follow(table[key], main, self._dtype)
            for name, rate in self._rates:
                setattr(self._parts[name], rate, 0.0)
            if is_training is not None and is_training != self.is_training:
                self._module.train(is_training)
            with ExitStack() as modes:
                if self._calls_dropout.get(is_training, True):  # the mode costs time, and turns off some fast paths
                    modes.enter_context(mode)
                yield self._function
            self._calls_dropout.setdefault(is_training, mode.met_one)
            self._hand_back({} if is_repeat else arrays, buffers)
        finally:
            for part, attributes in before:
                vars(part).clear()
                vars(part).update(attributes)

    def _hand_back(self, arrays: Mapping[str, Any], lent: Mapping[str, Any]) -> None:
        """A module may update a buffer in place, or assign a new one."""
        with torch.no_grad():
            for table, key, name in self._tables("_buffers"):
                if name in arrays and table[key] is not arrays[name] and table[key].shape == arrays[name].shape:
                    self._assigned |= set() if table[key] is lent[name] else {name}
                    arrays[name].copy_(table[key])

    def source(self, arrays: str, is_training: bool | None) -> list[str]:
        lines = [f"function.get_submodule({name!r}).{rate} = 0.0" for name, rate in self._rates]
        if any(self._calls_dropout.values()):
            lines.append("torch.nn.functional.dropout = lambda x, *args, **kwargs: x")
        if self._function is not self._module:
            lines.append(f"function.forward = function.{self._function.__name__}")
        lines += [f"function.train({is_training})", f"own, followed = {arrays}, {self._dtype}"]
        return [*lines, *_LENDING.splitlines()]

    def construction(self, named: Callable[[type], str | None]) -> str | None:
        try:
            speller = Speller(named, _spelled_out, lambda x: f"torch.empty({list(x.shape)}{_placed(x)})")
            return f"{BUILDERS}function = {speller.module(self._module)}"
        except ValueError:
            return None


def plain_name(name: str) -> str:
    """Without the prefix that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def compiles_its_hooks(module: torch.nn.Module) -> bool:
    """As after `module.compile()`."""
    return module._compiled_call_impl is not None


def compiled_parts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """So, or by `torch.compile` of the module or of its forward."""
    return [x for x in model.modules() if compiles_its_hooks(x) or hasattr(x.forward, "_torchdynamo_orig_callable")]


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor, or to a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def _placed(tensor: torch.Tensor) -> str:
    return "" if tensor.is_cpu else f", device={tensor.device.type!r}"


def _spelled_out(tensor: torch.Tensor) -> str:
    if tensor.numel() > _MOST_SPELLED_OUT:
        raise ValueError("it is too large")
    return f"torch.tensor({ast.literal_eval(repr(tensor.tolist()))!r}, dtype={tensor.dtype}{_placed(tensor)})"
