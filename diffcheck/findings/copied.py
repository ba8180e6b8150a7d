"""The source of a class or a function that a repro can't import, such as one of the main script."""

import ast
import builtins
import inspect
import re
import symtable
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from .script import import_path, importable_name

_NOTE = "# Copied, since it can't be imported. To test a fix, mend it here too."


def _is_literal(value: Any) -> bool:
    with suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def _outer_names(table: symtable.SymbolTable) -> Iterator[str]:
    """Those that some code takes from round it, for its annotations, defaults and decorators too."""
    for symbol in table.get_symbols():
        if symbol.is_declared_global() and table.get_type() != "module":
            raise ValueError("it changes its module")
        if symbol.is_global() and symbol.is_referenced() and symbol.get_name() != "__class__":
            yield symbol.get_name()
    for inner in table.get_children():
        yield from _outer_names(inner)


class Copies:
    """Gives each a name, and collects the lines that define those names."""

    def __init__(self, *, has_constructors: bool = False) -> None:
        """A repro makes a module without its constructor, but a copied function may call one."""
        self._has_constructors = has_constructors
        self._imported: list[Callable[..., Any]] = []  # whose folders the script must be able to import from
        self._lines: list[str] = []
        self._bound: dict[str, Any] = {}

    def paths(self, folder: Path | None) -> list[str]:
        """`folder` is where the script will lie, if that is known."""
        return list(dict.fromkeys(line for each in self._imported for line in import_path(each, folder)))

    @property
    def definitions(self) -> list[str]:
        return [_NOTE, *self._lines] if self._lines else []

    def lines(self, folder: Path | None) -> list[str]:
        return self.paths(folder) + self.definitions

    def named(self, value: Any) -> str | None:
        """An expression for it, if there is one."""
        if found := importable_name(value):
            self._imported.append(value)
            return f"importlib.import_module({found[0]!r}).{found[1]}"
        if inspect.ismethod(value) and isinstance(value.__self__, type):  # such as an autograd.Function's apply
            return (owner := self.named(value.__self__)) and f"{owner}.{value.__name__}"
        if not isinstance(value, type | FunctionType) or not re.fullmatch(r"\w+", value.__name__):
            return None
        before = len(self._lines), dict(self._bound)
        try:
            self._bind(value.__name__, value)
        except (ValueError, OSError):
            self._lines, self._bound = self._lines[: before[0]], before[1]
            return None
        return value.__name__

    def _bind(self, name: str, value: Any) -> None:
        """Raises ValueError or OSError if no lines can define it."""
        if name in self._bound:
            if self._bound[name] is not value:
                raise ValueError(f"two things are called {name}")
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._lines.append(f"{name} = importlib.import_module({value.__name__!r})")
        elif callable(value) and importable_name(value):
            self._lines.append(f"{name} = {self.named(value)}")
        elif isinstance(value, type | FunctionType) and value.__name__ == name:
            source = self._class(value) if isinstance(value, type) else self._function(value)
            self._lines.append(source)
        elif _is_literal(value):
            self._lines.append(f"{name} = {value!r}")
        else:
            raise ValueError(f"{name} can't be written")

    def _function(self, function: FunctionType) -> str:
        source, inner = textwrap.dedent(inspect.getsource(function)), inspect.unwrap(function)
        if function.__name__ != inner.__code__.co_name or (vars(function) and not source.startswith("@")):
            raise ValueError("it was changed after it was defined")
        cells = zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True)
        scope = inner.__globals__ | {name: cell.cell_contents for name, cell in cells}
        try:
            used = set(_outer_names(symtable.symtable(source, "copied", "exec")))
        except SyntaxError:
            raise ValueError("it is a part of a longer statement") from None
        if lacking := used - scope.keys() - vars(builtins).keys():
            raise ValueError(f"{lacking} can't be found")
        for name in sorted(used & scope.keys()):
            self._bind(name, scope[name])
        return source

    def _class(self, cls: type) -> str:
        bases, body = [self.named(each) for each in cls.__bases__ if each is not object], []
        if None in bases:
            raise ValueError("a base can't be written")
        for name, member in vars(cls).items():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if isinstance(function, FunctionType) and (name != "__init__" or self._has_constructors):
                body.append(self._function(function))
            elif not name.startswith("_") and _is_literal(member):
                body.append(f"{name} = {member!r}\n")
        return (
            f"class {cls.__name__}({', '.join(map(str, bases))}):\n{textwrap.indent(''.join(body) or 'pass', '    ')}"
        )


def user_source(function: Callable[..., Any], variable: str, folder: Path | None) -> list[str]:
    """Lines that give `variable` a user's function. `folder` is where the script will lie, if that is known."""
    copies = Copies(has_constructors=True)
    if (name := copies.named(function)) is None:
        return [f"{variable} = None  # FILL IN: this function can't be imported by name, or copied"]
    if not copies.definitions:
        return [*copies.paths(folder), f"{variable} = {name}"]
    # In a scope of its own, since the user's names may be the script's too.
    body = textwrap.indent("\n".join([*copies.definitions, f"return {name}"]), "    ")
    return [*copies.paths(folder), "", f"def copied_{variable}():", body, "", "", f"{variable} = copied_{variable}()"]
