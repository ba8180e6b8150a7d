"""Imprecise is not wrong: it is a warning, and only in an op that mixes elements."""

import numpy as np
import pytest
from helpers import assess, example_verdict, make_case

from diffcheck import Limits, Spec, check
from diffcheck.native.namespace import Namespace
from diffcheck.ops import CATALOGUE

FLOAT32 = {"dtypes": "float32", "examples": 80}
GEOMETRY = {"options": {"groups": 1}}
LAST = {"options": {"axis": -1}}


def forward(op, **inputs):
    return make_case(op, **inputs).with_upstream()


SKIPS_THE_INPUT = {"groups": 1, "stride": 3, "padding": 2}
ONLY_PADDING = forward("conv1d", x=np.ones((1, 32, 1)), weight=np.ones((1, 32, 1)), bias=[0], options=SKIPS_THE_INPUT)
ONES = np.ones((1, 1024, 1))
LONG_SUM = forward("conv1d", x=ONES, weight=ONES, bias=[0], options={"groups": 1, "padding": 1})


@pytest.mark.parametrize(
    ("case", "got", "excuse"),
    [
        (forward("conv1d", x=[[[0, 0, 1]]], weight=[[[1, 0, 0]]], bias=[0], **GEOMETRY), [[[-3.7e-9]]], "imprecise"),
        (forward("conv1d", x=[[[0, 0, 1]]], weight=[[[1, 0, 0]]], bias=[0], **GEOMETRY), [[[1e-4]]], None),
        (forward("conv1d", x=[[[0.1, 90]]], weight=[[[1]]], bias=[0], **GEOMETRY), [[[0.09999847, 90]]], "imprecise"),
        (forward("conv1d", x=[[[0.1, 90]]], weight=[[[1]]], bias=[0], **GEOMETRY), [[[0.099, 90]]], None),
        (ONLY_PADDING, [[[0, -2e-6]]], "imprecise"),
        (ONLY_PADDING, [[[0, 1e-3]]], None),
        (LONG_SUM, [[[0, 1024, 0.004]]], "imprecise"),
        (LONG_SUM, [[[0, 1024, 0.1]]], None),
        (forward("cumsum", x=[0.1, 90], **LAST), [0.09999847, 90.1], "imprecise"),
        (forward("cumsum", x=[0.1, 0, 90], **LAST), [0.09999847, 0.1000002, 90.1], "imprecise"),  # the second by less
        (forward("cumsum", x=[0.1, 90], **LAST), [np.nan, 90.1], None),
        (forward("cumsum", x=[[0.1, 0], [90, 0]], **LAST), [[0.09999847, 0.1], [90, 90]], None),  # another row's
        (forward("relu", x=[0.1, 90]), [0.09999847, 90], None),
        (forward("glu", x=[0.1, 90, 50, 50], **LAST), [0.09999847, 90], None),
        (forward("amax", x=[0.1, -90], options={"axis": -1, "keepdims": False}), 0.09999847, None),
    ],
)
def test_an_error_counts_against_what_its_row_mixes(case, got, excuse):
    def kernel(*arrays, **options):
        return np.asarray(got, np.float32)

    assessment = assess(kernel, case)
    assert [name for name, _ in assessment.excused] == ([excuse] if excuse else [])
    assert assessment.verdict.status == ("passed" if excuse else "failed")
    assert assess(kernel, case, strict=True).errors


@pytest.mark.parametrize("gain", [1, 1.0001])
def test_a_scan_in_chunks_against_a_users_loop(gain):
    def reference(x):
        states = [x[..., 0]]
        for step in range(1, x.shape[-1]):
            states.append(0.75 * states[-1] + x[..., step])
        return np.stack(states, -1)

    def by_fft(x):
        length = x.shape[-1]
        decay = np.float32(0.75) ** np.arange(length, dtype=np.float32)
        spectrum = np.fft.rfft(x, 2 * length) * np.fft.rfft(decay, 2 * length)
        return np.fft.irfft(spectrum)[..., :length] * np.float32(gain)

    limits = Limits(sizes={"L": range(1, 65)})
    report = check(by_fft, Spec("x[..., L]", reference, framework="numpy"), limits=limits, **FLOAT32)
    assert report.ok == (gain == 1)
    assert report.findings or "imprecise" in str(report.warnings[0])


