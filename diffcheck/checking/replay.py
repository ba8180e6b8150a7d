"""Replays one fixture. A user's function is always handed in: a fixture's own names are never imported."""

from pathlib import Path
from typing import Any

from diffcheck.core.protocols import Budget
from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.optim import is_optimizer
from diffcheck.optim.trajectory import COURSE, is_trajectory
from diffcheck.running.registry import find_backend
from diffcheck.search.calls.source import CallSource
from diffcheck.search.replay import Replayed, blaming, replay_case, replay_own, require_runnable
from diffcheck.search.triage import quietly

from .limits import Limits
from .optimizer import prepare_optimizer
from .prepare import Request, prepare
from .searches import fitting, searches
from .spec import Spec

_DRAWN = 200  # from a strategy, to meet each kind of call that it gives


def _from_an_example(stored: fixture.Fixture, request: Request, path: Path) -> Replayed:
    """The example says how the fixture's arrays are passed."""
    if (found := fitting(searches(request, Budget(_DRAWN)), stored, path)) is None:
        raise UsageError(f"{path} doesn't fit this function and example. Give those that it was found with.")
    with found[0].subject:
        return replay_case(*found)


def replay_file(
    stored: fixture.Fixture, path: Path, fn: Any, *, like: Any, limits: Limits | None, **request: Any
) -> Replayed:
    if fn is None and stored.subject is not None:
        raise UsageError(
            f"{path}: found in {stored.subject!r}, which replay never imports unasked. Pass --subject MODULE:FN."
        )
    if fn is None:
        return replay_own(stored, path, strict=request["strict"])
    case, route = stored.case, find_backend(stored.backend).route(stored.path)
    request |= {
        "framework": stored.backend,
        "dtypes": [case.dtype],
        "device": stored.device,
        "precision": stored.precision,
        "require": stored.require,
    }
    has_own_optimizer = is_trajectory(case) and not is_optimizer(case.op)
    if has_own_optimizer and not callable(like):
        raise UsageError(
            f"{path}: found beside {case.op!r}, which replay never imports unasked. Pass --like MODULE:FN."
        )
    if like is None:
        require_runnable(stored, path)
    with quietly():
        if like is not None and not isinstance(like, str | Spec) and not has_own_optimizer:
            return _from_an_example(
                stored,
                Request(fn, like, limits=limits or Limits(in_place=stored.in_place), path=stored.path, **request),
                path,
            )
        request.pop("inputs", None)
        if has_own_optimizer or is_optimizer(case.op):
            request.pop("backward", None)
            stated = {name: value for name, value in case.options.items() if has_own_optimizer and name not in COURSE}
            limits = limits or Limits(in_place=stored.in_place, options=stated)
            prepared = prepare_optimizer(fn, like if has_own_optimizer else case.op, limits=limits, **request)
        else:
            limits = limits or Limits(in_place=stored.in_place, forward_only=not case.upstream and route.has_upstream)
            prepared = prepare(Request(fn, like or case.op, limits=limits, path=stored.path, **request))
    source, oracle = prepared.search
    with oracle.subject:
        with blaming(path):
            case = source.validated(case)
        has_backward = not isinstance(source, CallSource) or source.gradients
        return replay_case(oracle, case if has_backward or stored.needs_backward else case.with_upstream())
