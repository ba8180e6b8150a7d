"""Typed names for inputs and results. Their English labels are public, and are made and parsed here alone."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

_TANGENT = "tangent of "


class Role(StrEnum):
    INPUT = "input"
    UPSTREAM = "upstream"  # the gradient that arrives at an output
    OUTPUT = "output"
    GRADIENT = "gradient"
    STATE = "new value"  # of an input that the call is meant to update
    PARAMETER = "parameter"  # after each step of an optimizer
    UPDATE = "update"  # what each step added to it
    INVARIANT = "invariant"  # a sum of results, named by what it says
    CALL = "call"  # no one array: the type of an exception, or the count of outputs


class Slot(NamedTuple):
    role: Role
    name: str = ""
    number: int | None = None  # from 0, where there are several
    is_tangent: bool = False  # the derivative of that result along the case's tangents

    @classmethod
    @lru_cache(maxsize=1024)
    def input(cls, label: str) -> "Slot":
        """An optimizer's inputs are numbered by their tensor, as "exp_avg 0" is."""
        name, _, number = label.rpartition(" ")
        return cls(Role.INPUT, name, int(number)) if name and number.isdecimal() else cls(Role.INPUT, label)

    @classmethod
    def gradient(cls, name: str) -> "Slot":
        return cls(Role.GRADIENT, name)

    @classmethod
    @lru_cache(maxsize=1024)
    def numbered(cls, role: Role, count: int) -> tuple["Slot", ...]:
        """A call's outputs, or their upstream gradients. One that is alone has no number."""
        return (cls(role),) if count == 1 else tuple(cls(role, "", number) for number in range(count))

    @classmethod
    def parse(cls, label: str) -> "Slot | None":
        """The result that has this label, if any has."""
        rest, is_tangent = label.removeprefix(_TANGENT), label.startswith(_TANGENT)
        if label == str(SUM_OF_UPDATES):
            return SUM_OF_UPDATES
        if match := re.fullmatch(r"(gradient|new value) of (.+)", rest):
            return cls(Role(match[1]), match[2], None, is_tangent)
        if match := re.fullmatch(r"(output|parameter|update)(?: (\d{1,9}))?", rest):
            return cls(Role(match[1]), "", int(match[2]) if match[2] else None, is_tangent)
        return None

    @property
    def is_gradient(self) -> bool:
        return self.role is Role.GRADIENT

    @property
    def tangent(self) -> "Slot":
        return self._replace(is_tangent=True)

    def __str__(self) -> str:
        if self.role is Role.INPUT and self.number is None and not self.is_tangent:  # nearly every call
            return self.name
        label = f"{self.role} of {self.name}" if self.role in (Role.GRADIENT, Role.STATE) else self.name or self.role
        numbered = str(label) if self.number is None else f"{label} {self.number}"
        return _TANGENT + numbered if self.is_tangent else numbered


OUTPUT, UPSTREAM, OUTPUT_COUNT = Slot(Role.OUTPUT), Slot(Role.UPSTREAM), Slot(Role.CALL, "outputs")
SUM_OF_UPDATES = Slot(Role.UPDATE, "sum of the updates")
