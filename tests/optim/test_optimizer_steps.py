"""The built-in optimizers: their references, their search, and the frameworks' known deviations."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import STEP_DEVIATIONS, WITHOUT_DIFFCHECK, make_trajectory

import diffcheck
from diffcheck.core.case import Outcome
from diffcheck.core.protocols import Budget
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Kind, Status
from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.trajectory import Trajectory
from diffcheck.running.registry import find_backend
from diffcheck.search.explore import explore
from diffcheck.search.replay import own_search, replay_case, replay_own

each_deviation = pytest.mark.parametrize("deviation", STEP_DEVIATIONS, ids=lambda each: each.name)


def oracle_of(name, backend="numpy", **changes):
    pytest.importorskip(backend)
    return replace(own_search(name, backend).oracle, **changes)


def tamper(oracle, monkeypatch, change):
    def run(case, run=oracle.subject.run, **settings):
        return Outcome({slot: change(slot, values, case) for slot, values in run(case, **settings).results.items()})

    monkeypatch.setattr(oracle.subject, "run", run)


def final(run):
    return oracle_of(run.optimizer).subject.run(run.case).results[Slot.parse("parameter 0")][-1]


def test_the_reference_has_the_right_values():
    assert (final(make_trajectory("sgd", np.ones(16), np.ones((1, 16)), "bfloat16", lr=0.5)) == 0.5).all()
    steady = make_trajectory("rmsprop", [0], np.full((300, 1), 3), alpha=0.9, centered=True)
    assert np.isfinite(final(steady)).all()
    assert final(make_trajectory("rprop", [0], [[1]])) == pytest.approx(-0.01)
    assert final(make_trajectory("lion", [1], [[3], [-0.1]], lr=0.25)) == 0.5


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_changes_nothing_that_it_is_given(name):
    optimizer, run = OPTIMIZERS[name], make_trajectory(name, np.ones((2, 2)), np.ones((1, 2, 2)))
    arrays, states = [np.ones((2, 2))], [{}]
    for _ in range(2):
        for array in (*arrays, *(value for value in states[0].values() if isinstance(value, np.ndarray))):
            array.flags.writeable = False
        given, before = states[0], dict(states[0])
        _, states = optimizer.step(np, arrays, arrays, states, optimizer.defaults, run.format)
        assert given.keys() == before.keys()
    assert states[0]["step"] == 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_update_that_is_off_by_a_thousandth_fails(name, monkeypatch):
    oracle = oracle_of(name)
    tamper(oracle, monkeypatch, lambda slot, values, _: values * np.float32(1.001 if slot.role == "update" else 1))
    run = make_trajectory(name, [[1e6, 1e6]], [[[1, 2]]], **{"ns_steps": 1} if name == "muon" else {})
    assert [str(each.slot) for each in oracle.assess(run.case).errors] == ["update"]  # the parameter can't show it


@pytest.mark.parametrize(("second", "expected"), [(-0.09 * (1 + 2e-6), Status.PASSED), (-0.0901, Status.FAILED)])
def test_a_sign_may_flip_only_within_rounding_of_zero(second, expected, monkeypatch):
    oracle = oracle_of("lion")

    def flipped(slot, values, case):
        return np.array([values[0], -values[1] if slot.role == "update" else 2 * values[0] - values[1]])

    tamper(oracle, monkeypatch, flipped)
    assert oracle.assess(make_trajectory("lion", [0], [[1], [second]]).case).verdict.status is expected


def test_one_factor_may_vanish_while_another_survives_as_a_subnormal():
    gradients = np.array([[3e-14, 4e10, -6e10, -2e14, 3e-8], [9e-18, -3e-18, -0.002, 2e6, -7e-15]])[..., None]
    run = make_trajectory("adafactor", np.zeros((5, 1)), gradients, eps=(1e-30, 1e-3))
    assert not oracle_of("adafactor").assess(run.case).errors


def test_only_the_step_that_makes_a_parameter_nan_is_blamed(monkeypatch):
    oracle = oracle_of("adam")
    tamper(oracle, monkeypatch, lambda slot, values, _: values * np.nan)
    (mismatch,) = oracle.assess(make_trajectory("adam", [0], [[1], [1]]).case).errors
    assert (mismatch.kind, mismatch.failing.tolist()) == (Kind.NON_FINITE, [[True], [False]])


def test_a_mild_deviation_is_known_and_not_undecided(monkeypatch):
    mild = [each for each in STEP_DEVIATIONS if each.name == "optax-float32-bias-correction"]
    case, statuses = make_trajectory("adam", [0], [[1]]).case, []
    for oracle in (oracle_of("adam"), oracle_of("adam", deviations=mild)):
        tamper(oracle, monkeypatch, lambda slot, values, _: values * np.float32(1 + 3e-6))
        statuses.append(oracle.assess(case).verdict.status)
    assert statuses == [Status.UNDECIDED, Status.KNOWN]


def test_the_default_search_reaches_what_faults_need(torch):
    attempts = itertools.islice(own_search("adam", "torch").source.draws("float32", Budget(84)), 84)
    runs = [Trajectory.of(attempt.case) for attempt in attempts]
    tracks = [track for run in runs for track in run.tracks]
    assert {run.path for run in runs} == {"plain", "foreach", "fused"}
    assert {0, 256, 257} <= {size for track in tracks for size in track.param.shape}
    assert any(run.steps == 1 and run.steps_before >= 1000 and run.tracks[0].state for run in runs)
    assert any(run.steps >= 200 for run in runs)
    assert any(run.restore_before for run in runs)
    assert any(run.halve_lr_before for run in runs)
    assert any(track.missing.any() for track in tracks)
    assert any(track.layout != track.gradient_layout for track in tracks)
    assert max(len(run.tracks) for run in runs) >= 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "name", "dtype", "deviation"),
    [
        ("torch", "sgd", "bfloat16", "torch-fused-sgd-skips-half-precision-vectors"),
        ("torch", "rmsprop", "float32", "torch-centered-rmsprop-cancels"),
        ("jax", "rprop", "float32", "optax-rprop-steps-late"),
    ],
)
def test_the_search_meets_live_faults_by_itself_and_goes_on(backend, name, dtype, deviation):
    known = next(each for each in STEP_DEVIATIONS if each.name == deviation)
    pytest.importorskip(backend)
    if replay_own(fixture.load(known.fixture), known.fixture).finding is None:
        pytest.skip("it doesn't reproduce with this version or processor")
    check = explore(own_search(name, backend), dtype, Budget(28, signatures=1))
    assert deviation in check.excused
    assert (check.cases, check.findings) == (28, [])


@pytest.mark.slow
@each_deviation
def test_its_fixture_needs_this_very_deviation(deviation):
    case = fixture.load(deviation.fixture).case
    replayed = replay_case(oracle_of(case.op, deviation.backend), case)
    if replayed.finding is None:
        pytest.skip("it doesn't reproduce with this version or processor")
    assert replayed.finding.excuse == deviation.name
    others = [each for each in oracle_of(case.op, deviation.backend).deviations if each is not deviation]
    assert replay_case(oracle_of(case.op, deviation.backend, deviations=others), case).status == "failed"


@pytest.mark.slow
@each_deviation
def test_it_does_not_mask_another_fault(deviation, monkeypatch):
    stored = Trajectory.of(fixture.load(deviation.fixture).case)
    # At 0.9999, float32 can't tell which of RAdam's two rules applies.
    values = {name: value for name, value in stored.hyperparameters.items() if name != "betas"}
    gradients = np.random.default_rng(0).uniform(1, 2, (2, 2, 16)) * [[[1]], [[0.5]]]
    run = make_trajectory(stored.optimizer, np.zeros((2, 16)), gradients, stored.dtype, **values)
    oracle = oracle_of(run.optimizer, deviation.backend)
    tamper(
        oracle,
        monkeypatch,
        lambda slot, values, case: (values + 100 * run.hyperparameters["lr"]).astype(values.dtype),
    )
    assert oracle.assess(replace(run, path=stored.path, conventions=stored.conventions).case).errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "torch-fused-optimizers-ignore-strides",
        "torch-foreach-nesterov-overwrites-gradients",
        "torch-fused-sgd-wants-every-buffer",
        "optax-rprop-steps-late",
    ],
)
def test_the_repro_of_a_framework_fault_runs_without_diffcheck(name, tmp_path, python):
    deviation = next(each for each in STEP_DEVIATIONS if each.name == name)
    pytest.importorskip(deviation.backend)
    finding = replay_own(fixture.load(deviation.fixture), deviation.fixture, strict=True).finding
    if finding is None:
        pytest.skip("it doesn't reproduce with this version or processor")
    result, mismatch = python("-c", WITHOUT_DIFFCHECK, finding.save(tmp_path).with_suffix(".py")), finding.mismatches[0]
    printed = {Kind.CRASH: mismatch.detail, Kind.SIDE_EFFECT: "got changed"}.get(mismatch.kind, f"got {mismatch.got},")
    assert result.returncode == 1
    assert printed in result.stdout + result.stderr


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_a_repro_takes_the_course_that_the_check_took(backend, monkeypatch, capsys):
    """With a drawn state and every event, it passes on the real optimizer and gives the value expected of it."""
    oracle = oracle_of("adam", backend)
    attempts = own_search("adam", backend).source.draws("float32", Budget(1))
    run = next(Trajectory.of(each.case) for each in attempts if "drawn state" in each.triggers)
    track = replace(run.tracks[0], gradients=np.concatenate([run.tracks[0].gradients] * 3), missing=np.zeros(3, bool))
    run = replace(
        run, tracks=(track,), restore_before=2, halve_lr_before=3 * (backend != "jax"), grouped=backend == "torch"
    )
    tamper(oracle, monkeypatch, lambda slot, values, _: np.concatenate([values[:-1], values[-1:] + 1]))
    with pytest.raises(SystemExit) as ended:
        exec(replay_case(oracle, run.case).finding.repro(), {})
    assert ended.value.code == 0, capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, each in OPTIMIZERS.items() if each.exact_optax])
def test_the_documented_optax_recipe_is_torchs_optimizer(name, jax):
    recipe = find_backend("jax").own_function(replace(OPTIMIZERS[name], bindings={"jax": OPTIMIZERS[name].exact_optax}))
    assert diffcheck.check_optimizer(recipe, name, dtypes="float64", examples=6, strict=True).ok


def _drop(name):
    return lambda document: document.update(inputs=[each for each in document["inputs"] if each["name"] != name])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_drop("gradients 0"), "has no gradients"),
        (lambda document: document.update(inputs=[]), "must have a parameter"),
        (lambda document: document["inputs"][0].update(shape=[1, 1]), "must have gradients of shape"),
        (lambda document: document["inputs"][0].update(dtype="float64"), "must be float32"),
        (lambda document: document["options"].update(lr=-1), "no valid lr"),
        (lambda document: document["options"].update(path="fused"), "Unknown path"),
        (lambda document: document["options"].update(steps_before=3), "must have the state"),
        (lambda document: document["options"].update(restore_before="2"), "whole numbers"),
        (lambda document: document["options"].update(conventions=["none"]), "Unknown convention"),
        (lambda document: document["options"].update(conventions=3), "damaged"),
    ],
)
def test_a_damaged_fixture_is_an_error(damage, message, tmp_path):
    stored = fixture.Fixture(make_trajectory("adam", [0], [[1]]).case, "numpy")
    document, path = json.loads(fixture.encode(stored, {})[".json"]), tmp_path / "case.json"
    path.write_text(json.dumps(document))
    assert replay_own(fixture.load(path), path).status is Status.PASSED
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(UsageError, match=message):
        replay_own(fixture.load(path), path)
