"""Runs a backward pass under a dispatch mode so that its results keep their bits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .internals import NODES_THAT_NOTICE, Node, hide_mode_from


def graph_of(roots: Iterable[Any]) -> dict[Node, str]:
    pending = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes: dict[Node, str] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes[node] = node.name()
            pending += [each for each, _ in node.next_functions]
    return nodes


@contextmanager
def going_back_through(nodes: Mapping[Node, str], after_hidden: Callable[[Any, Any], None]) -> Iterator[None]:
    """`after_hidden` gets the results and the upstream gradients of each node that ran without the mode."""
    # Node numbers and the active tracer belong to a thread, so a GPU's backward pass must run in this one too.
    with torch.autograd.set_multithreading_enabled(False), ExitStack() as hooks:
        for node in (node for node, name in nodes.items() if name in NODES_THAT_NOTICE):
            for hook in hide_mode_from(node, after_hidden):
                hooks.enter_context(hook)
        yield
