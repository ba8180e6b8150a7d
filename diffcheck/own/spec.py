"""An op that isn't in the catalogue: a shape spec, with or without a reference."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from diffcheck.case import Case
from diffcheck.errors import UsageError, exit_as_error, require_known
from diffcheck.frameworks.subject import Callee, Subject
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops.declaration import Op, Rule, make_domain
from diffcheck.oracle.allowance import widen
from diffcheck.search.generate import ordinary_case
from diffcheck.strategies.domain import Domain, Option
from diffcheck.strategies.formats import FORMATS, is_float

from .growth import affordable
from .signature import Fitted, fit

REFERENCE_FRAMEWORKS = ("torch", "jax", "numpy")


@dataclass(frozen=True)
class Spec:
    """Pass it as `like`. Without a `reference`, the backward is checked against the function's own forward."""

    inputs: str
    reference: Callable[..., Any] | None = None
    _: KW_ONLY
    options: Mapping[str, Option] = field(default_factory=dict)  # the values of each, the default first
    framework: str | None = None  # of the reference; by default whichever runs it
    name: str = "custom"

    def __post_init__(self) -> None:
        self.domain  # noqa: B018  # a malformed spec is reported where it is written
        if self.framework is not None:
            require_known("framework", self.framework, REFERENCE_FRAMEWORKS)

    @property
    def domain(self) -> Domain:
        return make_domain(self.inputs, self.options)


@dataclass(frozen=True)
class Referenced:
    op: Op
    notes: list[str]  # how the allowance is computed; they grow as the reference runs
    framework: str
    callee: Callee
    not_tested: list[str]


def _in_framework(spec: Spec, domain: Domain, fitted: Fitted, framework: str, dtype: str) -> Referenced:
    notes: list[str] = []
    adapter = importlib.import_module(f"diffcheck.frameworks.{framework}_reference")
    differentiable = [place for place, each in enumerate(domain.inputs) if each.name in domain.differentiable]
    adapted = adapter.adapt(fitted.callee, differentiable, notes)

    def reference(xp: Namespace, *args: Tensor, **options: Any) -> Rule:
        @contextmanager
        def blamed() -> Iterator[None]:
            try:
                with exit_as_error():
                    yield
            except Exception as error:
                shapes = ", ".join(str(list(arg.shape)) for arg in args)
                raise UsageError(
                    f"The reference {fitted.callee.origin} fails in {framework} on shapes {shapes}: {error!r}. "
                    "It must take all that the spec allows; narrow the spec, or state Limits."
                ) from error

        with blamed():
            outputs, vjp = adapted(*args, **options)
        return outputs, vjp and blamed()(vjp)

    op = Op(spec.name, domain, reference, knows="outputs")
    case = ordinary_case(op, dtype, gradients=False)
    _, vjp = reference(Namespace(), *map(widen, case.args), **case.options)
    op, not_tested = affordable(op if vjp is None else replace(op, knows="gradients"))
    return Referenced(op, notes, framework, fitted.callee, not_tested)


def with_reference(spec: Spec, domain: Domain, preferred: str | None, dtype: str) -> Referenced:
    fitted = fit(spec.reference, spec.name, spec.domain, "reference")
    # A framework that differentiates the reference is worth more than NumPy, which may run it too.
    loaded = [
        each for each in (preferred, *REFERENCE_FRAMEWORKS) if each in REFERENCE_FRAMEWORKS and each in sys.modules
    ]
    candidates = [spec.framework] if spec.framework else sorted(dict.fromkeys(loaded), key="numpy".__eq__)
    errors = []
    for framework in candidates:
        try:
            return _in_framework(spec, domain, fitted, str(framework), dtype)
        except UsageError as error:
            errors.append(str(error))
    raise UsageError("\n".join(errors))


def without_reference(spec: Spec, domain: Domain, subject: Subject, dtype: str) -> Op:
    """An op whose reference is the subject itself, and tells only the shapes of the outputs."""
    fmt = FORMATS[dtype]

    def shapes(xp: Namespace, *args: Tensor, **options: Any) -> Rule:
        arrays = (fmt.round(arg) if is_float(arg) else arg for arg in args)
        case = Case(
            spec.name, dtype, dict(zip((each.name for each in domain.inputs), arrays, strict=True)), options, ()
        )
        try:
            outputs = [np.zeros(np.shape(each)) for each in subject.run(case).results.values() if each is not None]
        except Exception:  # judging the case will report it
            outputs = []
        return outputs, None

    return Op(spec.name, domain, shapes, knows="shapes")
