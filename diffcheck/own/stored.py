"""Replays fixtures on a user's function. The function is always handed in: a fixture's own names are never imported."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from diffcheck.case import Case
from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.findings.store import fixture_paths
from diffcheck.oracle.allowance import widen
from diffcheck.search.replay import Replayed, replay_case, replay_own, stored_op, validated
from diffcheck.search.slicing import dimension_sizes
from diffcheck.search.triage import quietly
from diffcheck.strategies.domain import Axis, FromShape, SizeOf, is_batch, option_value
from diffcheck.strategies.recipes import bounds

from .limits import Limits
from .prepare import Prepared, Request, prepare
from .spec import Spec


def _is_within_limits(prepared: Prepared, case: Case) -> bool:
    domain = prepared.triage.op.domain
    sizes = dimension_sizes(domain, case)
    for name, option in domain.options.items():
        value = case.options[name]
        if isinstance(option, Axis):
            allowed = option.fixed in (None, value)
        elif isinstance(option, FromShape):
            allowed = value in option.choices(case.args[0].shape)
        else:
            allowed = isinstance(option, SizeOf) or value in [option_value(each, case.format) for each in option]
        if not allowed:
            return False
    for each in (each for each in domain.inputs if each.is_float):
        (low, high), values = bounds(each, case.format), widen(case.inputs[each.name])
        if (values < low).any() or (values > high).any():
            return False
    has_rank = not any(each.batch for each in domain.inputs) or sum(map(is_batch, sizes)) in domain.batch_ranks
    has_sizes = all(size in domain.allowed(label) for label, size in sizes.items())
    return has_rank and has_sizes and case.dtype in prepared.triage.dtypes and not (domain.contiguous and case.layouts)


def _replay(prepared: Prepared, stored: fixture.Fixture, path: Path) -> Replayed | None:
    """None if the case lies outside the limits."""
    case = validated(prepared.triage.op, stored.case, path)
    if not _is_within_limits(prepared, case):
        return None
    return replay_case(prepared.triage, case if prepared.gradients else replace(case, upstream=()))


def replay_folder(prepared: Prepared, folder: Path) -> tuple[list[Replayed], list[str], list[str]]:
    """What the folder's fixtures of this op and backend give; the errors of unreadable ones; and those left out."""
    replayed, errors, left_out = [], [], []
    for path in fixture_paths(folder) if folder.exists() else ():
        try:
            stored = fixture.load(path)
            ours = (stored.case.op, stored.backend) == (prepared.triage.op.name, prepared.triage.subject.backend)
            same_inputs = list(stored.case.inputs) == [each.name for each in prepared.triage.op.domain.inputs]
            if ours and same_inputs and (result := _replay(prepared, stored, path)) is not None:
                replayed.append(result)
            elif ours:
                left_out.append(f"{path}, which doesn't fit this function's limits")
        except UsageError as error:
            errors.append(str(error))
    return replayed, errors, left_out


def replay_file(path: Path, fn: Any, *, like: str | Spec | None, limits: Limits | None, **request: Any) -> Replayed:
    stored = fixture.load(path)
    if fn is None and stored.subject is not None:
        raise UsageError(
            f"{path}: found in {stored.subject!r}, which replay never imports unasked. Pass --subject MODULE:FN."
        )
    if fn is None:
        return replay_own(stored, path, strict=request["strict"])
    case = stored.case
    limits = limits or Limits(in_place=stored.in_place, forward_only=not case.upstream)
    settings: dict[str, Any] = {
        "framework": stored.backend,
        "dtypes": [case.dtype],
        "device": stored.device,
        "precision": stored.precision,
    }
    with quietly():
        prepared = prepare(Request(fn, like or stored_op(stored, path).name, limits=limits, **settings, **request))
    with prepared.triage.subject:
        return replay_case(prepared.triage, validated(prepared.triage.op, case, path))
