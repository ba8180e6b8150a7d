"""What is read from an example, what counts as a refusal, and the errors."""

import sys
import types

import numpy as np
import pytest
from hypothesis import strategies as st

import diffcheck
from diffcheck import Intended, Limits, Spec, UsageError
from diffcheck.findings import fixture

torch = pytest.importorskip("torch")
import example_kernels as kernels  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(function, like, *inputs, **settings):
    return diffcheck.check(function, like, **{"inputs": inputs, "examples": 40, **settings})


@pytest.mark.slow
def test_the_example_runs_first_with_its_own_values_and_strides():
    x, calls = torch.randn(6, 5, 12).permute(1, 0, 2)[..., :4], []

    def wrong_only_there(given):
        calls.append(is_it := given.stride() == x.stride() and torch.equal(given, x))
        return given.tanh() + is_it

    finding = check(wrong_only_there, torch.tanh, x).findings[0]
    assert calls[0] and np.array_equal(finding.case.args[0], x.numpy())


def test_a_stated_layout_is_stored(tmp_path):
    x = torch.randn(2, 3, 4, 5).transpose(1, 2)
    finding = check(lambda x: x.as_strided(x.shape, x.contiguous().stride()) * 2, lambda x: x * 2, x).findings[0]
    stored = fixture.load(finding.save(tmp_path))
    assert list(stored.case.layouts.values()) == ["axes 0, 2, 1, 3"] and stored.version == 2


def test_a_refusal_away_from_the_example_is_counted():
    def of_whole_vectors(x):
        assert x.shape[-1] % 8 == 0, "N must be a multiple of 8"
        if not x.is_contiguous():
            raise ValueError("x must be contiguous")
        return x.softmax(-1)

    report = check(of_whole_vectors, lambda x: x.softmax(-1), torch.randn(3, 16))
    assert report.ok and report.counts["unsupported"] and report.accuracy
    assert all(text in " ".join(report.not_tested) for text in ("multiple of 8", "must be contiguous"))
    assert "x.shape[1] (a multiple of 8)" in str(report)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_refusal_of_the_examples_sizes_is_a_crash_that_names_its_line(isolate):
    def fussy(x):
        assert x.abs().max() < 50
        return x.tanh()

    finding = check(fussy, torch.tanh, torch.randn(3, 4), limits=Limits(sizes="example"), isolate=isolate).findings[0]
    assert f"test_example_calls.py, line {fussy.__code__.co_firstlineno + 1}" in str(finding)


@pytest.mark.parametrize(
    ("faulty", "limits"),
    [
        (lambda x: x[:, :64].sum(-1), 'Limits(sizes="example")'),
        (lambda x: x.as_strided(x.shape, (x.shape[1], 1)).sum(-1), "Limits(contiguous=True)"),
    ],
)
def test_a_silently_wrong_result_elsewhere_names_the_limits_that_exclude_it(faulty, limits):
    x = torch.randn(3, 8)
    (said,) = (each for each in check(faulty, lambda x: x.sum(-1), x).findings[0].diagnosis if "example itself" in each)
    assert limits in said
    assert check(faulty, lambda x: x.sum(-1), x, limits=eval(limits)).ok


def test_an_axis_that_a_number_names_stays():
    def padded(x, n):
        return x[:, :n].sum(-1)

    assert check(padded, lambda x, n: x.sum(-1), torch.randn(3, 8), 8).ok


@pytest.mark.slow
def test_a_sign_that_the_example_does_not_show_gives_a_warning():
    report = check(lambda x: x * 1, torch.relu, torch.rand(3, 4))
    assert report.ok and "x: positive" in str(report) and "values that the example doesn't show" in str(report)
    assert check(lambda x: x * 1, torch.relu, torch.rand(3, 4), strict=True).findings
    assert check(lambda x: x * 1, torch.relu, torch.rand(3, 4), limits=Limits(values=(-9, 9))).findings
    assert not check(torch.log, torch.log, torch.rand(3, 4)).warnings


