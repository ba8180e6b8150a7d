"""From a user's arguments to a `Triage`: the op within its limits, the subject, and the framework's own op."""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffcheck.case import Case, Outcome
from diffcheck.errors import UsageError, require_known
from diffcheck.findings.fixture import Fixture
from diffcheck.findings.known_deviations import deviations_for
from diffcheck.frameworks.backends import (
    BACKENDS,
    is_installed,
    make_subject,
    native_backend,
    own_subject,
    require_available,
)
from diffcheck.frameworks.gpu_errors import ContextLost, context, is_out_of_memory
from diffcheck.frameworks.isolation import Isolated
from diffcheck.frameworks.paths import FORWARD, PATH_NAMES, PATHS, TANGENT_DTYPES, TANGENT_PATHS
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import Precision
from diffcheck.ops import find_op
from diffcheck.ops.declaration import Op
from diffcheck.optim import is_optimizer
from diffcheck.oracle.judge import Trial
from diffcheck.search.explore import Budget, OpSearch
from diffcheck.search.generate import ordinary_case
from diffcheck.search.replay import Replayed, replay_case, validated
from diffcheck.search.triage import Triage
from diffcheck.strategies.formats import FORMATS, format_name

from .limits import Limits, admits, as_list, exemptions, in_place_names, restricted, untested
from .signature import expected_call, fit
from .spec import Referenced, Spec, with_reference, without_reference

DEFAULT_DTYPES = ("float32", "bfloat16", "float16")
_UNASKED_TIMEOUT = 600.0
_PROBES = 20
_NO_REFERENCE = "With no reference, gradients were checked by finite differences of the function's own forward."
_FORWARD_REFERENCE = "The reference has no backward, so gradients were checked by its finite differences in float64."


@dataclass(frozen=True)
class Request:
    """The arguments of `check` that say what is under test."""

    fn: Any
    like: str | Spec
    framework: str | None = None
    dtypes: Any = None
    device: str | None = None
    backward: Callable[..., Any] | None = None
    limits: Limits = field(default_factory=Limits)
    precision: str | Iterable[str] = "strict"
    strict: bool = False
    timeout: float | None = None  # of one call, in a process of its own; None runs it in this one
    path: str | None = None


@dataclass(frozen=True)
class Prepared:
    triage: Triage
    gradients: bool
    not_tested: list[str]
    notes: list[str]

    @property
    def search(self) -> OpSearch:
        return OpSearch(self.triage)

    @property
    def dtypes(self) -> Sequence[str]:
        return self.triage.dtypes

    def replay(self, stored: Fixture, path: Path) -> Replayed | None:
        """None if the case lies outside the limits."""
        domain = self.triage.op.domain
        if list(stored.case.inputs) != [each.name for each in domain.inputs]:
            return None
        case = validated(self.triage.op, stored.case, path)
        if case.dtype not in self.dtypes or not admits(domain, case) or (stored.needs_backward and not self.gradients):
            return None
        return replay_case(self.triage, case if self.gradients else replace(case, upstream=()))


def chosen_dtypes(given: Any, like: str | Spec, path: str | None = None) -> list[str]:
    if given is None:  # finite differences of a half-precision function decide nothing
        is_measured = path in TANGENT_PATHS or (isinstance(like, Spec) and like.reference is None)
        return ["float32"] if is_measured else list(DEFAULT_DTYPES)
    names = given.replace(",", " ").split() if isinstance(given, str) else map(format_name, as_list(given, type))
    if not (dtypes := [require_known("dtype", name, FORMATS) for name in dict.fromkeys(names)]):
        raise UsageError(f"dtypes is empty. Give some of {', '.join(FORMATS)}, or None.")
    if path in TANGENT_PATHS and not set(dtypes) <= set(TANGENT_DTYPES):
        raise UsageError(f"The path {path} is judged by finite differences. Give {' or '.join(TANGENT_DTYPES)}.")
    return dtypes


