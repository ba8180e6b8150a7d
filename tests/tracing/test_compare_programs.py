"""Two programs, one of them rewritten: soundly, or with a fault."""

import math

import numpy as np
import pytest
from click.testing import CliRunner

import diffcheck
from diffcheck.cli import main
from diffcheck.tracing.measure import CHUNK
from diffcheck.tracing.sketch import sketch_of

torch = pytest.importorskip("torch")
F = torch.nn.functional

AGREE, DIFFER, NO_VERDICT = 0, 1, 2
HALVES = ["float16", "bfloat16"]


@pytest.fixture
def compare(tmp_path):
    """The first program runs in float32. The inputs are rounded before the block, where the tracer doesn't see it."""

    def run(first, second=None, dtype="float32", shapes=((8, 64),), scale=1.0, backward=False):
        for log, program, its_dtype in (("a", first, "float32"), ("b", second or first, dtype)):
            torch.manual_seed(0)
            inputs = [(torch.randn(each) * scale).to(getattr(torch, its_dtype)) for each in shapes]
            with diffcheck.trace(3, log=tmp_path / log):
                result = program(*(each.requires_grad_(backward) for each in inputs))
                if backward:
                    result.float().square().mean().backward()
        return CliRunner().invoke(main, ["compare", str(tmp_path / "a"), str(tmp_path / "b")], catch_exceptions=False)

    return run


def attend(x):
    return (x @ x.mT / 4).softmax(-1) @ x


def merged(x):
    return x.transpose(1, 2).reshape(2, 8, 64)


def merged_wrongly(x):
    return x.reshape(2, 8, 64)


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("after", [lambda y: y, lambda y: y.tanh()], ids=["last", "read"])
def test_heads_merged_without_the_transpose(compare, dtype, after):
    def sound(x):
        return after(merged(attend(x)))

    options = {"dtype": dtype, "shapes": [(2, 4, 8, 16)]}
    assert compare(sound, **options).exit_code == AGREE
    assert compare(sound, lambda x: after(merged_wrongly(attend(x))), **options).exit_code == DIFFER


def test_a_result_that_is_only_a_view(compare):
    assert compare(lambda x: (x + 1).T, lambda x: (x + 1).T.contiguous()).exit_code == AGREE
    assert compare(lambda x: (x + 1).T, lambda x: (x + 1).view(64, 8)).exit_code == DIFFER
    assert compare(lambda x: (x + 1)[0, :2], lambda x: (x + 1)[1, :2], "bfloat16", [(512, 512)]).exit_code == DIFFER


def written_out_gelu(x):
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def stem(x):
    for _ in range(6):
        x = x.roll(1) + x.tanh() / 4
    return x / 2


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_another_last_op(compare, dtype):
    assert compare(lambda x: F.gelu(stem(x)), lambda x: written_out_gelu(stem(x)), dtype).exit_code == AGREE
    result = compare(lambda x: F.gelu(stem(x)), lambda x: F.relu(stem(x)), dtype)
    assert (result.exit_code, result.output.splitlines()[1].split(",")[0]) == (DIFFER, "  result")


def test_another_op_whose_result_nothing_reads(compare):
    def program(activation):
        return lambda x: (activation(stem(x)), stem(x))

    result = compare(program(F.gelu), program(F.relu))
    assert result.exit_code == NO_VERDICT
    assert all(each in result.output for each in ("Only A has this result", "gelu", "Only B", "relu", "check_model"))


def test_the_last_ops_in_another_order_are_no_difference(compare):
    def first(x):
        return (y := stem(x)).sin(), y.cos(), y.sin()

    def second(x):
        sine = (y := stem(x)).sin()
        y.cos(), y.sin()
        return sine[:]

    assert compare(first, second).exit_code == AGREE


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("scale", "backward"), [(1.0, True), (0.02, False)])
def test_a_residual_round_rms_norm(compare, dtype, scale, backward):
    def program(x, w, width=64):
        return x + F.rms_norm(x.view(-1, width), (width,), w[:width], 1e-6).view(8, 64)

    options = {"dtype": dtype, "shapes": [(8, 64), (64,)], "scale": scale, "backward": backward}
    assert compare(program, **options).exit_code == AGREE
    assert compare(program, lambda x, w: program(x, w, 32), **options).exit_code != AGREE


def test_other_steps_to_the_same_result(compare):
    def scaled_after(x):
        return (x @ x.T * 0.125).softmax(-1)

    def scaled_before(x, factor=0.125):
        return (x * factor @ x.T).softmax(-1)

    assert compare(scaled_after, scaled_before, scale=0.3).exit_code == AGREE
    assert compare(scaled_after, lambda x: scaled_before(x, 0.13), scale=0.3).exit_code == DIFFER


def test_a_difference_that_fades(compare):
    def sound(x):
        return x.exp() + x.sin() * 1e-5

    def other(x):
        return x.exp() + x.sin() * 2e-5

    result = compare(sound, other)
    assert (result.exit_code, "it fades" in result.output) == (NO_VERDICT, True)

    def on_one_line(factor):
        return lambda x: x.exp() + x.sin() * factor

    assert compare(on_one_line(1e-9), on_one_line(2e-9)).exit_code == DIFFER