@pytest.mark.slow
@pytest.mark.parametrize("is_counts", [False, True])
def test_an_empty_segment_gives_a_warning_unless_the_example_has_one(is_counts):
    def sums(x, parts, is_careless=False):
        pieces = x.split((parts if is_counts else parts.diff()).tolist())
        return torch.stack([x[0] if is_careless and not len(each) else each.sum(0) for each in pieces])

    def checked(*parts):
        parts = torch.tensor(parts) if is_counts else torch.tensor([0, *parts]).cumsum(0)
        return check(lambda x, parts: sums(x, parts, is_careless=True), sums, torch.randn(9, 2), parts)

    assert (report := checked(4, 2, 3)).ok and "an empty segment" in str(report)
    assert checked(4, 0, 5).findings


def test_outputs_under_other_keys_are_no_pass():
    def named(*keys):
        return lambda x: dict(zip(keys, (x.sin(), x.cos()), strict=True))

    assert "The outputs are, from 0 on: a, b." in check(named("a", "b"), named("a", "b"), torch.randn(3)).notes
    assert "returns a, c, but the reference a, b" in check(named("a", "c"), named("a", "b"), torch.randn(3)).problems[0]


@pytest.mark.slow
def test_which_gradients_are_checked():
    def without_w(x, w):
        return x * w.detach()

    x, w = torch.randn(3), torch.randn(3)
    assert check(without_w, torch.mul, x, w).findings[0].title == "no gradient of w"
    assert check(torch.mul, without_w, x, w).ok
    assert check(without_w, torch.mul, x.clone().requires_grad_(), w).ok
    assert check(lambda x: x.detach().sin(), torch.sin, x).ok
    assert check(lambda x: x.detach().sin(), torch.sin, x.clone().requires_grad_()).findings


@pytest.mark.slow
@pytest.mark.parametrize("path", ["forward", "second"])
def test_other_paths(path):
    def flat_slope(x):
        return x.detach().square() + 2 * x.detach() * (x - x.detach()) * (1 if path == "second" else 1.1)

    assert check(lambda x: x * x, torch.square, torch.randn(3), path=path, examples=20).ok
    assert check(flat_slope, torch.square, torch.randn(3), path=path, examples=20).findings
    with pytest.raises(UsageError, match="can't judge x, which the reference updates"):
        check(lambda x: x.sin_(), lambda x: x.sin_(), torch.randn(3), path=path)


def test_a_named_dtype_replaces_the_main_one():
    seen = set()

    def watched(x, residual, weight, eps):
        seen.add((x.dtype, residual.dtype, weight.dtype))
        return kernels.fused_add_norm(x, residual, weight, eps)

    assert check(watched, kernels.add_norm, *kernels.KINDS["mixed dtypes"].inputs(), dtypes="float16").ok
    assert seen == {(each, torch.float32, each) for each in (torch.bfloat16, torch.float16)}


def test_intended_masks_an_undefined_part():
    def garbage_in_padding(x, keep):
        return torch.where(keep, x, 7.0)

    inputs, padding = (torch.randn(6), torch.rand(6) < 0.5), Intended("padding", "output", lambda x, keep: ~keep)
    assert check(garbage_in_padding, lambda x, keep: x * keep, *inputs).findings
    assert check(garbage_in_padding, lambda x, keep: x * keep, *inputs, limits=Limits(intended=padding)).ok


@pytest.mark.slow
def test_each_call_of_a_list_is_checked(tmp_path):
    def shifted(x, bias):
        return x + 0 if bias is None else x + bias

    calls = [(torch.randn(3), None), {"x": torch.randn(3), "bias": torch.randn(3)}]
    assert check(shifted, shifted, inputs=calls).ok
    assert check(lambda x, bias: shifted(x, None if bias is None else -bias), shifted, inputs=calls).findings
    many = [(torch.randn(2), float(number)) for number in range(6)]
    assert check(lambda x, by: x * min(by, 4), lambda x, by: x * by, inputs=many, examples=10).findings


@st.composite
def ordered_pairs(draw):
    size, seed = draw(st.integers(1, 40)), draw(st.integers(0, 99))
    low = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    return low, low + draw(st.sampled_from([0.5, 2.0])), draw(st.sampled_from([None, 3.0]))


