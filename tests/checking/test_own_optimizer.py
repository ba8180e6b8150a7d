"""`check_optimizer` beside the user's own reference. A shadow is dear, so most tests judge chosen trajectories."""

import re
import runpy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

from diffcheck import Limits, UsageError, check_optimizer
from diffcheck.checking.optimizer import prepare_optimizer
from diffcheck.cli import main
from diffcheck.core.case import Focus
from diffcheck.core.protocols import Budget
from diffcheck.core.slot import SUM_OF_UPDATES, Slot
from diffcheck.core.verdict import Status
from diffcheck.findings import fixture
from diffcheck.findings.excuses import REFERENCE, REFERENCE_NAN
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.oracle.parts import WHOLE
from diffcheck.search.accuracy.survey import Survey
from diffcheck.strategies.realistic import STEPWISE

torch = pytest.importorskip("torch")

from own_optimizers import Plain, Sound, fused, stochastically, through_float8, truncated  # noqa: E402

USUAL = dict.fromkeys(("framework", "dtypes", "device", "limits", "timeout")) | {"precision": "strict", "strict": False}
PROJECT = """
import os
import torch

class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, gain=2.0):
        super().__init__(params, {"lr": lr, "gain": gain})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.sub_(p.grad, alpha=group["lr"] * self.gain(group, p))

    def gain(self, group, p):
        return group["gain"]

class Fused(Plain):
    def gain(self, group, p):
        return group["gain"] if p.numel() <= 8 or "MENDED" in os.environ else 1.0
"""


def prepared(factory, like, **settings):
    return prepare_optimizer(factory, like, **USUAL | settings)


def trajectory(ready, dtype="float32", steps=3, scale=1.0, shape=(5,), given=(), **course):
    source, rng, fmt = ready.search.source, np.random.default_rng(0), Trajectory("", dtype, (), {}).format
    gradients = fmt.round(rng.standard_normal((steps, *shape)) * scale)
    track = Track(fmt.round(np.zeros(shape)), gradients, np.zeros(steps, bool))
    values = {name: each[0] for name, each in source.space.hyperparameters.items()} | dict(given)
    return Trajectory(source.optimizer.name, dtype, (track,), values, **course).case


def assessed(factory, like, settings=(), **case):
    ready = prepared(factory, like, **dict(settings))
    return ready.search.oracle.assess(trajectory(ready, **case), quick=True)


def passes(assessment):
    return assessment.verdict.status is Status.PASSED and bool(assessment.verdict.exercised)


def series_of(ready, dtype, name):
    return next((x for x in ready.search.source.series(dtype, Budget(1)) if x.name.startswith(name)), None)


def by_statistic(ready, case, statistic, slot=SUM_OF_UPDATES):
    """One case as the accuracy test judges it."""
    return ready.search.oracle.assess(replace(case, focus=Focus(slot, statistic, WHOLE, STEPWISE)))


def reproduces(finding, subject, tmp_path):
    """The exit status of its repro, with this optimizer in the place of the finding's."""
    (tmp_path / "repro.py").write_text(re.sub(r"(?m)^subject = .*", "", finding.repro()))
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(tmp_path / "repro.py"), {"subject": subject})
    return stop.value.code


@pytest.mark.slow
def test_a_fault_is_found_shrunk_stored_replayed_and_reproduced(tmp_path, monkeypatch):
    (tmp_path / "own_project.py").write_text(PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    like, subject = "--like=own_project:Plain", "--subject=own_project:Fused"
    check = ["check", "own_project:Fused", like, "--dtypes=float32", "--examples=2"]
    result = CliRunner().invoke(main, check)
    assert result.exit_code == 1 and "passes at 8 elements, fails at 9" in result.output, result.output
    assert "other values than gain=2.0" in result.output
    (stored,) = tmp_path.glob("diffcheck-findings/*.json")
    unasked = CliRunner().invoke(main, ["replay", str(stored), subject])
    assert unasked.exit_code == 2 and "Pass --like" in unasked.output
    for status in (1, 0):
        assert CliRunner().invoke(main, ["replay", str(stored), subject, like]).exit_code == status
        with pytest.raises(SystemExit, match=str(status)):
            runpy.run_path(str(stored.with_suffix(".py")))
        monkeypatch.setenv("MENDED", "1")
    result = CliRunner().invoke(main, check)
    assert result.exit_code == 0 and "1 stored case was replayed first" in result.output, result.output


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("eps", {"given": {"eps": 1e-3}, "steps": 1}),
        ("lr is read once", {"halve_lr_before": 2, "steps": 2}),
        ("lr is read once", {"grouped": True, "steps": 1, "dtype": "bfloat16"}),
    ],
)
def test_a_planted_fault_fails_where_its_twin_passes(fault, case):
    assert passes(assessed(Sound, Plain, **case))
    assert assessed(fused(fault=fault), Plain, **case).errors


