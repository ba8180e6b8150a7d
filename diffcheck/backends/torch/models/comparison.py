"""`check_model` for a torch original: from the runs to the report."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from diffcheck.backends.torch.modes import with_autograd
from diffcheck.backends.torch.randomness import random_state_kept
from diffcheck.checking.example.call import Arguments
from diffcheck.checking.example.pairing import listed
from diffcheck.checking.progress import status_line
from diffcheck.checking.signature import origin_of
from diffcheck.models.places import ROOT, Place, Result, Side
from diffcheck.models.report import ModelReport
from diffcheck.search.accuracy.resolution import COARSEST

from .runs import Runs
from .sides import Subject
from .taps import Tensors
from .write_up import Run, WriteUp

_MOST_FINDINGS = 8


def _left_out(run: Run, outputs: Tensors, pattern_of: Callable[[str], str], subject: Subject | None) -> Iterator[str]:
    recording, inquiry = run.recording, run.inquiry
    if inquiry is None:
        return
    if lacking := [f"output{name}" for name in outputs if name not in recording.outputs]:
        yield f"the original's {listed(lacking)}, which the model doesn't return"
    if unmatched := dict.fromkeys(pattern_of(each.call.layer) for each in inquiry.never_produced):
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
        if names := dict.fromkeys(map(pattern_of, alone)):
            yield f"the gradients of {listed(names)}, whose values are not those of one parameter of the original"


def _faults(runs: list[Run], pattern_of: Callable[[str], str]) -> Iterator[tuple[Run, Result, list[str]]]:
    """The earliest first, each with the later layers that fail alike."""
    failing = [(run, each) for run in runs for each in run.results if each.mismatch is not None]
    failing.sort(key=lambda pair: (not pair[1].is_error, pair[1].place.is_gradient, pair[1].position))
    groups: dict[tuple[str, str | None], list[tuple[Run, Result]]] = {}
    wrong = {each.by.layer for _, each in failing if each.is_error}
    for run, each in (pair for pair in failing if pair[1].is_error or pair[1].by.layer not in wrong):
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
        runner = Runs(like, arguments, ignore, seed, report, lambda text: show(f"{report.subject}: {text}"))
        runs = runner.of_module(subject) if subject else runner.of_port(model)
        for run, result, alike in _faults(runs, report.pattern_of):
            write_up = WriteUp(run.subject or subject, runner.original)
            if result.is_error and len(report.findings) < _MOST_FINDINGS:
                report.findings.append(write_up.finding(run, result, alike))
            elif not result.is_error and all(each.excuse != result.excuse for each in report.warnings):
                report.warnings.append(write_up.finding(run, result, alike))
    for run in runs:
        called = dict.fromkeys(each.layer for each in run.inquiry.steps.calls) if run.inquiry else {}
        report.add_run(run.dtype, [] if run.is_compiled else list(called), run.results, is_compiled=run.is_compiled)
    if runner.original.owner.has_dropout or (subject and subject.owner.has_dropout):
        report.notes.append("Dropout was turned off in both models.")
    if runs[0].inquiry and (merged := dict.fromkeys(map(report.pattern_of, runs[0].inquiry.judged_with_parents()))):
        report.notes.append(f"Judged with their parents, which call them otherwise or not at all: {listed(merged)}.")
    if runs[0].dtype == "float64":
        report.notes.append("float64 was held to the standard of float32.")
    report.not_tested[:0] = _left_out(runs[0], runner.survey.outputs, report.pattern_of, subject)
    if not report.findings and not _has_evidence(runs):
        report.problems.append("rounding swamps the original's output, or it is not finite. Try other inputs.")
    return report
