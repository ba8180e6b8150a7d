"""What a call of a jax function reads and changes besides its result: flax's modules and loss scale, and references."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import jax

from .check import is_inexact

Given: TypeAlias = tuple[Any, Any]  # arguments and keywords
Named: TypeAlias = list[tuple[str, Any]]


def named_leaves(tree: Any) -> Named:
    return [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf) for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _carried_by(function: Any) -> Iterator[tuple[str, Any]]:
    """What a callable can reach without being given it."""
    if isinstance(function, partial):
        yield from ((f"argument {position}", each) for position, each in enumerate(function.args))
        yield from function.keywords.items()
        yield from _carried_by(function.func)
    elif inspect.ismethod(function):
        yield "self", function.__self__
        yield from getattr(function.__self__, "__dict__", {}).items()
    elif inspect.isfunction(inner := inspect.unwrap(function)):
        with suppress(ValueError):  # a variable of its closure has no value yet
            variables = inspect.getclosurevars(inner)
            yield from {**variables.globals, **variables.nonlocals}.items()
    else:
        yield "self", function


class Arguments:
    """A call's arguments, to be taken before the call."""

    def __init__(self, function: Callable[..., Any], given: Given, *, copies: bool) -> None:
        self._function, self._given = function, given
        self._leaves, self.structure = jax.tree.flatten(given)
        # A replay needs the inputs, and a donated one is gone.
        copied = {id(x): x.copy() for x in self._leaves if _is_concrete(x)} if copies else {}
        self.kept = [copied.get(id(x), x) for x in self._leaves]
        self._held = self._held_state()
        self.changed: list[int] = []  # the positions of the leaves that the call has replaced
        self.can_repeat = True  # False if calling again would change the user's state again

    @property
    def were_donated(self) -> bool:
        return any(_is_concrete(x) and x.is_deleted() for x in self._leaves)

    def as_before(self) -> Given:
        """In containers of their own, which the function may change."""
        given: Given = jax.tree.unflatten(self.structure, self.kept)
        return given

    def names(self, given: Given) -> dict[int, str]:
        """Of the leaves, by their ids."""
        try:
            tree = dict(inspect.signature(self._function).bind(*given[0], **given[1]).arguments)
        except (TypeError, ValueError):  # not every callable has a signature
            tree = {"args": given[0], **given[1]}
        return {id(leaf): name for name, leaf in named_leaves(tree)}

    def updates(self) -> Named:
        """After the call: the arrays that it has stored. Those at `changed` come first."""
        before = set(map(id, self._leaves)) | {id(leaf) for _, leaf in self._held}
        leaves = jax.tree.leaves(self._given)
        self.changed = [at for at, x in enumerate(leaves) if id(x) not in before and is_inexact(x)]
        references = [x for x in leaves if isinstance(x, jax.Ref) and is_inexact(x)]
        known = before.union(map(id, leaves))
        held = [(name, x) for name, x in self._held_state() if id(x) not in known and is_inexact(x)]
        self.can_repeat = not (held or references)
        names = self.names(self._given) if self.changed or references else {}
        changed = [(names[id(leaves[at])], leaves[at]) for at in self.changed]
        return changed + [(names[id(x)], x[...]) for x in references] + held

    def _held_state(self) -> Named:
        """That of flax's objects which aren't taken apart as arguments."""
        if not (nnx := sys.modules.get("flax.nnx")):
            return []
        reached = [*_carried_by(self._function), *((type(x).__name__, x) for x in self._leaves)]
        return named_leaves({name: nnx.state(x) for name, x in reached if isinstance(x, nnx.Pytree | nnx.Variable)})


def loss_scale_in(tree: Any) -> Any:
    """Its first DynamicScale of flax's, or None."""
    if not (module := sys.modules.get("flax.training.dynamic_scale")):
        return None
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, module.DynamicScale))
    return next((x for x in leaves if isinstance(x, module.DynamicScale)), None)