def test_a_strategy_gives_every_case_and_shrinks():
    def width(low, high, scale):
        return (high - low).abs() * (scale or 1)

    report = check(lambda low, high, scale: (high - low) * (scale or 1), width, inputs=ordered_pairs())
    assert report.ok and report.cases == 40 and report.accuracy, report
    finding = check(lambda *args: width(*args) * (len(args[0]) < 17), width, inputs=ordered_pairs()).findings[0]
    assert finding.case.args[0].shape == (17,)


@pytest.mark.slow
@pytest.mark.parametrize("like", ["softmax", Spec("x[..., N]", lambda x: x.softmax(-1))], ids=["name", "spec"])
def test_real_arrays_join_a_declared_op(like):
    def wrong_at_one_width(x):
        return x.softmax(-1) * (str(x.shape[-1]) != "77")  # a number would be read from the code

    assert diffcheck.check(wrong_at_one_width, like, dtypes="float32", examples=40).ok
    assert check(wrong_at_one_width, like, torch.randn(2, 77)).findings[0].case.dtype == "float32"
    assert check(lambda x: x.softmax(-1), like, torch.randn(2, 77), limits=Limits(sizes="example")).ok
    with pytest.raises(UsageError, match="inputs= doesn't fit"):
        check(wrong_at_one_width, like, torch.randn(3), torch.randn(3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.long
def test_a_quantiser_through_a_spec(dtype):
    def with_gradients(x):
        scale = x.abs().amax().float().clamp(min=1e-6) / 448
        return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)

    spec = Spec("x[B, N]", kernels.round_trip)
    assert diffcheck.check(kernels.round_trip_by_reciprocal, spec, dtypes=dtype, examples=60).ok
    assert check(with_gradients, Spec("x[N]", with_gradients), torch.tensor([1, -1.2]), dtypes=dtype).ok
    assert diffcheck.check(lambda x: x.detach().clone(), spec, dtypes=dtype).findings
    assert diffcheck.check(kernels.to_int8_truncating, Spec("x[B, N]", kernels.to_int8), dtypes=dtype).findings
    assert diffcheck.check(torch.floor, Spec("x[N]", torch.floor), dtypes=dtype, examples=60).ok


@pytest.mark.slow
@pytest.mark.parametrize("is_spec", [False, True])
@pytest.mark.long
def test_a_loop_over_time_meets_few_long_cases(is_spec, monkeypatch):
    monkeypatch.setattr("diffcheck.search.explore._MAX_FINDINGS", 1)
    monkeypatch.setattr("diffcheck.search.explore.shrink", lambda source, oracle, found, *_: found)
    monkeypatch.setattr("diffcheck.search.explore.diagnose", lambda *arguments: ())
    lengths = []

    def scan(a, x):
        lengths.append(len(x))
        h, rows = torch.zeros_like(x[0]), []
        for decay, each in zip(a.sigmoid(), x, strict=True):
            rows.append(h := decay * h + each)
        return torch.stack(rows)

    def checked(function):
        if is_spec:
            return diffcheck.check(function, Spec("a[T, D], x[T, D]", scan), dtypes="float32")
        return check(function, scan, torch.randn(9, 4), torch.randn(9, 4), examples=200)

    assert checked(lambda a, x: scan(a, x)).ok
    assert 0 < sum(each > 4000 for each in lengths) <= 8
    assert checked(
        lambda a, x: torch.cat([scan(*each) for each in zip(a.split(40), x.split(40), strict=True)])
    ).findings


def test_a_step_that_leaves_torch_is_named_and_costs_resolution():
    def through_numpy(x):
        return torch.from_numpy(np.cumsum(x.detach().numpy(), -1))

    hidden, seen = (
        check(lambda x: x.cumsum(-1), like, torch.randn(3, 9)) for like in (through_numpy, lambda x: x.cumsum(-1))
    )
    assert hidden.ok and "code outside torch are hidden" in str(hidden) and "hidden" not in str(seen)
    assert hidden.accuracy[0].resolution > seen.accuracy[0].resolution


def test_axes_of_arrays_that_never_meet_stay_equal():
    def together(q, k):
        return q.sin(), k[: len(q)].sin()

    report = check(together, lambda q, k: (q.sin(), k.sin()), torch.randn(2, 3), torch.randn(2, 4))
    assert report.ok and "q.shape[0] = k.shape[0]; q.shape[1]; k.shape[1]" in str(report)
    assert check(lambda a, b: (a @ b)[:, : len(a)], torch.matmul, torch.randn(4, 4), torch.randn(4, 4)).findings


def test_a_strategy_with_integers():
    calls = st.integers(1, 5).map(lambda count: (torch.randn(4, 2), torch.arange(count) % 2))
    assert check(lambda table, ids: table[1 - ids], lambda table, ids: table[ids], inputs=calls).findings


def test_what_a_reference_refuses_is_left_out_and_said():
    def fussy(x):
        assert x.shape == (2, 3) and x.trace().abs() < 1e-3
        return x * 2

    report = check(lambda x: x + x, fussy, torch.tensor([[1.0, 2, -3], [4, -1, 5]]), examples=10)
    assert (
        "Some drawn inputs were left out" in str(report) and "ordinary" in report.not_tested[-1] and not report.findings
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "is_ok"), [(lambda y: y, True), (lambda y: y.index_fill(0, torch.tensor(9), 0), False)]
)
def test_a_huge_example_is_compared_in_its_own_dtype(wrong, is_ok, monkeypatch):
    monkeypatch.setattr("diffcheck.search.shrink._ARRAY_BUDGET", 0)
    x, w = torch.randn(2**15 + 1, 64), torch.randn(64, 8)
    report = check(
        lambda x, w: wrong((x.double() @ w.double()).float().relu()),
        lambda x, w: (x @ w).relu(),
        x,
        w,
        limits=Limits(sizes="example"),
        examples=2,
    )
    assert report.ok == is_ok and bool(report.findings) != is_ok and "in their own dtype" in str(report)


