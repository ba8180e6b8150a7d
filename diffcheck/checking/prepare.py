"""From a user's arguments to a search: the op within its limits, the subject, and the framework's own op."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from diffcheck.core.backend import Backend
from diffcheck.core.case import Case, Outcome
from diffcheck.core.protocols import Budget
from diffcheck.core.route import EAGER, TANGENT_DTYPES, Route
from diffcheck.core.verdict import BACKWARD_TWICE, required
from diffcheck.errors import UsageError, require_known
from diffcheck.findings.deviation import Deviation, deviations_for
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import Jump
from diffcheck.ops import find_op
from diffcheck.ops.declaration import Op
from diffcheck.optim import is_optimizer
from diffcheck.oracle.blocks import is_large
from diffcheck.oracle.judge import Trial
from diffcheck.running.gpu_errors import ContextLost, context, is_out_of_memory
from diffcheck.running.isolation import UNASKED_TIMEOUT, Hang, Isolated
from diffcheck.running.registry import (
    find_backend,
    frameworks,
    native_backend,
    own_subject,
    require_available,
)
from diffcheck.running.subject import Callee, Subject
from diffcheck.search.calls.generate import ordinary_case
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.search.calls.source import CallSource
from diffcheck.search.explore import Search
from diffcheck.strategies.formats import FORMATS, format_name

from .interpreter import WRONG_IN_BFLOAT16, is_interpreted
from .libraries import backends_seen_by, no_backend_for, unknown_array_seen_by
from .limits import Limits, as_list, exemptions, in_place_names, restricted, those_that_hold, untested
from .signature import expected_call, fit, origin_of
from .spec import Spec, with_reference, without_reference

DEFAULT_DTYPES = ("float32", "bfloat16", "float16")
_PROBES = 20
_NO_REFERENCE = "With no reference, gradients were checked by finite differences of the function's own forward."
FORWARD_REFERENCE = "The reference has no backward, so gradients were checked by its finite differences in float64."


@dataclass(frozen=True)
class Request:
    """The arguments of `check` that say what is under test."""

    fn: Any
    like: Any  # an op's name, a Spec, or a reference
    framework: str | None = None
    dtypes: Any = None
    device: str | None = None
    backward: Callable[..., Any] | None = None
    limits: Limits = field(default_factory=Limits)
    precision: str | Iterable[str] = "strict"
    strict: bool = False
    timeout: float | None = None  # of one call, in a process of its own; None runs it in this one
    path: str | None = None
    require: str | Iterable[str] = ()
    inputs: Any = None


@dataclass(frozen=True)
class Prepared:
    """A user's function or optimizer, ready to be checked."""

    search: Search
    dtypes: Sequence[str]
    not_tested: list[str]
    notes: list[str]
    problems: list[str] = field(default_factory=list)  # why it can be no pass
    refusals: Counter[str] = field(default_factory=Counter)  # that were met before the search
    share: float = 1.0  # of the examples that are asked for
    examples: int | None = None  # all that it has, where the user gave them


def chosen_dtypes(given: Any, like: str | Spec, route: Route = EAGER) -> list[str]:
    if given is None:  # finite differences of a half-precision function decide nothing
        is_measured = route.has_tangents or (isinstance(like, Spec) and like.reference is None)
        return ["float32"] if is_measured else list(DEFAULT_DTYPES)
    names = given.replace(",", " ").split() if isinstance(given, str) else map(format_name, as_list(given, type))
    if not (dtypes := [require_known("dtype", name, FORMATS) for name in dict.fromkeys(names)]):
        raise UsageError(f"dtypes is empty. Give some of {', '.join(FORMATS)}, or None.")
    if route.has_tangents and not set(dtypes) <= set(TANGENT_DTYPES):
        raise UsageError(f"The path {route.name} is judged by finite differences. Give {' or '.join(TANGENT_DTYPES)}.")
    return dtypes


def _frameworks(request: Request) -> list[Backend]:
    """The frameworks that the function may be written in, the likeliest first."""
    native = find_backend(native_backend(request.device or "cpu"))
    if request.framework is not None:
        named = find_backend(request.framework, "framework")
        if request.backward is not None and not named.native_on:
            raise UsageError(
                f"backward= is for NumPy and CuPy. In {named.name}, attach the rule to the function itself."
            )
        return [named]
    if request.backward is not None:
        return [native]
    loaded = [each for each in frameworks() if each.is_loaded]
    # A plug-in comes first only for a function that names its framework before any other.
    ordered = [each for each in backends_seen_by(request.fn)[:1] if each.is_plugin]
    ordered += [*(each for each in loaded if not each.is_plugin), native, *loaded, *frameworks()]
    able = [each for each in dict.fromkeys(ordered) if request.device is None or each.takes_device(request.device)]
    likely = [each for each in able if each.is_installed] or able[:1]
    with_the_path = [each for each in likely if request.path in (None, *(route.name for route in each.routes))]
    return with_the_path or likely


