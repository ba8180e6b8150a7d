import numpy as np
import pytest
from helpers import softmax

from diffcheck import Intended, Limits, UsageError, check


def calls(like, limits, function, dtypes="float32"):
    """The report, and the arguments of every call, those of shrinking and diagnosis included."""
    seen = []

    def recording(*args):
        seen.append(args)
        return function(*args)

    return check(recording, like, framework="numpy", dtypes=dtypes, limits=limits, examples=60), seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "holds", "untested"),
    [
        (Limits(sizes={"N": range(8, 4097, 8)}), lambda x: x.shape[-1] % 8 == 0, "8 to 4096 in steps of 8"),
        (Limits(sizes={"N": {768, 1000}, "...": 2}), lambda x: set(x.shape) <= {768, 1000, 2}, "768, 1000"),
        (Limits(ranks=2), lambda x: x.ndim == 2, "ranks other than 2"),
        (Limits(contiguous=True), lambda x: x.flags.c_contiguous, "non-contiguous"),
        (
            Limits(values=(0.3, 7.1)),
            lambda x: ((x.astype(float) >= 0.3) & (x.astype(float) <= 7.1)).all(),
            "values outside",
        ),
    ],
)
@pytest.mark.parametrize("is_sound", [True, False])
def test_no_call_leaves_the_limits(limits, holds, untested, is_sound):
    report, seen = calls("softmax", limits, softmax if is_sound else lambda x: softmax(x * 2))
    assert report.ok == is_sound
    assert all(holds(x) for (x,) in seen)
    assert untested in "; ".join(report.not_tested)


def test_each_stated_size_is_tried():
    _, seen = calls("softmax", Limits(sizes={"N": [3, 768, 50_000]}), softmax)
    assert {x.shape[-1] for (x,) in seen} == {3, 768, 50_000}


def test_large_batch_sizes_do_not_multiply():
    _, seen = calls("softmax", Limits(sizes={"...": [512, 1024]}), softmax)
    assert {x.shape[:-1] for (x,) in seen} == {(), (512,), (1024,)}


def test_without_broadcasting_shapes_are_equal():
    report, seen = calls("add", Limits(broadcast=False), lambda a, b: (a + b, lambda g: (g, g)))
    assert report.ok and all(a.shape == b.shape for a, b in seen)


def test_a_fixed_option_reaches_the_reference_although_the_function_does_not_name_it():
    def first_axis(x):
        return x.sum(0)

    assert not calls("sum", None, first_axis)[0].ok
    assert calls("sum", Limits(options={"axis": 0}), first_axis)[0].ok


def test_forward_only_asks_for_no_gradient(torch):
    def tanh(x):
        return x.detach().tanh()

    assert not check(tanh, "tanh").ok
    assert check(tanh, "tanh", limits=Limits(forward_only=True)).ok


def test_intended_writes(torch):
    def backward_in_place(x):
        return np.maximum(x, 0), lambda g: np.multiply(g, x > 0, out=g)

    assert check(lambda x: x.relu_(), "relu", limits=Limits(in_place="x")).ok
    assert not calls("relu", None, backward_in_place)[0].ok
    assert calls("relu", Limits(in_place=["upstream"]), backward_in_place)[0].ok


def test_an_intended_deviation_leaves_the_rest_checked():
    def sigmoid(floor=1e-4, scale=1):
        return lambda x: (y := 1 / (1 + np.exp(-x)), lambda g: g * np.maximum(y * (1 - y) * scale, floor))

    limits = Limits(intended=Intended("floored at 1e-4", of="gradient of x", where=lambda x: abs(x) > 9))
    report = calls("sigmoid", limits, sigmoid())[0]
    assert report.ok and "floored at 1e-4" in str(report)
    assert not calls("sigmoid", limits, sigmoid(scale=1.01))[0].ok
    assert not calls("sigmoid", limits, sigmoid(floor=1e-2))[0].ok
    everywhere = Limits(intended=Intended("anything goes", of="gradient of x", where=lambda x: True))
    assert calls("sigmoid", everywhere, sigmoid())[0].problems


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(sizes={"M": 4}), "Unknown dimension 'M'.*N"),
        (Limits(sizes={"N": []}), "whole numbers"),
        (Limits(sizes={"N": range(5, 2)}), "whole numbers"),
        (Limits(sizes={"N": 0}), "from 1 up"),
        (Limits(sizes={"N": 2.5}), "whole numbers"),
        (Limits(sizes={"N": 10**12}), "the limit is"),
        (Limits(sizes={"...": 4096}, ranks=5), "the limit is"),
        (Limits(ranks=0), "has 1 to 8 axes"),
        (Limits(ranks=2, options={"axis": 2}), "none of the allowed ranks"),
        (Limits(options={"axes": 0}), "Did you mean axis"),
        (Limits(options={"axis": "last"}), "one whole number"),
        (Limits(values=(2, 1)), "no values"),
        (Limits(values=(1e40, 1e41)), "no values in float32"),
        (Limits(values=5), r"Give \(low, high\)"),
        (Limits(values={"y": (0, 1)}), "Unknown floating-point input"),
        (Limits(in_place="y"), "Unknown array"),
        (Limits(intended=Intended("why", "grad of x", abs)), "Did you mean gradient of x"),
        (Limits(intended=Intended("why", "output", lambda: True)), r"must take \(x\)"),
    ],
)
def test_an_impossible_limit_is_a_usage_error(limits, message):
    with pytest.raises(UsageError, match=message):
        check(softmax, "softmax", framework="numpy", limits=limits)
