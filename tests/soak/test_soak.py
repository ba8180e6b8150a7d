import math
import re
from dataclasses import replace

import numpy as np
import pytest
import trace_cupy
from click.testing import CliRunner

from diffcheck.cli import main
from diffcheck.ops import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.running.registry import find_backend
from diffcheck.soak import model, passes, reference
from diffcheck.soak.tape import Tape
from diffcheck.tracing.native import catalogue_op


def soak(*flags, steps=3):
    return CliRunner().invoke(main, ["soak", f"--steps={steps}", *flags], catch_exceptions=False)


def failure(*flags, **options):
    result = soak(*flags, **options)
    assert result.exit_code == 1, result.output
    return result.output.splitlines()[-1]


@pytest.fixture(params=["torch", "jax"])
def framework(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def plant(monkeypatch):
    """Changes the result of a framework's own op."""

    def run(backend, name, change):
        op = CATALOGUE[name]
        right = find_backend(backend).own_function(op)

        def faulty(*arrays, **options):
            return change(right(*arrays, **options), *arrays)

        monkeypatch.setitem(CATALOGUE, name, replace(op, bindings={**op.bindings, backend: faulty}))

    return run


def held(x):
    return x.detach() if hasattr(x, "detach") else pytest.importorskip("jax").lax.stop_gradient(x)


@pytest.mark.slow
def test_all_backends_learn_and_agree_in_a_real_process(cli):
    result = cli("soak", "--steps=24")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    rows = [[float(each) for each in line.split()] for line in lines[2:-1]]
    assert [row[0] for row in rows] == list(range(24))
    assert rows[16][1] < rows[8][1] < rows[0][1]  # the same batch
    assert all(low < 0 < high for _, _, low, high in rows)
    assert lines[-1].endswith(f"Comparisons: {24 * len(lines[0].split(','))} passed.")


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_other_optimizers(optimizer, framework):
    assert soak(f"--backends={framework}", f"--optimizer={optimizer}").exit_code == 0


def test_cupy_on_its_stand_in(monkeypatch):
    trace_cupy.install(monkeypatch)
    assert soak("--backends=native", "--device=cuda").output.endswith("3 passed.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("silu", lambda y, x: y**0.5, r"forward: logits at \[0, 0\] is nan; born in pow, forward"),
        ("exp", lambda y, x: y / (y > 0.5), r"loss: sum of exponentials at \[0\] is inf; born in divide"),
        ("logsumexp", lambda y, x: y * math.inf, r"loss: log-sum-exp at \[0\] is inf"),
        ("cross_entropy", lambda y, *_: y * math.nan, "loss: loss is nan"),
        ("cross_entropy", lambda y, *_: y + (y - held(y)) ** 0.5, r"backward: output gradient at \[0, 0\] is"),
        ("silu", lambda y, x: y + (x - held(x)) ** 0.5, r"backward: gradient of gate at .* born in \w+, backward"),
        ("silu", lambda y, x: y * 1.002, r"forward: logits at \[\d+, \d+\]: got .*, expected .*, allowed error"),
        ("silu", lambda y, x: y + (y - held(y)) * 0.02, r"backward: gradient of gate at \[\d+, \d+\]: got"),
        ("transpose", lambda y, x: held(y), r"backward: gradient of embedding at \[\d+, \d+\]: got"),
    ],
)
def test_a_planted_fault_fails_the_run_at_its_stage(framework, plant, name, change, expected):
    plant(framework, name, change)
    assert re.match(f"Failed at step 0 on {framework}, stage {expected}", failure(f"--backends=numpy,{framework}"))


def test_a_native_fault_is_found_at_its_step(monkeypatch):
    calls = []

    def faulty(name, *arrays, **options):
        calls.append(name)
        if name == "silu" and calls.count(name) > 2:
            return catalogue_op("log", *arrays)
        return catalogue_op(name, *arrays, **options)

    monkeypatch.setattr(passes, "catalogue_op", faulty)
    expected = "Failed at step 2 on numpy, stage forward: logits at [0, 0] is nan; born in log, forward"
    assert failure("--backends=numpy") == expected


def test_a_wrong_optimizer(framework, monkeypatch):
    bindings = {
        "torch": lambda torch, params, **options: torch.optim.AdamW(params, **options | {"betas": (0.8, 0.999)}),
        "jax": lambda optax, lr, eps, weight_decay: optax.adamw(lr, 0.8, 0.999, eps, weight_decay=weight_decay),
    }
    monkeypatch.setitem(OPTIMIZERS, "adamw", replace(OPTIMIZERS["adamw"], bindings=bindings))
    expected = rf"Failed at step 1 on {framework}, stage optimizer: (update|parameter) [a-z ]+ at \[[\d, ]+\]: got"
    assert re.match(expected, failure(f"--backends=numpy,{framework}"))


def test_a_run_that_diverges():
    assert re.match(r"Failed at step \d+ on numpy.* is (nan|-?inf)", failure("--backends=numpy", "--lr=1e12", steps=9))


def test_a_parameter_that_overflows(monkeypatch):
    rule = lambda xp, p, g, state, h: (xp.where(p == p.max(), math.inf, 0 * p), {})  # noqa: E731
    monkeypatch.setitem(OPTIMIZERS, "sgd", replace(OPTIMIZERS["sgd"], rule=rule))
    assert re.search(
        r"optimizer: parameter embedding at \[\d+, \d+\] is inf", failure("--backends=numpy", "--optimizer=sgd")
    )


def test_a_large_vocabulary_is_compared_on_a_sample_of_its_words(torch, plant, monkeypatch):
    monkeypatch.setattr(reference, "COMPARED_WORDS", 20)
    monkeypatch.setitem(model.PRESETS, "small", model.Widths(8, 8, 500))
    assert soak("--backends=numpy,torch").output.endswith("6 passed.\n")
    plant("torch", "transpose", lambda y, x: torch.where(torch.arange(500) < 400, y, held(y)))
    assert re.search(r"gradient of embedding at \[4\d\d, \d\]", failure("--backends=torch"))


def test_an_allowance_that_would_accept_anything_is_no_pass(monkeypatch):
    monkeypatch.setattr("diffcheck.oracle.allowance.JITTER", 1e9)
    assert "no pass" in failure("--backends=numpy")


def test_an_optimizer_that_refuses_every_step_is_no_pass(torch, monkeypatch):
    def refuses(torch, params, **options):
        raise ValueError("no kernel")

    monkeypatch.setitem(OPTIMIZERS, "adamw", replace(OPTIMIZERS["adamw"], bindings={"torch": refuses}))
    assert "for the optimizer on torch, so this is no pass" in failure("--backends=numpy,torch")


def test_the_tape_sums_over_shared_inputs():
    tape, x = Tape(catalogue_op), np.array([2.0, 3.0])
    y = tape("add", tape("multiply", x, x), x)
    tape("exp", y)
    assert tape.gradients(y, np.array([1.0, 10.0]), [x])[0].tolist() == [5.0, 70.0]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--preset=ful", "Did you mean full"),
        ("--backends=tensorflow", "Unknown backend"),
        ("--optimizer=muon", "Valid names: adam, adamw, sgd"),
        ("--lr=nan", "no valid lr"),
        ("--device=tpu", "Unknown device"),
        ("--tokens=0", "not in the range"),
    ],
)
def test_wrong_usage(flag, message):
    result = soak(flag)
    assert (result.exit_code, message in result.output) == (2, True)