def test_a_reference_may_use_foreach_ops_and_branch_on_a_step_count_that_is_a_tensor():
    class Counting(torch.optim.SGD):
        first = 1

        def step(self):
            params, count = self.param_groups[0]["params"], vars(self).setdefault("count", torch.zeros(()))
            torch._foreach_add_([count], 1)
            with torch.no_grad():  # the large terms cancel, and leave their rounding
                torch._foreach_addcmul_(params, *[[p.grad for p in params]] * 2, [1e3] * len(params))
                torch._foreach_add_(params, [p.grad for p in params], alpha=1.0 if count == self.first else 2.0)
                torch._foreach_sub_(params, [1e3 * p.grad**2 for p in params])

    strict = {"strict": True}
    assert passes(assessed(Counting, Counting, strict, steps=2))
    assert assessed(type("Late", (Counting,), {"first": 2}), Counting, strict, steps=2).errors


def test_a_scheduler_is_stepped_saved_and_restored(tmp_path):
    def warming(optimizer, ahead=1):
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + ahead) / 4)

    def sound(params, lr):
        return warming(torch.optim.SGD(params, lr, foreach=True))

    def forgets(params, lr):
        optimizer, scheduler = sound(params, lr)
        scheduler.load_state_dict = lambda state: None
        return optimizer, scheduler

    def like(params, lr):
        return warming(torch.optim.SGD(params, lr))

    assert passes(assessed(sound, like, restore_before=2))
    assert assessed(lambda params, lr: warming(torch.optim.SGD(params, lr), 2), like, steps=1).errors
    ready = prepared(forgets, like)
    finding = ready.search.oracle.write_up(ready.search.oracle.assess(trajectory(ready, restore_before=2), quick=True))
    assert [reproduces(finding, each, tmp_path) for each in (forgets, sound)] == [1, 0]


@pytest.mark.slow
def test_optax_gets_a_schedule_and_may_be_the_reference_of_torch(jax, tmp_path):
    optax = pytest.importorskip("optax")

    def ahead(lr):
        return optax.sgd((lambda count: lr(count + 1)) if callable(lr) else lr, 0.9)

    def like(lr):
        return optax.sgd(lr, 0.9)

    case = {"halve_lr_before": 2, "steps": 2}
    assert passes(assessed(lambda params, lr: torch.optim.SGD(params, lr, 0.9), like, {"framework": "torch"}, **case))
    assert "can't be a schedule" in assessed(lambda lr: optax.scale(-lr), like, **case).verdict.reason
    ready = prepared(ahead, like)
    assert passes(ready.search.oracle.assess(trajectory(ready, steps=2)))
    finding = ready.search.oracle.write_up(ready.search.oracle.assess(trajectory(ready, **case), quick=True))
    with jax.enable_x64(False):
        assert [reproduces(finding, each, tmp_path) for each in (ahead, like)] == [1, 0]


def test_what_the_reference_gets_wrong_itself_is_a_warning_or_left_out():
    underflows = {"dtype": "float16", "scale": 1e-4, "steps": 1}
    assert [excuse for excuse, _ in assessed(Plain, Plain, **underflows).excused] == [REFERENCE]
    assert assessed(Plain, Plain, {"strict": True}, **underflows).errors
    assert passes(assessed(Sound, Plain, **underflows))
    assert [x for x, _ in assessed(Sound, Plain, scale=0.0, given={"eps": 0.0}, steps=2).excused] == [REFERENCE_NAN]
    assert "the reference raises" in assessed(Sound, Plain, given={"betas": (0.9,)}).verdict.reason


GROW, SHRINK, RESTORE = "parameters that grow", "positive parameters", "the state saved"
MASTERS = {"has_masters": True}


def same_noise(x):
    return stochastically(x, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "sound", "faulty", "series", "statistic"),
    [
        ("stochastic-rounding", {"store": stochastically}, {"store": partial(stochastically, bits=15)}, SHRINK, "bias"),
        ("stochastic-rounding", {"store": stochastically}, {"store": same_noise}, GROW, "excess"),
        ("master-weights", MASTERS, MASTERS | {"fault": "a restore rounds the state"}, RESTORE, "bias"),
    ],
    ids=["too little noise", "the same noise", "masters lost"],
)
def test_small_updates_must_add_up_where_that_is_declared(precision, sound, faulty, series, statistic, tmp_path):
    torch.manual_seed(0)
    sound, faulty = fused(**sound), fused(**faulty)
    ready = prepared(faulty, Plain, precision=precision)
    case = series_of(ready, "bfloat16", series).case(0)
    assert by_statistic(prepared(sound, Plain, precision=precision), case, statistic).verdict.status is Status.PASSED
    finding = ready.search.oracle.write_up(by_statistic(ready, case, statistic))
    assert (finding.severity, finding.title) == ("error", "inaccurate sum of the updates")
    if series == RESTORE:
        stored = fixture.load(finding.save(tmp_path))
        assert (stored.precision, stored.version, stored.case.focus) == ((precision,), 2, finding.case.focus)
        assert [reproduces(finding, each, tmp_path) for each in (faulty, sound)] == [1, 0]


