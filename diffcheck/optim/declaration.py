"""How an optimizer is declared: its hyperparameters, step, bindings and conventions in one place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

from diffcheck.errors import require_known
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops.declaration import CATALOGUE, Binding
from diffcheck.strategies.formats import Format

from .parts import REPLACEABLE, Settings, State, Step

StepRule: TypeAlias = Callable[[Namespace, Tensor, Tensor, State, Settings], Step]  # xp, parameter, gradient, state
Decay: TypeAlias = Literal["coupled", "decoupled", "unscaled", "after"]


@dataclass(frozen=True)
class Variant:
    """Another way to write an optimizer: a convention, or a usual mistake."""

    name: str
    apply: Callable[["Optimizer"], "Optimizer"]
    detail: str = ""
    rounds_input: bool = False  # it computes in a narrower format, which would explain nearly any error


@dataclass(frozen=True, eq=False)
class Optimizer:
    title: str
    rule: StepRule  # for one tensor, weight decay aside
    hyperparameters: Mapping[str, Sequence[Any]]  # by torch's names; the default first, the most unusual last
    state: Mapping[str, str | None]  # what a step keeps, by torch's name, with optax's
    bindings: Mapping[str, Binding]  # factories; one is given the hyperparameters that it names
    paths: tuple[str | None, ...] = ("plain", "foreach")  # of torch; None where it has no choice
    conventions: Mapping[str, Variant] = field(default_factory=dict)  # where a backend's own version differs
    exact_optax: Binding | None = None  # what makes up for optax's convention
    variants: tuple[Variant, ...] = ()  # besides those that every optimizer has
    decay: Decay = "coupled"
    is_elementwise: bool = True
    ranks: tuple[int, ...] = (1, 2, 1, 2, 3, 0, 4)
    before: Callable[[Namespace, list[Tensor], Settings], list[Tensor]] | None = None  # sees all gradients at once
    writes: frozenset[str] = frozenset()  # "gradients", if it is meant to
    adjustments: tuple[Callable[[Settings], Mapping[str, Any]], ...] = ()  # a variant's changes to the rule's settings

    @property
    def name(self) -> str:
        return self.title.lower()

    @property
    def is_users(self) -> bool:
        """Then we know neither its valid hyperparameters nor its variants."""
        return not self.bindings

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.hyperparameters.items()}

    def step(
        self,
        xp: Namespace,
        params: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        states: Sequence[State],
        hyperparameters: Mapping[str, Any],
        fmt: Format,
    ) -> tuple[list[Tensor], list[State]]:
        """What to add to each parameter, and the new states. A state starts empty. Nothing is changed in place."""
        present = [each for each in gradients if each is not None]
        prepared = iter(self.before(xp, present, self._settings(hyperparameters, fmt, 1)) if self.before else present)
        steps = [
            (xp.zeros_like(param), state)
            if gradient is None
            else self._step_one(xp, param, next(prepared), state, hyperparameters, fmt)
            for param, gradient, state in zip(params, gradients, states, strict=True)
        ]
        return [update for update, _ in steps], [state for _, state in steps]

    def _settings(self, hyperparameters: Mapping[str, Any], fmt: Format, t: int) -> Settings:
        settings = SimpleNamespace(**hyperparameters, **REPLACEABLE, fmt=fmt, t=t)
        for adjust in self.adjustments:
            vars(settings).update(adjust(settings))
        return settings

    def _step_one(
        self, xp: Namespace, param: Tensor, gradient: Tensor, state: State, given: Mapping[str, Any], fmt: Format
    ) -> Step:
        t, rate = state.get("step", 0) + 1, given.get("weight_decay", 0)
        decay = "decoupled" if given.get("decoupled_weight_decay") else self.decay
        gradient = -gradient if given.get("maximize") else gradient
        if rate and decay == "coupled":
            gradient = gradient + rate * param
        update, changed = self.rule(xp, param, gradient, state, self._settings(given, fmt, t))
        if rate and decay != "coupled":
            shrinks_by = rate if decay == "unscaled" else given["lr"] * rate
            update = update - shrinks_by * (param + update if decay == "after" else param)
        return update, state | changed | {"step": t}


OPTIMIZERS: dict[str, Optimizer] = {}


def is_optimizer(name: object) -> bool:
    """An op that a user has declared under the same name comes first."""
    return isinstance(name, str) and name in OPTIMIZERS and name not in CATALOGUE


def find_optimizer(name: str) -> Optimizer:
    return OPTIMIZERS[require_known("optimizer", name, OPTIMIZERS)]


def optimizer(
    title: str,
    hyperparameters: Mapping[str, Sequence[Any]],
    state: Mapping[str, str | None],
    *,
    optax: Binding,
    torch: Binding | None = None,
    **others: Any,
) -> Callable[[StepRule], StepRule]:
    """Adds the decorated step rule to the optimizers. `others` are fields of `Optimizer`."""
    bindings = {"jax": optax} if torch is None else {"torch": torch, "jax": optax}

    def register(rule: StepRule) -> StepRule:
        OPTIMIZERS[title.lower()] = Optimizer(title, rule, hyperparameters, state, bindings, **others)
        return rule

    return register
