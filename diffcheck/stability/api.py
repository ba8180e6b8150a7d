"""`check_stability`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from diffcheck.checking.factory import fit_factory, frameworks_of
from diffcheck.checking.limits import as_list
from diffcheck.errors import UsageError, require_known
from diffcheck.optim import Optimizer, find_optimizer
from diffcheck.optim.hyperparameters import completed
from diffcheck.optim.variants import varied
from diffcheck.running.registry import installed_backends, native_backend, own_step_subject, require_available
from diffcheck.running.steps import StepSubject
from diffcheck.search.triage import quietly
from diffcheck.strategies.formats import format_name

from .scenarios import SCENARIOS
from .trial import CRASHED, STALLED, Settings, StabilityResult, run_scenario

_BLAME = {
    "hyperparameters": "So does the float64 reference: the hyperparameters are the cause, not the implementation.",
    "dtype": "The float64 reference doesn't, but in {dtype} it does: the dtype is the cause.",
    "implementation": "The reference doesn't, in float64 or {dtype}: the implementation is the cause.",
}


@dataclass(frozen=True, repr=False)
class StabilityReport:
    results: list[StabilityResult]

    @property
    def ok(self) -> bool:
        """Nothing failed, and something ran."""
        return any(each.passed for each in self.results) and not any(each.failed for each in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(str, self.results))


@dataclass(frozen=True)
class _Entrant:
    subject: StepSubject
    hyperparameters: Mapping[str, Any]
    reference: Optimizer | None


def _built_in(optimizer: Optimizer, backends: list[str], device: str, given: Mapping[str, Any]) -> Iterator[_Entrant]:
    values = completed(optimizer, given)
    for backend in backends or installed_backends(device):
        require_available(backend, device)
        if (subject := own_step_subject(optimizer, backend, device)) is None:
            continue
        taken = subject.callee.taken(values)
        if lacking := [
            name for name, value in values.items() if name not in taken and value != optimizer.defaults[name]
        ]:
            raise UsageError(f"{optimizer.name} on {backend} takes only {', '.join(taken)}, not {lacking[0]}.")
        convention = optimizer.conventions.get(backend)
        yield _Entrant(subject, values, varied(optimizer, [convention.name] if convention else []))


def _users(factory: Any, like: str | None, backend: str | None, device: str, given: Mapping[str, Any]) -> _Entrant:
    reference = None if like is None else find_optimizer(like)
    names = given if reference is None else reference.hyperparameters
    framework = frameworks_of(factory, backend, {"lr", *names})[0]
    chosen = require_available(framework, device)
    fitted = fit_factory(factory, framework, reference.title if reference else "the hyperparameters given", names)
    named = fitted.callee.options or ()
    # With a reference, a value that the factory doesn't name says what it has built in.
    if reference is None and (unknown := [name for name in given if name not in named]):
        raise UsageError(f"The factory doesn't name {unknown[0]}. Add it to the factory's parameters, or leave it out.")
    values = given if reference is None else completed(reference, {**fitted.defaults, **given})
    return _Entrant(chosen.step_subject(fitted.callee, device), values, reference)


def _judged(entrant: _Entrant, scenario: str, settings: Settings) -> StabilityResult:
    name = entrant.reference.name if entrant.reference else ""
    result = run_scenario(entrant.subject, name, entrant.hyperparameters, scenario, settings, settings.dtype)
    if not result.failed or result.cause == CRASHED or entrant.reference is None:
        return result
    subject = own_step_subject(entrant.reference, native_backend("cpu"))
    assert subject is not None

    def fails_alike(dtype: str) -> bool:
        again = replace(settings, dtype=dtype)
        cause = run_scenario(subject, name, entrant.hyperparameters, scenario, again, settings.dtype).cause
        return cause is not None and (cause == STALLED) == (result.cause == STALLED)

    blame = (
        "hyperparameters" if fails_alike("float64") else "dtype" if fails_alike(settings.dtype) else "implementation"
    )
    return replace(result, blame=blame, detail=_BLAME[blame].format(dtype=settings.dtype))


def check_stability(
    optimizer: Any,
    scenarios: str | Iterable[str] | None = None,
    *,
    like: str | None = None,
    framework: str | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    steps: int = 100,
    tolerance: float = 1e-6,
    max_norm: float = 1e10,
    min_progress: float = 1e-8,
    dtype: Any = "float32",
    device: str = "cpu",
    seed: int = 0,
) -> StabilityReport:
    """Runs an optimizer through hard scenarios, by default all.

    optimizer: the name of a built-in one, or a factory as for `check_optimizer`.
    like: for a factory, the built-in optimizer that tells whether a failure is the hyperparameters' doing.
    framework: by default each installed backend for a name, and the factory's own for a factory.
    tolerance: movement below it counts as none.
    max_norm: the largest allowed norm of the parameters.
    min_progress: the least fall of the loss, or without an objective the least distance moved, relative to the start.
    """
    settings = Settings(steps, tolerance, max_norm, min_progress, format_name(dtype), seed)
    asked = [] if scenarios is None else as_list(scenarios, str)
    chosen = [require_known("scenario", name, SCENARIOS) for name in asked] or list(SCENARIOS)
    if not isinstance(given := {} if hyperparameters is None else hyperparameters, Mapping):
        raise UsageError(f'hyperparameters is {given!r}. Give a dict, such as {{"lr": 0.01}}.')
    if isinstance(optimizer, str):
        entrants = list(_built_in(find_optimizer(optimizer), [framework] if framework else [], device, given))
        if not entrants:
            raise UsageError(f"{optimizer} has no {framework} binding. Choose another backend.")
    else:
        entrants = [_users(optimizer, like, framework, device, given)]
    with quietly():
        return StabilityReport([_judged(each, scenario, settings) for each in entrants for scenario in chosen])
