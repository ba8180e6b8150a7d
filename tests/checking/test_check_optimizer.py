import functools
import importlib.util
import runpy

import pytest
from helpers import ROOT, WITHOUT_DIFFCHECK

from diffcheck import Limits, UsageError, check, check_optimizer

PLANTED = ROOT / "benchmarks" / "planted_optimizers.py"
FAMILIES = runpy.run_path(str(PLANTED))["FAMILIES"] if importlib.util.find_spec("torch") else {}
LONG_RUNS = ("the count saturates at 255", "an 8-bit count")  # half a minute each, so left to the benchmark
QUICK = {"dtypes": "float32", "examples": 26}
OWN_SGD = """
import os
import torch

class SGD(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None and p.numel() > 8:
                {fault}
        super().step()

def build(params, lr):
    return SGD(params, lr)
"""


def planted(name, fault, **settings):
    family = FAMILIES[name]
    pytest.importorskip(family.framework)
    return check_optimizer(family.build(fault), family.like, **QUICK | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"), [(name, f) for name, each in FAMILIES.items() for f in each.faults if f not in LONG_RUNS]
)
def test_a_planted_fault_is_caught_shrunk_and_described(name, fault):
    report = planted(name, fault, examples=60)
    assert report.findings, report
    assert FAMILIES[name].faults[fault] in f"{report.findings[0]}\n"
    assert sum(array.size for array in report.findings[0].case.args) <= (260 if "tail" in fault else 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_its_twin_passes(name):
    report = planted(name, None, dtypes=None, examples=40 if FAMILIES[name].framework == "torch" else 10)
    assert report.ok, report


@pytest.mark.slow
def test_a_convention_can_be_stated_and_the_rest_is_still_checked(torch):
    assert planted("Adam", "eps inside the root", conventions="eps inside the root").ok
    assert not planted("Adam", None, conventions="eps inside the root").ok


def test_two_conventions_are_named_together(torch):
    def factory(params, lr, eps):
        return FAMILIES["AdamW"].build("eps inside the root")(params, lr, (0.9, 0.999), eps, 0.3)

    limits = Limits(options={"weight_decay": 0.3})
    diagnosis = check_optimizer(factory, "adam", limits=limits, **QUICK).findings[0].diagnosis
    assert diagnosis[0] == "matches Adam with eps inside the root and decoupled, not coupled, decay"


def test_overwriting_gradients_can_be_declared(torch):
    report = planted("Adam", "decay is added into the gradient", limits=Limits(in_place="gradients"))
    assert report.ok, report
    assert "whether gradients stay unchanged" in report.not_tested


@pytest.mark.slow
def test_the_frameworks_own_convention_is_recognised(jax):
    optax = pytest.importorskip("optax")
    report = check_optimizer(lambda lr, eps: optax.adagrad(lr, 0.0, eps), "adagrad", dtypes="float32", examples=5)
    assert report.ok, report
    assert "with eps inside the root" in report.notes[0]


def test_a_transformation_that_needs_concrete_values_runs_without_jit(jax):
    optax = pytest.importorskip("optax")

    def factory(params, lr):
        descent = optax.stateless(lambda updates, _: [-lr * g if g.any() else g for g in updates])
        return optax.GradientTransformation(descent.init, descent.update)

    report = check_optimizer(factory, "sgd", dtypes="float32", examples=2)
    assert report.ok, report
    assert "without jit" in report.notes[0]


def test_a_built_in_hyperparameter_is_named_and_can_be_stated(torch):
    def factory(params, lr):
        return torch.optim.SGD(params, lr, momentum=0.9)

    assert "matches SGD with momentum=0.9" in check_optimizer(factory, "sgd", **QUICK).findings[0].diagnosis
    assert check_optimizer(factory, "sgd", limits=Limits(options={"momentum": 0.9}), **QUICK).ok


def test_a_class_or_a_partial_is_a_factory(torch):
    report = check_optimizer(functools.partial(torch.optim.Adam, betas=[0.7, 0.8], amsgrad=True), "adam", **QUICK)
    assert report.ok, report
    assert "betas=(0.7, 0.8), amsgrad=True" in report.not_tested[0]


def test_an_optimizer_that_steps_copies_of_its_parameters_fails(torch):
    report = check_optimizer(lambda params, lr: torch.optim.SGD([p.detach().clone() for p in params], lr), "sgd")
    assert "the parameter didn't move" in report.findings[0].diagnosis


def test_a_factory_that_refuses_everything_is_no_pass(torch):
    report = check_optimizer(lambda params, lr: torch.optim.SGD(params, -lr), "sgd")
    assert not report.ok
    assert not report.findings
    assert "Invalid learning rate" in str(report)


@pytest.mark.parametrize(
    ("factory", "like", "settings", "message"),
    [
        (lambda params: None, "adm", {}, "Did you mean adam"),
        (lambda params, learning_rate: None, "adam", {}, "may name lr, betas, eps.*Take learning_rate as lr"),
        (lambda params: None, "adam", {"framework": "torch"}, "returned a NoneType"),
        (lambda params: None, "adam", {"framework": "numpy"}, "Valid names: jax, torch"),
        (3, "adam", {}, "can't be called"),
        (lambda params: None, "adam", {"limits": Limits(options={"betas": (0.9, 1)})}, "betas: two numbers from 0"),
        (lambda params: None, "adam", {"limits": Limits(options={"beta": 1})}, "Unknown hyperparameter.*lr: 0 or more"),
        (lambda params: None, "sgd", {"limits": Limits(options={"nesterov": True})}, "needs a momentum"),
        (lambda params: None, "adam", {"limits": Limits(forward_only=True)}, "Valid names: contiguous"),
        (lambda params: None, "muon", {"limits": Limits(ranks=3)}, "Give some of 2"),
        (lambda params: None, "adam", {"conventions": "eps in the root"}, "Did you mean eps inside the root"),
    ],
)
def test_wrong_usage(factory, like, settings, message, torch):
    with pytest.raises(UsageError, match=message):
        check_optimizer(factory, like, **settings)


def test_check_points_to_check_optimizer():
    with pytest.raises(UsageError, match="check_optimizer"):
        check(lambda x: x, like="adam")


@pytest.mark.slow
def test_a_finding_is_stored_replayed_and_reproduced_until_it_is_fixed(torch, tmp_path, cli, python):
    module = tmp_path / "own_sgd.py"
    module.write_text(OWN_SGD.format(fault="p.data.sub_(p.grad)"))
    result = cli("check", "own_sgd:build", "--like", "sgd", "--examples", 20, "--dtypes", "float32")
    assert result.returncode == 1, result.stderr
    assert "passes at 8 elements, fails at 9" in result.stdout
    (stored,) = (tmp_path / "diffcheck-findings").glob("*.json")
    assert python("-c", WITHOUT_DIFFCHECK, stored.with_suffix(".py")).stdout.startswith("got -1.001")
    assert cli("replay", stored, "--subject", "own_sgd:build").returncode == 1
    report = check_optimizer(runpy.run_path(str(module))["build"], "sgd", examples=1, out=stored.parent)
    assert "1 stored case was replayed first." in report.notes
    assert report.findings
    module.write_text(OWN_SGD.format(fault="pass"))
    assert python("-c", WITHOUT_DIFFCHECK, stored.with_suffix(".py")).returncode == 0


def test_with_isolation_a_dying_process_is_a_finding(torch):
    namespace = {}
    exec(OWN_SGD.format(fault="os._exit(3)"), namespace)
    report = check_optimizer(namespace["build"], "sgd", isolate=True, **QUICK)
    assert "ProcessDied" in str(report.findings[0])
