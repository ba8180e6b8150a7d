import os
import runpy
import textwrap
import time
from functools import partial

import numpy as np
import pytest
from helpers import SUPPORT, make_case, make_subject, only_finding, with_gradient

from diffcheck import Limits, Spec, UsageError, check, check_optimizer
from diffcheck.core.verdict import Status
from diffcheck.findings import fixture
from diffcheck.findings.deviation import Deviation, deviations_for
from diffcheck.ops import CATALOGUE
from diffcheck.running.constants import constants_of
from diffcheck.running.subject import Callee
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.search.calls.pace import Pace

torch = pytest.importorskip("torch")
import reach_kernels as kernels  # noqa: E402
from torch.nn import functional as F  # noqa: E402

pytestmark = pytest.mark.rarer
FAULTS = [
    (kernels.with_a_frozen_operand, "multiply", "only when b needs no gradient"),
    (kernels.with_one_tensor, "multiply", "only when a and b are one tensor"),
    (kernels.under_no_grad, "tanh", "only when it runs under no_grad"),
    (kernels.with_a_cache, "abs", "only when an earlier call had other values in the same memory"),
    (kernels.with_int32_ids, "embedding", "only when ids is int32"),
    (kernels.with_a_negative_alpha, "elu", "only with alpha=-2.0"),
]
LACKING = [
    (kernels.consuming_its_state, "exp", "backward-twice"),
    (kernels.swallowing, "relu", "keeps-nan"),
    (kernels.spreading, "embedding", "keeps-nan"),
    (kernels.returning_its_input, "relu", "fresh-outputs"),
    (kernels.returning_a_buffer, "sin", "fresh-outputs"),
]


def checked(function, like, **settings):
    framework = "numpy" if function is kernels.returning_a_buffer else "torch"
    return check(function, like, **{"framework": framework, "dtypes": "float32", "examples": 30, **settings})


def named(row):
    return getattr(row, "__name__", "")


@pytest.mark.parametrize(("function", "like", "said"), FAULTS, ids=named)
def test_a_way_of_calling_is_reached_named_and_replayed(function, like, said, tmp_path, monkeypatch):
    finding = only_finding(checked(function, like, out=tmp_path))
    assert any(said in note for note in finding.diagnosis), finding
    assert finding.case.size <= 8
    assert checked(function, like, out=tmp_path, examples=1).findings[0].case.pattern == finding.case.pattern
    monkeypatch.setenv("FIXED", "1")
    assert (report := checked(function, like, out=tmp_path)).ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "like", "lacked"), LACKING, ids=named)
def test_a_property_warns_unless_it_is_required(function, like, lacked, monkeypatch):
    report = checked(function, like, strict=True)
    assert report.ok and lacked in [each.excuse for each in report.warnings], str(report)
    assert checked(function, like, require=lacked).findings
    monkeypatch.setenv("FIXED", "1")
    assert (report := checked(function, like, require=lacked)).ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "like", "third"), [*FAULTS, *LACKING, (kernels.with_offsets_in_int32, "tanh", "")], ids=named
)
def test_the_repro_fails_until_the_fault_is_mended(function, like, third, tmp_path, monkeypatch, capsys):
    require = [third] if (function, like, third) in LACKING else []
    path = checked(function, like, require=require, dtypes="float32" if third else "float16").findings[0].save(tmp_path)
    for fixed, status in (("", 1), ("1", 0)):
        monkeypatch.setenv("FIXED", fixed)
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(path.with_suffix(".py")))
        assert ended.value.code == status and "got" in capsys.readouterr().out
    if require:
        assert fixture.load(path).require == (third,)


def wrong_where(condition):
    def softmax(x):
        rows = x.numel() // x.shape[-1]
        return x.softmax(-1) * (1.5 if condition(rows, x.shape[-1]) else 1)

    return softmax


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    [
        lambda rows, n: n > 5000 and n % 128 == 0,
        lambda rows, n: rows > 2**16 and n > 1,
        lambda rows, n: n == 1234,
        lambda rows, n: n > 1000 and n % 37 == 0,
        lambda rows, n: rows >= 512 and n >= 256,
    ],
)
def test_sizes_are_crossed_and_read_from_the_code(condition, monkeypatch):
    for part in ("ARRAY", "DIAGNOSIS"):
        monkeypatch.setattr(f"diffcheck.search.shrink._{part}_BUDGET", 0)
    assert checked(wrong_where(condition), "softmax", examples=200, dtypes="bfloat16").findings


