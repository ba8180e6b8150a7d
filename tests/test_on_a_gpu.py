"""What users do with a GPU. Each test skips where its backend sees none."""

import numpy as np
import pytest
from helpers import ROOT, only_finding

import diffcheck
from diffcheck import Limits, check
from diffcheck.running.registry import why_unavailable

DEVICE = "cuda"
pytestmark = pytest.mark.rarer


def on_a_gpu(backend):
    if reason := why_unavailable(backend, DEVICE):
        pytest.skip(reason)
    return __import__(backend)


@pytest.fixture
def torch():
    torch = on_a_gpu("torch")
    torch.manual_seed(0)
    return torch


@pytest.mark.parametrize(("example", "backend"), [("triton_softmax", "torch"), ("cupy_rms_norm", "cupy")])
def test_the_example_kernels(example, backend, python):
    on_a_gpu(backend)
    result = python(ROOT / "examples" / f"{example}.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_sound_rewrite_of_each_kind_of_call_passes(torch):
    from example_kernels import KINDS

    def checked(kind):
        inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), kind.inputs())
        try:
            return check(kind.sound, like=kind.reference, inputs=inputs, examples=30)
        except diffcheck.UsageError as error:
            return error

    reports = {name: checked(kind) for name, kind in KINDS.items()}
    failed = [f"{name}: {report}" for name, report in reports.items() if not getattr(report, "ok", False)]
    assert not failed, "\n".join(failed)


def test_a_module_passes_and_a_wrong_gradient_of_its_parameter_is_found(torch, tmp_path, python):
    from example_modules import Block, Fused

    x, reference = torch.randn(5, 4, device=DEVICE), Block().to(DEVICE)
    assert (report := check(Fused().to(DEVICE), like=reference, inputs=(x,), examples=24)).ok, str(report)
    finding = check(Fused("gradient").to(DEVICE), like=reference, inputs=(x,), examples=12).findings[0]
    assert finding.title == "wrong gradient of norm.weight"
    failed = python(finding.save(tmp_path).with_suffix(".py"))
    assert "got" in failed.stdout and failed.returncode == 1, failed.stderr


@pytest.fixture(params=["cpu", DEVICE])
def default_device(request, torch):
    with torch.device(request.param):
        yield


@pytest.mark.parametrize("is_spec", [False, True])
def test_a_reference_may_name_the_device_and_close_over_its_tensors(is_spec, torch, default_device):
    scale = torch.rand(8, device=DEVICE)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0] * torch.full((8,), 2.0, device=DEVICE)

    def reference(x):
        return Square.apply(x) * scale + torch.arange(8, device=DEVICE) + torch.ones(8).to(x.device)

    settings = {"like": reference, "inputs": (torch.randn(3, 8, device=DEVICE),), "examples": 12}
    if is_spec:
        settings = {"like": diffcheck.Spec("x[B, 8]", reference), "device": DEVICE, "dtypes": "float32", "examples": 12}
    assert (report := check(lambda x: reference(x), **settings)).ok and "finite diff" not in str(report), str(report)
    assert check(lambda x: reference(x) * 1.001, **settings).findings
    assert (
        check(lambda x: reference(x * 1.001 - x.detach() * 0.001), **settings).findings[0].title
        == "wrong gradient of x"
    )


def test_a_reference_optimizer_may_name_the_device(torch, default_device):
    class Momentum(torch.optim.SGD):
        gain = 1.0

        def __init__(self, params, lr=0.1):
            super().__init__(params, lr)

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    moment = self.state[p].setdefault("moment", torch.zeros(p.shape, dtype=p.dtype, device=DEVICE))
                    p.sub_(moment.mul_(0.9).add_(p.grad), alpha=group["lr"] * self.gain)

    settings = {"like": Momentum, "device": DEVICE, "dtypes": "float32", "examples": 6}
    assert (report := diffcheck.check_optimizer(Momentum, **settings)).ok, str(report)
    assert diffcheck.check_optimizer(type("Eager", (Momentum,), {"gain": 1.01}), **settings).findings


def test_what_the_example_keeps_on_the_cpu_stays_there(torch, tmp_path, python):
    from example_modules import counted, counted_twice

    inputs = (torch.tensor(2.0), torch.randn(3, 8, device=DEVICE))
    assert (report := check(lambda *x: counted(*x), like=counted, inputs=inputs, examples=12)).ok, str(report)
    finding = only_finding(check(counted_twice, like=counted, inputs=inputs, examples=12))
    assert finding.title == "wrong new value of calls" and f"({DEVICE})" in str(finding)
    script = finding.save(tmp_path).with_suffix(".py")
    assert [python(script, **fixed).returncode for fixed in ({}, {"FIXED": "1"})] == [1, 0]


