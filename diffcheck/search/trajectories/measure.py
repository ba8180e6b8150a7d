"""Sets the steps of an optimizer on one tensor beside the truth, for the accuracy test."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from diffcheck.core.case import Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.allowance import evaluate, widen
from diffcheck.oracle.measurement import Measurement, Reading, rounded_run
from diffcheck.oracle.steps import Model, Steps, started_from
from diffcheck.strategies.realistic import STEPWISE

_PARAMETER = Slot(Role.PARAMETER, "", 0)


def measured(
    run: Trajectory, outcome: Outcome, sound: Model, faulty: Sequence[tuple[str, Model]]
) -> Measurement | None:
    (track,), after = run.tracks, outcome.results.get(_PARAMETER)
    if after is None or after.shape != track.gradients.shape:
        return None
    before = np.concatenate([track.param[None], after[:-1]])
    steps, given = Steps(sound, run, with_updates=False), started_from(run, [before])
    reading = Reading(widen(after), evaluate(steps, given)[_PARAMETER], run.format, widen(before))
    rivals = {
        (name, number): cache(partial(rounded_run, Steps(model, run, False), given, model.precision, STEPWISE))
        for number, (name, model) in enumerate(faulty)
    }
    return Measurement(run.case, {_PARAMETER: reading}, steps, given, sound.precision, lambda slot: rivals)
