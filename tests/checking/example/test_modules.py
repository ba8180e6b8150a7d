import copy
import types

import pytest

from diffcheck import UsageError, check

torch = pytest.importorskip("torch")
from example_modules import Block, Checkpointed, Fused  # noqa: E402
from torch import nn  # noqa: E402


def checked(subject, reference, *shape, **settings):
    x = torch.randn(shape or (5, 4), generator=torch.Generator().manual_seed(0))
    return check(subject, like=reference, inputs=(x,), **{"examples": 24, **settings})


@pytest.mark.rarer
def test_a_sound_module_passes_and_both_are_left_as_they_were():
    subject, reference = Fused(), Block()
    subject.extension = types  # a compiled extension can't be copied either
    before = [copy.deepcopy(each.state_dict()) for each in (subject, reference)]
    weight = reference.fc.weight
    report = checked(subject, reference)
    assert report.ok, report
    assert "Dropout was turned off in both modules." in report.notes
    assert {"gradient of fc.weight", "new value of norm.running_var"} <= {row.result for row in report.accuracy}
    for module, state in zip((subject, reference), before, strict=True):
        assert all(torch.equal(module.state_dict()[name], each) for name, each in state.items())
        assert module.training and module.drop.p == 0.5 and all(each.grad is None for each in module.parameters())
    assert reference.fc.weight is weight


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "title", "shown"),
    [("gradient", "wrong gradient of norm.weight", ""), ("eval", "wrong output", "only with self.training=False")],
)
def test_a_fault_is_found(fault, title, shown):
    finding = checked(Fused(fault), Block(), examples=12).findings[0]
    assert finding.title == title and shown in str(finding)


@pytest.mark.slow
def test_a_repro_rebuilds_the_module(tmp_path, python):
    finding = checked(Fused("variance"), Block(), examples=12).findings[0]
    assert finding.title == "wrong new value of norm.running_var"
    script = finding.save(tmp_path).with_suffix(".py")
    assert "got" in (failed := python(script)).stdout and failed.returncode == 1, failed.stderr
    assert python(script, FIXED="1").returncode == 0


@pytest.mark.slow
def test_in_a_repro_a_checkpoint_runs_again_on_the_cases_parameters(tmp_path, python):
    finding = checked(Checkpointed(4, 3), nn.Linear(4, 3), examples=12).findings[0]
    assert finding.title == "wrong gradient of input"
    script = finding.save(tmp_path).with_suffix(".py")
    assert (python(script).returncode, python(script, FIXED="1").returncode) == (1, 0)


def test_a_hook_on_a_parameter_is_a_part_of_its_gradient():
    subject = nn.Linear(4, 3)
    subject.bias.register_hook(lambda g: g * 1.01)
    assert checked(subject, nn.Linear(4, 3)).findings[0].title == "wrong gradient of bias"


def test_parameters_pair_by_shape_only_where_that_is_unambiguous():
    renamed = nn.Sequential(nn.Identity(), nn.Linear(4, 3))
    report = checked(renamed, nn.Linear(4, 3))
    assert report.ok and "1.weight with weight" in str(report)
    two = [nn.Linear(4, 4, bias=False) for _ in range(4)]
    with pytest.raises(UsageError, match=r"function has: 2.weight \[4, 4\], 3.weight .* reference has: 0.weight"):
        checked(nn.Sequential(nn.Identity(), nn.Identity(), *two[:2]), nn.Sequential(*two[2:]))
    with pytest.raises(UsageError, match=r"function has: none. Only the reference has: bias \[3\]"):
        checked(nn.Linear(4, 3, bias=False), nn.Linear(4, 3))


def test_tied_and_frozen_parameters():
    reference = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    reference[2].weight = reference[0].weight
    reference[0].bias.requires_grad_(False)
    report = checked(copy.deepcopy(reference), reference)
    assert report.ok and "the gradients of 0.bias" in report.not_tested
    assert [row.result for row in report.accuracy if "weight" in row.result] == ["gradient of 0.weight"]


def test_each_module_keeps_a_buffer_that_no_checkpoint_holds():
    class Turned(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.register_buffer("rates", base ** -torch.arange(4.0), persistent=False)

        def forward(self, x):
            return (x * self.rates).sin()

    assert checked(Turned(10), Turned(10)).ok
    assert checked(Turned(11), Turned(10)).findings


def test_the_report_says_when_parameters_are_not_checked():
    layer = nn.Linear(4, 3)
    assert "parameters weight, bias, which only one side has" in str(checked(layer, lambda x: layer.forward(x)))
    assert "the module's parameters" in str(check(nn.PReLU(init=0.01), "leaky_relu", dtypes="float32", examples=20))


def test_a_module_without_a_backward_is_checked_forward_only():
    class Compiled(nn.Linear):
        def forward(self, x):
            return torch.from_numpy(x.numpy() @ self.weight.detach().numpy().T) + self.bias.detach()

    report = checked(Compiled(4, 3), nn.Linear(4, 3))
    assert report.ok and "The function has no backward, so only the forward pass was checked." in report.notes