def equipped(subject: Subject, precision: Precision, timeout: float | None) -> Subject:
    """The subject with its precision set, and in a process of its own if that is asked for or the only way left."""
    subject.tf32 = precision.tf32
    if timeout is None and subject.device != "cpu" and context.is_lost:
        timeout = UNASKED_TIMEOUT
    return subject if timeout is None else Isolated.around(subject, timeout)


def probe(subject: Subject, case: Case) -> Outcome | Exception:
    """A first run. What it does to a GPU is left for the search to meet and report."""
    try:
        return Trial(subject, case).first
    except ContextLost as error:
        subject.pending = error
        return error.error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return error


def _baseline(op: Op, subject: Subject) -> Subject | None:
    device = "cpu" if context.is_lost else subject.device
    backend = native_backend(device) if find_backend(subject.backend).native_on else subject.backend
    return own_subject(op, backend, device, subject.route.name)


def reference_as_baseline(backend: Backend, reference: Callee, subject: Subject) -> Subject:
    """The reference as its author would run it: in its own framework, and in the case's dtype."""
    callee = replace(reference, origin=None, in_place=subject.callee.in_place)
    route = next((each for each in backend.routes if each.derivative == subject.route.derivative), backend.route())
    return backend.subject(
        callee, subject.device if backend.name == subject.backend and not context.is_lost else "cpu", route
    )


@dataclass(frozen=True)
class _Standard:
    """What a function is held to."""

    op: Op  # within the limits
    baseline: Subject | None = None  # what a failure may be shared with
    notes: list[str] = field(default_factory=list)  # how the allowance comes about
    not_tested: list[str] = field(default_factory=list)


def _standard(request: Request, subject: Subject, dtypes: list[str], named: Iterable[str], limits: Limits) -> _Standard:
    like = request.like
    if not isinstance(like, Spec):
        declared = find_op(like)
        op = replace(declared, domain=restricted(declared.domain, limits, list(named), dtypes))
        return _Standard(op, _baseline(declared, subject))
    domain = restricted(like.domain, limits, list(named), dtypes)
    if like.reference is None:
        return _Standard(without_reference(like, domain, subject, dtypes), notes=[_NO_REFERENCE])
    referenced = with_reference(like, domain, subject.backend, dtypes)
    baseline = reference_as_baseline(referenced.backend, referenced.callee, subject)
    return _Standard(referenced.op, baseline, referenced.notes, referenced.not_tested)


def _has_backward(source: CallSource, dtype: str, probed: Outcome | Exception) -> bool:
    """Whether a NumPy or CuPy function returns one. If it raised, other cases may tell."""
    for draw in itertools.islice(source.draws(dtype, Budget(_PROBES)), _PROBES):
        if isinstance(probed, Outcome | Hang) or source.subject.pending is not None:
            break
        probed = probe(source.subject, draw.case)
    return not isinstance(probed, Outcome) or probed.has_backward


def _both_have_a_backward(op: Op, reference: Subject, probed: Outcome | Exception) -> bool:
    """Few quantisers do. Finite differences can stand in only for that of a NumPy reference."""
    results = probed.results.items() if isinstance(probed, Outcome) else ()
    is_ours_missing = isinstance(probed, Outcome) and all(x is None for slot, x in results if slot.is_gradient)
    return not is_ours_missing and (op.knows == "gradients" or find_backend(reference.backend).native_on is not None)


def _fit_backward(backward: Any, op: Op, options: Iterable[str], outputs: int) -> None:
    if missing := set(options) - set(fit(backward, op.name, op.domain, "backward", outputs).options):
        raise UsageError(f"The backward must name the forward's options too: {', '.join(sorted(missing))}.")


def beyond(dtypes: Sequence[str], precision: Precision) -> list[str]:
    """What these leave out of any check."""
    others = [each for each in FORMATS if each not in dtypes]
    left_out = [f"dtypes {', '.join(others)}"] if others else []
    return left_out + [f"accuracy beyond the {name} model" for name in precision.names]


def require_judgeable(op: Op, route: Route, limits: Limits, require: Sequence[str]) -> None:
    if route.has_tangents and (op.knows != "gradients" or limits.forward_only):
        raise UsageError(f"The path {route.name} needs an op with gradients: of the catalogue, or with a reference.")
    if require and (op.knows == "shapes" or route.has_tangents):
        raise UsageError(f"require={list(require)} needs a reference, and a path that takes plain gradients.")
    if BACKWARD_TWICE in require and (limits.forward_only or limits.in_place):
        raise UsageError(
            f"{BACKWARD_TWICE} can't be judged without a backward, or with in_place. Require it only without."
        )


def left_unknown(op: Op, route: Route, limits: Limits, dtypes: Sequence[str], precision: Precision) -> list[str]:
    unknown = {
        "the output's values, for want of a reference": op.knows == "shapes",
        "accuracy as a whole": op.knows == "shapes" or route.has_tangents,
        "gradients at extreme scales": op.knows != "gradients" and not limits.forward_only,
    }
    return [*beyond(dtypes, precision), *those_that_hold(unknown)]