def test_what_rounding_may_explain_has_no_verdict(compare):
    result = compare(lambda x: (x + 100).softmax(-1), dtype="bfloat16")
    assert (result.exit_code, "rounding may explain it" in result.output) == (NO_VERDICT, True)
    assert "check_model" in result.output
    assert compare(lambda x: (x + 100).softmax(-1), lambda x: (x + 100).softmax(0)).exit_code == DIFFER


def test_a_slope_that_jumps_is_no_difference(compare):
    def program(x, w, activation=F.relu):
        return activation(x @ w) + 1

    options = {"dtype": "float16", "shapes": [(64, 64), (64, 256)], "scale": 0.1, "backward": True}
    assert compare(program, **options).exit_code != DIFFER
    assert compare(program, lambda x, w: program(x, w, torch.abs), **options).exit_code == DIFFER


def test_a_gradient_whose_terms_cancel(compare):
    def program(x, shift):
        return (x + shift).softmax(-1) * x.detach()

    result = compare(program, dtype="float16", shapes=[(8, 64), (8, 1)], backward=True)
    assert (result.exit_code, result.output.splitlines()[-1][:23]) == (AGREE, "A difference below 2.2%")


def test_a_bias_before_a_batch_norm(compare):
    def program(x, w, bias, normalises=True):
        y = F.conv1d(x, w, bias)
        return (F.batch_norm(y, None, None, training=True) if normalises else y).tanh()

    def with_another_bias(x, w, bias):
        bias.register_hook(lambda gradient: gradient * 1.2)
        return program(x, w, bias, False)

    options = {"dtype": "bfloat16", "shapes": [(8, 2, 16), (4, 2, 3), (4,)], "backward": True}
    assert compare(program, **options).exit_code == AGREE
    assert compare(lambda *args: program(*args, False), with_another_bias, **options).exit_code == DIFFER


def test_adam_makes_whole_steps_of_noise(compare):
    def step(x, rate=0.01):
        bias = torch.zeros(8, 65, requires_grad=True)  # its last column shifts a softmax, and so has no gradient
        optimizer = torch.optim.Adam([bias], rate)
        scores = x + bias[:, :64].to(x.dtype)
        (scores + bias[:, 64:].to(x.dtype)).softmax(-1).mul(x).sum().backward()
        optimizer.step()

    assert compare(step, dtype="float16").exit_code == NO_VERDICT
    assert compare(step, lambda x: step(x, 0.02), "float16").exit_code == DIFFER


@pytest.mark.parametrize("mask", [-math.inf, -1e4, -1e30])
def test_a_mask_hides_no_difference(compare, mask):
    def program(x):
        return x.masked_fill(torch.arange(64) > 40, mask)

    assert compare(program, dtype="bfloat16").exit_code == AGREE
    assert compare(lambda x: program(x.roll(0, 0)), lambda x: program(x).roll(1, 0)).exit_code == DIFFER


def test_a_compiled_run_was_not_compared(compare):
    def wrong_backend(graph, inputs):
        return lambda *args: [each + 1 for each in graph(*args)]

    with pytest.warns(UserWarning, match="torch.compile runs eagerly.*check_model") as caught:
        result = compare(stem, torch.compile(stem, backend=wrong_backend))
    assert (result.exit_code, "torch.compile ran eagerly" in result.output, len(caught)) == (NO_VERDICT, True, 1)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error:torch.compile runs")
def test_torchs_own_use_of_the_compiler_is_no_compiled_run(compare):
    def program(x):
        return torch.compiler.disable(stem)(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))

    assert compare(program).exit_code == AGREE


def test_a_sketch_measures_the_distance():
    random = np.random.default_rng(0)
    x = random.normal(size=(2, CHUNK))
    in_a_column = np.zeros_like(x)
    in_a_column[:, ::64] = 1
    for other in (x[::-1], x + 0.01 * random.normal(size=x.shape), x + in_a_column, x.T.reshape(x.shape)):
        (rms, sketch), (_, its_sketch) = (sketch_of(each, may_hold_mask=True) for each in (x, other))
        assert rms == pytest.approx(x.std(), 1e-3)
        assert math.dist(sketch, its_sketch) == pytest.approx(np.sqrt(np.square(x - other).mean()), 0.5)
    assert sketch_of(torch.from_numpy(x), may_hold_mask=True)[1] == pytest.approx(sketch, abs=1e-12)


def test_stored_sketches_stay_comparable():
    """Logs hold these, so the signs and the buckets are part of the format."""
    expected = [8, 8, -8, 8, -8, 8, 8, -22, 16, 17, -18, -19, -20, -21, 22, 23, 24]
    rms, sketch = sketch_of(np.arange(25.0), may_hold_mask=True)
    assert (rms, [round(5 * each) for each in sketch]) == (14.0, expected)
