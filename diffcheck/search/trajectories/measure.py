"""Sets the steps of an optimizer on one tensor beside the truth, for the accuracy test."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from diffcheck.core.case import Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.findings.excuses import REFERENCE
from diffcheck.optim.storage import EIGHT_BITS
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.allowance import evaluate, widen
from diffcheck.oracle.measurement import Baseline, Maker, Measurement, Reading, rounded_run
from diffcheck.oracle.steps import Model, Steps, started_from
from diffcheck.strategies.formats import Array
from diffcheck.strategies.realistic import STEPWISE

_PARAMETER = Slot(Role.PARAMETER, "", 0)


def moved_alike(run: Trajectory, theirs: Outcome, slot: Slot, before: Array) -> Array:
    """What another optimizer's result would be, had it taken each of its steps from these parameters."""
    after = widen(theirs.results[slot._replace(role=Role.PARAMETER)])
    updates = np.diff(after, axis=0, prepend=widen(run.tracks[slot.number or 0].param)[None])
    return np.asarray(
        widen(before) + updates if slot.role is Role.PARAMETER else widen(theirs.results.get(slot, updates))
    )


def _as_rival(run: Trajectory, theirs: Callable[[], Outcome | Exception | None], before: Array) -> Baseline | None:
    if not isinstance(outcome := theirs(), Outcome):
        return None
    return Baseline({_PARAMETER: moved_alike(run, outcome, _PARAMETER, before)})


def measured(
    run: Trajectory,
    outcome: Outcome,
    sound: Model,
    faulty: Sequence[tuple[str, Model]],
    theirs: Callable[[], Outcome | Exception | None],
) -> Measurement | None:
    """`theirs` runs a user's reference in the case's own dtype."""
    (track,), after = run.tracks, outcome.results.get(_PARAMETER)
    if after is None or after.shape != track.gradients.shape:
        return None
    before = np.concatenate([track.param[None], after[:-1]])
    rivals: dict[tuple[str, int], Maker] = {(REFERENCE, 0): cache(partial(_as_rival, run, theirs, before))}
    steps, given = Steps(sound, run, with_updates=False), started_from(run, [before])
    reading = Reading(widen(after), evaluate(steps, given)[_PARAMETER], run.format, widen(before))
    if EIGHT_BITS in sound.precision.storage:  # no state has been stored yet, so the allowance judges that step well
        reading.truth[0] = np.nan
    rivals |= {
        (name, number): cache(partial(rounded_run, Steps(model, run, False), given, model.precision, STEPWISE))
        for number, (name, model) in enumerate(faulty)
    }
    return Measurement(run.case, {_PARAMETER: reading}, steps, given, sound.precision, lambda slot: rivals)
