"""Finds the syntax tree of a function or a lambda, from which a repro copies it."""

import ast
import copy
import linecache
from functools import cache
from typing import Any

from diffcheck.errors import UsageError

_Function = ast.Lambda | ast.FunctionDef


@cache
def _parsed(source: str) -> tuple[ast.Module, dict[int, list[_Function]]]:
    """With its functions by their first line. Annotations are dropped: they would need more imports."""
    tree, functions = ast.parse(source), dict[int, list[_Function]]()
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, _Function):
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            functions.setdefault(first, []).append(node)
    return tree, functions


def _file_of(function: Any) -> tuple[ast.Module, dict[int, list[_Function]]]:
    return _parsed("".join(linecache.getlines(function.__code__.co_filename, function.__globals__)))


def _node_of(function: Any) -> _Function:
    code = function.__code__
    if not (nodes := _file_of(function)[1].get(code.co_firstlineno)):
        raise UsageError("its source can't be read, and repros need it. Define it in a .py file")
    places = {(line, column) for line, _, column, end in list(code.co_positions())[1:] if column != end}

    def holds_the_code(node: _Function) -> bool:
        return all((node.lineno, node.col_offset) <= at < (node.end_lineno, node.end_col_offset) for at in places)

    # Of the functions that start on one line, the innermost in which its instructions lie.
    return nodes[0] if len(nodes) == 1 else max(filter(holds_the_code, nodes), key=lambda node: node.col_offset)


def module_of(function: Any) -> ast.Module:
    return _file_of(function)[0]


def parts_of(function: Any) -> tuple[ast.arguments, list[ast.stmt]]:
    """Its parameters, in a copy whose fields may be set, and its statements."""
    node = _node_of(function)
    return copy.copy(node.args), [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
