import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_case

from diffcheck.backends.cupy.simulator import Gpu
from diffcheck.core.protocols import Budget
from diffcheck.native.precision import STRICT
from diffcheck.native.processors import HOST
from diffcheck.native.rounding import Rounder
from diffcheck.ops import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.oracle.allowance import simulate
from diffcheck.running.registry import own_subject
from diffcheck.search.calls.generate import build_case, recipes
from diffcheck.search.explore import explore
from diffcheck.search.replay import own_search
from diffcheck.strategies.formats import FORMATS


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CATALOGUE, *OPTIMIZERS])
@pytest.mark.long
def test_every_op_and_optimizer_runs_on_the_stand_in(name, stand_in):
    for dtype in ("float32", "bfloat16"):
        check = explore(own_search(name, "cupy", "cuda"), dtype, Budget(24))
        assert not check.findings, check.findings[0]
        assert not check.inconclusive


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_the_simulator_rounds_on_the_device_as_it_does_on_the_host(name, stand_in):
    op, gpu, fmt = CATALOGUE[name], Gpu(), FORMATS["float32"]
    for sample, dealt in enumerate(itertools.islice(recipes(op.domain, fmt, "device", 10), 10)):
        case = build_case(op, dealt.recipe)
        host, device = (
            simulate(op, case, Rounder(fmt, STRICT, sample, on.xp), jitter_inputs=True, on=on) for on in (HOST, gpu)
        )
        np.testing.assert_equal(device, host)


@pytest.mark.parametrize(
    "numpy_only",
    [
        lambda xp, x: xp.maximum.accumulate(x),
        lambda xp, x: xp.logaddexp.accumulate(x),
        lambda xp, x: xp.multiply.at(x, 0, 1),
        lambda xp, x: xp.vecdot(x, x),
        lambda xp, x: xp.errstate(),
        lambda xp, x: xp.sum(x, where=x > 0),
        lambda xp, x: xp.max(x, initial=0),
        lambda xp, x: xp.exp([1.0]),
        lambda xp, x: np.asarray(x),
        lambda xp, x: x + np.ones(2),
    ],
)
def test_the_stand_in_refuses_what_cupy_refuses(numpy_only, stand_in):
    op = replace(CATALOGUE["exp"], reference=lambda xp, x: (numpy_only(xp, x), None))
    with pytest.raises(
        (AttributeError, TypeError), match="has no attribute|unexpected keyword|Unsupported type|Implicit"
    ):
        own_subject(op, "cupy", "cuda").run(make_case("exp", x=[1, 2]))