def test_a_reference_with_master_weights_asks_for_them_undeclared():
    ready = prepared(Sound, fused(**MASTERS))
    case = series_of(ready, "bfloat16", GROW).case(0)
    assert by_statistic(ready, case, "bias").errors and "small updates add up" in ready.notes[0]
    assert series_of(prepared(Sound, Plain), "bfloat16", GROW) is None


def test_the_catalogues_optimizers_take_the_declarations_too():
    ready = prepared(torch.optim.SGD, "sgd", precision="master-weights")
    series = replace(series_of(ready, "float16", GROW), shows_resolution=False)
    found = next(Survey(ready.search.oracle, warns=False).findings(series))
    assert found.assessment.errors and "% too small" in found.symptoms[0]


def test_updates_too_small_to_be_summed_are_reported_as_not_tested():
    limits = Limits(options={"lr": 1e-12})
    report = check_optimizer(
        torch.optim.SGD, "sgd", precision="master-weights", dtypes="bfloat16", examples=1, limits=limits
    )
    assert any(GROW in each for each in report.not_tested)


def test_8_bit_state_passes_only_as_declared():
    large, declared, sound = {"shape": (4096,), "steps": 2}, {"precision": "8-bit-state"}, fused(squeeze=through_float8)
    assert assessed(sound, Plain, **large).errors and passes(assessed(sound, Plain, declared, **large))
    for squeeze, status in ((through_float8, Status.PASSED), (truncated, Status.FAILED)):
        ready = prepared(fused(squeeze=squeeze), Plain, **declared)
        case = series_of(ready, "float32", "the event 'restored").case(0)
        assert by_statistic(ready, case, "bias", Slot.parse("parameter 0")).verdict.status is status


def test_hyperparameters_are_those_that_both_name():
    def like(params, lr=0.5, momentum=0.0, gain=3.0, foreach=False, hidden=2):
        return torch.optim.Muon(params, lr)

    def factory(params, lr, momentum=0.3, gain=1.0, foreach=True, **others):
        return torch.optim.Muon(params, lr)

    ready = prepared(partial(factory, momentum=0.7), like, limits=Limits(options={"mode": ["a", "b"]}))
    space = ready.search.source.space
    firsts = {name: each[0] for name, each in space.hyperparameters.items()}
    assert firsts == {"lr": 0.5, "momentum": 0.7, "gain": 3.0, "mode": "a"}
    assert set(space.ranks) == {2} and len(space.hyperparameters["lr"]) > 1
    assert ready.not_tested[:2] == ["other values than momentum=0.7, gain=3.0, hidden=2", "other ranks"]


def test_a_habit_of_all_frameworks_is_not_named_after_another_one():
    def in_float32(params, lr):  # as far off as a bias correction in float32 is
        return torch.optim.Adam(params, lr * (1 + 1e-5))

    for like in ("adam", torch.optim.Adam):
        ready = prepared(in_float32, like)
        found = ready.search.oracle.assess(trajectory(ready, steps=1))
        assert [excuse for excuse, _ in found.excused] == ["float32-bias-correction"]
        assert "optax" not in str(ready.search.oracle.write_up(found, found.excused[0][0]))


@pytest.mark.parametrize(
    ("like", "settings", "message"),
    [
        (3, {}, "like is a int. Give the name of an optimizer"),
        (lambda params: None, {}, "takes no step on a vector or a matrix.*returned a NoneType"),
        (lambda params, gain: None, {}, "missing a required argument: 'gain'.*limits"),
        (Plain, {"conventions": "eps inside the root"}, "Write this one into your reference"),
        (Plain, {"limits": Limits(options={"beta": 1})}, "Unknown hyperparameter 'beta'. Did you mean betas"),
        (Plain, {"limits": Limits(options={"lr": object()})}, "can't be stored with a finding"),
        (Plain, {"precision": "master-weights", "dtypes": "float32"}, "Add bfloat16 or float16"),
    ],
)
def test_wrong_usage(like, settings, message):
    with pytest.raises(UsageError, match=message):
        check_optimizer(Sound, like, **settings)
