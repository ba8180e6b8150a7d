import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from trace_helpers import marked

import diffcheck
from diffcheck.cli import main
from diffcheck.tracing import align, flow
from diffcheck.tracing.compare import compare_logs
from diffcheck.tracing.log import LogWriter
from diffcheck.tracing.record import Record


@pytest.fixture
def compare(tmp_path):
    return lambda *flags: CliRunner().invoke(main, ["compare", str(tmp_path / "a"), str(tmp_path / "b"), *flags])


@pytest.fixture
def train(torch, tmp_path):
    def run(log, dtype=None, scaler=1.0, by_hand=1.0, layer=lambda x: x, rate=0.01, shrink=1.0):
        torch.manual_seed(0)
        first, last = torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], rate, foreach=dtype is not None)
        scaler = torch.amp.GradScaler("cpu", scaler, enabled=scaler > 1)
        with diffcheck.trace(3, log=tmp_path / log):
            for _ in range(2):
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    hidden = torch.nn.functional.gelu(layer(first(torch.randn(6, 8))))
                    logits = last(hidden).masked_fill(torch.arange(4) == 3, torch.finfo(hidden.dtype).min)  # last
                    loss = torch.nn.functional.cross_entropy(logits, torch.arange(6) % 3) * shrink
                scaler.scale(loss if by_hand == 1 else loss * by_hand).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    return run


@pytest.mark.parametrize(("dtype", "scale"), [("float16", 1024.0), ("bfloat16", 1.0)])
def test_healthy_mixed_precision_agrees(train, compare, torch, dtype, scale):
    train("a")
    train("b", getattr(torch, dtype), scale)
    result = compare()
    assert (result.exit_code, result.output.splitlines()[0]) == (0, "The runs agree.")
    assert int(result.output.split()[4]) > 60
    assert compare("--tolerance=1e-6").exit_code == 1


@pytest.mark.parametrize("how", ["foreach", "fused"])
def test_another_kernel_of_one_optimizer_agrees(torch, compare, tmp_path, how):
    for log, options in (("a", {}), ("b", {how: True})):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        with diffcheck.trace(3, log=tmp_path / log):
            for _ in range(2):
                model(torch.ones(2, 4)).square().mean().backward()
                optimizer.step()
    comparison = compare_logs(tmp_path / "a", tmp_path / "b")
    assert (comparison.pairs > 40, comparison.gaps) == (True, [])


def test_a_loss_scale_by_hand_must_be_given(train, compare, torch):
    train("a", rate=0)
    train("b", torch.float16, by_hand=512.0, rate=0)
    assert compare().exit_code == 1
    assert compare("--loss-scale=512").exit_code == 0
    assert compare("--loss-scale=0").exit_code == compare("--loss-scale=nan").exit_code == 2


def test_an_overflow_in_half_precision(train, compare, torch):
    def layer(x):
        return (x * 1000).square().sqrt() / 1000  # overflow

    train("a", layer=layer)
    train("b", torch.float16, layer=layer)
    first = compare().output.splitlines()[1]
    assert first == f"  pow, forward, from {__file__} line {marked('overflow')}, at step 0: only B has Inf"


def test_gradients_that_underflow_without_a_loss_scale(train, compare, torch):
    train("a", shrink=1e-7)
    train("b", torch.float16, shrink=1e-7)
    first = compare().output.splitlines()[1]
    assert "backward" in first
    assert "underflow to zero in B" in first
    train("b", torch.float16, 2.0**24, shrink=1e-7)
    assert compare().exit_code == 0


def test_another_learning_rate_parts_in_the_optimizer(train, compare):
    train("a")
    train("b", rate=0.02)
    assert compare().output.splitlines()[1].startswith("  add, optimizer")


def test_jax_against_its_half_precision(jax, compare, tmp_path):
    def run(log, dtype, scale):
        def loss(w):
            return jax.numpy.exp(w.astype(dtype) * scale).astype("float32").sum()

        diffcheck.traced(jax.grad(loss), level=3, log=tmp_path / log)(np.linspace(0, 1, 5, dtype="float32"))

    for scale, status in ((1, 0), (12, 1)):
        run("a", "float32", scale)
        run("b", "float16", scale)
        assert compare().exit_code == status
    assert compare().output.splitlines()[1].startswith("  exp, forward")


def record(op, value=1.0, step=0, **changes):
    base = Record("float32", (4,), 4, 0, 0, 0, value, value, value, event="tensor", op=op, role="forward", step=step)
    return replace(base, **changes)


def write(path, records):
    log = LogWriter(path, 3)
    for each in records:
        log.write(each)
    log.close()


def test_an_overflow_in_a_cast_is_named(compare, tmp_path):
    spoilt = {"inf": 1, "dtype": "float16"}
    write(tmp_path / "a", [record("exp"), record("matmul")])
    write(tmp_path / "b", [record("exp"), record("cast", event="origin", **spoilt), record("matmul", **spoilt)])
    assert "before it, only in B: cast" in compare().output


