"""`check_model` for a torch original: runs the model in each way that can tell something, and fills in the report."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from diffcheck.backends.torch.modes import plain_modes, with_autograd, without_fast_paths
from diffcheck.backends.torch.subject import to_numpy, to_torch
from diffcheck.checking.example.call import Arguments, backend_of
from diffcheck.checking.example.pairing import listed
from diffcheck.checking.progress import status_line
from diffcheck.checking.signature import origin_of
from diffcheck.core.slot import OUTPUT
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.errors import UsageError
from diffcheck.models.api import loaded_hooks
from diffcheck.models.hooks import Port
from diffcheck.models.places import ROOT, Call, Place, Result, Side
from diffcheck.models.report import ModelReport, title_of
from diffcheck.oracle.judge import crash
from diffcheck.oracle.sampled import Judgement
from diffcheck.running.gpu_errors import is_out_of_memory
from diffcheck.search.accuracy.resolution import COARSEST
from diffcheck.strategies.formats import Array, format_name

from .footsteps import AS_FLOAT32, Footsteps
from .inquiry import inquire
from .padding import Padding
from .pairing import by_name
from .recording import Recorded, Recording, floor_of
from .sides import Model, Subject, fresh, main_dtype, random_state_kept
from .taps import ARRAYS, HALVES, Taps, Tensors
from .write_up import Run, WriteUp

_MOST_FINDINGS = 8
_DROPS_OUT = "it draws random numbers in eval mode, as a dropout that is left on does, and the original doesn't"


class _Survey(Taps):
    """A plain run of the original."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[Place, torch.Size] = {}
        self.outputs: Tensors = {}

    def _crossing(self, call: Call, side: Side, tensors: Tensors) -> Tensors:
        self.shapes |= {Place(call, side, leaf): x.shape for leaf, x in tensors.items()}
        self.outputs = tensors
        return {}

    @plain_modes()
    def run(self, original: Model, arguments: Arguments) -> None:
        own = {**original.owner.parameters, **original.owner.buffers}
        arrays = {
            n: x.detach().to(AS_FLOAT32.get(x.dtype, x.dtype), copy=n in original.owner.buffers) for n, x in own.items()
        }
        try:
            with original.lent(arrays), without_fast_paths(), torch.no_grad():
                self.forward(original.module, original.layers, fresh(arguments, original.device, AS_FLOAT32))
        except Exception as error:
            failure = crash(error, Kind.CRASH).mismatches[0].detail
            raise UsageError(f"The original crashes on the inputs, in float32: {failure}. Mend it, or them.") from error
        if not self.outputs:
            raise UsageError("The original returns no tensor. Have it return one, alone or in a tuple or a dict.")


def _in_torch(arguments: Arguments) -> Arguments:
    def converted(name: str, leaf: Any) -> Any:
        is_foreign = not isinstance(leaf, torch.Tensor | np.generic) and backend_of(((leaf,), {})) is not None
        if not is_foreign:
            return leaf
        tensor = to_torch(np.array(leaf))
        return tensor.long() if tensor.dtype is torch.int32 else tensor  # jax's integers have 32 bits

    args, kwargs = ARRAYS.mapped(arguments, "", converted)
    return args, kwargs


