"""An excuse covers an element only for the same symptom and a comparable size, and is always shown."""

import math
import warnings

import numpy as np
import pytest
from helpers import DEVIATIONS, assess, make_case, make_subject, with_gradient

import diffcheck
from diffcheck import Limits, check, check_optimizer
from diffcheck.core.case import Outcome
from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.findings.deviation import Deviation, deviations_for
from diffcheck.running.subject import Callee
from diffcheck.search.replay import own_search

BFLOAT16 = {"dtypes": "bfloat16"}


def numpy_baseline(function):
    return make_subject("numpy", Callee(function), "cpu")


def exp_with(errors):
    return lambda x: (np.exp(x) + np.float32(errors), lambda g: g * np.exp(x))


@pytest.mark.parametrize(
    ("ours", "theirs", "failing"),
    [
        ([0.1, 0], [0.1, 0], None),
        ([-0.15, 0], [0.1, 0], None),
        ([np.nan, 0], [np.nan, 0], None),
        ([0.1, 0.1], [0.1, 0], (1,)),
        ([0.5, 0], [0.1, 0], (0,)),
        ([np.nan, 0], [0.1, 0], (0,)),
        ([0.1, 0], [np.nan, 0], (0,)),
        ([np.inf, 0], [np.nan, 0], (0,)),
        ([-np.inf, 0], [np.inf, 0], (0,)),
    ],
)
def test_the_frameworks_op_excuses_only_its_own_element_symptom_and_size(ours, theirs, failing):
    assessment = assess(exp_with(ours), make_case("exp", x=[0, 0]), baseline=numpy_baseline(exp_with(theirs)))
    assert [each.index for each in assessment.errors] == ([failing] if failing else [])
    assert assessment.verdict.status == ("failed" if failing else "known")


@pytest.mark.parametrize(("output", "status"), [(0, "known"), (np.nan, "known"), (7, "failed"), (-1, "failed")])
def test_a_model_that_overflows_excuses_the_symptom_and_no_other_value(output, status):
    def rms_norm(x, weight, eps):
        return np.full_like(x, output)

    case = make_case("rms_norm", x=[1e30, 1e30], weight=[1, 1]).with_upstream()
    deviations = deviations_for(Deviation, "rms_norm", "numpy", borrows=True)
    assert assess(rms_norm, case, deviations=deviations).verdict.status == status


def test_terms_that_cancel_need_not_overflow_in_a_model(torch):
    def batch_norm(x, weight, bias, eps):
        centred = x - x.mean(0)
        return centred * torch.rsqrt((centred * centred).mean(0) + eps) * weight + bias

    case = make_case("batch_norm", upstream=[[-2], [-1]], x=[[4e19], [3e19]], weight=[-3e19], bias=[0])
    assert (
        assess(batch_norm, case, "torch", deviations=deviations_for(Deviation, "batch_norm", "torch")).verdict.status
        == "known"
    )


@pytest.mark.slow
def test_an_overflow_in_a_narrower_part_of_a_model_has_its_symptom_too(torch):
    limits = Limits(ranks=2, options={"ns_steps": 1})
    assert check_optimizer(torch.optim.Muon, "muon", dtypes="float32", limits=limits, examples=120).ok


def test_a_model_whose_symptom_is_nan_excuses_no_number():
    def hypot(slope):
        return lambda a, b: (np.hypot(a, b), lambda g: (g * np.float32(slope), g * 0))

    case, deviations = make_case("hypot", a=0, b=0), deviations_for(Deviation, "hypot", "torch")
    assert [assess(hypot(each), case, deviations=deviations).verdict.status for each in (np.nan, 5)] == [
        "known",
        "failed",
    ]


