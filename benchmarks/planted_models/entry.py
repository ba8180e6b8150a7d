"""What an entry is, and the ways to change a model. In a pattern, `*` stands for one part of a dotted name."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Entry:
    name: str
    model: str  # a key of MODELS
    change: Callable[[nn.Module], nn.Module]  # takes a deep copy of the original, returns the changed model
    layer: str | None  # the earliest module at fault, as the original names it ("" is the root); None if sound


def entries_of(model, rows):
    return [Entry(f"{model}_{name}", model, change, layer) for name, change, layer in rows]


def matching(model, pattern):
    regex = re.escape(pattern).replace(r"\*", r"[^.]*")
    found = [(name, module) for name, module in model.named_modules() if re.fullmatch(regex, name)]
    if not found:  # a planted bug must never turn into no change at all
        raise LookupError(f"no module matches {pattern!r}")
    return found


def edit(pattern, action):
    """Call `action` on each matching module."""

    def change(model):
        for _, module in matching(model, pattern):
            action(module)
        return model

    return change


def replace(pattern, build, **options):
    """Put `build(old, **options)` in the place of each matching module."""

    def change(model):
        for name, old in matching(model, pattern):
            model.set_submodule(name, build(old, **options).train(old.training))
        return model

    return change


def assign(pattern, **attributes):
    def action(module):
        for name, value in attributes.items():
            getattr(module, name)  # fail if transformers has renamed it
            setattr(module, name, value)

    return edit(pattern, action)


def reclass(pattern, subclass):
    return assign(pattern, __class__=subclass)


def together(*changes):
    def change(model):
        for step in changes:
            model = step(model)
        return model

    return change


def unchanged(model):
    return model


def use_sdpa(model):
    model.set_attn_implementation("sdpa")
    return model
