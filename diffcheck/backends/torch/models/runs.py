"""Runs the model in each way that can tell something, and has each run judged."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from diffcheck.backends.torch.modes import plain_modes
from diffcheck.backends.torch.subject import to_numpy, to_torch
from diffcheck.checking.example.call import Arguments
from diffcheck.checking.example.pairing import listed
from diffcheck.checking.signature import origin_of
from diffcheck.core.slot import OUTPUT
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.errors import UsageError
from diffcheck.models.api import loaded_hooks
from diffcheck.models.hooks import Port
from diffcheck.models.places import ROOT, Place, Result, Side
from diffcheck.models.report import ModelReport, title_of
from diffcheck.oracle.judge import crash, summary_with_place
from diffcheck.oracle.sampled import Judgement
from diffcheck.running.gpu_errors import is_out_of_memory
from diffcheck.strategies.formats import Array, format_name

from .footsteps import AS_FLOAT32, Footsteps
from .inquiry import inquire
from .padding import Padding
from .pairing import by_name
from .recording import Recorded, Recording, floor_of
from .sides import Model, Subject, fresh, main_dtype
from .survey import Survey, in_torch
from .taps import ARRAYS, HALVES
from .write_up import Run

_DROPS_OUT = "it draws random numbers in eval mode, as a dropout that is left on does, and the original doesn't"


class Runs:
    def __init__(
        self,
        like: torch.nn.Module,
        arguments: Arguments,
        ignore: Any,
        seed: int,
        report: ModelReport,
        show: Callable[[str], None],
    ) -> None:
        self.original, self._arguments, self._padding = Model(like), in_torch(arguments), Padding(ignore)
        self._seed, self._show, self.survey = seed, show, Survey()
        self._report, report.stacks = report, self.original.stacks
        self.survey.run(self.original, self._arguments)
        self._padding.require_fitting(list(self.survey.shapes.values()))
        self._released: Collection[Place] = ()

    def _sizes(self, layers: Collection[str]) -> set[int]:
        """Of the outputs that have to be found by their values."""
        places = self.survey.shapes.items()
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
            failure = summary_with_place(error)
            if not recording.has_backward:
                raise UsageError(
                    f"The original crashes on the model's intermediate values: {failure}. Write it with torch's plain "
                    "ops, or check the parts of the two models one by one."
                ) from error
            recording.has_backward, recording.why_no_backward = False, f"the original raises {failure}"
            return self._judged(recording, arguments, is_compiled=is_compiled)
        recording.forget_parameter_gradients()
        self._released = {*self._released, *inquiry.released}
        return Run(dtype, recording, arguments, inquiry, inquiry.results, is_compiled)

    def _stopped(self, recording: Recording) -> Result | None:
        """A crash, or outputs that can't be the original's."""
        if (stop := recording.crash) is not None:
            mismatch, call = crash(stop.error, Kind.CRASH).mismatches[0], stop.call
            place = Place(call, Side.OUTPUT, "", stop.is_backward)
            return Result(place, call, judgement=Judgement(0.0, 0.0, mismatch, 1.0))
        expected, ours = next(iter(self.survey.outputs.values())), recording.returned
        if not ours:
            raise UsageError("The model returns no array. Have it return what the original does.")
        wrong = next((name for name in self.survey.outputs if name in ours and name not in recording.outputs), None)
        if wrong is None and recording.outputs:
            return None
        leaf = next(iter(ours)) if wrong is None else wrong
        shapes = f"got {list(ours[leaf].shape)}, expected {list(self.survey.outputs.get(leaf, expected).shape)}"
        mismatch = Mismatch(Kind.SHAPE, OUTPUT._replace(name=f"output{leaf}"), shapes)
        return Result(Place(ROOT, Side.OUTPUT, leaf), ROOT, judgement=Judgement(0.0, 0.0, mismatch, 1.0))

    def of_module(self, subject: Subject) -> list[Run]:
        """Its own dtype comes first among them, but float32 is judged first: it can tell a rewrite from a fault."""
        sizes = self._sizes(subject.layers) or None

        def recorded(dtypes: Mapping[torch.dtype, torch.dtype], **how: Any) -> tuple[Recording, Arguments]:
            self._show("running the model")
            given = fresh(self._arguments, subject.device, dtypes)
            return subject.recorded(given, self.survey.outputs, self._padding, self._seed, **how), given

        casts: Mapping[torch.dtype, torch.dtype] = {}
        own = recorded(casts, sizes=sizes)
        if own[0].crash and subject.dtype:
            to_its_own = dict.fromkeys((*AS_FLOAT32, torch.float32), subject.dtype)
            if (retried := recorded(to_its_own, sizes=sizes))[0].crash is None:
                own, casts = retried, to_its_own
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
            why = summary_with_place(recording.crash.error)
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
        recording.outputs = by_name(ends, self.survey.outputs, is_root=True)
        return recording