def _in_framework(request: Request, backend: Backend) -> tuple[Prepared, bool]:
    """The check in one framework, and whether the function seems to be written in that one."""
    like, device = request.like, request.device or backend.native_on or "cpu"
    route = require_available(backend.name, device, request.path).route(request.path)
    declared = like if isinstance(like, Spec) else find_op(like)
    dtypes, fitted = chosen_dtypes(request.dtypes, like, route), fit(request.fn, declared.name, declared.domain)
    limits = replace(request.limits, options={**fitted.bound, **request.limits.options})
    limits = limits if backend.has_gradients else replace(limits, forward_only=True)
    in_place = in_place_names(declared.domain, limits)
    callee = replace(fitted.callee, in_place=in_place, backward=request.backward)
    precision = Precision.named(as_list(request.precision, str))
    subject = equipped(backend.subject(callee, device, route), precision, request.timeout)
    standard = _standard(request, subject, dtypes, fitted.options, limits)
    op = standard.op
    if standard.baseline is not None:
        standard.baseline.tf32 = subject.tf32
    require = required(as_list(request.require, str))
    require_judgeable(op, route, limits, require)
    op = replace(op, intended=exemptions(op, limits), declared_options=declared.domain.options)
    try:
        case = ordinary_case(op, dtypes[0], gradients=not limits.forward_only and route.has_upstream)
    except UsageError:
        raise
    except (ValueError, IndexError) as error:
        raise UsageError(
            f"The limits allow no valid call of {op.name}: {error}. {expected_call(op.name, op.domain)}"
        ) from None
    if request.backward is not None and case.upstream:
        _fit_backward(request.backward, op, fitted.options, len(case.upstream))
    may_lack_backward = backend.native_on or Jump.QUANTISES in op.jumps
    # A large case's backward takes long, and the search will run it anyway.
    probed = probe(subject, case.with_upstream() if is_large(op, case) and not may_lack_backward else case)
    if isinstance(probed, TypeError) and not fitted.is_inspected and "argument" in str(probed):
        raise UsageError(
            f"{callee.origin} doesn't fit {op.name}: {str(probed).splitlines()[0]} {expected_call(op.name, op.domain)}"
        )
    known = (
        []
        if isinstance(like, Spec)
        else deviations_for(Deviation, op.name, backend.name, borrows=bool(backend.native_on))
    )
    oracle = CallOracle(op, subject, precision, request.strict, dtypes, known, standard.baseline, require=require)
    if backend.native_on and not limits.forward_only:
        limits = replace(limits, forward_only=not _has_backward(CallSource(op, subject), dtypes[0], probed))
    if Jump.QUANTISES in op.jumps and standard.baseline is not None and not limits.forward_only:
        limits = replace(limits, forward_only=not _both_have_a_backward(op, standard.baseline, probed))
    if op.knows == "outputs" and not limits.forward_only:
        standard.notes.append(FORWARD_REFERENCE)
    if limits.forward_only and op.knows == "shapes":
        raise UsageError(
            "With neither a reference nor gradients there is nothing to check. Give Spec(..., reference=)."
        )
    not_tested = [*untested(op, limits), *standard.not_tested, *left_unknown(op, route, limits, dtypes, precision)]
    if (arrays := backend.arrays()) is not None and arrays.has_parameters(request.fn):
        not_tested.append("the gradients of the module's parameters; to check those, give like= a module")
    problems: list[str] = []
    if "bfloat16" in dtypes and is_interpreted(subject, case):
        dtypes = [each for each in dtypes if each != "bfloat16"]
        (not_tested if request.dtypes is None else problems).append(WRONG_IN_BFLOAT16.rstrip("."))
    prepared = Prepared(
        Search(CallSource(op, subject, not limits.forward_only), oracle), dtypes, not_tested, standard.notes, problems
    )
    if subject.pending is not None:
        return prepared, True
    if isinstance(probed, Exception) and "numpy" not in str(probed).lower():  # a crash in the backward alone is a fault
        probed = probe(subject, case.with_upstream())
    return prepared, isinstance(probed, Outcome) or is_out_of_memory(probed)


def prepare(request: Request) -> Prepared:
    """Without a stated framework, the function's is the first in which it runs."""
    if is_optimizer(request.like):
        raise UsageError(
            f"{request.like} is an optimizer. Check one with diffcheck.check_optimizer(factory, like=...)."
        )
    candidates, first = _frameworks(request), None
    is_open = not (request.framework or request.backward or backends_seen_by(request.fn))
    if unknown := is_open and unknown_array_seen_by(request.fn):
        # Its methods may well run on torch's tensors too. But it may be a NumPy function that wraps the library.
        candidates = [each for each in candidates if each.native_on]
    for backend in candidates:
        prepared, runs = _in_framework(request, backend)
        if runs:
            return prepared
        prepared.search.oracle.subject.close()
        first = first or prepared
    if unknown:
        raise no_backend_for(unknown, f"{origin_of(request.fn)} seems to be written for")
    assert first is not None
    return first
