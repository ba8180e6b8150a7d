"""Any call, seen as one that takes a flat list of arrays and some options, and returns a flat tuple of arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from diffcheck.ops.declaration import as_tuple, split_rule

from .arrays import Arrays, Owner

TRAINING = "self.training"  # the option that holds a module's mode


class Hole:
    """The place of an input or an option in the arguments."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True, eq=False)
class FlatCall:
    function: Callable[..., Any]
    arrays: Arrays
    names: tuple[str, ...]  # of the inputs
    args: tuple[Any, ...]  # nested as the function takes them, with holes
    kwargs: Mapping[str, Any]
    complex: frozenset[str] = frozenset()  # the inputs that are pairs of numbers
    owner: Owner | None = None  # the function, if it has arrays of its own
    lent: Mapping[str, str] = field(default_factory=dict)  # the input that stands for each of those
    main: str = ""  # an input that has the dtype under test
    updated: frozenset[str] = frozenset()  # the inputs that need a gradient, and that the call writes to
    on_host: frozenset[str] = frozenset()  # the inputs that stay on the CPU while the others are on a GPU
    backward: Callable[..., Any] | None = None  # for NumPy and CuPy
    construction: Sequence[str] = ()  # for a repro: the lines that make `function`, if it can't be imported
    uses: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # what those lines call, by name
    is_reference: bool = False
    places: list[str] = field(default_factory=list)  # where each output of the last call stood in its result

    def arguments(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With the holes filled."""

        def filled(name: str, leaf: Any) -> Any:
            return values[leaf.name] if isinstance(leaf, Hole) else leaf

        args, kwargs = self.arrays.mapped((self.args, dict(self.kwargs)), "", filled)
        return args, kwargs

    def _given(self, arrays: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(self.names, arrays, strict=True)
        return {name: self.arrays.complex(x) if name in self.complex else x for name, x in pairs}

    @contextmanager
    def _ready(
        self, given: Mapping[str, Any], options: Mapping[str, Any], *, is_repeat: bool = False
    ) -> Iterator[Callable[..., Any]]:
        if self.owner is None:
            yield self.function
        else:
            own = {name: given[each] for name, each in self.lent.items()}
            with self.owner.lent(own, options.get(TRAINING), given.get(self.main), is_repeat=is_repeat) as function:
                yield function

    @contextmanager
    def going_back(self, arrays: Sequence[Any], options: Mapping[str, Any]) -> Iterator[None]:
        """Round the backward pass, in which a checkpoint runs a part of a module again."""
        with self._ready(self._given(arrays) if self.owner else {}, options, is_repeat=True), self._staying(arrays):
            yield

    def _staying(self, arrays: Sequence[Any]) -> AbstractContextManager[Any]:
        return self.arrays.staying_with(arrays) if self.is_reference else nullcontext()

    def returned(self, arrays: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, Callable[..., Any] | None]:
        """The function's result as it is, and its backward if it brings one."""
        given = self._given(arrays)
        with (
            self._ready(given, options) as function,
            self.arrays.writable(given, self.updated) as writable,
            self.arrays.fetched(writable, self.on_host) as placed,
        ):
            args, kwargs = self.arguments({**placed, **options})
            saved = (
                self.arguments({**{name: x.copy() for name, x in given.items()}, **options}) if self.backward else None
            )
            with self._staying(arrays):
                result, vjp = split_rule(function(*args, **kwargs))
        if (backward := self.backward) is not None and saved is not None:
            return result, lambda *upstream: backward(*upstream, *saved[0], **saved[1])
        return result, vjp

    def outputs(self, result: Any) -> dict[str, Any]:
        """Its arrays and numbers, by where they stand."""
        leaves = self.arrays.leaves(result)
        found = {name: x for name, x in leaves.items() if hasattr(x, "dtype") or isinstance(x, Number)}
        if leaves and not found:
            raise TypeError(f"the function returned {type(result).__name__}, which holds no array")
        return found

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        result, vjp = self.returned(arrays, options)
        found = self.outputs(result)
        self.places[:], leaves = found, found.values()
        outputs = tuple(map(self.arrays.result, leaves))
        if vjp is None:
            return outputs

        def gradients(*upstream: Any) -> list[Any]:
            pairs = zip(upstream, leaves, outputs, strict=True)
            returned = as_tuple(
                vjp(*(self.arrays.complex(g) if y.ndim > getattr(x, "ndim", 0) else g for g, x, y in pairs))
            )
            return self._by_input(returned)

        return outputs, gradients

    def _by_input(self, returned: tuple[Any, ...]) -> list[Any]:
        """A backward gives a gradient for each positional argument, or only those that exist."""
        holes, found = self.arrays.leaves(self.args), self.arrays.leaves(returned)
        if len(returned) == len(self.args) and not self.kwargs:
            found = {holes[place].name: x for place, x in found.items() if isinstance(holes.get(place), Hole)}
            return [self.arrays.result(found[name]) if name in found else None for name in self.names]
        return list(map(self.arrays.result, found.values()))
