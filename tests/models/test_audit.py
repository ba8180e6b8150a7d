"""`audit` judges the ops of a real step."""

import copy
import inspect

import pytest

import diffcheck

torch = pytest.importorskip("torch")

import tiny_models as tiny  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

aten = torch.ops.aten


def audited(step, **settings):
    with diffcheck.audit(**settings) as block:
        step()
    return block.report


def training(model, ids, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **settings)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids)["logits"].flatten(0, 1), ids.flatten()).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(torch.float32, {}), pytest.param(torch.bfloat16, {"foreach": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_healthy_step_is_quiet_and_keeps_its_bits(dtype, settings):
    model, ids = tiny.decoder()
    model = tiny.changed(model, "blocks.0.mlp.act", tiny.CustomSilu).to(dtype).train()
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    report = audited(training(model, ids, **settings))
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    training(twin, ids, **settings)()
    assert report.ok and not report.warnings and {"Silu", "matmul", "softmax_backward", "addcdiv"} <= set(report.ops), (
        report
    )
    assert "bernoulli: it draws random numbers" in report.not_tested and torch.equal(after, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_an_id_that_comes_512_times_in_bfloat16(live, tmp_path, python):
    live("torch-half-precision-accumulator")
    model = nn.Sequential(nn.Embedding(100, 4)).bfloat16()
    ids = torch.cat([torch.full((512,), 7), torch.arange(20, 60)])
    with diffcheck.audit(out=tmp_path) as block:
        for each in (ids[-40:], ids[-40:], ids):  # the third call of a site is judged for its repeats alone
            model(each).sum().backward()
            line = inspect.currentframe().f_lineno - 1
    (finding,) = block.report.findings
    assert (finding.op, finding.layer, finding.line) == ("embedding_dense_backward", "0", line)
    assert (
        "got 256, expected 512" in str(finding)
        and finding.case.size <= 1024
        and "in float32 it is right" in str(finding)
    )
    result = python(*tmp_path.glob("*.py"))
    assert result.returncode == 1 and "got 256.0, expected 512.0" in result.stdout, result.stderr


class Faulty(TorchDispatchMode):
    """Stands for a device whose kernel is wrong. The shadow's float64 is left alone."""

    def __init__(self, op, spoil):
        super().__init__()
        self.op, self.spoil = op, spoil

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is self.op and result.dtype is not torch.float64:
            self.spoil(result)
        return result


@pytest.mark.parametrize(
    ("op", "name", "where", "dtype", "gain"),
    [
        (aten.silu.default, "silu", "the forward pass, in layer blocks.0.mlp.act", torch.float32, 1.001),
        (aten._softmax_backward_data.default, "softmax_backward", "the backward of softmax", torch.float32, 1.001),
        (aten.addcdiv_.default, "addcdiv", "the optimizer's step", torch.float32, 1.001),
        pytest.param(
            aten.bmm.default, "matmul", "in layer blocks.0.attention", torch.bfloat16, 1.02, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_a_wrong_kernel_is_found_in_each_pass(op, name, where, dtype, gain):
    model, ids = tiny.decoder()
    model.blocks = model.blocks[:1]
    with Faulty(op, lambda result: result.mul_(gain)):
        report = audited(training(model.to(dtype), ids))
    assert {each.op for each in report.findings} == {name} and where in str(report.findings[0]), report


@pytest.mark.parametrize("gain", [1.0, 1.001])
def test_a_fused_optimizer_under_a_loss_scaler_is_judged(gain):
    class FaultyAdam(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is aten._fused_adamw_.default and args[0][0].dtype is torch.float32:
                args[0][0].mul_(gain)
            return result

    torch.manual_seed(0)
    weight, scaler = torch.randn(20, 30, requires_grad=True), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = torch.optim.AdamW([weight], fused=True)
    with FaultyAdam():
        report = audited(lambda: (scaler.scale(weight.sin().sum()).backward(), scaler.step(optimizer)))
    assert not report.not_tested and [each.op for each in report.findings] == ([] if gain == 1 else ["fused_adamw"])


def test_a_fault_stays_a_finding_when_a_later_call_raises(monkeypatch):
    def refusing(call):
        raise RuntimeError("no float32 kernel")

    monkeypatch.setattr("diffcheck.backends.torch.auditing.judge.suspicion_of", refusing)
    x = torch.linspace(-2, 2, 8, dtype=torch.bfloat16)
    with Faulty(aten.silu.default, lambda result: result.mul_(2)):
        report = audited(lambda: nn.functional.silu(x.exp()))
    assert not report.ok and "no float32 kernel" in str(report.findings[0])


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.002), (torch.bfloat16, 1.03)], ids=str)
def test_a_custom_backward_is_held_to_its_own_forward(dtype, gain, python, tmp_path):
    torch.manual_seed(0)
    x, apply = torch.randn(2, 64, dtype=dtype, requires_grad=True), tiny.Silu.apply
    assert audited(lambda: apply(x, 1.0).sum().backward()).ops["Silu"] == 1

    def twice():
        first = apply(x, gain)
        (first + apply(x, gain)).sum().backward()

    (finding,) = audited(twice).findings
    assert finding.op == "Silu" and "gradient of x0" in str(finding) and finding.case.size < x.numel()
    if dtype is torch.float32:
        assert "allowed error" in (result := python(finding.save(tmp_path).with_suffix(".py"))).stdout, result.stderr
        assert result.returncode == 1


@torch.library.custom_op("diffcheck_tests::cube", mutates_args=())
def cube(x: torch.Tensor, slope: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy().astype("float32") ** 3).to(x.dtype)


cube.register_autograd(
    lambda ctx, g: (g * ctx.inputs[1] * ctx.inputs[0] ** 2, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs),
)


def test_so_is_a_custom_op():
    x = torch.linspace(-2, 2, 6, requires_grad=True)
    assert audited(lambda: cube(x, 3.0).sum().backward()).ops["cube"] == 1
    assert [each.op for each in audited(lambda: cube(x, 2.0).sum().backward()).findings] == ["cube"]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g


def test_a_straight_through_estimator_is_a_warning():
    x = torch.linspace(-2.2, 2.2, 8, requires_grad=True)
    report = audited(lambda: StraightThrough.apply(x).sum().backward())
    assert report.ok and [each.op for each in report.warnings] == ["StraightThrough"]


def test_a_function_that_was_once_the_identity_is_still_judged():
    class Relu(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.relu())
        backward = staticmethod(lambda ctx, g: 2 * g)

    batches = [torch.linspace(low, 2, 8, requires_grad=True) for low in (1, -1)]
    report = audited(lambda: [Relu.apply(x).sum().backward() for x in batches])
    assert [each.op for each in (*report.warnings, *report.findings)] == ["Relu", "Relu"]


def test_a_call_in_doubt_is_no_pass():
    x = torch.linspace(-2, 2, 8, dtype=torch.bfloat16)
    with Faulty(aten.silu.default, lambda result: result.mul_(1.1)):
        report = audited(lambda: nn.functional.silu(x.exp()))
    assert report.cases and not report.findings and not report.ok and "silu (the forward pass" in report.problems[0]


def test_repeats_are_sampled():
    x = torch.ones(4)
    report = audited(lambda: [x.exp() for _ in range(100)])
    assert report.cases == 7 and "passed over: 93" in str(report)


@pytest.mark.slow
def test_compiled_code_is_said_to_run_eagerly():
    compiled = torch.compile(lambda x: x.exp(), backend="eager")
    assert "compiled code: it ran without torch.compile" in str(audited(lambda: compiled(torch.ones(3))))


def test_a_block_without_an_op_is_no_pass():
    with diffcheck.audit() as block:
        assert not block.report.ok
    assert not block.report.ok and "no op was judged" in block.report.problems[0]


SCRIPT = """import sys, torch
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: float(sys.argv[1]) * g)
Double.apply(torch.ones(2, requires_grad=True)).sum().backward()
sys.exit(int(sys.argv[2]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [(("3", "0"), 1, "train.py line 5"), (("2", "0"), 0, "audit: ok"), (("2", "5"), 2, "audit: ok")],
)
def test_the_command(arguments, status, says, cli, python, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = cli("audit", "train.py", *arguments)
    assert result.returncode == status and says in result.stdout, result.stdout + result.stderr
    repros = list(tmp_path.glob("diffcheck-findings/*.py"))
    assert ["got 3.0, expected" in python(each, "3").stdout for each in repros] == [True] * (status == 1)