def test_limits_hold_for_the_rarer_cases_too():
    def relu(x):
        assert x.is_contiguous() and max(x.shape, default=0) <= 1000 and x.numel() % 8 in (0, 1)
        return x.relu()

    limits = Limits(sizes={"...": range(8, 1001, 8)}, contiguous=True)
    report = checked(relu, "relu", limits=limits, examples=200)
    assert report.ok and "raises" not in str(report) and "largest allowed" in report.reached, str(report)
    assert checked(kernels.with_int32_ids, "embedding", limits=Limits(other_ids=False)).ok
    assert checked(kernels.with_a_negative_alpha, "elu", limits=Limits(options={"alpha": [1.0, 3.0]})).ok


@pytest.mark.slow
def test_a_kernel_may_refuse_a_rare_case_but_not_fail_to_launch():
    def refusing(message):
        def tanh(x):
            if max(x.shape, default=0) > 60_000:
                raise RuntimeError(message)
            return x.tanh()

        return checked(tanh, "tanh", examples=200)

    assert (report := refusing("too long")).ok and any("too long" in each for each in report.not_tested)
    assert (
        "passes at x.shape[0] = 60000, fails at 60001" in refusing("CUDA error: invalid argument").findings[0].diagnosis
    )


def test_a_kernel_that_works_in_place_is_spared():
    def add(a, b):
        assert a is not b
        return a.add_(b)

    limits = Limits(in_place="a", broadcast=False)
    report = checked(add, "add", limits=limits)
    assert report.ok and not report.warnings and "raises" not in str(report), str(report)
    with pytest.raises(UsageError, match="in_place"):
        checked(add, "add", limits=limits, require="backward-twice")


def test_a_nan_may_spread_where_torchs_does():
    report = checked(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), "attention", require="keeps-nan")
    assert report.ok and "keeps-nan" in report.reached, str(report)


@pytest.mark.slow
def test_a_nan_in_an_ignored_row_need_not_reach_its_gradient():
    def skipping(logits, target):
        return F.cross_entropy(logits.masked_fill((target == -100)[:, None], 0), target, reduction="sum")

    inputs = (torch.linspace(-2, 2, 20).view(4, 5), torch.tensor([2, -100, 4, -100]))
    like = partial(F.cross_entropy, reduction="sum")
    assert (report := checked(skipping, like, inputs=inputs, require="keeps-nan", examples=200)).ok, str(report)


@pytest.mark.slow
def test_int32_targets_are_judged_although_the_reference_refuses_them():
    def loss(logits, target):
        return F.cross_entropy(logits, target.long() * (target.dtype == torch.int64))

    inputs = (torch.linspace(-2, 2, 20).view(4, 5), torch.tensor([2, 1, 4, 1]))
    assert "is int32" in str(checked(loss, lambda x, target: F.cross_entropy(x, target), inputs=inputs).findings[0])


def test_a_required_property_that_no_case_can_judge_is_no_pass():
    report = checked(torch.tanh, "tanh", require="keeps-nan", limits=Limits(values=(-1, 1), forward_only=True))
    assert report.problems == ["keeps-nan is required, but no case could judge it"]


def test_an_unused_output():
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(context, first, second):
            return None if first is None or second is None else first * 2 + second * 3

    finding = only_finding(checked(Both.apply, Spec("x[...]", lambda x: (x * 2, x * 3))))
    assert "leaves out the outputs" in str(finding)


def test_another_sign_of_an_examples_number_warns():
    inputs = (torch.linspace(-2, 2, 12).view(3, 4), 1.0)
    report = checked(kernels.with_a_negative_alpha, lambda x, alpha: F.elu(x, alpha), inputs=inputs)
    assert report.ok and "beyond the example" in [each.excuse for each in report.warnings]


def test_steps_by_axis():
    def pool(x, kernel_size, stride):
        return F.avg_pool2d(x, kernel_size, stride[::-1] if isinstance(stride, tuple) else stride)

    assert isinstance(checked(pool, "avg_pool2d").findings[0].case.options["stride"], tuple)


def test_jax_has_another_path_without_gradients(jax):
    tanh = jax.custom_vjp(lambda x: jax.numpy.sin(x))
    tanh.defvjp(lambda x: (jax.numpy.tanh(x),) * 2, lambda y, g: (g * (1 - y * y),))
    assert "no_grad" in str(only_finding(checked(tanh, "tanh", framework="jax", examples=4)))


