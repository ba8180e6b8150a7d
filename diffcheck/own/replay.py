"""Replays one fixture. A user's function is always handed in: a fixture's own names are never imported."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from diffcheck.case import Case
from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.frameworks.paths import FORWARD
from diffcheck.optim import is_optimizer
from diffcheck.search.replay import Replayed, replay_case, replay_own, stored_op, validated
from diffcheck.search.triage import quietly

from .limits import Limits
from .optimizer import prepare_optimizer
from .prepare import Request, prepare
from .spec import Spec


def _replay_optimizer(factory: Any, case: Case, path: Path, limits: Limits, **settings: Any) -> Replayed:
    with quietly():
        search = prepare_optimizer(factory, case.op, limits=limits, **settings).search
    with search.subject:
        return replay_case(search, search.validated(case, path))


def replay_file(
    stored: fixture.Fixture, path: Path, fn: Any, *, like: str | Spec | None, limits: Limits | None, **request: Any
) -> Replayed:
    if fn is None and stored.subject is not None:
        raise UsageError(
            f"{path}: found in {stored.subject!r}, which replay never imports unasked. Pass --subject MODULE:FN."
        )
    if fn is None:
        return replay_own(stored, path, strict=request["strict"])
    case = stored.case
    settings: dict[str, Any] = {
        "framework": stored.backend,
        "dtypes": [case.dtype],
        "device": stored.device,
        "precision": stored.precision,
    }
    if is_optimizer(case.op):
        return _replay_optimizer(
            fn,
            case,
            path,
            limits or Limits(in_place=stored.in_place),
            **settings,
            strict=request["strict"],
            timeout=request["timeout"],
        )
    limits = limits or Limits(in_place=stored.in_place, forward_only=not case.upstream and stored.path != FORWARD)
    settings["path"] = stored.path
    with quietly():
        prepared = prepare(Request(fn, like or stored_op(stored, path).name, limits=limits, **settings, **request))
    with prepared.triage.subject:
        case = validated(prepared.triage.op, case, path)
        if not (prepared.gradients or stored.needs_backward):
            case = replace(case, upstream=())
        return replay_case(prepared.triage, case)
