"""`check_optimizer`."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from diffcheck.case import Case
from diffcheck.errors import UsageError, require_known
from diffcheck.findings import fixture
from diffcheck.findings.deviation import Harm, StepDeviation
from diffcheck.findings.excuses import SHARED
from diffcheck.findings.known_step_deviations import step_deviations_for
from diffcheck.frameworks.backends import make_step_subject, require_available
from diffcheck.native.precision import Precision
from diffcheck.optim import Optimizer, find_optimizer
from diffcheck.optim.hyperparameters import completed, valid_value
from diffcheck.optim.trajectory import GRADIENTS, Trajectory
from diffcheck.optim.variants import varied
from diffcheck.search.explore import Budget
from diffcheck.search.replay import Replayed, replay_case
from diffcheck.search.step_diagnose import first_impression
from diffcheck.search.step_triage import StepTriage
from diffcheck.search.steps import StepSearch, space_of
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.trajectories import DRAWN_STATE

from .api import run_check, running_user_code, valid_budget
from .factory import fit_factory, frameworks_of
from .limits import Limits, as_list
from .prepare import chosen_dtypes, equipped, probe
from .report import Report

_HONOURED_LIMITS = ("options", "contiguous", "in_place", "ranks")


@dataclass(frozen=True)
class PreparedOptimizer:
    search: StepSearch
    dtypes: list[str]
    not_tested: list[str]
    notes: list[str]
    gradients = False

    def replay(self, stored: fixture.Fixture, path: Path) -> Replayed | None:
        """None if the case lies outside the limits."""
        case = replace(stored.case, options={k: v for k, v in stored.case.options.items() if k != "path"})
        run, space = Trajectory.of(self.search.validated(case, path)), self.search.space
        fits = all(value in space.hyperparameters[name] for name, value in run.hyperparameters.items())
        fits &= run.dtype in self.dtypes and all(track.param.ndim in space.ranks for track in run.tracks)
        if not fits or run.steps_before or (space.contiguous and run.case.layouts):
            return None
        return replay_case(self.search, replace(run, conventions=self.search.conventions).case)


def _choices(optimizer: Optimizer, drawn: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    def values(name: str, given: Any) -> list[Any]:
        is_one = not isinstance(given, list) or (
            isinstance(optimizer.defaults.get(name), tuple) and not isinstance((*given, 0)[0], list | tuple)
        )
        return [valid_value(optimizer, name, each) for each in ([given] if is_one or not given else given)]

    choices = {**drawn, **{name: values(name, given) for name, given in fixed.items()}}
    completed(optimizer, {name: each[0] for name, each in choices.items()})
    return choices


def _ranks(optimizer: Optimizer, limits: Limits) -> list[int]:
    ranks = [rank for rank in optimizer.ranks if limits.ranks is None or rank in as_list(limits.ranks, str)]
    if not {1, 2} & set(ranks):
        valid = ", ".join(map(str, sorted(set(optimizer.ranks))))
        raise UsageError(f"ranks is {limits.ranks!r}. Give some of {valid}, with a vector's or a matrix's among them.")
    return ranks


def _in_framework(factory: Any, optimizer: Optimizer, framework: str, device: str, limits: Limits) -> StepSearch:
    require_available(framework, device)
    fitted = fit_factory(factory, framework, optimizer.title, optimizer.hyperparameters)
    written = {require_known("array to overwrite", name, [GRADIENTS]) for name in as_list(limits.in_place, str)}
    subject = make_step_subject(framework, replace(fitted.callee, in_place=optimizer.writes | written), device)
    space = space_of(optimizer, subject)
    space = replace(
        space,
        hyperparameters=_choices(optimizer, space.hyperparameters, {**fitted.bound, **limits.options}),
        ranks=_ranks(optimizer, limits),
        events=[each for each in space.events if each != DRAWN_STATE],  # a state's keys are no public interface
        contiguous=space.contiguous or limits.contiguous,
    )
    deviations = step_deviations_for(optimizer.name, framework, is_users=True)
    return StepSearch(StepTriage(optimizer, subject, deviations=deviations), space)


def _ordinary_case(search: StepSearch, dtype: str) -> Case:
    return next(search.attempts(dtype, Budget(1))).case


def _left_out(search: StepSearch, dtypes: list[str], limits: Limits) -> list[str]:
    declared, drawn = search.triage.optimizer.hyperparameters, search.space.hyperparameters
    fixed = [f"{name}={drawn[name][0]!r}" for name in declared if len(drawn[name]) == 1 < len(declared[name])]
    others = [each for each in FORMATS if each not in dtypes]
    left_out = [f"other values than {', '.join(fixed)}"] * bool(fixed) + [f"dtypes {', '.join(others)}"] * bool(others)
    left_out += ["other layouts than contiguous"] * limits.contiguous + ["other ranks"] * (limits.ranks is not None)
    left_out += ["whether gradients stay unchanged"] * bool(limits.in_place)
    left_out += [f"accuracy beyond the {name} model" for name in search.triage.precision.names]
    return [*left_out, "states that only thousands of steps reach"]


def _with_frameworks_convention(search: StepSearch, dtype: str) -> StepSearch:
    """Holds the subject to its framework's convention if it follows that, and allows either if that is hard to tell."""
    triage, backend = search.triage, search.subject.backend
    if (own := triage.optimizer.conventions.get(backend)) is None:
        return search
    matcher = first_impression(triage, search.space, dtype)
    if not matcher.matches((own.name,)):
        return search
    if not matcher.matches():
        return replace(search, conventions=(own.name,))
    either = StepDeviation(SHARED, own.name, backend, [search.name], "", harm=Harm.CONVENTION, algorithm=own)
    return replace(search, triage=replace(triage, deviations=[*triage.deviations, either]))


