"""Where a torch op runs: its role, line and module are read from the Python stack."""

import re
import sys
import threading
from array import array
from enum import Enum, auto
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from diffcheck.tracing.call import Site, is_users

from .internals import LOSS_MODULE, MODULE_CALL, Node, function_name, next_node_number, node_number, running_node
from .tensors import Memory

SCALER = "GradScaler"
_KEPT_NODES = 2**18
_SITE = "_diffcheck_site"  # an attribute of a custom Function's node
_LOSS_FUNCTION = re.compile(r".*(_loss|cross_entropy.*|kl_div)")


class _File(Enum):
    USER = auto()
    MODULE = auto()
    FUNCTIONAL = auto()
    CHECKPOINT = auto()
    OPTIMIZER = auto()
    SCALER = auto()
    ENGINE = auto()


_TORCH_FILES = {
    "nn/modules/module.py": _File.MODULE,
    "nn/functional.py": _File.FUNCTIONAL,
    "autograd/graph.py": _File.ENGINE,
    "utils/checkpoint.py": _File.CHECKPOINT,
    "optim/": _File.OPTIMIZER,
    "nn/utils/clip_grad.py": _File.OPTIMIZER,
    "amp/grad_scaler.py": _File.SCALER,
    "distributed/fsdp/sharded_grad_scaler.py": _File.SCALER,
}


@cache
def _classify(file: str) -> _File | None:
    inside = Path(file).as_posix().removeprefix(f"{Path(torch.__file__).parent.as_posix()}/")
    known = (kind for start, kind in _TORCH_FILES.items() if inside.startswith(start))
    return _File.USER if is_users(file) else next(known, None)


class _Nodes(threading.local):
    """The site of each recent autograd node, by its number. Its size is fixed, however many steps run."""

    def __init__(self) -> None:
        self.numbers = array("q", [-1]) * _KEPT_NODES
        self.sites: list[Site | None] = [None] * _KEPT_NODES
        self.shared: dict[Site, Site] = {}

    def put(self, number: int, site: Site) -> None:
        self.numbers[number % _KEPT_NODES] = number
        self.sites[number % _KEPT_NODES] = self.shared.setdefault(site, site)

    def get(self, number: int) -> Site | None:
        return self.sites[number % _KEPT_NODES] if self.numbers[number % _KEPT_NODES] == number else None


_nodes = _Nodes()


class Locator:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._next_node = next_node_number()
        self._last_write: Site | None = None
        self._function: Site | None = None  # of the custom Function whose forward is running
        self.made_node = False  # whether the op that was located last is part of a graph

    def locate(self, op: str, writes: bool = False) -> Site:
        node, number = running_node(), next_node_number()
        site = self._read_stack(node)
        if torch.is_grad_enabled():
            self._function = None
        self.made_node = number != self._next_node and not node
        if self.made_node and site.role == "optimizer":  # in a closure
            site = site._replace(role="forward")
        if number != self._next_node or writes:
            self._note_nodes(number, _backward_of(op, site), writes)
        return site

    def meet_function(self, node: Node) -> Site:
        """A custom Function's node belongs to the line that applies it, and not to an op of its forward."""
        self._function = _backward_of(function_name(node), self._read_stack(running_node()))
        setattr(node, _SITE, self._function)
        return self._function

    def _read_stack(self, node: Node | None) -> Site:
        role = module = user = None
        frame: FrameType | None = sys._getframe(1)
        while frame and not (module and user):
            kind = _classify(frame.f_code.co_filename)
            if kind is None:
                pass
            elif kind is _File.USER:
                user = user or frame
            elif kind is _File.ENGINE and node:
                break
            elif kind is _File.MODULE and module is None and frame.f_code.co_name == MODULE_CALL:
                called = frame.f_locals["self"]
                module = self._memory.module_name(called) or self._memory.meet_module(called, _outermost(frame))
                role = role or ("loss" if isinstance(called, LOSS_MODULE) else "forward")
            elif role is None:
                role = _role(kind, frame.f_code.co_name)
                module = SCALER if kind is _File.SCALER else module
            frame = frame.f_back

        file, line = (user.f_code.co_filename, user.f_lineno) if user else (None, None)
        if not node or role is not None:
            return Site(role or "forward", file, line, module)
        site = getattr(node, _SITE, None) or _nodes.get(node_number(node)) or Site("backward", gradient_of=node.name())
        return site._replace(rule=f"{file}:{line}") if user else site

    def _note_nodes(self, next_number: int, site: Site, writes: bool) -> None:
        # An op's node is made just before it runs. A write to a view makes further ones just after, and so does a
        # custom Function that writes to one.
        for number in range(max(self._next_node, next_number - _KEPT_NODES), next_number):
            _nodes.put(number, site if number == next_number - 1 else self._last_write or site)
        self._next_node, self._last_write = next_number, self._function or (site if writes else None)


def _backward_of(op: str, site: Site) -> Site:
    return Site("backward", site.file, site.line, site.module, site.gradient_of or op)


def _role(kind: _File, function: str) -> str | None:
    if kind is _File.SCALER:
        return "backward" if function in ("scale", "apply_scale") else "optimizer"
    if kind is _File.FUNCTIONAL:
        return "loss" if _LOSS_FUNCTION.fullmatch(function) else None
    if kind is _File.CHECKPOINT:
        return "forward" if function in ("recompute_fn", "backward") else None
    return "optimizer" if kind is _File.OPTIMIZER else None


def _outermost(frame: FrameType | None) -> torch.nn.Module:
    while frame:
        if frame.f_code.co_name == MODULE_CALL and _classify(frame.f_code.co_filename) is _File.MODULE:
            module: torch.nn.Module = frame.f_locals["self"]
        frame = frame.f_back
    return module