class _Comparison:
    def __init__(
        self,
        like: torch.nn.Module,
        arguments: Arguments,
        ignore: Any,
        seed: int,
        report: ModelReport,
        show: Callable[[str], None],
    ) -> None:
        self.original, self._arguments, self._padding = Model(like), _in_torch(arguments), Padding(ignore)
        self._seed, self._show, self._survey = seed, show, _Survey()
        self._report, report.stacks = report, self.original.stacks
        self._survey.run(self.original, self._arguments)
        self._padding.require_fitting(list(self._survey.shapes.values()))
        self._released: Collection[Place] = ()

    def _sizes(self, layers: Collection[str]) -> set[int]:
        """Of the outputs that have to be found by their values."""
        places = self._survey.shapes.items()
        return {shape.numel() for at, shape in places if at.side is Side.OUTPUT and at.call.layer not in layers}

    def _judged(self, recording: Recording, arguments: Arguments, *, is_compiled: bool = False) -> Run:
        dtype = format_name(torch.float32 if recording.is_widened else recording.autocast or recording.stored_in)
        if (stopped := self._stopped(recording)) is not None:
            return Run(dtype, recording, arguments, None, [stopped], is_compiled)
        steps = Footsteps(self.original, recording, arguments, self._padding, lambda x: self._show(f"{dtype}: {x}"))
        try:
            inquiry = inquire(steps, self._seed, self._released)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            failure = crash(error, Kind.CRASH).mismatches[0].detail
            if not recording.has_backward:
                raise UsageError(
                    f"The original crashes on the model's intermediate values: {failure}. Write it with torch's plain "
                    "ops, or check the parts of the two models one by one."
                ) from error
            recording.has_backward, recording.why_no_backward = False, f"the original raises {failure}"
            return self._judged(recording, arguments, is_compiled=is_compiled)
        self._released = {*self._released, *inquiry.released}
        return Run(dtype, recording, arguments, inquiry, inquiry.results, is_compiled)

    def _stopped(self, recording: Recording) -> Result | None:
        """A crash, or outputs that can't be the original's."""
        if (stop := recording.crash) is not None:
            mismatch, call = crash(stop.error, Kind.CRASH).mismatches[0], stop.call
            place = Place(call, Side.OUTPUT, "", stop.is_backward)
            return Result(place, call, judgement=Judgement(0.0, 0.0, mismatch, 1.0))
        expected, ours = next(iter(self._survey.outputs.values())), recording.returned
        if not ours:
            raise UsageError("The model returns no array. Have it return what the original does.")
        wrong = next((name for name in self._survey.outputs if name in ours and name not in recording.outputs), None)
        if wrong is None and recording.outputs:
            return None
        leaf = next(iter(ours)) if wrong is None else wrong
        shapes = f"got {list(ours[leaf].shape)}, expected {list(self._survey.outputs.get(leaf, expected).shape)}"
        mismatch = Mismatch(Kind.SHAPE, OUTPUT._replace(name=f"output{leaf}"), shapes)
        return Result(Place(ROOT, Side.OUTPUT, leaf), ROOT, judgement=Judgement(0.0, 0.0, mismatch, 1.0))

    def of_module(self, subject: Subject) -> list[Run]:
        """Its own dtype comes first among them, but float32 is judged first: it can tell a rewrite from a fault."""
        sizes = self._sizes(subject.layers) or None

        def recorded(dtypes: Mapping[torch.dtype, torch.dtype], **how: Any) -> tuple[Recording, Arguments]:
            self._show("running the model")
            given = fresh(self._arguments, subject.device, dtypes)
            return subject.recorded(given, self._survey.outputs, self._padding, self._seed, **how), given

        casts: Mapping[torch.dtype, torch.dtype] = {}
        own = recorded(casts, sizes=sizes)
        if (
            own[0].crash
            and subject.dtype
            and (found := recorded(cast := dict.fromkeys((*AS_FLOAT32, torch.float32), subject.dtype), sizes=sizes))[
                0
            ].crash
            is None
        ):
            own, casts = found, cast
            self._report.notes.append(f"The model's inputs were cast to {format_name(subject.dtype)}.")
        widened = []
        if own[0].crash is None and (own[0].autocast or own[0].stored_in) in HALVES:
            with plain_modes():
                recording, given = recorded(dict.fromkeys(HALVES, torch.float32), sizes=sizes or (), widens=True)
            widened = self._in_float32(recording, given)
        runs = [self._judged(*own), *widened]
        runs += self._dropout_in_eval_mode(subject, runs[0])
        if subject.compiled and not any(each.is_error for run in runs for each in run.results):
            runs.append(self._judged(*recorded(casts, as_compiled=True), is_compiled=True))
            self._report.notes.append(
                "Compiled modules were judged layer by layer without the compiler, and then as wholes."
            )
        return runs

    def _dropout_in_eval_mode(self, subject: Subject, own: Run) -> list[Run]:
        """All other runs have it turned off, which would hide that."""
        if subject.module.training or self.original.module.training or not subject.owner.has_dropout:
            return []
        ours, theirs = (Subject(each.module, keeps_dropout=True) for each in (subject, self.original))
        if (found := ours.first_random(own.arguments)) is None or theirs.first_random(self._arguments) is not None:
            return []
        recording, place, by = found
        mismatch = Mismatch(Kind.UNREPEATABLE, place.seen_from(by.layer), _DROPS_OUT)
        result = Result(place, by, judgement=Judgement(0.0, 0.0, mismatch, 1.0))
        return [Run(own.dtype, recording, own.arguments, None, [result], subject=ours)]

    def _in_float32(self, recording: Recording, arguments: Arguments) -> list[Run]:
        if recording.crash is not None:
            why = crash(recording.crash.error, Kind.CRASH).mismatches[0].detail
            self._report.not_tested.append(
                f"float32, which shows far smaller faults, but in which the model raises {why}"
            )
            return []
        run = self._judged(recording, arguments)
        recording.narrow |= run.inquiry.steps.with_tables_of_their_own() if run.inquiry else set()
        if recording.narrow:
            run.results = [x for x in run.results if not self._is_narrow(x, recording)]
            names = dict.fromkeys(title_of(self._report.pattern_of(each)) for each in sorted(recording.narrow))
            self._report.not_tested.append(f"float32 in {listed(names)}, where the model keeps to a half type")
        return [run]

    def _is_narrow(self, result: Result, recording: Recording) -> bool:
        """A narrow module that the original lacks counts for the one that holds it."""
        layer = result.by.layer
        unpaired = (each for each in recording.narrow if each not in self.original.layers)
        return layer in recording.narrow or layer not in recording.layers or any(x.startswith(layer) for x in unpaired)

    def of_port(self, function: Callable[..., Any]) -> list[Run]:
        host = ARRAYS.mapped(self._arguments, "", lambda _, x: to_numpy(x) if isinstance(x, torch.Tensor) else x)
        self._show("running the port")
        ports = (hooks.port(function, host, self._sizes([ROOT.layer])) for hooks in loaded_hooks())
        if (port := next(filter(None, ports), None)) is None:
            raise UsageError(f"{origin_of(function)} is no torch module, and jax isn't loaded. Give the module itself.")
        self._report.not_tested.append("gradients: of a port to another framework, only the forward pass is judged")
        if port.values is None:
            self._report.not_tested.append("the layers one by one, since jax can't trace the port")
        runs = [] if port.stepped is None else [self._judged(self._of_port(port, port.stepped), self._arguments)]
        if not any(each.is_error for run in runs for each in run.results):
            whole = replace(self._of_port(port, port.outputs), layers=self.original.layers, intermediates=[])
            runs.append(self._judged(whole, self._arguments, is_compiled=bool(runs)))
        return runs

    def _of_port(self, port: Port, outputs: Mapping[str, Array]) -> Recording:
        values, ends = list(map(to_torch, port.values or ())), {name: to_torch(x) for name, x in outputs.items()}
        dtypes = {each.dtype for each in (*values, *ends.values())}
        dtype = next((each for each in HALVES if each in dtypes), main_dtype(ends.values()) or torch.float32)
        recording = Recording([ROOT.layer], dtype, self.original.device)
        recording.intermediates = [Recorded(each, floor_of(dtype)) for each in values]
        recording.places = {Place(ROOT, Side.OUTPUT, name): Recorded(x, floor_of(dtype)) for name, x in ends.items()}
        recording.outputs = by_name(ends, self._survey.outputs, is_root=True)
        return recording

    def left_out(self, run: Run, subject: Subject | None) -> Iterator[str]:
        recording, inquiry = run.recording, run.inquiry
        if inquiry is None:
            return
        if lacking := [f"output{name}" for name in self._survey.outputs if name not in recording.outputs]:
            yield f"the original's {listed(lacking)}, which the model doesn't return"
        if unmatched := dict.fromkeys(self._report.pattern_of(each.call.layer) for each in inquiry.never_produced):
            yield f"{listed(unmatched)} on their own: the model has no such output, so what follows them was judged"
        if narrow := sorted(inquiry.steps.in_float32):
            yield f"the rounding of {listed(narrow)} in the original, which can't run in float64"
        if recording.why_no_backward:
            yield f"gradients: {recording.why_no_backward}"
        elif subject is not None:
            twins = {each.recorded for each in inquiry.steps.twins.values()}
            alone = (
                name
                for name, x in recording.parameters.items()
                if x.is_in_graph and not twins & {x, recording.shares[name]}
            )
            if names := dict.fromkeys(map(self._report.pattern_of, alone)):
                yield f"the gradients of {listed(names)}, whose values are not those of one parameter of the original"


