"""A plug-in's function as source text, with all that it uses of its module."""

import ast
import builtins
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from diffcheck.errors import UsageError
from diffcheck.findings.syntax import module_of, parts_of

# The names that a repro defines for itself.
_TAKEN = frozenset(
    "advance allowed array before both_passes buffers cap changed counts dtype errors expected flat function got "
    "gradients history hyperparameters inputs memory missing options outputs plugin run scale signal start stepping "
    "steps subject truth upstream view wide".split()
)


def _free_names(node: ast.stmt) -> Iterator[str]:
    codes = [compile(ast.unparse(node), "", "exec")]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    used = {name for code in codes for name in code.co_names}
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name) and each.id in used)


def _defining(name: str, function: Any) -> ast.stmt | None:
    """The last statement at the top level of the function's file that binds it."""
    for node in reversed(module_of(function).body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            if aliases := [each for each in node.names if (each.asname or each.name.partition(".")[0]) == name]:
                if isinstance(node, ast.Import):
                    return _plain_imports(name, function) if aliases[0].asname is None else ast.Import(aliases)
                relative = "." * node.level + (node.module or "")
                return ast.ImportFrom(
                    importlib.util.resolve_name(relative, function.__globals__["__package__"]), aliases, 0
                )
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets: list[ast.expr] = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(each, ast.Name) and each.id == name for x in targets for each in ast.walk(x)):
                return ast.Assign(targets, node.value, lineno=node.lineno)
    return None


def _plain_imports(package: str, function: Any) -> ast.Import:
    """`import a.b` and `import a.c` both bind a."""
    aliases = (each for node in module_of(function).body if isinstance(node, ast.Import) for each in node.names)
    return ast.Import([each for each in aliases if each.asname is None and each.name.partition(".")[0] == package])


def _used_by(node: ast.stmt, function: Any, met: set[str]) -> Iterator[str]:
    for name in _free_names(node):
        if name in met or name not in function.__globals__:
            continue
        met.add(name)
        if (defining := _defining(name, function)) is None:
            raise UsageError(f"it uses {name}, which a repro can't copy. Import or define it at the top of its file")
        if (
            name in _TAKEN
            or hasattr(builtins, name)
            or (name == "np" and ast.unparse(defining) != "import numpy as np")
        ):
            raise UsageError(f"it uses the name {name}, which a repro needs for itself. Choose another")
        yield from _used_by(defining, function, met)
        yield ast.unparse(defining)


def _literal(name: str, value: Any) -> ast.expr:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        raise UsageError(f"it holds {name}, which a repro can't copy. Define that at the top of its file") from None
    return ast.parse(repr(value), mode="eval").body


def copied(function: Callable[..., Any], name: str, rest: str | None = None) -> list[str]:
    """Statements that define it under this name, after those that it depends on. `rest` takes other keywords."""
    own: Any = function
    (arguments, body), signature = parts_of(own), inspect.signature(own, follow_wrapped=False)
    # Defaults and closures by their values, as a comprehension leaves them.
    defaults = {key: _literal(key, x.default) for key, x in signature.parameters.items() if x.default is not x.empty}
    arguments.defaults = [defaults[x.arg] for x in [*arguments.posonlyargs, *arguments.args] if x.arg in defaults]
    arguments.kw_defaults = [defaults.get(each.arg) for each in arguments.kwonlyargs]
    arguments.kwarg = ast.arg(rest) if rest else arguments.kwarg
    held = [
        ast.Assign([ast.Name(key)], _literal(key, cell.cell_contents), lineno=0)
        for key, cell in zip(own.__code__.co_freevars, own.__closure__ or (), strict=True)
    ]
    definition = ast.parse(f"def {name}(): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args, definition.body = arguments, [*held, *body]
    return [*_used_by(definition, own, set()), ast.unparse(definition)]
