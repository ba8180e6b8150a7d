"""`traced`: calls a jax function as it is, checks its outputs, and replays it op by op only when there is a reason."""

import re
import traceback
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffcheck.tracing.blame import harmful
from diffcheck.tracing.call import Call, Operand, Site, calling_site, is_users
from diffcheck.tracing.checks import Catcher, run_in_callback
from diffcheck.tracing.measure import Kind, kinds_in
from diffcheck.tracing.names import FROM_OUTSIDE, op_name
from diffcheck.tracing.results import Results
from diffcheck.tracing.tracer import Tracer, activated, active, running

from . import JaxHooks
from .check import call_back_if_spoilt, is_inexact, spoilt_leaves
from .replay import Replay, Value, device_of
from .sites import Place
from .state import Arguments, Named, loss_scale_in, named_leaves
from .unwatched import note_checked

_ONLY_WHEN_COMPILED = "an output (which is finite when replayed op by op, so look to the compiler or a side effect)"
_NOT_REPLAYED = "an output (of a function that can't be staged again, so the origin is jax's first guess)"
_NOT_REPEATED = "an output or a state (to find the origin, pass all state as arguments, in arrays or nnx modules)"

Program = tuple[Any, list[Value]]  # a jaxpr, and its inputs


class Traced(Results):
    def __init__(self, function: Callable[..., Any], tracer: Tracer, joins_block: bool) -> None:
        update_wrapper(self, function, updated=())
        super().__init__(tracer)
        self._function, self._joins_block = function, joins_block
        self._donates = True  # until a call shows otherwise
        self._harmless: set[tuple[int, Kind]] = set()  # outputs that a replay has shown to hold a mask
        self._tells_of_skips = False

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer = active.tracer if self._joins_block and active.tracer else self._tracer
        arguments = Arguments(self._function, (args, kwargs), copies=self._donates and tracer.watches)
        with activated(None), running(tracer), Catcher(None) as catcher:
            result = self._function(*args, **kwargs)
            JaxHooks().wait_for_callbacks()
        outputs = named_leaves(result) + arguments.updates()
        note_checked([leaf for _, leaf in outputs])
        if any(isinstance(leaf, jax.core.Tracer) for _, leaf in outputs):
            self._check_when_run(tracer, arguments, outputs)
            return result
        self._donates = arguments.were_donated
        is_stuck = tracer.watches and self._follow_scaler(tracer, arguments, result)
        stage, site = partial(self._stage, arguments), calling_site("forward")
        self._check(tracer, stage, outputs, site, catcher.failed_check, arguments, must_replay=is_stuck)
        if tracer is self._tracer:
            self._warn_if_idle()
        return result

    def _follow_scaler(self, tracer: Tracer, arguments: Arguments, result: Any) -> bool:
        """Whether a step was skipped that a lower scale won't save. Its outputs may well be finite."""
        if (new := loss_scale_in(result)) is None or (old := loss_scale_in(arguments.as_before())) is None:
            return False
        scale = float(np.max(old.scale))  # under pmap, each device has one
        if np.any(new.fin_steps) or np.max(new.scale) > scale:
            tracer.scaler.note_step()
            return False
        if np.max(new.scale) == scale and new.backoff_factor < 1 and scale > (new.minimum_scale or 0):
            return False  # it was only passed through
        tracer.scaler.note_skip(scale)
        if tracer is self._tracer and not self._tells_of_skips:  # only when there is no further call is it known
            self._tells_of_skips = True
            weakref.finalize(self, tracer.warn_of_skipped_steps)
        return tracer.scaler.is_stuck or scale <= 1

    def _stage(self, arguments: Arguments) -> Program | None:
        """None if the function can't be replayed: it needs concrete values, or its inputs are gone or mutable."""
        leaves = arguments.kept
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]
        are_gone = any(
            isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted() for x in leaves
        )
        if are_gone or not arguments.can_repeat:
            return None

        def of_arrays(*arrays: Any) -> list[Any]:  # whatever is not an array stays a Python value, as if static
            filled = dict(enumerate(leaves)) | dict(zip(positions, arrays, strict=True))
            args, kwargs = given = jax.tree.unflatten(arguments.structure, filled.values())
            results, after = jax.tree.leaves(self._function(*args, **kwargs)), jax.tree.leaves(given)
            return [x if is_inexact(x) else 0 for x in (*results, *(after[at] for at in arguments.changed))]

        try:
            with activated(None), Catcher(None):
                jaxpr = jax.make_jaxpr(of_arrays)(*(leaves[i] for i in positions))
        except Exception:  # it has just run on these values, so it can't do without them
            return None
        if any(isinstance(each, jax.Ref) for each in jaxpr.consts):
            return None
        names = arguments.names(arguments.as_before())
        return jaxpr, [Value(jnp.asarray(leaves[i]), name=names.get(id(leaves[i]))) for i in positions]

    def _check_when_run(self, tracer: Tracer, arguments: Arguments, outputs: Named) -> None:
        """The caller is itself being transformed, so there are no values yet."""
        if any(type(leaf).__name__ in ("JVPTracer", "LinearizeTracer") for _, leaf in outputs):
            warnings.warn("grad(traced(f)) sees only the forward pass. Write traced(grad(f)).", stacklevel=3)
        jaxpr, inputs = self._stage(arguments) or (None, [])
        names, site = [name for name, _ in outputs], calling_site("forward")
        input_names = [each.name for each in inputs]
        leaves = [leaf if is_inexact(leaf) else 0 for _, leaf in outputs]

        def check(constants: list[Any], arrays: list[Any], results: list[Any]) -> None:
            values = [Value(array, name=name) for array, name in zip(arrays, input_names, strict=True)]
            program = (jaxpr.replace(consts=constants), values) if jaxpr else None
            run_in_callback(lambda: self._check(tracer, lambda: program, list(zip(names, results, strict=True)), site))

        passed = (list(jaxpr.consts) if jaxpr else [], [each.array for each in inputs], leaves)
        if tracer.settings.level or tracer.settings.immediate:
            jax.debug.callback(check, *passed)
        else:
            tracer.note_check()
            call_back_if_spoilt(leaves, check, *passed)

    def _check(
        self,
        tracer: Tracer,
        stage: Callable[[], Program | None],
        outputs: Named,
        site: Site,
        failed_check: Callable[[], None] | None = None,
        arguments: Arguments | None = None,
        *,
        must_replay: bool = False,
    ) -> None:
        try:
            spoilt = spoilt_leaves([leaf for _, leaf in outputs]) if tracer.watches else set()
            replayed = None
            wants_all = tracer.settings.level or tracer.settings.immediate
            if tracer.watches and (wants_all or must_replay or failed_check or spoilt - self._harmless):
                findings, replay, program = tracer.findings, Replay(tracer), stage()
                replayed = replay.run(*program, Place(call=(site.file, site.line))) if program else None
                if failed_check and tracer.findings == findings:  # the replay didn't come upon it
                    with activated(tracer):
                        failed_check()
                for position, (name, leaf) in enumerate(outputs):
                    if not any((position, kind) in spoilt for kind in Kind):
                        if tracer.settings.level == 3 and is_inexact(leaf):
                            read = Operand(None, sources=replayed[position].sources if replayed else ())
                            call = Call("output", site, [read], device=device_of(leaf))
                            tracer.arrive("an output", call, np.asarray(leaf), name or None, {})
                    elif replayed:
                        self._blame_output(tracer, replay, replayed[position], position, name, leaf, site)
                    else:
                        self._guess_origin(tracer, arguments, position, name, leaf, site)
            if tracer.watches and not tracer.has_filtered and any(is_inexact(leaf) for _, leaf in outputs):
                tracer.note_check()
            if replayed is not None and tracer is self._tracer:
                tracer.warn_of_idle_filters()
            tracer.close(is_finished=tracer is self._tracer)  # a block's log ends with the block
        finally:
            tracer.close()
            if tracer.counts_steps:
                tracer.next_step()

    def _blame_output(
        self, tracer: Tracer, replay: Replay, value: Value, position: int, name: str, leaf: Any, site: Site
    ) -> None:
        array, call = np.asarray(leaf), Call("output", site, device=device_of(leaf))
        known = replay.taint_of(value, site)
        if not known:
            taint = tracer.taint_of(array, {}, replace(call, op=FROM_OUTSIDE), name or None)
            tracer.arrive(_ONLY_WHEN_COMPILED, call, array, name or None, taint)
        elif taint := harmful(known):
            if value.is_applied or not all(map(tracer.scaler.handles, taint.values())):
                tracer.arrive("an output", call, array, name or None, taint)
        else:
            self._harmless |= {(position, kind) for kind in known}

    def _guess_origin(
        self, tracer: Tracer, arguments: Arguments | None, position: int, name: str, leaf: Any, site: Site
    ) -> None:
        """Without a replay there is only jax's own switch, which stops at the first such value, harmless or not."""
        array, origin = np.asarray(leaf), Call(FROM_OUTSIDE, site, device=device_of(leaf))
        kinds = kinds_in(array)
        if kinds == [Kind.MINUS_INF] and array.ndim:
            self._harmless.add((position, Kind.MINUS_INF))
            return
        try:
            if arguments and arguments.can_repeat and not self._donates:
                args, kwargs = arguments.as_before()
                with activated(None), Catcher(None), jax.debug_nans(True), jax.debug_infs(Kind.NAN not in kinds):
                    self._function(*args, **kwargs)
        except FloatingPointError as error:
            op = re.search(r"encountered in (?:jit\()?(\w+)", str(error))
            frame = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)][-1:]
            if op and frame:
                origin = replace(origin, op=op_name(op[1]), site=Site("forward", frame[0].filename, frame[0].lineno))
        taint = tracer.taint_of(array, {}, origin, name or None)
        what = _NOT_REPEATED if arguments and not arguments.can_repeat else _NOT_REPLAYED
        tracer.arrive(what, replace(origin, op="output", site=site), array, name or None, taint)