def _frameworks(request: Request) -> list[str]:
    """The frameworks that the function may be written in, the likeliest first."""
    native = native_backend(request.device or "cpu")
    if request.framework is not None:
        named = require_known("framework", request.framework, BACKENDS)
        if request.backward is not None and named in ("torch", "jax"):
            raise UsageError(f"backward= is for NumPy and CuPy. In {named}, attach the rule to the function itself.")
        return [named]
    if request.backward is not None:
        return [native]
    loaded = [each for each in ("torch", "jax") if each in sys.modules]
    likely = [each for each in dict.fromkeys([*loaded, native, "torch", "jax"]) if each in loaded or is_installed(each)]
    return [each for each in likely if request.path in (None, *PATHS[each])] or likely


def equipped(subject: Subject, precision: Precision, timeout: float | None) -> Subject:
    """The subject with its precision set, and in a process of its own if that is asked for or the only way left."""
    subject.tf32 = precision.tf32
    if timeout is None and subject.device != "cpu" and context.is_lost:
        timeout = _UNASKED_TIMEOUT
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
    if subject.device != "cpu" and context.is_lost:
        return own_subject(op, "numpy" if subject.backend == "cupy" else subject.backend, "cpu", subject.path)
    if (baseline := own_subject(op, subject.backend, subject.device, subject.path)) is not None:
        baseline.tf32 = subject.tf32
    return baseline


def _reference_as_baseline(referenced: Referenced, subject: Subject) -> Subject:
    """The reference as its author would run it: in its own framework, and in the case's dtype."""
    is_alike = referenced.framework == subject.backend and not context.is_lost
    callee = replace(referenced.callee, origin=None, in_place=subject.callee.in_place)
    path = subject.path if subject.path in TANGENT_PATHS and subject.path in PATHS[referenced.framework] else None
    baseline = make_subject(referenced.framework, callee, subject.device if is_alike else "cpu", path)
    baseline.tf32 = subject.tf32
    return baseline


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
        return _Standard(without_reference(like, domain, subject, dtypes[0]), notes=[_NO_REFERENCE])
    referenced = with_reference(like, domain, subject.backend, dtypes[0])
    if referenced.op.knows == "outputs" and not limits.forward_only:
        referenced.notes.append(_FORWARD_REFERENCE)
    baseline = _reference_as_baseline(referenced, subject)
    return _Standard(referenced.op, baseline, referenced.notes, referenced.not_tested)


def _has_backward(triage: Triage, probed: Outcome | Exception) -> bool:
    """Whether a NumPy or CuPy function returns one. If it raised, other cases may tell."""
    attempts = itertools.islice(OpSearch(triage).attempts(triage.dtypes[0], Budget(_PROBES)), _PROBES)
    for attempt in attempts:
        if isinstance(probed, Outcome) or triage.subject.pending is not None or type(probed).__name__ == "Hang":
            break
        probed = probe(triage.subject, attempt.case)
    return not isinstance(probed, Outcome) or probed.has_backward


def _fit_backward(backward: Any, op: Op, options: Iterable[str], outputs: int) -> None:
    if missing := set(options) - set(fit(backward, op.name, op.domain, "backward", outputs).options):
        raise UsageError(f"The backward must name the forward's options too: {', '.join(sorted(missing))}.")


def _left_out(triage: Triage, limits: Limits) -> list[str]:
    others, knows = [each for each in FORMATS if each not in triage.dtypes], triage.op.knows
    left_out = [f"dtypes {', '.join(others)}"] * bool(others)
    left_out += [f"accuracy beyond the {name} model" for name in triage.precision.names]
    left_out += ["the output's values, for want of a reference"] * (knows == "shapes")
    return left_out + ["gradients at extreme scales"] * (knows != "gradients" and not limits.forward_only)