def test_a_reference_may_autocast_on_the_gpu(torch):
    def reference(x, w):
        with torch.autocast("cuda", torch.bfloat16):
            return (x @ w).float().tanh()

    inputs = (torch.randn(3, 8, device=DEVICE), torch.randn(8, 5, device=DEVICE))
    report = check(lambda x, w: (x.bfloat16() @ w.bfloat16()).float().tanh(), reference, inputs=inputs, examples=30)
    assert report.ok, str(report)


def test_tf32_fails_unless_it_is_stated(torch):
    def matmul(a, b):
        torch.backends.cuda.matmul.allow_tf32 = True
        return a @ b

    settings = {"like": "matmul", "device": DEVICE, "dtypes": "float32", "examples": 60, "framework": "torch"}
    assert check(matmul, **settings).findings
    assert (report := check(matmul, precision="tf32", **settings)).ok, str(report)


def test_a_lambda_is_isolated_after_a_backward_pass(torch):
    torch.ones(1, requires_grad=True).sum().backward()
    for device in ("cpu", DEVICE):
        settings = {"framework": "torch", "device": device, "dtypes": "float32", "examples": 20}
        assert (report := check(lambda x: x.sin(), "sin", isolate=True, **settings)).ok, str(report)


LOSES_THE_CONTEXT = """
import torch, diffcheck
def embedding(table, ids):
    return torch.nn.functional.embedding(ids + (ids.numel() > 100) * 10**6, table)
print(diffcheck.check(embedding, "embedding", device="cuda", dtypes="float32"))
"""


def test_a_device_side_assert_is_a_finding(torch, python):
    result = python("-c", LOSES_THE_CONTEXT)
    assert "destroyed the GPU context" in result.stdout, result.stdout + result.stderr


def test_a_large_case_is_judged_on_the_gpu(torch):
    on_a_gpu("cupy")
    limits = Limits(sizes={"...": 128, "N": 65_536}, ranks=2, contiguous=True)
    settings = {"like": "softmax", "device": DEVICE, "dtypes": "bfloat16", "examples": 2, "limits": limits}
    assert (report := check(lambda x: x.softmax(-1), framework="torch", **settings)).ok, str(report)


def test_the_tracer_names_the_op(torch):
    weight = torch.tensor([0.0, 4.0], device=DEVICE, requires_grad=True)
    with pytest.raises(diffcheck.NonFiniteError, match="the gradient of sqrt"), diffcheck.trace():
        weight.sqrt().sum().backward()


def test_an_example_call_in_jax():
    jax = on_a_gpu("jax")
    inputs = (jax.numpy.linspace(-2, 2, 24).reshape(3, 8),)
    settings = {"like": lambda x: x / (1 + jax.numpy.exp(-x)), "inputs": inputs, "limits": Limits(sizes="example")}
    assert (report := check(jax.nn.silu, examples=20, **settings)).ok, str(report)
    assert check(jax.nn.gelu, examples=5, **settings).findings


def test_an_example_call_in_cupy():
    cupy = on_a_gpu("cupy")
    settings = {"like": lambda x: np.tanh(x), "inputs": (cupy.linspace(-2, 2, 24, dtype="float32"),), "examples": 20}
    assert (report := check(lambda x: cupy.tanh(x), **settings)).ok, str(report)
    assert only_finding(check(lambda x: cupy.clip(x, -1, 1), **settings)).title == "wrong output"


def test_a_whole_model_and_its_training_step(torch, default_device):
    import tiny_models as tiny

    original, ids = (each.to(DEVICE) for each in tiny.decoder())
    sound = tiny.changed(original, "blocks.1.attention", tiny.Sdpa).bfloat16()
    assert (report := diffcheck.check_model(sound, like=original, inputs=(ids,))).ok, report
    wrong = tiny.changed(sound, "blocks.1.mlp.act", tiny.CustomSilu, gain=1.03)
    assert diffcheck.check_model(wrong, like=original, inputs=(ids,)).findings[0].layer == "blocks.1.mlp.act"
    with diffcheck.audit() as block:
        wrong(ids)["logits"].square().mean().backward()
    assert [each.op for each in block.report.findings] == ["Silu"], block.report


def test_a_users_reference_gives_the_truth_of_a_large_example_on_the_gpu(torch):
    def reference(x, w):
        return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype) * w

    inputs = tuple(torch.randn(shape, device=DEVICE).bfloat16() for shape in ((2048, 4096), (4096,)))
    settings = {"like": reference, "inputs": inputs, "examples": 2, "limits": Limits(sizes="example")}
    report = check(lambda x, w: torch.nn.functional.rms_norm(x, (4096,), w, 1e-6), **settings)
    assert report.ok and report.accuracy, str(report)
    assert check(lambda x, w: torch.nn.functional.rms_norm(x, (4096,), w, 1e-6) * 1.02, **settings).findings
