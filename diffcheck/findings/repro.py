"""Writes a failure as a script that needs only NumPy, the framework and the user's own module."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, cast

from diffcheck.core.backend import Backend
from diffcheck.core.case import Case, Value
from diffcheck.core.pattern import Calling
from diffcheck.core.slot import OUTPUT_COUNT, SUM_OF_UPDATES, Role, Slot
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.errors import Exited
from diffcheck.ops.declaration import Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.accuracy import BIAS, DIRECTION, EXCESS, Shortfall
from diffcheck.oracle.steps import StepMismatch
from diffcheck.running.aliasing import SHARES_WITH, WITH_A_LATER_CALL
from diffcheck.running.flat_call import FlatCall
from diffcheck.running.isolation import Hang
from diffcheck.running.output_buffers import OVERRUN, UNWRITTEN
from diffcheck.running.registry import find_backend
from diffcheck.running.steps import StepSubject
from diffcheck.running.subject import CHANGED, OUT_OF_BOUNDS, Subject, split
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import CONTIGUOUS

from .call_source import call_source
from .copied import user_source
from .script import Dialect, Verbatim, literal, values_source

if TYPE_CHECKING:
    from .finding import Finding

EMBEDDED_ELEMENTS = 2**22  # a larger array is read from the fixture's file, beside the script
_STANDARD = "base64 contextlib copy faulthandler functools importlib os pathlib subprocess sys tempfile zlib".split()
_GUARDED_VIEW = '''

buffers = []


def view(values, strides, offset):
    """The values at these strides, inside a padded buffer."""
    places = np.tensordot(strides, np.indices(values.shape), 1).astype(int) + offset + 64
    length, fill = int(places.max(initial=0)) + places.size + 65, np.nan if "float" in str(values.dtype) else 0
    buffer = {0.full} if length < 2**31 else {0.unfilled}
    buffer[array(places, "int64")] = values
    buffers.append((buffer, places))
    return {0.as_strided}


def memory(index, outside):
    buffer, places = buffers[index]
    return (np.delete(wide(buffer), places.ravel()) if outside else wide(buffer[array(places, "int64")])).tobytes()
'''
_GUARDED_OUTPUTS = '''import diffcheck

guards = []


def output_buffer(shape, dtype):
    """Memory that is NaN throughout, between two guards."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    edge = 64 * (size // 32 + 1024)
    whole = np.full(size + 2 * edge, 0x35, np.uint8)
    whole[edge:-edge] = 0xFF
    guards.extend([whole[:edge], whole[-edge:]])
    return whole[edge:-edge].view(dtype).reshape(shape)