@pytest.mark.parametrize(("loser", "is_excused"), [("the FFT", True), ("the kernel", False), ("no FFT", False)])
def test_what_the_frameworks_fft_loses_is_excused_and_nothing_else(loser, is_excused, torch):
    from diffcheck.backends.torch.dispatch import Dispatch

    def lossy(func, args, kwargs):
        result = func(*args, **kwargs)
        return result + 1e-5 if func is torch.ops.aten._fft_c2r.default and result.dtype == torch.float32 else result

    def kernel(x, weight, bias):
        y = x * weight if loser == "no FFT" else torch.fft.irfft(torch.fft.rfft(x) * weight, x.shape[-1])
        return y + bias + (0 if loser == "the FFT" else 1e-5)

    row = np.arange(4096).reshape(1, 1, -1) % 2
    case = forward("conv1d", x=row, weight=[[[1]]], bias=[0], **GEOMETRY)
    with Dispatch(lossy if loser == "the FFT" else lambda func, args, kwargs: func(*args, **kwargs)):
        assessment = assess(lambda *arrays, **options: kernel(*arrays), case, "torch")
    assert (assessment.verdict.status == "passed") == is_excused == bool(assessment.excused)


def saving_cross_entropy(torch, dtype):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(context, logits, target):
            context.save_for_backward(logits, target, logits.logsumexp(-1, keepdim=True).to(dtype))
            return torch.nn.functional.cross_entropy(logits, target)

        @staticmethod
        def backward(context, g):
            logits, target, log_sum = context.saved_tensors
            hot = torch.nn.functional.one_hot(target, logits.shape[1])
            return ((logits - log_sum).exp() - hot) * g / len(target), None

    return CrossEntropy


@pytest.mark.slow
@pytest.mark.parametrize(("has_reference", "values"), [(False, None), (False, (4090, 4110)), (True, (4090, 4110))])
def test_a_logsumexp_saved_in_float32_is_a_warning_and_in_half_an_error(has_reference, values, torch):
    spec = Spec("logits[N, C]: logits, target[N]: ids(C)", lambda x, t: torch.nn.functional.cross_entropy(x, t))
    settings = {"like": spec if has_reference else "cross_entropy", "limits": Limits(values=values), **FLOAT32}
    report = check(saving_cross_entropy(torch, torch.float32), **settings)
    assert report.ok and "saved logsumexp" in str(report), report
    assert check(saving_cross_entropy(torch, torch.float32), strict=True, **settings).findings
    assert check(saving_cross_entropy(torch, torch.bfloat16), **settings).findings


@pytest.mark.parametrize(("got", "status"), [(-60, "passed"), (-6000, "failed")])
def test_scores_that_a_backward_computes_again_may_round_differently(got, status):
    keys = [[[[-32766.744, -32768.082], [-32767.908, -32768.215]]]]
    case = make_case("attention", q=[[[[-1.6, -1.6]]]], k=keys, v=[[[[0, 1.6], [-0.8, -0.94]]]], upstream=[0.78, -1.1])
    y, vjp = CATALOGUE["attention"].reference(Namespace(), *case.args, **case.options)
    by_q, by_k, by_v = (each.astype(np.float32) for each in vjp(*case.upstream))

    def kernel(q, k, v, **options):
        return y.astype(np.float32), lambda g: (np.full_like(by_q, got), by_k, by_v)

    assert assess(kernel, case).verdict.status == status


def test_a_mean_loss_excuses_no_more_than_one_row_would(torch):
    def loss(logits, target):
        return torch.nn.functional.cross_entropy(logits, target)

    def without_small_gradients(logits, target):
        return loss(logits.where(logits > -2, logits.detach()), target)

    torch.manual_seed(0)
    inputs = torch.randn(256, 512), torch.randint(512, (256,))
    inputs[0][range(256), inputs[1]] = 0
    assert example_verdict(without_small_gradients, loss, *inputs).mismatches


@pytest.mark.parametrize(
    ("scale", "gain", "status"), [(1e-25, 1, "undecided"), (1e-9, 1, "passed"), (1e-9, 2, "failed")]
)
def test_scores_that_underflow_are_ties(scale, gain, status, torch):
    def best(q, k):
        return (q @ k.T).amax(-1)

    def first_best(q, k):
        return (q @ (k * gain - k.detach() * (gain - 1)).T).max(-1).values

    torch.manual_seed(0)
    inputs = torch.randn(8).repeat(40, 1) * scale, torch.randn(30, 8) * scale
    assert example_verdict(first_best, best, *inputs, upstream=np.ones(40)).status == status
