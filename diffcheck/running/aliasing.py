"""Which outputs share their memory with something else."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from diffcheck.core.slot import Role, Slot

SHARES_WITH = "shares memory with "
WITH_A_LATER_CALL = SHARES_WITH + "that of another call"


def shared_memory(
    outputs: Sequence[Any], inputs: Mapping[str, Any], later: Sequence[Any], overlap: Callable[[Any, Any], bool]
) -> dict[Slot, str]:
    """`later` are the outputs of another call."""
    shared, others = {}, dict(inputs)
    for slot, output in zip(Slot.numbered(Role.OUTPUT, len(outputs)), outputs, strict=True):
        if (name := next((name for name, x in others.items() if overlap(output, x)), None)) is not None:
            shared[slot] = SHARES_WITH + name
        elif any(overlap(output, each) for each in later):
            shared[slot] = WITH_A_LATER_CALL
        others[str(slot)] = output
    return shared
