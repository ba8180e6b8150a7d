"""The tracer's options, from arguments or the environment."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeAlias, TypedDict, Unpack

from diffcheck.errors import UsageError, require_known

from .names import ROLES, op_name

Names: TypeAlias = str | Iterable[str]
Steps: TypeAlias = int | str | range | tuple[int, int | None]

_FROM_ENVIRONMENT = ("level", "only_ops", "skip_ops", "only_roles", "skip_roles", "steps")


class Options(TypedDict, total=False):
    immediate: bool
    only_ops: Names | None
    skip_ops: Names | None
    only_roles: Names | None
    skip_roles: Names | None
    steps: Steps | None
    log: str | os.PathLike[str] | None
    repro: str | os.PathLike[str] | None


@dataclass(frozen=True)
class Pattern:
    """`op` or `op:variable`, with shell wildcards."""

    op: str
    variable: str

    def matches(self, ops: Iterable[str | None], variables: Iterable[str | None]) -> bool:
        if not any(op and fnmatchcase(op, self.op) for op in ops):
            return False
        # Whole parts of a dotted name: "mlp" matches "h.0.mlp.weight", and "h.1" doesn't match "h.10".
        wanted = f"*.{self.variable.replace('[', '[[]')}.*"
        return not self.variable or any(name and fnmatchcase(f".{name}.", wanted) for name in variables)

    def __str__(self) -> str:
        return f"{self.op}:{self.variable}".removesuffix(":")


@dataclass(frozen=True)
class Settings:
    level: int = 0
    immediate: bool = False
    only_ops: tuple[Pattern, ...] = ()
    skip_ops: tuple[Pattern, ...] = ()
    roles: frozenset[str] = frozenset(ROLES)
    steps: tuple[int, float] = (0, math.inf)  # the first, and one past the last
    log: Path | None = None
    repro: Path | None = None


def _names(what: str, given: object) -> list[str]:
    entries = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(entry, str) for entry in entries):
        raise UsageError(f"{what}={given!r} is not a list of names. Give strings, or one string with commas.")
    return [name.strip() for entry in entries for name in str(entry).split(",") if name.strip()]


def _patterns(what: str, given: object) -> tuple[Pattern, ...]:
    patterns = []
    for entry in _names(what, given):
        op, _, variable = (part.strip() for part in entry.partition(":"))
        if op.lower() in ROLES and not variable:
            raise UsageError(f"{op} is a role, not an op. Give it as {what.replace('ops', 'roles')}.")
        patterns.append(Pattern(op_name(op.lower()) or "*", variable))
    return tuple(patterns)


def _roles(what: str, given: object) -> frozenset[str]:
    return frozenset(require_known("role", name.lower(), ROLES) for name in _names(what, given))


def _window(given: object) -> tuple[int, float]:
    bounds = (given.start, given.stop) if isinstance(given, range) and given.step == 1 else given
    text = (
        ":".join("" if each is None else str(each) for each in bounds) if isinstance(bounds, tuple | list) else bounds
    )
    if match := re.fullmatch(r"\s*(\d{0,18})\s*(:?)\s*(\d{0,18})\s*", str(text)):
        first = int(match[1] or 0)
        stop = (int(match[3]) if match[3] else math.inf) if match[2] else first + 1
        if first < stop and (match[2] or (match[1] and not match[3])):
            return first, stop
    raise UsageError(f"steps={given!r} is no window of steps. Give 7, 100: or 100:200, which ends before step 200.")


def read_settings(level: int | None = None, **options: Unpack[Options]) -> Settings:
    for name in options:
        require_known("option", name, Options.__annotations__)
    given = {name: value for name, value in {"level": level, **options}.items() if value is not None}
    for name in _FROM_ENVIRONMENT:
        if value := os.environ.get(f"DIFFCHECK_TRACE_{name.upper()}", "").strip():
            given.setdefault(name, value)
    level = int(require_known("level", str(given.get("level", 0)), "0123"))
    if level and given.get("immediate"):
        raise UsageError(
            f"Level {level} logs and goes on, so it can't raise at the op. Drop immediate, or use level 0."
        )
    only, skipped = (_roles(name, given.get(name, ())) for name in ("only_roles", "skip_roles"))
    if not (roles := (only or frozenset(ROLES)) - skipped):
        raise UsageError("The filters leave no role to trace. Skip fewer roles.")
    log, repro = options.get("log"), options.get("repro")
    return Settings(
        level,
        bool(given.get("immediate")),
        _patterns("only_ops", given.get("only_ops", ())),
        _patterns("skip_ops", given.get("skip_ops", ())),
        roles,
        _window(given.get("steps", ":")),
        None if log is None else Path(log).expanduser().absolute(),
        None if repro is None else Path(repro).expanduser().absolute(),
    )
