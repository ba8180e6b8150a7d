"""Writes a failure as a script that needs only NumPy, the framework and the user's own module."""

import ast
import base64
import inspect
import math
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from diffcheck.case import TANGENT, Case, is_gradient, is_tangent
from diffcheck.errors import Exited
from diffcheck.frameworks.backends import BINDING_MODULES, module_parameters
from diffcheck.frameworks.output_buffers import OVERRUN, UNWRITTEN
from diffcheck.frameworks.paths import SECOND, TANGENT_PATHS
from diffcheck.frameworks.subject import OUT_OF_BOUNDS, Subject
from diffcheck.ops.declaration import Binding, Op
from diffcheck.oracle.verdict import Kind, Mismatch
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.layouts import BROADCAST, CONTIGUOUS, place

from .repro_templates import DIALECTS, GUARDED_VIEW
from .wording import shortest

_LISTED_ELEMENTS = 600
_EMBEDDED_ELEMENTS = 2**22  # a larger array is read from the fixture's file, beside the script


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else f"{'-' * (value < 0)}np.inf"
    return repr(value)


def _nested(array: Array) -> str:
    if array.ndim:
        return "[" + ", ".join(_nested(np.asarray(row)) for row in array) + "]"
    return literal(shortest(array[()]) if is_float(array) else array.item())


def values_source(array: Array) -> str:
    """An expression for the array's values, in a type that NumPy has."""
    plain = array.astype(np.float64) if is_float(array) else array
    if not array.size:
        return f"np.zeros({array.shape}, {plain.dtype.name!r})"
    if array.size > 8 and array.tobytes() == array.reshape(-1)[:1].tobytes() * array.size:
        return f"np.full({array.shape}, {_nested(np.asarray(array.flat[0]))})"
    if array.size <= _LISTED_ELEMENTS:
        return _nested(array)
    packed = base64.b64encode(zlib.compress(plain.tobytes())).decode()
    return f"np.frombuffer(zlib.decompress(base64.b64decode({packed!r})), {plain.dtype.name!r}).reshape({array.shape})"


def binding_source(binding: Binding) -> list[str]:
    """The binding that ran, as a function called `subject`, after the imports that it needs."""
    code, modules = binding.__code__, module_parameters(binding)
    line, _, column, _ = next((p for p in list(code.co_positions())[1:] if p[2] != p[3]), (None,) * 4)

    def is_binding(node: ast.Lambda | ast.FunctionDef) -> bool:
        spans = (node.lineno, node.col_offset) <= (line or 0, column or 0) < (node.end_lineno, node.end_col_offset)
        return node.lineno == code.co_firstlineno and (spans or column is None)

    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[binding.__module__])))
    node = next(each for each in nodes if isinstance(each, ast.Lambda | ast.FunctionDef) and is_binding(each))
    for part in ast.walk(node):
        for annotation in {"annotation", "returns"} & set(part._fields):
            setattr(part, annotation, None)
    del node.args.args[: len(modules)]
    body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    source = "\n".join(ast.unparse(statement) for statement in body).replace("\n", "\n    ")
    imports = [f"import {BINDING_MODULES[name]} as {name}".replace(f"{name} as {name}", name) for name in modules]
    return [*imports, "", "", f"def subject({ast.unparse(node.args)}):\n    {source}"]


def importable_name(function: Callable[..., Any]) -> tuple[str, str] | None:
    """The module and dotted name under which a fresh process finds this function."""
    owner = getattr(function, "__self__", None)
    named: Any = owner if isinstance(owner, type) else function  # such as an autograd.Function's inherited apply
    module = getattr(named, "__module__", None) or ""
    path = getattr(named, "__qualname__", "") + (f".{function.__name__}" if named is owner else "")
    members = vars(sys.modules[module]) if module in sys.modules and module != "__main__" else {}
    for name in (path, *(key for key, value in members.items() if value is function)):
        found: Any = members.get(name.split(".")[0])
        for part in name.split(".")[1:]:
            found = getattr(found, part, None)
        if found == function and re.fullmatch(r"[\w.]+", module + name):
            return module, name
    return None


