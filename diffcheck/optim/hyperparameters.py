"""The values that hyperparameters are drawn from, and those that are valid at all."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from diffcheck.errors import UsageError, require_known

from .declaration import Optimizer

RATES = ("lr", "learning_rate")  # a user's own reference may go by optax's names
OFF_ON, ON_OFF = (False, True), (True, False)
BETAS = ((0.9, 0.999), (0.5, 0.9), (0.95, 0.98), (0.0, 0.99), (0.99, 0.9999), (0.8, 0.7))


def rates(default: float) -> tuple[float, ...]:
    return (default, 0.03, 0.1, 0.5)


def epsilons(default: float) -> tuple[float, ...]:
    return (default, 1e-12, 1e-4, 1e-3, 0.1)


def decays(default: float = 0.0) -> tuple[float, ...]:
    return (default, 0.0, 0.05, 0.3)


def _number(value: Any, low: float = 0.0, high: float = math.inf) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) < high


def _numbers(value: Any, count: int, low: float = 0.0, high: float = math.inf) -> bool:
    return isinstance(value, tuple) and len(value) == count and all(_number(each, low, high) for each in value)


_Validity = tuple[str, Callable[[Any], bool]]
_FRACTION: _Validity = ("from 0 to below 1", lambda value: _number(value, high=1))
_NOT_NEGATIVE: _Validity = ("0 or more", _number)
_SWITCH: _Validity = ("True or False", lambda value: isinstance(value, bool))
_EPS_PAIR: _Validity = (
    "two numbers from 0 up; the first may be None",
    lambda value: isinstance(value, tuple) and _numbers(value[1:] * 2 if value[:1] == (None,) else value, 2),
)
_VALID: dict[str, _Validity] = {
    **dict.fromkeys(("momentum", "dampening", "alpha", "rho"), _FRACTION),
    "betas": ("two numbers from 0 to below 1", lambda value: _numbers(value, 2, high=1)),
    "etas": ("(a, b) with 0 < a < 1 < b", lambda value: _numbers(value, 2) and 0 < value[0] < 1 < value[1]),
    "step_sizes": ("(least, most), from 0 up", lambda value: _numbers(value, 2) and value[0] <= value[1]),
    "beta2_decay": ("0 or less", lambda value: _number(value, -1e300) and value <= 0),
    "d": ("1 or more", lambda value: _number(value, 1)),
    "max_norm": ("above 0", lambda value: _number(value) and value > 0),
    "ns_steps": ("a whole number from 1 to 99", lambda value: isinstance(value, Integral) and _number(value, 1, 100)),
    "ns_coefficients": ("three numbers", lambda value: _numbers(value, 3, -1e300)),
    "adjust_lr_fn": ("None, original or match_rms_adamw", lambda value: value in (None, "original", "match_rms_adamw")),
}


def _validity(name: str, default: Any) -> _Validity:
    if name in _VALID:
        return _VALID[name]
    return _SWITCH if isinstance(default, bool) else _EPS_PAIR if isinstance(default, tuple) else _NOT_NEGATIVE


def conflict(values: Mapping[str, Any]) -> str | None:
    """Why valid values don't go together."""
    if values.get("nesterov") and "dampening" in values and (values["dampening"] or not values.get("momentum")):
        return "nesterov needs a momentum above 0, and no dampening"
    return None


def _plain(value: Any, like: Any) -> Any:
    """As a fixture stores it and torch wants it: tuples for lists, and floats where the default has them."""
    if isinstance(value, list | tuple):
        return tuple(_plain(each, 0.0) for each in value)
    return type(like)(value) if type(like) is float and _number(value, -math.inf) else value


def valid_value(optimizer: Optimizer, name: str, value: Any) -> Any:
    defaults = optimizer.defaults
    if optimizer.is_users:
        require_known("hyperparameter", name, defaults)
        return value
    if name in defaults and _validity(name, defaults[name])[1](plain := _plain(value, defaults[name])):
        return plain
    problem = f"{value!r} is no valid {name}" if name in defaults else f"Unknown hyperparameter {name!r}"
    listed = "; ".join(f"{each}: {_validity(each, default)[0]}" for each, default in defaults.items())
    raise UsageError(f"{problem}. Those of {optimizer.name} are {listed}.")


def completed(optimizer: Optimizer, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, checked, with the defaults for the rest."""
    values = optimizer.defaults | {name: valid_value(optimizer, name, value) for name, value in given.items()}
    if reason := conflict(values):
        raise UsageError(f"These hyperparameters of {optimizer.name} don't go together: {reason}.")
    return values
