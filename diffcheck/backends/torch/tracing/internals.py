"""Every private API of torch that the tracer alone uses."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode
from torch.utils.hooks import RemovableHandle

from diffcheck.backends.torch.dispatch import written_arguments
from diffcheck.tracing.names import ALLOCATES, op_name

Node = torch.autograd.graph.Node
LOSS_MODULE = torch.nn.modules.loss._Loss
MODULE_CALL = "_call_impl"  # the method of nn.Module whose frame stands for a call

# These write to an argument without reading it.
_OVERWRITES = frozenset("bernoulli copy exponential fill normal random uniform zero".split())
# The further results of these are scratch space for the backward pass, with -inf or stale memory in it.
_HAS_SCRATCH = frozenset("attention ctc_loss efficient_attention_forward log_sigmoid_forward".split())
_LIST_OPS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_POINTWISE = frozenset({"cast", "copy", "masked_fill", "where"})  # without the tag in some version
# These use torch.compile only to capture the functions that they are given.
_COMPILES_FOR_ITSELF = re.compile(r"[/\\]torch[/\\](_higher_order_ops|nn[/\\]attention)[/\\]")

# The formulas of these nodes notice a dispatch mode, and then take another way that rounds differently.
NODES_THAT_NOTICE = frozenset("CumprodBackward0 MaskedFillBackward1 ProdBackward0 ProdBackward1".split())


@dataclass(frozen=True)
class OpFacts:
    name: str
    computes: bool = True  # False for views, allocations and communication
    written: tuple[tuple[int, str], ...] = ()  # the position and the name of each argument that it writes to
    reads_written: bool = False
    has_scratch: bool = False
    takes_lists: bool = False  # it does the same to each tensor of its lists
    returns_one: bool = True
    is_pointwise: bool = False
    trusts_shapes: bool = False  # a fused optimizer runs past the end of a tensor that is shorter than the others


@cache
def facts_of(func: Any) -> OpFacts:
    if not hasattr(func, "_schema"):  # a higher-order op, such as torch.cond
        return OpFacts(func.name())
    spelling = func.overloadpacket.__name__
    name, takes_lists = op_name(spelling), spelling.startswith(_LIST_OPS)
    # Under inference_mode, ops such as `to` and `reshape` arrive whole. They are declared as views, but may copy.
    is_view = func.is_view and not torch._C._dispatch_has_kernel_for_dispatch_key(
        func.name(), "CompositeImplicitAutograd"
    )
    if is_view or torch.Tag.inplace_view in func.tags or name in ALLOCATES or "c10d" in func.namespace:
        return OpFacts(name, computes=False)
    written = written_arguments(func)
    return OpFacts(
        name,
        written=tuple((position, each.name) for position, each in written),
        reads_written=name not in _OVERWRITES and not any(each.is_out for _, each in written),
        has_scratch=name in _HAS_SCRATCH,
        takes_lists=takes_lists,
        trusts_shapes=takes_lists and spelling.startswith("_fused_"),
        returns_one=[str(each.type) for each in func._schema.returns] == ["Tensor"],
        is_pointwise=torch.Tag.pointwise in func.tags
        or name in _POINTWISE
        or (takes_lists and name not in ("max", "norm")),
    )


@contextmanager
def on_plain_tensors() -> Iterator[None]:
    """For the tracer's own ops, which no mode may see and no transformation of torch.func may wrap."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def hide_mode_from(node: Node, after: Callable[[Any, Any], None]) -> list[RemovableHandle]:
    """The node runs without the innermost mode, and `after` gets its results and its upstream gradients."""
    hidden = []

    def hide(upstream: Any) -> None:
        hidden.append(_pop_mode())

    def restore(results: Any, upstream: Any) -> None:  # after an exception, the engine does so itself
        _push_mode(hidden.pop())
        after(results, upstream)

    return [node.register_prehook(hide), node.register_hook(restore)]


running_node: Callable[[], Node | None] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def node_number(node: Node) -> int:
    return node._sequence_nr()


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()


def keep_when_compiled(op: Any) -> None:
    """Tells torch.compile not to drop a custom op that returns nothing."""
    from torch._library.effects import EffectType

    op.register_effect(EffectType.ORDERED)


def function_class(node: Any) -> Any:
    """The custom autograd.Function that made the node."""
    return node._forward_cls


def function_name(node: Any) -> str:
    """That of the custom autograd.Function that made the node, without what torch.func adds to it."""
    name: str = node._forward_cls.__name__
    if node._forward_cls.__module__ == "torch._functorch.autograd_function":
        return re.sub(r"^(Vmapped)+|(Generated)+$", "", name)
    return name


class _Hooks(threading.local):
    around: Callable[..., Any] | None = None
    on_function: Callable[[Node], None] | None = None
    on_compiled: Callable[[], None] | None = None


_hooks, _lock = _Hooks(), threading.Lock()
_changes, _users = ExitStack(), 0  # to the whole process, undone when the last thread leaves its block


def _change_process() -> None:
    from torch._dynamo import eval_frame

    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    from_stance = eval_frame._callback_from_stance

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return _hooks.around(run, *args, **kwargs) if _hooks.around else run(*args, **kwargs)

    # From torch 2.14 on, a custom Function's `apply` has no Python frame, and its forward may run no op at all.
    # But every version makes the node by calling its Python class, also through an alias of `apply`.
    def init_node(node: Node) -> None:
        if _hooks.on_function:
            _hooks.on_function(node)

    # Each call of a compiled function asks what the stance makes of its compiler. A disabled one has none.
    def noticed(compiler: Any) -> Any:
        if compiler and _hooks.on_compiled and not _COMPILES_FOR_ITSELF.search(sys._getframe(2).f_code.co_filename):
            _hooks.on_compiled()
        return from_stance(compiler)

    _changes.enter_context(patch.object(eval_frame, "_callback_from_stance", noticed))
    _changes.enter_context(patch.object(torch.autograd.function.BackwardCFunction, "__init__", init_node))
    # A compiled function that meets a dispatch mode runs eagerly too, but then stays so for good, or raises.
    _changes.enter_context(torch.compiler.set_stance("force_eager"))
    _changes.enter_context(patch.object(torch.autograd, "_engine_run_backward", hooked))


@contextmanager
def eager_with_hooks(around: Callable[..., Any], on_function: Callable[[Node], None]) -> Iterator[None]:
    """This thread's `backward` and `grad` call `around(run, roots, ...)` in place of `run(roots, ...)`.

    `on_function` gets the node of each custom autograd.Function, just before its forward runs.
    """
    global _users
    with _lock:
        if not _users:
            _change_process()
        _users += 1
    outer = _hooks.around, _hooks.on_function
    _hooks.around, _hooks.on_function = around, on_function
    try:
        yield
    finally:
        _hooks.around, _hooks.on_function = outer
        with _lock:
            if not (_users := _users - 1):
                _changes.close()


@contextmanager
def noticing_compiled_calls(notice: Callable[[], None]) -> Iterator[None]:
    """Inside `eager_with_hooks`: `notice` is called whenever this thread runs a compiled function eagerly."""
    outer, _hooks.on_compiled = _hooks.on_compiled, notice
    try:
        yield
    finally:
        _hooks.on_compiled = outer