@pytest.mark.parametrize("is_wrong", [lambda sizes: sizes[-1] == 0, lambda sizes: sizes[0] == 2048])
def test_an_optimizers_empty_tensors_and_whole_chunks(is_wrong):
    class Descent(torch.optim.SGD):
        def step(self):
            if not is_wrong([each.numel() for group in self.param_groups for each in group["params"]]):
                super().step()

    assert check_optimizer(lambda params, lr: Descent(params, lr), "sgd", dtypes="float32", examples=20).findings


BLOCK = 96


class Tiled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.most = 7000

    def forward(self, x, step=24):
        return with_gradient(x, abs)[: 1 << 11 : BLOCK]


def test_constants_are_read_from_code_globals_defaults_and_attributes():
    module = torch.nn.Sequential(Tiled())
    assert constants_of(torch.no_grad()(lambda x: module(x) + 333)) == [24, 96, 333, 2048, 7000]
    assert constants_of(F.layer_norm, torch.sin) == []


def test_a_slow_function_is_spared_the_sizes_at_which_it_would_crawl(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    pace = Pace(lambda sizes: clock.__setitem__(0, clock[0] + 1e-3 + 1e-8 * sizes.get("N", 2) ** 2))
    assert pace.seconds({"N": 65_600, "B": 2}) == pytest.approx(43, rel=0.1)
    assert pace.seconds({"N": 2, "B": 65_600}) == 0


def test_too_little_time_says_what_was_left_out():
    def slow(x):
        time.sleep(0.002)
        return x.tanh()

    report = checked(slow, "tanh", examples=100_000, time=1)
    assert report.cases < 1000 and "for lack of time" in str(report)
    assert not checked(slow, "tanh", time=1e-6).ok
    assert not checked(slow, "tanh", examples=100_000, time=0.5, require="keeps-nan").ok
    with pytest.raises(UsageError, match="time="):
        checked(slow, "tanh", time="30s")


def test_more_time_searches_on():
    calls = iter(range(10**9))
    report = checked(lambda x: x.tanh() * (1 + (next(calls) > 600)), "tanh", examples=10, time=300)
    assert report.findings and report.cases > 30


def test_a_long_check_shows_its_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("diffcheck.checking.progress._SHOWN_AFTER", 0)
    assert checked(torch.tanh, "tanh").ok and not capsys.readouterr().err
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert checked(torch.tanh, "tanh").ok and "float32: the examples" in capsys.readouterr().err


def test_a_case_that_can_kill_torch_is_run_in_a_child():
    options = {"stride": 2, "padding": 1, "dilation": 2, "groups": 1}
    arrays = {"x": np.ones((2, 2, 1)), "weight": np.ones((1, 2, 1)), "bias": [0]}
    case = make_case("conv1d", options=options, layouts={"x": "transposed"}, **arrays)

    def status(function):
        subject = make_subject("torch", Callee(function, "subject", ()))
        known = deviations_for(Deviation, "conv1d", "torch")
        return CallOracle(CATALOGUE["conv1d"], subject, deviations=known).assess(case).verdict.status

    def only_bias(x, weight, bias):
        return (bias + 0 * (x.sum() + weight.sum())).expand(2, 1, 2)

    assert status(only_bias) is Status.PASSED
    assert status(lambda *arrays: only_bias(*arrays) + 1) is Status.FAILED
    assert status(lambda x, *others: only_bias(x, *others) if x.stride() == (2, 1, 1) else os.abort()) is Status.FAILED
    assert status(lambda *arrays: (F.conv1d(*arrays, **options), os.abort())) is Status.UNSUPPORTED


@pytest.mark.slow
def test_a_function_that_kills_the_process_leaves_its_case(python, cli, tmp_path):
    died = cli("check", "reach_kernels:dying", "--like=sin", "--framework=numpy", PYTHONPATH=str(SUPPORT))
    assert "the process ended during this case" in died.stderr and "--isolate" in died.stderr
    (path,) = (tmp_path / "diffcheck-findings").glob("*.json")
    replayed = cli("replay", path, "--subject=reach_kernels:dying", "--isolate", PYTHONPATH=str(SUPPORT))
    assert "SIGABRT" in replayed.stdout


@pytest.mark.slow
def test_a_case_that_kills_a_worker_is_saved(cli, tmp_path):
    source = """
        import os, diffcheck
        @diffcheck.op("x[...]", torch=lambda x: os.abort() if x.numel() > 100 else -x)
        def deadly(xp, x):
            return -x, lambda g: -g
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    result = cli("run", "deadly", "--module=mine", "--backends=torch", "--paths=eager", "--dtypes=float32", "-n1")
    (path,) = (tmp_path / "diffcheck-findings").glob("*.json")
    assert result.returncode == 1 and str(path) in result.stderr and fixture.load(path).case.size > 100
