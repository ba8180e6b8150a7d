"""Follows a torch training loop: its steps, and its losses, gradients and parameters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from diffcheck.backends.torch.dispatch import Dispatch, tensors_in
from diffcheck.strategies.formats import format_name
from diffcheck.tracing.blame import harmful
from diffcheck.tracing.call import Call, Site, calling_site
from diffcheck.tracing.names import LAST_RESULT
from diffcheck.tracing.outcome import JUDGE_THE_MODEL
from diffcheck.tracing.tracer import Tracer, active

from .graph import going_back_through, graph_of
from .internals import (
    Node,
    OpFacts,
    eager_with_hooks,
    facts_of,
    noticing_compiled_calls,
    on_plain_tensors,
    running_node,
)
from .ops import OpObserver, is_finite
from .sites import SCALER, Locator
from .tensors import Memory, measurable, unwrapped

_RAN_EAGERLY = (
    "torch.compile runs eagerly while diffcheck traces, so a fault of the compiled code won't show. "
    f"Judge that with {JUDGE_THE_MODEL}."
)


class TorchWatcher:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._memory = tracer, Memory()
        self._locator, self._observer = Locator(self._memory), OpObserver(tracer, self._memory)
        tracer.memories.append(lambda array: self._memory.taint(array) if isinstance(array, torch.Tensor) else None)
        self._given_gradients: list[torch.Tensor] = []  # the leaves of the backward pass that is running
        self._follows_backward = False  # and no optimizer or forward pass has run since
        self._has_gradients = self._updated_by_hand = False  # in this step
        self._stepped: set[int] = set()  # the optimizers and scalers that have had their turn in this step
        self._overflowed: bool | None = None  # whether a gradient has, since a scaler last looked; None without any
        self._last_result: tuple[torch.Tensor, Site] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
            eager_with_hooks(self._backward, self._meet_function),
            noticing_compiled_calls(self._meet_compiled),
            Dispatch(self._dispatch),
        ):
            yield

    def end_step(self) -> None:
        self.check_parameters(afresh=True)
        last, self._last_result = self._last_result, None
        if last and not self._tracer.saw_backward:
            with on_plain_tensors():
                call = self._observer.reading(LAST_RESULT, last[1]._replace(module=None), last[0])
                self._tracer.arrive("the last result", call, last[0], None, {})

    def end_block(self) -> None:
        pass

    @on_plain_tensors()
    def check_parameters(self, *, afresh: bool = False) -> None:
        """`afresh` also finds what an optimizer's kernel outside ATen has written, for one more pass over each."""
        site = calling_site("optimizer")
        for leaf in list(self._memory.leaves) if self._tracer.watches else ():
            if (dense := unwrapped(leaf)) is not None:
                is_suspect = self._memory.taint(dense) or (
                    afresh and self._memory.is_part_of_leaf(dense) and not is_finite(dense)
                )
                taint = harmful(self._observer.taint_of(dense, site)) if is_suspect else {}
                call = self._observer.reading("parameter", site, dense)
                self._tracer.arrive("a parameter", call, dense, self._memory.name(dense), taint)

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer = self._tracer
        if active.tracer is not tracer:
            return func(*args, **kwargs)
        facts = facts_of(func)
        site = self._follow(facts, self._locator.locate(facts.name, bool(facts.written)), args)
        if not tracer.watches:
            return func(*args, **kwargs)
        result = self._observer.run(func, facts, (args, kwargs), site) if facts.computes else func(*args, **kwargs)
        if (typed := next(tensors_in((result, *args)), None)) is not None:
            tracer.counts[facts.name, site.role, format_name(typed.dtype)] += 1
        if tracer.settings.level == 3 and not tracer.saw_backward:
            self._keep_if_last(result, site)
        return result

    def _keep_if_last(self, result: Any, site: Site) -> None:
        """A view has no record of its own, and two runs may end with different ops."""
        for tensor in islice(tensors_in([result]), 1):
            if (dense := measurable(tensor)) is not None and self._observer.sources_of(dense):
                self._last_result = dense.detach(), site

    def _meet_compiled(self) -> None:
        if active.tracer is self._tracer and self._tracer.watches:
            self._tracer.note_unseen("compile", calling_site("forward"))
            self._tracer.warn_once(_RAN_EAGERLY)

    def _meet_function(self, node: Node) -> None:
        if active.tracer is self._tracer and torch.is_grad_enabled():
            with on_plain_tensors():
                self._locator.meet_function(node)

    def _follow(self, facts: OpFacts, site: Site, args: tuple[Any, ...]) -> Site:
        """Notes what the op says of the loop's progress."""
        if site.module == SCALER:
            if site.role == "backward" and facts.name == "multiply":
                self._tracer.scale = float(args[1])
            elif facts.name == "amp_foreach_non_finite_check_and_unscale":
                self._count_scaled_step()
            elif facts.name == "amp_update_scale" and self._has_gradients:  # it may have skipped the optimizer
                self._stepped.add(0)
                self._follows_backward = False
        elif site.role in ("forward", "loss") and not running_node():
            if self._follows_backward and not self._locator.made_node and site.module is None:
                if facts.written or not torch.is_grad_enabled():
                    written = tensors_in(args[:1] if facts.written else ())
                    self._updated_by_hand |= any(map(self._memory.is_part_of_leaf, written))
                    return site._replace(role="optimizer")
            elif self._stepped or self._follows_backward:
                self._follows_backward = False
                if self._updated_by_hand:
                    self.check_parameters()
                if self._stepped or self._updated_by_hand:
                    self._next_step()
        return site

    def _count_scaled_step(self) -> None:
        overflowed, self._overflowed = self._overflowed, None
        if overflowed:
            self._tracer.scaler.note_skip(self._tracer.scale or 1.0)
        elif overflowed is not None:
            self._tracer.scaler.note_step()

    def _next_step(self) -> None:
        self._stepped.clear()
        self._has_gradients = self._updated_by_hand = False
        if self._tracer.counts_steps:
            self._tracer.next_step()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if active.tracer is self._tracer:
            if id(optimizer) in self._stepped:
                self._next_step()
            with on_plain_tensors():
                self._memory.meet_optimizer(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if active.tracer is self._tracer:
            self._stepped.add(id(optimizer))
            self._follows_backward = False
            self.check_parameters()

    def _backward(self, run: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if active.tracer is not self._tracer:
            return run(roots, *args, **kwargs)
        nodes = graph_of(roots)
        run = partial(self._run_graph, run, nodes)
        accumulators: list[Any] = [node for node, name in nodes.items() if name.endswith("::AccumulateGrad")]
        leaves = [each.variable for each in accumulators] if kwargs.get("accumulate_grad") else []
        if running_node():  # a checkpoint's own backward pass, whose other leaves are only its inputs
            self._given_gradients += [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
            return run(roots, *args, **kwargs)

        self._tracer.saw_backward, self._given_gradients = True, leaves
        with on_plain_tensors():
            for root in tensors_in(roots):
                self._check("the loss", Call("loss", calling_site("loss")), root, None)
        returned = run(roots, *args, **kwargs)
        leaves, self._given_gradients = self._given_gradients, []
        self._has_gradients = self._follows_backward = True
        with on_plain_tensors():
            call = Call("gradient", calling_site("backward"))
            for leaf in leaves:
                self._memory.meet_leaf(leaf)
                name = f"{leaf_name}.grad" if (leaf_name := self._memory.name(leaf)) else None
                if name:
                    self._memory.set_name(leaf.grad, name)
                self._check("a gradient", call, leaf.grad, name)
            for gradient in returned or ():
                self._check("a gradient", call, gradient, None)
        return returned

    def _run_graph(self, run: Callable[..., Any], nodes: dict[Node, str], *args: Any, **kwargs: Any) -> Any:
        with going_back_through(nodes, self._after_hidden_node):
            return run(*args, **kwargs)

    def _after_hidden_node(self, results: Sequence[Any], upstream: Sequence[Any]) -> None:
        site = self._locator.locate("")
        with on_plain_tensors():
            plain = [[each for each in map(unwrapped, group) if each is not None] for group in (results, upstream)]
            self._observer.observe_whole(f"{site.gradient_of}_backward", site, *plain)

    def _check(self, what: str, call: Call, tensor: torch.Tensor | None, name: str | None) -> None:
        if not self._tracer.watches or (dense := unwrapped(tensor)) is None:
            return
        # Looked at afresh, since a kernel outside ATen may have written it.
        taint = {} if is_finite(dense) else self._observer.taint_of(dense, call.site)
        if call.op == "loss" and dense.numel() > 1:  # an output, differentiated along a given direction
            taint = harmful(taint)
        if call.op == "gradient":
            self._overflowed = self._overflowed or bool(taint)
        if not (taint and all(map(self._tracer.scaler.handles, taint.values()))):
            call = self._observer.reading(call.op, call.site, dense)
            self._tracer.arrive(self._tracer.scaler.place_of_harm(what), call, dense, name, taint)
