"""The source of a class or a function that a repro can't import, such as one of the main script."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from .script import importable_name, user_source

_NOTE = "# Copied, since it can't be imported. To test a fix, mend it here too."


def _is_literal(value: Any) -> bool:
    with suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


class Copies:
    """Gives each a name, and collects the lines that define those names."""

    def __init__(self) -> None:
        self._imported: list[Callable[..., Any]] = []  # whose folders the script must be able to import from
        self._lines: list[str] = []
        self._bound: dict[str, Any] = {}

    def lines(self, folder: Path | None) -> list[str]:
        """`folder` is where the script will lie, if that is known."""
        paths = dict.fromkeys(line for each in self._imported for line in user_source(each, "", folder)[:-1])
        return [*paths, *([_NOTE, *self._lines] if self._lines else [])]

    def named(self, value: Any) -> str | None:
        """An expression for it, if there is one."""
        if found := importable_name(value):
            self._imported.append(value)
            return f"importlib.import_module({found[0]!r}).{found[1]}"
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
        source = textwrap.dedent(inspect.getsource(function))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells if name != "__class__"}
        # Annotations, defaults and decorators are evaluated too.
        try:
            used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        except SyntaxError:
            raise ValueError("it is a part of a longer statement") from None
        for name in sorted((used - set(function.__code__.co_varnames)) & scope.keys()):
            self._bind(name, scope[name])
        return source

    def _class(self, cls: type) -> str:
        """Without its constructor, which a repro doesn't call."""
        bases, body = [self.named(each) for each in cls.__bases__], []
        if None in bases:
            raise ValueError("a base can't be written")
        for name, member in vars(cls).items():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if isinstance(function, FunctionType) and name != "__init__":
                body.append(self._function(inspect.unwrap(function)))
            elif not name.startswith("_") and _is_literal(member):
                body.append(f"{name} = {member!r}\n")
        return (
            f"class {cls.__name__}({', '.join(map(str, bases))}):\n{textwrap.indent(''.join(body) or 'pass', '    ')}"
        )
