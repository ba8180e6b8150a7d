"""What a check from an example call asks of a framework: how its arrays, containers and modules are taken apart."""

import copy
import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, TypeAlias

from diffcheck.errors import UsageError
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import CONTIGUOUS

DEEPEST = 32  # of nested arguments and outputs
Change: TypeAlias = Callable[[str, Any], Any]  # takes a leaf's name, and the leaf


class Seen(NamedTuple):
    """An array of an example."""

    array: Array  # on the host. Complex numbers are pairs along a last axis.
    layout: str = CONTIGUOUS
    device: str = "cpu"
    wants_gradient: bool = False
    is_complex: bool = False


class Owner(ABC):
    """A callable that has arrays of its own, such as a torch module."""

    parameters: Mapping[str, Any]  # by name. An array that is tied stands under each of its names.
    buffers: Mapping[str, Any] = {}
    derived: frozenset[str] = frozenset()  # the buffers that no checkpoint holds
    is_training: bool | None = None  # None if it has no modes
    has_dropout: bool = False  # as far as calls have shown

    @abstractmethod
    def lent(
        self, arrays: Mapping[str, Any], is_training: bool | None, main: Any, *, is_repeat: bool
    ) -> AbstractContextManager[Callable[..., Any]]:
        """The callable with these arrays for its own. Others go to the device of `main`, and follow its dtype.

        A repeat of a call updates no array.
        """

    @abstractmethod
    def source(self, arrays: str, is_training: bool | None) -> list[str]:
        """For a repro: statements that leave `result`, given `function`, `args`, `kwargs`, `main` and `arrays`."""

    def construction(self, named: Callable[[type], str | None]) -> str | None:
        """For a repro: statements that leave it in `function`, if they can. `named` gives an expression for a class."""
        return None


class Arrays(ABC):
    # Whether its arrays say if they want a gradient, and a gradient that doesn't exist differs from one of 0.
    marks_gradients: ClassVar[bool] = False
    passes_parameters: ClassVar[bool] = False  # as arguments, in nested dicts or objects
    no_backward: ClassVar[str] = "$^"  # matches the errors that say that a function has none
    # For a repro: expressions that make `x` complex from pairs, and pairs from complex numbers.
    complex_source: ClassVar[str]
    pairs_source: ClassVar[str]
    fetched_source: ClassVar[str] = "x"  # likewise for `x` on the CPU

    @abstractmethod
    def owns(self, value: Any) -> bool: ...

    @abstractmethod
    def read(self, array: Any) -> Seen | None:
        """None for a kind of array that no case can hold."""

    @abstractmethod
    def complex(self, pairs: Any) -> Any: ...

    @abstractmethod
    def result(self, leaf: Any) -> Any:
        """An output as a real array. It may be complex, or a Python number."""

    def owner(self, function: Any) -> Owner | None:
        return None

    def has_parameters(self, function: Any) -> bool:
        return (owner := self.owner(function)) is not None and bool(owner.parameters)

    def writable(self, arrays: Mapping[str, Any], names: Collection[str]) -> AbstractContextManager[Mapping[str, Any]]:
        """Stand-ins for those that need a gradient, if the framework lets no function write to these."""
        return nullcontext(arrays)

    def fetched(self, arrays: Mapping[str, Any], names: Collection[str]) -> AbstractContextManager[Mapping[str, Any]]:
        """With those of these names on the CPU, if the framework lets a call mix devices."""
        return nullcontext(arrays)

    def rule_source(self, *, has_backward: bool) -> list[str]:
        """For a repro: statements that return `result` as a list, with its backward if it brings its own."""
        return ["return flat(result)"]

    def staying_with(self, arrays: Collection[Any]) -> AbstractContextManager[Any]:
        """Where these are on the CPU, a function that was written for a GPU runs there too."""
        return nullcontext()

    def checking_shapes(self) -> AbstractContextManager[Any]:
        """The framework picks kernels that refuse shapes that don't fit, where others would read out of bounds."""
        return nullcontext()

    def seeded(self, seed: int) -> AbstractContextManager[Any]:
        """The framework's own random numbers start from this seed, and afterwards are as they were."""
        return nullcontext()

    def footprint(self, make: Callable[[], tuple[Any, Any]]) -> int | None:
        """The elements of a module and of its inputs, and of its largest step. None if it doesn't run.

        `make` gives the module and the inputs. No memory may be taken for them.
        """
        raise NotImplementedError

    def is_refusal(self, error: BaseException) -> bool:
        """Whether a function means to say by this that it doesn't take its arguments."""
        names = (each.__name__ for each in type(error).__mro__)  # an isolated subject's errors keep only their names
        return any(re.search("Assertion|^ValueError|^NotImplementedError", name) for name in names)

    def _mapped_object(self, value: Any, name: str, change: Change) -> Any:
        """For one of the framework's own containers; NotImplemented for all else."""
        return NotImplemented

    def mapped(self, value: Any, name: str, change: Change, depth: int = 0) -> Any:
        """A copy of nested containers with each leaf changed. A plain dict's leaves come in the order of its keys."""
        if depth > DEEPEST:
            raise UsageError(
                f"{name[:60]} is nested more than {DEEPEST} deep, or holds itself. Pass something flatter."
            )

        def inner(each: Any, suffix: str) -> Any:
            return self.mapped(each, name + suffix, change, depth + 1)

        if isinstance(value, tuple | list):
            items = [inner(each, f"[{place}]") for place, each in enumerate(value)]
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, MutableMapping):
            copied = copy.copy(value)
            for key in sorted(value, key=str) if type(value) is dict else list(value):
                copied[key] = inner(value[key], "." + re.sub(r"\s", "_", str(key)))
            return copied
        if (found := self._mapped_object(value, name, change)) is not NotImplemented:
            return found
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            instance = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(instance, field.name, inner(getattr(value, field.name, None), f".{field.name}"))
            return instance
        return change(name, value)

    def leaves(self, value: Any, name: str = "") -> dict[str, Any]:
        """All but None, by name."""
        found: dict[str, Any] = {}
        self.mapped(value, name, lambda name, leaf: leaf if leaf is None else found.setdefault(name, leaf))
        return found
