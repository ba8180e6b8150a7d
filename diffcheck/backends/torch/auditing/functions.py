"""Keeps a call of a custom autograd.Function, or of a custom op that has a backward, with its real gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import torch

from diffcheck.backends.torch.dispatch import tensors_in
from diffcheck.backends.torch.tracing.internals import Node, on_plain_tensors
from diffcheck.backends.torch.tracing.tensors import readable
from diffcheck.tracing.call import Site

from .calls import RealCall

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


def _is_plain(value: Any) -> bool:
    """A function or a module among the arguments could do anything if it were called again."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return readable(value) is value if isinstance(value, torch.Tensor) else isinstance(value, _PLAIN)


def _copied(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().clone()


@dataclass(eq=False)
class CustomCall:
    name: str
    site: Site
    call: RealCall | None = None
    outputs: list[torch.Tensor | None] = field(default_factory=list)  # None where one has no floating-point type
    gradients: list[torch.Tensor | None] = field(default_factory=list)  # for each of the call's tensors
    _places: list[int] = field(default_factory=list)  # of each argument that is a tensor, among those

    @on_plain_tensors()
    def take(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _is_plain([*args, *kwargs.values()]):
            real = RealCall(func, args, kwargs)
            self.call = real.changed(lambda each: each.detach().clone().requires_grad_(each.requires_grad))
            own = list(map(id, real.tensors))
            self._places = [own.index(id(each)) for each in args if isinstance(each, torch.Tensor)]

    @on_plain_tensors()
    def await_backward(self, node: Node, returned: Any, on_done: Callable[["CustomCall"], None]) -> None:
        outputs = returned if isinstance(returned, tuple) else (returned,)
        self.outputs = [_copied(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else None for x in outputs]

        @on_plain_tensors()
        def before(upstream: Sequence[torch.Tensor | None]) -> None:
            pairs = ((_copied(g), y) for g, y in zip(upstream, self.outputs, strict=False) if y is not None)
            if self.call is not None:
                self.call = replace(
                    self.call, upstream=tuple(torch.zeros_like(y) if g is None else g for g, y in pairs)
                )

        @on_plain_tensors()
        def after(gradients: Sequence[torch.Tensor | None], upstream: Any) -> None:
            if self.call is not None and not self.gradients:
                self.gradients = [None] * len(self.call.tensors)
                for place, each in zip(self._places, gradients, strict=False):
                    so_far = self.gradients[place]
                    self.gradients[place] = _copied(each) if so_far is None else so_far + (0 if each is None else each)
                on_done(self)

        node.register_prehook(before)
        node.register_hook(after)

    @property
    def real(self) -> list[torch.Tensor | None]:
        return [*tensors_in(self.outputs), *self.gradients]


def around_forward(cls: Any, wrapper: Callable[..., Any]) -> None:
    """Once, for the call that is about to begin: `wrapper` gets the arguments, and a function that makes it."""
    forward, has_context = cls.forward, cls.setup_context is torch.autograd.Function.setup_context

    def once(*args: Any) -> Any:
        patcher.stop()
        return wrapper(args[has_context:], lambda: forward(*args))

    patcher = patch.object(cls, "forward", staticmethod(once))
    patcher.start()