def user_source(function: Callable[..., Any], variable: str) -> list[str]:
    if (found := importable_name(function)) is None:
        return [f"{variable} = None  # FILL IN: this function can't be imported by name"]
    module, name = found
    source = Path(getattr(sys.modules[module], "__file__", None) or "").absolute()
    root = source.parents[min(module.count(".") + (source.stem == "__init__"), len(source.parents) - 1)]
    return [f"sys.path += [os.getcwd(), {str(root)!r}]", f"{variable} = importlib.import_module({module!r}).{name}"]


def _subject_source(op: Op, subject: Subject) -> list[str]:
    callee = subject.callee
    if callee.origin is not None:
        lines = ["", *user_source(callee.function, "subject")]
        return lines + (user_source(callee.backward, "backward") if callee.backward else [])
    if subject.backend in op.bindings:
        return binding_source(op.bindings[subject.backend])
    return [  # the native backend is diffcheck itself
        "from diffcheck.frameworks.backends import own_subject",
        "from diffcheck.ops import find_op",
        "",
        f"importlib.import_module({op.reference.__module__!r})",
        f"subject = own_subject(find_op({op.name!r}), {subject.backend!r}, {subject.device!r}).callee.function",
    ]


def _stored_source(name: str, array: Array) -> str:
    if array.size <= _EMBEDDED_ELEMENTS:
        return values_source(array)
    loaded = f"safetensors.numpy.load_file(__file__.removesuffix('.py') + '.safetensors')[{name!r}]"
    return loaded + ".astype('float32')" * (array.dtype.name == "bfloat16")


def _array_source(subject: Subject, case: Case, name: str, guarded: bool) -> str:
    array, layout = case.arrays[name], case.layout(name)
    layout = CONTIGUOUS if layout == BROADCAST and name.split()[0] in subject.callee.in_place else layout
    source = f"array({_stored_source(name, array)}, {array.dtype.name!r})"
    if layout == CONTIGUOUS and not guarded:
        return source
    placed = place(array, layout)
    return f"view({source}, {placed.strides}, {placed.offset})"


def _result_source(slot: str) -> str:
    slot = slot.removeprefix(TANGENT)
    if is_gradient(slot):
        return f"gradients[{slot.removeprefix('gradient of ')!r}]"
    return f"outputs[{slot.removeprefix('output').strip() or 0}]"


def _verdict_source(op: Op, case: Case, mismatch: Mismatch) -> list[str]:
    result, expected = _result_source(mismatch.slot), mismatch.detail.partition(", expected ")[2]
    run = f"outputs, gradients = run({'interleaved=True' if mismatch.kind is Kind.UNREPEATABLE else ''})"
    lines = ["run()"] * (mismatch.kind is Kind.UNREPEATABLE) + [run]
    if mismatch.detail in (OVERRUN, UNWRITTEN):  # the user's module takes its buffers from diffcheck already
        lines = [
            "from diffcheck.frameworks.output_buffers import watching",
            "",
            "with watching() as watch:",
            f"    {run}",
        ]
        lines.append(
            "got = ', '.join(watch.side_effects(dict(enumerate([*outputs, *gradients.values()]))).values()) or 'intact'"
        )
        expected = "intact"
    elif mismatch.kind is Kind.SIDE_EFFECT:
        memory = f"memory({list(case.arrays).index(mismatch.slot)}, outside={mismatch.detail == OUT_OF_BOUNDS})"
        lines = [f"before = {memory}", run, f"got = 'unchanged' if {memory} == before else 'changed'"]
        expected = "unchanged"
    elif mismatch.kind is Kind.SHAPE:
        lines.append("got = str(len(outputs))" if mismatch.slot == "outputs" else f"got = str(list({result}.shape))")
    elif mismatch.kind is Kind.DTYPE:
        lines.append(f"got = str({result}.dtype).removeprefix('torch.')")
    elif mismatch.kind is Kind.MISSING:
        lines, expected = [*lines, f"got = 'none' if {result} is None else 'a gradient'"], "a gradient"
    elif mismatch.kind is Kind.NON_FINITE:
        lines.append(f"got = 'finite' if np.isfinite(wide({result})[{mismatch.index}]) else 'not finite'")
        expected = "finite"
    elif mismatch.detail:
        alarm = ["faulthandler.dump_traceback_later(10, exit=True)"] * (mismatch.slot == "Hang")
        return [*alarm, *lines, 'print("got no error, expected no error")']
    else:
        values = f"wide({result})"
        for invariant in (each for each in op.invariants if each.says == mismatch.slot):
            axis = case.options[invariant.axis] if isinstance(invariant.axis, str) else invariant.axis
            values = "(" + " + ".join(f"wide({_result_source(s)}).sum({axis})" for s in invariant.slots) + ")"
        return [
            *lines,
            f"got = float({values}[{mismatch.index}])",
            f"expected, allowed = {literal(mismatch.expected)}, {literal(float(f'{mismatch.allowed:.3g}'))}",
            'print(f"got {got}, expected {expected}, allowed error {allowed}")',
            "sys.exit(0 if got == expected or abs(got - expected) <= allowed else 1)",
        ]
    return [
        *lines,
        f"expected = {expected!r}",
        'print(f"got {got}, expected {expected}")',
        "sys.exit(int(got != expected))",
    ]