def test_a_predicate_alone_excuses_no_users_function():
    def batch_norm(x, weight, bias, eps):
        unit = (x - x.mean(0)) / np.sqrt(x.var(0) + np.float32(eps))
        return unit * weight + bias, lambda g: (g * 100, (g * unit).sum(0), g.sum(0))

    arrays = {"x": [[1, 2], [3, 5], [4, 4]], "weight": [1, 2], "bias": [0, 0]}
    case = make_case("batch_norm", layouts={"weight": "step 2"}, **arrays)
    assessment = assess(batch_norm, case, deviations=deviations_for(Deviation, "batch_norm", "torch"))
    assert [str(each.slot) for each in assessment.errors] == ["gradient of x"]


@pytest.mark.parametrize(("message", "status"), [("size 7 is odd", "known"), ("out of bounds", "failed")])
def test_a_crash_is_shared_only_if_the_frameworks_op_dies_alike(message, status):
    def raising(text):
        def function(x):
            raise RuntimeError(text)

        return function

    baseline = numpy_baseline(raising("size 3 is odd"))
    assert assess(raising(message), make_case("exp", x=0), baseline=baseline).verdict.status == status


def test_a_large_case_is_excused_element_by_element_too(monkeypatch):
    monkeypatch.setattr("diffcheck.oracle.blocks.BLOCK_ELEMENTS", 16)
    case = make_case("softmax", x=np.zeros((8, 8)), options={"axis": -1}).with_upstream()

    def spoilt_in(*rows):
        return lambda x, axis: np.where(np.isin(np.arange(8), rows)[:, None], np.nan, np.full_like(x, 1 / 8))

    baseline = numpy_baseline(spoilt_in(1, 4))
    assert assess(spoilt_in(1, 4), case, baseline=baseline).verdict.status == "known"
    assert [each.index[0] for each in assess(spoilt_in(1, 4, 7), case, baseline=baseline).errors] == [7]


@pytest.mark.slow
def test_a_wrong_sign_is_not_put_down_to_a_narrow_accumulator(torch):
    def layer_norm(x, weight, bias):
        return torch.nn.functional.layer_norm(x, x.shape[-1:], with_gradient(weight, torch.neg), bias)

    limits = Limits(sizes={"...": 4096, "N": 3}, ranks=2)
    assert check(layer_norm, "layer_norm", limits=limits, **BFLOAT16).findings[0].title == "wrong gradient of weight"


def test_a_nan_is_not_put_down_to_a_wrong_count_and_a_narrow_accumulator(torch):
    def embedding_bag(table, ids, mode, scale_grad_by_freq):
        spoilt = with_gradient(table, lambda g: g * math.nan)
        return torch.nn.functional.embedding_bag(ids, spoilt, mode=mode, scale_grad_by_freq=scale_grad_by_freq)

    limits = Limits(sizes={"B": 64, "K": 32}, options={"scale_grad_by_freq": True})
    report = check(embedding_bag, "embedding_bag", limits=limits, **BFLOAT16)
    assert report.findings and not report.warnings


@pytest.mark.parametrize("limits", [Limits(), Limits(sizes={"...": 2048})])
def test_dropped_ids_are_not_put_down_to_a_narrow_accumulator(limits, torch):
    class Embedding(torch.autograd.Function):
        @staticmethod
        def forward(context, table, ids):
            context.save_for_backward(table, ids)
            return table[ids]

        @staticmethod
        def backward(context, g):
            table, ids = context.saved_tensors
            return torch.zeros_like(table).index_put((ids,), g), None

    assert check(Embedding, "embedding", limits=limits, **BFLOAT16).findings


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_mistyped_constant_is_not_put_down_to_unrelated_deviations(seed, torch):
    def attention(q, k, v):
        scores = q @ k.mT * (1.4427 / math.sqrt(q.shape[-1]))
        powers = torch.exp2(scores - scores.detach().amax(-1, keepdim=True))
        return powers / powers.sum(-1, keepdim=True) @ v

    assert check(attention, "attention", dtypes="float32", seed=seed).findings