def _faults(runs: list[Run], pattern_of: Callable[[str], str]) -> Iterator[tuple[Run, Result, list[str]]]:
    """The earliest first, each with the later layers that fail alike."""
    failing = [(run, each) for run in runs for each in run.results if each.mismatch is not None]
    failing.sort(key=lambda pair: (not pair[1].is_error, pair[1].place.is_gradient, pair[1].position))
    groups: dict[tuple[str, str | None], list[tuple[Run, Result]]] = {}
    for run, each in failing:
        groups.setdefault((pattern_of(each.by.layer), each.excuse), []).append((run, each))
    for (run, first), *others in groups.values():
        yield run, first, list(dict.fromkeys(x.by.layer for _, x in others if x.by.layer != first.by.layer))


def _has_evidence(runs: list[Run]) -> bool:
    """Some run has told each output from noise, and some result of the forward pass to within 10%."""
    finest: dict[Place, float] = {}
    for each in (each for run in runs for each in run.results if not each.place.is_gradient):
        finest[each.place] = min(finest.get(each.place, 1.0), each.judgement.resolution)
    is_swamped = any(resolution == 1 for place, resolution in finest.items() if place[:2] == (ROOT, Side.OUTPUT))
    return not is_swamped and min(finest.values(), default=1.0) <= COARSEST


