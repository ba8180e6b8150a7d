"""Turns the results that fail into findings, each with its layer's real inputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from diffcheck.backends.torch.subject import to_numpy
from diffcheck.checking.example.call import Arguments
from diffcheck.checking.example.pairing import listed
from diffcheck.core.case import Case
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.models.finding import LayerFinding
from diffcheck.models.places import ROOT, Call, Place, Result, Side, below
from diffcheck.models.report import title_of
from diffcheck.native.precision import STRICT
from diffcheck.oracle.sampled import as_a_bound, plain_bias
from diffcheck.strategies.formats import STORED, format_name

from .inquiry import Inquiry
from .matching import unchanged
from .recording import Recording
from .repro import LayerScript
from .sides import Model, Subject
from .taps import is_plain


@dataclass
class Run:
    """One run of the model, judged."""

    dtype: str
    recording: Recording
    arguments: Arguments  # as the model got them
    inquiry: Inquiry | None  # None after a crash
    results: list[Result]
    is_compiled: bool = False
    subject: Subject | None = None  # if it ran in another way than usual


class WriteUp:
    def __init__(self, subject: Subject | None, original: Model) -> None:
        self._subject, self._original = subject, original

    def _in_the_model(self, run: Run, result: Result) -> tuple[Call, Place | None] | None:
        """The model's call to run alone, and its place that failed. None where the model has no such module."""
        if run.inquiry is None:
            return result.by, result.place if result.mismatch and result.mismatch.kind is not Kind.CRASH else None
        if self._subject is None or result.origin is not None:
            return None
        place, recording, pairs = result.place, run.recording, run.inquiry.pairs
        if place.side is Side.BUFFER:
            return result.by, place
        by_recorded = {each: at for at, each in recording.places.items()}
        twins = (x for at, x in pairs.twins.items() if at[:2] == (result.by, Side.OUTPUT))
        call = result.by if result.by.layer in recording.layers else None
        call = call or next((by_recorded[x.recorded].call for x in twins if x.recorded in by_recorded), None)
        if place.side is Side.PARAMETER:
            own = run.inquiry.steps.twins[place.leaf].recorded
            names = [name for name, x in (*recording.parameters.items(), *recording.shares.items()) if x is own]
            is_summed = len(names) > 1 or any(
                x.call.layer == (call or ROOT).layer and x.call.number for x in recording.places
            )
            is_inside = call is not None and names[0].startswith(call.layer)
            return call if call and is_inside and not is_summed else ROOT, place._replace(leaf=names[0])
        twin = pairs.twins.get(place._replace(is_gradient=False))
        found = by_recorded.get(twin.recorded) if twin else None
        if call is None or found is None:
            return None
        return call if found.call.layer.startswith(call.layer) else ROOT, found._replace(is_gradient=place.is_gradient)

    def _of_the_model(self, run: Run, result: Result, call: Call, place: Place | None) -> LayerScript:
        subject, script, earlier = self._subject, LayerScript(call.layer), dict[str, int]()
        assert subject is not None and result.mismatch is not None

        def on_entry(entered: Call, module: torch.nn.Module, arguments: Arguments, counts: Any) -> None:
            if entered == call:
                script.set_call(module, arguments)
                earlier.update(counts)

        with subject.entered(run.arguments, run.recording, on_entry):
            remedy = f"model.get_submodule({call.layer!r})" + (".float()" if run.recording.is_widened else "")
            module = None if run.is_compiled else subject.layers[call.layer]
            script.set_layer(module, remedy, has_dropout=subject.owner.has_dropout)
        is_inner = place is not None and place.side in (Side.INPUT, Side.OUTPUT) and place.call != call
        if place is not None and is_inner:
            place = place._replace(call=Call(place.call.layer, place.call.number - earlier.get(place.call.layer, 0)))
        outputs = {at.leaf: x.gradient for at, x in run.recording.places.items() if at[:2] == (call, Side.OUTPUT)}
        goes_back = result.place.is_gradient and result.mismatch.kind is not Kind.MISSING
        upstream = {leaf: x for leaf, x in outputs.items() if x is not None and goes_back}
        script.set_run(place, subject.layers[place.call.layer] if place and is_inner else None, upstream)
        script.set_verdict(result, result.mismatch, self._positions(run, result))
        return script

    def _positions(self, run: Run, result: Result) -> torch.Tensor | None:
        if run.inquiry is None or result.place.side is Side.BUFFER:
            return None
        twins, place = run.inquiry.pairs.twins, result.place._replace(is_gradient=False)
        twin = run.inquiry.steps.twins[place.leaf] if place.side is Side.PARAMETER else twins[place]
        values = twin.recorded.values
        return (
            None
            if twin.align is unchanged
            else twin.align(torch.arange(values.numel(), device="cpu").view(values.shape))
        )

    def _of_the_original(self, run: Run, result: Result) -> LayerScript:
        """The reader supplies the layer, and the original says what goes into it and must come out."""
        assert run.inquiry is not None and result.mismatch is not None
        own, script = result.origin or result, LayerScript(result.by.layer)

        def on_entry(entered: Call, module: torch.nn.Module, arguments: Arguments, counts: Any) -> None:
            if entered == own.place.call:
                script.set_call(module, arguments)

        run.inquiry.steps.enter(run.inquiry.pairs, on_entry)
        layer = title_of(own.place.call.layer)
        script.set_layer(None, f"a function that calls your port of {layer!r}, and takes and gives torch tensors")
        script.set_run(own.place._replace(is_gradient=False), None, {})
        bound = as_a_bound(own.sample) if own.sample is not None and own is not result else None
        script.set_verdict(own, bound or result.mismatch, None)
        return script

    def _diagnosis(self, run: Run, result: Result) -> Iterator[str]:
        layer, mismatch, inquiry = result.by.layer, result.mismatch, run.inquiry
        if run.is_compiled:
            yield "it is right layer by layer, and wrong only as a compiled whole, which was not looked into"
        if inquiry is None or mismatch is None:
            return
        if result.sample and not result.origin and (bias := plain_bias(result.sample)) is not None:
            yield f"{float(f'{100 * abs(bias):.2g}'):g}% too {'large' if bias > 0 else 'small'} throughout"
        if mismatch.kind is Kind.NON_FINITE and result.sample and abs(mismatch.expected) > result.sample.fmt.max:
            yield f"the right value is beyond the range of {result.sample.fmt.name}"
        if differing := [below(layer, each) for each in inquiry.steps.differing(layer)]:
            yield f"its {listed(differing)} differs from the original's"
        if layer not in run.recording.layers and not result.place.is_gradient:
            caller = next((by for at, by in inquiry.steps.makers.items() if at.call == result.by), ROOT)
            yield f"it was paired by value, so the fault may also be in what {title_of(caller.layer)} passes to it"
        ours, theirs = self._subject.layers.get(layer) if self._subject else None, self._original.layers.get(layer)
        if (
            ours is not None
            and theirs is not None
            and ours.training != theirs.training
            and any(True for _ in theirs.buffers())
        ):
            yield f"it is in {'train' if ours.training else 'eval'} mode, and the original's is not"
        if result.place.side is Side.PARAMETER:
            own = self._original.owner.parameters
            if tied := [name for name, x in own.items() if x is own[result.place.leaf] and name != result.place.leaf]:
                yield f"in the original it is tied to {listed(tied)}"
        if result.place.is_gradient:
            yield "the forward pass of this layer is right"

    def finding(self, run: Run, result: Result, alike: Sequence[str]) -> LayerFinding:
        """`alike` are the later layers that have the same fault."""
        found = self._in_the_model(run, result)
        script = self._of_the_original(run, result) if found is None else self._of_the_model(run, result, *found)
        inputs = {}
        for name, tensor in script.inputs.items():
            with suppress(TypeError):
                if is_plain(tensor) and format_name(tensor.dtype) in STORED:
                    inputs[name] = to_numpy(tensor)
        sides = (each.layers.get(result.by.layer) for each in (self._subject, self._original) if each is not None)
        kinds = list(dict.fromkeys(type(each).__name__ for each in sides if each is not None))
        assert result.mismatch is not None
        mismatch: Mismatch = replace(result.mismatch, slot=result.place.seen_from(result.by.layer))
        if result.mismatch.kind in (Kind.CRASH, Kind.SHAPE):
            mismatch = result.mismatch
        likewise = (
            [f"likewise in {len(alike)} more: {listed(alike[:3])}{', ...' if alike[3:] else ''}"] if alike else []
        )
        return LayerFinding(
            Case.of(kinds[-1], run.dtype, inputs, script.options),
            (mismatch,),
            STRICT,
            result.excuse,
            diagnosis=(*self._diagnosis(run, result), *likewise),
            layer=result.by.layer,
            result=result,
            kind_of_layer=" for ".join(kinds),
            reproduction=script,
        )