def test_a_run_that_stopped_at_its_origin(compare, tmp_path):
    write(tmp_path / "a", [])
    write(tmp_path / "b", [record("exp", inf=1, event="origin")])
    assert compare().exit_code == 1
    write(tmp_path / "b", [record("exp")])
    assert (compare().exit_code, "no op in common" in compare().output) == (2, True)


def test_alignment_survives_repeats_extra_ops_and_another_window(tmp_path, monkeypatch):
    monkeypatch.setattr(align, "LOOK_AHEAD", 40)
    random = np.random.default_rng(0)
    ops = ["matmul", "add", "tanh", "multiply", "add"] * 20
    common = [record(op, random.uniform(1, 9), step) for step in range(5) for op in ops]

    def with_extras(records, extra):
        return [each for one in records for each in [replace(one, op=extra)] * random.choice([0, 0, 0, 1, 9]) + [one]]

    changed = [replace(each, max=20.0) if position == 333 else each for position, each in enumerate(common)]
    write(tmp_path / "a", with_extras(common, "only_on_cpu"))
    write(tmp_path / "b", with_extras(changed[200:], "only_on_gpu"))
    comparison = compare_logs(tmp_path / "a", tmp_path / "b")
    assert (comparison.pairs, comparison.differing, comparison.first[0].pair) == (300, 1, (common[333], changed[333]))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(align, "LOOK_AHEAD", 40)
    monkeypatch.setattr(flow, "REMEMBERED", 40)
    peaks = []
    for count in (300, 3000):
        for log, value in (("a", 1.0), ("b", 2.0)):  # from other lines, so that each difference has to be followed
            write(tmp_path / log, (record("exp", value, number=at, file=log) for at in range(count)))
        tracemalloc.start()
        assert compare_logs(tmp_path / "a", tmp_path / "b").differing == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


PADDLE_FP32 = """W0101 10:00:00.000000 1 gpu_resources.cc:119] Please NOTE: device: 0
[PRECISION] in [device=gpu:0, op=matmul, tensor=linear_0.tmp_0, dtype=fp32], numel=8, num_zero=0, \
max=7.000000e+00, min=-1.000000e+00, mean=2.000000e+00
epoch 1:  50%|#####     |[PRECISION] in [device=gpu:0, op=matmul_grad, tensor=, dtype=fp32], numel=8, num_zero=1, \
max=2.000000e-03, min=0.000000e+00, mean=1.000000e-03
[PRECISION] in [device=gpu:0, op=elementwise_pow, tensor=, dtype=fp32], numel=8, max=1.176490e+05, \
min=1.000000e+00, mean=2.000000e+04
"""
PADDLE_FP16 = """[PRECISION] in [device=gpu:0, op=cast, tensor=, dtype=fp16], numel=8, num_zero=0, \
max=1.000000e+00, min=1.000000e+00, mean=1.000000e+00
[PRECISION] in [device=gpu:0, op=matmul, tensor=linear_0.tmp_1, dtype=fp16], numel=8, num_zero=0, \
max=7.003906e+00, min=-1.000000e+00, mean=2.000977e+00
loss: 2.5 \xff
[PRECISION] in [device=gpu:0, op=matmul_grad, tensor=, dtype=fp16], numel=8, num_zero=1, \
max=2.048828e+00, min=0.000000e+00, mean=1.024414e+00
[PRECISION] [ERROR] in [device=gpu:0, op=elementwise_pow, tensor=, dtype=fp16], numel=8, num_nan=1, num_inf=2, \
num_zero=0, max=inf, min=1.000000e+00, mean=-nan
[PRECISION] in [device=gpu:0, op=mean, tensor=, dtype=fp16], numel=1, num_zero=0, max=1.000000e+00, \
min=1.000000e+00, mean=1.00"""


def test_paddles_lines_amid_other_output(compare, tmp_path):
    (tmp_path / "a").write_text(PADDLE_FP32, "utf-8-sig", newline="\r\n")
    (tmp_path / "b").write_text(PADDLE_FP16, "latin-1")
    with pytest.warns(UserWarning, match="can't read the PaddlePaddle record in line 6"):
        records = list(diffcheck.read_trace(tmp_path / "b"))
    assert [(each.op, each.role) for each in records[2:]] == [("matmul_backward", "backward"), ("pow", "forward")]
    last = records[-1]
    assert (last.device, last.dtype, last.elements, last.nan, last.inf, last.zeros) == ("gpu:0", "float16", 8, 1, 2, 0)
    assert (last.min, last.max, last.mean, records[1].name) == (1.0, None, None, "linear_0.tmp_1")

    assert compare().output.splitlines()[1].startswith("  matmul_backward, backward: the values differ")
    result = compare("--loss-scale=1024")
    assert (result.exit_code, result.output.splitlines()[1]) == (1, "  pow, forward: only B has NaN")
    assert "3 compared, 1 differ, 0 only in A, 1 only in B" in result.output