def prepare_optimizer(
    factory: Any,
    like: str,
    *,
    framework: str | None,
    dtypes: Any,
    device: str | None,
    limits: Limits | None,
    conventions: str | Iterable[str] = (),
    precision: str | Iterable[str],
    strict: bool,
    timeout: float | None,
) -> PreparedOptimizer:
    optimizer, limits = find_optimizer(like), Limits() if limits is None else limits
    if not isinstance(limits, Limits):
        raise UsageError(f"limits is {limits!r}. Give a diffcheck.Limits(...).")
    for name in (each.name for each in fields(Limits) if getattr(limits, each.name) != getattr(Limits(), each.name)):
        require_known("limit of an optimizer", name, _HONOURED_LIMITS)
    named, chosen = tuple(as_list(conventions, str)), chosen_dtypes(dtypes, like)
    varied(optimizer, named)
    candidates = list(frameworks_of(factory, framework, optimizer.hyperparameters))
    for candidate, later in itertools.zip_longest(candidates, candidates[1:]):
        search = _in_framework(factory, optimizer, candidate, device or "cpu", limits)
        model = Precision.named(as_list(precision, str))
        subject = equipped(search.subject, model, timeout)
        triage = replace(search.triage, subject=subject, precision=model, strict=strict)
        search = replace(search, triage=triage, conventions=named)
        try:
            probe(subject, _ordinary_case(search, chosen[0]))
            break
        except UsageError:  # it returned the other framework's kind of optimizer
            subject.close()
            if later is None:
                raise
    if not named and not strict and search.subject.pending is None:
        search = _with_frameworks_convention(search, chosen[0])
    whose = "" if named else f", as {'optax' if search.subject.backend == 'jax' else 'torch'}'s own is"
    checked_as = f"It was checked as {optimizer.title} with {' and '.join(search.conventions)}{whose}."
    notes = [checked_as] if search.conventions else []
    return PreparedOptimizer(search, chosen, _left_out(search, chosen, limits), notes)


def check_optimizer(
    factory: Any,
    like: str,
    *,
    framework: str | None = None,
    dtypes: Any = None,
    examples: int = 200,
    seed: int = 0,
    strict: bool = False,
    device: str | None = None,
    limits: Limits | None = None,
    conventions: str | Iterable[str] = (),
    precision: str | Iterable[str] = "strict",
    isolate: bool = False,
    timeout: float = 10.0,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Checks each step of an optimizer on hard trajectories, and shrinks what fails.

    factory: builds a torch optimizer from `params`, or an optax transformation. Those of the hyperparameters of `like`
        that it names, by torch's names, are drawn; the others must be at torch's defaults, or stated in `limits`.
    limits: of a `Limits`, options, ranks, contiguous, and in_place="gradients".
    conventions: where it differs on purpose, in the words of a diagnosis, such as "eps inside the root".
    The other keywords are those of `check`.
    """
    budget = valid_budget(examples, seed, timeout)
    with running_user_code():
        prepared = prepare_optimizer(
            factory,
            like,
            framework=framework,
            dtypes=dtypes,
            device=device,
            limits=limits,
            conventions=conventions,
            precision=precision,
            strict=strict,
            timeout=timeout if isolate else None,
        )
        return run_check(prepared, budget, out)
