"""Where a jax equation comes from: its role, line and scope."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from typing import Any, TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from diffcheck.tracing.call import Site, is_users

CHECK_SCOPE = "diffcheck_check_numerics"

_OPTAX = re.compile(r"[/\\]optax[/\\](losses)?")
_SCALER = re.compile(r"[/\\]flax[/\\]training[/\\]dynamic_scale\.py$")
_RUNS_RULE = re.compile(r"process_custom_(jvp|vjp)_call")
_PREPARES = ("broadcast_in_dim", "convert_element_type")
_OURS_OR_JAXS = ("", "checkpoint", "rematted_computation", CHECK_SCOPE)


@dataclass(frozen=True)
class Place:
    """An equation's position, with what it inherits from the calls and loops round it."""

    stack: str = ""  # of named scopes and transformations
    call: tuple[Any, ...] = (None, None)  # the user's file and line, and the offset of the call in its bytecode
    library_role: str | None = None
    library_function: str | None = None  # the jitted function of jax's that the user called
    custom_call: tuple[str, int] | None = None  # where the function was called whose custom rule this is part of
    is_residual: bool = False
    scaler: str | None = None  # the function of flax's DynamicScale whose own op this is

    def within(self, equation: JaxprEqn) -> "Place":
        traceback = equation.source_info.traceback
        frames: list[Any] = traceback.frames if traceback else []
        depth = next((depth for depth, frame in enumerate(frames) if is_users(frame.file_name)), None)
        optax = [match for frame in frames[:depth] if (match := _OPTAX.search(frame.file_name))]
        role = ("loss" if any(match[1] for match in optax) else "optimizer") if optax else None
        scaler = next((x.function_name.rpartition(".")[2] for x in frames[:depth] if _SCALER.search(x.file_name)), None)
        stack = f"{self.stack}/{equation.source_info.name_stack}"
        name = equation.params.get("name") if equation.primitive.name == "jit" else None
        if traceback is None or depth is None:  # inside a jitted library function, whose equations know no caller
            role, scaler = role or self.library_role, scaler or self.scaler
            return Place(stack, self.call, role, self.library_function, self.custom_call, scaler=scaler)
        user = frames[depth]
        call = (user.file_name, user.line_num, traceback.raw_frames()[1][depth])
        outside = dropwhile(lambda frame: not _RUNS_RULE.search(frame.function_name), frames)
        custom_call = next(((each.file_name, each.line_num) for each in outside if is_users(each.file_name)), None)
        return Place(stack, call, role, name, custom_call, scaler=scaler)

    @property
    def is_recomputed(self) -> bool:
        return "rematted_computation" in self.stack.rpartition("transpose(")[2]

    @property
    def scopes(self) -> list[str]:
        return [scope for scope in re.sub(r"\w+\(|\)", "", self.stack).split("/") if scope not in _OURS_OR_JAXS]


Planned: TypeAlias = tuple[JaxprEqn, Place, frozenset[int]]  # with the results that only the backward pass needs


class Sites:
    def __init__(self) -> None:
        self._forward_ops: dict[tuple[Any, ...], set[str]] = {}

    def of(self, place: Place, op: str, follows_gradient: bool) -> Site:
        forward_ops, scopes = self._forward_ops.setdefault(place.call, set()), place.scopes
        site = Site("backward", place.call[0], place.call[1], ".".join(scopes) or None)
        # A checkpoint's backward pass runs its forward ops again, mixed with those of their derivatives.
        is_backward = op not in forward_ops if place.is_recomputed else "transpose(" in place.stack or place.is_residual
        if is_backward and place.custom_call:
            if place.custom_call == place.call[:2]:  # jax has lost the rule's own line
                return site
            if not forward_ops:  # a line of the rule, and not of a forward op that the rule differentiates
                return Site("backward", *place.custom_call, site.module, rule=f"{site.file}:{site.line}")
        if is_backward:
            main_ops = forward_ops - {"broadcast", "cast"} or forward_ops
            return site._replace(gradient_of=min(main_ops) if len(main_ops) == 1 else place.library_function)
        forward_ops.add(op)
        named = next((scope for scope in reversed(scopes) if scope in ("loss", "optimizer")), None)
        is_update = follows_gradient and "jvp(" not in place.stack
        return site._replace(role=named or place.library_role or ("optimizer" if is_update else "forward"))


def plan(jaxpr: Jaxpr, outer: Place, residual_outputs: Collection[int] = ()) -> list[Planned]:
    """jax computes parts of a derivative in the forward pass. They are told by this: only the backward needs them."""
    places = [outer.within(equation) for equation in jaxpr.eqns]
    # The op that a call stands for comes before its derivative's. It is forward even if `grad` drops its result.
    computing = [(place.call, at) for at, place in enumerate(places) if jaxpr.eqns[at].primitive.name not in _PREPARES]
    primal = {next(run)[1] for _, run in groupby(computing, key=lambda each: each[0])}
    for_backward, for_forward, planned = set[Any](), set[Any](), []
    for position, output in enumerate(jaxpr.outvars):
        if not isinstance(output, Literal):
            (for_backward if position in residual_outputs else for_forward).add(output)
    for at, equation in reversed(list(enumerate(jaxpr.eqns))):
        results = frozenset(i for i, x in enumerate(equation.outvars) if x in for_backward and x not in for_forward)
        is_residual = 0 < len(results) == len(equation.outvars)
        if is_residual and at in primal and not places[at].custom_call:
            results, is_residual = results - {0}, False
        is_backward = is_residual or "transpose(" in str(equation.source_info.name_stack)
        (for_backward if is_backward else for_forward).update(x for x in equation.invars if not isinstance(x, Literal))
        planned.append((equation, replace(places[at], is_residual=is_residual or outer.is_residual), results))
    return planned[::-1]
