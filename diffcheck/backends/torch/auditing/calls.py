"""One real call of an op or of a custom Function, kept so that it can be made again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from diffcheck.backends.torch.dispatch import mapped, named_arguments, tensors_in
from diffcheck.backends.torch.shadow import written_by
from diffcheck.backends.torch.tracing.ops import spelt
from diffcheck.findings.script import Verbatim
from diffcheck.tracing.repro import arguments


def results_of(func: Any, args: Any, kwargs: Any, returned: Any) -> list[torch.Tensor]:
    """What it returned, and then what it wrote to."""
    return [*tensors_in([returned]), *written_by(func, args, kwargs)]


@dataclass(frozen=True, eq=False)
class RealCall:
    func: Any  # an op, or a Function's class
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: int | None = None  # for an op of torch's own: the one of its results that is in question
    upstream: tuple[torch.Tensor, ...] = ()  # for the others: a gradient for each floating-point output

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        return list({id(each): each for each in tensors_in([*self.args, *self.kwargs.values()])}.values())

    @property
    def size(self) -> int:
        return sum(each.numel() for each in self.tensors)

    def changed(self, change: Callable[[torch.Tensor], Any]) -> "RealCall":
        new = {id(each): change(each) for each in self.tensors}
        args, kwargs = (mapped(lambda each: new[id(each)], x) for x in (self.args, list(self.kwargs.values())))
        return replace(self, args=args, kwargs=dict(zip(self.kwargs, kwargs, strict=True)))

    def with_tensors(self, tensors: Sequence[Any]) -> "RealCall":
        new = dict(zip(map(id, self.tensors), tensors, strict=True))
        return self.changed(lambda each: new[id(each)])

    def apart(self) -> "RealCall":
        """With copies of what it may write to."""
        if self.result is None:
            return self.changed(torch.clone)
        written = {id(each) for each in written_by(self.func, self.args, dict(self.kwargs))}
        return self.changed(lambda each: each.clone() if id(each) in written else each)

    def run(self) -> list[torch.Tensor]:
        """The results that are in question."""
        call = self.apart()
        returned = getattr(self.func, "apply", self.func)(*call.args, **call.kwargs)
        if self.result is None:
            return [each for each in tensors_in([returned]) if each.is_floating_point()]
        return [results_of(self.func, call.args, call.kwargs, returned)[self.result]]

    @cached_property
    def names(self) -> list[str]:
        """Of its tensors."""
        if isinstance(self.func, type):
            named = {f"x{place}": each for place, each in enumerate(self.args)}
        else:
            named = named_arguments(self.func, self.args, self.kwargs)
        names: dict[int, str] = {}
        for name, value in named.items():
            found = list(tensors_in([value]))
            for place, each in enumerate(found):
                names.setdefault(id(each), f"{name}_{place}" if found[1:] else name)
        return [names[id(each)] for each in self.tensors]

    def text(self, function: str | None = None) -> str:
        named = self.with_tensors(list(map(Verbatim, self.names)))
        own = f"{self.func.__name__}.apply" if isinstance(self.func, type) else f"torch.ops.{self.func}"
        return f"{function or own}({arguments(named.args, dict(named.kwargs), spelt)})"

    def source(self) -> list[str]:
        """For a repro: lines that define `function`, which does what `run` does."""
        is_function, names = isinstance(self.func, type), ", ".join(self.names)
        if self.result is None:
            lines = [] if is_function else ["# FILL IN: import what defines the op"]
            copied, call = self.names, self.text("custom.apply" if is_function else None)
            returned = f"[each for each in flat({call}) if each.is_floating_point()]"
        else:
            written = {id(each) for each in written_by(self.func, self.args, dict(self.kwargs))}
            lines, copied = [], [name for name, x in zip(self.names, self.tensors, strict=True) if id(x) in written]
            returned = f"flat([{', '.join([self.text(), *copied])}])[{self.result}]"
        copies = [f"    {name} = {name}.clone()" for name in copied]
        return [*lines, "", "", f"def function({names}):", *copies, f"    return {returned}"]