diffcheck.output_buffer = output_buffer'''
_REPLAY = """with tempfile.TemporaryDirectory() as folder:
    for suffix, content in fixture.items():
        pathlib.Path(folder, "case" + suffix).write_bytes(content)
    sys.exit(subprocess.run([sys.executable, "-m", "diffcheck", "replay", folder]).returncode)"""
_NO_ERROR = 'print("got no error, expected no error")'


def expects_text(got: str, expected: str) -> list[str]:
    printed = 'print(f"got {got}, expected {expected}")'
    return [f"got = {got}", f"expected = {expected!r}", printed, "sys.exit(int(got != expected))"]


def expects_number(got: str, mismatch: Mismatch, shift: str = "") -> list[str]:
    return [
        f"got = float({got})",
        f"expected, allowed = {literal(float(mismatch.expected))}{shift}, {literal(float(f'{mismatch.allowed:.3g}'))}",
        'print(f"got {got}, expected {expected}, allowed error {allowed}")',
        "sys.exit(0 if got == expected or abs(got - expected) <= allowed else 1)",
    ]


def expects_statistic(result: str, shortfall: Shortfall, stored: str = "") -> list[str]:
    """`stored` has the signs of the stored numbers, where `result` is only their change."""
    statistic = {
        BIAS: "(errors * signal).sum() / (signal**2).sum()",
        EXCESS: "np.sqrt(np.mean(errors**2))",
        DIRECTION: f"(1 - np.mean(np.sign(errors * {f'{stored}[counts]' if stored else 'signal'}))) / 2",
    }[shortfall.focus.statistic]
    return [
        f"counts = np.array({values_source(shortfall.failing)})",
        f"truth = np.array({values_source(shortfall.truth[shortfall.failing])})",
        f"scale = np.array({values_source(shortfall.scale.astype('float32'))})",
        f"errors, signal = (np.asarray({result})[counts] - truth) / scale, truth / scale",
        f'cap = np.quantile(abs(errors), {shortfall.kept}, method="higher")',
        "errors = errors.clip(-cap, cap)",
        f"print({f'the {shortfall.focus.statistic} of the {shortfall.slot} {shortfall.focus.part}:'!r})",
        *expects_number(f"{statistic} / {float(shortfall.unit)!r}", shortfall),
    ]


def _array_source(subject: Subject, slot: Slot, value: Value, guarded: bool) -> str:
    stored = f"safetensors.numpy.load_file(__file__.removesuffix('.py') + '.safetensors')[{str(slot)!r}]"
    if value.array.size <= EMBEDDED_ELEMENTS:
        stored = values_source(value.array)
    elif value.format.name.startswith(("bfloat", "float8")):
        stored += f".view(ml_dtypes.{value.format.name}).astype('float32')"
    source = f"array({stored}, {value.format.name!r})"
    if value.layout == CONTIGUOUS and not guarded:
        return source
    placed = subject.callee.placed(slot, value)
    return f"view({source}, {placed.strides}, {placed.offset})"


def _result_source(slot: Slot) -> str:
    if slot.role in (Role.GRADIENT, Role.STATE):
        return f"{'gradients' if slot.is_gradient else 'inputs'}[{slot.name!r}]"
    return f"outputs[{slot.number or 0}]"


def _expects_fresh(case: Case, mismatch: Mismatch) -> list[str]:
    """A write to the output must change nothing else."""
    label, number = mismatch.detail.removeprefix(SHARES_WITH), mismatch.slot.number or 0
    other = f"inputs[{label!r}]" if label in case.inputs else _result_source(Slot.parse(label) or mismatch.slot)
    lines = ["outputs, gradients = run()"]
    if mismatch.detail == WITH_A_LATER_CALL:
        lines, other = [*lines, "later, gradients = run()"], f"later[{number}]"
    written = f"outputs[{number}]"
    return [
        *lines,
        f"before, written = wide({other}).tobytes(), {written}.detach() if hasattr({written}, 'detach') else {written}",
        "written[(0,) * written.ndim] = written[(0,) * written.ndim] == 0",
        *expects_text(f"'fresh' if wide({other}).tobytes() == before else 'shared'", "fresh"),
    ]


def _call_verdict(op: Op, case: Case, mismatch: Mismatch) -> list[str]:
    slot, result = mismatch.slot, _result_source(mismatch.slot)
    run, expected = "outputs, gradients = run()", mismatch.detail.partition(", expected ")[2]
    if isinstance(mismatch, Shortfall):
        if not mismatch.places:
            return [run, *expects_statistic(f"wide({result})", mismatch)]
        places = f"places = np.ix_({', '.join(map(values_source, mismatch.places))})"
        return [run, places, *expects_statistic(f"wide({result})[places]", mismatch)]
    if mismatch.detail in (OVERRUN, UNWRITTEN):
        is_spoilt = f"({result}.view(f'i{{{result}.itemsize}}') == -1).any()"
        is_spoilt = "any((each != 0x35).any() for each in guards)" if mismatch.detail == OVERRUN else is_spoilt
        return [run, *expects_text(f"{mismatch.detail!r} if {is_spoilt} else 'intact'", "intact")]
    if mismatch.kind is Kind.SIDE_EFFECT:
        memory = f"memory({list(case.values).index(slot)}, outside={mismatch.detail == OUT_OF_BOUNDS})"
        return [
            f"before = {memory}",
            run,
            *expects_text(f"'unchanged' if {memory} == before else 'changed'", "unchanged"),
        ]
    if mismatch.kind is Kind.SHARED:
        return _expects_fresh(case, mismatch)
    texts = {
        Kind.SWALLOWED: (f"'finite' if np.isfinite(wide({result})).all() else 'not finite'", "not finite"),
        Kind.SHAPE: ("str(len(outputs))" if slot == OUTPUT_COUNT else f"str(list({result}.shape))", expected),
        Kind.DTYPE: (f"str({result}.dtype).rpartition('.')[2]", expected),
        Kind.MISSING: (f"'none' if {result} is None else 'a gradient'", "a gradient"),
        Kind.NON_FINITE: (f"'finite' if np.isfinite(wide({result})[{mismatch.index}]) else 'not finite'", "finite"),
    }
    if mismatch.kind in texts:
        return [run, *expects_text(*texts[mismatch.kind])]
    run = "outputs, gradients = run(interleaved=True)" if mismatch.kind is Kind.UNREPEATABLE else run
    if mismatch.detail:
        return [run, _NO_ERROR]
    values = f"wide({result})"
    for invariant in (each for each in op.invariants if each.slot == slot):
        sums = (f"wide({_result_source(part)}).sum({invariant.summed_axes(case.options)})" for part in invariant.parts)
        values = f"({' + '.join(sums)})"
    return [run, *expects_number(f"{values}[{mismatch.index}]", mismatch)]


def _earlier_call(subject: Subject, case: Case, dialect: Dialect) -> list[str]:
    """With other values in the same memory."""

    def refill(arrays: Mapping[str, Array]) -> list[str]:
        sources = {name: f"array({values_source(x)}, {x.dtype.name!r})" for name, x in arrays.items()}
        return [dialect.refill.format(f"inputs[{name!r}]", source) for name, source in sources.items()]

    decoy = subject.callee.decoy(case)
    changed = {name: x for name, x in decoy.items() if x.tobytes() != case.inputs[name].tobytes()}
    return ["", *refill(changed), "run()", *refill({name: case.inputs[name] for name in changed})]


def _call(subject: Subject, case: Case, mismatch: Mismatch, dialect: Dialect) -> list[str]:
    kind, route = mismatch.kind, subject.route
    sources = (_array_source(subject, *each, guarded=kind is Kind.SIDE_EFFECT) for each in case.values.items())
    inputs, upstream = split(case, sources)
    goes_back = kind in (Kind.CRASH, Kind.SIDE_EFFECT, Kind.UNREPEATABLE, Kind.INVARIANT) or mismatch.slot.is_gradient
    goes_back = goes_back and bool(case.asked)
    options = (f"{key!r}: {literal(value)}" for key, value in subject.callee.taken(case.options).items())
    lines = [
        dialect.passes(subject, case, kind is Kind.UNREPEATABLE),
        "",
        "inputs = {\n" + "".join(f"    {name!r}: {source},\n" for name, source in inputs.items()) + "}",
        f"options = {{{', '.join(options)}}}",
        f"upstream = [{', '.join(upstream) if goes_back or route.has_tangents else ''}]",
        *(f"inputs[{name!r}] = inputs[{case.twins[0]!r}]" for name in case.twins[1:]),
    ]
    if case.pattern.calling is Calling.SAME_MEMORY:
        lines += _earlier_call(subject, case, dialect)
    if route.has_tangents:
        tangents = (f"{name!r}: array({values_source(v)}, {v.dtype.name!r})" for name, v in case.tangents.items())
        lines += [
            f"judges_tangents = {mismatch.slot.is_tangent or kind is Kind.CRASH}",
            f"tangents = {{{', '.join(tangents)}}}",
        ]
    return lines


def _steps_verdict(mismatch: Mismatch) -> list[str]:
    if isinstance(mismatch, Shortfall):
        history = "history = np.array([start[0], *(step['parameter'][0] for step in run())])"
        first = "history[0] = wide(array(start[0], dtype))"
        if mismatch.slot == SUM_OF_UPDATES:
            return [history, first, *expects_statistic("history[-1:] - history[0]", mismatch)]
        return [history, first, *expects_statistic("np.diff(history, axis=0)", mismatch, "history[1:]")]
    if isinstance(mismatch, StepMismatch):
        tensor, step, *element = mismatch.index
        value = f"[{str(mismatch.slot)!r}][{tensor}][{tuple(element)}]"
        # Each step is judged from the parameter that the one before left.
        is_moved = mismatch.slot.role is Role.PARAMETER and step > 0
        shift = f" + float(history[{step - 1}]{value} - {literal(mismatch.before)})" if is_moved else ""
        return ["history = run()", *expects_number(f"history[{step}]{value}", mismatch, shift)]
    if mismatch.kind is Kind.SIDE_EFFECT:
        outside = "any(not np.isnan(np.delete(wide(buffer), places.ravel())).all() for buffer, places in buffers)"
        is_changed = "any(changed)" if mismatch.detail == CHANGED else outside
        return ["run()", *expects_text(f"'changed' if {is_changed} else 'unchanged'", "unchanged")]
    shapes = ["for after, before in zip(run()[-1]['parameter'], start):", "    assert after.shape == np.shape(before)"]
    return [*shapes, _NO_ERROR]


def _steps(optimizer: Optimizer, subject: StepSubject, run: Trajectory, dialect: Dialect) -> list[str]:
    def listed(arrays: list[Array]) -> str:
        return "[\n" + "".join(f"    {values_source(array)},\n" for array in arrays) + "]"

    missing = [(number, int(step)) for number, track in enumerate(run.tracks) for step in track.missing.nonzero()[0]]
    lines = [
        dialect.steps(optimizer, subject, run),
        f"dtype, hyperparameters = {run.dtype!r}, {literal(subject.keywords(run))}",
        f"start = {listed([track.param for track in run.tracks])}",
        f"gradients = {listed([track.gradients for track in run.tracks])}  # by tensor, then step",
        f"steps, missing = {run.steps}, {missing}",
    ]
    if run.steps_before:
        states = [{name: Verbatim(values_source(x)) for name, x in track.state.items()} for track in run.tracks]
        lines.append(f"steps_before, states = {run.steps_before}, {states}")
    return lines


def _subject_source(finding: "Finding", backend: Backend, folder: Path | None) -> list[str]:
    callee = finding.subject.callee
    if not finding.subject.is_users:
        return backend.dialect().own_subject(finding.declared, backend)
    lines = [_GUARDED_OUTPUTS] if finding.mismatches[0].detail in (OVERRUN, UNWRITTEN) else []
    if isinstance(callee.function, FlatCall):
        return [*lines, "", *call_source(callee.function, finding.case, folder)]
    lines += ["", *user_source(callee.function, "subject", folder)]
    return lines + (user_source(callee.backward, "backward", folder) if callee.backward else [])


def _with_hazards(verdict: list[str], mismatch: Mismatch) -> list[str]:
    """A second run needs a first, a hang must end, and the status of a sys.exit() must not become the script's."""
    lines = ["run()", *verdict] if mismatch.kind is Kind.UNREPEATABLE else verdict
    if mismatch.slot == Slot(Role.CALL, Hang.__name__):
        return ["faulthandler.dump_traceback_later(10, exit=True)", *lines]
    if mismatch.slot == Slot(Role.CALL, Exited.__name__):
        handler = '    sys.exit("got sys.exit(), expected no error")'
        return ["try:", *(f"    {line}" for line in lines), "except SystemExit:", handler]
    return lines


def _body(finding: "Finding", folder: Path | None) -> list[str]:
    declared, subject, case, mismatch = finding.declared, finding.subject, finding.case, finding.mismatches[0]
    backend = find_backend(subject.backend)
    dialect = backend.dialect()
    if isinstance(declared, Op):
        program, verdict = _call(subject, case, mismatch, dialect), _call_verdict(declared, case, mismatch)
    elif backend.native_on:  # our own optimizers have no public name, but the command that replays them has
        return [f"fixture = {finding.fixture_contents()!r}", _REPLAY]
    else:
        stepped = cast(StepSubject, getattr(subject, "inner", subject))
        program, verdict = _steps(declared, stepped, Trajectory.of(case), dialect), _steps_verdict(mismatch)
    helpers = dialect.arrays(subject, case)
    if any(re.search(r"(?<![\w.])view\(", line) for line in program) and dialect.as_strided:
        helpers += _GUARDED_VIEW.format(dialect)
    own = [line for line in _subject_source(finding, backend, folder) if line not in dialect.imports]
    if any("safetensors.numpy." in line for line in program):
        own[:0] = ["import ml_dtypes  # teaches NumPy bfloat16", "import safetensors.numpy"]
    return [*dialect.imports, *own, "", helpers, *program, "", *_with_hazards(verdict, mismatch)]


def repro_script(finding: "Finding", folder: Path | None) -> str:
    """`folder` is where it will lie, if that is known."""
    return headed(finding.headline, "\n".join(_body(finding, folder)))


def headed(headline: str, body: str) -> str:
    """With the imports from the standard library that it needs."""
    imports = [f"import {name}" for name in _STANDARD if re.search(rf"(?<![\w.]){name}\.", body)]
    return "\n".join([repr(f"{headline}. Exits non-zero while the fault exists."), "", *imports, "", body, ""])