def compare(model: Any, like: torch.nn.Module, arguments: Arguments, ignore: Any, seed: int) -> ModelReport:
    subject = Subject(model) if isinstance(model, torch.nn.Module) else None
    report = ModelReport(f"{type(model).__name__ if subject else origin_of(model)} as {type(like).__name__}")
    with status_line() as show, random_state_kept(), with_autograd():
        comparison = _Comparison(like, arguments, ignore, seed, report, lambda text: show(f"{report.subject}: {text}"))
        runs = comparison.of_module(subject) if subject else comparison.of_port(model)
        for run, result, alike in _faults(runs, report.pattern_of):
            write_up = WriteUp(run.subject or subject, comparison.original)
            if result.is_error and len(report.findings) < _MOST_FINDINGS:
                report.findings.append(write_up.finding(run, result, alike))
            elif not result.is_error and all(each.excuse != result.excuse for each in report.warnings):
                report.warnings.append(write_up.finding(run, result, alike))
    for run in runs:
        called = dict.fromkeys(each.layer for each in run.inquiry.steps.calls) if run.inquiry else {}
        report.add_run(run.dtype, [] if run.is_compiled else list(called), run.results, is_compiled=run.is_compiled)
    if comparison.original.owner.has_dropout or (subject and subject.owner.has_dropout):
        report.notes.append("Dropout was turned off in both models.")
    if runs[0].dtype == "float64":
        report.notes.append("float64 was held to the standard of float32.")
    report.not_tested[:0] = comparison.left_out(runs[0], subject)
    if not report.findings and not _has_evidence(runs):
        report.problems.append("rounding swamps the original's output, or it is not finite. Try other inputs.")
    return report