@pytest.mark.parametrize(
    ("op", "dtype", "layouts", "path", "is_fatal"),
    [
        ("conv1d", "float32", {"x": "transposed"}, "eager", True),
        ("conv1d", "float32", {}, "compile", True),
        ("conv_transpose1d", "bfloat16", {"x": "transposed"}, "eager", True),
        ("conv_transpose1d", "float32", {"x": "transposed"}, "eager", False),
        ("conv1d", "float32", {}, "eager", False),
        ("conv1d", "float32", {"x": "padded rows", "bias": "step 2"}, "eager", False),
    ],
)
def test_a_case_is_kept_from_torch_only_where_it_was_seen_to_kill(op, dtype, layouts, path, is_fatal, torch):
    x, weight = (np.ones((1, 2, 1)), np.ones((1, 2, 1))) if op == "conv1d" else (np.ones((1, 2, 2)), np.ones((2, 1, 1)))
    options = {"stride": 2, "padding": 1, "groups": 1}
    case = make_case(op, dtype, options=options, layouts=layouts, x=x, weight=weight, bias=[0])
    subject = make_subject("torch", Callee(None), "cpu", path)
    assert any(each.could_kill(subject, case) for each in DEVIATIONS if op in each.ops) == is_fatal


@pytest.mark.parametrize(("capability", "status"), [("AVX2", "failed"), ("AVX512", "undecided")])
def test_a_wrong_weight_gradient_of_a_narrow_convolution_is_never_excused(capability, status, torch, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)

    def conv1d(x, weight, bias, **geometry):
        return torch.nn.functional.conv1d(x, with_gradient(weight, lambda g: g + 100), bias, **geometry)

    options = {"stride": 3, "groups": 1}
    case = make_case("conv1d", "bfloat16", x=[[[1, 2]]], weight=[[[1, 1]]], bias=[0], options=options)
    assert (
        assess(conv1d, case, "torch", deviations=deviations_for(Deviation, "conv1d", "torch")).verdict.status == status
    )


def test_a_predicate_for_nans_excuses_no_number_beside_them(torch, monkeypatch):
    oracle = own_search("mish", "torch", path="second").oracle
    case = make_case("mish", x=[100, 1])
    results = dict(oracle.subject.run(case).results)
    statuses = []
    for beside in (results[Slot.gradient("x").tangent][1], 5):
        spoilt = results | {Slot.gradient("x").tangent: np.float32([np.nan, beside])}
        monkeypatch.setattr(oracle.subject, "run", lambda case, spoilt=spoilt, **settings: Outcome(spoilt))
        statuses.append(oracle.assess(case).verdict.status)
    assert statuses == ["known", "failed"]


@pytest.mark.slow
def test_an_optimizers_overflow_excuses_only_its_symptom(torch):
    class Jumping(torch.optim.Adagrad):
        def step(self):
            super().step()
            for param, state in self.state.items():
                param.data.masked_fill_(state["sum"].isinf(), 1000)

    def factory(kind):
        return lambda params, lr, eps: kind(params, lr, eps=eps)

    settings = {"dtypes": "float16", "examples": 60, "limits": Limits(options={"eps": 0.01})}
    assert check_optimizer(factory(torch.optim.Adagrad), "adagrad", **settings).ok
    assert check_optimizer(factory(Jumping), "adagrad", **settings).findings


def squaring_norm(x):
    return np.sqrt((x * x).sum(-1))


def test_warnings_have_a_severity_and_are_shown_under_assert_correct():
    with pytest.warns(UserWarning, match="known deviation .*norm-powers-leave-the-range") as caught:
        report = diffcheck.assert_correct(squaring_norm, "vector_norm", dtypes="float32")
    assert caught[0].filename == __file__
    assert [each.severity for each in report.warnings] == ["warning"] and "1 warning" in repr(report)
    assert check(squaring_norm, "vector_norm", dtypes="float32", strict=True).findings[0].severity == "error"