def repro_script(op: Op, subject: Subject, case: Case, mismatch: Mismatch, headline: str) -> str:
    dialect, guarded = DIALECTS[subject.backend], mismatch.kind is Kind.SIDE_EFFECT
    arrays = {name: _array_source(subject, case, name, guarded) for name in case.arrays}
    needs_backward = mismatch.kind in (Kind.CRASH, Kind.SIDE_EFFECT, Kind.UNREPEATABLE, Kind.INVARIANT) or is_gradient(
        mismatch.slot
    )
    inputs = "".join(f"    {name!r}: {arrays.pop(name)},\n" for name in case.inputs)
    options = (f"{key!r}: {literal(value)}" for key, value in subject.callee.taken(case.options).items())
    setup = [
        f"inputs = {{\n{inputs}}}",
        f"options = {{{', '.join(options)}}}",
        f"upstream = [{', '.join(arrays.values()) if needs_backward or subject.path == SECOND else ''}]",
    ]
    if subject.path in TANGENT_PATHS:
        setup.append(f"judges_tangents = {is_tangent(mismatch.slot) or mismatch.kind is Kind.CRASH}")
        tangents = (f"{name!r}: array({values_source(each)}, {case.dtype!r})" for name, each in case.tangents.items())
        setup.append(f"tangents = {{{', '.join(tangents)}}}")
    helpers = dialect.helpers(subject, case, mismatch.kind is Kind.UNREPEATABLE)
    if guarded or case.layouts:
        helpers += GUARDED_VIEW.format(as_strided=dialect.as_strided, full=dialect.full)
    own = [line for line in _subject_source(op, subject) if line not in dialect.imports]
    if any(array.size > _EMBEDDED_ELEMENTS for array in case.arrays.values()):
        own[:0] = ["import ml_dtypes  # teaches NumPy bfloat16", "import safetensors.numpy"]
    verdict = _verdict_source(op, case, mismatch)
    return assembled(headline, [*dialect.imports, *own, "", helpers, "", *setup, "", *catching_exit(verdict, mismatch)])


def catching_exit(lines: list[str], mismatch: Mismatch) -> list[str]:
    """If the fault is a call of sys.exit(), its status must not become the script's."""
    if mismatch.slot != Exited.__name__:
        return lines
    handler = '    sys.exit("got sys.exit(), expected no error")'
    return ["try:", *(f"    {line}" for line in lines), "except SystemExit:", handler]


def assembled(headline: str, lines: list[str]) -> str:
    """With a docstring, and imports of the standard modules that the lines use."""
    body = "\n".join(lines)
    standard = [
        name
        for name in ("base64", "copy", "faulthandler", "importlib", "os", "sys", "zlib")
        if re.search(rf"(?<![\w.]){name}\.", body)
    ]
    docstring = repr(f"{headline}. Exits non-zero while the fault exists.")
    return "\n".join([docstring, "", *(f"import {name}" for name in standard), "", body, ""])
