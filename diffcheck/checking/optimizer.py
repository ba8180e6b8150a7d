"""`check_optimizer`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget
from diffcheck.core.verdict import note_once, required_of_any
from diffcheck.errors import UsageError, require_known
from diffcheck.findings.deviation import Harm, StepDeviation, deviations_for
from diffcheck.findings.excuses import SHARED
from diffcheck.native.precision import Precision
from diffcheck.optim import Optimizer, find_optimizer
from diffcheck.optim.hyperparameters import completed, valid_value
from diffcheck.optim.storage import EIGHT_BITS, MASTER_WEIGHTS, STOCHASTIC, adds_up
from diffcheck.optim.trajectory import GRADIENTS
from diffcheck.optim.variants import varied
from diffcheck.running.registry import require_available
from diffcheck.running.steps import StepSubject
from diffcheck.search.explore import Search
from diffcheck.search.trajectories.drift import Drift, Way
from diffcheck.search.trajectories.explain import first_impression
from diffcheck.search.trajectories.oracle import StepOracle
from diffcheck.search.trajectories.source import TrajectorySource, space_of
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.trajectories import DRAWN_STATE, NEW_RATE, RESTORED, Space

from .api import running_user_code, valid_budget
from .factory import fit_factory, frameworks_of
from .limits import Limits, as_list, those_that_hold
from .own_optimizer import Reference, own_reference
from .prepare import Prepared, beyond, chosen_dtypes, equipped, probe
from .report import Report
from .run import run_check

_HONOURED_LIMITS = ("options", "contiguous", "in_place", "ranks")
_KEEPS_SMALL_UPDATES = (
    "In half types the reference lets small updates add up, as with master weights, so the optimizer was held to that."
)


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


def _space(optimizer: Optimizer, subject: StepSubject, bound: Mapping[str, Any], limits: Limits) -> Space:
    space = space_of(optimizer, subject)
    return replace(
        space,
        hyperparameters=_choices(optimizer, space.hyperparameters, {**bound, **limits.options}),
        ranks=_ranks(optimizer, limits),
        events=[each for each in space.events if each != DRAWN_STATE],  # a state's keys are no public interface
        contiguous=space.contiguous or limits.contiguous,
    )


def _beside(reference: Reference, subject: StepSubject, limits: Limits) -> Space:
    optimizer, both = reference.optimizer, (RESTORED, *reference.subject.events)
    events = [each for each in subject.events if each in both and each not in (DRAWN_STATE, NEW_RATE)]
    # An optax factory gets a changing rate as a schedule. The catalogue's rules can't judge that: they follow torch.
    space = replace(space_of(optimizer, subject), hyperparameters=optimizer.hyperparameters, events=[*events, NEW_RATE])
    return replace(space, ranks=_ranks(optimizer, limits), contiguous=space.contiguous or limits.contiguous)


def _deviations(optimizer: Optimizer, backend: str) -> list[StepDeviation]:
    """Any optimizer may share those of Adam that are in the arithmetic alone."""
    known = deviations_for(StepDeviation, "adam" if optimizer.is_users else optimizer.name, backend, borrows=True)
    known = [each for each in known if not optimizer.is_users or not (each.algorithm or each.excuses)]
    return [each if each.backend == backend else replace(each, name=each.custom) for each in known]


def _drift(oracle: StepOracle, conventions: Sequence[str], notes: list[str]) -> Drift | None:
    """Small updates must add up if that is declared, or if they do in the user's reference."""

    def is_asked(way: Way, case: Case) -> bool:
        storage = oracle.precision.storage
        if MASTER_WEIGHTS in storage or (STOCHASTIC in storage and not way.restores):
            return True
        if oracle.reference is None or not replace(oracle, subject=oracle.reference).lets_updates_add_up(case):
            return False
        note_once(notes, _KEEPS_SMALL_UPDATES)
        return True

    return (
        Drift(oracle.standard(conventions), is_asked)
        if adds_up(oracle.precision) or oracle.reference is not None
        else None
    )


def _valid_limits(limits: Limits | None) -> Limits:
    limits = Limits() if limits is None else limits
    if not isinstance(limits, Limits):
        raise UsageError(f"limits is {limits!r}. Give a diffcheck.Limits(...).")
    for name in (each.name for each in fields(Limits) if getattr(limits, each.name) != getattr(Limits(), each.name)):
        require_known("limit of an optimizer", name, _HONOURED_LIMITS)
    return limits


def _valid_precision(names: str | Iterable[str], dtypes: Sequence[str]) -> Precision:
    precision = Precision.named(as_list(names, str), of_an_optimizer=True)
    if adds_up(precision) and not any(FORMATS[each].is_half for each in dtypes):
        raise UsageError(
            f"{MASTER_WEIGHTS} and {STOCHASTIC} are judged in half types. Add bfloat16 or float16 to dtypes."
        )
    return precision