def narrow_kernel():
    @torch.library.custom_op("example_tests::narrow", mutates_args=())
    def narrow(x: torch.Tensor) -> torch.Tensor:
        assert x.dtype == torch.float32, "float32 only"
        return x * 2

    return lambda x: narrow(x)


@pytest.mark.parametrize(
    ("like", "inputs", "says"),
    [
        (lambda x: x @ x, lambda x: (x,), r"crashes on the example: RuntimeError.*test_example_calls.py, line"),
        (lambda x: x + torch.randn_like(x), lambda x: (x,), "draws random numbers.*pass them in"),
        (narrow_kernel(), lambda x: (x,), "can't run in float64.*float32 only.*plain ops"),
        (torch.sin, lambda x: None, "needs an example call"),
        (torch.sin, lambda x: [], "empty list"),
        (torch.sin, lambda x: "x", "has a str for a call"),
        (torch.sin, lambda x: (3.0,), "has no array"),
        (lambda x, y: x, lambda x: (x,), "doesn't take the example"),
        (torch.nn.Tanh, lambda x: (x,), "is the class Tanh"),
        (torch.sin, lambda x: [(x,)] * 1001, "the limit is 1,000"),
        (torch.sin, lambda x: (lambda loop: (loop.append(loop), (loop,))[1])([x]), "nested more than 32 deep"),
        (torch.sin, lambda x: st.nothing(), "can't be drawn from"),
    ],
)
def test_an_error_names_its_cause(like, inputs, says):
    with pytest.raises(UsageError, match=says):
        diffcheck.check(torch.sin, like, inputs=inputs(torch.randn(2, 3)))


@pytest.mark.slow
def test_bfloat16_in_tritons_interpreter_is_not_blamed_on_the_kernel(monkeypatch):
    interpreter = types.ModuleType("triton.runtime.interpreter")
    exec("def launch(x): return x.sin() * (1 + (x.element_size() == 2))", vars(interpreter))
    monkeypatch.setitem(sys.modules, "triton", types.ModuleType("triton"))
    x = torch.randn(4, dtype=torch.bfloat16)
    assert check(lambda x: interpreter.launch(x), torch.sin, x).findings
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    report = check(lambda x: interpreter.launch(x), torch.sin, x)
    assert not report.findings and not report.ok and "Triton's interpreter" in report.problems[0] and report.cases
    assert not diffcheck.check(lambda x: interpreter.launch(x), "sin", dtypes="bfloat16").findings
    assert check(lambda x: x.sin() * 2, torch.sin, x).findings[0].case.dtype == "bfloat16"
