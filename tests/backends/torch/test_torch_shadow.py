"""What torch's shadow must follow: views, writes in place, and values that leave ATen."""

import numpy as np
import pytest

import diffcheck
from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.expectation import Expectation
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import Callee
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import FORMATS

torch = pytest.importorskip("torch")
F = torch.nn.functional
X = np.array([[0.5, -1.25, 2.0, 0.75], [1.5, 0.25, -0.5, 3.0]])


def through_views(x):
    y = x / 3
    y.T[1::2].mul_(3).add_(x[0, 0])
    y[0] = y[1] / 7
    return y.unsqueeze_(0)


def into_out(x):
    out = torch.empty(0, dtype=x.dtype)
    torch.div(x.detach(), 3, out=out)
    return out * x


def by_complex_numbers(x):
    pairs = torch.view_as_complex(x.float().reshape(2, 2, 2)) / 3
    return torch.view_as_real(pairs * pairs).flatten(1)


def into_a_constant(x):
    total = torch.tensor(0.0, dtype=x.dtype)
    for each in x.flatten():
        total += each / 3
    return total


def with_constants(x):
    return (
        x * (1 - x.new_tensor(0.999))
        + torch.tensor([0.1], dtype=x.dtype) * torch.as_tensor(0.3, dtype=x.dtype)
        + torch.as_tensor(x)
    )


class ScaledBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, g):
        return g * g.new_tensor(0.999)


def with_a_constant_in_the_backward(x):
    return ScaledBackward.apply(x)


def by_a_negated_view(x):
    return (torch.complex(x.float(), x.float()) / 3).conj().imag * x


def by_a_list_op(x):
    ys = [x.detach() / 3]
    torch._foreach_add_(ys, 0.1)
    return ys[0] * x


def by_control_flow(x):
    return x / 3 if (x[0, 0] / 3).item() == 0.5 / 3 else x * 0


def by_running_statistics(x):
    mean = torch.zeros(4, dtype=x.dtype)
    return F.batch_norm(x, mean, torch.ones_like(mean), training=True) + mean


def refusing_half_types(x):
    return torch.linalg.inv(x @ x.T) + torch.linalg.vector_norm(torch.fft.rfft(x))


def by_numpy(x):
    return x * torch.from_numpy(np.cos(x.detach().numpy()))


def results(function, dtype):
    op = Op("custom", Domain(()), None, shadow=find_backend("torch").shadow(Callee(function), []))
    case = Case.of("custom", dtype, {"x": FORMATS[dtype].round(X)}, {})
    return op, case.with_upstream([FORMATS[dtype].round(np.ones(evaluate(op, case)[OUTPUT].shape))])


@pytest.mark.parametrize(
    "function",
    [
        through_views,
        into_out,
        by_complex_numbers,
        into_a_constant,
        by_a_negated_view,
        with_constants,
        with_a_constant_in_the_backward,
        by_a_list_op,
        by_control_flow,
        by_running_statistics,
        refusing_half_types,
        by_numpy,
    ],
)
def test_the_truth_in_bfloat16_is_what_float64_gives(function, monkeypatch):
    op, case = results(function, "bfloat16")
    expectation = Expectation(op, case)
    expectation.allowance.complete()
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    y = function(x := torch.tensor(X, requires_grad=True))
    right = {OUTPUT: y.detach(), Slot.gradient("x"): torch.autograd.grad(y.sum(), x)[0]}
    for slot, values in right.items():
        assert expectation.truth[slot] == pytest.approx(values.numpy(), rel=1e-12, abs=1e-12)
        assert np.isfinite(expectation.allowance.bounds[slot]).all()


def test_a_write_from_outside_aten_is_not_lost():
    def function(x):
        y = x.detach() / 3
        y.numpy()[0] = 7
        return y * x

    op, case = results(function, "float32")
    assert evaluate(op, case)[OUTPUT] == pytest.approx(X * [[7] * 4, X[1] / 3], rel=1e-12)


def test_autocast_inside_a_reference_widens_the_allowance():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.T).float()

    plain, cast = (Expectation(*results(each, "float32")).allowance for each in (lambda x: x @ x.T, function))
    plain.complete(), cast.complete()
    assert (cast.truth[OUTPUT] == plain.truth[OUTPUT]).all()
    assert (cast.bounds[OUTPUT] > 1000 * plain.bounds[OUTPUT]).all()


def test_the_report_says_when_the_real_dtype_could_not_be_used():
    def kernel(x):
        return (x.float() * x.detach().float().cos()).to(x.dtype)

    report = diffcheck.check(
        kernel, diffcheck.Spec("x[N]", by_numpy), examples=20, limits=diffcheck.Limits(values=(-3, 3))
    )
    assert report.ok and [note for note in report.notes if "float64 tensors" in note] == [
        "The reference raises in bfloat16, so there it was given float64 tensors."
    ]


def test_a_float32_lstm_runs_in_shadow():
    lstm = torch.nn.LSTM(4, 3).requires_grad_(False)
    truth = evaluate(*results(lambda x: lstm(x)[0], "float32"))[OUTPUT]
    assert truth == pytest.approx(lstm.double()(torch.tensor(X))[0].numpy(), rel=1e-12)


def test_a_reference_that_names_another_device_is_kept_on_the_host(torch):
    from diffcheck.backends.torch.host import OnTheHost

    with OnTheHost("meta"):
        made = torch.arange(3, device="meta") + torch.ones(3).to(torch.device("meta")) + torch.ones(3).cuda()
    assert made.tolist() == [2, 3, 4]
