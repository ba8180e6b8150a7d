"""KernelBench's format: a problem with `Model`, `get_inputs` and `get_init_inputs`, and a solution's `ModelNew`."""

import ast
import sys
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from diffcheck.checking.prepare import Prepared, Request, probe
from diffcheck.core.backend import Backend
from diffcheck.errors import UsageError, exit_as_error
from diffcheck.findings.script import path_source
from diffcheck.oracle.judge import summary
from diffcheck.running.blame import causes, place_of
from diffcheck.running.registry import require_available
from diffcheck.search.calls.source import CallSource

from .call import arguments_of
from .example import Example
from .search import around, only_given
from .sides import Built

_SEARCHED = 2**19  # elements of the inputs, the parameters and the largest step together
_WITH_GRADIENTS, _RUN_ONCE = 2**24, 2**28
_CAPS = (64, 32, 16, 8)
_SEED = 0


@dataclass(frozen=True)
class _Cut:
    """Which of a file's top-level whole numbers are made smaller."""

    cap: int
    only_batch: bool = False

    def applied(self, tree: ast.Module, names: set[str] | None) -> ast.Module:
        for statement in tree.body:
            assigned = _assigned(statement)
            if (
                assigned
                and (names is None or assigned <= names)
                and (not self.only_batch or "batch" in "".join(assigned).lower())
            ):
                for node in ast.walk(statement):
                    if isinstance(node, ast.Constant) and type(node.value) is int:
                        node.value = min(node.value, self.cap)
        return tree

    def __str__(self) -> str:
        return f"{'the batch size' if self.only_batch else 'each size'} cut to at most {self.cap}"


def _assigned(statement: ast.stmt) -> set[str]:
    nodes = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
    return {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _parsed(path: Path) -> ast.Module:
    try:
        with tokenize.open(path) as file:
            return ast.parse(file.read(), str(path))
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"{path} can't be read as Python: {error}. Check the path, and the file.") from None


def _loaded(path: Path, tree: ast.Module, wanted: tuple[str, ...]) -> ModuleType:
    """The file is the user's own code, which they asked to run."""
    module = ModuleType(f"_diffcheck_{path.stem}_{id(tree)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if (folder := str(path.parent.absolute())) not in sys.path:
        sys.path.append(folder)
    try:
        with exit_as_error():
            exec(compile(tree, str(path), "exec"), vars(module))
    except Exception as error:
        raise UsageError(f"{path} can't be loaded: {summary(error)} ({place_of(error)}). Mend it.") from error
    if missing := [name for name in wanted if not callable(getattr(module, name, None))]:
        raise UsageError(
            f"{path} has no {' and no '.join(missing)}. In KernelBench's format the solution defines ModelNew, and the "
            "problem Model, get_inputs and get_init_inputs. Any other function is named as FILE.py:NAME."
        )
    return module


class _Files:
    def __init__(self, request: Request, backend: Backend) -> None:
        self._request, self._solution, self._problem = request, Path(request.fn), Path(request.like)
        self._arrays = backend.arrays()

    def problem(self, cut: _Cut | None) -> Any:
        tree = _parsed(self._problem)
        return _loaded(
            self._problem, cut.applied(tree, None) if cut else tree, ("Model", "get_inputs", "get_init_inputs")
        )

    def size(self, cut: _Cut | None) -> int | None:
        """None if the problem doesn't run so."""
        problem = self.problem(cut)
        assert self._arrays is not None
        return self._arrays.footprint(lambda: (problem.Model(*problem.get_init_inputs()), problem.get_inputs()))

    def _made(self, what: str, make: Callable[[], Any]) -> Any:
        assert self._arrays is not None
        try:
            with self._arrays.seeded(_SEED):
                return make()
        except Exception as error:
            raise UsageError(f"{what} fails: {summary(error)} ({place_of(error)}). Mend it.") from error

    def example(self, cut: _Cut | None, smaller: Example | None = None, *, forward_only: bool = False) -> Example:
        problem, tree, changed = self.problem(cut), _parsed(self._solution), []
        if cut is not None:  # a solution often repeats the problem's constants
            shared = set().union(*map(_assigned, _parsed(self._problem).body))
            changed = [ast.unparse(each) for each in cut.applied(tree, shared).body if _assigned(each) & shared]
        solution = _loaded(self._solution, tree, ("ModelNew",))
        arguments = self._made("get_init_inputs()", problem.get_init_inputs)
        reference = self._made("Model(*get_init_inputs())", lambda: problem.Model(*arguments))
        subject = self._made("ModelNew(*get_init_inputs())", lambda: solution.ModelNew(*arguments))
        construction = [
            f"path = {path_source(self._solution)}",
            "sys.path.append(str(path.parent))",
            "solution = importlib.import_module(path.stem)",
            *(f"exec({each!r}, vars(solution))" for each in changed),
            f"torch.manual_seed({_SEED})",
            f"function = solution.ModelNew(*{arguments!r})",
        ]
        request = replace(
            self._request, fn=Built(subject, f"{self._solution.stem}:ModelNew", construction), like=reference
        )
        request = replace(request, limits=replace(request.limits, forward_only=True)) if forward_only else request
        return Example(request, arguments_of(tuple(self._made("get_inputs()", problem.get_inputs))), smaller)


def _cuts(files: _Files) -> Iterator[_Cut]:
    """Those with which the problem runs, the largest of the small ones first."""
    cuts = [*map(_Cut, _CAPS), _Cut(2, only_batch=True)]
    sizes = {cut: size for cut in cuts if (size := files.size(cut)) is not None}
    yield from (cut for cut, size in sizes.items() if size <= _SEARCHED)
    yield from (cut for cut, size in reversed(sizes.items()) if _SEARCHED < size <= _RUN_ONCE)


def _is_refused(example: Example) -> bool:
    """At sizes that the problem never asked for."""
    with example.subject:
        outcome = probe(example.subject, example.case)
    return isinstance(outcome, Exception) and any(map(example.side.call.arrays.is_refusal, causes(outcome)))


def _smaller(files: _Files) -> Example | None:
    for cut in _cuts(files):
        try:
            example = files.example(cut)
        except UsageError:
            if cut.only_batch:
                raise
            continue
        if not _is_refused(example):
            example.notes.append(f"The problem is too large for a float64 reference, so it was searched with {cut}.")
            return example
    return None


def from_files(request: Request) -> list[Prepared]:
    files = _Files(request, require_available("torch", request.device or "cpu"))
    size = files.size(None) or 0  # if it can't be told, loading the problem for real will say why
    is_kept = size <= _SEARCHED or (size <= _RUN_ONCE and request.limits.sizes == "example")
    too_large = f"the problem's own sizes, which take {size:,} elements; the limit is {_RUN_ONCE:,}"
    if is_kept or (smaller := _smaller(files)) is None:
        if size > _RUN_ONCE:
            raise UsageError(f"Nothing can be checked: the files run only at {too_large}. Cut them down.")
        return [around(files.example(None))]
    searched, is_forward = around(smaller), size > _WITH_GRADIENTS
    if size > _RUN_ONCE:
        return [replace(searched, not_tested=[too_large, *searched.not_tested])]
    once = only_given(
        files.example(None, smaller, forward_only=is_forward), cast(CallSource, searched.search.source).op
    )
    note = f"It also ran once at its own sizes{', forward only' if is_forward else ''}."
    return [searched, replace(once, notes=[note], not_tested=[])]