def _in_framework(request: Request, framework: str) -> tuple[Prepared, bool]:
    """The check in one framework, and whether the function seems to be written in that one."""
    like, device = request.like, request.device or ("cuda" if framework == "cupy" else "cpu")
    require_available(framework, device, request.path)
    declared = like if isinstance(like, Spec) else find_op(like)
    dtypes, fitted = chosen_dtypes(request.dtypes, like, request.path), fit(request.fn, declared.name, declared.domain)
    limits = replace(request.limits, options={**fitted.bound, **request.limits.options})
    in_place = in_place_names(declared.domain, limits)
    callee = replace(fitted.callee, in_place=in_place, backward=request.backward)
    precision = Precision.named(as_list(request.precision, str))
    subject = equipped(make_subject(framework, callee, device, request.path), precision, request.timeout)
    standard = _standard(request, subject, dtypes, fitted.options, limits)
    op = standard.op
    if subject.path in TANGENT_PATHS and (op.knows != "gradients" or limits.forward_only):
        raise UsageError(f"The path {subject.path} needs an op with gradients: of the catalogue, or with a reference.")
    op = replace(op, exempt=exemptions(op, limits), declared_options=declared.domain.options)
    try:
        case = ordinary_case(op, dtypes[0], gradients=not limits.forward_only and subject.path != FORWARD)
    except UsageError:
        raise
    except (ValueError, IndexError) as error:
        raise UsageError(
            f"The limits allow no valid call of {op.name}: {error}. {expected_call(op.name, op.domain)}"
        ) from None
    if request.backward is not None and case.upstream:
        _fit_backward(request.backward, op, fitted.options, len(case.upstream))
    probed = probe(subject, case)
    if isinstance(probed, TypeError) and not fitted.is_inspected and "argument" in str(probed):
        raise UsageError(
            f"{callee.origin} doesn't fit {op.name}: {str(probed).splitlines()[0]} {expected_call(op.name, op.domain)}"
        )
    deviations = [] if isinstance(like, Spec) else deviations_for(op.name, framework, is_users=True)
    has_own_reference = isinstance(like, Spec) and like.reference is not None
    triage = Triage(op, subject, precision, deviations, standard.baseline, request.strict, dtypes, has_own_reference)
    if framework in ("numpy", "cupy") and not limits.forward_only:
        limits = replace(limits, forward_only=not _has_backward(triage, probed))
    if limits.forward_only and op.knows == "shapes":
        raise UsageError(
            "With neither a reference nor gradients there is nothing to check. Give Spec(..., reference=)."
        )
    not_tested = [*untested(op, limits), *standard.not_tested, *_left_out(triage, limits)]
    prepared = Prepared(triage, not limits.forward_only, not_tested, standard.notes)
    if subject.pending is not None:
        return prepared, True
    if isinstance(probed, Exception) and "numpy" not in str(probed).lower():  # a crash in the backward alone is a fault
        probed = probe(subject, replace(case, upstream=()))
    return prepared, isinstance(probed, Outcome) or is_out_of_memory(probed)


def prepare(request: Request) -> Prepared:
    """Without a stated framework, the function's is the first in which it runs."""
    if not isinstance(request.like, str | Spec):
        raise UsageError(
            f"like is {request.like!r}. Give the name of an op (see `diffcheck list`), or a diffcheck.Spec."
        )
    if is_optimizer(request.like):
        raise UsageError(
            f"{request.like} is an optimizer. Check one with diffcheck.check_optimizer(factory, like=...)."
        )
    if not isinstance(request.limits, Limits):
        raise UsageError(f"limits is {request.limits!r}. Give a diffcheck.Limits(...).")
    if request.path is not None:
        require_known("path", request.path, PATH_NAMES)
    first = None
    for framework in _frameworks(request) or ["cupy"]:
        prepared, runs = _in_framework(request, framework)
        if runs:
            return prepared
        prepared.triage.subject.close()
        first = first or prepared
    assert first is not None
    return first