def _left_out(source: TrajectorySource, limits: Limits, reference: Reference | None) -> list[str]:
    declared, drawn = source.optimizer.hyperparameters, source.space.hyperparameters
    fixed = [
        f"{name}={each[0]!r}" for name, each in drawn.items() if len(each) == 1 and (reference or declared[name][1:])
    ]
    fixed += reference.undrawn if reference else []
    return those_that_hold(
        {
            f"other values than {', '.join(fixed)}": fixed,
            "other layouts than contiguous": limits.contiguous,
            "other ranks": limits.ranks is not None or (reference and len(set(source.space.ranks)) < 5),
            "whether gradients stay unchanged": limits.in_place,
            "states that only thousands of steps reach": True,
        }
    )


def _with_frameworks_convention(
    source: TrajectorySource, oracle: StepOracle, dtype: str
) -> tuple[TrajectorySource, StepOracle]:
    """Holds the subject to its framework's convention if it follows that, and allows either if that is hard to tell."""
    own = oracle.declared.conventions.get(oracle.subject.backend)
    if own is None or not (matcher := first_impression(oracle, source.space, dtype)).matches((own.name,)):
        return source, oracle
    if not matcher.matches():
        return replace(source, conventions=(own.name,)), oracle
    either = StepDeviation(SHARED, own.name, [oracle.name], harm=Harm.CONVENTION, algorithm=own)
    return source, replace(oracle, deviations=[*oracle.deviations, either])


def prepare_optimizer(
    factory: Any,
    like: str | Callable[..., Any],
    *,
    framework: str | None,
    dtypes: Any,
    device: str | None,
    limits: Limits | None,
    conventions: str | Iterable[str] = (),
    precision: str | Iterable[str],
    strict: bool,
    timeout: float | None,
    require: str | Iterable[str] = (),
) -> Prepared:
    limits, named, chosen = _valid_limits(limits), tuple(as_list(conventions, str)), chosen_dtypes(dtypes, "")
    model, reference = _valid_precision(precision, chosen), None
    if isinstance(like, str):
        optimizer = find_optimizer(like)
    elif named:
        raise UsageError("conventions are for the catalogue's optimizers. Write this one into your reference.")
    else:
        reference = own_reference(factory, like, limits.options, chosen[0], device or "cpu")
        optimizer = reference.optimizer
    varied(optimizer, named)
    written = {require_known("array to overwrite", name, [GRADIENTS]) for name in as_list(limits.in_place, str)}
    candidates = frameworks_of(factory, framework, optimizer.hyperparameters)
    for candidate in candidates:
        backend = require_available(candidate, device or "cpu")
        fitted = fit_factory(
            factory, candidate, optimizer.title, optimizer.hyperparameters, limits.options if reference else ()
        )
        stepped = backend.step_subject(replace(fitted.callee, in_place=optimizer.writes | written), device or "cpu")
        space = _beside(reference, stepped, limits) if reference else _space(optimizer, stepped, fitted.bound, limits)
        compiles = stepped.compiles or (reference is not None and reference.subject.compiles)
        source = TrajectorySource(optimizer, space, compiles, named, EIGHT_BITS in model.storage)
        subject = equipped(stepped, model, timeout)
        try:
            probe(subject, next(source.draws(chosen[0], Budget(1))).case)
            break
        except UsageError:  # it returned another framework's kind of optimizer
            subject.close()
            if candidate == candidates[-1]:
                raise
    oracle = StepOracle(
        optimizer,
        subject,
        model,
        strict,
        deviations=_deviations(optimizer, backend.name),
        reference=reference.subject if reference else None,
        ranks=source.space.ranks,
        require=required_of_any(as_list(require, str)),
    )
    if not named and not strict and subject.pending is None:
        source, oracle = _with_frameworks_convention(source, oracle, chosen[0])
    whose = "" if named else f", as {backend.optimizers_of}'s own is"
    notes = reference.notes if reference else []
    if source.conventions:
        notes.append(f"It was checked as {optimizer.title} with {' and '.join(source.conventions)}{whose}.")
    source = replace(source, drift=_drift(oracle, source.conventions, notes))
    # Master weights and stochastic rounding ask more of an optimizer, not less.
    left_out = beyond(chosen, replace(model, storage=model.storage & {EIGHT_BITS}))
    return Prepared(Search(source, oracle), chosen, [*_left_out(source, limits, reference), *left_out], notes)


def check_optimizer(
    factory: Any,
    like: str | Callable[..., Any],
    *,
    framework: str | None = None,
    dtypes: Any = None,
    examples: int = 200,
    seed: int = 0,
    time: float | None = None,
    strict: bool = False,
    require: str | Iterable[str] = (),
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
    like: an optimizer of the catalogue by name, or the factory of your own reference. Then the usual hyperparameters
        that both factories name are drawn. A torch factory may return a tuple of the optimizer and its scheduler.
    precision: as for `check`; also "master-weights", "stochastic-rounding" and "8-bit-state".
    limits: of a `Limits`, options, ranks, contiguous, and in_place="gradients".
    conventions: where it differs on purpose, in the words of a diagnosis, such as "eps inside the root".
    The other keywords are those of `check`.
    """
    budget = valid_budget(examples, seed, timeout, time)
    with running_user_code(out):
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
            require=require,
            timeout=timeout if isolate else None,
        )
        return run_check([prepared], budget, out)
