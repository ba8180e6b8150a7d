"""Sees each op of a step, and chooses the calls that are judged."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from diffcheck.backends.torch.dispatch import Dispatch, named_arguments, tensors_in, without_function_modes
from diffcheck.backends.torch.modes import plain_modes
from diffcheck.backends.torch.randomness import random_state_kept
from diffcheck.backends.torch.rounding import is_contraction
from diffcheck.backends.torch.shadow import ignores_values
from diffcheck.backends.torch.tracing.graph import going_back_through, graph_of
from diffcheck.backends.torch.tracing.internals import (
    Node,
    OpFacts,
    eager_with_hooks,
    facts_of,
    function_class,
    noticing_compiled_calls,
    on_plain_tensors,
    running_node,
)
from diffcheck.backends.torch.tracing.ops import each_of_lists
from diffcheck.backends.torch.tracing.sites import Locator
from diffcheck.backends.torch.tracing.tensors import Memory, readable
from diffcheck.checking.progress import status_line
from diffcheck.models.report import AuditReport
from diffcheck.search.quiet import quietly
from diffcheck.tracing.call import Site

from .calls import RealCall, results_of
from .functions import CustomCall, around_forward
from .judge import Judge

_COMPILED = "it ran without torch.compile; check_model judges what the compiler makes"
_CUSTOM_OP = "custom ops have no reference, so only a backward that was registered in Python is judged"


def _signature(tensor: torch.Tensor) -> Hashable:
    """Sizes count by their magnitude, or each new sequence length would be a new signature."""
    return tensor.dtype, tensor.is_contiguous(), *(size.bit_length() for size in tensor.shape)


def _repeats(tensors: list[torch.Tensor]) -> list[int]:
    """The magnitude of the count of the commonest id: a sum by index is another sum where that is larger."""
    ids = (each for each in tensors if each.dtype in (torch.int64, torch.int32) and each.numel())
    return [int(torch.unique(each, return_counts=True)[1].max()).bit_length() for each in ids]


def _is_random(func: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    rates = [value for name, value in named_arguments(func, args, kwargs).items() if name.startswith("dropout")]
    return not rates or any(rates)


def _to_judge(facts: OpFacts, results: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """None for scratch space, for integers, and for a tensor that is both returned and written to."""
    places = {each.data_ptr(): place for place, each in reversed(list(enumerate(results)))}
    wanted = [0] if facts.has_scratch else places.values()
    return [each if place in wanted and each.is_floating_point() else None for place, each in enumerate(results)]


def _is_sharded() -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )


class _Watcher:
    def __init__(self, judge: Judge, show: Callable[[str], None]) -> None:
        self._judge, self._show, self.memory = judge, show, Memory()
        self._locator, self._calls, self.skipped = Locator(self.memory), Counter[Hashable](), Counter[str]()
        self._custom_op: CustomCall | None = None  # whose Function has begun, and is about to call it
        self._finished: list[CustomCall] = []
        self._is_judging = False

    def _is_due(self, name: str, site: Site, *signature: Hashable) -> bool:
        """The first call, the second, the fourth, the eighth and so on."""
        self._calls[key := (name, site, *signature)] += 1
        is_due = self._calls[key].bit_count() == 1 and not self._judge.has_found(name, site)
        self.skipped[name] += not is_due
        return is_due

    @contextmanager
    def _judging(self, name: str) -> Iterator[None]:
        self._show(f"audit: {name}, {self._judge.report.cases} calls judged")
        self._is_judging = True
        try:
            with on_plain_tensors(), without_function_modes(), quietly():
                yield
        finally:
            self._is_judging = False

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        facts = facts_of(func)
        site = self._locator.locate(facts.name, bool(facts.written))
        if not facts.computes or not hasattr(func, "tags") or ignores_values(func):
            return func(*args, **kwargs)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if not any(each.is_floating_point() or each.is_complex() for each in tensors):
            return func(*args, **kwargs)
        if func.namespace != "aten":
            if (custom := self._custom_op) is not None:
                custom.name, self._custom_op = func.overloadpacket.__name__, None
                custom.take(func, args, kwargs)
            self._judge.leave_out(facts.name, _CUSTOM_OP)
        elif any(readable(each) is not each or each.is_complex() for each in tensors):
            self._judge.leave_out(facts.name, "only plain, dense, real tensors are judged")
        elif _is_random(func, args, kwargs):
            self._judge.leave_out(facts.name, "it draws random numbers")
        else:
            with on_plain_tensors():
                repeats = _repeats(tensors) if is_contraction(func) else []
                own = self.memory.name(tensors[0]) if site.role == "optimizer" else None
            if self._is_due(facts.name, site, func, own, *map(_signature, tensors), *repeats):
                return self._judged(func, facts, site._replace(module=site.module or own), args, kwargs)
        return func(*args, **kwargs)

    def _judged(self, func: Any, facts: OpFacts, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with on_plain_tensors():
            before = RealCall(func, args, kwargs, 0).changed(torch.Tensor.detach).apart()
        returned = func(*args, **kwargs)
        calls = [(before, args, returned)]
        if facts.takes_lists:
            pairs = zip(
                each_of_lists((before.args, kwargs), None), each_of_lists((args, kwargs), returned), strict=True
            )
            calls = [
                (RealCall(func, tuple(old[0]), before.kwargs, 0), tuple(new[0]), result)
                for (old, _), (new, result) in pairs
            ]
        with self._judging(facts.name):
            for call, after, result in calls:
                results = _to_judge(facts, [each.detach() for each in results_of(func, after, kwargs, result)])
                if any(each is not None for each in results) and not self._judge.has_found(facts.name, site):
                    self._judge.op(facts.name, site, call, results)
        return returned

    def meet_function(self, node: Node) -> None:
        if self._is_judging or not torch.is_grad_enabled():
            return
        with on_plain_tensors():
            site = self._locator.meet_function(node)
        cls = function_class(node)
        is_custom_op = cls.__module__.startswith("torch._library")
        if cls.__module__.partition(".")[0] == "torch" and not is_custom_op:  # a checkpoint, or a hook
            return
        custom = CustomCall(cls.__name__, site)

        def wrapper(args: tuple[Any, ...], forward: Callable[[], Any]) -> Any:
            tensors = list(tensors_in(args))
            if not any(each.requires_grad for each in tensors):
                return forward()
            if not self._is_due(custom.name, site._replace(module=None), *map(_signature, tensors)):
                return forward()
            if is_custom_op:
                self._custom_op = custom
            else:
                custom.take(cls, args, {})
            returned = forward()
            if custom.call is None or _is_sharded():
                self._judge.leave_out(custom.name, "it takes more than tensors and numbers, or several processes run")
            else:
                custom.await_backward(node, returned, self._finished.append)
            return returned

        around_forward(cls, wrapper)

    def backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_judging:
            return run(roots, *args, **kwargs)
        with going_back_through(graph_of(roots), self._after_hidden_node):
            return run(roots, *args, **kwargs)

    def _after_hidden_node(self, results: Any, upstream: Any) -> None:
        name = f"the backward of {self._locator.locate('').gradient_of}"
        self._judge.leave_out(name, "it would round differently if its ops were watched")

    def judge_backwards(self) -> None:
        while self._finished and not (self._is_judging or running_node()):
            custom = self._finished.pop(0)
            assert custom.call is not None
            site = custom.site._replace(gradient_of=custom.name)
            with self._judging(custom.name), plain_modes(), random_state_kept():
                if not self._judge.has_found(custom.name, site):
                    self._judge.backward(custom.name, site, custom.call, custom.real)


@contextmanager
def auditing(report: AuditReport) -> Iterator[None]:
    judge = Judge(report)
    with status_line() as show:
        watcher = _Watcher(judge, show)

        def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            with on_plain_tensors():
                watcher.memory.meet_optimizer(optimizer)

        def backward(*args: Any, **kwargs: Any) -> Any:
            result = watcher.backward(*args, **kwargs)
            watcher.judge_backwards()
            return result

        try:
            with (
                register_optimizer_step_pre_hook(before_step),
                eager_with_hooks(backward, watcher.meet_function),
                noticing_compiled_calls(partial(judge.leave_out, "compiled code", _COMPILED)),
                Dispatch(watcher.dispatch),
            ):
                yield
        finally:
            judge.finish(+watcher.skipped)