def test_a_filter_that_makes_warnings_errors_fails_no_sound_kernel(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert diffcheck.assert_correct(squaring_norm, "vector_norm", dtypes="float32").ok
    assert "norm-powers-leave-the-range" in capsys.readouterr().err


def test_an_excused_fixture_is_shown_too(tmp_path):
    check(squaring_norm, "vector_norm", dtypes="float32", strict=True, out=tmp_path)
    assert check(squaring_norm, "vector_norm", dtypes="float32", examples=1, out=tmp_path).warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "gain", "status"), [(65_520, 1, "known"), (65_520, 0.5, "failed"), (65_519, 1, "failed")]
)
def test_a_count_that_overflows_excuses_only_the_smoothing_term_that_is_left(rows, gain, status):
    def cross_entropy(logits, target, label_smoothing, **options):
        return np.float16(gain * label_smoothing * np.log(2))

    inputs = {"logits": np.zeros((rows, 2)), "target": np.zeros(rows)}
    case = make_case("cross_entropy", "float16", options={"label_smoothing": 0.5}, **inputs).with_upstream()
    deviations = [each for each in DEVIATIONS if each.name == "torch-float16-loss-count-overflows"]
    assert assess(cross_entropy, case, deviations=deviations).verdict.status == status


@pytest.mark.parametrize(("first", "status"), [(0.7500175, "known"), (0.76, "failed")])
def test_an_excused_nan_in_a_tangent_leaves_the_other_elements_their_own_standard(first, status, torch, monkeypatch):
    oracle = own_search("logcumsumexp", "torch", path="second").oracle
    case = make_case("logcumsumexp", upstream=[1, 0], x=[-1000, -1000], options={"axis": -1})
    results = {**oracle.subject.run(case).results, OUTPUT.tangent: np.float32([first, np.nan])}
    monkeypatch.setattr(oracle.subject, "run", lambda case, **settings: Outcome(results))
    assert oracle.assess(case).verdict.status == status


@pytest.mark.parametrize(("size", "status"), [(1e16, "known"), (1e3, "failed")])
def test_a_norms_gradient_may_vanish_only_where_its_inverse_cube_does(size, status):
    def cosine_similarity(a, b, **options):
        return np.float32(1 / size), lambda g: (np.float32([0, 1]), np.float32([1 / size, 0]))

    case = make_case("cosine_similarity", a=[1, 0], b=[1, size], options={"axis": -1})
    deviations = deviations_for(Deviation, "cosine_similarity", "jax")
    assert assess(cosine_similarity, case, deviations=deviations).verdict.status == status


@pytest.mark.parametrize(("logit", "status"), [(400, "known"), (4, "failed")])
def test_a_weighted_smoothing_sum_excuses_an_infinity_only_where_it_overflows(logit, status):
    inputs = {"logits": [[logit, 0]], "target": [0], "weight": [200, 200]}
    case = make_case("weighted_cross_entropy", "float16", options={"label_smoothing": 0.1}, **inputs)
    deviations = deviations_for(Deviation, "weighted_cross_entropy", "torch")
    assessment = assess(lambda *arrays, **options: np.float16(np.inf), case.with_upstream(), deviations=deviations)
    assert assessment.verdict.status == status


@pytest.mark.parametrize(("tangent", "is_error"), [(0.75, False), (3, True)])
def test_forward_mode_may_take_any_slope_that_a_gradient_may(tangent, is_error, torch, monkeypatch):
    oracle = own_search("clip", "torch", path="forward").oracle
    case = make_case("clip", x=0, options={"min": 0.0, "max": 0.0}).with_upstream()
    results = {OUTPUT: np.zeros((), np.float32), OUTPUT.tangent: np.full((), tangent, np.float32)}
    monkeypatch.setattr(oracle.subject, "run", lambda case, **settings: Outcome(results))
    assert bool(oracle.assess(case).errors) == is_error
